"""A GPU's kernels: Triton, with cuBLAS for large products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.errors import UnsupportedError
from samebits.kernels.gpu import attention, attention_backward, gated, head, rowwise
from samebits.kernels.gpu.product import Products, matmul
from samebits.kernels.gpu.router import TableRouter
from samebits.kernels.interface import Kernels, Router


class GpuKernels(Kernels):
    def __init__(self, device: torch.device, accumulator: str) -> None:
        self.device, self.accumulator = device, accumulator
        self.products = Products()

    @staticmethod
    def for_device(device: torch.device) -> "GpuKernels":
        """Also makes the device current, since Triton launches there."""
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        torch.cuda.set_device(device)
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            raise UnsupportedError(f"{torch.cuda.get_device_name(device)} has no bf16 tensor cores")
        return GpuKernels(device, "hopper" if major == 9 else f"sm_{major}{minor}")

    def product(
        self,
        x: Tensor,
        weight: Tensor,
        addend: Tensor | None = None,
        scale: float = 1.0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        return self.products(x, weight, addend, scale, dtype)

    def router(self, names: Sequence[str], slots: int, max_rank: int) -> Router:
        return TableRouter(self, names, slots, max_rank)

    def adapted_swiglu(self, base: Tensor, low: Tensor, b: Tensor) -> Tensor:
        return (gated.swiglu if low.shape[1] <= gated.MAX_RANK else super().adapted_swiglu)(base, low, b)

    def adapted_swiglu_backward(
        self, grad: Tensor, base: Tensor, low: Tensor, b: Tensor, grad_low: Tensor, a: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        fits = max(low.shape[1], len(a)) <= gated.MAX_RANK
        return (gated.swiglu_backward if fits else super().adapted_swiglu_backward)(grad, base, low, b, grad_low, a)

    add_norm = staticmethod(rowwise.add_norm)
    swiglu = staticmethod(rowwise.swiglu)
    rotate = staticmethod(rowwise.rotate)
    attend = staticmethod(attention.attend)
    distribution = staticmethod(head.distribution)
    logprobs = staticmethod(head.logprobs)
    draw = staticmethod(head.draw)

    matmul = staticmethod(matmul)
    norm_backward = staticmethod(rowwise.norm_backward)
    swiglu_backward = staticmethod(rowwise.swiglu_backward)
    rotate_backward = staticmethod(rowwise.rotate_backward)
    attend_backward = staticmethod(attention_backward.attend_backward)
    logprobs_backward = staticmethod(head.logprobs_backward)
