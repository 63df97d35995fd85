"""Gives every rank access to a version that rank 0 has, although no process holds it in memory.

A rank that finds the version's file on its machine memory-maps it, and so reads only its own part. To any other rank,
rank 0 relays the bytes, which that rank keeps in a nameless temporary file.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from cachetools import LRUCache

from samebits import adapters
from samebits.adapters import Version
from samebits.adapters.file import FileStamp
from samebits.serving.progress import Progress
from samebits.serving.ranks import Message, Ranks, Tensors, Worker

_KEPT_VERSIONS = 2  # A caller usually scores many sequences under a reference and a teacher.
_BUFFER_BYTES = 16 << 20

_JsonStamp = tuple[str, int, int]  # JSON turns a named tuple into a list.


class _Kept(NamedTuple):
    version: Version
    stamp: FileStamp | None  # of rank 0's file. If that is written to, its mapping may no longer be used.


class VersionWorker(Worker):
    """A worker whose operations can use the version that was last `share`d."""

    def __init__(self) -> None:
        self._kept: LRUCache[str, _Kept] = LRUCache(_KEPT_VERSIONS)  # by digest
        self._incoming: IO[bytes] | None = None

    def version(self, digest: str) -> Version:
        return self._kept[digest].version

    def keep(self, version: Version) -> None:
        """Take a version that this process has already."""
        self._kept[version.digest] = _Kept(version, version.file)

    def find_version(self, tensors: Tensors, *, digest: str, stamp: _JsonStamp | None) -> Tensors:
        """Say whether this rank has the version, or could map rank 0's file of it."""
        self._drop_incoming()
        file = FileStamp(*stamp) if stamp else None
        if digest in self._kept and self._kept[digest].stamp != file:
            del self._kept[digest]
        if digest not in self._kept and file and file.is_current():
            self._open(digest, Path(file.path), file)
        return {"found": torch.tensor(digest in self._kept)}

    def receive_version(self, tensors: Tensors) -> None:
        """Write the next "bytes" of a relayed file, if the message has any."""
        if tensors:
            self._incoming = self._incoming or tempfile.NamedTemporaryFile()  # noqa: SIM115
            self._incoming.write(tensors["bytes"].numpy().data)
            self._incoming.flush()

    def open_version(self, tensors: Tensors, *, digest: str, stamp: _JsonStamp | None) -> None:
        """Map the file that was relayed to this rank, if one was."""
        if self._incoming:
            self._open(digest, Path(self._incoming.name), FileStamp(*stamp) if stamp else None)
            self._drop_incoming()

    def recover(self, operation: str) -> None:
        self._drop_incoming()
        super().recover(operation)

    def _open(self, digest: str, path: Path, stamp: FileStamp | None) -> None:
        self._kept[digest] = _Kept(adapters.parse(path, config=None, program=self.program, trusted=True), stamp)

    def _drop_incoming(self) -> None:
        self._incoming = None  # which deletes the file


def _buffers(parts: Iterable[memoryview]) -> Iterator[bytearray]:
    """Cut or join a file's parts into full buffers, and a last one."""
    buffer = bytearray()
    for part in parts:
        while len(part):
            room = _BUFFER_BYTES - len(buffer)
            buffer += part[:room]
            part = part[room:]
            if len(buffer) == _BUFFER_BYTES:
                yield buffer
                buffer = bytearray()
    if buffer:
        yield buffer


def _relay(ranks: Ranks[Any], version: Version, lacking: Sequence[bool]) -> None:
    base_model = ranks.engine.program.name
    progress = Progress("relay", version.digest, total_bytes=version.file_layout(base_model).size)
    for buffer in _buffers(version.file_parts(base_model)):
        message = Message({"bytes": torch.frombuffer(buffer, dtype=torch.uint8)})
        ranks.lead("receive_version", [message if lacks else Message() for lacks in lacking])
        progress.add(len(buffer))


def share(ranks: Ranks[Any], version: Version) -> None:
    """Have each rank's `VersionWorker` keep the version. Call it on `ranks.thread`, just before its use."""
    ranks.engine.keep(version)
    if ranks.count == 1:
        return
    messages = [Message({}, {"digest": version.digest, "stamp": version.file})] * ranks.count
    lacking = [not reply["found"] for reply in ranks.lead("find_version", messages)]
    if any(lacking):
        _relay(ranks, version, lacking)
        ranks.lead("open_version", messages)
