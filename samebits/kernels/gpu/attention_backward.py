"""Attention's backward pass over packed sequences.

Library kernels add to the queries' gradient atomically, so their runs do not repeat. Here one kernel owns the keys' and
values' gradients, and stores those of the scores. A second kernel takes the queries' gradient from them in one matmul.
The two take turns over rectangles of the scores (see `score_gradients`), which bounds the stored gradients.

A prefix tree (see `samebits.prefix_tree`) is one sequence here, and a *position* is a row's place among its rows.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.gpu import warp_groups
from samebits.kernels.gpu.attention_backward_hopper import hopper_key_value_gradient_kernel
from samebits.kernels.gpu.launch import cdiv, dot_block_size, launcher
from samebits.kernels.gpu.score_gradients import score_row_count, score_row_of_position_0
from samebits.kernels.records import Sequences, score_scale

_LN_2 = tl.constexpr(math.log(2))  # scores are in base 2, so this factor is in their derivative


class _QueryTile(NamedTuple):
    rows: int
    warps: int
    stages: int


# These tune speed and memory. No bit of the forward pass depends on them.
_BAND_KEYS = 2048
_SPAN_QUERIES = 16384  # a multiple of the band. Only Hopper's kernel takes spans; otherwise one span has all queries.
_BLOCK_KEYS = 64
_STATISTICS_ROWS = 32
_KEY_VALUE_TILE = _QueryTile(rows=32, warps=4, stages=3)
_QUERY_TILE = _QueryTile(rows=128, warps=4, stages=3)
_WIDE_KEY_VALUE_TILE = _QueryTile(rows=32, warps=8, stages=3)  # for heads wider than 128
_WIDE_QUERY_TILE = _QueryTile(rows=64, warps=4, stages=3)


@triton.jit
def _load_head(
    head_ptr: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Load some rows of one head of a tensor [end, HEADS, SIZE], as [rows, BLOCK_D] padded with zeros."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    pointers = head_ptr + rows[:, None] * (HEADS * SIZE) + dims
    return tl.load(pointers, mask=(rows[:, None] < end) & (dims < SIZE), other=0.0)


@triton.jit
def _store_head(
    head_ptr: tl.tensor, rows: tl.tensor, tile: tl.tensor, end: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    """Store a padded tile as some rows of one head of a tensor [end, HEADS, SIZE]."""
    dims = tl.arange(0, tile.shape[1])[None, :]
    pointers = head_ptr + rows[:, None] * (HEADS * SIZE) + dims
    tl.store(pointers, tile.to(head_ptr.dtype.element_ty), mask=(rows[:, None] < end) & (dims < SIZE))


@launcher
@triton.jit(do_not_specialize=["row_count"])
def _statistics_kernel(
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    row_count: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Fill statistics [HEADS, 2, rows] with each query's log-sum-exp, and its `delta = grad . out`.

    One program takes one head of BLOCK_M rows. grad and out are [rows, HEADS, HEAD_SIZE], and log_sum [rows, HEADS].
    """
    head = tl.program_id(1)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    grad = _load_head(grad_ptr + head * HEAD_SIZE, rows, end=row_count, HEADS=HEADS, SIZE=HEAD_SIZE, BLOCK_D=BLOCK_D)
    out = _load_head(out_ptr + head * HEAD_SIZE, rows, end=row_count, HEADS=HEADS, SIZE=HEAD_SIZE, BLOCK_D=BLOCK_D)
    delta = tl.sum(grad.to(tl.float32) * out.to(tl.float32), axis=1)
    mask = rows < row_count
    log_sum = tl.load(log_sum_ptr + head + rows * HEADS, mask=mask)
    tl.store(statistics_ptr + head * 2 * row_count + rows, log_sum, mask=mask)
    tl.store(statistics_ptr + (head * 2 + 1) * row_count + rows, delta, mask=mask)


