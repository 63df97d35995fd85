"""From one failed case to its cause, and to the first operation of the model whose output differs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from parity_service.gate import shrinking
from parity_service.gate.bench import (
    NOT_FINITE,
    Bench,
    Case,
    has_finite_logprobs,
    normalised_settings,
    with_suppressed_tokens,
)
from samebits.sampler.generate import Generated
from samebits.sampler.protocol import DIGESTS
from samebits_client import Outcome, Rollout, SamplingParams
from samebits_client.v1 import gate_pb2 as pb

_UNREPEATABLE = "something that did not happen again"

# If a fault needs one of these conditions, the first such names its cause.
_CAUSE_BY_CONDITION = {
    shrinking.RETRACTION: pb.CAUSE_RETRACTION,
    shrinking.WARM_CACHE: pb.CAUSE_STALE_CACHE,
    shrinking.SHARED_BATCH: pb.CAUSE_BATCH_DEPENDENCE,
    shrinking.DRAFTS: pb.CAUSE_SPECULATION,
}

# A suspect explains a mismatch if it comes this close to the sampler's logprobs, and this much closer than replay did.
# Near is enough to name a cause: the mismatch itself was found by bits.
_NEAR_NATS = 1e-3
_TIMES_NEARER = 100

_NO_DIGEST = 0  # at a position for which an operation computed nothing


@dataclass(frozen=True)
class _Explanation:
    cause: "pb.Cause.ValueType"
    summary: str
    operation: str = ""  # the first one whose output differs, if that is known
    operation_position: int | None = None


@dataclass(frozen=True)
class _Suspect:
    """Something that the sampler may have done instead, and the rollout and adapter that would replay it."""

    explanation: _Explanation
    rollout: Rollout
    adapter: str


class Diagnosed(NamedTuple):
    diagnosis: pb.Diagnosis
    smallest_case: Case


def _describe_wrong_weights(reason: str) -> str:
    return f"the sampler serves other weights: {reason}"


def _admitted_fault(bench: Bench, case: Case) -> _Explanation | None:
    """Explain a fault that the sampler's own answer gives away."""
    verdict = case.verdict
    if verdict.outcome is Outcome.PROGRAM_MISMATCH:
        return _Explanation(pb.CAUSE_WRONG_WEIGHTS, _describe_wrong_weights(verdict.reason))
    if verdict.outcome is Outcome.VERSION_MISMATCH:
        return _Explanation(pb.CAUSE_WRONG_ADAPTER, f"the request was {verdict.reason}")
    impossibility = bench.impossibility(case.rollout)
    if impossibility:
        return _Explanation(pb.CAUSE_ARITHMETIC, impossibility)
    if bench.is_stock:  # it has no other way left to fail
        return _Explanation(pb.CAUSE_ARITHMETIC, NOT_FINITE)
    if case.answer.output_ids not in (None, case.answer.rollout.tokens):
        return _Explanation(pb.CAUSE_BIASED_DRAW, "its output_ids are not the tokens that it gives logprobs for")

    asked = normalised_settings(with_suppressed_tokens(case.request.params, case.answer))
    used = normalised_settings(case.answer.rollout.sampling)
    for setting in asked:
        if asked[setting] != used[setting]:
            summary = f"the sampler used {setting} {used[setting]}, and was asked for {asked[setting]}"
            return _Explanation(pb.CAUSE_WRONG_SAMPLING_METADATA, summary)
    return None


def _mistaken_settings(asked: SamplingParams) -> dict[str, SamplingParams]:
    """Return the settings that a faulty sampler may have applied in place of these, by their descriptions."""
    mistakes = {}
    for setting, default in shrinking.DEFAULT_SETTINGS.items():
        if getattr(asked, setting) != default:
            mistakes[f"{setting} left out"] = replace(asked, **{setting: default})
    if asked.temperature not in (0, 1):
        mistakes["the temperature applied twice"] = replace(asked, temperature=asked.temperature**2)
    return mistakes


