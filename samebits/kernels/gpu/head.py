"""The head's integer softmax. Programs share out the vocabulary, since sums of integers have no order."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels import rules
from samebits.kernels.gpu.rowwise import power_of_two
from samebits.kernels.gpu.scalar import EXACT, exp, log
from samebits.kernels.records import NO_CUT, Distribution, RowSampling

_PIECE = tl.constexpr(2048)  # tokens to a program
_DIGIT = tl.constexpr(11)  # bits of the order that one pass of the threshold search settles
_BINS = tl.constexpr(1 << 11)
_UNIT = tl.constexpr(2.0**rules.MASS_BITS)
_TOP_P_BITS, _TOP_P_UNIT = tl.constexpr(rules.TOP_P_BITS), tl.constexpr(1 << rules.TOP_P_BITS)
_HASH_STEP, _MULTIPLIER_1, _MULTIPLIER_2 = map(tl.constexpr, (rules.HASH_STEP, *rules.HASH_MULTIPLIERS))


@triton.jit
def _tempered(logits: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    z = tl.div_rn(logits, temperature)
    return tl.where(z == 0, 0.0, z)  # -0 becomes +0


@triton.jit
def _read(
    logits: tl.tensor, temperature: tl.tensor, top: tl.tensor, row: tl.tensor, tokens: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Each token's z - max z, its mass (a whole float32), and an int64 in [-2^31, 2^31) that sorts as z does."""
    t = tl.load(temperature + row)
    z = _tempered(tl.load(logits + row.to(tl.int64) * V + tokens, tokens < V, 0.0), t)
    gap = z - _tempered(tl.load(top + row), t)
    bits = z.to(tl.int32, bitcast=True)
    return gap, tl.floor(exp(gap) * _UNIT), (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64)