@launcher
@triton.jit(do_not_specialize=["row_count", "band_start"])
def _key_value_gradient_kernel(
    keys_ptr: tl.tensor,
    grad_scores_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    reader_ends_ptr: tl.tensor,
    block_ends_ptr: tl.tensor,
    row_count: tl.tensor,
    band_start: tl.tensor,
    queries_ptr: tl.tensor,
    values_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    grad_keys_ptr: tl.tensor,
    grad_values_ptr: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Compute one band's gradients of the keys and values, both [rows, KV_HEADS, HEAD_SIZE], and of its scores.

    One program takes BLOCK_N keys of one KV head of one sequence, and walks the queries that see them, BLOCK_M at a
    time. grad_scores is [key blocks of the band, HEADS, rows, BLOCK_N], and is filled from the diagonal down.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    sequence = tl.program_id(0) // KV_HEADS
    sequence_start = tl.load(starts_ptr + sequence)
    length = (tl.load(starts_ptr + sequence + 1) - sequence_start).to(tl.int32)
    key_block = tl.program_id(1)
    first_key = band_start + key_block * BLOCK_N
    if first_key >= length:
        return

    key_positions = first_key + tl.arange(0, BLOCK_N)
    kv_offset = (sequence_start * KV_HEADS + kv_head) * HEAD_SIZE
    k = _load_head(keys_ptr + kv_offset, key_positions, end=length, HEADS=KV_HEADS, SIZE=HEAD_SIZE, BLOCK_D=BLOCK_D)
    v = _load_head(values_ptr + kv_offset, key_positions, end=length, HEADS=KV_HEADS, SIZE=HEAD_SIZE, BLOCK_D=BLOCK_D)
    grad_k = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    grad_v = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    block_end = length
    if reader_ends_ptr is not None:
        end_rows = tl.load(reader_ends_ptr + sequence_start + key_positions, mask=key_positions < length, other=0)
        reader_ends = end_rows - sequence_start.to(tl.int32)
        block_end = tl.max(reader_ends)
        tl.store(block_ends_ptr + key_block * (tl.num_programs(0) // KV_HEADS) + sequence, block_end)

    # Phase 0 takes the queries on the diagonal, which need the causal mask, and phase 1 those below it.
    for phase in tl.static_range(2):
        if phase == 0:
            first_query = first_key
            query_end = tl.minimum(first_key + BLOCK_N, length)
        else:
            first_query = first_key + BLOCK_N
            query_end = block_end
        query_tiles = tl.cdiv(tl.maximum(query_end - first_query, 0), BLOCK_M)
        # One loop covers all of the group's heads, so that its loads stay ahead.
        for step in range(query_tiles * GROUP):
            head = kv_head * GROUP + step % GROUP
            positions = first_query + step // GROUP * BLOCK_M + tl.arange(0, BLOCK_M)
            offset = (sequence_start * HEADS + head) * HEAD_SIZE
            q = _load_head(queries_ptr + offset, positions, end=length, HEADS=HEADS, SIZE=HEAD_SIZE, BLOCK_D=BLOCK_D)
            grad = _load_head(grad_ptr + offset, positions, end=length, HEADS=HEADS, SIZE=HEAD_SIZE, BLOCK_D=BLOCK_D)
            log_sum_ptrs = statistics_ptr + head * 2 * row_count + sequence_start + positions
            log_sum = tl.load(log_sum_ptrs, mask=positions < length, other=0.0)
            delta_ptrs = statistics_ptr + (head * 2 + 1) * row_count + sequence_start + positions
            delta = tl.load(delta_ptrs, mask=positions < length, other=0.0)

            # These tiles are [keys, queries].
            grad_weights = tl.dot(v, tl.trans(grad))
            weights = tl.exp2(tl.dot(k, tl.trans(q)) * scale - log_sum[None, :])
            if phase == 0:
                weights = tl.where(key_positions[:, None] <= positions[None, :], weights, 0.0)
            if reader_ends_ptr is not None:
                weights = tl.where(positions[None, :] < reader_ends[:, None], weights, 0.0)
            grad_v = tl.dot(weights.to(tl.bfloat16), grad, grad_v)
            grad_scores = (weights * (grad_weights - delta[None, :])).to(tl.bfloat16)
            grad_k = tl.dot(grad_scores, q, grad_k)

            scores_offset = ((key_block * HEADS + head).to(tl.int64) * row_count + sequence_start) * BLOCK_N
            scores_ptr = grad_scores_ptr + scores_offset
            _store_head(scores_ptr, positions, tl.trans(grad_scores), end=length, HEADS=1, SIZE=BLOCK_N)

    grad_k *= scale * _LN_2
    _store_head(grad_keys_ptr + kv_offset, key_positions, grad_k, end=length, HEADS=KV_HEADS, SIZE=HEAD_SIZE)
    _store_head(grad_values_ptr + kv_offset, key_positions, grad_v, end=length, HEADS=KV_HEADS, SIZE=HEAD_SIZE)


@launcher
@triton.jit(do_not_specialize=["score_rows", "band_start", "band_end", "span_start", "span_end"])
def _query_gradient_kernel(
    keys_ptr: tl.tensor,
    grad_scores_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    block_ends_ptr: tl.tensor,
    score_rows: tl.tensor,
    band_start: tl.tensor,
    band_end: tl.tensor,
    span_start: tl.tensor,
    span_end: tl.tensor,
    grad_queries_ptr: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Add one band's share, `grad_scores @ keys`, to a span's rows of grad_queries [rows, HEADS, HEAD_SIZE].

    One program takes one head of BLOCK_M rows of one sequence.
    """
    head = tl.program_id(0) % HEADS
    sequence = tl.program_id(0) // HEADS
    sequence_start = tl.load(starts_ptr + sequence)
    length = (tl.load(starts_ptr + sequence + 1) - sequence_start).to(tl.int32)
    query_tile = tl.num_programs(1) - 1 - tl.program_id(1)  # the last rows have the most keys, so they start first
    first_query = tl.maximum(band_start, span_start) + query_tile * BLOCK_M
    if first_query >= length:
        return

    positions = first_query + tl.arange(0, BLOCK_M)
    grad_q = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    kv_head = head // (HEADS // KV_HEADS)
    keys_ptr += (sequence_start * KV_HEADS + kv_head) * HEAD_SIZE
    score_row = score_row_of_position_0(sequence, sequence_start, span_start=span_start, span_end=span_end)
    grad_scores_ptr += score_row * BLOCK_N
    key_end = tl.minimum(tl.minimum(first_query + BLOCK_M, length), band_end)
    for first_key in range(band_start, key_end, BLOCK_N):
        key_block = (first_key - band_start) // BLOCK_N
        buffer_rows = (key_block * HEADS + head).to(tl.int64) * score_rows + positions[:, None]
        score_ptrs = grad_scores_ptr + buffer_rows * BLOCK_N + tl.arange(0, BLOCK_N)
        block_end = length
        if block_ends_ptr is not None:
            block_end = tl.load(block_ends_ptr + key_block * (tl.num_programs(0) // HEADS) + sequence)
        was_stored = (positions[:, None] >= first_key) & (positions[:, None] < block_end)
        grad_scores = tl.load(score_ptrs, mask=was_stored, other=0.0)
        key_positions = first_key + tl.arange(0, BLOCK_N)
        k = _load_head(keys_ptr, key_positions, end=length, HEADS=KV_HEADS, SIZE=HEAD_SIZE, BLOCK_D=BLOCK_D)
        grad_q = tl.dot(grad_scores, k, grad_q)

    grad_queries_ptr += (sequence_start * HEADS + head) * HEAD_SIZE
    written_rows = tl.where(band_start > 0, length, 0)  # before the first band, the tensor holds nothing
    earlier = _load_head(grad_queries_ptr, positions, end=written_rows, HEADS=HEADS, SIZE=HEAD_SIZE, BLOCK_D=BLOCK_D)
    grad_q = grad_q * (scale * _LN_2) + earlier
    _store_head(grad_queries_ptr, positions, grad_q, end=length, HEADS=HEADS, SIZE=HEAD_SIZE)


def _query_statistics(grad: Tensor, out: Tensor, log_sum: Tensor) -> Tensor:
    """Return float32 [heads, 2, rows]: each query's log-sum-exp, and its output's dot product with its gradient."""
    rows, heads, head_size = out.shape
    statistics = log_sum.new_empty(heads, 2, rows)
    grid = (cdiv(rows, _STATISTICS_ROWS), heads)
    _statistics_kernel[grid](
        grad_ptr=grad,
        out_ptr=out,
        log_sum_ptr=log_sum,
        statistics_ptr=statistics,
        row_count=rows,
        HEADS=heads,
        HEAD_SIZE=head_size,
        BLOCK_D=dot_block_size(head_size),
        BLOCK_M=_STATISTICS_ROWS,
    )
    return statistics


def _rectangles(length: int, span_queries: int) -> Iterator[tuple[int, int]]:
    """Yield the start of the band and of the span of each rectangle that a sequence's causal scores reach into."""
    for band_start in range(0, length, _BAND_KEYS):
        first_span_start = band_start // span_queries * span_queries
        for span_start in range(first_span_start, length, span_queries):
            yield band_start, span_start


def attend_backward(
    grad: Tensor,
    inputs: Sequence[Tensor],
    out: Tensor,
    log_sum_exp: Tensor,
    sequences: Sequences,
    reader_ends: Tensor | None = None,
) -> Sequence[Tensor]:
    """Return the gradients of `inputs`: the queries [rows, heads, size], keys and values [rows, KV heads, size]."""
    assert sequences.starts is not None
    queries, keys, values = inputs
    rows, heads, head_size = out.shape
    kv_heads = keys.shape[1]
    sequence_count = len(sequences.starts) - 1
    longest = sequences.max_length
    scale = score_scale(head_size)
    block_d = dot_block_size(head_size)
    key_value_tile = _WIDE_KEY_VALUE_TILE if block_d > 128 else _KEY_VALUE_TILE
    query_tile = _WIDE_QUERY_TILE if block_d > 128 else _QUERY_TILE
    use_warp_groups = warp_groups.supports(queries)
    span_queries = _SPAN_QUERIES if use_warp_groups else longest
    blocks_per_program = warp_groups.CONSUMERS.value if use_warp_groups else 1

    # A gradient that several launches add to needs float32.
    grad_queries = torch.empty_like(queries, dtype=torch.float32 if longest > _BAND_KEYS else queries.dtype)
    grad_keys = torch.empty_like(keys, dtype=torch.float32 if longest > span_queries else keys.dtype)
    grad_values = torch.empty_like(grad_keys)
    key_programs = cdiv(min(longest, _BAND_KEYS), blocks_per_program * _BLOCK_KEYS)
    score_rows = score_row_count(rows, sequence_count=sequence_count, span_queries=span_queries)
    grad_scores = out.new_empty(key_programs * blocks_per_program, heads, score_rows, _BLOCK_KEYS)
    block_ends = None if reader_ends is None else reader_ends.new_empty(len(grad_scores), sequence_count)

    key_value_grid = (kv_heads * sequence_count, key_programs)
    key_value_kernel = hopper_key_value_gradient_kernel if use_warp_groups else _key_value_gradient_kernel
    key_value_gradients = partial(
        key_value_kernel[key_value_grid],
        keys_ptr=keys,
        grad_scores_ptr=grad_scores,
        starts_ptr=sequences.starts,
        reader_ends_ptr=reader_ends,
        block_ends_ptr=block_ends,
        row_count=rows,
        queries_ptr=queries,
        values_ptr=values,
        grad_ptr=grad,
        statistics_ptr=_query_statistics(grad, out, log_sum_exp),
        grad_keys_ptr=grad_keys,
        grad_values_ptr=grad_values,
        scale=scale,
        HEADS=heads,
        KV_HEADS=kv_heads,
    )

    for band_start, span_start in _rectangles(longest, span_queries):
        span_end = span_start + span_queries
        if use_warp_groups:
            key_value_gradients(
                band_start=band_start,
                span_start=span_start,
                span_end=span_end,
                score_rows=score_rows,
                num_warps=warp_groups.WARPS.value,
            )
        else:
            key_value_gradients(
                band_start=band_start,
                HEAD_SIZE=head_size,
                BLOCK_D=block_d,
                BLOCK_N=_BLOCK_KEYS,
                BLOCK_M=key_value_tile.rows,
                num_warps=key_value_tile.warps,
                num_stages=key_value_tile.stages,
            )
        query_count = min(longest, span_end) - max(band_start, span_start)
        query_grid = (heads * sequence_count, cdiv(query_count, query_tile.rows))
        _query_gradient_kernel[query_grid](
            keys_ptr=keys,
            grad_scores_ptr=grad_scores,
            starts_ptr=sequences.starts,
            block_ends_ptr=block_ends,
            score_rows=score_rows,
            band_start=band_start,
            band_end=band_start + _BAND_KEYS,
            span_start=span_start,
            span_end=span_end,
            grad_queries_ptr=grad_queries,
            scale=scale,
            HEADS=heads,
            KV_HEADS=kv_heads,
            HEAD_SIZE=head_size,
            BLOCK_D=block_d,
            BLOCK_N=_BLOCK_KEYS,
            BLOCK_M=query_tile.rows,
            num_warps=query_tile.warps,
            # Loading a block's end is a step of its own in the pipeline, before the loads that it masks.
            num_stages=query_tile.stages if block_ends is None else 2 * query_tile.stages - 1,
        )
    return grad_queries.bfloat16(), grad_keys.bfloat16(), grad_values.bfloat16()
