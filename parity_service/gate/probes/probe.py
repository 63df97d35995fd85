"""What a probe is, and the seeded requests that probes are made of."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from parity_service.gate.target import Trial
from samebits.sampler.generate import Generated, Request
from samebits.sampler.protocol import TRACE
from samebits_client import SamplingParams

_SEED_BITS = 53  # so that a reproduction's seed survives tools that keep numbers as float64


class Evidence(NamedTuple):
    """Whether a probe's condition happened. Equal bits prove nothing about a condition that did not."""

    happened: bool
    seen: str  # in words, for the report


EvidenceCheck = Callable[[Sequence[Generated]], Evidence]


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Trials that put the sampler in one condition, under which its bits must equal replay's."""

    name: str
    description: str
    trials: Sequence[Trial]
    evidence: EvidenceCheck | None = None  # None if sending the requests is enough to make the condition happen
    applies: bool = True  # False for a feature that the sampler does not have; then it is listed only if asked for
    obstacle: str = ""  # why it cannot run
    needs_layers: bool = False  # it tells nothing about the LM head alone
    fallback: "Probe | None" = None  # another way to the condition, if that does not happen
    held_adapters: Sequence[str] = ()  # loaded once for all its trials, and not for each
    not_covered: Sequence[str] = ()  # where it stops short, and why


class TracedStep(NamedTuple):
    """What the plugin reports about the batch in which it drew one token."""

    batch_size: int
    adapters: int  # how many different ones the batch had; the base model counts as one
    forward_passes: int  # of this request so far


def traced_steps(answer: Generated) -> list[TracedStep]:
    """Return a step for each of the answer's tokens: the first from prefill, and the others from decode."""
    return [TracedStep._make(step) for step in answer.meta.get(TRACE) or []]


def at_least(needed: int, what: str, measure: Callable[[Generated], int]) -> EvidenceCheck:
    """Return the check that `measure` reaches `needed` for some answer. `what` names the thing that it counts."""

    def check(answers: Sequence[Generated]) -> Evidence:
        most = max(measure(answer) for answer in answers)
        return Evidence(happened=most >= needed, seen=f"up to {most} {what}")

    return check


def each_alone(requests: Iterable[Request]) -> list[Trial]:
    """Return a trial for each request, so that none shares a batch."""
    return [Trial([request]) for request in requests]


class RequestMaker:
    """Makes requests with random prompts and seeds.

    All come from one stream of random numbers, so a run's requests depend on the order in which they are made.
    """

    def __init__(self, seed: int, vocabulary: int) -> None:
        self._random = random.Random(seed)
        self._vocabulary = vocabulary

    def tokens(self, count: int) -> list[int]:
        """Return this many random token ids."""
        return [self._random.randrange(self._vocabulary) for _ in range(count)]

    def request(
        self,
        *,
        prompt: int | Sequence[int] = 12,
        output: int = 8,
        adapter: str = "",
        ignore_eos: bool = True,
        **settings: Any,
    ) -> Request:
        """Return a request for `output` tokens. `prompt` is its token ids, or how many random ones it should have."""
        seed = self._random.getrandbits(_SEED_BITS)
        params = SamplingParams(max_tokens=output, seed=seed, ignore_eos=ignore_eos, **settings)
        prompt_ids = self.tokens(prompt) if isinstance(prompt, int) else prompt
        return Request(prompt_ids, params, adapter)
