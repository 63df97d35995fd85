"""A file that is read while it is still being written."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from pathlib import Path

from samebits.serving.files import append

_READ_BYTES = 4 << 20  # at a time


class GrowingFile:
    """Has one writer and any number of readers. A slow reader holds up no one, and nothing waits in memory for it.

    If the writer fails, the readers must be cancelled.
    """

    def __init__(self, path: Path, size: int) -> None:
        """`path` is an empty file, and `size` is the number of bytes that it will have."""
        self.path = path
        self._size = size
        self._written = 0
        self._grown = asyncio.Condition()

    async def write(self, batches: AsyncIterable[Sequence[memoryview]]) -> None:
        """Write the whole content, which comes in batches of parts."""
        async for parts in batches:
            await asyncio.to_thread(append, self.path, parts)
            async with self._grown:
                self._written += sum(map(len, parts))
                self._grown.notify_all()
        assert self._written == self._size

    async def read(self) -> AsyncIterator[bytes]:
        """Yield the whole content, as soon as each chunk is there."""
        with self.path.open("rb", buffering=0) as file:
            while file.tell() < self._size:
                async with self._grown:
                    await self._grown.wait_for(lambda: self._written > file.tell())
                yield await asyncio.to_thread(file.read, _READ_BYTES)
