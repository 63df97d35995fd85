"""The one head, behind one autograd boundary. It works through rows in chunks, and never holds all their logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from samebits import ops
from samebits.kernels.interface import Distribution, Factors, Kernels, RowSampling
from samebits.sampling import NO_TOP_K, Sampling

_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 160 << 20}


@dataclass(frozen=True)
class Teacher:
    """Another model's distribution over the same vocabulary, as its hidden states and head."""

    hidden: Tensor
    weight: Tensor
    reverse: bool  # KL(ours || teacher's), or else the other way round


@dataclass(frozen=True)
class Query:
    """What to compute for each row. All but `tokens` and `sampling` is optional."""

    tokens: Tensor
    sampling: RowSampling
    kept: tuple[Tensor, Tensor] | None = None  # (row, token) pairs; a row among them keeps just its listed tokens
    draws: tuple[Tensor, Tensor] | None = None  # seeds and positions
    plain: bool = False
    entropy: bool = False
    teacher: Teacher | None = None


@dataclass(frozen=True)
class Scores:
    """One value a row, or an empty tensor if it was not asked for. The first three carry gradients."""

    logprobs: Tensor  # -inf, with no gradient, outside the kept set
    plain_logprobs: Tensor  # at temperature 1, unfiltered
    divergence: Tensor  # the KL with the teacher, both at temperature 1, unfiltered
    entropy: Tensor  # of the distribution that `logprobs` is from
    drawn: Tensor


def row_sampling(table: torch.Tensor, device: torch.device) -> RowSampling:
    """From a float64 table on the host, with one `Sampling.row` for each row."""
    ranked = bool(((table[:, 1] < NO_TOP_K) | (table[:, 2] < 1)).any())
    temperature, top_k, top_p, min_p = table.T.contiguous().to(device)
    return RowSampling(temperature.float(), top_k.int(), top_p.float(), min_p.float(), ranked)


def repeated(settings: Sequence[Sampling], counts: Sequence[int], device: torch.device) -> RowSampling:
    """Each setting for its count of rows."""
    table = np.repeat(np.array([s.row for s in settings], np.float64).reshape(-1, 4), counts, axis=0)
    return row_sampling(torch.from_numpy(table), device)


def unfiltered(rows: int, device: torch.device) -> RowSampling:
    """Temperature 1 and no filter."""
    ones = torch.ones(rows, dtype=torch.float32, device=device)
    return RowSampling(ones, torch.full_like(ones, NO_TOP_K, dtype=torch.int32), ones, torch.zeros_like(ones), False)


