"""Turns datum messages into records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from samebits.errors import InvalidInputError
from samebits.serving import checks
from samebits_client import Fingerprint, SamplingParams, TokenMasks, TopLogprobs
from samebits_client.data import FLOAT_FIELDS
from samebits_client.experts import experts_from_proto
from samebits_client.v1 import trainer_pb2 as pb
from trainer_service.sessions.records import Datum, HiddenStates, RecordedSupport, SampledSpan


@dataclass(frozen=True)
class LazyDatums:
    """A request's datums, converted as they are read. So a large request never holds up the event loop."""

    messages: Sequence[pb.Datum]
    first_datum: int  # the index that an error gives the first of them

    def __iter__(self) -> Iterator[Datum]:
        for index, message in enumerate(self.messages, start=self.first_datum):
            with checks.naming(f"datum {index}"):
                datum = datum_from_proto(message)
            yield datum


def datum_from_proto(message: pb.Datum) -> Datum:
    """Convert a datum. The record reads its per-token values from the message, without a copy."""
    try:
        routed_experts = experts_from_proto(message.routed_experts) if message.HasField("routed_experts") else None
        spans = [_span_from_proto(span) for span in message.sampled_spans]
    except ValueError as error:
        raise InvalidInputError(str(error)) from error
    hidden_states = message.teacher_hidden_states
    return Datum(
        input_tokens=message.input_tokens,
        target_tokens=message.target_tokens,
        fields={name: getattr(message, name) for name in FLOAT_FIELDS},
        sampled_spans=spans,
        teacher_hidden_states=HiddenStates(width=hidden_states.width, bfloat16=hidden_states.bfloat16),
        routed_experts=routed_experts,
        targets_per_token=message.targets_per_token,
    )


def _span_from_proto(message: pb.SampledSpan) -> SampledSpan:
    support = None
    if message.HasField("kept_sets"):
        support = RecordedSupport(sizes=message.kept_sets.sizes, tokens=message.kept_sets.tokens)
    return SampledSpan(
        start=message.start,
        end=message.end,
        sampling=SamplingParams.from_proto(message.sampling),
        support=support,
        adapter_digest=message.adapter_digest if message.HasField("adapter_digest") else None,
        fingerprint=Fingerprint.from_proto(message.fingerprint) if message.HasField("fingerprint") else None,
        top_logprobs=TopLogprobs.from_proto(message.top_logprobs) if message.HasField("top_logprobs") else None,
        step=message.step if message.HasField("step") else None,
        allowed_tokens=TokenMasks.from_proto(message.allowed_tokens) if message.HasField("allowed_tokens") else None,
        large_supports=TokenMasks.from_proto(message.large_kept_sets) if message.HasField("large_kept_sets") else None,
        first_tokens=message.first_tokens,
    )
