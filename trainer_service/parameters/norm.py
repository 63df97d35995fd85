"""The L2 norm of a gradient that is spread over ranks. Its bits do not depend on how it is spread.

Each value's square is rounded to an integer, in a unit that the largest value sets. Integers add up exactly, in any
order. The rounding moves a square by at most 2^-39 of the largest one, besides float32's own relative error.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.distributed.group import Group

# These decide bits.
_UNITS_IN_LARGEST = 2**19
_LEAST_LARGEST = 1e-30  # keeps the unit a normal float32

_CHUNK_VALUES = 2**24  # So many squares, each at most 2^38, fit an int64.
_LIMB = 2**62  # A rank's sum travels as two int64.


def norm(shares: Sequence[Tensor], *, world: Group, device: torch.device) -> float:
    """Return the norm of all ranks' flat float32 `shares` together. It is not finite if a value is not."""
    shares = [share for share in shares if len(share)]
    extremes = [torch.zeros((), device=device)]
    for share in shares:
        extremes += share.aminmax()
    largest = world.stack(torch.stack(extremes).abs().amax()).amax()
    unit = largest.clamp(min=_LEAST_LARGEST) / _UNITS_IN_LARGEST

    chunk_sums = [torch.zeros((), dtype=torch.int64, device=device)]
    for share in shares:
        for chunk in share.split(_CHUNK_VALUES):
            squares = (chunk / unit).square_().round_()
            chunk_sums.append(squares.sum(dtype=torch.int64))
    own_sum = sum(torch.stack(chunk_sums).tolist())  # Only this waits for the device.

    unit_size = unit.item()
    if not math.isfinite(unit_size):
        return unit_size
    high_limbs, low_limbs = world.numbers(*divmod(own_sum, _LIMB))
    return math.sqrt(sum(high_limbs) * _LIMB + sum(low_limbs)) * unit_size
