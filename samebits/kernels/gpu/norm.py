"""RMSNorm, fused with the residual sum before it, and its backward pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.gpu.hopper import wait_for_previous_kernel
from samebits.kernels.gpu.launch import EXACT_WITH_PDL, cdiv, launcher, next_power_of_2
from samebits.kernels.gpu.pairwise import pairwise_sum
from samebits.kernels.gpu.scalar import reciprocal

# These only tune speed.
_ELEMENTS_PER_WARP = 512
_MAX_WARPS = 16
_GAIN_TILE_VALUES = 4096
_GAIN_TURNS = 8


def _warps_for(block: int) -> int:
    return min(_MAX_WARPS, max(1, block // _ELEMENTS_PER_WARP))


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return 1 / sqrt(mean(x^2) + eps) as [rows, 1], for float32 x [rows, block] that is zero past column SIZE."""
    sum_of_squares = pairwise_sum(x * x)
    mean_square = tl.div_rn(sum_of_squares, tl.full(sum_of_squares.shape, SIZE, tl.float32))
    return reciprocal(tl.sqrt_rn(mean_square + eps))


@launcher
@triton.jit
def _add_norm_kernel(
    x_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    gain_offset: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute `residual = x + branch` and `out = RMSNorm(residual)`. One program takes one row.

    The weight is [SIZE], and the rest are [rows, SIZE]. Without a branch, x is normed and no residual is stored.
    """
    columns = tl.arange(0, BLOCK)[None, :]
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    wait_for_previous_kernel()
    mask = columns < SIZE
    residual = tl.load(x_ptr + offsets, mask=mask, other=0.0)
    gain = tl.load(weight_ptr + columns, mask=mask, other=0.0).to(tl.float32) + gain_offset
    if branch_ptr is not None:
        x = residual.to(tl.float32)
        branch = tl.load(branch_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        residual = (x + branch).to(tl.bfloat16)  # the norm reads this rounded sum
        tl.store(residual_ptr + offsets, residual, mask=mask)
    residual = residual.to(tl.float32)
    normed = residual * inverse_rms(residual, eps, SIZE) * gain
    tl.store(out_ptr + offsets, normed.to(tl.bfloat16), mask=mask)


def add_norm(
    x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, gain_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return `x + branch` and its RMSNorm, both [rows, size]. The norm's gain is `weight + gain_offset`."""
    rows, size = x.shape
    residual = x if branch is None else torch.empty_like(x)
    out = torch.empty_like(x)
    block = next_power_of_2(size)
    grid = (rows,)
    _add_norm_kernel[grid](
        x_ptr=x,
        branch_ptr=branch,
        weight_ptr=weight,
        residual_ptr=residual,
        out_ptr=out,
        eps=eps,
        gain_offset=gain_offset,
        SIZE=size,
        BLOCK=block,
        num_warps=_warps_for(block),
        **EXACT_WITH_PDL,
    )
    return residual, out


@triton.jit
def norm_gradient(grad: tl.tensor, x: tl.tensor, gain: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return the gradient of RMSNorm's input x from that of its output. Both are float32 [rows, block]."""
    inverse = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / SIZE + eps)
    normed = x * inverse
    grad_normed = grad * gain
    projection = tl.sum(grad_normed * normed, axis=1, keep_dims=True) / SIZE
    return (grad_normed - normed * projection) * inverse


@launcher
@triton.jit
def _norm_backward_kernel(
    grad_ptr: tl.tensor,
    grad_residual_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    eps: tl.tensor,
    gain_offset: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Take `grad` back through the norm of x, and add `grad_residual` if there is one. One program takes one row.

    The weight is [SIZE], and the rest are [rows, SIZE].
    """
    columns = tl.arange(0, BLOCK)[None, :]
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    mask = columns < SIZE
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    gain = tl.load(weight_ptr + columns, mask=mask, other=0.0).to(tl.float32) + gain_offset
    grad = tl.load(grad_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    grad_x = norm_gradient(grad, x, gain, eps=eps, SIZE=SIZE)
    if grad_residual_ptr is not None:
        grad_x += tl.load(grad_residual_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    tl.store(grad_x_ptr + offsets, grad_x.to(tl.bfloat16), mask=mask)


def norm_backward(
    grad: Tensor, grad_sum: Tensor | None, x: Tensor, weight: Tensor, eps: float, gain_offset: float
) -> Tensor:
    """Return the gradient of `add_norm`'s sum x [rows, size], from those of the norm and of the sum itself."""
    rows, size = x.shape
    grad_x = torch.empty_like(x)
    block = next_power_of_2(size)
    grid = (rows,)
    _norm_backward_kernel[grid](
        grad_ptr=grad,
        grad_residual_ptr=grad_sum,
        x_ptr=x,
        weight_ptr=weight,
        grad_x_ptr=grad_x,
        eps=eps,
        gain_offset=gain_offset,
        SIZE=size,
        BLOCK=block,
        num_warps=_warps_for(block),
    )
    return grad_x


@launcher
@triton.jit
def _gain_gradient_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    grad_stride: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
    BLOCK: tl.constexpr,
    TURNS: tl.constexpr,
) -> None:
    """Add up `grad * normed x` over TURNS * BLOCK_VECTORS *vectors*, each of which is one head of one row.

    grad and x are [rows, HEADS, SIZE], with these strides between rows. The sums are float32 [programs, SIZE].
    """
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    sums = tl.zeros((BLOCK_VECTORS, BLOCK), tl.float32)
    for turn in range(TURNS):
        vectors = (program * TURNS + turn) * BLOCK_VECTORS + tl.arange(0, BLOCK_VECTORS)[:, None]
        vector_rows = vectors // HEADS
        offsets_in_row = vectors % HEADS * SIZE + columns
        mask = (vector_rows < rows) & (columns < SIZE)
        x = tl.load(x_ptr + vector_rows * x_stride + offsets_in_row, mask=mask, other=0.0).to(tl.float32)
        grad = tl.load(grad_ptr + vector_rows * grad_stride + offsets_in_row, mask=mask, other=0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / SIZE + eps)
        sums += tl.where(mask, grad * x * inverse, 0.0)
    tl.store(sums_ptr + program * SIZE + columns, tl.sum(sums, axis=0, keep_dims=True), mask=columns < SIZE)


def gain_gradient(grad: Tensor, x: Tensor, eps: float) -> Tensor:
    """Return the gradient [size] of a norm's weight. Its input x and its output's gradient are [rows, heads, size]."""
    rows, heads, size = x.shape
    block = next_power_of_2(size)
    block_vectors = max(1, _GAIN_TILE_VALUES // block)
    programs = cdiv(rows * heads, block_vectors * _GAIN_TURNS)
    sums = x.new_empty(programs, size, dtype=torch.float32)
    _gain_gradient_kernel[(programs,)](
        grad_ptr=grad,
        x_ptr=x,
        sums_ptr=sums,
        grad_stride=grad.stride(0),
        x_stride=x.stride(0),
        rows=rows,
        eps=eps,
        HEADS=heads,
        SIZE=size,
        BLOCK_VECTORS=block_vectors,
        BLOCK=block,
        TURNS=_GAIN_TURNS,
        num_warps=_warps_for(block_vectors * block),
    )
    return sums.sum(0)
