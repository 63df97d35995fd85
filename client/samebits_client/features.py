"""The fields that an older server would ignore in silence. The SDK sends them only to a server that lists them."""

from collections.abc import Iterable

from samebits_client.sampling_params import GRAMMARS, SamplingParams
from samebits_client.v1 import sampling_pb2, trainer_pb2, types_pb2

LOGIT_EDITS = "logit_edits"
GRAMMAR_REQUESTS = "grammars"
TOKEN_MASKS = "token_masks"

FEATURES = {
    LOGIT_EDITS: "penalties, logit_bias and min_new_tokens",
    GRAMMAR_REQUESTS: "json_schema, regex, ebnf and structural_tag",
    TOKEN_MASKS: "a rollout's allowed_tokens and large_kept_sets",
}
"""Each feature of this release, with its fields as an error names them."""


def needed_by_request(request: sampling_pb2.SampleRequest) -> set[str]:
    """Say what a server must know to sample as asked.

    Args:
        request: The request.

    Returns:
        The features.
    """
    needed = {GRAMMAR_REQUESTS} if any(getattr(request, name) for name in GRAMMARS) else set()
    if SamplingParams.from_proto(request.sampling).edits:
        needed.add(LOGIT_EDITS)
    return needed


def needed_by_samples(samples: Iterable[types_pb2.Rollout | trainer_pb2.SampledSpan]) -> set[str]:
    """Say what a server must know to score tokens as they were drawn.

    Args:
        samples: Rollouts, or the spans of datums.

    Returns:
        The features.
    """
    needed = set()
    for sample in samples:
        if LOGIT_EDITS not in needed and SamplingParams.from_proto(sample.sampling).edits:
            needed.add(LOGIT_EDITS)
        if sample.HasField("allowed_tokens") or sample.HasField("large_kept_sets"):
            needed.add(TOKEN_MASKS)
    return needed