def _suspects(case: Case, other_adapters: Mapping[str, str]) -> Iterator[_Suspect]:
    rollout = replace(case.rollout, adapter_digest=None)  # so that any adapter may replay it
    for digest, description in other_adapters.items():
        explanation = _Explanation(pb.CAUSE_WRONG_ADAPTER, f"its logprobs are those of {description}")
        yield _Suspect(explanation, rollout, adapter=digest)
    for description, sampling in _mistaken_settings(rollout.sampling).items():
        explanation = _Explanation(pb.CAUSE_WRONG_SAMPLING_METADATA, f"its logprobs are those with {description}")
        lacks_its_grammar = sampling.grammars != rollout.sampling.grammars
        allowed_tokens = None if lacks_its_grammar else rollout.allowed_tokens
        mistaken = replace(rollout, sampling=sampling, allowed_tokens=allowed_tokens)
        yield _Suspect(explanation, mistaken, adapter=case.request.adapter)


def _first_differing_operation(answer: Generated, replay_digests: Mapping[str, Sequence[int]]) -> _Explanation | None:
    """Compare the sampler's digests with replay's, position by position, and at each in the order of the model."""
    forward_passes = []
    for passes_of_one_token in answer.meta[DIGESTS]:
        forward_passes += passes_of_one_token
    rows: list[tuple[int, list[int]]] = []  # a position, and each operation's digest there
    for forward_pass in forward_passes:
        rows += zip(forward_pass["positions"], forward_pass["rows"], strict=True)

    for position, digests in sorted(rows):
        for operation, digest in zip(forward_passes[0]["operations"], digests, strict=True):
            column = replay_digests.get(operation, ())
            expected = column[position] if position < len(column) else _NO_DIGEST
            if _NO_DIGEST not in (digest, expected) and digest != expected:
                summary = f"{operation} is the first operation to differ, at position {position}"
                return _Explanation(pb.CAUSE_ARITHMETIC, summary, operation=operation, operation_position=position)
    return None


def _recorded_supports(rollout: Rollout) -> Iterator[Sequence[int] | None]:
    large = rollout.large_kept_sets
    for position, support in enumerate(rollout.kept_sets or ()):
        yield support or (large.token_ids(position) if large else None)


async def _look_inside(bench: Bench, case: Case) -> _Explanation:
    """Run the case once more, with a digest of each operation's output and with the sampling supports recorded."""
    params = replace(case.request.params, record_kept_sets=True)
    trial = shrinking.with_request(case, replace(case.request, notes=[*case.request.notes, DIGESTS], params=params))
    traced = await shrinking.failed_case(bench, trial, case.index)
    if traced is None:
        summary = "it does not show with digests on, so it lies in CUDA graphs or depends on timing"
        return _Explanation(pb.CAUSE_ARITHMETIC, summary)

    rollout = traced.answer.rollout
    as_asked = replace(rollout, sampling=with_suppressed_tokens(params, traced.answer))
    inspection = await bench.compute(bench.replayer.inspect, as_asked)
    explanation = _first_differing_operation(traced.answer, inspection.digests)
    if explanation:
        return explanation
    for support, replay_size in zip(_recorded_supports(rollout), inspection.support_sizes, strict=False):
        if support and len(support) != replay_size:
            sizes = f"the sampler keeps {len(support)} tokens where replay keeps {replay_size}"
            return _Explanation(pb.CAUSE_HEAD, f"the logits are equal, but {sizes}")
    return _Explanation(pb.CAUSE_HEAD, "every operation is equal, so the fault is in turning logits into logprobs")


