"""What full-parameter training publishes: whole weights for some components of the model.

They are named, stored and sent as an adapter is, so the rest of the system need not tell the two apart.
"""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from samebits.adapters.file import FileLayout, FileStamp, lay_out
from samebits.batch import ReplacedWeights
from samebits.errors import InvalidInputError
from samebits.kernels.quantised import Matrix, Quantised
from samebits.loading.checkpoint import json_digest
from samebits.loading.digests import in_threads, matrix_digest
from samebits.loading.safetensors_parts import TensorSpec, raw_bytes
from samebits.loading.tensor_files import SCALES
from samebits.models import components
from samebits.models.base import LanguageModel
from samebits.program import Program

PEFT_TYPE = "SAMEBITS_FULL_WEIGHTS"  # which PEFT refuses, so it cannot take these for an adapter

_FP8_NAN = 0x7F  # with either sign bit; E4M3 has no infinity
_CHECKED_VALUES = 1 << 22  # at a time
_TypeAndShape = tuple[torch.dtype, list[int]]


def flattened(matrices: Mapping[str, Matrix]) -> dict[str, Tensor]:
    """Return plain tensors, with a quantised matrix's scales beside it. Codes stay bytes, since gloo moves no FP8."""
    tensors = {}
    for name, matrix in matrices.items():
        if isinstance(matrix, Quantised):
            tensors[name] = matrix.codes
            tensors[name + SCALES] = matrix.scales
        else:
            tensors[name] = matrix
    return tensors


def full_weights_digest(tensor_digests: Mapping[str, str]) -> str:
    """Return the digest of a version of full weights, from that of each of its matrices."""
    return json_digest([PEFT_TYPE, tensor_digests])


def _config(chosen: Sequence[str], *, digest: str, base_model: str) -> str:
    settings = {
        "peft_type": PEFT_TYPE,
        "base_model_name_or_path": base_model,
        "components": list(chosen),
        "digest": digest,
    }
    return json.dumps(settings, indent=2)


def file_layout(
    tensors: Mapping[str, _TypeAndShape], chosen: Sequence[str], *, digest: str, base_model: str
) -> FileLayout:
    """Lay out the file of a version, from the types and shapes of its `flattened` tensors."""
    specs = {name: TensorSpec(name, dtype, shape) for name, (dtype, shape) in tensors.items()}
    version = 2 if components.ALL in chosen else 1
    return lay_out(specs, config=_config(chosen, digest=digest, base_model=base_model), version=version)


@dataclass(frozen=True)
class FullWeights:
    """One version of some components' weights, on the host. If it was read from a file, it is memory-mapped."""

    components: Sequence[str]
    matrices: Mapping[str, Matrix]  # by the checkpoint's names, and encoded as the base model is
    file: FileStamp | None = None  # from which another process can read it too

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Its plain tensors, with codes as bytes."""
        return flattened(self.matrices)

    @cached_property
    def digest(self) -> str:
        """Names the values, as an adapter's digest does."""
        tensor_digests = in_threads(lambda name: matrix_digest(self.matrices[name]), self.matrices)
        return full_weights_digest(tensor_digests)

    def config(self, base_model: str) -> str:
        """Return the text of adapter_config.json."""
        return _config(self.components, digest=self.digest, base_model=base_model)

    def to_bytes(self, base_model: str) -> bytes:
        """Return the content of adapter_model.safetensors, in which codes have their FP8 type."""
        return b"".join(self.file_parts(base_model))

    def file_layout(self, base_model: str) -> FileLayout:
        """Lay that content out."""
        tensors = {
            name: (torch.float8_e4m3fn if tensor.dtype == torch.uint8 else tensor.dtype, list(tensor.shape))
            for name, tensor in self.tensors.items()
        }
        return file_layout(tensors, self.components, digest=self.digest, base_model=base_model)

    def file_parts(self, base_model: str) -> Iterator[memoryview]:
        """Yield that content tensor by tensor."""
        layout = self.file_layout(base_model)
        tensors = self.tensors
        yield memoryview(layout.header)
        for name in layout.tensors:
            yield raw_bytes(tensors[name])

    def read(self, name: str, part: tuple[slice, ...]) -> Matrix:
        """Return part of a matrix. With this, a layer fills its weight as it would from a checkpoint."""
        return self.matrices[name][part]

    def matmuls(self, model: LanguageModel, device: torch.device) -> ReplacedWeights:
        """Return each replaced weight, for the layers, experts and outputs that this rank holds."""
        matrices = {}
        for weight in components.weights(model, self.components):
            matrix = weight.blank(device)
            weight.fill(matrix, self.read)
            matrices[weight.name] = matrix
        return ReplacedWeights(matrices)

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor], chosen: Collection[str], program: Program) -> "FullWeights":
        """Rebuild the weights of the chosen components from `flattened` tensors."""
        matrices: dict[str, Matrix] = {}
        for name, held in components.tensors(program.components, chosen).items():
            if held.encoding:
                matrices[name] = Quantised(tensors[name].view(torch.uint8), tensors[name + SCALES], held.encoding)
            else:
                matrices[name] = tensors[name]
        return FullWeights(components=sorted(set(chosen)), matrices=matrices)


