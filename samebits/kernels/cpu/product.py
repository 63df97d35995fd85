"""Matrix products: K in order, never split. Threads share out the output columns."""

import numpy as np
from numba import prange

from samebits.kernels.cpu import hopper
from samebits.kernels.cpu.jit import Array, helper, inline, kernel
from samebits.kernels.cpu.scalar import F, narrow, widen
from samebits.kernels.cpu.vector import PANEL, fma_tile, transpose

_TILE_6, _TILE_3, _TILE_2, _TILE_1 = (fma_tile(height) for height in (6, 3, 2, 1))


@inline
def padded(count: int) -> int:
    """Zeros added to the depth move no bit, under either accumulator."""
    return (count + PANEL - 1) // PANEL * PANEL


@helper
def pack(matrix: Array, rows: Array, addresses: Array, panel: Array) -> None:
    """Fill a panel from 16 numbered rows of a bf16 matrix."""
    depth = matrix.shape[1]
    for n in range(PANEL):
        addresses[n] = np.int64(matrix.ctypes.data) + rows[n] * matrix.strides[0]
    whole = depth - depth % PANEL
    for k in range(0, whole, PANEL):
        transpose(addresses.ctypes.data, k, np.int64(panel.ctypes.data) + k * PANEL * 4)
    for k in range(whole, padded(depth)):
        for n in range(PANEL):
            panel[k, n] = widen(matrix[rows[n], k]) if k < depth else F(0)


@helper
def accumulate(a: Array, panel: Array, c: Array, column: int, as_hopper: bool) -> None:
    """`c[:, column : column + PANEL] += a @ panel`: the one place where the accumulators differ."""
    if as_hopper:
        hopper.accumulate(a, panel, c, column)
        return
    rows, depth = a.shape
    r = 0
    while r < rows:
        x, out = np.int64(a.ctypes.data) + r * depth * 4, np.int64(c.ctypes.data) + (r * c.shape[1] + column) * 4
        arguments = (x, depth, panel.ctypes.data, depth, out, c.shape[1])
        if rows - r >= 6:
            _TILE_6(*arguments)
            r += 6
        elif rows - r >= 3:
            _TILE_3(*arguments)
            r += 3
        elif rows - r == 2:
            _TILE_2(*arguments)
            r += 2
        else:
            _TILE_1(*arguments)
            r += 1


_ROW_BLOCK = 768  # rows that pass over one packed panel


@helper
def _columns(
    a: Array, weight: Array, first: int, last: int, scale: F, bias: Array, out: Array, adds: bool, as_hopper: bool
) -> None:
    """Output columns [first, last). `out` holds the bits of bf16 or, in twice as many columns, of float32."""
    outputs = len(weight)
    panel = np.empty((a.shape[1], PANEL), F)
    sums = np.empty((len(a), PANEL), F)
    rows, addresses = np.empty(PANEL, np.int64), np.empty(PANEL, np.int64)
    for start in range(first, last, PANEL):
        width = min(PANEL, outputs - start)
        for n in range(PANEL):
            rows[n] = start + min(n, width - 1)
        pack(weight, rows, addresses, panel)
        sums[:] = 0
        accumulate(a, panel, sums, 0, as_hopper)
        for r in range(len(a)):
            row = sums[r]
            for n in range(PANEL):
                row[n] *= scale
            if len(bias):
                for n in range(width):
                    row[n] += widen(bias[start + n])
            if out.shape[1] == outputs:
                halves = out[r, start : start + width]
                for n in range(width):
                    halves[n] = narrow(row[n] + widen(halves[n]) if adds else row[n])
            else:
                singles = out[r, 2 * start : 2 * (start + width)].view(F)
                for n in range(width):
                    singles[n] = row[n] + singles[n] if adds else row[n]


@kernel
def product(
    x: Array, weight: Array, scale: float, bias: Array, out: Array, adds: bool, as_hopper: bool, threads: int
) -> None:
    rows = len(x)
    panels = padded(len(weight)) // PANEL
    for top in range(0, rows, _ROW_BLOCK):
        block, target = x[top : top + _ROW_BLOCK], out[top : top + _ROW_BLOCK]
        a = _widened(block)
        for thread in prange(threads):
            first, last = panels * thread // threads * PANEL, panels * (thread + 1) // threads * PANEL
            _columns(a, weight, np.int64(first), np.int64(last), F(scale), bias, target, adds, as_hopper)


@helper
def _widened(x: Array) -> Array:
    a = np.zeros((len(x), padded(x.shape[1])), F)
    for r in range(len(x)):
        for k in range(x.shape[1]):
            a[r, k] = widen(x[r, k])
    return a
