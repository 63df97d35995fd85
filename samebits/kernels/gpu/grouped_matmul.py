"""The matmuls of a mixture of experts, in which each row is multiplied by its own expert's matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.gpu.launch import cdiv, launcher
from samebits.kernels.gpu.matmul import triton_matmul
from samebits.kernels.gpu.quantised import quantised_input_gradient, quantised_matmul
from samebits.kernels.interface import Matmuls
from samebits.kernels.quantised import Matrix, Quantised
from samebits.kernels.records import ExpertAssignment

# These only tune speed. A LoRA weight's gradient is thin, so its tile has a long side and a short one.
_LONG_SIDE = 128
_SHORT_SIDE = 32
_ASSIGNMENTS_PER_TURN = 64


@launcher
@triton.jit
def _weight_gradient_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    order_ptr: tl.tensor,
    expert_starts_ptr: tl.tensor,
    rows_per_input: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ADDS_TO_OUT: tl.constexpr,
) -> None:
    """Compute `grad.T @ x` over each expert's rows. One program takes a [BLOCK_M, BLOCK_N] tile of one expert.

    grad is [assignments, M], x [assignments / rows_per_input, N], and out float32 [experts, M, N].
    """
    outputs = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    inputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    expert = tl.program_id(2)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    end = tl.load(expert_starts_ptr + expert + 1)
    start = tl.load(expert_starts_ptr + expert)
    for first_place in range(start, end, BLOCK_K):
        places = first_place + tl.arange(0, BLOCK_K)
        rows = tl.load(order_ptr + places, mask=places < end, other=0).to(tl.int64)[:, None]
        row_mask = places[:, None] < end
        grad = tl.load(grad_ptr + rows * M + outputs[None, :], mask=row_mask & (outputs[None, :] < M), other=0.0)
        input_rows = rows // rows_per_input
        x = tl.load(x_ptr + input_rows * N + inputs[None, :], mask=row_mask & (inputs[None, :] < N), other=0.0)
        accumulator = tl.dot(tl.trans(grad), x, accumulator)
    out_ptrs = out_ptr + (expert.to(tl.int64) * M + outputs[:, None]) * N + inputs[None, :]
    out_mask = (outputs[:, None] < M) & (inputs[None, :] < N)
    if ADDS_TO_OUT:
        accumulator += tl.load(out_ptrs, mask=out_mask)
    tl.store(out_ptrs, accumulator, mask=out_mask)


class GroupedMatmuls(Matmuls):
    """Matmuls whose weights have a matrix for each expert, and whose results a row for each token-expert assignment."""

    def __init__(self, assignment: ExpertAssignment) -> None:
        self._assignment = assignment

    def matmul(
        self,
        x: Tensor,
        weight: Matrix,
        addend: Tensor | None = None,
        scale: float = 1.0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        """Return `x @ weight.T * scale + addend` by expert. A quantised weight takes no scale and no addend."""
        if isinstance(weight, Quantised):
            return quantised_matmul(x, weight, dtype=dtype, assignment=self._assignment)
        return triton_matmul(x, weight, addend=addend, scale=scale, dtype=dtype, assignment=self._assignment)

    def backward_matmul(self, a: Tensor, b: Matrix, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
        """Return `a @ b` by expert, added to `into` in place if that is given."""
        if isinstance(b, Quantised):
            return quantised_input_gradient(a, b, dtype=dtype, into=into, assignment=self._assignment)
        return self.matmul(a, b.mT, addend=into, dtype=dtype)

    def weight_gradient(self, grad: Tensor, x: Tensor, into: Tensor | None = None) -> Tensor:
        """Return `grad.T @ x` over each expert's rows, as float32 [experts, outputs, inputs]."""
        experts = len(self._assignment.starts) - 1
        assignments, outputs = grad.shape
        input_rows, inputs = x.shape
        out = grad.new_empty(experts, outputs, inputs, dtype=torch.float32) if into is None else into
        block_m = _LONG_SIDE if outputs > inputs else _SHORT_SIDE
        block_n = _SHORT_SIDE if outputs > inputs else _LONG_SIDE
        grid = (cdiv(outputs, block_m), cdiv(inputs, block_n), experts)
        _weight_gradient_kernel[grid](
            grad_ptr=grad,
            x_ptr=x,
            out_ptr=out,
            order_ptr=self._assignment.order,
            expert_starts_ptr=self._assignment.starts,
            rows_per_input=max(assignments // max(input_rows, 1), 1),  # a rank may have been sent no rows at all
            M=outputs,
            N=inputs,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=_ASSIGNMENTS_PER_TURN,
            ADDS_TO_OUT=into is not None,
        )
        return out
