"""The names of a PEFT adapter's files, and files as the streams of chunks in which gRPC carries them."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

from samebits_client.v1.types_pb2 import FileChunk

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_WEIGHTS_FILE = "adapter_model.bin"
_CHUNK_BYTES = 1 << 20


def only_a_pickle(folder: str | Path) -> str:
    """Explain why a folder whose weights are pickled is refused.

    Args:
        folder: The PEFT folder.

    Returns:
        The error's message.
    """
    return (
        f"{folder} has only {PICKLED_WEIGHTS_FILE}, a pickle, which is never read; save the adapter again with"
        " save_pretrained(safe_serialization=True)"
    )


def to_chunks(files: Mapping[str, bytes | memoryview]) -> Iterator[FileChunk]:
    """Cut files into chunks that each fit in one gRPC message.

    Args:
        files: Each file's content, by its name.

    Yields:
        The chunks, file after file. An empty file has one empty chunk, so that its name arrives.
    """
    for name, data in files.items():
        for start in range(0, max(len(data), 1), _CHUNK_BYTES):
            yield FileChunk(name=name, data=bytes(data[start : start + _CHUNK_BYTES]))


def read_chunks(name: str, file: BinaryIO) -> Iterator[FileChunk]:
    """Read a file in chunks that each fit in one gRPC message.

    Args:
        name: The name that the chunks carry.
        file: An open file.

    Yields:
        The chunks. An empty file has one empty chunk, so that its name arrives.
    """
    yield FileChunk(name=name, data=file.read(_CHUNK_BYTES))
    while data := file.read(_CHUNK_BYTES):
        yield FileChunk(name=name, data=data)


def from_chunks(chunks: Iterable[FileChunk]) -> dict[str, bytes]:
    """Put files together again from their chunks.

    Args:
        chunks: The chunks, with those of each file in order.

    Returns:
        Each file's content, by its name.
    """
    pieces_by_file: dict[str, list[bytes]] = {}
    for chunk in chunks:
        pieces_by_file.setdefault(chunk.name, []).append(chunk.data)
    return {name: b"".join(pieces) for name, pieces in pieces_by_file.items()}


def write_chunks(chunks: Iterable[FileChunk], folder: Path) -> None:
    """Write files as their chunks arrive.

    Args:
        chunks: The chunks, file after file.
        folder: An existing folder. Whatever the chunks are named, nothing is written outside it.
    """
    for name, of_file in groupby(chunks, key=lambda chunk: chunk.name):
        with (folder / Path(name).name).open("wb") as file:
            file.writelines(chunk.data for chunk in of_file)