def chunks(rows: int, vocabulary: int, device: torch.device) -> Iterator[slice]:
    step = max(16, _CHUNK_LOGITS[device.type] // vocabulary // 128 * 128)
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def plain_logprobs(kernels: Kernels, logits: Tensor, tokens: Tensor | None) -> Tensor:
    """At temperature 1, unfiltered: of one token a row, or of all."""
    return kernels.logprobs(logits, kernels.distribution(logits, unfiltered(len(logits), logits.device)), tokens)


def _restricted(logits: Tensor, query: Query, rows: slice) -> Tensor:
    if query.kept is None:
        return logits
    here = (query.kept[0] >= rows.start) & (query.kept[0] < rows.stop)
    row, token = query.kept[0][here] - rows.start, query.kept[1][here]
    return logits.index_fill(0, row.unique(), -torch.inf).index_put_((row, token), logits[row, token])


def _divergence(kernels: Kernels, logits: Tensor, teacher: Teacher, rows: slice) -> tuple[Tensor, Tensor]:
    """Each row's KL, and its gradient with respect to the logits."""
    ours = plain_logprobs(kernels, logits, None)
    theirs = plain_logprobs(kernels, kernels.product(teacher.hidden[rows], teacher.weight, dtype=torch.float32), None)
    gap = ours - theirs
    ours, theirs = ours.exp_(), theirs.exp_()
    if not teacher.reverse:
        return -gap.mul_(theirs).sum(-1), ours.sub_(theirs)
    value = (ours * gap).sum(-1)
    return value, gap.sub_(value[:, None]).mul_(ours)


class _Head(Function):
    """The backward pass makes the logits again, unless the forward pass could finish its work.

    It can when only `logprobs` has a gradient and the head is not trained: each row's gradient is then a number, which
    the loss gives later, times a direction that is known while the logits are at hand.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        kernels: Kernels,
        weight: Tensor,
        factors: Factors | None,
        query: Query,
        *trained: Tensor,
    ) -> tuple[Tensor, ...]:
        hidden = hidden.detach()
        wanted = (True, query.plain, query.teacher is not None, query.entropy)
        logprobs, plain, divergence, entropy = (
            hidden.new_empty(len(hidden) * on, dtype=torch.float32) for on in wanted
        )
        drawn = query.tokens.new_empty(0 if query.draws is None else len(hidden))
        distributions: list[Distribution] = []
        early = ctx.needs_input_grad[0] and not (trained or query.plain or query.teacher)
        directions = torch.empty_like(hidden) if early else None
        for rows in chunks(len(hidden), len(weight), hidden.device):
            logits, _low = ops.affine(kernels, hidden[rows], weight, None, factors, torch.float32)
            if query.plain:
                plain[rows] = plain_logprobs(kernels, logits, query.tokens[rows])
            if query.teacher is not None:
                divergence[rows] = _divergence(kernels, logits, query.teacher, rows)[0]
            logits = _restricted(logits, query, rows)
            distributions.append(distribution := kernels.distribution(logits, query.sampling[rows]))
            logprobs[rows] = kernels.logprobs(logits, distribution, query.tokens[rows])
            if query.entropy:
                entropy[rows] = torch.special.entr(kernels.logprobs(logits, distribution, None).exp_()).sum(-1)
            if query.draws is not None:
                drawn[rows] = kernels.draw(logits, distribution, query.draws[0][rows], query.draws[1][rows])
            if directions is not None:
                slopes = kernels.logprobs_backward(
                    torch.ones_like(logprobs[rows]), logits, distribution, query.tokens[rows]
                )
                grad_low = ops.low_gradient(kernels, slopes, factors)
                directions[rows] = ops.input_gradient(kernels, slopes, grad_low, weight, factors)
                del slopes
            del logits  # before the next chunk's are made
        ctx.fixed = kernels, weight, factors, query, distributions, logprobs == -torch.inf
        ctx.save_for_backward(hidden, directions)
        ctx.mark_non_differentiable(entropy, drawn)
        return logprobs, plain, divergence, entropy, drawn

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_plain: Tensor, grad_divergence: Tensor, *_: Tensor) -> tuple[Any, ...]:
        kernels, weight, factors, query, distributions, outside = ctx.fixed
        hidden, directions = ctx.saved_tensors
        grad = grad.masked_fill(outside, 0)
        if directions is not None:
            return torch.mul(directions, grad[:, None], out=torch.empty_like(directions)), None, None, None, None
        grad_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        totals = [leaf.new_zeros(leaf.shape) for leaf in ops.leaves(factors)]
        for rows, distribution in zip(chunks(len(hidden), len(weight), hidden.device), distributions, strict=True):
            logits, low = ops.affine(kernels, hidden[rows], weight, None, factors, torch.float32)
            tokens = query.tokens[rows]
            result = kernels.logprobs_backward(grad[rows], _restricted(logits, query, rows), distribution, tokens)
            if query.plain:
                whole = kernels.distribution(logits, unfiltered(len(logits), logits.device))
                result += kernels.logprobs_backward(grad_plain[rows].contiguous(), logits, whole, tokens)
            if query.teacher is not None:
                result += _divergence(kernels, logits, query.teacher, rows)[1].mul_(grad_divergence[rows, None])
            del logits
            grad_low = ops.low_gradient(kernels, result, factors)
            if grad_hidden is not None:
                grad_hidden[rows] = ops.input_gradient(kernels, result, grad_low, weight, factors)
            if totals:
                torch._foreach_add_(totals, list(ops.factor_gradients(kernels, result, grad_low, hidden[rows], low)))
        return grad_hidden, None, None, None, None, *totals


def score(kernels: Kernels, hidden: Tensor, weight: Tensor, factors: Factors | None, query: Query) -> Scores:
    """Answer a query about the rows `hidden`, under the head `weight` and its LoRA factors."""
    return Scores(*_Head.apply(hidden, kernels, weight, factors, query, *ops.leaves(factors)))
