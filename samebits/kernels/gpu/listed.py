"""Attention over each row's list of keys, and the indexer's scores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels import rules
from samebits.kernels.gpu.attention import merge, nothing, weigh
from samebits.kernels.gpu.rowwise import power_of_two
from samebits.kernels.gpu.scalar import EXACT, pairwise, reciprocal
from samebits.kernels.interface import Listed, Places

_DEPTH = 64  # of one step of a query-key product
_INDEX_KEYS = 128


@triton.jit(do_not_specialize=["width"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_sum: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
    CUT: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """A program has some of a row's heads and some of the values, and works out their scores by itself."""
    row, h = tl.program_id(0).to(tl.int64), tl.program_id(1) * BH + tl.arange(0, BH)
    v, cells = tl.program_id(2) * BV + tl.arange(0, BV)[None, :], row * HEADS + tl.minimum(h, HEADS - 1)
    count = tl.load(counts + row).to(tl.int32)
    top, _, sums = nothing(BH, BV)
    total = tl.zeros((BH,), tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + tl.minimum(h, HEADS - 1)), total + 1.0
    for cut in range(0, count, CUT):
        a, b, c = nothing(BH, BV)
        for start in range(cut, tl.minimum(cut + CUT, count), BLOCK):
            j = start + tl.arange(0, BLOCK)
            own = keys + tl.load(slots + row * width + tl.minimum(j, count - 1)).to(tl.int64)[:, None] * STRIDE
            scores = tl.zeros((BH, BLOCK), tl.float32)
            for first in range(0, SIZE, BK):
                i = first + tl.arange(0, BK)[None, :]
                q = tl.load(queries + cells[:, None] * SIZE + i, i < SIZE, 0.0)
                scores = tl.dot(q, tl.trans(tl.load(own + i, i < SIZE, 0.0)), scores)
            scores = tl.where(j[None, :] < count, scores * scale, float("-inf"))
            a, b, c = weigh(scores, own, v, v < VALUES, a, b, c)
        top, total, sums = merge(top, total, sums, a, tl.max(b, 1), c)
    result = (sums * reciprocal(total)[:, None]).to(tl.bfloat16)
    tl.store(out + cells[:, None] * VALUES + v, result, (h[:, None] < HEADS) & (v < VALUES))
    tl.store(log_sum + cells, top + tl.log2(total), (h < HEADS) & (tl.program_id(2) == 0))


def attend_listed(queries: Tensor, keys: Tensor, listed: Listed) -> tuple[Tensor, Tensor]:
    (rows, heads, size), values = queries.shape, listed.value_size
    out, log_sum = queries.new_empty(rows, heads, values), queries.new_empty(rows, heads, dtype=torch.float32)
    most = (16, 128) if rows <= 16 else (64, 256)
    height, width = (min(max(16, power_of_two(n)), limit) for n, limit in zip((heads, values), most, strict=True))
    _attend[rows, -(-heads // height), -(-values // width)](
        *(queries, keys, listed.slots, listed.counts, listed.sinks, out, log_sum, listed.slots.stride(0), listed.scale),
        *(keys.stride(0), heads, size, values, rules.ATTENTION_BLOCK, rules.ATTENTION_CUT, height, _DEPTH, width),
        num_warps=8 if height * width > 8192 else 4,
        num_stages=2,
        **EXACT,
    )
    return out, log_sum


@triton.jit(do_not_specialize=["count", "context"])
def _index(
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    origins: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    context: tl.tensor,
    STEP: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BH: tl.constexpr,
    BD: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    seen = (tl.load(positions + row) + 1) // STEP
    if tl.program_id(1) * BN >= seen:
        return
    slot = (tl.minimum(n, seen - 1) + 1) * STEP - 1
    if table is None:
        slot += tl.load(origins + row)
    else:
        slot = tl.load(table + tl.load(origins + row) * context + slot).to(tl.int64)
    h, i = tl.arange(0, BH), tl.arange(0, BD)[None, :]
    q = tl.load(queries + (row * HEADS + h[:, None]) * SIZE + i, (h[:, None] < HEADS) & (i < SIZE), 0.0)
    scores = tl.dot(tl.load(keys + slot[:, None] * STRIDE + i, i < SIZE, 0.0), tl.trans(q))
    terms = tl.maximum(scores, 0.0) * tl.load(weights + row * HEADS + h, h < HEADS, 0.0)[None, :]
    tl.store(out + row * count + n[:, None], pairwise(terms), n[:, None] < seen)


def index(queries: Tensor, weights: Tensor, keys: Tensor, at: Places, step: int) -> Tensor:
    (rows, heads, size), count = queries.shape, at.reach // step
    out, context = weights.new_empty(rows, count), 0 if at.table is None else at.table.stride(0)
    _index[rows, -(-count // _INDEX_KEYS)](
        *(queries, weights, keys, at.positions, at.origins, at.table, out, count, context, step, keys.stride(0)),
        *(heads, size, max(16, power_of_two(heads)), max(16, power_of_two(size)), _INDEX_KEYS),
        **EXACT,
    )
    return out
