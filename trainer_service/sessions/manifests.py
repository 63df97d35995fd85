"""The format of a checkpoint's manifest.json. Every key in this module is stored, and can never change.

Version 2 differs from version 1 in that it may have labels, and that its config may have per-module ranks and alphas,
and may adapt routers. Version 3 has several tensor files, which it lists in `shards_sha256`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from samebits.errors import DamagedError, PreconditionError
from samebits.loading.checkpoint import json_digest
from trainer_service.parameters.config import SessionConfig

_READABLE_VERSIONS = (1, 2, 3)
_Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Labels(BaseModel, extra="forbid", frozen=True):
    """What callers said about a checkpoint, and about the session that saved it."""

    expires: FiniteFloat | None = None  # in seconds since 1970
    metadata: dict[str, str] = {}
    session_name: str = ""
    session_metadata: dict[str, str] = {}
    session_rank: int = 0  # An export has no config that would tell it.

    @property
    def are_worth_storing(self) -> bool:
        """The rank alone is not worth a manifest that version 1 cannot hold."""
        return bool(self.expires or self.metadata or self.session_name or self.session_metadata)


NO_LABELS = Labels()


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """Describes a training checkpoint, which has a `config` and tensors, or else a named export of an adapter."""

    base: Mapping[str, str]  # the base model's "family" and "weights_digest"
    model: str  # the base model's name, for messages
    step: int
    created: float  # in seconds since 1970
    config: SessionConfig | None = None
    shards_sha256: Sequence[str] = ()
    adapter_digest: str = ""
    labels: Labels = NO_LABELS

    def to_bytes(self) -> bytes:
        """Write the manifest in the oldest version that can hold it, so that earlier releases read what they can."""
        stored: dict[str, object] = {
            "version": self.config.manifest_version if self.config else 1,
            "base": self.base,
            "model": self.model,
            "step": self.step,
            "created": self.created,
        }
        if self.config:
            stored["config"] = self.config.to_manifest()
        else:
            stored["adapter_digest"] = self.adapter_digest
        if len(self.shards_sha256) == 1:
            stored["tensors_sha256"] = self.shards_sha256[0]
        if self.labels.are_worth_storing:
            stored["version"] = 2
            stored["labels"] = self.labels.model_dump()
        if len(self.shards_sha256) > 1:
            stored["version"] = 3
            stored["shards_sha256"] = list(self.shards_sha256)
        return json.dumps({**stored, "checksum": json_digest(stored)}, indent=2).encode()

    @staticmethod
    def from_bytes(data: bytes, path: str) -> "Manifest":
        """Read and check a manifest. `path` names its checkpoint in errors."""
        try:
            stored = json.loads(data)
            version = stored["version"]
            checksum = stored.pop("checksum")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedError(f"{path} is damaged: its manifest cannot be read ({error!r})") from error
        if version not in _READABLE_VERSIONS:
            raise PreconditionError(
                f"{path} has format version {version}; this release reads up to {max(_READABLE_VERSIONS)}"
            )
        if checksum != json_digest(stored):
            raise DamagedError(f"{path} is damaged: its manifest fails its checksum")
        _check_schema(stored, path)
        return Manifest(
            base=stored["base"],
            model=stored["model"],
            step=stored["step"],
            created=stored["created"],
            config=SessionConfig.from_manifest(stored["config"]) if "config" in stored else None,
            shards_sha256=[stored["tensors_sha256"]] if "tensors_sha256" in stored else stored.get("shards_sha256", ()),
            adapter_digest=stored.get("adapter_digest", ""),
            labels=Labels(**stored.get("labels", {})),
        )


class _ConfigSchema(BaseModel, extra="forbid"):
    rank: int
    alpha: float
    target_modules: list[str]
    seed: int
    value_head: bool
    frozen_module_patterns: list[str]
    token_mean: bool
    rank_stabilised: bool
    components: list[str] = []
    module_ranks: dict[str, int] = {}
    module_alphas: dict[str, float] = {}


class _CommonSchema(BaseModel, extra="forbid"):
    version: int
    base: dict[str, str]
    model: str
    step: Annotated[int, Field(ge=0, lt=2**63)]
    created: FiniteFloat
    labels: Labels = NO_LABELS


class _ExportSchema(_CommonSchema):
    adapter_digest: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class _TrainingSchema(_CommonSchema):
    config: _ConfigSchema
    tensors_sha256: _Sha256


class _ShardedSchema(_CommonSchema):
    config: _ConfigSchema
    shards_sha256: Annotated[list[_Sha256], Field(min_length=1)]


def _check_schema(stored: Mapping[str, Any], path: str) -> None:
    """A checksum shows damage, but not a manifest that another program wrote."""
    schema: type[_CommonSchema] = _TrainingSchema
    if "adapter_digest" in stored:
        schema = _ExportSchema
    elif stored["version"] == 3:
        schema = _ShardedSchema
    try:
        schema.model_validate_json(json.dumps(stored), strict=True)
    except ValidationError as error:
        field = ".".join(str(part) for part in error.errors()[0]["loc"])
        raise DamagedError(f"{path} is damaged: its manifest's field '{field}' is missing or wrong") from error
