"""The kernels: numba on CPUs, Triton and cuBLAS on GPUs, behind `interface.Kernels`."""

import torch

from samebits.errors import UnsupportedError
from samebits.kernels.interface import Kernels


def select(device: str | torch.device = "auto", accumulator: str | None = None) -> Kernels:
    """The kernels of a device, with its native accumulator unless another is named."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind = str(device).partition(":")[0]
    if kind == "cpu":
        from samebits.kernels.cpu import CpuKernels

        return CpuKernels(accumulator or "fma")
    if kind != "cuda":
        raise UnsupportedError(f"device '{device}' is not supported; use auto, cpu or cuda")
    if not torch.cuda.is_available():
        raise UnsupportedError(f"device '{device}' was asked for, but torch sees no GPU")
    from samebits.kernels.gpu import GpuKernels

    kernels = GpuKernels.for_device(torch.device(device))
    if accumulator not in (None, kernels.accumulator):
        raise UnsupportedError(f"this GPU has the '{kernels.accumulator}' accumulator, not '{accumulator}'")
    return kernels
