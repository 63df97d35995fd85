"""Attention's backward pass over packed sequences.

One kernel owns the queries' gradient and another the keys' and values', so no float is added atomically and a run
repeats. The library kernels for this do add atomically.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.gpu.rowwise import power_of_two
from samebits.kernels.interface import Sequences, score_scale

_LN_2 = tl.constexpr(math.log(2))
# Each kernel's queries, keys, warps and stages; then the same for heads wider than 128.
_TILES = [((128, 64, 8, 3), (32, 64, 4, 3)), ((64, 32, 8, 3), (32, 64, 8, 3))]


@triton.jit
def _tile(
    tensor: tl.tensor, rows: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, BD: tl.constexpr
) -> tl.tensor:
    i = tl.arange(0, BD)[None, :]
    return tl.load(tensor + rows[:, None] * STRIDE + i, (rows[:, None] < end) & (i < SIZE), 0.0)


@triton.jit
def _put(
    tensor: tl.tensor, rows: tl.tensor, end: tl.tensor, tile: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr
) -> None:
    i = tl.arange(0, tile.shape[1])[None, :]
    tl.store(tensor + rows[:, None] * STRIDE + i, tile.to(tl.bfloat16), (rows[:, None] < end) & (i < SIZE))


@triton.jit
def _weights(
    a: tl.tensor, b: tl.tensor, scale: tl.tensor, level: tl.tensor, visible: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    p = tl.exp2(tl.dot(a, tl.trans(b)) * scale - level)
    return tl.where(visible, p, 0.0) if MASKED else p


@triton.jit(do_not_specialize=["rows"])
def _query_gradient(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    grad: tl.tensor,
    notes: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    log_sum: tl.tensor,
    out: tl.tensor,
    grad_queries: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BD: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Also fills `notes` [heads, 2, rows] for the other kernel: each row's log-sum-exp, and its `grad . out`."""
    head = tl.program_id(0)
    begin = tl.load(starts + tl.program_id(2))
    length = (tl.load(starts + tl.program_id(2) + 1) - begin).to(tl.int32)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * BM
    if first >= length:
        return
    m = first + tl.arange(0, BM)
    cell, kv_at = begin * HEADS + head, (begin * KV_HEADS + head // (HEADS // KV_HEADS)) * SIZE
    q = _tile(queries + cell * SIZE, m, length, HEADS * SIZE, SIZE, BD)
    g = _tile(grad + cell * SIZE, m, length, HEADS * SIZE, SIZE, BD)
    own = tl.sum(g.to(tl.float32) * _tile(out + cell * SIZE, m, length, HEADS * SIZE, SIZE, BD).to(tl.float32), 1)
    level = tl.load(log_sum + cell + m * HEADS, m < length, 0.0)
    tl.store(notes + head * 2 * rows + begin + m, level, m < length)
    tl.store(notes + (head * 2 + 1) * rows + begin + m, own, m < length)
    result = tl.zeros((BM, BD), tl.float32)
    for diagonal in tl.static_range(2):  # only the blocks on the diagonal need the causal mask
        for start in range(first * diagonal, tl.minimum(first + BM * diagonal, length), BN):
            n = start + tl.arange(0, BN)
            k = _tile(keys + kv_at, n, length, KV_HEADS * SIZE, SIZE, BD)
            v = _tile(values + kv_at, n, length, KV_HEADS * SIZE, SIZE, BD)
            slopes = tl.dot(g, tl.trans(v))
            p = _weights(q, k, scale, level[:, None], n[None, :] <= m[:, None], diagonal)
            result = tl.dot((p * (slopes - own[:, None])).to(tl.bfloat16), k, result)
    _put(grad_queries + cell * SIZE, m, length, result * (scale * _LN_2), HEADS * SIZE, SIZE)


@triton.jit(do_not_specialize=["rows"])
def _key_value_gradient(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    grad: tl.tensor,
    notes: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    grad_keys: tl.tensor,
    grad_values: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BD: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    begin = tl.load(starts + tl.program_id(2))
    length = (tl.load(starts + tl.program_id(2) + 1) - begin).to(tl.int32)
    first = tl.program_id(1) * BN
    if first >= length:
        return
    n = first + tl.arange(0, BN)
    kv_at = (begin * KV_HEADS + tl.program_id(0)) * SIZE
    k = _tile(keys + kv_at, n, length, KV_HEADS * SIZE, SIZE, BD)
    v = _tile(values + kv_at, n, length, KV_HEADS * SIZE, SIZE, BD)
    for_keys, for_values = tl.zeros((BN, BD), tl.float32), tl.zeros((BN, BD), tl.float32)
    for below in tl.static_range(2):  # the blocks on the diagonal, then those below it
        top = first + BN * below
        steps = tl.cdiv(tl.maximum((length if below else tl.minimum(first + BN, length)) - top, 0), BM)
        for step in range(steps * GROUP):  # one loop for all of the group's heads, so that its loads stay ahead
            head = tl.program_id(0) * GROUP + step % GROUP
            m, cell = top + step // GROUP * BM + tl.arange(0, BM), begin * HEADS + head
            q = _tile(queries + cell * SIZE, m, length, HEADS * SIZE, SIZE, BD)
            g = _tile(grad + cell * SIZE, m, length, HEADS * SIZE, SIZE, BD)
            level = tl.load(notes + head * 2 * rows + begin + m, m < length, 0.0)
            own = tl.load(notes + (head * 2 + 1) * rows + begin + m, m < length, 0.0)
            slopes = tl.dot(v, tl.trans(g))
            p = _weights(k, q, scale, level[None, :], n[:, None] <= m[None, :], 1 - below)
            for_values = tl.dot(p.to(tl.bfloat16), g, for_values)
            for_keys = tl.dot((p * (slopes - own[None, :])).to(tl.bfloat16), q, for_keys)
    _put(grad_keys + kv_at, n, length, for_keys * (scale * _LN_2), KV_HEADS * SIZE, SIZE)
    _put(grad_values + kv_at, n, length, for_values, KV_HEADS * SIZE, SIZE)


def attend_backward(
    grad: Tensor, inputs: Sequence[Tensor], out: Tensor, log_sum: Tensor, sequences: Sequences
) -> Sequence[Tensor]:
    assert sequences.starts is not None
    (_, heads, size), kv_heads = out.shape, inputs[1].shape[1]
    results = [torch.empty_like(x) for x in inputs]
    width = max(16, power_of_two(size))
    shared = (*inputs, grad, log_sum.new_empty(heads, 2, len(out)), len(out), sequences.starts)
    geometry = (score_scale(size), heads, kv_heads, size, width)
    for_queries, for_keys = _TILES[width > 128]
    count = len(sequences.starts) - 1
    _query_gradient[heads, -(-sequences.longest // for_queries[0]), count](
        *shared,
        log_sum,
        out,
        results[0],
        *geometry,
        *for_queries[:2],
        num_warps=for_queries[2],
        num_stages=for_queries[3],
    )
    _key_value_gradient[kv_heads, -(-sequences.longest // for_keys[1]), count](
        *shared, *results[1:], *geometry, *for_keys[:2], num_warps=for_keys[2], num_stages=for_keys[3]
    )
    return results
