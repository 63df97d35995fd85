"""Tells a real mismatch from an expected one, by the program and the adapter that sampled each token.

A sampled token is of one of three kinds:

    other program  another base model or arithmetic drew it
    stale          our program drew it, with weights that the session no longer has
    fresh          our program drew it with the session's present weights, so its logprob must have the same bits

A front end may leave it open which of these a datum without spans is. Its tokens are then *uncited*.

A token's *staleness* is the number of optimizer steps that the session has taken since the weights that drew it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from samebits.program import Program
from samebits.serving.ranks import Tensors
from samebits_client import Fingerprint
from trainer_service.sessions.records import Datum, SampledSpan

_UNKNOWN = -1  # as a staleness


@dataclass(frozen=True, kw_only=True)
class Present:
    """A session's present weights, which samples are compared with."""

    adapters: Collection[str] = ()  # the digests that are known to give these weights' bits
    step: int = 0
    step_of: Callable[[str], int | None] = lambda digest: None  # at which an adapter was published, if that is known

    def finds_stale(self, span: SampledSpan) -> bool:
        """Tell whether a span is stale. One that names neither an adapter nor a step is taken to be fresh."""
        if span.adapter_digest is not None:
            return span.adapter_digest not in self.adapters
        return span.step is not None and span.step != self.step

    def staleness(self, span: SampledSpan) -> int:
        """Return a span's staleness. It is unknown if the span's weights cannot be earlier ones of this session."""
        if span.adapter_digest is None and span.step is None:
            return _UNKNOWN
        if not self.finds_stale(span):
            return 0
        step = span.step
        if step is None and span.adapter_digest is not None:
            step = self.step_of(span.adapter_digest)
        return self.step - step if step is not None and step < self.step else _UNKNOWN


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Which of a datum's targets cannot be expected to have the session's bits. No target is in both masks."""

    other_program: NDArray[np.bool_]  # [tokens]
    stale: NDArray[np.bool_]  # [tokens]
    staleness: NDArray[np.int64]  # [tokens]; negative outside the spans, and where it is unknown
    datum_staleness: int | None  # the largest of them, if every span's is known
    uncited: bool  # whether none of its tokens is known to be of any kind
    other_fingerprint: Fingerprint | None  # that of the first other program, if there is one

    @staticmethod
    def of(datum: Datum, ours: Fingerprint, present: Present) -> "Provenance":
        """Sort a datum's spans. One that names no program is taken to be of ours."""
        other_program = np.zeros(len(datum.input_tokens), dtype=bool)
        stale = np.zeros_like(other_program)
        staleness = np.full(len(stale), _UNKNOWN)
        other_fingerprint = None
        span_stalenesses = [present.staleness(span) for span in datum.sampled_spans]
        for span, span_staleness in zip(datum.sampled_spans, span_stalenesses, strict=True):
            rows = slice(span.start, span.end)
            staleness[rows] = span_staleness
            if span.fingerprint is not None and span.fingerprint != ours:
                other_program[rows] = True
                other_fingerprint = other_fingerprint or span.fingerprint
            elif present.finds_stale(span):
                stale[rows] = True
        all_are_known = bool(span_stalenesses) and _UNKNOWN not in span_stalenesses
        return Provenance(
            other_program=other_program,
            stale=stale,
            staleness=staleness,
            datum_staleness=max(span_stalenesses) if all_are_known else None,
            uncited=not (datum.sampled_spans or datum.presumed_fresh),
            other_fingerprint=other_fingerprint,
        )

    @property
    def is_surely_fresh(self) -> bool:
        """Whether every span says that the present weights drew it."""
        return self.datum_staleness == 0 and self.other_fingerprint is None


def describe_difference(theirs: Fingerprint, program: Program) -> str:
    """Say how another fingerprint differs from the program's. This may read weights, so keep it off the event loop."""
    return f"its {theirs.differences(program.fingerprint)}{program.legacy_hint(theirs)}"


def describe_program_mismatch(provenances: Sequence[Provenance], program: Program, first_datum: int) -> str:
    """Name the first datum that another program sampled. The text is empty if there is none."""
    for index, provenance in enumerate(provenances, start=first_datum):
        if provenance.other_fingerprint is not None:
            difference = describe_difference(provenance.other_fingerprint, program)
            return f"datum {index} was sampled by another program: {difference}"
    return ""


def count(datum: Tensors, provenance: Provenance, outputs: Tensors) -> dict[str, float]:
    """Count a datum's sampled tokens of each kind, and the fresh ones with other bits. Add up their staleness."""
    sampled = datum["sampled"].numpy()
    fresh = sampled & ~provenance.other_program & ~provenance.stale
    if provenance.uncited:
        fresh[:] = False
    trainer_bits = outputs["logprobs"].numpy().view(np.int32)
    sampler_bits = datum["logprobs"].numpy().view(np.int32)
    masks = {
        "other_program_tokens:sum": sampled & provenance.other_program,
        "stale_tokens:sum": sampled & provenance.stale,
        "fresh_tokens:sum": fresh,
        "differing_fresh_tokens:sum": fresh & (trainer_bits != sampler_bits),
    }
    counts: dict[str, float] = {name: int(mask.sum()) for name, mask in masks.items()}
    if provenance.uncited:
        counts["uncited_tokens:sum"] = int(sampled.sum())
    staleness = provenance.staleness[provenance.staleness != _UNKNOWN]
    if len(staleness):
        counts["staleness:sum"] = int(staleness.sum())
        counts["staleness:count"] = len(staleness)
        counts["staleness:max"] = int(staleness.max())
    return counts
