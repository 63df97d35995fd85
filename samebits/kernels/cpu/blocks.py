"""Cuts the backward pass's work into blocks for `runtime.threads`.

The cuts depend on the shapes alone. So the constants here decide a gradient's bits, and the thread count does not.
"""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from samebits.runtime.threads import map_blocks

_ROW_BLOCK_VALUES = 1 << 17  # at most: a few float32 copies of them stay in the cache

# A matmul's result is halved until no side of a tile is longer than the first. While it has few tiles, it is also
# halved down to the second.
_LONGEST_TILE_SIDE = 768
_SHORTEST_TILE_SIDE = 192
_FEW_TILES = 8
_LEAST_TILE_PRODUCTS = 1 << 21
_TILE_DEPTH = 1024  # how much of the summed dimension is widened to float32 at a time

_NATIVE_BF16 = torch.cpu._is_avx512_bf16_supported()  # without it, torch's bf16 matmuls are slower than its float32


def _even_slices(length: int, count: int) -> list[slice]:
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]


def for_row_blocks(function: Callable[[slice], object], x: Tensor) -> None:
    """Call a function with each block of the rows of x. Their number is a power of two, which threads share evenly."""
    count = 1
    while x.numel() > count * _ROW_BLOCK_VALUES and 2 * count <= len(x):
        count *= 2
    map_blocks(function, _even_slices(len(x), count))


def _tiles(rows: int, columns: int, depth: int) -> list[tuple[slice, slice]]:
    """Return the rows and columns of each tile of a matmul's result."""
    row_cuts = 1
    column_cuts = 1
    while True:
        height = rows // row_cuts
        width = columns // column_cuts
        longer_side = max(height, width)
        is_worth_halving = longer_side >= 2 * _SHORTEST_TILE_SIDE and height * width * depth >= 2 * _LEAST_TILE_PRODUCTS
        wants_more = longer_side > _LONGEST_TILE_SIDE or row_cuts * column_cuts < _FEW_TILES
        if not (is_worth_halving and wants_more):
            return list(product(_even_slices(rows, row_cuts), _even_slices(columns, column_cuts)))
        if height > width:
            row_cuts *= 2
        else:
            column_cuts *= 2


def tiled_matmul(a: Tensor, b: Tensor, dtype: torch.dtype, into: Tensor | None) -> Tensor:
    """See `Matmuls.backward_matmul`."""
    depth, columns = b.shape
    out = a.new_empty(len(a), columns, dtype=dtype) if into is None else into

    def compute(tile: tuple[slice, slice]) -> None:
        tile_rows, tile_columns = tile
        left = a[tile_rows]
        right = b[:, tile_columns]
        if _NATIVE_BF16 and dtype == a.dtype:
            out[tile] = left @ right if into is None else torch.addmm(into[tile], left, right)
            return
        sums = torch.zeros(len(left), right.shape[1]) if into is None else into[tile].to(torch.float32, copy=True)
        for start in range(0, depth, _TILE_DEPTH):
            terms = slice(start, start + _TILE_DEPTH)
            sums.addmm_(left[:, terms].float(), right[terms].float())
        out[tile] = sums

    map_blocks(compute, _tiles(len(a), columns, depth))
    return out
