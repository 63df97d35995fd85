"""Scalar rules in Triton: exp, log and the pairwise sum. Every float here is a float32."""

import torch
import triton
import triton.language as tl

from samebits.kernels import rules

# Every forward kernel is launched with these: no contraction into FMAs, and no flushing of subnormals.
EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
HOPPER = tl.constexpr(torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 9)  # or later
# A kernel that calls `follow` can be launched while the one before it still runs.
CHAINED = {**EXACT, "launch_pdl": HOPPER.value}

_E6, _E5, _E4, _E3, _E2, _E1 = map(tl.constexpr, rules.EXP2_COEFFICIENTS)
_L4, _L3, _L2, _L1 = map(tl.constexpr, rules.LOG_COEFFICIENTS)
_LOG2_E_HIGH, _LOG2_E_LOW = map(tl.constexpr, rules.LOG2_E)
_LN_2_HIGH, _LN_2_LOW = map(tl.constexpr, rules.LN_2)
_ROUNDER, _FLOOR, _LIMIT = map(tl.constexpr, (rules.ROUNDER, rules.EXP2_FLOOR, rules.EXP_LIMIT))
_SQRT_HALF = tl.constexpr(rules.SQRT_HALF_BITS)


@triton.jit
def follow(BRIEF: tl.constexpr = True) -> None:
    """Wait for the kernel before this one; no memory may be touched earlier. A brief kernel lets the next one in."""
    if HOPPER:
        tl.extra.cuda.gdc_wait()
        if BRIEF:
            tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    if HOPPER:
        tl.inline_asm_elementwise("prefetch.global.L1 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def settled(total: tl.tensor) -> tl.tensor:
    """Waits for the product. Else Triton 3.6 lets a loop's next turn overwrite an operand that is still in registers.

    See https://github.com/triton-lang/triton/issues/9433.
    """
    if HOPPER:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, False, 1)
    return total


@triton.jit
def _scaled_exp2(f: tl.tensor, rounded: tl.tensor) -> tl.tensor:
    p = tl.fma(tl.fma(tl.fma(tl.fma(tl.fma(f, _E6, _E5), f, _E4), f, _E3), f, _E2), f, _E1)
    return tl.fma(p, f, 1.0) * (rounded.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    """2^x for x <= 0."""
    x = tl.maximum(x, _FLOOR, propagate_nan=tl.PropagateNan.ALL)
    rounded = x + _ROUNDER
    return _scaled_exp2(x - (rounded - _ROUNDER), rounded)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    x = tl.minimum(tl.maximum(x, -_LIMIT), _LIMIT)
    rounded = tl.fma(x, _LOG2_E_HIGH, _ROUNDER)
    return _scaled_exp2(tl.fma(x, _LOG2_E_LOW, tl.fma(x, _LOG2_E_HIGH, _ROUNDER - rounded)), rounded)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    """The natural logarithm of a positive, normal x."""
    bits = x.to(tl.int32, bitcast=True)
    exponent = (bits - _SQRT_HALF) >> 23
    f = (bits - (exponent << 23)).to(tl.float32, bitcast=True) - 1.0
    s = tl.div_rn(f, f + 2.0)
    square = s * s
    series = tl.fma(tl.fma(tl.fma(square, _L4, _L3), square, _L2), square, _L1)
    n = exponent.to(tl.float32)
    return tl.fma(n, _LN_2_HIGH, f + tl.fma(s, tl.fma(series, square, -f), n * _LN_2_LOW))


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1.0 + exp(-x))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = exp(-tl.abs(x))
    total = 1.0 + small
    return tl.maximum(x, 0.0) + tl.where(total == 1, small, log(total) * tl.div_rn(small, total - 1.0))


@triton.jit
def pairwise(sums: tl.tensor) -> tl.tensor:
    """[rows, 1] from [rows, a power of two]. A sum of two terms has only one order."""
    for _ in tl.static_range(20):
        if sums.shape[1] > 1:
            sums = tl.sum(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)), 2)
    return sums


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """x is zero past SIZE."""
    sums = pairwise(x * x)
    return reciprocal(tl.sqrt_rn(tl.div_rn(sums, tl.full(sums.shape, SIZE, tl.float32)) + eps))
