"""The bench runs a trial on the sampler, and replays what comes back."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, ParamSpec, TypeVar

import numpy as np

from parity_service.gate.stock import Conventions
from parity_service.gate.target import JsonAnswer, Target, Trial
from parity_service.replay.replayer import Replayer
from samebits.errors import PreconditionError
from samebits.sampler.generate import Generated, Request, parse_answer
from samebits.serving import checks
from samebits_client import Outcome, Replayed, Rollout, SamplingParams, Verdict
from samebits_client.rollouts import JSON_MINUS_INFINITY
from samebits_client.sampling_params import NEUTRAL_EDITS

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

NOT_FINITE = "the sampler gave a logprob that is NaN or infinite"

_NO_FAULT = (Outcome.NO_EVIDENCE, Outcome.PARITY, Outcome.CANNOT_REPLAY)


@dataclass(frozen=True, kw_only=True)
class Case:
    """One rollout of one request of a trial, and what replay made of it."""

    trial: Trial
    index: int  # the request's, in the trial
    answer: Generated
    rollout: Rollout
    replayed: Replayed
    failed: bool

    @property
    def request(self) -> Request:
        return self.trial.requests[self.index]

    @property
    def verdict(self) -> Verdict:
        return self.replayed.verdict


def has_finite_logprobs(rollout: Rollout) -> bool:
    """Say whether each token has a finite logprob, as every token that was really drawn has."""
    return all(JSON_MINUS_INFINITY < logprob < math.inf for logprob in rollout.logprobs or ())


def _without_excuses(verdict: Verdict, rollout: Rollout) -> Verdict:
    """Take back the excuses that a saved file has. These logprobs come straight from the sampler."""
    if not verdict.tokens_compared:
        return verdict
    if not has_finite_logprobs(rollout):
        return replace(verdict, outcome=Outcome.NUMERICAL_MISMATCH, reason=NOT_FINITE)
    if verdict.outcome is Outcome.ROUNDED_LOGPROBS:
        return replace(verdict, outcome=Outcome.NUMERICAL_MISMATCH, reason="the sampler rounds its logprobs")
    return verdict


def _hash_of(array: np.ndarray | None) -> int | None:
    return None if array is None else hash(array.tobytes())


def _cache_key(rollout: Rollout, adapter: str) -> Hashable:
    # A rollout's repr leaves its arrays and masks out.
    record = rollout.allowed_tokens
    masks = (tuple(record.masks), tuple(record.indices)) if record else None
    return repr(rollout), adapter, _hash_of(rollout.routed_experts), _hash_of(rollout.hidden_states), masks


def _prompt_as_rollout(request: Request, answer: Generated) -> Rollout:
    """Return the prompt's logprobs as a rollout: all but its first token, drawn at temperature 1 with no filter."""
    return replace(
        answer.rollout,
        prompt_ids=request.prompt[:1],
        tokens=request.prompt[1:],
        logprobs=answer.prompt_logprobs,
        sampling=SamplingParams(),
        kept_sets=None,
        large_kept_sets=None,
        allowed_tokens=None,
        routed_experts=None,
    )


def normalised_settings(params: SamplingParams) -> dict[str, Any]:
    """Return all that decides a request's distributions and draws, by name."""
    suppressed = sorted(params.suppressed_token_ids) if params.min_new_tokens else []
    edits = {**NEUTRAL_EDITS, **params.edits, "suppressed_token_ids": suppressed}
    return {**asdict(checks.sampling(params)), **edits, "seed": params.seed}


def with_suppressed_tokens(asked: SamplingParams, answer: Generated) -> SamplingParams:
    """Complete a request's settings for replay.

    `min_new_tokens` must hold back the request's own stop tokens. It also holds back the model's end tokens, which only
    the sampler's answer names.
    """
    if not asked.min_new_tokens:
        return asked
    suppressed = {*asked.stop_token_ids, *answer.rollout.sampling.suppressed_token_ids}
    return replace(asked, suppressed_token_ids=tuple(sorted(suppressed)))


