"""The files of a PEFT adapter, and files as streams of chunks."""

from collections.abc import Iterable, Iterator, Mapping

from samebits_client.v1.types_pb2 import FileChunk

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_CHUNK_BYTES = 1 << 20


def to_chunks(files: Mapping[str, bytes]) -> Iterator[FileChunk]:
    for name, data in files.items():
        for first in range(0, max(len(data), 1), _CHUNK_BYTES):
            yield FileChunk(name=name, data=data[first : first + _CHUNK_BYTES])


def from_chunks(chunks: Iterable[FileChunk]) -> dict[str, bytes]:
    pieces: dict[str, list[bytes]] = {}
    for chunk in chunks:
        pieces.setdefault(chunk.name, []).append(chunk.data)
    return {name: b"".join(parts) for name, parts in pieces.items()}
