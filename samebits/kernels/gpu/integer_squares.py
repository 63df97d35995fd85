"""The squares of a gradient's values, rounded to integers, from which the optimizer gets the gradient's norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.gpu.launch import EXACT, cdiv, launcher

# These only tune speed.
_BLOCK = 4096
_TURNS = 64

_LEAST_WITHOUT_FRACTION = tl.constexpr(2.0**23)  # A float32 that is at least this large is an integer.


@launcher
@triton.jit
def _integer_squares_kernel(
    x_ptr: tl.tensor,
    unit_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    TURNS: tl.constexpr,
) -> None:
    """Add up the rounded `(x / unit)^2` of TURNS * BLOCK of the `count` values. The sums are int64 [programs]."""
    program = tl.program_id(0).to(tl.int64)
    unit = tl.full((BLOCK,), 1.0, tl.float32) * tl.load(unit_ptr)
    sums = tl.zeros((BLOCK,), tl.int64)
    for turn in range(TURNS):
        offsets = (program * TURNS + turn) * BLOCK + tl.arange(0, BLOCK)
        units = tl.div_rn(tl.load(x_ptr + offsets, mask=offsets < count, other=0.0), unit)
        squares = units * units
        rounded = squares + _LEAST_WITHOUT_FRACTION - _LEAST_WITHOUT_FRACTION
        sums += tl.where(squares < _LEAST_WITHOUT_FRACTION, rounded, squares).to(tl.int64)
    tl.store(sums_ptr + program, tl.sum(sums))


def integer_squares(x: Tensor, unit: Tensor) -> Tensor:
    """Return int64 [parts] that add up to the total of the rounded `(x / unit)^2`, for float32 x [values]."""
    programs = cdiv(len(x), _BLOCK * _TURNS)
    sums = x.new_empty(programs, dtype=torch.int64)
    _integer_squares_kernel[(programs,)](
        x_ptr=x, unit_ptr=unit, sums_ptr=sums, count=len(x), BLOCK=_BLOCK, TURNS=_TURNS, num_warps=8, **EXACT
    )
    return sums
