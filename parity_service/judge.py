"""From recorded and replayed logprobs to a verdict."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits_client import Difference, Outcome, Rollout, RouteDifference, Verdict


def _steps(values: NDArray[np.float32]) -> NDArray[np.int64]:
    """Each float32's place among all of them, with -0 one step below +0."""
    bits = values.view(np.int32).astype(np.int64)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _rounding(recorded: NDArray[np.float32], replayed: NDArray[np.float32]) -> str:
    """How the replayed logprobs turn into the recorded ones, if a usual way of saving numbers does that."""
    values, bits = replayed.tolist(), replayed.view(np.uint32)
    ways = {f"{n} decimals": f".{n}f" for n in range(10)} | {f"{n} digits": f".{n}g" for n in range(1, 9)}
    for name, spec in ways.items():
        if all(np.float32(format(value, spec)) == kept for value, kept in zip(values, recorded, strict=True)):
            return name
    halves: dict[str, Any] = {
        "float16": replayed.astype(np.float16),
        "bfloat16": ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32),
    }
    return next((name for name, rounded in halves.items() if np.array_equal(rounded, recorded)), "")


def compare(rollout: Rollout, replayed: Sequence[float], drawn: Sequence[int] | None, greedy: bool) -> Verdict:
    if rollout.logprobs is None or not rollout.tokens:
        return Verdict(Outcome.NO_EVIDENCE, "no token has a logprob to compare", rollouts=1)
    theirs, ours = np.array(rollout.logprobs, np.float32), np.array(replayed, np.float32)
    ulps = abs(_steps(ours) - _steps(theirs))
    gap = np.zeros(len(ours))
    np.subtract(ours, theirs, out=gap, where=ulps > 0, dtype=np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        k3 = np.where(np.isinf(gap), np.inf, np.expm1(gap) - gap)
    redrawn = np.zeros(len(ours), bool) if drawn is None else np.array(drawn) != np.array(rollout.tokens)

    first, outcome, reason = None, Outcome.PARITY, ""
    if len(wrong := np.flatnonzero((ulps > 0) | redrawn)):
        i = int(wrong[0])
        first = Difference(
            0, i, rollout.tokens[i], float(theirs[i]), float(ours[i]), None if drawn is None else drawn[i]
        )
        outcome = Outcome.NUMERICAL_MISMATCH if ulps.any() else Outcome.DRAW_MISMATCH
        # One value that is a few steps off can pass for a rounded one by chance.
        if not redrawn.any() and (len(wrong) > 2 or ulps.max() > 64) and (way := _rounding(theirs, ours)):
            outcome, reason = (
                Outcome.ROUNDED_LOGPROBS,
                f"the logprobs were rounded to {way} when they were saved; save all their digits",
            )
    elif greedy:
        outcome, reason = Outcome.NO_EVIDENCE, "a greedy token's logprob is always 0; the choice of tokens was right"
    return Verdict(
        outcome,
        reason,
        rollouts=1,
        tokens_compared=len(ours),
        tokens_differing=int((ulps > 0).sum()),
        greedy_tokens=len(ours) * greedy,
        draws_checked=len(drawn or ()),
        draws_differing=int(redrawn.sum()),
        max_ulps=int(ulps.max()),
        max_nats=float(abs(gap).max()),
        k3=float(k3.mean()),
        first_difference=first,
    )


def with_routes(verdict: Verdict, recorded: NDArray[Any], replayed: NDArray[Any], layers: Sequence[int]) -> Verdict:
    """Add the comparison of the experts in these layers. Both have their ids in rising order."""
    wrong, first = (recorded != replayed).any(2)[:, layers], None
    if wrong.any():
        position, place = divmod(int(wrong.argmax()), len(layers))
        first = RouteDifference(
            0, position, layers[place], *(x[position, layers[place]].tolist() for x in (recorded, replayed))
        )
        if verdict.outcome < Outcome.ROUTING_MISMATCH:
            verdict = replace(verdict, outcome=Outcome.ROUTING_MISMATCH, reason="")
    return replace(verdict, routes_compared=wrong.size, routes_differing=int(wrong.sum()), first_route=first)
