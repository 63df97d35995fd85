"""Prefill and training attention on Hopper, with specialised warps (see `warp_groups`).

Read `attention` first. This kernel does the same operations in the same order as the prefill kernel there, and so has
its bits. It is faster, most of all with a page table, whose lookups no longer hold up the matmuls.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait

from samebits.kernels import rules
from samebits.kernels.gpu.launch import EXACT, cdiv, launcher
from samebits.kernels.gpu.online_softmax import SoftmaxState, merge_piece
from samebits.kernels.gpu.scalar import exp2
from samebits.kernels.gpu.warp_groups import (
    COALESCED,
    CONSUMERS,
    HEAD_SIZE,
    HEADS_TILE,
    LEFT_OPERAND,
    SCORES,
    SHARED,
    TILE,
    WARPS,
    Ring,
    accumulator_layout,
    column_indices,
    finish_copies,
    mark_emptied,
    mark_filled,
    new_ring,
    new_tiles,
    row_indices,
    start_copy,
    wait_until_empty,
    wait_until_filled,
)
from samebits.kernels.records import Sequences, score_scale

# These decide bits. A block of keys is one tile.
assert TILE.value == rules.ATTENTION_BLOCK
_PIECE_BLOCKS = gl.constexpr(rules.ATTENTION_CUT // rules.ATTENTION_BLOCK)
_NO_SCORE = gl.constexpr(rules.NO_SCORE)

# These only tune speed.
_STAGES = gl.constexpr(4)
_CONSUMER_REGISTERS = gl.constexpr(232)
_PRODUCER_REGISTERS = gl.constexpr(40)

_ONES = gl.constexpr(8)  # the columns of the narrowest matmul, which gives the denominator
_DENOMINATOR = accumulator_layout(_ONES.value)


class _Blocks(NamedTuple):
    """Inside the kernel: the blocks of keys and values on their way from the producer to the consumers."""

    ring: Ring
    k: gl.shared_memory_descriptor  # [stages, TILE, HEAD_SIZE]
    v: gl.shared_memory_descriptor
    ones: gl.shared_memory_descriptor  # [TILE, _ONES]
    key_count: gl.tensor


class _Queries(NamedTuple):
    """Inside the kernel: a program's queries, and where the results of its first one go."""

    q: gl.shared_memory_descriptor  # [CONSUMERS, TILE, HEAD_SIZE]
    first_position: gl.tensor
    row_count: gl.tensor
    scale: gl.tensor
    out_ptr: gl.tensor
    log_sum_ptr: gl.tensor


@gluon.jit
def _produce(
    blocks: _Blocks, keys_ptr: gl.tensor, values_ptr: gl.tensor, page_table_ptr: gl.tensor, SLOT_STRIDE: gl.constexpr
) -> None:
    """Copy each block of keys and values into the ring."""
    for block in range(gl.cdiv(blocks.key_count, TILE)):
        # Past the end, the last key is read again. The causal mask gives those copies no weight.
        slots = gl.minimum(block * TILE + row_indices(COALESCED), blocks.key_count - 1)
        if page_table_ptr is not None:
            slots = gl.load(page_table_ptr + slots)
        stage = wait_until_empty(blocks.ring, step=block)
        offsets = slots.to(gl.int64) * SLOT_STRIDE + column_indices(HEAD_SIZE, COALESCED)
        async_copy.async_copy_global_to_shared(blocks.k.index(stage), keys_ptr + offsets)
        async_copy.async_copy_global_to_shared(blocks.v.index(stage), values_ptr + offsets)
        mark_filled(blocks.ring, stage)
    finish_copies()


