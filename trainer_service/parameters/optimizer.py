"""A session's gradient, from the backward pass to the AdamW step.

1. A call's micro-batches stage their gradient in the leaves' `.grad`.
2. If the whole call succeeds, that is committed to the session's sum. Otherwise it is discarded.
3. A step divides the sum once by the token count, adds it up across ranks once, clips it, and applies AdamW.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from enum import Enum, auto
from typing import Annotated

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.optim.adamw import adamw

from samebits.distributed.group import ALONE
from samebits.errors import PreconditionError
from samebits.program import Program
from samebits_client import AdamParams
from trainer_service.objectives.validation import Validated
from trainer_service.parallel.groups import Groups
from trainer_service.parameters.config import EXPERTS, SessionConfig
from trainer_service.parameters.masters import Masters, Shape, master_shapes, trainable_keys

_MOMENTS = ("exp_avg", "exp_avg_sq")  # as checkpoints name them
_NORM_CHUNK = 1 << 24  # how many values are widened to float64 at a time
_MAX_UNCLIPPED_NORM = 1e19  # the square of a larger gradient would overflow float32
_MIN_EPS = 1e-37

_NonNegative = Annotated[float, Field(ge=0, lt=1e30, description="finite and at least 0")]
_Beta = Annotated[float, Field(ge=0, lt=1, description="in [0, 1)")]


class _AdamNumbers(Validated):
    learning_rate: _NonNegative
    beta1: _Beta
    beta2: _Beta
    eps: _NonNegative
    weight_decay: _NonNegative
    grad_clip_norm: _NonNegative

    @model_validator(mode="after")
    def _check_eps(self) -> "_AdamNumbers":
        if self.eps < _MIN_EPS:
            raise ValueError(f"eps must be at least {_MIN_EPS}, not {self.eps}: a zero gradient would give 0 / 0")
        return self


def check_adam(adam: AdamParams) -> None:
    """Raise an `InvalidInputError` unless a step can be taken with these settings."""
    _AdamNumbers.checked(asdict(adam))


def state_shapes(config: SessionConfig, program: Program) -> dict[str, Shape]:
    """Return the shape of each tensor that a checkpoint holds: the masters, and `Optimizer.state`."""
    shapes = master_shapes(config, program)
    for part, keys in trainable_keys(config, program).items():
        shapes[f"{part}.step"] = ()
        for key in keys:
            for moment in _MOMENTS:
                shapes[f"{key}.{moment}"] = shapes[key]
    return shapes


def _norm(tensors: Sequence[Tensor]) -> Tensor:
    """Return the L2 norm of all the tensors' values together, in float64."""
    norms = [torch.linalg.vector_norm(x, dtype=torch.float64) for x in tensors]
    return torch.linalg.vector_norm(torch.stack(norms))


class _Reduction(Enum):
    TOKEN_MEAN = auto()
    SUM = auto()


