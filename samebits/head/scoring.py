"""Scoring tokens: the LM head's matmul, softmax and logprobs as one autograd node.

The logits of a batch, [rows, vocabulary] in float32, would be the largest tensor in training. So the head works through
its rows in chunks, and never holds or saves more than a few chunks' logits.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from samebits import ops
from samebits.distributed.group import ALONE
from samebits.head.edited_outputs import EditedOutputs
from samebits.head.edits import Slopes
from samebits.head.records import Head, Query, Scores, Teacher
from samebits.head.sampling import NO_TOP_K, Sampling
from samebits.head.shards import Rows, ShardedSoftmax, Shards, check_geometry
from samebits.kernels.interface import Kernels
from samebits.kernels.records import Distribution, RowSampling, to_device

# These tune only memory and speed.
_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 160 << 20}
_CHUNK_ROW_MULTIPLE = 128
_LEAST_CHUNK_ROWS = 16
_KEPT_CHUNKS = {"cpu": 2, "cuda": 4}  # whose logits the backward pass need not make again


def score(kernels: Kernels, hidden: Tensor, head: Head, query: Query, shards: Shards | None = None) -> Scores:
    """Answer a query about the rows `hidden` [rows, hidden size], under autograd.

    With `shards`, all of their ranks must call this, and ask for the same things.
    """
    shards = shards or Shards(group=ALONE, vocabulary=len(head.weight), plan=Rows.REPLICATED)
    support_size = len(query.supports[0]) if query.supports else 0
    width = 0 if query.alternatives is None else query.alternatives.shape[1]
    has_edits = query.edits is not None
    row_counts, token_counts, hidden_sizes, ranked_flags, support_sizes, widths, edit_flags = shards.group.numbers(
        len(hidden), len(head.weight), hidden.shape[1], query.sampling.ranked, support_size, width, has_edits
    )
    check_geometry(shards, row_counts=row_counts, token_counts=token_counts, hidden_sizes=hidden_sizes)

    softmax = ShardedSoftmax(kernels, shards, row_counts)
    query = _gathered_query(
        query,
        softmax,
        ranked=any(ranked_flags),
        edited=any(edit_flags),
        support_sizes=support_sizes,
        width=max(widths),
    )
    trained_leaves = head.leaves if torch.is_grad_enabled() else ()
    outputs = _Score.apply(hidden, softmax, head, query, *trained_leaves)
    logprobs, plain, divergence, alternatives, entropy, drawn = outputs
    if width < max(widths):
        alternatives = alternatives[:, :width]
    return Scores(
        logprobs=logprobs,
        plain_logprobs=plain,
        divergence=divergence,
        alternative_logprobs=alternatives,
        entropy=entropy,
        drawn=drawn,
    )


def chunks(rows: int, vocabulary: int, device: torch.device) -> Iterator[slice]:
    """Split so many rows into chunks whose logits fit the device's budget."""
    fitting = _CHUNK_LOGITS[device.type] // vocabulary
    height = max(_LEAST_CHUNK_ROWS, fitting - fitting % _CHUNK_ROW_MULTIPLE)
    for start in range(0, rows, height):
        yield slice(start, min(start + height, rows))


def row_sampling(table: NDArray[np.float64], device: torch.device) -> RowSampling:
    """Return the kernels' form of a table [rows, 4] that has one `Sampling.row` for each row."""
    _, host_top_k, host_top_p, _ = table.T
    ranked = bool(((host_top_k < NO_TOP_K) | (host_top_p < 1)).any())
    temperature, top_k, top_p, min_p = to_device(torch.from_numpy(table.T.copy()), device)
    return RowSampling(
        temperature=temperature.float(), top_k=top_k.int(), top_p=top_p.float(), min_p=min_p.float(), ranked=ranked
    )


def repeated(settings: Sequence[Sampling], counts: Sequence[int], device: torch.device) -> RowSampling:
    """Return the kernels' form of these settings, each for its count of rows."""
    table = np.array([sampling.row for sampling in settings], dtype=np.float64).reshape(-1, 4)
    return row_sampling(np.repeat(table, counts, axis=0), device)


