"""Decides which of a call's datums run together: in clusters that share prefixes, micro-batches and pipeline steps.

A datum has *tokens*, and the model runs *rows*: one for each token, but only one for a token that several datums share.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from samebits.batch import pack
from samebits.serving.ranks import Tensors
from trainer_service.parallel.layout import Layout
from trainer_service.sessions.prefixes import Prefixes

# More leave a pipeline less idle, and make other sessions wait longer.
_MICRO_BATCHES_PER_STAGE = 4

# About what a row costs, in forward passes.
_TRAINED_COST = 3
_RECOMPUTED_COST = 4

# These bound a cluster's memory. Its rows may pass its longest datum's by so many token budgets, since recomputation
# keeps little of each. And it may have so many tokens for each row that it would be allowed without sharing.
_EXTRA_BUDGETS = 4
_TOKENS_PER_ROW = 32

# On a GPU, micro-batches under this share of the budget are cut anew, if their rows grow by no more than that factor.
_FULL_ENOUGH = 0.75
_MOST_GROWTH = 1.1


@dataclass(frozen=True)
class PlannedMicroBatch:
    """The datums of one micro-batch, in order. It has none if it is only filler."""

    indices: Sequence[int] = field(default_factory=list)
    shared_lengths: Sequence[int] = field(default_factory=list)  # what each shares with the one before it
    rows: int = 0


@dataclass(frozen=True, kw_only=True)
class Step:
    """One pipeline step. The replicas take its micro-batches in turn, and each gets equally many."""

    micro_batches: Sequence[PlannedMicroBatch]
    backward: bool
    recompute: bool


@dataclass(frozen=True, kw_only=True)
class _Cluster:
    """Datums that stay together, since they share a prefix."""

    places: range  # in the sorted order
    rows: int
    tokens: int
    longest: int

    def followed_by(self, other: "_Cluster", shared: int) -> "_Cluster":
        return _Cluster(
            places=range(self.places.start, other.places.stop),
            rows=self.rows + other.rows - shared,
            tokens=self.tokens + other.tokens,
            longest=max(self.longest, other.longest),
        )


def plan(
    datums: Sequence[Tensors],
    *,
    has_gradient: Sequence[bool],
    layout: Layout,
    token_budget: int,
    device: str,
    spread: bool = True,
) -> list[Step]:
    """Return the steps that run every datum once. Only a datum that `has_gradient` is sure of a backward pass.

    With `spread`, a small call is cut finer than the budget asks, so that every replica and every stage has work.
    Without it, the micro-batches and their order are those of one rank, whatever the replicas and stages.
    """
    prefixes = Prefixes(datums, device=device, enabled=layout.cp == 1)
    trained = _trained(prefixes, has_gradient)
    untrained = set(range(len(datums))) - trained
    budget = token_budget * layout.cp
    workers = layout.dp * layout.pp if spread else 1
    steps = []
    if untrained:
        steps += _Planner(prefixes, layout, budget, workers, backward=False).steps(sorted(untrained))
    if trained:
        steps += _Planner(prefixes, layout, budget, workers, backward=True).steps(sorted(trained))
    return steps


def _trained(prefixes: Prefixes, has_gradient: Sequence[bool]) -> set[int]:
    """Return the datums with a gradient, and those that share so much with one that a pass apart would cost more."""
    trained = {index for index, needed in enumerate(has_gradient) if needed}
    if len(trained) in (0, len(has_gradient)):
        return trained
    ordered = prefixes.in_order(range(len(has_gradient)))
    for direction in (ordered, ordered[::-1]):
        common = 0  # with the latest datum that has a gradient
        for previous, index in pairwise(direction):
            with_previous = prefixes.common_length(previous, index)
            common = with_previous if has_gradient[previous] else min(common, with_previous)
            length = prefixes.lengths[index]
            if _TRAINED_COST * (length - common) < length:
                trained.add(index)
    return trained


@dataclass(frozen=True)
class _Planner:
    """Plans for datums that all have a backward pass, or all have none."""

    prefixes: Prefixes
    layout: Layout
    budget: int  # of a micro-batch's rows, unless it recomputes
    workers: int  # how many micro-batches to aim for, at least
    backward: bool

    def steps(self, indices: Sequence[int]) -> list[Step]:
        """Group these datums into micro-batches, and those into pipeline steps."""
        layout = self.layout
        micro_batches = self._micro_batches(indices)
        most_per_replica = _MICRO_BATCHES_PER_STAGE * layout.pp if layout.pp > 1 else 1
        step_size = layout.dp * most_per_replica

        steps = []
        for start in range(0, len(micro_batches), step_size):
            members = micro_batches[start : start + step_size]
            per_replica = max(math.ceil(len(members) / layout.dp), layout.pp)  # 1F1B needs as many as there are stages.
            members += [PlannedMicroBatch()] * (per_replica * layout.dp - len(members))
            recompute = any(micro_batch.rows > self.budget for micro_batch in members)
            steps.append(Step(micro_batches=members, backward=self.backward, recompute=recompute))
        return steps

    def _micro_batches(self, indices: Sequence[int]) -> list[PlannedMicroBatch]:
        """Pack whole clusters. One that is larger than the budget gets a micro-batch to itself."""
        ordered = self.prefixes.in_order(indices)
        clusters = self._clusters(ordered)
        clusters.sort(key=lambda cluster: ordered[cluster.places.start])  # Equal sizes are packed in the call's order.
        sizes = [max(cluster.rows, cluster.tokens // _TOKENS_PER_ROW) for cluster in clusters]
        even_share = math.ceil(sum(sizes) / self.workers)

        micro_batches = []
        for members in pack(sizes, min(self.budget, even_share)):
            packed = [ordered[place] for member in members for place in clusters[member].places]
            micro_batches.append(self._micro_batch(packed))
        if self.prefixes.device == "cuda":
            return self._refilled(micro_batches, most_rows=min(self.budget, even_share))
        return micro_batches

    def _refilled(self, micro_batches: list[PlannedMicroBatch], most_rows: int) -> list[PlannedMicroBatch]:
        """Cut the emptier micro-batches anew, through their clusters, if that leaves fewer and repeats few rows.

        A GPU finishes a half-empty micro-batch before the host has launched the next one.
        """
        full = [micro_batch for micro_batch in micro_batches if micro_batch.rows >= _FULL_ENOUGH * most_rows]
        emptier = [micro_batch for micro_batch in micro_batches if micro_batch.rows < _FULL_ENOUGH * most_rows]
        ordered = self.prefixes.in_order(index for micro_batch in emptier for index in micro_batch.indices)

        members: list[list[int]] = []
        rows = 0
        tokens = 0
        for index, shared in zip(ordered, self.prefixes.shared_lengths(ordered), strict=True):
            length = self.prefixes.lengths[index]
            rows += length - shared
            tokens += length
            if not members or max(rows, tokens // _TOKENS_PER_ROW) > most_rows:
                members.append([])
                rows = length
                tokens = length
            members[-1].append(index)

        refilled = [self._micro_batch(packed) for packed in members]
        growth = sum(each.rows for each in refilled) / max(1, sum(each.rows for each in emptier))
        if len(refilled) < len(emptier) and growth <= _MOST_GROWTH:
            return full + refilled
        return micro_batches

    def _micro_batch(self, packed: Sequence[int]) -> PlannedMicroBatch:
        """Share all that these datums can, within clusters and between them. With nothing to share, keep the order."""
        ordered = self.prefixes.in_order(packed)
        shared_lengths = self.prefixes.shared_lengths(ordered)
        tokens = sum(self.prefixes.lengths[index] for index in packed)
        indices = ordered if any(shared_lengths) else packed
        return PlannedMicroBatch(indices, shared_lengths, rows=tokens - sum(shared_lengths))

    def _clusters(self, ordered: Sequence[int]) -> list[_Cluster]:
        """Start from single datums, and join neighbours where that pays, those with the longest common prefix first."""
        lengths = [self.prefixes.lengths[index] for index in ordered]
        shared_lengths = self.prefixes.shared_lengths(ordered)
        fewest_rows = sum(lengths) - sum(shared_lengths)
        by_start = {
            place: _Cluster(places=range(place, place + 1), rows=length, tokens=length, longest=length)
            for place, length in enumerate(lengths)
        }
        by_stop = {cluster.places.stop: cluster for cluster in by_start.values()}

        joints = [place for place, shared in enumerate(shared_lengths) if shared]
        for place in sorted(joints, key=lambda place: -shared_lengths[place]):
            shared = shared_lengths[place]
            before = by_stop[place]
            after = by_start[place]
            joined = before.followed_by(after, shared)

            # If every worker ran the prefix, each would have an even share of the rest. One datum may pass that share.
            even_share = (fewest_rows - shared) / self.workers
            adds_no_rows = joined.rows == max(before.rows, after.rows)
            is_balanced = adds_no_rows or joined.rows - lengths[place] < even_share
            is_cheaper = self._cost(joined) < self._cost(before) + self._cost(after)
            if is_balanced and is_cheaper and self._fits_memory(joined):
                del by_start[place], by_stop[place]
                by_start[joined.places.start] = joined
                by_stop[joined.places.stop] = joined
        return list(by_start.values())

    def _cost(self, cluster: _Cluster) -> int:
        if not self.backward:
            return cluster.rows
        return cluster.rows * (_RECOMPUTED_COST if cluster.rows > self.budget else _TRAINED_COST)

    def _fits_memory(self, cluster: _Cluster) -> bool:
        most_rows = cluster.longest + _EXTRA_BUDGETS * self.budget
        most_tokens = _TOKENS_PER_ROW * max(cluster.longest, self.budget)
        return cluster.rows <= most_rows and cluster.tokens <= most_tokens
