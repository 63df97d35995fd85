"""The gradients of attention's keys, values and scores on Hopper, with specialised warps (see `warp_groups`).

Read `attention_backward` first. This kernel takes the place of the key and value kernel there.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait

from samebits.kernels.gpu.launch import launcher
from samebits.kernels.gpu.score_gradients import score_row_of_position_0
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

_LN_2 = gl.constexpr(math.log(2))  # scores are in base 2, so this factor is in their derivative

# These only tune speed.
_STAGES = gl.constexpr(3)
_CONSUMER_REGISTERS = gl.constexpr(240)
_PRODUCER_REGISTERS = gl.constexpr(24)

_VECTOR = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS.value], [0]))
_SHARED_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=1, order=[0]))


class _Queries(NamedTuple):
    """Inside the kernel: the tiles of queries on their way from the producer to the consumers.

    They have the positions [start, end). The steps take each head of the group in turn, and then the next tile.
    """

    ring: Ring
    q: gl.shared_memory_descriptor  # [stages, TILE, HEAD_SIZE]
    grad: gl.shared_memory_descriptor
    log_sum: gl.shared_memory_descriptor  # [stages, TILE]
    delta: gl.shared_memory_descriptor
    start: gl.tensor
    end: gl.tensor


class _Keys(NamedTuple):
    """Inside the kernel: a program's keys and values, and where the gradients of its first one go."""

    k: gl.shared_memory_descriptor  # [CONSUMERS, TILE, HEAD_SIZE]
    v: gl.shared_memory_descriptor
    transposer: gl.shared_memory_descriptor  # [CONSUMERS, TILE, TILE]: room to turn a tile around in
    first_position: gl.tensor
    length: gl.tensor  # of the sequence
    sequence_start: gl.tensor
    first_reader_end: gl.tensor  # the queries before this position are cut off from no key by a prefix tree
    scale: gl.tensor
    grad_keys_ptr: gl.tensor
    grad_values_ptr: gl.tensor
    grad_scores_ptr: gl.tensor  # for the group's first head, and the query at position 0
    score_rows: gl.tensor
    has_earlier: gl.tensor  # whether an earlier span of queries has written these keys' gradients