@triton.jit
def _order(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return ((key + 1) << 32) - 1 - tokens


@triton.jit
def _kept(rows: tl.tensor, row: tl.tensor, tokens: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Each token's z - max z, its kept mass, and whether it is kept. `rows` is what `_row_tensors` lists."""
    logits, temperature, min_p, top, cut = rows
    gap, mass, key = _read(logits, temperature, top, row, tokens, V)
    keeps = (tokens < V) & (_order(key, tokens) >= tl.load(cut + row)) & (mass >= tl.load(min_p + row) * _UNIT)
    return gap, tl.where(keeps, mass, 0.0), keeps


@triton.jit(do_not_specialize=["depth"])
def _histogram(
    logits: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    top: tl.tensor,
    search: tl.tensor,
    bins: tl.tensor,
    depth: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Count and weigh, by their next digit, the tokens that have the digits settled so far."""
    row = tl.program_id(0)
    by_count, by_mass = tl.load(top_k + row) < V, tl.load(top_p + row) < 1
    if by_count | by_mass:
        tokens = tl.program_id(1) * _PIECE + tl.arange(0, _PIECE)
        _, mass, key = _read(logits, temperature, top, row, tokens, V)
        digits = (key + 2**31) >> ((2 - depth) * _DIGIT)
        live = (tokens < V) & (digits >> _DIGIT == tl.load(search + row * 3))
        at = bins + row.to(tl.int64) * 2 * _BINS + (digits & (_BINS - 1))
        tl.atomic_add(at, 1, live & (by_count | (depth == 2)), sem="relaxed")
        tl.atomic_add(at + _BINS, mass.to(tl.int64), live & by_mass & (mass > 0), sem="relaxed")


@triton.jit(do_not_specialize=["depth"])
def _settle(
    logits: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    top: tl.tensor,
    search: tl.tensor,
    bins: tl.tensor,
    depth: tl.tensor,
    cut: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Settle one digit of the cut. `search` holds a row's digits, and the count and mass that may still precede it."""
    row = tl.program_id(0)
    k, p = tl.load(top_k + row), tl.load(top_p + row)
    if (k < V) | (p < 1):
        digit = _BINS - 1 - tl.arange(0, _BINS)
        at = bins + row.to(tl.int64) * 2 * _BINS + digit
        counts, masses = tl.load(at), tl.load(at + _BINS)
        state = search + row * 3
        digits, count_left, mass_left = tl.load(state), tl.load(state + 1), tl.load(state + 2)
        if depth == 0:
            total, share = tl.sum(masses), (p * _TOP_P_UNIT).to(tl.int64)
            count_left = k.to(tl.int64) - 1
            mass_left = (total >> _TOP_P_BITS) * share + ((total & (_TOP_P_UNIT - 1)) * share >> _TOP_P_BITS)
        count_after, mass_after = count_left - tl.cumsum(counts) + counts, mass_left - tl.cumsum(masses) + masses
        filled = (counts > 0) | (masses > 0)
        chosen = tl.min(tl.where(filled & (count_after >= 0) & (mass_after >= 0), digit, _BINS - 1))
        digits = (digits << _DIGIT) + chosen
        count_left = tl.sum(tl.where(digit == chosen, count_after, 0))
        mass_left = tl.sum(tl.where(digit == chosen, mass_after, 0))
        tl.debug_barrier()  # every thread has read the state
        tl.store(state, digits)
        tl.store(state + 1, count_left)
        tl.store(state + 2, mass_left)
        if depth == 2:
            ties = tl.maximum(tl.sum(tl.where(digit == chosen, counts, 0)), 1)
            each = tl.sum(tl.where(digit == chosen, masses, 0)) // ties
            more = tl.minimum(count_left, tl.where(each > 0, mass_left // tl.maximum(each, 1), count_left))
            last = tl.full((), V, tl.int32)
            if more < ties - 1:  # the cut falls among equal logits: find the id of the last one kept
                seen = tl.zeros((), tl.int32)
                for first in range(0, V, _PIECE):
                    tokens = first + tl.arange(0, _PIECE)
                    _gap, _mass, key = _read(logits, temperature, top, row, tokens, V)
                    tied = ((key + 2**31 == digits) & (tokens < V)).to(tl.int32)
                    last = tl.minimum(last, tl.min(tl.where(seen + tl.cumsum(tied) > more, tokens, V)))
                    seen += tl.sum(tied)
            tl.store(cut + row, _order(digits - 2**31, last))


@triton.jit
def _weigh(rows: tl.tensor, masses: tl.tensor, V: tl.constexpr) -> None:
    row, piece = tl.program_id(0), tl.program_id(1)
    _, mass, _ = _kept(rows, row, piece * _PIECE + tl.arange(0, _PIECE), V)
    tl.store(masses + row * tl.num_programs(1) + piece, tl.sum(mass.to(tl.int64)))


@triton.jit
def _pieces(masses: tl.tensor, row: tl.tensor, V: tl.constexpr, BP: tl.constexpr) -> tl.tensor:
    PIECES: tl.constexpr = (V + _PIECE - 1) // _PIECE
    return tl.load(masses + row * PIECES + tl.arange(0, BP), tl.arange(0, BP) < PIECES, 0)


@triton.jit
def _logprobs(
    rows: tl.tensor, masses: tl.tensor, chosen: tl.tensor, out: tl.tensor, V: tl.constexpr, BP: tl.constexpr
) -> None:
    row = tl.program_id(0)
    if chosen is None:
        tokens = tl.program_id(1) * _PIECE + tl.arange(0, _PIECE)
        out += row.to(tl.int64) * V + tokens
    else:
        tokens = tl.load(chosen + row)
        out += row
    gap, _, keeps = _kept(rows, row, tokens, V)
    logprob = gap - log(tl.sum(_pieces(masses, row, V, BP)).to(tl.float32) * (1 / _UNIT))
    tl.store(out, tl.where(keeps | (gap != gap), logprob, float("-inf")), tokens < V)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * _MULTIPLIER_1
    x = (x ^ (x >> 27)) * _MULTIPLIER_2
    return x ^ (x >> 31)


@triton.jit
def _draw(
    rows: tl.tensor,
    masses: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    V: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    pieces = _pieces(masses, row, V, BP)
    seed, position = tl.load(seeds + row).to(tl.uint64, bitcast=True), tl.load(positions + row).to(tl.uint64)
    noise = _mix(_mix(seed + _HASH_STEP) + position * _HASH_STEP)
    left = tl.umulhi(noise, tl.sum(pieces).to(tl.uint64)).to(tl.int64)
    passed = tl.cumsum(pieces) <= left
    first = tl.sum(passed.to(tl.int32)) * _PIECE
    left -= tl.sum(tl.where(passed, pieces, 0))
    _, mass, _ = _kept(rows, row, first + tl.arange(0, _PIECE), V)
    tl.store(out + row, tl.minimum(first + tl.sum((tl.cumsum(mass.to(tl.int64)) <= left).to(tl.int32)), V - 1))


@triton.jit
def _backward(
    rows: tl.tensor,
    masses: tl.tensor,
    chosen: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    V: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    tokens = tl.program_id(1) * _PIECE + tl.arange(0, _PIECE)
    _, mass, _ = _kept(rows, row, tokens, V)
    probability = mass * (1 / tl.sum(_pieces(masses, row, V, BP)).to(tl.float32))
    result = ((tokens == tl.load(chosen + row)).to(tl.float32) - probability) * (
        tl.load(grad + row) / tl.load(rows[1] + row)
    )
    tl.store(out + row.to(tl.int64) * V + tokens, result.to(tl.bfloat16), tokens < V)


def _row_tensors(logits: Tensor, distribution: Distribution) -> tuple[Tensor, ...]:
    return logits, distribution.sampling.temperature, distribution.sampling.min_p, distribution.top, distribution.cut


def _sizes(logits: Tensor, distribution: Distribution) -> tuple[int, int]:
    return logits.shape[1], power_of_two(distribution.masses.shape[1])


def distribution(logits: Tensor, sampling: RowSampling, known: Sequence[Tensor] = ()) -> Distribution:
    rows, vocabulary = logits.shape
    grid = (rows, -(-vocabulary // _PIECE.value))
    top, cut = known or (logits.amax(-1), logits.new_full((rows,), NO_CUT, dtype=torch.int64))
    result = Distribution(sampling, top, cut, cut.new_empty(grid))
    if sampling.ranked and not known:
        search, bins = cut.new_zeros(rows, 3), cut.new_zeros(3, rows, 2, _BINS.value)
        shared = (logits, sampling.temperature, sampling.top_k, sampling.top_p, result.top, search)
        for depth in range(3):
            _histogram[grid](*shared, bins[depth], depth, vocabulary, num_warps=8, **EXACT)
            _settle[(rows,)](*shared, bins[depth], depth, cut, vocabulary, num_warps=8, **EXACT)
    _weigh[grid](_row_tensors(logits, result), result.masses, vocabulary, **EXACT)
    return result


def logprobs(logits: Tensor, distribution: Distribution, tokens: Tensor | None) -> Tensor:
    out, grid = (
        (torch.empty_like(logits), distribution.masses.shape)
        if tokens is None
        else (torch.empty_like(distribution.top), distribution.top.shape)
    )
    _logprobs[tuple(grid)](
        _row_tensors(logits, distribution), distribution.masses, tokens, out, *_sizes(logits, distribution), **EXACT
    )
    return out


def draw(logits: Tensor, distribution: Distribution, seeds: Tensor, positions: Tensor) -> Tensor:
    out = torch.empty_like(distribution.cut)
    _draw[(len(out),)](
        _row_tensors(logits, distribution),
        distribution.masses,
        seeds,
        positions,
        out,
        *_sizes(logits, distribution),
        num_warps=8,
        **EXACT,
    )
    return out


def logprobs_backward(grad: Tensor, logits: Tensor, distribution: Distribution, tokens: Tensor) -> Tensor:
    out = torch.empty_like(logits, dtype=torch.bfloat16)
    _backward[tuple(distribution.masses.shape)](
        _row_tensors(logits, distribution),
        distribution.masses,
        tokens,
        grad,
        out,
        *_sizes(logits, distribution),
        **EXACT,
    )
    return out
