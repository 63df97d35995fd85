"""Writes a safetensors file in parts. The library can write one only from tensors that are all in memory."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

TYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
}
LENGTH_BYTES = 8  # A safetensors file begins with its header's length.


class TensorSpec(NamedTuple):
    """What a header says of one tensor."""

    name: str
    dtype: torch.dtype
    shape: Sequence[int]

    @property
    def size(self) -> int:
        """Its size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


def header(specs: Iterable[TensorSpec], metadata: Mapping[str, str]) -> bytes:
    """Return the start of a file. The `raw_bytes` of these tensors follow it, in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for spec in specs:
        end = start + spec.size
        entries[spec.name] = {"dtype": TYPE_NAMES[spec.dtype], "shape": list(spec.shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return a host tensor's bytes. Those of a contiguous one are not copied."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data
