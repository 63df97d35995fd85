"""Runs a trial on the sampler, and replays what comes back."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from parity_service.gate.target import Conventions, Target, Trial
from parity_service.replay import Replayer
from samebits.serving.sampler_client import Generated, Request
from samebits_client import Outcome, Replayed, Rollout, SamplingParams

T = TypeVar("T")


@dataclass(frozen=True)
class Case:
    """One rollout of one request of a trial. It has the settings that were asked for, whatever the sampler reports."""

    trial: Trial
    index: int
    answer: Generated
    rollout: Rollout
    replayed: Replayed

    @property
    def request(self) -> Request:
        return self.trial.requests[self.index]

    @property
    def failed(self) -> bool:
        return self.replayed.verdict.outcome > Outcome.CANNOT_REPLAY


class Bench:
    """`thread` is where the model may run. With `conventions`, the sampler is a stock one."""

    def __init__(
        self, target: Target, replayer: Replayer, thread: Executor, head_only: bool, conventions: Conventions | None
    ):
        self.target, self.replayer, self.head_only = target, replayer, head_only
        self._thread, self._conventions = thread, conventions
        self._replayed: dict[str, Replayed] = {}  # a good sampler repeats itself, so many rollouts come twice

    async def compute(self, job: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, job, *arguments)

    async def replay(self, rollouts: list[Rollout], adapter: str) -> list[Replayed]:
        keys = [
            repr((rollout, adapter, rollout.routed_experts is None or hash(rollout.routed_experts.tobytes())))
            for rollout in rollouts
        ]
        new = {key: rollout for key, rollout in zip(keys, rollouts, strict=True) if key not in self._replayed}
        self._replayed |= zip(
            new, await self.compute(self.replayer.replay, list(new.values()), adapter, "", self.head_only), strict=True
        )
        return [self._replayed[key] for key in keys]

    def _rollouts(self, request: Request, answer: Generated) -> list[Rollout]:
        asked = self._conventions.applied(request.params) if self._conventions else request.params
        drawn = replace(answer.rollout, sampling=asked)
        if not request.score_prompt:
            return [drawn]
        prompt: dict[str, Any] = {
            "prompt_ids": request.prompt[:1],
            "tokens": request.prompt[1:],
            "logprobs": answer.prompt_logprobs,
            "routed_experts": None,
        }
        return [replace(drawn, **prompt, sampling=SamplingParams(), kept_sets=None), drawn]

    async def run(self, trial: Trial, only: int | None = None) -> list[Case]:
        """The cases of all the trial's requests, or of one."""
        routed = bool(self.target.fingerprint and self.replayer.program.model.routing) and not self.head_only
        asked = [replace(r, params=replace(r.params, return_routed_experts=routed)) for r in trial.requests]
        sent = replace(trial, requests=[replace(r, hidden_states=self.head_only) for r in asked])
        answers, cases = await self.target.run(sent), []
        wanted = [i for i in range(len(answers)) if only in (None, i)]
        for adapter in dict.fromkeys(trial.requests[i].adapter for i in wanted):
            pairs = [
                (i, r)
                for i in wanted
                if trial.requests[i].adapter == adapter
                for r in self._rollouts(trial.requests[i], answers[i])
            ]
            replayed = await self.replay([rollout for _, rollout in pairs], adapter)
            cases += [
                Case(trial, i, answers[i], rollout, again) for (i, rollout), again in zip(pairs, replayed, strict=True)
            ]
        if trial.rescore:
            for request, answer in zip(trial.requests, answers, strict=True):
                whole = [*request.prompt, *answer.rollout.tokens]
                cases += await self.run(
                    Trial(
                        [
                            replace(
                                request, prompt=whole, params=replace(request.params, max_tokens=1), score_prompt=True
                            )
                        ]
                    )
                )
        return cases
