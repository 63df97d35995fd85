"""Moves tensors out of a process's memory, into a nameless file whose pages the machine keeps only if it has room."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from samebits.kernels.quantised import Matrix, mapped, parts

_ALIGNMENT = 64  # bytes


def _aligned_bytes(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


def spilled(matrices: Mapping[str, Matrix], folder: Path | None = None) -> dict[str, Matrix]:
    """Return copies that live in one file in `folder`, or in the temporary folder. The file goes when they do."""
    size = sum(_aligned_bytes(tensor) for matrix in matrices.values() for tensor in parts(matrix))
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, size)  # so that a full disk is an error here, and not a SIGBUS later
        unused = torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8, device="cpu")

    def copied(tensor: Tensor) -> Tensor:
        nonlocal unused
        place = unused[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        unused = unused[_aligned_bytes(tensor) :]
        return place.copy_(tensor)

    return {name: mapped(copied, matrix) for name, matrix in matrices.items()}
