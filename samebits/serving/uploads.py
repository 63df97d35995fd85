"""Receives an adapter's files from a stream of chunks. The weights go to disk as they arrive."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from samebits.errors import ExhaustedError, InvalidInputError
from samebits.serving.files import append
from samebits.serving.progress import Progress
from samebits_client.adapter_files import CONFIG_FILE, WEIGHTS_FILE
from samebits_client.v1.types_pb2 import FileChunk

_MAX_CONFIG_MIB = 64
_BUFFER_BYTES = 8 << 20


def _other_files(names: set[str]) -> InvalidInputError:
    return InvalidInputError(f"an adapter is the files {CONFIG_FILE} and {WEIGHTS_FILE}, not {sorted(names)}")


async def receive(chunks: AsyncIterator[FileChunk], weights: Path, *, max_mib: int) -> bytes:
    """Append the weights to an empty file, and return the config."""
    names = set()
    config = bytearray()
    unwritten = bytearray()
    received_bytes = 0
    progress = Progress("upload", "an adapter", total_bytes=None)
    async for chunk in chunks:
        names.add(chunk.name)
        if chunk.name not in (CONFIG_FILE, WEIGHTS_FILE):
            raise _other_files(names)
        data = chunk.data
        received_bytes += len(data) or len(chunk.name)  # so that endless empty chunks reach the limit too
        if received_bytes > max_mib << 20:
            raise ExhaustedError(f"the adapter is over the limit of {max_mib} MiB (--max-adapter-mib)")
        (config if chunk.name == CONFIG_FILE else unwritten).extend(data)
        if len(config) > _MAX_CONFIG_MIB << 20:
            raise ExhaustedError(f"{CONFIG_FILE} is over the limit of {_MAX_CONFIG_MIB} MiB")
        if len(unwritten) >= _BUFFER_BYTES:
            await asyncio.to_thread(append, weights, [memoryview(unwritten)])
            unwritten = bytearray()
        progress.add(len(data))
    if names != {CONFIG_FILE, WEIGHTS_FILE}:
        raise _other_files(names)
    await asyncio.to_thread(append, weights, [memoryview(unwritten)])
    return bytes(config)
