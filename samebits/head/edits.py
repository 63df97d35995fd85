"""The logit edits: penalties, forbidden tokens, a grammar's mask and a bias. docs/arithmetic.md states these rules.

The sampler, the trainer and replay all call `Edits.apply`. They differ only in where the counts of earlier tokens come
from: the sampler has SGLang's running tables, and the other two have `edited_outputs.py`.

Each line of arithmetic is one correctly rounded float32 operation on tensors, so every device gives the same bits.
Keep it so: `torch.compile` and `addcmul` may fuse a multiplication with an addition, and CUDA divides by a Python
number through its reciprocal. Nothing here makes the host wait for the device.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# Picks some of the logits [rows, tokens], none of them twice. An edit's tensors broadcast to the shape that it picks.
Index = tuple[Tensor | slice, Tensor | slice]


@dataclass(frozen=True, kw_only=True)
class Slopes:
    """The derivative of each edited logit by the unedited one, where that may differ from 1."""

    index: Index
    values: Tensor  # float32

    def backward(self, grad: Tensor) -> None:
        """Turn the gradient of the edited logits into that of the unedited ones, in place."""
        grad[self.index] = (grad[self.index] * self.values).to(grad.dtype)


@dataclass(frozen=True, kw_only=True)
class Penalties:
    """The frequency, presence and repetition penalties. They change only tokens that the output already has."""

    index: Index
    counts: Tensor  # integers: how often the output has the token so far
    frequency: Tensor  # float32, as are the next two
    presence: Tensor
    repetition: Tensor

    def _lowered(self, logits: Tensor) -> Tensor:
        by_frequency = self.counts.float() * self.frequency
        penalty = by_frequency + self.presence
        return logits - penalty

    def apply(self, logits: Tensor) -> None:
        """Edit the logits in place."""
        picked = logits[self.index]
        lowered = self._lowered(picked)
        scaled = torch.where(lowered < 0, lowered * self.repetition, lowered / self.repetition)
        logits[self.index] = torch.where(self.counts > 0, scaled, picked)

    def slopes(self, logits: Tensor) -> Slopes:
        """Return the derivatives at these unedited logits. Only the repetition penalty scales a logit."""
        lowered = self._lowered(logits[self.index])
        slopes = torch.where(lowered < 0, self.repetition, self.repetition.reciprocal())
        return Slopes(index=self.index, values=slopes.where(self.counts > 0, 1))


@dataclass(frozen=True, kw_only=True)
class Forbidden:
    """Tokens that cannot be drawn, such as the stop tokens of an output that is shorter than `min_new_tokens`."""

    index: Index
    mask: Tensor  # bool: whether the token is forbidden

    @staticmethod
    def outside(bitmasks: Tensor, *, rows: Tensor, token_ids: range) -> "Forbidden":
        """In each of these `rows`, forbid the tokens that its bitmask lacks. The logits are those of `token_ids`.

        `bitmasks` is uint8 [rows, bytes], and bit i of byte j stands for token 8 j + i.
        """
        bit_values = 1 << torch.arange(8, dtype=torch.uint8, device=bitmasks.device)
        is_lacking = ((bitmasks[:, :, None] & bit_values) == 0).flatten(1)
        return Forbidden(index=(rows, slice(None)), mask=is_lacking[:, token_ids.start : token_ids.stop])

    def apply(self, logits: Tensor) -> None:
        """Edit the logits in place."""
        logits[self.index] = logits[self.index].masked_fill(self.mask, -torch.inf)


@dataclass(frozen=True, kw_only=True)
class Bias:
    """A request's `logit_bias`."""

    index: Index
    values: Tensor  # float32

    def apply(self, logits: Tensor) -> None:
        """Edit the logits in place."""
        logits[self.index] = logits[self.index] + self.values


@dataclass(frozen=True, kw_only=True)
class Edits:
    """All edits of some rows of logits. Each is None if no row has it."""

    penalties: Penalties | None = None
    forbidden: Forbidden | None = None
    grammar: Forbidden | None = None  # the tokens outside a grammar's mask, or outside a large recorded support
    bias: Bias | None = None

    def apply(self, logits: Tensor) -> None:
        """Edit float32 logits [rows, tokens] in place, before they are divided by the temperature."""
        for edit in (self.penalties, self.forbidden, self.grammar, self.bias):
            if edit is not None:
                edit.apply(logits)

    def slopes(self, logits: Tensor) -> Slopes | None:
        """Return the derivatives at these unedited logits, or None if the gradient passes unchanged.

        A bias has slope 1. A forbidden token has probability 0, so its gradient is 0 already.
        """
        return None if self.penalties is None else self.penalties.slopes(logits)
