"""What the first machine of a sampler tells the others, since they share no folder: its settings, and adapters' files.

Every rank must make the same calls here, in the same order. JSON and plain bytes travel over gloo; nothing is pickled.
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from sglang.srt.runtime_context import get_parallel, get_server_args
from torch import Tensor

from samebits.errors import InvalidInputError, UnavailableError
from samebits.sglang_plugin import SPOOL
from samebits_client.adapter_files import CONFIG_FILE, WEIGHTS_FILE

_Json = TypeVar("_Json")

_CHUNK_BYTES = 16 << 20
_RECEIVED = "received"  # the folder, in the spool, of the files that are being loaded
# Each rank runs a scheduler of its own. With other values of these flags, they would form different batches.
_SHARED_FLAGS = (
    "max_total_tokens",
    "context_length",
    "chunked_prefill_size",
    "page_size",
    "max_running_requests",
    "max_mamba_cache_size",
    "max_lora_rank",
    "max_device_loras",
    "disable_radix_cache",
    "speculative_algorithm",
    "speculative_num_draft_tokens",
)


def _host_group() -> dist.ProcessGroup:
    return get_parallel().tp_group.cpu_group


def from_first_rank(value: _Json) -> _Json:
    """Return the first rank's `value`, which JSON must be able to hold. On one machine, every rank has the same."""
    if get_parallel().nnodes == 1:
        return value
    text = json.dumps(value).encode()
    length = torch.tensor(len(text), device="cpu")
    dist.broadcast(length, src=0, group=_host_group())
    buffer = bytearray(text if dist.get_rank() == 0 else bytes(int(length)))
    dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), src=0, group=_host_group())
    return json.loads(buffer)


def check_machines_agree() -> None:
    """Refuse to start if this machine was given other flags than the first."""
    own_flags = {name: getattr(get_server_args(), name) for name in _SHARED_FLAGS}
    for name, first_value in from_first_rank(own_flags).items():
        if own_flags[name] != first_value:
            raise InvalidInputError(
                f"--{name.replace('_', '-')} is {own_flags[name]} here and {first_value} on the first machine;"
                " give every machine the same value"
            )


@contextmanager
def on_this_machine(path: Path) -> Iterator[Path]:
    """Yield where this rank can read the adapter's file or PEFT folder that the first machine has at `path`.

    The first rank of each other machine receives a copy, which lasts until all ranks have left the block.
    """
    parallel = get_parallel()
    if parallel.nnodes == 1:
        yield path
        return

    rank = dist.get_rank()
    ranks_per_machine = parallel.tp_size // parallel.nnodes
    receivers = range(ranks_per_machine, parallel.tp_size, ranks_per_machine)
    folder = Path(os.environ[SPOOL], _RECEIVED)
    contents, failure = _mapped_files(path) if rank == 0 else ({}, "")
    sizes = from_first_rank({name: len(content) for name, content in contents.items()})
    try:
        if rank == 0:
            _send(contents, receivers)
        elif rank in receivers:
            failure = _receive(sizes, folder)
        _raise_any_failure(failure)
        yield path if rank < ranks_per_machine else folder / path.name
    finally:
        dist.barrier(group=_host_group())
        if rank in receivers:
            shutil.rmtree(folder, ignore_errors=True)


def _mapped_files(path: Path) -> tuple[dict[str, Tensor], str]:
    """Return the bytes of an adapter's files, by their paths below the parent of `path`, or else why it cannot."""
    contents = {}
    try:
        for file in [path / CONFIG_FILE, path / WEIGHTS_FILE] if path.is_dir() else [path]:
            content = torch.from_file(
                str(file), shared=False, size=file.stat().st_size, dtype=torch.uint8, device="cpu"
            )
            contents[str(file.relative_to(path.parent))] = content
    except (OSError, RuntimeError, ValueError) as error:
        return {}, f"cannot read the adapter: {error}"
    return contents, ""


def _send(contents: Mapping[str, Tensor], receivers: range) -> None:
    for content in contents.values():
        for start in range(0, len(content), _CHUNK_BYTES):
            for receiver in receivers:
                dist.send(content[start : start + _CHUNK_BYTES], dst=receiver, group=_host_group())


def _received_chunks(size: int) -> Iterator[memoryview]:
    """Yield a file's bytes as they arrive. Each chunk is overwritten by the next."""
    buffer = torch.empty(min(size, _CHUNK_BYTES), dtype=torch.uint8, device="cpu")
    for start in range(0, size, _CHUNK_BYTES):
        chunk = buffer[: size - start]
        dist.recv(chunk, src=0, group=_host_group())
        yield chunk.numpy().data


def _receive(sizes: Mapping[str, int], folder: Path) -> str:
    """Write the files that `_send` sends into `folder`. Return why that failed, if it did."""
    failure = ""
    for name, size in sizes.items():
        chunks = _received_chunks(size)
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                for chunk in chunks:
                    file.write(chunk)
        except OSError as error:
            failure = f"machine {get_parallel().node_rank} cannot store the adapter: {error}"
            for _ in chunks:  # or the sender would wait for ever
                pass
    return failure


def _raise_any_failure(own_failure: str) -> None:
    """Wait for all ranks, and raise on each if one has failed. SGLang joins their messages in its answer."""
    failures = torch.tensor(int(bool(own_failure)), device="cpu")
    dist.all_reduce(failures, group=_host_group())
    if failures:
        raise UnavailableError(own_failure or "the adapter did not reach every machine")