async def _investigate(
    bench: Bench, case: Case, *, conditions: Sequence[str], other_adapters: Mapping[str, str]
) -> _Explanation:
    """Explain a fault that the answer does not give away, by the cheapest means that will do."""
    verdict = case.verdict
    if verdict.outcome is Outcome.DRAW_MISMATCH:
        summary = "the logprobs are equal, but the token is not the one that the seed draws"
        return _Explanation(pb.CAUSE_BIASED_DRAW, summary)
    if verdict.outcome is Outcome.ROUTING_MISMATCH:
        summary = f"the logprobs are equal, but it reports other experts at {verdict.first_route}"
        return _Explanation(pb.CAUSE_WRONG_ROUTES, summary)

    near_nats = min(_NEAR_NATS, verdict.max_nats / _TIMES_NEARER)
    for suspect in _suspects(case, other_adapters):
        (replayed,) = await bench.replay([suspect.rollout], suspect.adapter)
        if replayed.verdict.max_nats < near_nats:
            return suspect.explanation

    if _UNREPEATABLE in conditions:
        summary = "a rollout differed, and not when it was sent again, so the fault comes and goes"
        return _Explanation(pb.CAUSE_UNSPECIFIED, summary)
    if bench.head_only:
        summary = "the same hidden states give other logprobs, so the LM head or the sampling differs"
        return _Explanation(pb.CAUSE_HEAD, summary)

    explanation = await _look_inside(bench, case)
    for condition, cause in _CAUSE_BY_CONDITION.items():
        if condition in conditions:
            return replace(explanation, cause=cause)
    return explanation


def _located(probe: str, case: Case) -> pb.Diagnosis:
    """Return the part of a diagnosis that can be read from the case: its conditions and its first differing token."""
    diagnosis = pb.Diagnosis(probe=probe, conditions=shrinking.condition_names(case))
    difference = case.verdict.first_difference
    if difference:
        diagnosis.first_token.CopyFrom(case.verdict.to_proto().first_difference)
        diagnosis.position = len(case.rollout.prompt_ids) + difference.index
    return diagnosis


def wrong_weights(probe: str, reason: str) -> pb.Diagnosis:
    """Return the diagnosis of a sampler whose fingerprint is not replay's."""
    return pb.Diagnosis(probe=probe, cause=pb.CAUSE_WRONG_WEIGHTS, summary=_describe_wrong_weights(reason))


def provisional(probe: str, case: Case, error: str = "") -> pb.Diagnosis:
    """Return the diagnosis that holds until `diagnose` has finished, or after it met this error."""
    diagnosis = _located(probe, case)
    diagnosis.summary = f"the probe {probe} found a {case.verdict.outcome.words}"
    if case.verdict.reason:
        diagnosis.summary += f" ({case.verdict.reason})"
    if error:
        diagnosis.summary += f". Its diagnosis met an error: {error}"
    else:
        diagnosis.summary += ". Its diagnosis did not finish"
    return diagnosis


async def diagnose(
    bench: Bench, case: Case, *, probe: str, alternatives: Callable[[str], Mapping[str, str]]
) -> Diagnosed:
    """Shrink a failed case, and explain it. `alternatives` describes what an adapter may have been mixed up with."""
    is_repeatable = await shrinking.fails_again(bench, case)
    if is_repeatable:
        case = await shrinking.shrink(bench, case)
    diagnosis = _located(probe, case)
    if not is_repeatable:
        diagnosis.conditions.append(_UNREPEATABLE)

    explanation = _admitted_fault(bench, case)
    if explanation is None:
        other_adapters = await bench.compute(alternatives, case.request.adapter)
        explanation = await _investigate(bench, case, conditions=diagnosis.conditions, other_adapters=other_adapters)
        if not has_finite_logprobs(case.rollout):
            explanation = replace(explanation, summary=f"{NOT_FINITE}; {explanation.summary}")

    diagnosis.cause = explanation.cause
    diagnosis.summary = explanation.summary
    if explanation.operation_position is not None:
        diagnosis.operation = explanation.operation
        diagnosis.operation_position = explanation.operation_position
    return Diagnosed(diagnosis, smallest_case=case)
