"""Remembers the logprobs that this process has received under a temperature, a filter or a logit edit.

A datum that is built by hand does not say how its tokens were sampled, and its numbers cannot tell a filter from stale
weights. But its logprobs are copies of a rollout's, and a few float32 values in a row identify that rollout.
"""

import reprlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samebits_client.sampling_params import SamplingParams

_MAX_ROLLOUTS = 16384  # about 10 MB
_RUN_LENGTH = 8  # logprobs that are kept of each rollout


@dataclass(frozen=True)
class _Run:
    logprobs: list[float]
    settings: str


@dataclass(frozen=True)
class Match:
    """Logprobs in a datum that are those of a remembered rollout.

    Attributes:
        positions: Where they are in the datum.
        settings: The rollout's temperature, filters and logit edits, in words.
        key: What the rollout is remembered under.
    """

    positions: slice
    settings: str
    key: tuple[int, float]


_lock = threading.Lock()
_runs: OrderedDict[tuple[int, float], _Run] = OrderedDict()  # by their first token and its logprob, oldest first


def remember(
    tokens: Sequence[int], logprobs: Sequence[float] | None, sampling: SamplingParams, *, has_grammar: bool = False
) -> None:
    """Note a rollout, unless it was drawn at temperature 1 with no filter, logit edit or grammar.

    Args:
        tokens: Its sampled tokens.
        logprobs: Their logprobs.
        sampling: Its settings.
        has_grammar: Whether it was drawn under a grammar.
    """
    settings = _describe(sampling)
    if has_grammar:
        settings = f"{settings} and a grammar" if settings else "a grammar"
    if not settings or not logprobs:
        return
    # A support of one token gives logprob 0, which is also what a datum's prompt is padded with.
    start = next((position for position, logprob in enumerate(logprobs) if logprob != 0), None)
    if start is None:
        return
    run = np.array(logprobs[start : start + _RUN_LENGTH], dtype=np.float32).tolist()
    with _lock:
        _runs[tokens[start], run[0]] = _Run(run, settings)
        if len(_runs) > _MAX_ROLLOUTS:
            _runs.popitem(last=False)


def find(targets: Sequence[int], logprobs: Sequence[float]) -> Match | None:
    """Look for a remembered rollout in a datum.

    Args:
        targets: The datum's target tokens.
        logprobs: Its float32 logprobs, as they are sent.

    Returns:
        The first match, or None.
    """
    if not _runs:
        return None
    for start, key in enumerate(zip(targets, logprobs, strict=False)):
        run = _runs.get(key)
        if run is None:
            continue
        positions = slice(start, start + len(run.logprobs))
        found = list(logprobs[positions])  # fewer, if the datum was cut short
        if found == run.logprobs[: len(found)]:
            return Match(positions, run.settings, key)
    return None


def forget(match: Match) -> None:
    """Forget a rollout, whose settings turned out to change none of its logprobs.

    Args:
        match: What `find` gave.
    """
    with _lock:
        _runs.pop(match.key, None)


def _describe(sampling: SamplingParams) -> str:
    """Name the settings that change logprobs, such as "temperature=0.7, top_p=0.9"."""
    changes = {
        "temperature": sampling.temperature != 1,
        "top_k": sampling.top_k > 0,
        "top_p": sampling.top_p < 1,
        "min_p": sampling.min_p > 0,
    }
    settings = [f"{name}={getattr(sampling, name)}" for name, is_changed in changes.items() if is_changed]
    edits = [f"{name}={reprlib.repr(value)}" for name, value in sampling.edits.items()]  # a bias may be long
    return ", ".join(settings + edits)
