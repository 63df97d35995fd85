"""Replay: recomputing what a sampler did, with one prefill over each rollout's prompt and output.

The kernels are batch-invariant, and prefill equals decode. So however the rollouts are packed here, each logprob must
have the bits that the sampler gave it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from parity_service.replay import judge
from parity_service.replay.provenance import ReplayPlan, plan_replay
from parity_service.replay.scorer import SUPPORT_SIZES, Scorer
from parity_service.rollouts import checks as rollout_checks
from samebits.adapters.adapter import Version
from samebits.batch import TOKEN_BUDGETS, pack
from samebits.head import edited_outputs
from samebits.layers import routing_replay
from samebits.program import Program
from samebits.serving import checks
from samebits.serving.ranks import Tensors
from samebits_client import Replayed, Rollout, Verdict

Experts = NDArray[np.integer]  # [input tokens, layers, experts per token]

_CACHED_ADAPTERS = 4


class Inspection(NamedTuple):
    """What happened inside the model while it replayed one rollout."""

    digests: dict[str, list[int]]  # by operation, the digest of its output at each position
    support_sizes: list[int]  # for each output token, how many tokens its sampling support has


@dataclass(frozen=True)
class _Scores:
    """What the model computed for one rollout."""

    logprobs: list[float]
    drawn: list[int]  # the token that the seed draws at each output position
    experts: Experts | None = None


def _input_length(rollout: Rollout) -> int:
    """Count the tokens that the model reads. The last output token predicts nothing."""
    return len(rollout.prompt_ids) + len(rollout.tokens) - 1


def _packed(rollouts: Sequence[Rollout]) -> Tensors:
    """Lay rollouts end to end, as the tensors that `scorer.py` describes."""
    input_lengths = [_input_length(rollout) for rollout in rollouts]
    output_lengths = [len(rollout.tokens) for rollout in rollouts]
    ends = np.cumsum(input_lengths).tolist()
    scored_rows = [range(end - length, end) for end, length in zip(ends, output_lengths, strict=True)]
    seeds = [rollout.sampling.seed or 0 for rollout in rollouts]
    settings = np.array([checks.sampling(rollout.sampling).row for rollout in rollouts], np.float64)
    arrays = {
        "inputs": np.concatenate([[*rollout.prompt_ids, *rollout.tokens[:-1]] for rollout in rollouts]),
        "lengths": np.array(input_lengths),
        "rows": np.concatenate(scored_rows),
        "targets": np.concatenate([rollout.tokens for rollout in rollouts], dtype=np.int64),
        "seeds": np.repeat(seeds, output_lengths),
        "sampling": np.repeat(settings, output_lengths, axis=0),
    }
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}

    is_edited = [bool(rollout.sampling.edits or rollout.allowed_tokens) for rollout in rollouts]
    edited = [
        edited_outputs.Output(rollout.sampling, rollout.tokens, masks=rollout.allowed_tokens)
        for rollout in compress(rollouts, is_edited)
    ]
    if edited:
        tensors |= edited_outputs.to_tensors(edited, np.repeat(is_edited, output_lengths))
    return tensors


def _unpacked(results: Tensors, rollouts: Sequence[Rollout]) -> list[_Scores]:
    """Split the scorer's results for a packed batch by rollout."""
    output_lengths = [len(rollout.tokens) for rollout in rollouts]
    logprobs = results["logprobs"].split(output_lengths)
    drawn = results["drawn"].split(output_lengths)
    experts: Sequence[Experts | None] = [None] * len(rollouts)
    if "experts" in results:
        input_lengths = [_input_length(rollout) for rollout in rollouts]
        experts = [part.numpy() for part in results["experts"].split(input_lengths)]
    return [
        _Scores(logprobs=logprobs[index].tolist(), drawn=drawn[index].tolist(), experts=experts[index])
        for index in range(len(rollouts))
    ]


