"""Hyper-connections: several residual streams, which each branch reads and writes by weights of the row's own."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from samebits import formulas
from samebits.batch import Batch
from samebits.layers import Linear, Norm, unit_norm
from samebits.stored import Table


@dataclass(frozen=True)
class StreamShape:
    count: int
    hidden: int
    rounds: int  # of Sinkhorn's normalisation
    floor: float
    eps: float


class Reader(nn.Module):
    """Makes one normed row of the streams. `prefix` starts its tensors' names, and `more` counts further weights."""

    def __init__(self, prefix: str, norm: str, s: StreamShape, *more: int) -> None:
        super().__init__()
        self._shape, self._sizes = s, [s.count, *more]
        self.mix = Linear.unadapted(s.count * s.hidden, f"{prefix}fn", sum(self._sizes), torch.float32, suffix="")
        self.base = Table(f"{prefix}base", sum(self._sizes), dtype=torch.float32)
        self.scale = Table(f"{prefix}scale", len(self._sizes), dtype=torch.float32)
        self.norm = Norm(norm, s.hidden, s.eps)

    def forward(self, streams: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        """That row, and the further weights before their activation."""
        mixes = self.mix(unit_norm(batch.kernels, streams.flatten(1), self._shape.eps), batch).split(self._sizes, 1)
        terms = zip(mixes, self.scale.weight.split(1), self.base.weight.split(self._sizes), strict=True)
        inward, *more = (mix * scale + base for mix, scale, base in terms)
        inward = formulas.apply(batch.kernels, inward, "sigmoid") + self._shape.floor
        leaves = [weight * row for weight, row in zip(inward.split(1, 1), streams.unbind(1), strict=True)]
        return self.norm(formulas.pairwise_of(leaves).bfloat16(), batch), *more


class Connection(nn.Module):
    """A branch, with the streams around it."""

    def __init__(self, name: str, norm: str, s: StreamShape, branch: nn.Module) -> None:
        super().__init__()
        self._name, self._shape = name, s
        self.reader, self.branch = Reader(f"{name}.", norm, s, s.count, s.count**2), branch

    def forward(self, streams: Tensor, batch: Batch) -> Tensor:
        s, (x, outward, across) = self._shape, self.reader(streams, batch)
        across = formulas.softmax(batch.kernels, across.unflatten(1, (s.count, s.count)), 2) + s.floor
        for dim in [1, *[2, 1] * (s.rounds - 1)]:
            across = across / (formulas.pairwise(across, dim) + s.floor)
        weights = *across.unbind(1), formulas.apply(batch.kernels, outward, "sigmoid") * 2
        rows = *streams.unbind(1), self.branch(x, batch)
        leaves = [weight[..., None] * row[:, None] for weight, row in zip(weights, rows, strict=True)]
        return batch.shown(self._name, formulas.pairwise_of(leaves).bfloat16())