def unfiltered(rows: int, device: torch.device) -> RowSampling:
    """Return temperature 1 and no filter, for so many rows."""
    ones = torch.ones(rows, dtype=torch.float32, device=device)
    no_top_k = torch.full_like(ones, NO_TOP_K, dtype=torch.int32)
    return RowSampling(temperature=ones, top_k=no_top_k, top_p=ones, min_p=torch.zeros_like(ones), ranked=False)


def plain_logprobs(kernels: Kernels, logits: Tensor, tokens: Tensor | None) -> Tensor:
    """Return logprobs at temperature 1, unfiltered, from whole logits: of one token a row, or of all tokens."""
    distribution = kernels.distribution(logits, unfiltered(len(logits), logits.device))
    return kernels.logprobs(logits, distribution, tokens)


def _gathered_query(
    query: Query, softmax: ShardedSoftmax, *, ranked: bool, edited: bool, support_sizes: Sequence[int], width: int
) -> Query:
    """Return the query about every rank's rows.

    `edited` says whether any rank has logit edits. `support_sizes` counts each rank's recorded tokens, and `width` is
    the most alternatives that any rank's rows have.
    """
    if softmax.row_counts is None:
        return query
    group = softmax.group

    supports = None
    if any(support_sizes):
        nothing = query.tokens[:0]
        support_rows, support_tokens = query.supports or (nothing, nothing)
        support_rows = support_rows + sum(softmax.row_counts[: group.rank])
        supports = (group.gather(support_rows, support_sizes), group.gather(support_tokens, support_sizes))

    tokens = softmax.all_rows(query.tokens)
    sampling = RowSampling(
        temperature=softmax.all_rows(query.sampling.temperature),
        top_k=softmax.all_rows(query.sampling.top_k),
        top_p=softmax.all_rows(query.sampling.top_p),
        min_p=softmax.all_rows(query.sampling.min_p),
        ranked=ranked,
    )
    draws = None
    if query.draws is not None:
        seeds, positions = query.draws
        draws = (softmax.all_rows(seeds), softmax.all_rows(positions))
    teacher = None
    if query.teacher is not None:
        teacher = replace(query.teacher, hidden=softmax.all_rows(query.teacher.hidden))
    alternatives = None
    if width:
        own = query.tokens.new_empty(len(query.tokens), 0) if query.alternatives is None else query.alternatives
        alternatives = softmax.all_rows(functional.pad(own, (0, width - own.shape[1]), value=-1))
    edits = None
    if edited:
        own_edits = query.edits or EditedOutputs.none(len(query.tokens), query.tokens.device)
        edits = own_edits.gathered(group, softmax.row_counts)
    return replace(
        query,
        tokens=tokens,
        sampling=sampling,
        supports=supports,
        draws=draws,
        teacher=teacher,
        alternatives=alternatives,
        edits=edits,
    )


class _Divergence(NamedTuple):
    value: Tensor  # [rows]
    grad_logits: Tensor  # [rows, own tokens]: the gradient of that value


class _AsSampled(NamedTuple):
    """What the sampler made its distribution of, for a chunk's rows."""

    logits: Tensor  # [rows, own tokens]: edited, within any recorded support, and tempered as the contract says
    sampling: RowSampling
    slopes: Slopes | None  # of the edits


