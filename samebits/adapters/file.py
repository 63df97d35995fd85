"""The one file in which an adapter or full weights travel: adapter_model.safetensors, with the config inside."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from samebits.errors import InvalidInputError, UnsupportedError
from samebits.loading import safetensors_parts
from samebits.loading.safetensors_parts import TensorSpec

DIGEST = re.compile("[0-9a-f]{32}")  # the form of an adapter's name

# Version 2 adds ranks and alphas for single modules, LoRA on routers, and the component "all".
# A file has the oldest version that holds it.
_READABLE_VERSIONS = ("1", "2")


class FileLayout(NamedTuple):
    """All of a file but its tensors' values, so that it can be written a few of them at a time."""

    header: bytes
    tensors: dict[str, TensorSpec]  # by their keys in the version's `tensors`, in the order in which their bytes follow

    @property
    def size(self) -> int:
        return len(self.header) + sum(spec.size for spec in self.tensors.values())


def lay_out(specs: Mapping[str, TensorSpec], *, config: str, version: int) -> FileLayout:
    """Lay out the file of these tensors, with the text of adapter_config.json in its metadata."""
    # With the widest type first, every tensor is aligned.
    keys = sorted(specs, key=lambda key: (-specs[key].dtype.itemsize, specs[key].name))
    in_order = {key: specs[key] for key in keys}
    metadata = {"samebits_version": str(version), "adapter_config": config}
    return FileLayout(safetensors_parts.header(in_order.values(), metadata), in_order)


class FileStamp(NamedTuple):
    """A file as it was when it was read. Writing to it, or replacing it, changes the stamp."""

    path: str
    size: int
    modified_ns: int

    @staticmethod
    def of(path: Path) -> "FileStamp":
        status = path.stat()
        return FileStamp(str(path.absolute()), size=status.st_size, modified_ns=status.st_mtime_ns)

    def is_current(self) -> bool:
        """Say whether this machine has the file, unchanged."""
        try:
            return FileStamp.of(Path(self.path)) == self
        except OSError:
            return False


class AdapterFile(NamedTuple):
    tensors: dict[str, Tensor]
    config: str  # the text of adapter_config.json; empty in a file that PEFT wrote
    stamp: FileStamp


def mapped_file(path: Path) -> AdapterFile:
    """Memory-map such a file, or one that PEFT wrote. Its tensors take only memory that the machine can spare."""
    try:
        stamp = FileStamp.of(path)
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
            metadata = file.metadata() or {}
    except (SafetensorError, OSError, KeyError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"the adapter's weights are not a safetensors file: {error}") from error

    version = metadata.get("samebits_version", "1")
    if version not in _READABLE_VERSIONS:
        raise UnsupportedError(
            f"the adapter has format version {version}; this release reads {' and '.join(_READABLE_VERSIONS)}"
        )
    return AdapterFile(tensors, config=metadata.get("adapter_config", ""), stamp=stamp)