@gluon.jit
def _produce(
    queries: _Queries,
    queries_ptr: gl.tensor,
    grad_ptr: gl.tensor,
    statistics_ptr: gl.tensor,
    row_count: gl.tensor,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """Copy each tile of queries into the ring. The pointers are to the group's first head, at position 0."""
    for step in range(gl.cdiv(queries.end - queries.start, TILE) * GROUP):
        head = step % GROUP
        first_query = queries.start + step // GROUP * TILE
        offset = (first_query.to(gl.int64) * HEADS + head) * HEAD_SIZE
        stage = wait_until_empty(queries.ring, step)
        # Past the end all four are zero, and so add nothing to any gradient.
        start_copy(queries.q.index(stage), queries_ptr + offset, queries.end - first_query, STRIDE=HEADS * HEAD_SIZE)
        start_copy(queries.grad.index(stage), grad_ptr + offset, queries.end - first_query, STRIDE=HEADS * HEAD_SIZE)
        positions = first_query + gl.arange(0, TILE, _VECTOR)
        log_sum_ptrs = statistics_ptr + head * 2 * row_count + positions
        mask = positions < queries.end
        async_copy.async_copy_global_to_shared(queries.log_sum.index(stage), log_sum_ptrs, mask=mask)
        async_copy.async_copy_global_to_shared(queries.delta.index(stage), log_sum_ptrs + row_count, mask=mask)
        mark_filled(queries.ring, stage)
    finish_copies()


@gluon.jit
def _add_to_gradient(
    gradient_ptr: gl.tensor, tile: gl.tensor, keys: _Keys, CONSUMER: gl.constexpr, STRIDE: gl.constexpr
) -> None:
    """Add a consumer's tile to what earlier spans of queries have left in the gradient of the keys or values."""
    rows = CONSUMER * TILE + row_indices(HEADS_TILE)
    pointers = gradient_ptr + rows * STRIDE + column_indices(HEAD_SIZE, HEADS_TILE)
    mask = keys.first_position + rows < keys.length
    if keys.has_earlier:
        tile += gl.load(pointers, mask=mask, other=0.0)
    gl.store(pointers, tile.to(gradient_ptr.dtype.element_ty), mask=mask)


@gluon.jit
def _load_reader_ends(
    reader_ends_ptr: gl.tensor, positions: gl.tensor, sequence_start: gl.tensor, length: gl.tensor
) -> gl.tensor:
    """Return the position after the last reader of each of these keys. Past the end, the last key is read again."""
    return gl.load(reader_ends_ptr + sequence_start + gl.minimum(positions, length - 1)) - sequence_start


@gluon.jit
def _consume(
    queries: _Queries,
    keys: _Keys,
    reader_ends_ptr: gl.tensor,
    CONSUMER: gl.constexpr,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """Compute the gradients of one tile of keys and values, and store those of its scores."""
    BY_QUERY: gl.constexpr = gl.SliceLayout(0, SCORES)
    k = keys.k.index(CONSUMER)
    v = keys.v.index(CONSUMER)
    transposer = keys.transposer.index(CONSUMER)
    first_key = keys.first_position + CONSUMER * TILE
    grad_k = gl.zeros((TILE, HEAD_SIZE), gl.float32, HEADS_TILE)
    grad_v = gl.zeros((TILE, HEAD_SIZE), gl.float32, HEADS_TILE)
    no_scores = gl.zeros((TILE, TILE), gl.float32, SCORES)
    if reader_ends_ptr is not None:
        reader_ends = _load_reader_ends(
            reader_ends_ptr, first_key + row_indices(SCORES), keys.sequence_start, length=keys.length
        )
    for step in range(gl.cdiv(queries.end - queries.start, TILE) * GROUP):
        first_query = queries.start + step // GROUP * TILE
        stage = wait_until_filled(queries.ring, step)
        q = queries.q.index(stage)
        grad = queries.grad.index(stage)

        # These tiles are [keys, queries]. The second matmul runs while the first one's result becomes the weights.
        scores = warpgroup_mma(k, q.permute((1, 0)), no_scores, use_acc=False, is_async=True)
        grad_weights = warpgroup_mma(v, grad.permute((1, 0)), no_scores, use_acc=False, is_async=True)
        log_sum = queries.log_sum.index(stage).load(BY_QUERY)
        weights = gl.exp2(warpgroup_mma_wait(num_outstanding=1, deps=[scores]) * keys.scale - log_sum[None, :])
        if first_query <= first_key:
            is_seen = first_key + row_indices(SCORES) <= first_query + column_indices(TILE, SCORES)
            weights = gl.where(is_seen, weights, 0.0)
        if reader_ends_ptr is not None:  # noqa: SIM102  (this condition is settled when the kernel is compiled)
            if first_query + TILE > keys.first_reader_end:
                weights = gl.where(column_indices(TILE, SCORES) < reader_ends - first_query, weights, 0.0)
        grad_weights = warpgroup_mma_wait(deps=[grad_weights])
        delta = queries.delta.index(stage).load(BY_QUERY)
        grad_scores = (weights * (grad_weights - delta[None, :])).to(gl.bfloat16)

        left_weights = gl.convert_layout(weights.to(gl.bfloat16), LEFT_OPERAND)
        left_grad_scores = gl.convert_layout(grad_scores, LEFT_OPERAND)
        next_grad_v = warpgroup_mma(left_weights, grad, grad_v, is_async=True)
        next_grad_k = warpgroup_mma(left_grad_scores, q, grad_k, is_async=True)

        # The scores' gradients are stored as [queries, keys], while those two matmuls run.
        first_score_row = (CONSUMER * HEADS + step % GROUP).to(gl.int64) * keys.score_rows + first_query
        rows = row_indices(COALESCED)
        score_ptrs = keys.grad_scores_ptr + first_score_row * TILE + (rows * TILE + column_indices(TILE, COALESCED))
        transposer.permute((1, 0)).store(grad_scores)
        gl.store(score_ptrs, transposer.load(COALESCED), mask=rows < queries.end - first_query)

        # Naming the left operands keeps their registers untouched while the tensor cores read them.
        grad_v, grad_k, left_weights, left_grad_scores = warpgroup_mma_wait(
            deps=[next_grad_v, next_grad_k, left_weights, left_grad_scores]
        )
        mark_emptied(queries.ring, stage)

    STRIDE: gl.constexpr = HEADS // GROUP * HEAD_SIZE
    _add_to_gradient(keys.grad_keys_ptr, grad_k * (keys.scale * _LN_2), keys, CONSUMER=CONSUMER, STRIDE=STRIDE)
    _add_to_gradient(keys.grad_values_ptr, grad_v, keys, CONSUMER=CONSUMER, STRIDE=STRIDE)


@launcher
@gluon.jit(do_not_specialize=["row_count", "score_rows", "band_start", "span_start", "span_end"])
def hopper_key_value_gradient_kernel(
    keys_ptr: gl.tensor,
    grad_scores_ptr: gl.tensor,
    starts_ptr: gl.tensor,
    reader_ends_ptr: gl.tensor,
    block_ends_ptr: gl.tensor,
    row_count: gl.tensor,
    score_rows: gl.tensor,
    band_start: gl.tensor,
    span_start: gl.tensor,
    span_end: gl.tensor,
    queries_ptr: gl.tensor,
    values_ptr: gl.tensor,
    grad_ptr: gl.tensor,
    statistics_ptr: gl.tensor,
    grad_keys_ptr: gl.tensor,
    grad_values_ptr: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
) -> None:
    """Add one span's share to a band's gradients of the keys and values, and store those of its scores.

    One program takes some keys of one KV head of one sequence: a tile for each consumer.
    """
    GROUP: gl.constexpr = HEADS // KV_HEADS
    kv_head = gl.program_id(0) % KV_HEADS
    sequence = gl.program_id(0) // KV_HEADS
    sequence_start = gl.load(starts_ptr + sequence)
    length = (gl.load(starts_ptr + sequence + 1) - sequence_start).to(gl.int32)
    first_block = gl.program_id(1) * CONSUMERS
    first_key = band_start + first_block * TILE
    first_query = gl.maximum(first_key, span_start)
    if first_query >= length:
        return

    first_reader_end = length
    last_reader_end = length
    if reader_ends_ptr is not None:
        positions = first_key + gl.arange(0, CONSUMERS * TILE, _VECTOR)
        reader_ends = _load_reader_ends(reader_ends_ptr, positions, sequence_start.to(gl.int32), length=length)
        first_reader_end = gl.min(reader_ends, axis=0)
        last_reader_end = gl.max(reader_ends, axis=0)
        sequence_count = gl.num_programs(0) // KV_HEADS
        for consumer in gl.static_range(CONSUMERS):
            gl.store(block_ends_ptr + (first_block + consumer) * sequence_count + sequence, last_reader_end)
    if first_query >= last_reader_end:
        return

    first_head = kv_head * GROUP
    kv_offset = ((sequence_start + first_key) * KV_HEADS + kv_head) * HEAD_SIZE
    score_row = score_row_of_position_0(sequence, sequence_start, span_start=span_start, span_end=span_end)
    score_row += (first_block * HEADS + first_head).to(gl.int64) * score_rows
    keys = _Keys(
        k=new_tiles(CONSUMERS),
        v=new_tiles(CONSUMERS),
        transposer=gl.allocate_shared_memory(gl.bfloat16, [CONSUMERS, TILE, TILE], SHARED),
        first_position=first_key,
        length=length,
        sequence_start=sequence_start.to(gl.int32),
        first_reader_end=first_reader_end,
        scale=scale,
        grad_keys_ptr=grad_keys_ptr + kv_offset,
        grad_values_ptr=grad_values_ptr + kv_offset,
        grad_scores_ptr=grad_scores_ptr + score_row * TILE,
        score_rows=score_rows,
        has_earlier=span_start > band_start,
    )
    for consumer in gl.static_range(CONSUMERS):
        tile_offset = kv_offset + consumer * TILE * KV_HEADS * HEAD_SIZE
        key_count = length - first_key - consumer * TILE
        start_copy(keys.k.index(consumer), keys_ptr + tile_offset, key_count, STRIDE=KV_HEADS * HEAD_SIZE)
        start_copy(keys.v.index(consumer), values_ptr + tile_offset, key_count, STRIDE=KV_HEADS * HEAD_SIZE)

    queries = _Queries(
        ring=new_ring(_STAGES),
        q=new_tiles(_STAGES),
        grad=new_tiles(_STAGES),
        log_sum=gl.allocate_shared_memory(gl.float32, [_STAGES, TILE], _SHARED_VECTOR),
        delta=gl.allocate_shared_memory(gl.float32, [_STAGES, TILE], _SHARED_VECTOR),
        start=first_query,
        end=gl.minimum(last_reader_end, span_end),
    )
    offset = (sequence_start * HEADS + first_head) * HEAD_SIZE
    statistics_ptr += first_head * 2 * row_count + sequence_start
    finish_copies()

    gl.warp_specialize(
        [
            (_consume, (queries, keys, reader_ends_ptr, gl.constexpr(0), HEADS, GROUP)),
            (_consume, (queries, keys, reader_ends_ptr, gl.constexpr(1), HEADS, GROUP)),
            (_produce, (queries, queries_ptr + offset, grad_ptr + offset, statistics_ptr, row_count, HEADS, GROUP)),
        ],
        # The first function runs in the program's own warps, with the registers that the other two leave.
        worker_num_warps=[WARPS, WARPS],
        worker_num_regs=[_CONSUMER_REGISTERS, _PRODUCER_REGISTERS],
    )
