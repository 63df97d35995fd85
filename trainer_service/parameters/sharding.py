"""How the replicas of a fully trained weight share out its master, as in ZeRO: each owns some consecutive rows."""

import math
from dataclasses import dataclass

from torch import Tensor

from samebits.distributed.group import Group, span


@dataclass(frozen=True)
class RowSharding:
    """The rows of one weight, of which each of the `replicas` computes with all and updates its own."""

    rows: range  # of the whole weight; under expert parallelism, only the replicas' experts
    replicas: Group
    block_height: int = 1  # A share is whole blocks of so many rows, since an FP8 block is rounded as one.

    def _share(self, rank: int) -> range:
        blocks = span(math.ceil(len(self.rows) / self.block_height), self.replicas.size, rank)
        return self.rows[blocks.start * self.block_height : blocks.stop * self.block_height]

    @property
    def own(self) -> range:
        """This rank's rows of the whole weight."""
        return self._share(self.replicas.rank)

    @property
    def _counts(self) -> list[int]:
        return [len(self._share(rank)) for rank in range(self.replicas.size)]

    def all_gather(self, own: Tensor) -> Tensor:
        """Turn each replica's own rows into all rows."""
        return self.replicas.gather(own, self._counts)

    def reduce_scatter(self, term: Tensor) -> Tensor:
        """Return this rank's own rows of the sum of the replicas' terms, each of which has all rows."""
        replicas = self.replicas
        if replicas.alone:
            return term
        own_count = len(self.own)
        received = replicas.exchange(term, sent=self._counts, received=[own_count] * replicas.size)
        return received.view(replicas.size, own_count, *term.shape[1:]).sum(0)
