"""A GPU's kernels: Triton, with cuBLAS for large products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.errors import UnsupportedError
from samebits.kernels.gpu import (
    attention,
    attention_backward,
    delta,
    delta_backward,
    elementwise,
    experts,
    gated,
    head,
    indexer,
    listed,
    listed_backward,
    output_gate,
    quantised,
    rowwise,
    sinkhorn,
)
from samebits.kernels.gpu.product import FEW_ROWS, Dispatch, matmul
from samebits.kernels.gpu.router import TableRouter
from samebits.kernels.interface import Kernels, Products, Router
from samebits.kernels.quantised import Matrix, Quantised
from samebits.kernels.records import Assignment


class GpuKernels(Kernels):
    def __init__(self, device: torch.device, accumulator: str) -> None:
        self.device, self.accumulator = device, accumulator
        self.products = Dispatch()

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
        weight: Matrix,
        addend: Tensor | None = None,
        scale: float = 1.0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        if isinstance(weight, Quantised) and len(x) <= FEW_ROWS:
            return quantised.product(x, weight, addend, dtype)
        return self.products(x, self.widened(weight), addend, scale, dtype)

    def matmul(self, a: Tensor, b: Matrix, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
        return matmul(a, self.widened(b), dtype, into)

    def router(self, names: Sequence[str], slots: int, max_rank: int) -> Router:
        return TableRouter(self, names, slots, max_rank)

    def by_expert(self, assignment: Assignment) -> Products:
        return experts.ByExpert(assignment)

    def adapted_swiglu(self, base: Tensor, low: Tensor, b: Tensor) -> Tensor:
        return (gated.swiglu if gated.fits(len(b) // 2, low.shape[1]) else super().adapted_swiglu)(base, low, b)

    def adapted_swiglu_backward(
        self, grad: Tensor, base: Tensor, low: Tensor, b: Tensor, grad_low: Tensor, a: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        fits = gated.fits(len(b) // 2, low.shape[1], len(a))
        return (gated.swiglu_backward if fits else super().adapted_swiglu_backward)(grad, base, low, b, grad_low, a)

    widened = staticmethod(quantised.widened)
    add_norm = staticmethod(rowwise.add_norm)
    swiglu = staticmethod(rowwise.swiglu)
    rotate = staticmethod(rowwise.rotate)
    gate = staticmethod(output_gate.gate)
    attend = staticmethod(attention.attend)
    attend_listed = staticmethod(listed.attend_listed)
    index = staticmethod(indexer.index)
    function = staticmethod(elementwise.function)
    turn = staticmethod(elementwise.turn)
    balance = staticmethod(sinkhorn.balance)
    delta = staticmethod(delta.delta)
    choose = staticmethod(experts.choose)
    assign = staticmethod(experts.assign)
    fold = staticmethod(experts.fold)
    distribution = staticmethod(head.distribution)
    logprobs = staticmethod(head.logprobs)
    draw = staticmethod(head.draw)

    norm_backward = staticmethod(rowwise.norm_backward)
    swiglu_backward = staticmethod(rowwise.swiglu_backward)
    rotate_backward = staticmethod(rowwise.rotate_backward)
    attend_backward = staticmethod(attention_backward.attend_backward)
    listed_slopes = staticmethod(listed_backward.listed_slopes)
    delta_backward = staticmethod(delta_backward.delta_backward)
    fold_backward = staticmethod(experts.fold_backward)
    balance_backward = staticmethod(sinkhorn.balance_backward)
    gate_backward = staticmethod(output_gate.gate_backward)
    logprobs_backward = staticmethod(head.logprobs_backward)
