"""Attention over each row's list of keys, and the indexer's scores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels import rules
from samebits.kernels.gpu.attention import keep_piece, merge_pieces, nothing, weigh
from samebits.kernels.gpu.product import Tile, accumulate
from samebits.kernels.gpu.rowwise import power_of_two
from samebits.kernels.gpu.scalar import CHAINED, EXACT, follow, pairwise
from samebits.kernels.interface import Listed, Places

_LN_2 = tl.constexpr(sum(rules.LN_2))
_LAUNCH = (4, 2), (8, 2)  # warps and stages, for narrow values and for wide
_HEADS = 64  # of one program
_PARTIAL_VALUES = 1 << 27  # the most that one launch leaves to be merged
_INDEX_KEYS = 128
_SLOPES_TILE = Tile(128, 128, 64, 8, 3)


@triton.jit(do_not_specialize=["width"])
def _pieces(
    queries: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    lasts: tl.tensor,
    partial: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CUT: tl.constexpr,
    BH: tl.constexpr,
    BV: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    """A program has one piece of a row. A key's first BV columns hold its value, and the REST follow."""
    follow(BRIEF=False)
    row, piece, h = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2) * BH + tl.arange(0, BH)
    last = tl.load(lasts + row).to(tl.int32)
    if piece * CUT > last:
        return
    cells, i, r = row * HEADS + tl.minimum(h, HEADS - 1), tl.arange(0, BV)[None, :], BV + tl.arange(0, REST)[None, :]
    q = tl.load(queries + cells[:, None] * SIZE + i, i < SIZE, 0.0)
    q_rest = tl.load(queries + cells[:, None] * SIZE + r, r < SIZE, 0.0)
    top, total, sums = nothing(BH, BV)
    for start in range(piece * CUT, tl.minimum(piece * CUT + CUT, last + 1), BLOCK):
        j = start + tl.arange(0, BLOCK)
        own = keys + tl.load(slots + row * width + tl.minimum(j, last)).to(tl.int64)[:, None] * STRIDE
        values = tl.load(own + i, i < SIZE, 0.0)
        scores = tl.dot(q, tl.trans(values))
        if SIZE > BV:
            scores = tl.dot(q_rest, tl.trans(tl.load(own + r, r < SIZE, 0.0)), scores)
        scores = tl.where(j[None, :] <= last, scores * scale, float("-inf"))
        top, total, sums = weigh(scores, values, None, None, top, total, sums)
    keep_piece(partial, cells * tl.num_programs(1) + piece, h < HEADS, top, total, sums)


def attend_listed(queries: Tensor, keys: Tensor, listed: Listed) -> tuple[Tensor, Tensor]:
    (rows, heads, size), values, cut = queries.shape, listed.value_size, rules.ATTENTION_CUT
    out, log_sum = queries.new_empty(rows, heads, values), queries.new_empty(rows, heads, dtype=torch.float32)
    pieces, width, lasts = -(-listed.slots.shape[1] // cut), max(16, power_of_two(values)), listed.counts - 1
    tile = Tile(_HEADS, rules.ATTENTION_BLOCK, size // 2, *_LAUNCH[width > 128])
    height = max(16, _PARTIAL_VALUES // (heads * pieces * width) // 16 * 16)
    partial = log_sum.new_empty(min(rows, height), heads, pieces, width + 4)
    for own in (slice(first, first + height) for first in range(0, rows, height)):
        _pieces[len(lasts[own]), pieces, -(-heads // _HEADS)](
            *(queries[own], keys, listed.slots[own], lasts[own], partial, listed.slots.stride(0), listed.scale),
            *(keys.stride(0), heads, size, tile.columns, cut, tile.rows, width, power_of_two(max(16, size - width))),
            **tile.options(keys.device),
        )
        merge_pieces[len(lasts[own]), heads](
            *(partial, lasts[own], listed.sinks, out[own], log_sum[own], pieces, heads, values, width, cut),
            num_warps=1,
            **CHAINED,
        )
    return out, log_sum


@triton.jit(do_not_specialize=["cells"])
def _slopes(
    queries: tl.tensor,
    grad: tl.tensor,
    keys: tl.tensor,
    hidden: tl.tensor,
    log_sum: tl.tensor,
    mean: tl.tensor,
    weights: tl.tensor,
    slopes: tl.tensor,
    scale: tl.tensor,
    cells: tl.tensor,
    N: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUES: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    m, n = tl.program_id(1).to(tl.int64) * BM + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    at, inside = m[:, None] * N + n[None, :], (m[:, None] < cells) & (n[None, :] < N)
    m, own = tl.minimum(m, cells - 1), keys + tl.minimum(n, N - 1) * SIZE
    p = accumulate(queries + m * SIZE, own, SIZE, 1, SIZE % BK == 0, BM, BN, BK) * scale - tl.load(log_sum + m)[:, None]
    p = tl.where(tl.load(hidden + (m // HEADS)[:, None] * N + n[None, :], inside), 0.0, tl.exp2(p))
    tl.store(weights + at, p.to(tl.bfloat16), inside)
    along = accumulate(grad + m * VALUES, own, VALUES, 1, VALUES % BK == 0, BM, BN, BK) - tl.load(mean + m)[:, None]
    tl.store(slopes + at, (along * p * (scale * _LN_2)).to(tl.bfloat16), inside)


def listed_slopes(
    grad: Tensor, queries: Tensor, keys: Tensor, hidden: Tensor, log_sum: Tensor, mean: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    cells, tile = len(queries), _SLOPES_TILE
    weights, slopes = (queries.new_empty(cells, len(keys)) for _ in range(2))
    _slopes[-(-len(keys) // tile.columns), -(-cells // tile.rows)](
        *(queries, grad, keys, hidden, log_sum, mean, weights, slopes, scale, cells, len(keys)),
        *(cells // len(hidden), keys.shape[1], grad.shape[1], *tile[:3]),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return weights, slopes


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
