"""The gradients of Gated DeltaNet's small weights, in plain torch around the recurrence's backward kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from samebits.kernels.interface import Kernels
from samebits.kernels.records import DeltaNetWeights, Sequences

_LEAST_DECAY_INPUT = -30.0  # Below this, softplus and the sigmoid are equal in float32, and both soon underflow.


class DeltaRuleGradients(NamedTuple):
    projected: Tensor  # [rows, width]; the columns of the output gates are left unset
    convolution: Tensor | None  # float32 [channels, 1, taps], if it is trained


def _earlier(x: Tensor, lag: int, positions: Tensor) -> Tensor:
    """Return, for each row of x [rows, channels], the row `lag` before it in its sequence, or else zeros."""
    return x.roll(lag, dims=0).masked_fill_(positions[:, None] < lag, 0)


def _later(x: Tensor, lag: int, positions: Tensor) -> Tensor:
    """Undo `_earlier`: return the row `lag` after each in its sequence, or else zeros."""
    return x.masked_fill(positions[:, None] < lag, 0).roll(-lag, dims=0)


def with_convolution(
    kernels: Kernels,
    grad: Tensor,
    x: Tensor,
    *,
    saved: Sequence[Tensor],
    weights: DeltaNetWeights,
    sequences: Sequences,
) -> DeltaRuleGradients:
    """Return what `Kernels.delta_rule_backward` does, and the gradient of the convolution's weight.

    That needs the gradient of the convolution's output, which the kernel keeps to itself. So the kernel is given rows
    that are convolved already, with a convolution that changes nothing.
    """
    positions = sequences.positions
    channels = weights.channels
    taps_by_lag = weights.convolution[:, 0].float().flip(1).T.contiguous()  # [taps, channels]
    inputs_by_lag = [_earlier(x[:, :channels], lag, positions) for lag in range(len(taps_by_lag))]

    total = torch.zeros(len(x), channels, dtype=torch.float32, device=x.device)
    for inputs, taps in zip(inputs_by_lag, taps_by_lag, strict=True):
        total.addcmul_(inputs, taps)
    convolved = x.detach().clone()
    convolved[:, :channels] = total
    identity = torch.zeros_like(weights.convolution)
    identity[:, :, -1] = 1
    grad_x = kernels.delta_rule_backward(grad, convolved, saved, replace(weights, convolution=identity), sequences)

    grad_convolved = grad_x[:, :channels].float()
    grad_taps_by_lag = torch.stack([(grad_convolved * inputs).sum(0) for inputs in inputs_by_lag])
    total.zero_()
    for lag, taps in enumerate(taps_by_lag):
        total.addcmul_(_later(grad_convolved, lag, positions), taps)
    grad_x[:, :channels] = total
    return DeltaRuleGradients(projected=grad_x, convolution=grad_taps_by_lag.T.flip(1)[:, None])


def decay_gradients(grad_x: Tensor, x: Tensor, weights: DeltaNetWeights) -> tuple[Tensor, Tensor]:
    """Return the float32 gradients of A_log and dt_bias, from that of the last columns of x, the input `a`.

    The decay's log is `-exp(A_log) * softplus(a + dt_bias)`. So its derivative by A_log is that by `a`, times
    `softplus / sigmoid`.
    """
    grad_a = grad_x[:, -weights.value_heads :].float()
    shifted = (x[:, -weights.value_heads :].float() + weights.dt_bias).clamp(min=_LEAST_DECAY_INPUT)
    grad_a_log = (grad_a * functional.softplus(shifted) / shifted.sigmoid()).sum(0)
    return grad_a_log, grad_a.sum(0)
