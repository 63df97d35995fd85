"""A session's gradient, from the backward pass to the AdamW step.

1. A call's micro-batches stage their gradient, in a `GradientSum` for each part of the model.
2. If the whole call succeeds, that is committed to the session's sum. Otherwise it is discarded.
3. A step divides the sum once by the token count, clips it, and applies AdamW.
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

from samebits.distributed.group import Group, cut
from samebits.errors import PreconditionError
from samebits.program import Program
from samebits_client import AdamParams
from trainer_service.objectives.validation import Validated
from trainer_service.parallel.groups import Groups
from trainer_service.parameters.config import EXPERTS, SessionConfig
from trainer_service.parameters.full_weights import SessionWeights
from trainer_service.parameters.gradient_sums import GradientSum, LocalSum, OrderedSum, ScatteredSum
from trainer_service.parameters.masters import Masters, Shape, master_shapes, trainable_keys
from trainer_service.parameters.norm import norm

_MOMENTS = ("exp_avg", "exp_avg_sq")  # as checkpoints name them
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


def replicas_of(part: str, groups: Groups) -> Group:
    """Return the ranks that compute with the same weights of this part."""
    return groups.expert_replicas if part == EXPERTS else groups.stage


class _Reduction(Enum):
    TOKEN_MEAN = auto()
    SUM = auto()


class Optimizer:
    """AdamW on this rank's masters. Each part of the model has its own step count."""

    def __init__(self, masters: Masters, groups: Groups) -> None:
        """Start with moments and step counts of 0."""
        self._masters = masters
        self._groups = groups
        self._sums = {part: self._new_sum(part) for part, keys in masters.keys.items() if keys}
        self._committed: dict[_Reduction, dict[str, list[Tensor]]] = {}  # this rank's shares of the sums, by part
        self._reached_parts: set[str] = set()
        self._moments = {name: torch.zeros_like(masters.flat) for name in _MOMENTS}
        self._steps = {part: masters.flat.new_zeros(()) for part in masters.keys}

    def _new_sum(self, part: str) -> GradientSum:
        if isinstance(self._masters, SessionWeights):
            return ScatteredSum(self._masters, part)
        replicas = replicas_of(part, self._groups)
        if replicas.alone:
            return LocalSum(self._masters, part)
        return OrderedSum(self._masters, part, replicas)

    def first_rows(self) -> dict[str, int]:
        """Return where this rank's rows start, in each master and in each moment of `state`."""
        first_rows = {}
        for key, rows in self._masters.rows.items():
            for name in (key, *(f"{key}.{moment}" for moment in _MOMENTS)):
                first_rows[name] = rows.start
        return first_rows

    def state(self) -> dict[str, Tensor]:
        """Return views of the moments and step counts, under names that no layout changes."""
        state = {}
        for moment, flat in self._moments.items():
            for key, view in self._masters.views(flat).items():
                state[f"{key}.{moment}"] = view
        for part, count in self._steps.items():
            state[f"{part}.step"] = count
        return state

    def add_micro_batch(self) -> None:
        """Stage the gradient of the backward pass that has just ended. Every rank of the stage calls this."""
        for gradient_sum in self._sums.values():
            gradient_sum.add_micro_batch()

    def discard(self) -> None:
        """Drop the staged gradient."""
        for gradient_sum in self._sums.values():
            gradient_sum.discard()

    def commit(self, parts: Sequence[str], *, divided: bool, agree: Callable[[], None]) -> None:
        """Add these parts' staged gradient to the sum that the step will divide by the token count, or will not."""
        staged = {part: self._sums[part].staged() for part in parts if part in self._sums}
        if self._masters.config.components:  # Their reduce-scatter takes memory, and so may have failed on some stage.
            agree()
        reduction = _Reduction.TOKEN_MEAN if divided else _Reduction.SUM
        committed = self._committed.setdefault(reduction, {})
        for part, share in staged.items():
            if part in committed:
                torch._foreach_add_(committed[part], share)
            else:
                committed[part] = share
        self._reached_parts.update(part for part in parts if part in self._masters.keys)
        self.discard()

    def step(self, adam: AdamParams, *, tokens: int, agree: Callable[[], None]) -> float:
        """Apply the committed gradient, and return its norm before clipping. `tokens` counts those of all ranks.

        All memory is taken before `agree`, so a step that runs out of it can be tried again.
        """
        self.discard()
        gradient = self._gradient(tokens)
        gradient_norm = self._norm(gradient)
        agree()

        reached_parts = self._reached_parts
        self._reached_parts = set()
        self._committed = {}
        if not math.isfinite(gradient_norm) or (gradient_norm > _MAX_UNCLIPPED_NORM and not adam.grad_clip_norm):
            raise PreconditionError(
                f"the gradient's norm is {gradient_norm}, so it was dropped; weights and moments are unchanged"
            )
        if adam.grad_clip_norm and gradient_norm > adam.grad_clip_norm:
            gradient *= adam.grad_clip_norm / gradient_norm
        self._masters.change(lambda: self._adamw(gradient, reached_parts, adam))
        return gradient_norm

    def _gradient(self, tokens: int) -> Tensor:
        """Return the gradient from all ranks' micro-batches, in a new buffer like the masters' `flat`."""
        gradients = []
        for reduction, shares in self._committed.items():
            by_key: dict[str, Tensor] = {}
            for part, share in shares.items():
                by_key |= self._sums[part].by_key(share)
            divisor = tokens if reduction is _Reduction.TOKEN_MEAN else 1
            gradients.append(self._masters.gather(by_key, divisor=divisor))
        total, *others = gradients
        for other in others:
            total += other
        if not self._masters.config.components:  # A LoRA step has the same bits on any layout.
            total += 0.0  # turns -0.0 into 0.0, as the zeros of a filler micro-batch do on some
        return total

    def _norm(self, gradient: Tensor) -> float:
        """Return the norm of the whole model's gradient. Replicas share out the values that they all have."""
        if self._masters.config.components:  # Only one rank has each value of those.
            return norm([gradient], world=self._groups.world, kernels=self._masters.kernels)
        shares = []
        for part, span in self._masters.spans.items():
            values = gradient[span]
            shares.append(values[cut(replicas_of(part, self._groups).own(len(values)))])
        return norm(shares, world=self._groups.world, kernels=self._masters.kernels)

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
