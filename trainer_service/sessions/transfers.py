"""Moves a session's state between the ranks and a checkpoint's shards, so that no process ever holds all of it.

A transfer is many short operations of the ranks, in each of which a rank moves at most one buffer. So the watchdog
sees progress, and other sessions' steps run in between.

A rank that *sees* the state folder reads and writes there itself. For a rank on a machine that does not, rank 0 relays
the bytes.
"""

import asyncio
import contextlib
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from samebits.kernels.quantised import Matrix
from samebits.serving.files import PARTIAL
from samebits.serving.progress import Progress
from samebits.serving.ranks import Message, Ranks, Tensors
from trainer_service.parameters import shards
from trainer_service.parameters.config import SessionConfig
from trainer_service.parameters.full_weights import master_values
from trainer_service.parameters.optimizer import state_shapes
from trainer_service.parameters.shards import VALUE_BYTES, Checksum, Extent, Shards, Span
from trainer_service.worker.engine import Engine

T = TypeVar("T")

BUFFER_BYTES = 16 << 20  # All the ranks for which rank 0 relays share one.


@dataclass(frozen=True)
class _Holdings:
    """What each rank holds of the state, and which ranks see the state folder."""

    spans: Sequence[Sequence[Span]]  # by rank
    seeing: Sequence[int]

    def buffer_values(self, rank: int) -> int:
        """Return how many values a rank may move in one operation."""
        sharers = 1 if rank in self.seeing else len(self.spans) - len(self.seeing)
        return BUFFER_BYTES // VALUE_BYTES // sharers

    def rounds(self, spans: Mapping[int, Sequence[Span]]) -> Iterator[dict[int, list[Span]]]:
        """Cut each rank's spans into buffers, and yield those of one operation at a time."""
        return _side_by_side({rank: _buffers(own, self.buffer_values(rank)) for rank, own in spans.items()})


class Transfers:
    """Saves and loads the state that the ranks hold under one key. Only one transfer may run at a time."""

    def __init__(self, ranks: Ranks[Engine], state_key: str, config: SessionConfig) -> None:
        self._ranks = ranks
        self._state_key = state_key
        self._shapes = state_shapes(config, ranks.engine.program)

    async def save(self, path: str, folder: Path) -> dict[Path, str]:
        """Write the state into new partial files in the folder of the checkpoint `path`, and return their SHA-256s."""
        holdings = await self._holdings(folder)
        spans = await asyncio.to_thread(_shared_out, holdings)
        progress = Progress("save", path, total_bytes=_bytes_of(spans))
        files = {rank: await asyncio.to_thread(_new_partial_file, folder) for rank in spans}
        relayed = {rank: Checksum() for rank in spans if rank not in holdings.seeing}
        digests: dict[int, bytes] = {}

        for buffers in holdings.rounds(spans):
            messages = {}
            for rank, buffer in buffers.items():
                is_first = rank not in digests
                tensors = {"header": self._header(spans[rank])} if is_first else {}
                if rank in relayed and is_first:
                    await asyncio.to_thread(relayed[rank].append, files[rank], tensors.pop("header"))
                messages[rank] = Message(tensors, {"spans": buffer, "file": "" if rank in relayed else files[rank]})
            replies = await self._each("write_state", messages)
            for rank in buffers:
                if rank in relayed:
                    await asyncio.to_thread(relayed[rank].append, files[rank], replies[rank].pop("values"))
                    digests[rank] = relayed[rank].digest()
                else:
                    digests[rank] = replies[rank]["digest"].numpy().tobytes()
            progress.add(_bytes_of(buffers))
        return {Path(files[rank]): digests[rank].hex() for rank in spans}

    async def load(self, source: Shards | Mapping[str, Matrix], *, keys: Sequence[str]) -> None:
        """Overwrite these tensors of the state, from a checkpoint or from tensors that rank 0 has."""
        if isinstance(source, Shards):
            holdings = await self._holdings(source.files[0].parent)
            await self._verify(source, holdings.seeing)
        else:
            holdings = await self._holdings(folder=None)

        wanted = set(keys)
        spans = {rank: [span for span in own if span.key in wanted] for rank, own in enumerate(holdings.spans)}
        progress = Progress("load", source.path if isinstance(source, Shards) else "an adapter", _bytes_of(spans))
        for buffers in holdings.rounds(spans):
            messages = {
                rank: await asyncio.to_thread(_filling, buffer, source, sees_folder=rank in holdings.seeing)
                for rank, buffer in buffers.items()
            }
            await self._each("read_state", messages)
            progress.add(_bytes_of(buffers))
        await self._ranks.all("round_masters", session=self._state_key)

    async def _verify(self, source: Shards, seeing: Sequence[int]) -> None:
        """Have each shard checked against its name, by one of the ranks that see it."""
        sizes = await asyncio.to_thread(lambda: {file: file.stat().st_size for file in source.files})
        progress = Progress("verify", source.path, total_bytes=sum(sizes.values()))
        extents: dict[int, list[Extent]] = {rank: [] for rank in seeing}
        for index, (file, size) in enumerate(sizes.items()):
            own = extents[seeing[index % len(seeing)]]
            own += [Extent(str(file), at, min(BUFFER_BYTES, size - at)) for at in range(0, size, BUFFER_BYTES)]

        for buffers in _side_by_side(extents):
            messages = {rank: Message({}, {"extent": extent}) for rank, extent in buffers.items()}
            replies = await self._each("hash_shard", messages)
            for rank, extent in buffers.items():
                file = Path(extent.file)
                if extent.offset + extent.size == sizes[file]:
                    shards.check_digest(source.path, file, replies[rank]["digest"].numpy().tobytes())
                progress.add(extent.size)

    async def _holdings(self, folder: Path | None) -> _Holdings:
        """Ask the ranks. One sees the folder if it finds a file that rank 0 has just made there."""
        probe = ""
        if folder and self._ranks.count > 1:
            with contextlib.suppress(OSError):  # Rank 0 then relays for all the others.
                probe = await asyncio.to_thread(_new_partial_file, folder)
        try:
            replies = await self._each("describe_state", {}, probe=probe)
        finally:
            if probe:
                await asyncio.to_thread(Path(probe).unlink, missing_ok=True)

        seeing = [rank for rank, reply in enumerate(replies) if reply["sees_probe"] or (folder and rank == 0)]
        spans = await asyncio.to_thread(lambda: [self._spans(reply["bounds"]) for reply in replies])
        return _Holdings(spans, seeing)

    def _spans(self, bounds: Tensor) -> list[Span]:
        spans = [Span(key, start, stop) for key, (start, stop) in zip(self._shapes, bounds.tolist(), strict=True)]
        return [span for span in spans if span.size]

    def _header(self, spans: Sequence[Span]) -> Tensor:
        return torch.frombuffer(bytearray(shards.header(spans, self._shapes)), dtype=torch.uint8)

    async def _each(self, operation: str, messages: Mapping[int, Message], **common: object) -> list[Tensors]:
        """Run an operation on the state. A rank without a message gets only the `common` arguments."""
        complete = []
        for rank in range(self._ranks.count):
            own = messages.get(rank, Message())
            complete.append(Message(own.tensors, {"session": self._state_key, **common, **own.arguments}))
        return await self._ranks.each(operation, complete)