def _rescoring_trial(request: Request, answer: Generated) -> Trial:
    """Return the trial that scores a request's whole sequence as a prompt."""
    sequence = [*request.prompt, *answer.rollout.tokens]
    params = replace(request.params, max_tokens=1)
    return Trial([replace(request, prompt=sequence, params=params, score_prompt=True)])


class Bench:
    """Runs trials on a target and judges the answers.

    The model may run only on `model_thread`. A stock sampler has `conventions`, and one with the plugin has None.
    """

    def __init__(
        self,
        target: Target,
        replayer: Replayer,
        *,
        model_thread: Executor,
        head_only: bool,
        conventions: Conventions | None,
    ) -> None:
        self.target = target
        self.replayer = replayer
        self.head_only = head_only
        self.is_stock = target.info.is_stock
        self._model_thread = model_thread
        self._conventions = conventions
        self._compares_routes = bool(replayer.program.model.routing) and not self.is_stock and not head_only
        self._cache: dict[Hashable, Replayed] = {}  # a good sampler repeats itself, so many rollouts come twice

    async def compute(
        self, job: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Call a slow function on the model's thread, so that the event loop stays free."""
        return await asyncio.get_running_loop().run_in_executor(self._model_thread, partial(job, *args, **kwargs))

    async def run(self, trial: Trial, only_index: int | None = None) -> AsyncIterator[list[Case]]:
        """Run a trial, and yield its cases as they are judged: those of all its requests, or of just one.

        An answer that cannot be read raises its error only after the others were judged, since one may be a mismatch.
        """
        requests = [self._as_sent(request) for request in trial.requests]
        json_answers = await self.target.run(replace(trial, requests=requests))

        by_adapter: dict[str, dict[int, Generated]] = defaultdict(dict)
        errors = []
        for index, request in enumerate(trial.requests):
            if only_index not in (None, index):
                continue
            try:
                answer = self._read(request, json_answers[index])
            except Exception as error:
                errors.append(error)
            else:
                by_adapter[request.adapter][index] = answer
        for adapter, answers in by_adapter.items():
            yield await self._judge(trial, answers, adapter)
        if errors:
            raise errors[0]

        if trial.rescore:
            for answers in by_adapter.values():
                for index, answer in answers.items():
                    async for cases in self.run(_rescoring_trial(trial.requests[index], answer)):
                        yield cases

    async def replay(self, rollouts: Sequence[Rollout], adapter: str) -> list[Replayed]:
        """Replay rollouts with this adapter. One that has been replayed before costs nothing."""
        keys = [_cache_key(rollout, adapter) for rollout in rollouts]
        uncached = {key: rollout for key, rollout in zip(keys, rollouts, strict=True) if key not in self._cache}
        self._cache |= await self.compute(self._replay_uncached, uncached, adapter)
        return [self._cache[key] for key in keys]

    async def program_difference(self) -> str:
        """Say how the program that the sampler claims to run differs from replay's, if it does."""
        empty = Rollout(prompt_ids=[0], tokens=[], fingerprint=self.target.info.fingerprint)
        (replayed,) = await self.replay([empty], adapter="")
        return replayed.verdict.reason if replayed.verdict.outcome is Outcome.PROGRAM_MISMATCH else ""

    def impossibility(self, rollout: Rollout) -> str:
        """Say what no sound model could have produced in this rollout. Replay would refuse it as bad input."""
        vocabulary = self.replayer.program.model.vocabulary
        for token in rollout.tokens:
            if not 0 <= token < vocabulary:
                return f"the sampler gave the token {token}, outside the vocabulary of {vocabulary} tokens"
        if rollout.hidden_states is not None and not np.isfinite(rollout.hidden_states).all():
            return "the sampler gave a hidden state that is NaN or infinite"
        if rollout.sampling.grammars and rollout.allowed_tokens is None:
            return f"the sampler was given a {min(rollout.sampling.grammars)}, and recorded no allowed tokens"
        return ""

    def _replay_uncached(self, rollouts: dict[Hashable, Rollout], adapter: str) -> dict[Hashable, Replayed]:
        results = {}
        replayable = {}
        for key, rollout in rollouts.items():
            impossibility = self.impossibility(rollout)
            if impossibility:
                results[key] = Replayed(
                    logprobs=[math.nan] * len(rollout.tokens),
                    verdict=Verdict(Outcome.NUMERICAL_MISMATCH, impossibility, rollouts=1),
                    fingerprint=self.replayer.program.fingerprint,
                    adapter_digest=adapter,
                    head_only=self.head_only,
                )
            else:
                replayable[key] = rollout
        replays = self.replayer.replay(list(replayable.values()), adapter, head_only=self.head_only)
        for key, replayed in zip(replayable, replays, strict=True):
            results[key] = replace(replayed, verdict=_without_excuses(replayed.verdict, replayable[key]))
        return results

    def _as_sent(self, request: Request) -> Request:
        params = replace(request.params, return_routed_experts=self._compares_routes)
        return replace(request, params=params, hidden_states=self.head_only)

    def _read(self, request: Request, json_answer: JsonAnswer) -> Generated:
        """Parse one answer, and refuse it if a part is missing, which would else go unchecked."""
        answer = parse_answer(request.prompt, json_answer, stamped=not self.is_stock)
        rollout = answer.rollout
        if not rollout.tokens:
            raise PreconditionError("the sampler answered a request with no token")
        if answer.output_ids is not None and len(answer.output_ids) != len(rollout.tokens):
            raise PreconditionError(
                f"the sampler gave {len(rollout.tokens)} logprobs for {len(answer.output_ids)} output_ids"
            )
        if request.score_prompt and len(answer.prompt_logprobs) != len(request.prompt) - 1:
            raise PreconditionError(
                f"the sampler gave {len(answer.prompt_logprobs)} logprobs for a prompt of {len(request.prompt)} tokens"
            )
        if self._compares_routes and rollout.routed_experts is None:
            raise PreconditionError("the sampler was asked for routed_experts, and gave none")
        return answer

    def _rollouts(self, request: Request, answer: Generated) -> list[Rollout]:
        """Return each rollout that a user could read from this answer. A sound build gives them all the same bits."""
        asked = self._conventions.applied(request.params) if self._conventions else request.params
        asked = with_suppressed_tokens(asked, answer)
        as_asked = replace(answer.rollout, sampling=asked)
        rollouts = []
        if request.score_prompt:
            rollouts.append(_prompt_as_rollout(request, answer))
        rollouts.append(as_asked)
        if normalised_settings(asked) != normalised_settings(answer.rollout.sampling) and not self.is_stock:
            rollouts.append(answer.rollout)  # with the settings that the sampler reports
        if answer.output_ids is not None and answer.output_ids != as_asked.tokens:
            rollouts.append(replace(as_asked, tokens=answer.output_ids))
        return rollouts

    def _is_fault(self, rollout: Rollout, verdict: Verdict) -> bool:
        if self.is_stock:  # its bits are expected to differ
            return not has_finite_logprobs(rollout) or bool(self.impossibility(rollout))
        return verdict.outcome not in _NO_FAULT

    async def _judge(self, trial: Trial, answers: dict[int, Generated], adapter: str) -> list[Case]:
        """Replay the answers to some of the trial's requests, by their indices, which all have this adapter."""
        indices = []
        rollouts = []
        for index, answer in answers.items():
            for rollout in self._rollouts(trial.requests[index], answer):
                indices.append(index)
                rollouts.append(rollout)
        replays = await self.replay(rollouts, adapter)
        return [
            Case(
                trial=trial,
                index=index,
                answer=answers[index],
                rollout=rollout,
                replayed=replayed,
                failed=self._is_fault(rollout, replayed.verdict),
            )
            for index, rollout, replayed in zip(indices, rollouts, replays, strict=True)
        ]