def check_components(chosen: object, program: Program) -> None:
    """Check that `chosen` is a list of this model's components, and that each of them can be trained."""
    if not isinstance(chosen, list | tuple) or not chosen:
        raise InvalidInputError(f"the components must be a list of names, not {chosen!r}")
    for name in chosen:
        if not isinstance(name, str) or name not in program.components:
            raise InvalidInputError(f"{name!r} is no component of this model; it has {', '.join(program.components)}")
        if any(held.encoding and held.encoding.bits != 8 for held in program.components[name].values()):
            raise InvalidInputError(f"the component '{name}' is stored in 4 bits, and only bf16 and FP8 are trained")


def from_file(tensors: Mapping[str, Tensor], settings: Mapping[str, Any], program: Program) -> FullWeights:
    """Check that a file has every tensor, encoded as the base model's. This reads none of their values."""
    check_components(settings.get("components"), program)
    chosen = settings["components"]

    expected = expected_tensors(chosen, program)
    found = {name: (tensor.dtype, list(tensor.shape)) for name, tensor in tensors.items()}
    for name in sorted(found | expected):
        if found.get(name) != expected.get(name):
            raise InvalidInputError(
                f"the weights' {name} is {found.get(name, 'missing')},"
                f" but this model needs {expected.get(name, 'none')}; check that they were made for this base model"
            )
    return FullWeights.from_tensors(tensors, chosen, program)


def check_values(weights: FullWeights, stated_digest: object) -> None:
    """Check that the weights are finite, and have the digest that their config states."""
    for name, tensor in weights.tensors.items():
        if not all(map(_is_finite, tensor.flatten().split(_CHECKED_VALUES))):
            raise InvalidInputError(f"the weights' {name} holds NaN or infinity")
    if stated_digest != weights.digest:
        raise InvalidInputError(
            f"the weights fail their checksum: they have the digest {weights.digest}, not {stated_digest!r}"
        )


def expected_tensors(chosen: Collection[str], program: Program) -> dict[str, _TypeAndShape]:
    """Return the type and shape of each tensor in the file of these components."""
    expected: dict[str, _TypeAndShape] = {}
    for name, held in components.tensors(program.components, chosen).items():
        if held.encoding:
            *rows, columns = held.shape
            expected[name] = (torch.float8_e4m3fn, list(held.shape))
            expected[name + SCALES] = (held.encoding.scales, [*rows, math.ceil(columns / held.encoding.width)])
        else:
            expected[name] = (held.dtype, list(held.shape))
    return expected


def _is_finite(tensor: Tensor) -> bool:
    if tensor.dtype == torch.uint8:
        return not ((tensor & _FP8_NAN) == _FP8_NAN).any()
    return bool(tensor.isfinite().all())
