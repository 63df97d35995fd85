"""The head's integer softmax: masses, the cut, logprobs and the draw."""

from typing import Any

import numpy as np
from numba import prange

from samebits.kernels import rules
from samebits.kernels.cpu.jit import Array, helper, inline, kernel
from samebits.kernels.cpu.scalar import F, bits_of, exp, log
from samebits.kernels.records import NO_CUT

_UNIT = F(2.0**rules.MASS_BITS)
_DIGIT = 11  # bits of the order that one pass of the threshold search settles
U: Any = np.uint64


@inline
def _tempered(logit: F, temperature: F) -> F:
    return logit / temperature + F(0)  # adding 0 turns -0 into +0


@inline
def _key(z: F) -> Any:
    """An int64 in [-2^31, 2^31) that sorts as z does."""
    bits = np.int64(bits_of(z))
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@inline
def _kept(z: F, token: int, top: F, cut: int, min_p: F) -> Any:
    """The token's mass, or -1 if a filter drops it."""
    mass = np.floor(exp(z - top) * _UNIT)
    keeps = ((_key(z) << 32) + (0xFFFFFFFF - token) >= cut) & (mass >= min_p * _UNIT)
    return mass if keeps else F(-1)


@helper
def _masses(logits: Array, temperature: F, top: F, cut: int, min_p: F) -> Array:
    """The kept masses, which are whole numbers, as float32."""
    masses, top = np.empty(len(logits), F), _tempered(top, temperature)
    for i in range(len(logits)):
        masses[i] = max(_kept(_tempered(logits[i], temperature), i, top, cut, min_p), F(0))
    return masses


@helper
def _total(masses: Array) -> Any:
    total = np.int64(0)
    for mass in masses:
        total += np.int64(mass)
    return total


@helper
def _find_cut(logits: Array, temperature: F, top: F, top_k: int, top_p: F) -> Any:
    """Select, digit by digit, the order of the last token with fewer than top-k tokens and top-p mass before it."""
    masses = _masses(logits, temperature, top, NO_CUT, F(0))
    total, share = _total(masses), np.int64(top_p * F(2.0**rules.TOP_P_BITS))
    high, low = divmod(total, 1 << rules.TOP_P_BITS)
    mass_left, count_left = high * share + (low * share >> rules.TOP_P_BITS), top_k - 1
    keys = np.empty(len(logits), np.int64)
    tokens: Array = np.arange(len(logits))
    for token in tokens:
        keys[token] = _key(_tempered(logits[token], temperature)) + 2**31
    for shift in (2 * _DIGIT, _DIGIT, 0):
        counts, sums = np.zeros(1 << _DIGIT, np.int64), np.zeros(1 << _DIGIT, np.int64)
        for i in tokens:
            digit = (keys[i] >> shift) & ((1 << _DIGIT) - 1)
            counts[digit] += 1
            sums[digit] += np.int64(masses[i])
        chosen, count_before, mass_before = 0, count_left, mass_left
        for digit in range((1 << _DIGIT) - 1, -1, -1):
            if counts[digit] and count_before >= 0 and mass_before >= 0:
                chosen, count_left, mass_left = digit, count_before, mass_before
            count_before, mass_before = count_before - counts[digit], mass_before - sums[digit]
        survivors = 0
        for i in tokens:
            if (keys[i] >> shift) & ((1 << _DIGIT) - 1) == chosen:
                tokens[survivors] = i
                survivors += 1
        tokens = tokens[:survivors]
    each = np.int64(masses[tokens[0]])
    last = tokens[min(len(tokens) - 1, count_left, mass_left // each if each > 0 else count_left)]
    return ((keys[last] - 2**31) << 32) + (0xFFFFFFFF - last)


@kernel
def distribution(
    logits: Array,
    temperature: Array,
    top_k: Array,
    top_p: Array,
    min_p: Array,
    top: Array,
    cut: Array,
    mass: Array,
    search: bool,
) -> None:
    for r in prange(len(logits)):
        if search and (top_k[r] < logits.shape[1] or top_p[r] < 1):
            cut[r] = _find_cut(logits[r], temperature[r], top[r], np.int64(top_k[r]), top_p[r])
        mass[r, 0] = _total(_masses(logits[r], temperature[r], top[r], cut[r], min_p[r]))


@helper
def _row_logprobs(logits: Array, first: int, temperature: F, min_p: F, top: F, cut: int, mass: int, out: Array) -> None:
    log_mass, top = log(F(mass) / _UNIT), _tempered(top, temperature)
    for i in range(len(out)):
        z = _tempered(logits[i], temperature)
        dropped = (_kept(z, first + i, top, cut, min_p) < 0) & (z - top == z - top)
        out[i] = F(-np.inf) if dropped else (z - top) - log_mass


@kernel
def logprobs(
    logits: Array, temperature: Array, min_p: Array, top: Array, cut: Array, mass: Array, first: Array, out: Array
) -> None:
    """The logprobs of as many tokens as `out` is wide, from each row's `first`."""
    for r in prange(len(logits)):
        _row_logprobs(logits[r, first[r] :], first[r], temperature[r], min_p[r], top[r], cut[r], mass[r, 0], out[r])


@inline
def _mix(x: U) -> U:
    x = (x ^ (x >> U(30))) * U(rules.HASH_MULTIPLIERS[0])
    x = (x ^ (x >> U(27))) * U(rules.HASH_MULTIPLIERS[1])
    return x ^ (x >> U(31))


@inline
def _high_product(a: U, b: U) -> U:
    mask, half = U(0xFFFFFFFF), U(32)
    middle = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    return (a >> half) * (b >> half) + (middle >> half) + (((a & mask) * (b >> half) + (middle & mask)) >> half)


@kernel
def draw(
    logits: Array,
    temperature: Array,
    min_p: Array,
    top: Array,
    cut: Array,
    mass: Array,
    seeds: Array,
    positions: Array,
    out: Array,
) -> None:
    for r in prange(len(logits)):
        masses = _masses(logits[r], temperature[r], top[r], cut[r], min_p[r])
        noise = _mix(_mix(U(seeds[r]) + U(rules.HASH_STEP)) + U(positions[r]) * U(rules.HASH_STEP))
        left = np.int64(_high_product(noise, U(mass[r, 0])))
        token = 0
        while token < len(masses) - 1 and left >= np.int64(masses[token]):
            left -= np.int64(masses[token])
            token += 1
        out[r] = token
