"""The vector code under the products, written as LLVM IR so that it stays in registers on any CPU.

Arguments are addresses, and strides in elements. A *panel* is float32 [k, PANEL]: 16 rows of a weight, transposed.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

PANEL = 16
AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]  # it obeys NUMBA_CPU_FEATURES

I32, I64 = ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(ir.FloatType(), PANEL), ir.VectorType(I32, PANEL)
SHORTS = ir.VectorType(ir.IntType(16), PANEL)
BIASED, ADDS, WIDE = 1, 2, 4  # the flags of `finish`
_AHEAD_BYTES = 2048
# Three rounds of shuffles that x86 has single instructions for. They leave the columns in `_ORDER`.
_TRANSPOSE = (
    ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15], 1),
    ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15], 2),
    ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15], 4),
)
_ORDER = (0, 2, 1, 3, 4, 6, 5, 7)


class Emitter:
    """Short names for the instructions that the tiles use."""

    def __init__(self, build: Any) -> None:
        self.build = build

    def at(self, address: Any, offset: Any, kind: Any, size: int = 4) -> Any:
        offset = I64(offset) if isinstance(offset, int) else offset
        base = self.build.inttoptr(address, ir.IntType(8 * size).as_pointer())
        return self.build.bitcast(self.build.gep(base, [offset]), kind.as_pointer())

    def load(self, address: Any, offset: Any, kind: Any, size: int = 4) -> Any:
        return self.build.load(self.at(address, offset, kind, size), align=size)

    def store(self, value: Any, address: Any, offset: Any) -> None:
        self.build.store(value, self.at(address, offset, value.type), align=4)

    def index(self, row: Any, stride: Any, column: Any = 0) -> Any:
        row, stride, column = (I64(v) if isinstance(v, int) else v for v in (row, stride, column))
        return self.build.add(self.build.mul(row, stride), column)

    def shuffle(self, a: Any, b: Any, lanes: list[int]) -> Any:
        return self.build.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))

    def spread(self, scalar: Any, lanes: int = PANEL) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, PANEL), None)
        return self.shuffle(self.build.insert_element(empty, scalar, I32(0)), empty, [0] * lanes)

    def prefetch(self, address: Any, offset: int) -> None:
        arguments = [self.at(address, offset, ir.IntType(8), 1), I32(0), I32(2), I32(1)]  # read, keep in L2, data
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        self.build.call(cgutils.get_or_insert_function(self.build.module, signature, "llvm.prefetch.p0"), arguments)

    def call(self, name: str, *args: Any, result: Any = None) -> Any:
        signature = ir.FunctionType(result or args[0].type, [arg.type for arg in args])
        return self.build.call(cgutils.get_or_insert_function(self.build.module, signature, name), args)


def splat(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def lowered(emit: Callable[..., Any], arguments: int, result: Any = types.void) -> Any:
    """The signature and code generator of an intrinsic whose arguments are all int64."""

    def generate(context: Any, build: Any, _: Any, args: Any) -> Any:
        value = emit(Emitter(build), *args)
        return context.get_dummy_value() if value is None else value

    return result(*[types.int64] * arguments), generate


def _columns(e: Emitter, rows: Any, column: Any) -> list[list[Any]]:
    """For each of 16 values of k from `column` on: those of the first 8 rows, and of the last 8, in float32."""
    pairs, floats = ir.VectorType(I32, 8), ir.VectorType(ir.FloatType(), 8)
    # Short rows defeat the CPU's own prefetching. What follows the last row is most often the next panel's rows.
    ahead = e.build.add(e.load(rows, PANEL - 1, I64, 8), e.index(column, 2 * PANEL))
    for line in range(8):
        e.prefetch(ahead, _AHEAD_BYTES + 64 * line)
    halves = []
    for half in (0, 8):
        # A 32-bit lane holds two neighbours in k, so an 8 x 8 transpose moves 8 x 16 weights.
        v = [e.load(e.load(rows, half + r, I64, 8), column, pairs, 2) for r in range(8)]
        for low, high, step in _TRANSPOSE:
            v = [e.shuffle(v[r & ~step], v[r | step], high if r & step else low) for r in range(8)]
        both = [(e.build.shl(v[j], splat(pairs, 16)), e.build.and_(v[j], splat(pairs, -65536))) for j in _ORDER]
        halves.append([e.build.bitcast(x, floats) for pair in both for x in pair])
    return [list(pair) for pair in zip(*halves, strict=True)]


def _emit_transpose(e: Emitter, rows: Any, column: Any, panel: Any) -> None:
    for k, halves in enumerate(_columns(e, rows, column)):
        for half, values in enumerate(halves):
            e.store(values, panel, k * PANEL + 8 * half)


@intrinsic
def transpose(_: Any, rows: Any, column: Any, panel: Any) -> Any:
    """Widen 16 bf16 values, from `column` on, of the 16 rows whose addresses are at `rows`, into a panel."""
    return lowered(_emit_transpose, 3)


def _emit_lone_row(e: Emitter, a: Any, rows: Any, steps: Any, c: Any) -> None:
    sums = [cgutils.alloca_once_value(e.build, splat(ir.VectorType(ir.FloatType(), 8), 0.0)) for _ in range(2)]
    with cgutils.for_range(e.build, steps) as loop:
        for k, halves in enumerate(_columns(e, rows, e.index(loop.index, PANEL))):
            x = e.spread(e.load(a, e.index(loop.index, PANEL, k), ir.FloatType()), 8)
            for total, w in zip(sums, halves, strict=True):
                e.build.store(e.call("llvm.fma.v8f32", x, w, e.build.load(total)), total)
    for half, total in enumerate(sums):
        e.store(e.build.load(total), c, 8 * half)


@intrinsic
def fma_lone_row(_: Any, a: Any, rows: Any, steps: Any, c: Any) -> Any:
    """`c[PANEL] = a[16 * steps] @ rows.T`, as `fma_tile` would give it, without writing a panel."""
    return lowered(_emit_lone_row, 4)


def _emit_finish(e: Emitter, sums: Any, count: Any, scale: Any, bias: Any, out: Any, stride: Any, mode: Any) -> None:
    b, factor = e.build, e.spread(e.load(scale, 0, ir.FloatType()))

    def widened(address: Any, offset: Any) -> Any:
        return b.bitcast(b.shl(b.zext(e.load(address, offset, SHORTS, 2), INTS), splat(INTS, 16)), FLOATS)

    def has(flag: int) -> Any:
        return b.icmp_unsigned("!=", b.and_(mode, I64(flag)), I64(0))

    with cgutils.for_range(b, count) as loop:
        at = b.add(out, e.index(loop.index, stride))
        row = cgutils.alloca_once_value(b, b.fmul(e.load(sums, e.index(loop.index, PANEL), FLOATS), factor))
        with b.if_then(has(BIASED)):
            b.store(b.fadd(b.load(row), widened(bias, 0)), row)
        with b.if_else(has(WIDE)) as (wide, narrow):
            with wide:
                with b.if_then(has(ADDS)):
                    b.store(b.fadd(b.load(row), e.load(at, 0, FLOATS)), row)
                e.store(b.load(row), at, 0)
            with narrow:
                with b.if_then(has(ADDS)):
                    b.store(b.fadd(b.load(row), widened(at, 0)), row)
                bits = b.bitcast(x := b.load(row), INTS)
                odd = b.and_(b.lshr(bits, splat(INTS, 16)), splat(INTS, 1))
                rounded = b.lshr(b.add(b.add(bits, splat(INTS, 0x7FFF)), odd), splat(INTS, 16))
                result = b.select(b.fcmp_ordered("ord", x, x), rounded, splat(INTS, 0x7FC0))
                b.store(b.trunc(result, SHORTS), e.at(at, 0, SHORTS, 2), align=2)


@intrinsic
def finish(_: Any, sums: Any, count: Any, scale: Any, bias: Any, out: Any, stride: Any, mode: Any) -> Any:
    """Scale `count` rows of sums, add what `mode` says, and store them as bf16 or float32, `stride` bytes apart."""
    return lowered(_emit_finish, 7)


def fma_tile(height: int) -> Any:
    """`c[height, PANEL] += a[height, depth] @ panel`, with one fused multiply-add per k."""

    def emit(e: Emitter, a: Any, a_stride: Any, panel: Any, depth: Any, c: Any, c_stride: Any) -> None:
        sums = [cgutils.alloca_once_value(e.build, e.load(c, e.index(r, c_stride), FLOATS)) for r in range(height)]
        with cgutils.for_range(e.build, depth) as loop:
            w = e.load(panel, e.index(loop.index, PANEL), FLOATS)
            for r, total in enumerate(sums):
                x = e.spread(e.load(a, e.index(r, a_stride, loop.index), ir.FloatType()))
                e.build.store(e.call("llvm.fma.v16f32", x, w, e.build.load(total)), total)
        for r, total in enumerate(sums):
            e.store(e.build.load(total), c, e.index(r, c_stride))

    @intrinsic
    def tile(_: Any, a: Any, a_stride: Any, panel: Any, depth: Any, c: Any, c_stride: Any) -> Any:
        return lowered(emit, 6)

    return tile