class Replayer:
    """Replays rollouts on one program.

    `find_adapter` returns the adapter that has a digest. Replayers may share a `scorer`: the service has one replayer
    for each owner, so that each finds only its own adapters.
    """

    def __init__(
        self,
        program: Program,
        find_adapter: Callable[[str], Version],
        token_budget: int | None = None,
        scorer: Scorer | None = None,
    ) -> None:
        self.program = program
        self._scorer = scorer or Scorer(program)
        self._token_budget = token_budget or TOKEN_BUDGETS[program.kernels.device.type]

        @lru_cache(maxsize=_CACHED_ADAPTERS)
        def find_cached(digest: str) -> Version:
            return find_adapter(digest)

        self._find_adapter = find_cached

    def replay(
        self,
        rollouts: Sequence[Rollout],
        adapter: str | None = None,
        accumulator: str = "",
        *,
        head_only: bool = False,
        after_batch: Callable[[int], None] | None = None,
    ) -> list[Replayed]:
        """Replay and judge each rollout, with the given adapter and accumulator, or else with its own.

        `after_batch` is called with the number of tokens in each batch, and may raise an error to stop the replay.
        """
        head_only = head_only or self.program.checkpoint.head_only
        recorded_experts = []
        for index, rollout in enumerate(rollouts):
            with checks.naming(f"rollout {index}"):
                recorded_experts.append(self._check(rollout, head_only=head_only))

        plans = []
        for rollout in rollouts:
            own_adapter = rollout.adapter_digest or ""
            digest = own_adapter if adapter is None else adapter
            plan = plan_replay(self._scorer, rollout, adapter=digest, accumulator=accumulator, head_only=head_only)
            plans.append(plan)

        scores = [_Scores(logprobs=[], drawn=[])] * len(rollouts)  # a rollout without tokens is in no batch
        for indices in self._batches(rollouts, plans):
            batch = [rollouts[index] for index in indices]
            batch_scores = self._score(batch, plans[indices[0]], head_only=head_only)
            for index, rollout_scores in zip(indices, batch_scores, strict=True):
                scores[index] = rollout_scores
            if after_batch:
                after_batch(sum(_input_length(rollout) for rollout in batch))

        return [
            Replayed(
                logprobs=scores[index].logprobs,
                verdict=plan.refusal or self._judge(rollouts[index], scores[index], recorded_experts[index]),
                fingerprint=plan.fingerprint,
                adapter_digest=plan.adapter,
                head_only=head_only,
            )
            for index, plan in enumerate(plans)
        ]

    def inspect(self, rollout: Rollout) -> Inspection:
        """Replay one rollout with its own adapter and accumulator, and record a digest of each operation's output."""
        adapter = rollout.adapter_digest or ""
        accumulator = rollout.fingerprint.accumulator if rollout.fingerprint else ""
        self._load(adapter)
        results = self._scorer.dispatch("inspect", _packed([rollout]), adapter=adapter, accumulator=accumulator)
        support_sizes = results.pop(SUPPORT_SIZES).tolist()
        digests = {operation: column.tolist() for operation, column in results.items()}
        return Inspection(digests, support_sizes)

    def _check(self, rollout: Rollout, *, head_only: bool) -> Experts | None:
        """Refuse a malformed rollout. Return its recorded experts, if it has any, with each token's in rising order."""
        model = self.program.model
        rollout_checks.check(rollout, model.vocabulary, model.context_length)
        experts = None
        if rollout.routed_experts is not None and rollout.tokens:
            experts = routing_replay.checked(rollout.routed_experts, _input_length(rollout), model.routing)
        if head_only:
            checks.hidden_states(rollout, model.hidden_size)
        return experts

    def _batches(self, rollouts: Sequence[Rollout], plans: Sequence[ReplayPlan]) -> Iterator[list[int]]:
        """Yield the indices of each batch's rollouts. They share an adapter and an accumulator, and fit the budget."""
        groups: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, plan in enumerate(plans):
            if rollouts[index].tokens:
                groups[plan.adapter, plan.fingerprint.accumulator].append(index)
        for indices in groups.values():
            lengths = [_input_length(rollouts[index]) for index in indices]
            for members in pack(lengths, self._token_budget):
                yield [indices[member] for member in members]

    def _load(self, digest: str) -> None:
        """Make sure that the scorer holds this adapter."""
        if not digest:
            return
        adapter = self._find_adapter(digest)  # even if it is loaded: that may have been for another owner
        if digest not in self._scorer.adapters:
            self._scorer.share(adapter)
            self._scorer.dispatch("load", {}, digest=digest)

    def _score(self, rollouts: Sequence[Rollout], plan: ReplayPlan, *, head_only: bool) -> list[_Scores]:
        """Run the model on one batch of rollouts, which all have this plan's adapter and accumulator."""
        self._load(plan.adapter)
        tensors = _packed(rollouts)
        if head_only:
            tensors["hidden"] = torch.tensor(np.concatenate([rollout.hidden_states for rollout in rollouts]))
        results = self._scorer.dispatch(
            "score",
            tensors,
            adapter=plan.adapter,
            accumulator=plan.fingerprint.accumulator,
            with_experts=not head_only and any(rollout.routed_experts is not None for rollout in rollouts),
        )
        return _unpacked(results, rollouts)

    def _judge(self, rollout: Rollout, scores: _Scores, recorded_experts: Experts | None) -> Verdict:
        greedy = checks.sampling(rollout.sampling).greedy
        draws_are_known = greedy or rollout.sampling.seed is not None
        drawn = scores.drawn if draws_are_known else None
        verdict = judge.compare(rollout, scores.logprobs, drawn, greedy=greedy)

        routing = self.program.model.routing
        if not routing or recorded_experts is None or scores.experts is None or not verdict.tokens_compared:
            return verdict
        return judge.with_routes(verdict, recorded=recorded_experts, replayed=scores.experts, layers=routing.routed)
