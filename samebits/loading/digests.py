"""Digests of tensors. They name the values that the kernels read, however a file stores them."""

import hashlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from samebits.distributed.group import Group, cut, sizes
from samebits.kernels.quantised import Matrix, dequantise, mapped
from samebits.layers.checkpoint_layer import pieces
from samebits.loading.safetensors_parts import raw_bytes

T = TypeVar("T")

_DIGEST_BYTES = 32
_MAX_THREADS = 16
_HASHED_VALUES = 1 << 20  # at a time, in each thread


def new_digest(shape: Sequence[int]) -> "hashlib._Hash":
    """Begin a tensor's digest. Its values' bytes come next."""
    return hashlib.sha256(repr(list(shape)).encode())


def values_digest(shape: Sequence[int], read: Callable[[slice], Matrix], dtype: torch.dtype = torch.bfloat16) -> str:
    """Return the SHA-256 of a tensor's shape, and of its values' bytes in `dtype`. `read` gives some of its rows."""
    digest = new_digest(shape)
    for rows in pieces(shape, range(shape[0])):
        values = dequantise(read(cut(rows))).detach().to("cpu", dtype)
        digest.update(raw_bytes(values))
        del values  # before the next piece is read
    return digest.hexdigest()


def tensor_digest(tensor: Matrix) -> str:
    """Return the `values_digest` of a tensor in memory, as bf16."""
    return values_digest(tensor.shape, read=lambda rows: tensor[rows])


def matrix_digest(matrix: Matrix) -> str:
    """Return the `values_digest` of a weight as the kernels read it: in float32 if it is held so, and else in bf16."""
    digest = new_digest(matrix.shape)
    all_rows = mapped(lambda tensor: tensor.detach().reshape(-1, tensor.shape[-1]), matrix)
    for rows in pieces(all_rows.shape, range(len(all_rows)), most_values=_HASHED_VALUES):
        digest.update(raw_bytes(dequantise(all_rows[cut(rows)]).cpu()))
    return digest.hexdigest()


def host_digests(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Return the `tensor_digest` of each of many bf16 tensors on the host.

    Most are small, and for those the threads only hash. Calls to torch would make them queue for the GIL.
    """
    contents = {name: raw_bytes(tensor) for name, tensor in tensors.items() if tensor.is_contiguous()}

    def digest_of(name: str) -> str:
        digest = new_digest(tensors[name].shape)
        # As a matrix, a permuted tensor is copied in tiles.
        digest.update(contents[name] if name in contents else raw_bytes(tensors[name].flatten(1)))
        return digest.hexdigest()

    return in_threads(digest_of, tensors)


def in_threads(job: Callable[[str], T], names: Collection[str]) -> dict[str, T]:
    """Return `job(name)` by name. Threads pay off for hashing and copying, which release the GIL."""
    with ThreadPoolExecutor(max_workers=min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        return dict(zip(names, pool.map(job, names), strict=True))


def shared_out(
    digest_of: Callable[[str], str], names: Sequence[str], *, group: Group, device: torch.device
) -> dict[str, str]:
    """Return each name's digest. Each rank of the group works some out, and they all-gather the rest."""
    own = in_threads(digest_of, names[cut(group.own(len(names)))])
    if group.alone:
        return own
    own_bytes = [list(bytes.fromhex(digest)) for digest in own.values()]
    own_rows = torch.tensor(own_bytes, dtype=torch.uint8, device=device).view(-1, _DIGEST_BYTES)
    all_rows = group.gather(own_rows, sizes(len(names), group.size)).tolist()
    return {name: bytes(row).hex() for name, row in zip(names, all_rows, strict=True)}