@gluon.jit
def _for_rows_of(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return x [TILE] for use with a tile in another accumulator layout. No value moves."""
    return gl.convert_layout(x, gl.SliceLayout(1, LAYOUT), assert_trivial=True)


@gluon.jit
def _start_scores(blocks: _Blocks, q: gl.shared_memory_descriptor, block: gl.tensor) -> gl.tensor:
    """Start the matmul of the queries with a block's keys."""
    stage = wait_until_filled(blocks.ring, step=block)
    no_scores = gl.zeros((TILE, TILE), gl.float32, SCORES)
    return warpgroup_mma(q, blocks.k.index(stage).permute((1, 0)), no_scores, use_acc=False, is_async=True)


@gluon.jit
def _softmax(
    dots: gl.tensor, max_score: gl.tensor, block: gl.tensor, first_position: gl.tensor, scale: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Return the running maximum after a block, and the block's float32 weights."""
    scores = dots * scale
    if (block + 1) * TILE > first_position + 1:  # the first row does not see the whole block
        is_seen = block * TILE + column_indices(TILE, SCORES) <= first_position + row_indices(SCORES)
        scores = gl.where(is_seen, scores, float("-inf"))
    max_score = gl.maximum(max_score, gl.max(scores, axis=1))
    return max_score, exp2(scores - max_score[:, None])


@gluon.jit
def _start_sums(
    blocks: _Blocks, weights: gl.tensor, numerator: gl.tensor, denominator: gl.tensor, block: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Start the two matmuls that add a block's weighted values, and its weights, to the sums."""
    same_weights = gl.convert_layout(weights, gl.DotOperandLayout(operand_index=0, parent=_DENOMINATOR, k_width=2))
    numerator = warpgroup_mma(weights, blocks.v.index(block % _STAGES), numerator, is_async=True)
    denominator = warpgroup_mma(same_weights, blocks.ones, denominator, is_async=True)
    return numerator, denominator


@gluon.jit
def _walk_piece(blocks: _Blocks, queries: _Queries, first_block: gl.tensor, CONSUMER: gl.constexpr) -> SoftmaxState:
    """Return the finished piece that starts at this block, for one consumer's queries.

    As in FlashAttention-3, the tensor cores add one block to the sums while the next block's softmax is worked out.
    """
    q = queries.q.index(CONSUMER)
    first_position = queries.first_position + CONSUMER * TILE
    last_block = gl.minimum(first_block + _PIECE_BLOCKS, gl.cdiv(blocks.key_count, TILE)) - 1
    numerator = gl.zeros((TILE, HEAD_SIZE), gl.float32, HEADS_TILE)
    denominator = gl.zeros((TILE, _ONES), gl.float32, _DENOMINATOR)
    no_score = gl.full((TILE,), _NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))

    dots = warpgroup_mma_wait(deps=[_start_scores(blocks, q, first_block)])
    max_score, next_weights = _softmax(dots, no_score, first_block, first_position, queries.scale)
    weights = gl.convert_layout(next_weights.to(gl.bfloat16), LEFT_OPERAND)
    for block in range(first_block, last_block):
        next_dots = _start_scores(blocks, q, block + 1)
        started_numerator, started_denominator = _start_sums(blocks, weights, numerator, denominator, block)
        dots = warpgroup_mma_wait(num_outstanding=2, deps=[next_dots])
        next_max, next_weights = _softmax(dots, max_score, block + 1, first_position, queries.scale)
        rescale = exp2(max_score - next_max)
        # Naming the weights keeps their registers untouched while the tensor cores read them.
        numerator, denominator, weights = warpgroup_mma_wait(deps=[started_numerator, started_denominator, weights])
        mark_emptied(blocks.ring, block % _STAGES)
        numerator *= _for_rows_of(rescale, HEADS_TILE)[:, None]
        denominator *= _for_rows_of(rescale, _DENOMINATOR)[:, None]
        weights = gl.convert_layout(next_weights.to(gl.bfloat16), LEFT_OPERAND)
        max_score = next_max
    started_numerator, started_denominator = _start_sums(blocks, weights, numerator, denominator, last_block)
    numerator, denominator, weights = warpgroup_mma_wait(deps=[started_numerator, started_denominator, weights])
    mark_emptied(blocks.ring, last_block % _STAGES)
    return SoftmaxState(
        max_score=_for_rows_of(max_score, HEADS_TILE),
        denominator=_for_rows_of(gl.max(denominator, axis=1), HEADS_TILE),  # any of its equal columns
        numerator=numerator,
    )


@gluon.jit
def _consume(blocks: _Blocks, queries: _Queries, CONSUMER: gl.constexpr, HEADS: gl.constexpr) -> None:
    """Merge all the pieces of one tile of queries, and store its output and its log-sum-exp."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, HEADS_TILE)
    merged = SoftmaxState(
        max_score=gl.full((TILE,), _NO_SCORE, gl.float32, BY_ROW),
        denominator=gl.zeros((TILE,), gl.float32, BY_ROW),
        numerator=gl.zeros((TILE, HEAD_SIZE), gl.float32, HEADS_TILE),
    )
    for first_block in range(0, gl.cdiv(blocks.key_count, TILE), _PIECE_BLOCKS):
        merged = merge_piece(merged, _walk_piece(blocks, queries, first_block, CONSUMER))

    rows = CONSUMER * TILE + gl.arange(0, TILE, BY_ROW)
    log_sum = merged.max_score + gl.log2(merged.denominator)
    gl.store(queries.log_sum_ptr + rows * HEADS, log_sum, mask=rows < queries.row_count)

    reciprocal = gl.div_rn(gl.full((TILE,), 1.0, gl.float32, BY_ROW), merged.denominator)
    out = gl.convert_layout((merged.numerator * reciprocal[:, None]).to(gl.bfloat16), COALESCED)
    out_rows = CONSUMER * TILE + row_indices(COALESCED)
    out_ptrs = queries.out_ptr + out_rows * (HEADS * HEAD_SIZE) + column_indices(HEAD_SIZE, COALESCED)
    gl.store(out_ptrs, out, mask=out_rows < queries.row_count)


@launcher
@gluon.jit(do_not_specialize=["page_table_stride"])
def _hopper_prefill_kernel(
    queries_ptr: gl.tensor,
    keys_ptr: gl.tensor,
    values_ptr: gl.tensor,
    positions_ptr: gl.tensor,
    starts_ptr: gl.tensor,
    page_table_ptr: gl.tensor,
    table_rows_ptr: gl.tensor,
    out_ptr: gl.tensor,
    log_sum_ptr: gl.tensor,
    page_table_stride: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
) -> None:
    """Compute out from the queries, both [rows, HEADS, HEAD_SIZE], and log_sum [rows, HEADS].

    One program takes one head of some rows of one sequence: a tile for each consumer.
    """
    SLOT_STRIDE: gl.constexpr = KV_HEADS * HEAD_SIZE
    head = gl.program_id(0)
    sequence = gl.program_id(2)
    sequence_start = gl.load(starts_ptr + sequence)
    sequence_end = gl.load(starts_ptr + sequence + 1)
    row_tile = gl.num_programs(1) - 1 - gl.program_id(1)  # the last rows have the most keys, so they start first
    first_row = sequence_start + row_tile * (CONSUMERS * TILE)
    if first_row >= sequence_end:
        return

    first_query = first_row * HEADS + head
    queries = _Queries(
        q=new_tiles(CONSUMERS),
        first_position=gl.load(positions_ptr + first_row).to(gl.int32),
        row_count=gl.minimum(sequence_end - first_row, CONSUMERS * TILE).to(gl.int32),
        scale=scale,
        out_ptr=out_ptr + first_query * HEAD_SIZE,
        log_sum_ptr=log_sum_ptr + first_query,
    )
    for consumer in gl.static_range(CONSUMERS):
        tile_ptr = queries_ptr + (first_query + consumer * TILE * HEADS) * HEAD_SIZE
        start_copy(queries.q.index(consumer), tile_ptr, queries.row_count - consumer * TILE, STRIDE=HEADS * HEAD_SIZE)

    ones = gl.full((_ONES, TILE), 1.0, gl.bfloat16, COALESCED)
    blocks = _Blocks(
        ring=new_ring(_STAGES),
        k=new_tiles(_STAGES),
        v=new_tiles(_STAGES),
        ones=gl.allocate_shared_memory(gl.bfloat16, [_ONES, TILE], SHARED, ones).permute((1, 0)),
        key_count=queries.first_position + queries.row_count,
    )
    kv_offset = (head // (HEADS // KV_HEADS) * HEAD_SIZE).to(gl.int64)
    if page_table_ptr is not None:
        page_table_ptr += gl.load(table_rows_ptr + sequence) * page_table_stride
    else:
        kv_offset += sequence_start * SLOT_STRIDE
    finish_copies()

    gl.warp_specialize(
        [
            (_consume, (blocks, queries, gl.constexpr(0), HEADS)),
            (_consume, (blocks, queries, gl.constexpr(1), HEADS)),
            (_produce, (blocks, keys_ptr + kv_offset, values_ptr + kv_offset, page_table_ptr, SLOT_STRIDE)),
        ],
        # The first function runs in the program's own warps, with the registers that the other two leave.
        worker_num_warps=[WARPS, WARPS],
        worker_num_regs=[_CONSUMER_REGISTERS, _PRODUCER_REGISTERS],
    )


def prefill(queries: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Return what `attention.attend` returns."""
    assert sequences.starts is not None
    rows, heads, _ = queries.shape
    out = torch.empty_like(queries)
    log_sum = queries.new_empty(rows, heads, dtype=torch.float32)
    grid = (heads, cdiv(sequences.max_length, CONSUMERS.value * TILE.value), len(sequences.starts) - 1)
    _hopper_prefill_kernel[grid](
        queries_ptr=queries,
        keys_ptr=keys,
        values_ptr=values,
        positions_ptr=sequences.positions,
        starts_ptr=sequences.starts,
        page_table_ptr=sequences.page_table,
        table_rows_ptr=sequences.table_rows,
        out_ptr=out,
        log_sum_ptr=log_sum,
        page_table_stride=0 if sequences.page_table is None else sequences.page_table.stride(0),
        scale=score_scale(HEAD_SIZE.value),
        HEADS=heads,
        KV_HEADS=keys.shape[1],
        num_warps=WARPS.value,
        **EXACT,
    )
    return out, log_sum
