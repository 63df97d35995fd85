"""The `hopper` accumulator on a CPU: the rule of an H100's tensor cores, as docs/arithmetic.md gives it."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from samebits.kernels.cpu.jit import Array, helper, inline
from samebits.kernels.cpu.scalar import F, bits_of, from_bits
from samebits.kernels.cpu.vector import FLOATS, I32, I64, INTS, PANEL, Emitter, lowered, splat

GROUP = 16  # values of k that are added at once
_KEPT_BITS = 25
_LOWEST = -133
_ABSENT = -4096  # the exponent of a zero: low enough to lose every maximum, in a sum too
_SAFE = 100  # with the largest exponent within this of 0, float32 holds each product that matters and the scale
_SHORTS = ir.VectorType(ir.IntType(16), PANEL)


@inline
def _exponent(x: F) -> Any:
    field = (bits_of(x) >> 23) & 0xFF
    return np.int16(max(field, 1) - 127 if x != 0 else _ABSENT)


@helper
def _plain_row(a: Array, panel: Array, c: Array) -> None:
    """The rule for any input, one output at a time."""
    for n in range(PANEL):
        for first in range(0, len(a), GROUP):
            top, ordinary = max(_exponent(c[n]), _LOWEST), np.float64(c[n])
            for k in range(first, first + GROUP):
                top = max(top, _exponent(a[k]) + _exponent(panel[k, n]))
                ordinary += np.float64(a[k]) * panel[k, n]
            if not np.isfinite(ordinary):
                c[n] = ordinary
                continue
            scale = math.ldexp(1.0, _KEPT_BITS - top)
            total = np.trunc(c[n] * scale)
            for k in range(first, first + GROUP):
                total += np.trunc(np.float64(a[k]) * panel[k, n] * scale)
            total /= scale
            nearest = F(total)
            away = abs(nearest) > abs(total) and abs(total) < 2.0**128
            c[n] = (from_bits(np.int32(bits_of(nearest) - 1)) if away else nearest) + F(0)


def _emit_row(e: Emitter, a: Any, a_exponents: Any, panel: Any, panel_exponents: Any, groups: Any, c: Any) -> Any:
    b = e.build
    running = cgutils.alloca_once_value(b, e.load(c, 0, FLOATS))
    unsafe = cgutils.alloca_once_value(b, splat(INTS, 0))  # a lane's sign bit is set when it needs `_plain_row`

    def power(exponent: Any) -> Any:
        return b.bitcast(b.shl(b.add(exponent, splat(INTS, 127)), splat(INTS, 23)), FLOATS)

    with cgutils.for_range(b, groups) as loop:
        ks = [e.index(loop.index, GROUP, k) for k in range(GROUP)]
        tops = [splat(_SHORTS, _ABSENT)] * 2
        for i, k in enumerate(ks):
            own = e.spread(e.load(a_exponents, k, ir.IntType(16), 2))
            both = b.add(own, e.load(panel_exponents, e.index(k, PANEL), _SHORTS, 2))
            tops[i % 2] = e.call("llvm.smax.v16i16", tops[i % 2], both)
        before = b.load(running)
        field = b.and_(b.lshr(b.bitcast(before, INTS), splat(INTS, 23)), splat(INTS, 0xFF))
        is_zero = b.fcmp_ordered("==", before, splat(FLOATS, 0.0))
        carried = b.select(is_zero, splat(INTS, _ABSENT), b.sub(field, splat(INTS, 127)))
        top = e.call("llvm.smax.v16i32", b.sext(e.call("llvm.smax.v16i16", *tops), INTS), carried)
        top = b.select(b.icmp_signed("<", top, splat(INTS, _ABSENT // 2)), splat(INTS, 0), top)
        scale = power(b.sub(splat(INTS, _KEPT_BITS), top))
        products = splat(INTS, 0)
        for k in ks:
            product = b.fmul(e.spread(e.load(a, k, ir.FloatType())), e.load(panel, e.index(k, PANEL), FLOATS))
            products = b.add(products, b.fptosi(b.fmul(product, scale), INTS))
        total = b.add(products, b.fptosi(b.fmul(before, scale), INTS))
        flags = b.or_(b.sub(splat(INTS, _SAFE), top), b.add(splat(INTS, _SAFE), top))
        near_overflow = b.sub(splat(INTS, 2**31 - 2**27), e.call("llvm.smax.v16i32", products, b.neg(products)))
        b.store(b.or_(b.load(unsafe), b.or_(flags, near_overflow)), unsafe)
        nearest = b.sitofp(total, FLOATS)
        back = b.fptosi(nearest, INTS)
        sizes = [e.call("llvm.smax.v16i32", v, b.neg(v)) for v in (back, total)]
        truncated = b.bitcast(b.add(b.bitcast(nearest, INTS), b.sext(b.icmp_signed(">", *sizes), INTS)), FLOATS)
        b.store(b.fmul(truncated, power(b.sub(top, splat(INTS, _KEPT_BITS)))), running)
    signs = b.bitcast(b.icmp_signed("<", b.load(unsafe), splat(INTS, 0)), ir.IntType(PANEL))
    safe = b.icmp_unsigned("==", b.zext(signs, I32), I32(0))
    with b.if_then(safe):
        e.store(b.load(running), c, 0)
    return b.zext(safe, I64)


@intrinsic
def _vector_row(_: Any, a: Any, a_exponents: Any, panel: Any, panel_exponents: Any, groups: Any, c: Any) -> Any:
    """The rule in float32 and int32 lanes. Returns 0, leaving `c` alone, when those cannot hold a step."""
    return lowered(_emit_row, 6, types.int64)


@helper
def accumulate(a: Array, panel: Array, c: Array, column: int) -> None:
    """`c[:, column : column + PANEL] += a @ panel`. The depth is a multiple of `GROUP`."""
    depth = a.shape[1]
    own, theirs = np.empty(depth, np.int16), np.empty(depth * PANEL, np.int16)
    weights = panel.reshape(-1)
    largest = np.int16(0)
    for i in range(depth * PANEL):
        theirs[i] = _exponent(weights[i])
        largest = max(largest, theirs[i])
    for r in range(len(a)):
        row, out = a[r], c[r, column:]
        highest = largest
        for k in range(depth):
            own[k] = _exponent(row[k])
            highest = max(highest, own[k])
        addresses = (row.ctypes.data, own.ctypes.data, panel.ctypes.data, theirs.ctypes.data)
        if highest > 127 or not _vector_row(*addresses, depth // GROUP, out.ctypes.data):
            _plain_row(row, panel, out)
