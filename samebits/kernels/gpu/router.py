"""LoRA terms for a batch of mixed adapters.

The kernels find an adapter through a table of addresses. So adapters keep their own size and rank, loading one copies
nothing, and a captured CUDA graph serves adapters that arrive later.
"""

import struct
from collections.abc import Callable, Mapping, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.gpu.product import Tile, accumulate
from samebits.kernels.gpu.scalar import EXACT
from samebits.kernels.interface import RANK_STEP, Factors

_FIELDS = tl.constexpr(4)  # of a table entry: the addresses of a and b, the rank, and the scale's float32 bits
_STEP = tl.constexpr(RANK_STEP)
_RANK_PROGRAMS = 6
_FEW_ROWS = 256


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    x: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    low: tl.tensor,
    rows: tl.tensor,
    K: tl.tensor,
    WHOLE: tl.constexpr,
    WIDTH: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    m = (tl.program_id(0) * BM + tl.arange(0, BM)).to(tl.int64)
    mine = tl.load(slots + m, m < rows, -1) == tl.program_id(2)
    if tl.max(mine.to(tl.int32)) == 0:
        return
    entry = table + tl.program_id(2) * _FIELDS
    a = tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.bfloat16)), 16)
    scale = tl.load(entry + 3).to(tl.int32).to(tl.float32, bitcast=True)
    for first in range(tl.program_id(1) * _STEP, tl.load(entry + 2).to(tl.int32), tl.num_programs(1) * _STEP):
        r = first + tl.arange(0, _STEP)
        total = accumulate(x + tl.minimum(m, rows - 1) * K, a + r * K, K, WHOLE, BM, _STEP, BK) * scale
        tl.store(low + m[:, None] * WIDTH + r[None, :], total.to(tl.bfloat16), mine[:, None])


@triton.jit(do_not_specialize=["rows"])
def _expand(
    low: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    WIDTH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Add the term to `out`, or without ADD store it there."""
    m = (tl.program_id(0) * BM + tl.arange(0, BM)).to(tl.int64)
    mine = tl.load(slots + m, m < rows, -1) == tl.program_id(2)
    if tl.max(mine.to(tl.int32)) == 0:
        return
    entry = table + tl.program_id(2) * _FIELDS
    b = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(tl.bfloat16)), 16)
    rank = tl.load(entry + 2).to(tl.int32) // _STEP * _STEP  # tells the compiler that rows of b are aligned
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    at, inside = out + m[:, None] * N + n[None, :], mine[:, None] & (n[None, :] < N)
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(0, rank, 2 * _STEP):
        r = first + tl.arange(0, 2 * _STEP)
        left = tl.load(low + m[:, None] * WIDTH + r[None, :], mine[:, None] & (r[None, :] < rank), 0.0)
        total = tl.dot(
            left, tl.load(b + n[None, :] * rank + r[:, None], (n[None, :] < N) & (r[:, None] < rank), 0.0), total
        )
    if ADD:
        total += tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, total.to(out.dtype.element_ty), inside)


@triton.jit
def _join(out: tl.tensor, term: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(out + i, i < count).to(tl.float32) + tl.load(term + i, i < count)
    tl.store(out + i, total.to(out.dtype.element_ty), i < count)


class TableRouter:
    def __init__(self, names: Sequence[str], slots: int, max_rank: int, device: torch.device) -> None:
        self._table = torch.zeros(len(names), slots, _FIELDS.value, dtype=torch.int64, device=device)
        self._entries = dict(zip(names, self._table, strict=True))
        self._aside = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._width = -(-max_rank // RANK_STEP) * RANK_STEP

    def assign(self, slot: int, factors: Mapping[str, Factors]) -> None:
        def entry(f: Factors | None) -> list[int]:
            if f is None:
                return [0, 0, 0, 0]
            assert len(f.a) <= self._width
            return [f.a.data_ptr(), f.b.data_ptr(), len(f.a), *struct.unpack("i", struct.pack("f", f.scale))]

        self._table[:, slot].copy_(torch.tensor([entry(factors.get(name)) for name in self._entries], device="cpu"))

    def add(self, name: str, x: Tensor, slots: Tensor, outputs: int, base: Callable[[], Tensor]) -> Tensor:
        low = x.new_empty(len(x), self._width)
        if self._aside is None or len(x) > _FEW_ROWS:
            self._launch(name, x, slots, low, out := base(), in_place=True)
            return out
        # With few rows these kernels only wait for memory, so they run beside the base product.
        term, main = x.new_empty(len(x), outputs, dtype=torch.float32), torch.cuda.current_stream()
        self._aside.wait_stream(main)
        with torch.cuda.stream(self._aside):
            self._launch(name, x, slots, low, term, in_place=False)
        out = base()
        main.wait_stream(self._aside)
        _join[(-(-out.numel() // 1024),)](out, term, out.numel(), 1024)
        return out

    def _launch(self, name: str, x: Tensor, slots: Tensor, low: Tensor, out: Tensor, in_place: bool) -> None:
        (rows, depth), outputs, table = x.shape, out.shape[1], self._entries[name]
        tile = Tile(16, RANK_STEP, 256, 2, 5) if rows <= _FEW_ROWS else Tile(64, RANK_STEP, 128, 4, 4)
        _shrink[-(-rows // tile.rows), _RANK_PROGRAMS, len(table)](
            x,
            slots,
            table,
            low,
            rows,
            depth,
            depth % tile.depth == 0,
            self._width,
            tile.rows,
            tile.depth,
            **tile.options(x.device),
        )
        height = 16 if rows <= 16 else 64
        _expand[-(-rows // height), -(-outputs // 128), len(table)](
            low, slots, table, out, rows, outputs, self._width, height, 128, in_place, num_stages=2, **EXACT
        )
