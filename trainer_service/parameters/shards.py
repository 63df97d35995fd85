"""The tensor files of a training checkpoint, which are written and read a buffer at a time.

A *shard* is a safetensors file of float32 tensors, named by its SHA-256. A tensor that it holds whole is stored under
its key. If it holds only some experts, such as 8 to 15, they are stored as "KEY[8:16]".
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from samebits.errors import DamagedError
from samebits.loading import safetensors_parts
from samebits.loading.safetensors_parts import LENGTH_BYTES, TensorSpec
from samebits.serving.files import append
from trainer_service.parameters.masters import Shape

VALUE_BYTES = 4
_HASHED_BYTES = 1 << 20  # at a time
_SOME_ROWS = re.compile(r"(?P<key>.+)\[(?P<first>[0-9]{1,18}):[0-9]{1,18}\]")


class Span(NamedTuple):
    """Consecutive values of one tensor of a session's state. They are counted in the whole tensor, flattened."""

    key: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Extent(NamedTuple):
    """Consecutive bytes of a file."""

    file: str
    offset: int
    size: int


def _name_and_shape(span: Span, whole: Shape) -> tuple[str, list[int]]:
    """Return how a shard describes a span, which must be whole rows of the first dimension."""
    if span.size == math.prod(whole):
        return span.key, list(whole)
    row_size = math.prod(whole[1:])
    name = f"{span.key}[{span.start // row_size}:{span.stop // row_size}]"
    return name, [span.size // row_size, *whole[1:]]


def header(spans: Sequence[Span], shapes: Mapping[str, Shape]) -> bytes:
    """Return the start of a shard. The values of these spans follow it, in this order."""
    specs = []
    for span in spans:
        name, shape = _name_and_shape(span, shapes[span.key])
        specs.append(TensorSpec(name, torch.float32, shape))
    return safetensors_parts.header(specs, metadata={})


class Checksum:
    """The SHA-256 of a file, as far as it has been written or read. It keeps no file open between calls."""

    def __init__(self) -> None:
        self._sha256 = hashlib.sha256()

    def digest(self) -> bytes:
        return self._sha256.digest()

    def append(self, file: str, data: Tensor) -> None:
        """Add a host tensor's bytes to an existing file. They are synced now, so that no later sync takes long."""
        content = data.numpy().data
        append(Path(file), [content], durable=True)
        self._sha256.update(content)

    def read(self, extent: Extent) -> None:
        """Take in the next bytes of the file."""
        with open(extent.file, "rb") as stream:
            stream.seek(extent.offset)
            for done in range(0, extent.size, _HASHED_BYTES):
                self._sha256.update(stream.read(min(_HASHED_BYTES, extent.size - done)))


def read_values(extents: Sequence[Extent]) -> Tensor:
    """Return the float32 values that these extents hold, end to end, on the host."""
    values = torch.empty(sum(extent.size for extent in extents) // VALUE_BYTES, dtype=torch.float32)
    unfilled = values.numpy().view("uint8")
    for extent in extents:
        with open(extent.file, "rb") as stream:
            stream.seek(extent.offset)
            if stream.readinto(unfilled[: extent.size].data) != extent.size:
                raise DamagedError(f"the checkpoint's {Path(extent.file).name} was cut short while it was being read")
        unfilled = unfilled[extent.size :]
    return values


class _Piece(NamedTuple):
    """A stored tensor: which values it has, and where."""

    span: Span
    extent: Extent


@dataclass(frozen=True)
class Shards:
    """Where each value of a checkpoint is stored. `path` names the checkpoint in errors."""

    path: str
    files: Sequence[Path]
    pieces: Mapping[str, Sequence[_Piece]]  # by key, and in order

    @staticmethod
    def of(path: str, files: Sequence[Path], shapes: Mapping[str, Shape]) -> "Shards":
        """Read the files' headers, and check that together they hold each value of these tensors once."""
        pieces: dict[str, list[_Piece]] = {key: [] for key in shapes}
        for file in files:
            for piece in _pieces(path, file, shapes):
                pieces[piece.span.key].append(piece)
        for key, of_key in pieces.items():
            of_key.sort()
            starts = [piece.span.start for piece in of_key]
            stops = [piece.span.stop for piece in of_key]
            if [*starts, math.prod(shapes[key])] != [0, *stops]:
                raise _other_tensors(path, key)
        return Shards(path, files, pieces)

    def extents(self, span: Span) -> Iterator[Extent]:
        """Yield the places of a span's values, in order."""
        for stored, extent in self.pieces[span.key]:
            start = max(span.start, stored.start)
            stop = min(span.stop, stored.stop)
            if start < stop:
                offset = extent.offset + (start - stored.start) * VALUE_BYTES
                yield Extent(extent.file, offset, size=(stop - start) * VALUE_BYTES)


def check_digest(path: str, file: Path, digest: bytes) -> None:
    """Refuse a shard of the checkpoint `path`, unless this checksum of its content is its name."""
    if digest.hex() != file.stem:
        raise DamagedError(f"{path} is damaged: its tensors fail their checksum")


def verify(path: str, files: Sequence[Path]) -> None:
    """Check the shards of the checkpoint `path` against their names, all in this thread."""
    for file in files:
        checksum = Checksum()
        checksum.read(Extent(str(file), offset=0, size=file.stat().st_size))
        check_digest(path, file, checksum.digest())


def _other_tensors(path: str, name: str) -> DamagedError:
    return DamagedError(f"{path} is damaged: its tensors are not those that its settings imply, such as {name}")


def _pieces(path: str, file: Path, shapes: Mapping[str, Shape]) -> list[_Piece]:
    """Read one shard's header."""
    try:
        with safe_open(file, framework="numpy"):  # It checks the header, but does not tell where the tensors are.
            pass
    except SafetensorError as error:
        raise DamagedError(f"{path} is damaged: {error}") from error
    with file.open("rb") as stream:
        entries = json.loads(stream.read(int.from_bytes(stream.read(LENGTH_BYTES), "little")))
        data_start = stream.tell()
    entries.pop("__metadata__", None)

    pieces = []
    for name, entry in entries.items():
        span = _span_of(name, entry["shape"], shapes)
        if span is None or entry["dtype"] != "F32":
            raise _other_tensors(path, name)
        start, stop = entry["data_offsets"]
        pieces.append(_Piece(span, Extent(str(file), offset=data_start + start, size=stop - start)))
    return pieces


def _span_of(name: str, shape: list[int], shapes: Mapping[str, Shape]) -> Span | None:
    """Undo `_name_and_shape`, or return None if it gives no such name and shape."""
    some_rows = _SOME_ROWS.fullmatch(name)
    key = some_rows["key"] if some_rows else name
    if key not in shapes:
        return None
    start = int(some_rows["first"]) * math.prod(shapes[key][1:]) if some_rows else 0
    span = Span(key, start, stop=start + math.prod(shape))
    return span if _name_and_shape(span, shapes[key]) == (name, shape) else None
