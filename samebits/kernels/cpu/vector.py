"""The vector code under the products, written as LLVM IR so that it stays in registers on any CPU.

Arguments are addresses, and strides in elements. A *panel* is float32 [k, PANEL]: 16 rows of a weight, transposed.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

PANEL = 16

I32, I64 = ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(ir.FloatType(), PANEL), ir.VectorType(I32, PANEL)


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

    def spread(self, scalar: Any) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, PANEL), None)
        return self.shuffle(self.build.insert_element(empty, scalar, I32(0)), empty, [0] * PANEL)

    def call(self, name: str, *args: Any) -> Any:
        signature = ir.FunctionType(args[0].type, [arg.type for arg in args])
        return self.build.call(cgutils.get_or_insert_function(self.build.module, signature, name), args)


def splat(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def lowered(emit: Callable[..., Any], arguments: int, result: Any = types.void) -> Any:
    """The signature and code generator of an intrinsic whose arguments are all int64."""

    def generate(context: Any, build: Any, _: Any, args: Any) -> Any:
        value = emit(Emitter(build), *args)
        return context.get_dummy_value() if value is None else value

    return result(*[types.int64] * arguments), generate


def _emit_transpose(e: Emitter, rows: Any, column: Any, panel: Any) -> None:
    # A 32-bit lane holds two neighbours in k, so an 8 x 8 transpose moves 8 x 16 weights.
    pairs, floats = ir.VectorType(I32, 8), ir.VectorType(ir.FloatType(), 8)
    for half in (0, 8):
        v = [e.load(e.load(rows, half + r, I64, 8), column, pairs, 2) for r in range(8)]
        for step in (1, 2, 4):
            low = [lane if not lane & step else 8 + lane - step for lane in range(8)]
            high = [lane + step if not lane & step else 8 + lane for lane in range(8)]
            v = [e.shuffle(v[r & ~step], v[r | step], high if r & step else low) for r in range(8)]
        for j, pair in enumerate(v):
            even, odd = e.build.shl(pair, splat(pairs, 16)), e.build.and_(pair, splat(pairs, -65536))
            e.store(e.build.bitcast(even, floats), panel, 2 * j * PANEL + half)
            e.store(e.build.bitcast(odd, floats), panel, (2 * j + 1) * PANEL + half)


@intrinsic
def transpose(_: Any, rows: Any, column: Any, panel: Any) -> Any:
    """Widen 16 bf16 values, from `column` on, of the 16 rows whose addresses are at `rows`, into a panel."""
    return lowered(_emit_transpose, 3)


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