class Optimizer:
    """AdamW on this rank's masters. Each part of the model has its own step count."""

    def __init__(self, masters: Masters) -> None:
        """Start with moments and step counts of 0."""
        self._masters = masters
        self._committed: dict[_Reduction, dict[str, Tensor]] = {}  # this rank's gradient sums, by leaf
        self._reached_parts: set[str] = set()
        self._moments = {name: torch.zeros_like(masters.flat) for name in _MOMENTS}
        self._steps = {part: masters.flat.new_zeros(()) for part in masters.keys}

    def state(self) -> dict[str, Tensor]:
        """Return views of the moments and step counts, under names that no layout changes."""
        state = {}
        for moment, flat in self._moments.items():
            for key, view in self._masters.views(flat).items():
                state[f"{key}.{moment}"] = view
        for part, count in self._steps.items():
            state[f"{part}.step"] = count
        return state

    def discard(self) -> None:
        """Drop the staged gradient."""
        for leaf in self._masters.leaves.values():
            leaf.grad = None

    def commit(self, parts: Sequence[str], *, divided: bool) -> None:
        """Add these parts' staged gradient to the sum that the step will divide by the token count, or will not."""
        staged = {}
        for name in self._masters.leaves_of(parts):
            gradient = self._masters.leaves[name].grad
            if gradient is None:
                raise RuntimeError(f"the objective reaches {name}, but it has no gradient")
            staged[name] = gradient

        reduction = _Reduction.TOKEN_MEAN if divided else _Reduction.SUM
        sums = self._committed.get(reduction, {})
        in_both = [name for name in staged if name in sums]
        if in_both:
            torch._foreach_add_([sums[name] for name in in_both], [staged[name] for name in in_both])
        self._committed[reduction] = staged | sums
        self._reached_parts.update(part for part in parts if part in self._masters.keys)
        self.discard()

    def step(self, adam: AdamParams, *, tokens: int, groups: Groups, agree: Callable[[], None]) -> float:
        """Apply the committed gradient, and return its norm before clipping. `tokens` counts those of all ranks.

        All memory is taken before `agree`, so a step that runs out of it can be tried again.
        """
        self.discard()
        gradient = self._local_gradient(tokens)
        norm = self._all_reduce(gradient, groups)
        agree()

        reached_parts = self._reached_parts
        self._reached_parts = set()
        self._committed = {}
        if not math.isfinite(norm) or (norm > _MAX_UNCLIPPED_NORM and not adam.grad_clip_norm):
            raise PreconditionError(
                f"the gradient's norm is {norm}, so it was dropped; weights and moments are unchanged"
            )
        if adam.grad_clip_norm and norm > adam.grad_clip_norm:
            gradient *= adam.grad_clip_norm / norm
        self._masters.change(lambda: self._adamw(gradient, reached_parts, adam))
        return norm

    def _local_gradient(self, tokens: int) -> Tensor:
        """Return this rank's share of the gradient, in a new buffer like the masters' `flat`."""
        gradients = []
        for reduction, sums in self._committed.items():
            gradient = self._masters.gather(sums)
            if reduction is _Reduction.TOKEN_MEAN:
                gradient.div_(tokens)
            gradients.append(gradient)
        total, *others = gradients
        for other in others:
            total += other
        return total

    def _all_reduce(self, gradient: Tensor, groups: Groups) -> float:
        """Sum the gradient, in place, across the ranks that hold the same weights. Return the whole model's norm."""
        part_norms = []
        for part, span in self._masters.spans.items():
            replicas = groups.expert_replicas if part == EXPERTS else groups.stage
            shards = groups.experts if part == EXPERTS else ALONE
            total = replicas.add(gradient[span])  # the only sum of gradients across ranks
            shard_norms = shards.stack(_norm(total.split(_NORM_CHUNK)))
            part_norms.append(_norm([shard_norms]))
        stage_norms = groups.pipeline.stack(_norm(part_norms))
        return _norm([stage_norms]).item()

    def _adamw(self, gradient: Tensor, reached_parts: Collection[str], adam: AdamParams) -> None:
        """Update the parts that a loss reached. The others keep their weights, moments and step counts."""
        parts = [part for part in self._masters.spans if part in reached_parts]

        def by_part(flat: Tensor) -> list[Tensor]:
            return [flat[self._masters.spans[part]] for part in parts]

        adamw(
            params=by_part(self._masters.flat),
            grads=by_part(gradient),
            exp_avgs=by_part(self._moments["exp_avg"]),
            exp_avg_sqs=by_part(self._moments["exp_avg_sq"]),
            max_exp_avg_sqs=[],
            state_steps=[self._steps[part] for part in parts],
            lr=adam.learning_rate,
            beta1=adam.beta1,
            beta2=adam.beta2,
            eps=adam.eps,
            weight_decay=adam.weight_decay,
            fused=True,
            amsgrad=False,
            maximize=False,
        )