class _Scorer:
    """The work on each chunk of one call's rows. All its tensors have every rank's rows, and `rows` is the chunk."""

    def __init__(self, softmax: ShardedSoftmax, head: Head, query: Query) -> None:
        self.kernels = softmax.kernels
        self.softmax = softmax
        self.head = head
        self.query = query

    def empty_scores(self, hidden: Tensor) -> Scores:
        """Allocate the answers that the query asks for."""

        def allocate(*, wanted: bool, dtype: torch.dtype = torch.float32) -> Tensor:
            return hidden.new_empty(len(hidden) if wanted else 0, dtype=dtype)

        alternatives = self.query.alternatives
        return Scores(
            alternative_logprobs=allocate(wanted=False)
            if alternatives is None
            else torch.empty_like(alternatives, dtype=torch.float32),
            logprobs=allocate(wanted=True),
            plain_logprobs=allocate(wanted=self.query.plain),
            divergence=allocate(wanted=self.query.teacher is not None),
            entropy=allocate(wanted=self.query.entropy),
            drawn=allocate(wanted=self.query.draws is not None, dtype=self.query.tokens.dtype),
        )

    def forward(self, logits: Tensor, rows: slice, *, scores: Scores, directions: Tensor | None) -> Distribution:
        """Fill in a chunk of the `scores`, and of the `directions` if they are wanted. Return its distribution."""
        query = self.query
        softmax = self.softmax
        tokens = query.tokens[rows]
        if query.plain:
            scores.plain_logprobs[rows] = softmax.logprobs(logits, self._plain_distribution(logits), tokens)
        if query.teacher is not None:
            scores.divergence[rows] = self._divergence(logits, query.teacher, rows).value

        logits, sampling, slopes = self._as_sampled(logits, rows)
        distribution = softmax.distribution(logits, sampling)
        scores.logprobs[rows] = softmax.logprobs(logits, distribution, tokens)
        if query.alternatives is not None:
            alternatives = query.alternatives[rows]
            scores.alternative_logprobs[rows] = softmax.alternative_logprobs(logits, distribution, alternatives)
        if query.entropy:
            scores.entropy[rows] = self._entropy(logits, distribution)
        if query.draws is not None:
            seeds, positions = query.draws
            scores.drawn[rows] = softmax.draw(logits, distribution, seeds=seeds[rows], positions=positions[rows])

        if directions is not None:
            grad = self.head.contract.temper_backward(torch.ones_like(scores.logprobs[rows]), query.sampling[rows])
            grad_logits = softmax.logprobs_backward(grad, logits, distribution, tokens)
            if slopes:
                slopes.backward(grad_logits)
            grad_lora_hidden = ops.lora_hidden_gradient(self.kernels, grad_logits, self.head.lora)
            directions[rows] = self.head.hidden_gradient(self.kernels, grad_logits, grad_lora_hidden)
        return distribution

    def logits_gradient(
        self,
        logits: Tensor,
        rows: slice,
        distribution: Distribution,
        *,
        grad_logprobs: Tensor,
        grad_plain: Tensor,
        grad_divergence: Tensor,
        grad_alternatives: Tensor,
    ) -> Tensor:
        """Return the bf16 gradient of a chunk's `logits`, from those of the four scores that have one."""
        query = self.query
        softmax = self.softmax
        tokens = query.tokens[rows]
        sampled = self._as_sampled(logits, rows)
        grad_logits = softmax.logprobs_backward(grad_logprobs[rows], sampled.logits, distribution, tokens)
        if query.alternatives is not None:
            alternatives = query.alternatives[rows]
            grad_logits += softmax.alternatives_backward(
                grad_alternatives[rows], sampled.logits, distribution, alternatives
            )
        if sampled.slopes:
            sampled.slopes.backward(grad_logits)
        if query.plain:
            grad_logits += softmax.logprobs_backward(grad_plain[rows], logits, self._plain_distribution(logits), tokens)
        if query.teacher is not None:
            grad_logits += self._divergence(logits, query.teacher, rows).grad_logits.mul_(grad_divergence[rows, None])
        return grad_logits

    def _as_sampled(self, logits: Tensor, rows: slice) -> _AsSampled:
        """Do to a chunk's logits what the sampler did. The given tensor stays as it is, for the plain logprobs."""
        softmax = self.softmax
        edits = self.query.edits.edits(rows, softmax.own_ids, sum(softmax.widths)) if self.query.edits else None
        slopes = None
        if edits:
            slopes = edits.slopes(logits)
            logits = logits.clone()
            edits.apply(logits)
        logits, sampling = self.head.contract.temper(self._within_supports(logits, rows), self.query.sampling[rows])
        return _AsSampled(logits, sampling, slopes)

    def _plain_distribution(self, logits: Tensor) -> Distribution:
        return self.softmax.distribution(logits, unfiltered(len(logits), logits.device))

    def _all_plain_logprobs(self, logits: Tensor) -> Tensor:
        return self.kernels.logprobs(logits, self._plain_distribution(logits), tokens=None)

    def _entropy(self, logits: Tensor, distribution: Distribution) -> Tensor:
        probabilities = self.kernels.logprobs(logits, distribution, tokens=None).exp_()
        return self.softmax.group.add(torch.special.entr(probabilities).sum(-1))

    def _within_supports(self, logits: Tensor, rows: slice) -> Tensor:
        """In each row that has a recorded sampling support, set the logits of all other tokens to -inf."""
        if self.query.supports is None:
            return logits
        support_rows, support_tokens = self.query.supports
        in_chunk = (support_rows >= rows.start) & (support_rows < rows.stop)
        local_rows = support_rows[in_chunk] - rows.start
        local_ids = support_tokens[in_chunk] - self.softmax.own_ids.start
        masked = logits.index_fill(0, local_rows.unique(), -torch.inf)

        in_shard = (local_ids >= 0) & (local_ids < len(self.softmax.own_ids))
        supported = (local_rows[in_shard], local_ids[in_shard])
        return masked.index_put_(supported, logits[supported])

    def _divergence(self, logits: Tensor, teacher: Teacher, rows: slice) -> _Divergence:
        """Return each row's KL with the teacher. It works in place, since each tensor is as large as the logits."""
        group = self.softmax.group
        ours = self._all_plain_logprobs(logits)
        theirs = self._all_plain_logprobs(
            self.kernels.matmul(teacher.hidden[rows], teacher.weight, dtype=torch.float32)
        )
        log_ratio = ours - theirs
        our_probabilities = ours.exp_()
        their_probabilities = theirs.exp_()
        if teacher.reverse:
            value = group.add((our_probabilities * log_ratio).sum(-1))
            return _Divergence(value, grad_logits=log_ratio.sub_(value[:, None]).mul_(our_probabilities))
        value = group.add(-log_ratio.mul_(their_probabilities).sum(-1))
        return _Divergence(value, grad_logits=our_probabilities.sub_(their_probabilities))


