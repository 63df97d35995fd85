"""A session's rounded weights on their way out of the ranks. Rank 0 holds one buffer of them at a time."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from samebits.adapters.file import FileLayout
from samebits.loading.safetensors_parts import raw_bytes
from samebits.serving.progress import Progress
from samebits.serving.ranks import Ranks
from trainer_service.parameters import exports
from trainer_service.parameters.config import SessionConfig
from trainer_service.parameters.exports import Piece
from trainer_service.worker.engine import Engine


async def present_digest(ranks: Ranks[Engine], state_key: str, config: SessionConfig) -> str:
    """Return the digest of a state's rounded weights. The ranks share out the hashing."""
    digests = await ranks.all("digests", session=state_key)
    return exports.export_digest(config, ranks.engine.program, digests)


@dataclass(frozen=True)
class Export:
    """The file of a state's rounded weights. The state must not change until that has been read."""

    digest: str
    layout: FileLayout
    _buffers: Sequence[Sequence[Piece]]
    _ranks: Ranks[Engine]
    _state_key: str

    @staticmethod
    async def of(ranks: Ranks[Engine], state_key: str, config: SessionConfig) -> "Export":
        """Find the digest first, since a sampler is told it before the bytes, and a header may state it."""
        digest = await present_digest(ranks, state_key, config)
        layout, buffers = await asyncio.to_thread(exports.plan, config, ranks.engine.program, digest)
        return Export(digest, layout, _buffers=buffers, _ranks=ranks, _state_key=state_key)

    async def batches(self) -> AsyncIterator[list[memoryview]]:
        """Yield the file in batches of parts. Each takes one short operation, so the watchdog sees progress."""
        progress = Progress("publish", self.digest, total_bytes=self.layout.size)
        yield [memoryview(self.layout.header)]
        for pieces in self._buffers:
            values = await self._ranks.all("export", session=self._state_key, pieces=pieces)
            parts = [raw_bytes(values.pop(piece.key)) for piece in pieces]
            progress.add(sum(map(len, parts)))
            yield parts
