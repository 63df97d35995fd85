"""The L2 norm of a gradient that is spread over ranks. Its bits do not depend on how it is spread.

Each value's square is rounded to an integer, in a unit that the largest value sets. Integers add up exactly, in any
order. The rounding moves a square by at most 2^-39 of the largest one, besides float32's own relative error.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.distributed.group import Group
from samebits.kernels.interface import Kernels

# These decide bits.
_UNITS_IN_LARGEST = 2**19
_LEAST_LARGEST = 1e-30  # keeps the unit a normal float32

_LIMB = 2**62  # A rank's sum travels as two int64.


def norm(shares: Sequence[Tensor], *, world: Group, kernels: Kernels) -> float:
    """Return the norm of all ranks' flat float32 `shares` together. It is not finite if a value is not."""
    shares = [share for share in shares if len(share)]
    extremes = [torch.zeros((), device=kernels.device)]
    for share in shares:
        extremes += share.aminmax()
    largest = world.stack(torch.stack(extremes).abs().amax()).amax()
    unit = largest.clamp(min=_LEAST_LARGEST) / _UNITS_IN_LARGEST

    partial_sums = [torch.zeros(1, dtype=torch.int64, device=kernels.device)]
    partial_sums += [kernels.integer_squares(share, unit) for share in shares]
    own_sum = sum(torch.cat(partial_sums).tolist())  # Only this waits for the device.

    unit_size = unit.item()
    if not math.isfinite(unit_size):
        return unit_size
    high_limbs, low_limbs = world.numbers(*divmod(own_sum, _LIMB))
    return math.sqrt(sum(high_limbs) * _LIMB + sum(low_limbs)) * unit_size
