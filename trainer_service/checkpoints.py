"""Training checkpoints and named sampler exports, in the state folder. docs/checkpoints.md gives the format.

Replacing a checkpoint's manifest is the one step that makes it exist or change, so no half-written one is ever seen.
"""

import hashlib
import json
import re
import shutil
import threading
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch

from samebits.checkpoint import json_digest
from samebits.errors import AlreadyExistsError, DamagedError, InvalidInputError, NotFoundError, PreconditionError
from samebits.program import Program
from samebits.serving.files import sync_folder, write_atomically
from trainer_service.config import SessionConfig
from trainer_service.data import Tensors

FORMAT_VERSION = 1
TRAINING, SAMPLER = "weights", "sampler_weights"
_SCHEME = "samebits://"
_MANIFEST = "manifest.json"
_NAME = "[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
_PATH = re.compile(f"{_SCHEME}({_NAME}/(?:{TRAINING}|{SAMPLER})/{_NAME})")


@dataclass(frozen=True)
class Entry:
    path: str
    step: int = 0
    created: float = 0.0
    adapter_digest: str = ""
    damaged: bool = False


@dataclass(frozen=True)
class State:
    config: SessionConfig
    step: int
    tensors: Tensors


def path_of(session_id: str, kind: str, name: str) -> str:
    if not re.fullmatch(_NAME, name):
        raise InvalidInputError(
            f"the name {name!r} must be 1 to 128 letters, digits, '.', '_' or '-', and start with a letter or digit"
        )
    return f"{_SCHEME}{session_id}/{kind}/{name}"


def _entry(path: str, manifest: Mapping[str, Any]) -> Entry:
    return Entry(path, manifest["step"], manifest["created"], manifest.get("adapter_digest", ""))


class Checkpoints:
    def __init__(self, folder: Path, program: Program) -> None:
        self._root = folder.resolve()
        self._base = {"family": program.checkpoint.family, "weights_digest": program.weights_digest}
        self._model = program.name
        self._lock = threading.Lock()

    def _folder(self, path: str) -> Path:
        if not (match := _PATH.fullmatch(path)):
            raise InvalidInputError(f"'{path}' is no checkpoint path; one looks like {_SCHEME}SESSION/{TRAINING}/NAME")
        if (folder := self._root / match[1]).resolve() != folder:
            raise InvalidInputError(f"'{path}' leads through a link, and links are not followed in the state folder")
        return folder

    def check_free(self, path: str) -> None:
        if (self._folder(path) / _MANIFEST).exists():
            raise AlreadyExistsError(f"{path} exists; delete it or choose another name")

    def _commit(self, path: str, step: int, **content: Any) -> Entry:
        manifest = {
            "version": FORMAT_VERSION,
            "base": self._base,
            "model": self._model,
            "step": step,
            "created": time.time(),
            **content,
        }
        text = json.dumps({**manifest, "checksum": json_digest(manifest)}, indent=2)
        write_atomically(self._folder(path) / _MANIFEST, text.encode())
        return _entry(path, manifest)

    def _manifest(self, path: str) -> dict[str, Any]:
        try:
            manifest = json.loads((self._folder(path) / _MANIFEST).read_bytes())
            version, checksum = manifest["version"], manifest.pop("checksum")
        except (FileNotFoundError, NotADirectoryError):
            raise NotFoundError(f"there is no checkpoint {path}") from None
        except InvalidInputError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedError(f"{path} is damaged: its manifest cannot be read ({error!r})") from error
        if version != FORMAT_VERSION:
            raise PreconditionError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}")
        if checksum != json_digest(manifest):
            raise DamagedError(f"{path} is damaged: its manifest fails its checksum")
        return manifest

    def save(self, path: str, state: State) -> Entry:
        data = safetensors.torch.save(state.tensors)
        checksum, folder = hashlib.sha256(data).hexdigest(), self._folder(path)
        with self._lock:
            write_atomically(file := folder / f"{checksum}.safetensors", data)
            entry = self._commit(path, state.step, config=asdict(state.config), tensors_sha256=checksum)
            for other in set(folder.iterdir()) - {file, folder / _MANIFEST}:
                other.unlink()
        return entry

    def name_export(self, path: str, step: int, adapter_digest: str) -> Entry:
        return self._commit(path, step, adapter_digest=adapter_digest)

    def load(self, path: str) -> State:
        with self._lock:
            manifest = self._manifest(path)
            if "config" not in manifest:
                raise InvalidInputError(f"{path} is a sampler export; start a session from its adapter_digest instead")
            if manifest["base"] != self._base:
                theirs, ours = manifest["base"]["weights_digest"], self._base["weights_digest"]
                raise PreconditionError(
                    f"{path} was made for another base model:"
                    f" {manifest['model']} ({theirs}), not {self._model} ({ours})"
                )
            try:
                data = (self._folder(path) / f"{Path(manifest['tensors_sha256']).name}.safetensors").read_bytes()
            except FileNotFoundError:
                raise DamagedError(f"{path} is damaged: its tensors are missing") from None
        if hashlib.sha256(data).hexdigest() != manifest["tensors_sha256"]:
            raise DamagedError(f"{path} is damaged: its tensors fail their checksum")
        return State(SessionConfig(**manifest["config"]), manifest["step"], safetensors.torch.load(data))

    def entries(self, kind: str = "*") -> list[Entry]:
        found = []
        for file in self._root.glob(f"*/{kind}/*/{_MANIFEST}"):
            path = f"{_SCHEME}{file.parent.relative_to(self._root)}"
            try:
                found.append(_entry(path, self._manifest(path)))
            except (DamagedError, PreconditionError):
                found.append(Entry(path, damaged=True))
            except (NotFoundError, InvalidInputError):  # deleted just now, or not ours
                continue
        return sorted(found, key=lambda entry: (entry.created, entry.path))

    def exported_digests(self) -> set[str]:
        return {entry.adapter_digest for entry in self.entries(SAMPLER)}

    def delete(self, path: str) -> None:
        with self._lock:
            folder = self._folder(path)
            if not (folder / _MANIFEST).exists():
                raise NotFoundError(f"there is no checkpoint {path}")
            (folder / _MANIFEST).unlink()
            sync_folder(folder)
            shutil.rmtree(folder)