class _Score(Function):
    """Saves the hidden states, each chunk's small `Distribution`, and the first chunks' logits.

    The backward pass makes the other logits again.

    Often it needs no logits at all. When only `logprobs` has a gradient and the head is not trained, a row's gradient
    is a number, which the loss gives later, times a *direction* that is known while the logits are at hand. Then it
    saves only the directions [rows, hidden], and the backward pass is one multiplication.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, softmax: ShardedSoftmax, head: Head, query: Query, *trained_leaves: Tensor
    ) -> tuple[Tensor, ...]:
        scorer = _Scorer(softmax, head, query)
        hidden = softmax.all_rows(hidden.detach())
        scores = scorer.empty_scores(hidden)
        directions = None
        has_other_gradients = query.plain or query.teacher is not None or query.alternatives is not None
        if ctx.needs_input_grad[0] and not (trained_leaves or has_other_gradients):
            directions = torch.empty_like(hidden, dtype=head.contract.gradient)

        ctx.distributions = []
        ctx.kept_logits = deque()
        keeps_logits = any(ctx.needs_input_grad) and directions is None
        for rows in chunks(len(hidden), max(softmax.widths), hidden.device):
            logits = head.logits(softmax.kernels, hidden[rows])
            distribution = scorer.forward(logits.out, rows, scores=scores, directions=directions)
            ctx.distributions.append((rows, distribution))
            if keeps_logits and len(ctx.kept_logits) < _KEPT_CHUNKS[hidden.device.type]:
                ctx.kept_logits.append(logits)
            del logits  # before the next chunk's are made

        logprobs = softmax.own_rows(scores.logprobs)
        plain = softmax.own_rows(scores.plain_logprobs)
        divergence = softmax.own_rows(scores.divergence)
        alternatives = softmax.own_rows(scores.alternative_logprobs)
        entropy = softmax.own_rows(scores.entropy)
        drawn = softmax.own_rows(scores.drawn)

        ctx.scorer = scorer
        ctx.outside_support = logprobs == -torch.inf
        ctx.alternatives_outside_support = alternatives == -torch.inf
        if directions is None:
            ctx.save_for_backward(hidden, None)
        else:
            ctx.save_for_backward(None, softmax.own_sums(directions))
        ctx.mark_non_differentiable(entropy, drawn)
        return logprobs, plain, divergence, alternatives, entropy, drawn

    @staticmethod
    def backward(
        ctx: Any,
        grad_logprobs: Tensor,
        grad_plain: Tensor,
        grad_divergence: Tensor,
        grad_alternatives: Tensor,
        *_: Tensor,
    ) -> tuple[Tensor | None, ...]:
        hidden, directions = ctx.saved_tensors
        grad_logprobs = grad_logprobs.masked_fill(ctx.outside_support, 0)
        if directions is not None:
            # `out` keeps the directions' type, so no float32 copy is made.
            scaled = torch.mul(directions, grad_logprobs[:, None], out=torch.empty_like(directions))
            return scaled.bfloat16(), None, None, None

        scorer: _Scorer = ctx.scorer
        kernels = scorer.kernels
        softmax = scorer.softmax
        head = scorer.head
        grad_logprobs = head.contract.temper_backward(softmax.all_rows(grad_logprobs), scorer.query.sampling)
        if scorer.query.plain:
            grad_plain = softmax.all_rows(grad_plain.contiguous())
        if scorer.query.teacher:
            grad_divergence = softmax.all_rows(grad_divergence)
        if scorer.query.alternatives is not None:
            grad_alternatives = softmax.all_rows(grad_alternatives.masked_fill(ctx.alternatives_outside_support, 0))
            grad_alternatives = grad_alternatives.where(scorer.query.alternatives >= 0, 0)
            # With the rows last, each is divided by its own temperature.
            grad_alternatives = head.contract.temper_backward(grad_alternatives.T, scorer.query.sampling).T

        grad_hidden = torch.empty_like(hidden, dtype=head.contract.gradient) if ctx.needs_input_grad[0] else None
        running = None if head.leaf is None else ops.running_gradient(head.leaf)
        grad_leaves = [leaf.new_zeros(leaf.shape) for leaf in head.leaves] if running is None else [running]
        for rows, distribution in ctx.distributions:
            if ctx.kept_logits:
                logits, lora_hidden = ctx.kept_logits.popleft()
            else:
                logits, lora_hidden = head.logits(kernels, hidden[rows])
            grad_logits = scorer.logits_gradient(
                logits,
                rows,
                distribution,
                grad_logprobs=grad_logprobs,
                grad_plain=grad_plain,
                grad_divergence=grad_divergence,
                grad_alternatives=grad_alternatives,
            )
            del logits  # before the next chunk's are made
            grad_lora_hidden = ops.lora_hidden_gradient(kernels, grad_logits, head.lora)
            if grad_hidden is not None:
                grad_hidden[rows] = head.hidden_gradient(kernels, grad_logits, grad_lora_hidden)
            if head.leaf is not None:
                kernels.weight_gradient(grad_logits, hidden[rows], into=grad_leaves[0])
            elif grad_leaves:
                chunk_gradients = ops.lora_gradients(
                    kernels, grad_logits, x=hidden[rows], lora_hidden=lora_hidden, grad_lora_hidden=grad_lora_hidden
                )
                torch._foreach_add_(grad_leaves, chunk_gradients)
                del chunk_gradients

        if grad_hidden is not None:
            grad_hidden = softmax.own_sums(grad_hidden).bfloat16()
        if running is not None:  # The weight's leaf has its gradient already.
            return grad_hidden, None, None, None, None
        return grad_hidden, None, None, None, *grad_leaves
