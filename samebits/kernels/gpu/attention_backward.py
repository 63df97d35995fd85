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
def _query_gradient(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    grad: tl.tensor,
    log_sum: tl.tensor,
    drift: tl.tensor,
    starts: tl.tensor,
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
    """Also fills `drift`, each row's `grad . out`, for the other kernel."""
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
    tl.store(drift + cell + m * HEADS, own, m < length)
    level = tl.load(log_sum + cell + m * HEADS, m < length, 0.0)
    result = tl.zeros((BM, BD), tl.float32)
    for start in range(0, tl.minimum(first + BM, length), BN):
        n = start + tl.arange(0, BN)
        k = _tile(keys + kv_at, n, length, KV_HEADS * SIZE, SIZE, BD)
        v = _tile(values + kv_at, n, length, KV_HEADS * SIZE, SIZE, BD)
        p = tl.where(n[None, :] <= m[:, None], tl.exp2(tl.dot(q, tl.trans(k)) * scale - level[:, None]), 0.0)
        result = tl.dot((p * (tl.dot(g, tl.trans(v)) - own[:, None])).to(tl.bfloat16), k, result)
    _put(grad_queries + cell * SIZE, m, length, result * (scale * _LN_2), HEADS * SIZE, SIZE)


@triton.jit
def _key_value_gradient(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    grad: tl.tensor,
    log_sum: tl.tensor,
    drift: tl.tensor,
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
    for member in range(GROUP):
        cell = begin * HEADS + tl.program_id(0) * GROUP + member
        for start in range(first, length, BM):
            m = start + tl.arange(0, BM)
            q = _tile(queries + cell * SIZE, m, length, HEADS * SIZE, SIZE, BD)
            g = _tile(grad + cell * SIZE, m, length, HEADS * SIZE, SIZE, BD)
            level = tl.load(log_sum + cell + m * HEADS, m < length, 0.0)
            own = tl.load(drift + cell + m * HEADS, m < length, 0.0)
            p = tl.where(n[:, None] <= m[None, :], tl.exp2(tl.dot(k, tl.trans(q)) * scale - level[None, :]), 0.0)
            for_values = tl.dot(p.to(tl.bfloat16), g, for_values)
            for_keys = tl.dot((p * (tl.dot(v, tl.trans(g)) - own[None, :])).to(tl.bfloat16), q, for_keys)
    _put(grad_keys + kv_at, n, length, for_keys * (scale * _LN_2), KV_HEADS * SIZE, SIZE)
    _put(grad_values + kv_at, n, length, for_values, KV_HEADS * SIZE, SIZE)


def attend_backward(
    grad: Tensor, inputs: Sequence[Tensor], out: Tensor, log_sum: Tensor, sequences: Sequences
) -> Sequence[Tensor]:
    assert sequences.starts is not None
    (_, heads, size), kv_heads = out.shape, inputs[1].shape[1]
    results = [torch.empty_like(x) for x in inputs]
    width = max(16, power_of_two(size))
    shared = (*inputs, grad, log_sum, torch.empty_like(log_sum), sequences.starts)
    geometry = (score_scale(size), heads, kv_heads, size, width)
    large, small = (128, 64) if width <= 128 else (64, 32)
    grid = (-(-sequences.longest // large), len(sequences.starts) - 1)
    _query_gradient[heads, *grid](*shared, out, results[0], *geometry, large, small, num_warps=8, num_stages=3)
    _key_value_gradient[kv_heads, *grid](*shared, *results[1:], *geometry, small, large, num_warps=8, num_stages=3)
    return results
