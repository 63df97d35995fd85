"""Adds up the gradients that micro-batches leave in the leaves of one part of the model, across its replicas.

Float addition is not associative, so the order decides the bits. One rank adds its micro-batches one after the other,
as autograd does by itself. An `OrderedSum` keeps just that order on any number of ranks.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.distributed.group import Group, sizes
from trainer_service.parameters.full_weights import SessionWeights
from trainer_service.parameters.masters import Masters


class GradientSum(ABC):
    """The gradient that a call has staged. It is a list of tensors, which can be added to that of another call."""

    def __init__(self, masters: Masters, part: str) -> None:
        self._masters = masters
        self._leaves = masters.leaves_of(part)

    @abstractmethod
    def add_micro_batch(self) -> None:
        """Take in the backward pass that has just ended. Every replica calls this after each of them."""

    @abstractmethod
    def staged(self) -> list[Tensor]:
        """Return this rank's share of the sum since the last `discard`. Every replica calls this."""

    @abstractmethod
    def by_key(self, share: Sequence[Tensor]) -> dict[str, Tensor]:
        """Turn a share into the gradient of what this rank holds of each master. Every replica calls this."""

    def discard(self) -> None:
        """Drop the staged gradient."""
        self._clear_leaves()

    def _clear_leaves(self) -> None:
        for leaf in self._leaves.values():
            leaf.grad = None

    def _leaf_gradients(self) -> list[Tensor]:
        gradients = []
        for name, leaf in self._leaves.items():
            if leaf.grad is None:
                raise RuntimeError(f"the objective reaches {name}, but it has no gradient")
            gradients.append(leaf.grad)
        return gradients


class LocalSum(GradientSum):
    """The sum of a rank that has no replicas."""

    def add_micro_batch(self) -> None:
        """Autograd has added it to the leaves' `.grad`."""

    def staged(self) -> list[Tensor]:
        return self._leaf_gradients()

    def by_key(self, share: Sequence[Tensor]) -> dict[str, Tensor]:
        return self._masters.by_key(dict(zip(self._leaves, share, strict=True)))


class ScatteredSum(GradientSum):
    """For full weights, whose gradient is too large to exchange after each micro-batch. The bits depend on the ranks.

    Each replica adds up its own micro-batches. At the call's end, a reduce-scatter leaves it the sum for its own rows.
    """

    def __init__(self, masters: SessionWeights, part: str) -> None:
        super().__init__(masters, part)
        self._shardings = {key: masters.shardings[key] for key in masters.keys[part]}

    def add_micro_batch(self) -> None:
        """Autograd has added it to the leaves' `.grad`."""

    def staged(self) -> list[Tensor]:
        terms = self._masters.by_key(dict(zip(self._leaves, self._leaf_gradients(), strict=True)))
        self._clear_leaves()  # so that each leaf's gradient is freed once it has been sent
        return [sharding.reduce_scatter(terms.pop(key)) for key, sharding in self._shardings.items()]

    def by_key(self, share: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self._shardings, share, strict=True))


class OrderedSum(GradientSum):
    """A reduce-scatter in a fixed order. Each replica keeps the sum for one slice of the leaves.

    The replicas run consecutive micro-batches side by side. After each backward pass an all-to-all gives a replica
    its slice of all of them, and it adds those in the order of the ranks, which is that of the micro-batches.
    """

    def __init__(self, masters: Masters, part: str, replicas: Group) -> None:
        """`replicas` are the ranks that have this part's leaves too."""
        super().__init__(masters, part)
        self._replicas = replicas
        self._leaf_sizes = [leaf.numel() for leaf in self._leaves.values()]
        self._slice_sizes = sizes(sum(self._leaf_sizes), replicas.size)
        self._slice_sum: Tensor | None = None

    def add_micro_batch(self) -> None:
        if all(leaf.grad is None for leaf in self._leaves.values()):  # The loss does not reach this part.
            return
        flat = torch.cat([gradient.reshape(-1) for gradient in self._leaf_gradients()])
        self._clear_leaves()

        replicas = self._replicas
        own_size = self._slice_sizes[replicas.rank]
        received = replicas.exchange(flat, sent=self._slice_sizes, received=[own_size] * replicas.size)
        if self._slice_sum is None:
            self._slice_sum = flat.new_zeros(own_size)
        for term in received.view(replicas.size, own_size):
            self._slice_sum += term

    def staged(self) -> list[Tensor]:
        if self._slice_sum is None:
            raise RuntimeError(f"the objective reaches {next(iter(self._leaves))}, but it has no gradient")
        return [self._slice_sum]

    def by_key(self, share: Sequence[Tensor]) -> dict[str, Tensor]:
        (slice_sum,) = share
        pieces = self._replicas.gather(slice_sum, self._slice_sizes).split(self._leaf_sizes)
        leaves = zip(self._leaves.items(), pieces, strict=True)
        return self._masters.by_key({name: piece.view(leaf.shape) for (name, leaf), piece in leaves})

    def discard(self) -> None:
        super().discard()
        self._slice_sum = None
