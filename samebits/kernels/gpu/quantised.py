"""Products with quantised weights, which become bf16 in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.gpu.product import Tile, own_rows, row_plan
from samebits.kernels.gpu.scalar import EXACT
from samebits.kernels.interface import Assignment
from samebits.kernels.quantised import Matrix, Quantised

_WIDEN_ROWS = 64


@triton.jit
def _block(
    codes: tl.tensor,
    scales: tl.tensor,
    n: tl.tensor,
    block: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """One block of columns of the rows n. A code's fields move to a float32's, and a factor mends the bias."""
    k = block * (BK * BITS // 8) + tl.arange(0, BK * BITS // 8)[None, :]
    c = tl.load(codes + n[:, None] * (K * BITS // 8) + k, k < K * BITS // 8, 0).to(tl.int32)
    if BITS == 8:
        values = (((c & 128) << 24) | ((c & 127) << 20)).to(tl.float32, bitcast=True) * 2.0**120
        values = tl.where((c & 127) == 127, float("nan"), values)
    else:
        c = tl.interleave(c & 15, c >> 4)
        values = (((c & 8) << 28) | ((c & 7) << 22)).to(tl.float32, bitcast=True) * 2.0**126
    return (values * tl.load(scales + n * tl.cdiv(K, BK) + block).to(tl.float32)[:, None]).to(tl.bfloat16)


@triton.jit
def _widen(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    n, k = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN), tl.program_id(1) * BK + tl.arange(0, BK)[None, :]
    values = _block(codes, scales, tl.minimum(n, N - 1), tl.program_id(1), K, BITS, BK)
    tl.store(out + n[:, None] * K + k, values, (n[:, None] < N) & (k < K))


def widened(matrix: Matrix) -> Tensor:
    if not isinstance(w := matrix, Quantised):
        return w
    out = w.codes.new_empty(w.shape, dtype=torch.bfloat16)
    rows, depth = out.flatten(0, -2).shape
    _widen[-(-rows // _WIDEN_ROWS), w.scales.shape[-1]](
        w.codes, w.scales, out, rows, depth, w.encoding.bits, _WIDEN_ROWS, w.encoding.width, **EXACT
    )
    return out


@triton.jit(do_not_specialize=["rows", "spread"])
def _product(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    spread: tl.tensor,
    rows: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    EXPERTS: tl.constexpr,
    BITS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    m, real, expert = own_rows(tl.program_id(0), rows, order, starts, EXPERTS, BM)
    if expert < 0:
        return
    n, total = tl.program_id(1) * BN + tl.arange(0, BN), tl.zeros((BM, BN), tl.float32)
    for block in range(tl.cdiv(K, BK)):
        k = block * BK + tl.arange(0, BK)[None, :]
        right = _block(codes, scales, expert * N + tl.minimum(n, N - 1), block, K, BITS, BK)
        total = tl.dot(tl.load(x + (m // spread)[:, None] * K + k, k < K, 0.0), tl.trans(right), total)
    if bias is not None:
        total += tl.load(bias + n[None, :], n[None, :] < N, 0.0).to(tl.float32)
    tl.store(out + m[:, None] * N + n[None, :], total.to(out.dtype.element_ty), real[:, None] & (n[None, :] < N))


def product(
    x: Tensor, w: Quantised, bias: Tensor | None, dtype: torch.dtype, assignment: Assignment | None = None
) -> Tensor:
    rows, (columns, depth) = len(assignment.order) if assignment else len(x), w.shape[-2:]
    few = rows <= 16 * (len(w) if assignment else 1)
    out, tile = x.new_empty(rows, columns, dtype=dtype), Tile(*(16, 32) if few else (64, 128), w.encoding.width, 4, 3)
    count, plan = row_plan(rows, tile.rows, assignment)
    _product[count, -(-columns // tile.columns)](
        *(x, w.codes, w.scales, bias, out, columns, depth, rows // max(len(x), 1), *plan, w.encoding.bits, *tile[:3]),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **EXACT,
    )
    return out
