"""The one file in which an adapter or full weights travel: adapter_model.safetensors, with the config inside."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from samebits.errors import InvalidInputError, UnsupportedError

DIGEST = re.compile("[0-9a-f]{32}")  # the form of an adapter's name

# Version 2 adds ranks and alphas for single modules, LoRA on routers, and the component "all".
# A file has the oldest version that holds it.
_READABLE_VERSIONS = ("1", "2")
_HEADER_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header
_TYPE_NAMES = {torch.bfloat16: "BF16", torch.float32: "F32", torch.float8_e4m3fn: "F8_E4M3"}


class AdapterFile(NamedTuple):
    tensors: dict[str, Tensor]
    config: str  # the text of adapter_config.json; empty in a file that PEFT wrote


def packed(tensors: Mapping[str, Tensor], config: str, version: int = 1) -> list[memoryview]:
    """Return the parts of the file with these tensors, and with the text of adapter_config.json in its metadata.

    The parts are the header, and then each tensor's own memory. The safetensors library would copy all of that twice.
    """
    header: dict[str, object] = {
        "__metadata__": {"format": "pt", "samebits_version": str(version), "adapter_config": config}
    }
    parts = []
    start = 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):  # so that each is aligned
        tensor = tensors[name]
        end = start + tensor.nbytes
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
        parts.append(tensor.flatten().view(torch.uint8).numpy().data)
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _HEADER_LENGTH_BYTES)
    return [memoryview(len(text).to_bytes(_HEADER_LENGTH_BYTES, "little") + text), *parts]


def unpacked(weights: bytes | Path) -> AdapterFile:
    """Read such a file, or one that PEFT wrote. A path is memory-mapped, and not copied."""
    try:
        if isinstance(weights, Path):
            with safe_open(weights, "pt") as file:
                tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
                metadata = file.metadata() or {}
        else:
            tensors = safetensors.torch.load(weights)
            metadata = _metadata(weights)
    except (SafetensorError, OSError, KeyError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"the adapter's weights are not a safetensors file: {error}") from error

    version = metadata.get("samebits_version", "1")
    if version not in _READABLE_VERSIONS:
        raise UnsupportedError(
            f"the adapter has format version {version}; this release reads {' and '.join(_READABLE_VERSIONS)}"
        )
    return AdapterFile(tensors, config=metadata.get("adapter_config", ""))


def _metadata(content: bytes) -> dict[str, str]:
    """Read the metadata from a file's bytes, which the safetensors library can do only from a path."""
    header_length = int.from_bytes(content[:_HEADER_LENGTH_BYTES], "little")
    header = json.loads(content[_HEADER_LENGTH_BYTES : _HEADER_LENGTH_BYTES + header_length])
    return header.get("__metadata__") or {}
