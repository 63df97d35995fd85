"""Scalar rules: conversions, exp, log and the pairwise sum. Every float here is a float32."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from samebits.kernels import rules
from samebits.kernels.cpu.jit import Array, helper, inline

F: Any = np.float32
_EXP2 = tuple(map(F, rules.EXP2_COEFFICIENTS))
_LOG = tuple(map(F, rules.LOG_COEFFICIENTS))
_I32 = ir.IntType(32)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return types.float32(types.float32, types.float32, types.float32), lambda _, build, __, args: build.fma(*args)


@intrinsic
def bits_of(_: Any, x: Any) -> Any:
    return types.int32(types.float32), lambda _, build, __, args: build.bitcast(args[0], _I32)


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _, build, __, args: build.bitcast(args[0], ir.FloatType())


@inline
def widen(half: int) -> F:
    """A bf16, held in an int16, as a float32."""
    return from_bits(np.int32(np.int32(half) << 16))


@inline
def narrow(x: F) -> Any:
    """Round to the nearest bf16, ties to even."""
    bits = bits_of(x)
    rounded = np.int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.int16(rounded if x == x else 0x7FC0)


@inline
def _scaled_exp2(fraction: F, rounded: F) -> F:
    p = _EXP2[0]
    for coefficient in _EXP2[1:]:
        p = fma(p, fraction, coefficient)
    return fma(p, fraction, F(1)) * from_bits(np.int32(bits_of(rounded) << 23))


@inline
def exp2(x: F) -> F:
    """2^x for x <= 0."""
    x = max(x, F(rules.EXP2_FLOOR))
    rounded = x + F(rules.ROUNDER)
    return _scaled_exp2(x - (rounded - F(rules.ROUNDER)), rounded)


@inline
def exp(x: F) -> F:
    x = min(max(x, F(-rules.EXP_LIMIT)), F(rules.EXP_LIMIT))
    rounded = fma(x, F(rules.LOG2_E[0]), F(rules.ROUNDER))
    fraction = fma(x, F(rules.LOG2_E[1]), fma(x, F(rules.LOG2_E[0]), F(rules.ROUNDER) - rounded))
    return _scaled_exp2(fraction, rounded)


@inline
def log(x: F) -> F:
    """The natural logarithm of a positive, normal x."""
    exponent = (bits_of(x) - rules.SQRT_HALF_BITS) >> 23
    f = from_bits(np.int32(bits_of(x) - (exponent << 23))) - F(1)
    s = f / (f + F(2))
    square = s * s
    series = _LOG[0]
    for coefficient in _LOG[1:]:
        series = fma(series, square, coefficient)
    small = fma(s, fma(series, square, -f), F(exponent) * F(rules.LN_2[1]))
    return fma(F(exponent), F(rules.LN_2[0]), f + small)


@helper
def inverse_rms(x: Array, eps: F, scratch: Array) -> F:
    """1 / sqrt(mean(x^2) + eps), with the squares added in adjacent pairs, level by level."""
    count = len(x)
    for i in range(count):
        scratch[i] = x[i] * x[i]
    while count > 1:
        pairs = count // 2
        for i in range(pairs):
            scratch[i] = scratch[2 * i] + scratch[2 * i + 1]
        if count % 2:
            scratch[pairs] = scratch[count - 1]
        count -= pairs
    return F(1) / np.sqrt(scratch[0] / F(len(x)) + eps)