def _shared_out(holdings: _Holdings) -> dict[int, list[Span]]:
    """Give each span to one of the ranks that hold it, evenly, and where possible to one that sees the folder.

    Replicas do not share out less than a buffer each, so a small checkpoint of data-parallel ranks is one file.
    """
    holders: dict[Span, list[int]] = {}
    for rank, own in enumerate(holdings.spans):
        for span in own:
            holders.setdefault(span, []).append(rank)
    by_replicas: dict[tuple[int, ...], list[Span]] = {}
    for span, ranks in holders.items():
        by_replicas.setdefault(tuple(ranks), []).append(span)

    shares: dict[int, list[Span]] = {}
    loads = [0] * len(holdings.spans)
    for replicas, spans in by_replicas.items():
        candidates = [rank for rank in replicas if rank in holdings.seeing] or replicas
        buffers = math.ceil(sum(span.size for span in spans) * VALUE_BYTES / BUFFER_BYTES)
        for span in spans:
            writer = min(candidates[:buffers], key=lambda rank: loads[rank])
            shares.setdefault(writer, []).append(span)
            loads[writer] += span.size
    return shares


def _buffers(spans: Iterable[Span], capacity: int) -> Iterator[list[Span]]:
    """Cut spans, in order, into lists of at most `capacity` values."""
    buffer: list[Span] = []
    room = capacity
    for span in spans:
        start = span.start
        while start < span.stop:
            if not room:
                yield buffer
                buffer = []
                room = capacity
            taken = min(room, span.stop - start)
            buffer.append(Span(span.key, start, start + taken))
            start += taken
            room -= taken
    if buffer:
        yield buffer


def _side_by_side(jobs: Mapping[int, Iterable[T]]) -> Iterator[dict[int, T]]:
    """Yield the next job of each rank that has one left, until none has."""
    for next_jobs in zip_longest(*jobs.values()):
        yield {rank: job for rank, job in zip(jobs, next_jobs, strict=True) if job is not None}


def _values(matrix: Matrix, span: Span) -> Tensor:
    """Return a span of a stored weight in float32. Only the rows that it touches are read."""
    row_size = math.prod(matrix.shape[1:])
    first_row, offset = divmod(span.start, row_size)
    rows = matrix[first_row : math.ceil(span.stop / row_size)]
    return master_values(rows).reshape(-1)[offset : offset + span.size].float()


def _filling(spans: Sequence[Span], source: Shards | Mapping[str, Matrix], *, sees_folder: bool) -> Message:
    """Return the message that fills these spans of a rank: where it finds their values, or else the values."""
    if not isinstance(source, Shards):
        pieces = [_values(source[span.key], span) for span in spans]
        return Message({"values": torch.cat(pieces)}, {"spans": spans})
    extents = [extent for span in spans for extent in source.extents(span)]
    if sees_folder:
        return Message({}, {"spans": spans, "extents": extents})
    return Message({"values": shards.read_values(extents)}, {"spans": spans})


def _bytes_of(spans: Mapping[int, Sequence[Span]]) -> int:
    return VALUE_BYTES * sum(span.size for own in spans.values() for span in own)


def _new_partial_file(folder: Path) -> str:
    """Make an empty file with a new name. The checkpoint's next tidying, or the next start, removes what is left."""
    descriptor, file = tempfile.mkstemp(suffix=PARTIAL, prefix=".", dir=folder)
    os.close(descriptor)
    return file
