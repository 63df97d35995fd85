"""Checks a caller's datum, and turns it into the tensors that `worker.packing` describes."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.errors import InvalidInputError
from samebits.head import edited_outputs
from samebits.head.sampling import Sampling
from samebits.layers import routing_replay
from samebits.layers.routing_replay import RoutingShape
from samebits.serving import checks
from samebits.serving.ranks import Tensors
from samebits_client import SamplingParams, TokenMasks
from samebits_client.data import FLOAT_FIELDS, IGNORED
from samebits_client.token_masks import NO_MASK, expand_bitmask
from trainer_service.objectives.losses import Loss
from trainer_service.sessions import alternatives
from trainer_service.sessions.records import Datum, HiddenStates, RecordedSupport, SampledSpan

_BF16_BYTES = 2


@dataclass(frozen=True)
class Limits:
    """What a datum must fit."""

    vocabulary: int
    context: int
    teacher_width: int  # the hidden size of the teacher that the loss names
    routing: RoutingShape | None = None


class _RowSampling(NamedTuple):
    """How each target of a datum is scored."""

    settings: NDArray[np.float64]  # [tokens, 4], each row a `Sampling.row`
    in_span: NDArray[np.bool_]  # [tokens]
    support_sizes: NDArray[np.int64]  # [tokens]
    support_tokens: NDArray[np.int64]  # [sum of the sizes]


def to_tensors(datum: Datum, loss: Loss, limits: Limits) -> Tensors:
    """Return the tensors that this loss needs of the datum, or raise an `InvalidInputError` that names the field."""
    count = len(datum.input_tokens)
    checks.length("input_tokens", count, 1, limits.context)
    alternative_tensors = alternatives.none(loss)
    targets_are_tokens = len(datum.target_tokens) > 0 and not datum.targets_per_token  # of the sequence itself
    if datum.targets_per_token:
        datum, alternative_tensors = alternatives.split_matrix_targets(datum, loss, limits.vocabulary)
    given_targets = datum.target_tokens
    if loss.objective.critic and not len(given_targets):
        given_targets = [0] * count
    _check_length("target_tokens", given_targets, count)
    inputs = checks.token_ids("input_tokens", datum.input_tokens, limits.vocabulary)
    targets = checks.token_ids("target_tokens", given_targets, limits.vocabulary, also=IGNORED)
    sampling = _row_sampling(datum.sampled_spans, count, limits.vocabulary)
    sampled_targets = targets if targets_are_tokens else np.full(count, IGNORED)
    _check_first_tokens(datum.sampled_spans, inputs=inputs, targets=sampled_targets)
    fields = _float_fields(datum, loss)

    if not len(datum.fields.get("logprobs", ())):
        sampled = np.zeros(count, dtype=bool)
    elif datum.sampled_spans:
        sampled = sampling.in_span
    else:  # Then only zeros tell padding from a sampler's logprobs.
        sampled = (fields["logprobs"] != 0) & (fields["weights"] != 0)
    if loss.objective.centered:
        has_gradient = (targets != IGNORED) & (fields["weights"] != 0) & (fields["advantages"] != 0)
        alternative_tensors = alternatives.from_top_logprobs(
            datum.sampled_spans, has_gradient=has_gradient, vocabulary=limits.vocabulary
        )
    if "sequence_ratio_mask" in loss.objective.optional_fields and "sequence_ratio_mask" not in fields:
        fields["sequence_ratio_mask"] = (sampled | (fields["advantages"] != 0)).astype(np.float32)

    arrays: dict[str, NDArray[Any]] = {
        "lengths": np.array([count]),
        "input_tokens": inputs,
        "target_tokens": targets,
        **fields,
        "sampled": sampled & (targets != IGNORED),
        "sampling": sampling.settings,
        "kept_sizes": sampling.support_sizes,
        "kept_tokens": sampling.support_tokens,
        "routed_experts": np.zeros((0, 0, 0), dtype=np.int16),
    }
    if datum.routed_experts is not None:
        arrays["routed_experts"] = routing_replay.checked(datum.routed_experts, count, limits.routing)
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()} | alternative_tensors
    tensors |= _edits(datum.sampled_spans, inputs)
    if "teacher_hidden_states" in loss.fields:
        tensors["teacher_hidden_states"] = _hidden_states(datum.teacher_hidden_states, count, limits.teacher_width)
    return tensors


def target_logprobs(datum: Tensors, outputs: Tensors) -> NDArray[np.float32]:
    """Pick out of a datum's outputs the logprobs of its targets: [tokens], or [tokens, k] if it had such targets."""
    if "alternative_logprobs" not in outputs or not len(datum["alternative_tokens"]):
        return outputs["logprobs"].numpy()
    width = datum["alternative_tokens"].shape[1]  # Others in its micro-batch may have had more.
    return outputs["alternative_logprobs"].numpy()[:, :width]


def _check_length(name: str, values: Sized, count: int) -> None:
    if len(values) != count:
        raise InvalidInputError(f"{name} has {len(values)} values, but input_tokens has {count}")


def _float_fields(datum: Datum, loss: Loss) -> dict[str, NDArray[np.float32]]:
    """Check all the given fields. Return the weights, the sampler's logprobs and the fields that the loss reads."""
    for name in datum.fields:
        if name not in FLOAT_FIELDS:
            raise InvalidInputError(f"unknown field '{name}'; the valid ones are {', '.join(FLOAT_FIELDS)}")
    count = len(datum.input_tokens)
    fields = {"weights": np.ones(count, dtype=np.float32), "logprobs": np.zeros(count, dtype=np.float32)}
    needed = loss.fields
    for name in FLOAT_FIELDS:
        values = datum.fields.get(name, ())
        if len(values):
            _check_length(name, values, count)
            array = checks.finite(name, values)
            if name in fields or name in needed or name in loss.objective.optional_fields:
                fields[name] = array
        elif name in needed:
            raise InvalidInputError(f"{name} is missing; with these options {loss.name} needs {', '.join(needed)}")
    return fields


def _row_sampling(spans: Sequence[SampledSpan], count: int, vocabulary: int) -> _RowSampling:
    """Spread the spans' settings over their targets. The other targets are scored at temperature 1, unfiltered."""
    unfiltered = Sampling().row
    settings = np.tile(unfiltered, (count, 1))
    in_span = np.zeros(count, dtype=bool)
    support_sizes = np.zeros(count, dtype=np.int64)
    support_tokens: list[NDArray[np.int64]] = [np.zeros(0, dtype=np.int64)]
    has_large_support = np.zeros(count, dtype=bool)
    previous_end = 0
    for index, span in enumerate(spans):
        with checks.naming(f"sampled_spans[{index}]"):
            if not previous_end <= span.start <= span.end <= count:
                raise InvalidInputError(
                    f"[{span.start}, {span.end}) must lie in order within [{previous_end}, {count})"
                )
            previous_end = span.end
            rows = slice(span.start, span.end)
            settings[rows] = checks.sampling(span.sampling).row
            checks.recorded_edits(span.sampling, vocabulary)
            in_span[rows] = True
            targets = span.end - span.start
            checks.allowed_tokens(span.allowed_tokens, span.sampling, tokens=targets, vocabulary=vocabulary)
            if span.large_supports is not None:
                checks.token_masks("large_kept_sets", span.large_supports, tokens=targets, vocabulary=vocabulary)
                _check_large_supports_are_allowed(span.large_supports, span.sampling, vocabulary)
                has_large_support[rows] = np.array(span.large_supports.indices) != NO_MASK
            if span.support is not None:
                _check_support_sizes(span.support, targets=targets)
                support_sizes[rows] = np.array(span.support.sizes, dtype=np.int64)
                support_tokens.append(checks.token_ids("kept_sets.tokens", span.support.tokens, vocabulary))
                _check_support_is_allowed(span.support, span.sampling)
    # A recorded support takes the place of top-k, top-p and min-p. The temperature, in column 0, still applies.
    settings[(support_sizes > 0) | has_large_support, 1:] = unfiltered[1:]
    return _RowSampling(
        settings=settings, in_span=in_span, support_sizes=support_sizes, support_tokens=np.concatenate(support_tokens)
    )


def _check_support_sizes(support: RecordedSupport, targets: int) -> None:
    total = int(np.sum(support.sizes, dtype=np.int64))
    if len(support.sizes) != targets or total != len(support.tokens):
        found = f"{len(support.sizes)} sizes that add up to {total}, and {len(support.tokens)} tokens"
        raise InvalidInputError(f"kept_sets has {found}, for {targets} targets")


def _check_support_is_allowed(support: RecordedSupport, params: SamplingParams) -> None:
    """No sampler records a token that it held back. A support of only such tokens would have no distribution."""
    if not params.min_new_tokens:
        return
    early_entries = int(np.sum(support.sizes[: params.min_new_tokens], dtype=np.int64))
    held_back = np.intersect1d(support.tokens[:early_entries], params.suppressed_token_ids)
    if len(held_back):
        raise InvalidInputError(f"kept_sets has the token {held_back[0]} where min_new_tokens held it back")


def _check_large_supports_are_allowed(supports: TokenMasks, params: SamplingParams, vocabulary: int) -> None:
    suppressed = np.array(params.suppressed_token_ids, dtype=np.int64)
    for index in set(supports.indices[: params.min_new_tokens]) - {NO_MASK}:
        is_kept = np.unpackbits(expand_bitmask(supports.masks[index], vocabulary), bitorder="little")
        held_back = suppressed[is_kept[suppressed] == 1]
        if len(held_back):
            raise InvalidInputError(f"large_kept_sets has the token {held_back[0]} where min_new_tokens held it back")


def _check_first_tokens(spans: Sequence[SampledSpan], *, inputs: NDArray[np.int64], targets: NDArray[np.int64]) -> None:
    """Penalties count from a span's start, so one that lost its rollout's first tokens would be scored wrongly."""
    for index, span in enumerate(spans):
        expected = list(span.first_tokens[: span.end - span.start])
        if not expected:
            continue
        found = [*inputs[span.start + 1 : span.end][: len(expected)].tolist(), int(targets[span.end - 1])]
        if any(token not in (wanted, IGNORED) for token, wanted in zip(found, expected, strict=False)):
            raise InvalidInputError(
                f"sampled_spans[{index}] begins with the tokens {found[: len(expected)]}, but its rollout began with "
                f"{expected}. Penalties and min_new_tokens count from a span's start, so keep the span whole, and give "
                "weight 0 to the tokens that should not count"
            )


def _masks(span: SampledSpan) -> TokenMasks | None:
    """Return the mask that each target is scored within. A recorded support takes the place of the grammar's."""
    if not (span.allowed_tokens or span.large_supports):
        return None

    def mask_at(position: int) -> bytes | None:
        if span.support is not None and span.support.sizes[position]:
            return None
        support = span.large_supports.mask(position) if span.large_supports else None
        return support or (span.allowed_tokens.mask(position) if span.allowed_tokens else None)

    return TokenMasks.from_masks(mask_at(position) for position in range(span.end - span.start))


def _edits(spans: Sequence[SampledSpan], inputs: NDArray[np.int64]) -> Tensors:
    """Return the tensors of the spans' logit edits and masks, or none if they have none.

    A span's output is read from the inputs, since a caller may have masked some of its targets.
    """
    edited_spans = [
        span
        for span in spans
        if (span.sampling.edits or span.allowed_tokens or span.large_supports) and span.start < span.end
    ]
    if not edited_spans:
        return {}
    is_edited = np.zeros(len(inputs), dtype=bool)
    outputs = []
    for span in edited_spans:
        is_edited[span.start : span.end] = True
        # The last token need not be an input, and no row counts it.
        tokens = np.append(inputs[span.start + 1 : span.end], IGNORED)
        outputs.append(edited_outputs.Output(span.sampling, tokens, masks=_masks(span)))
    return edited_outputs.to_tensors(outputs, is_edited)


def _hidden_states(given: HiddenStates, count: int, width: int) -> Tensor:
    """Return a teacher's hidden states as bf16 [count, width]."""
    if given.width != width or len(given.bfloat16) != count * width * _BF16_BYTES:
        found = f"{len(given.bfloat16) // _BF16_BYTES} values in rows of {given.width}"
        raise InvalidInputError(
            f"teacher_hidden_states has {found}, but the teacher's head needs {count} rows of {width}"
        )
    states = torch.frombuffer(bytearray(given.bfloat16), dtype=torch.bfloat16).view(count, width)
    if not states.isfinite().all():
        raise InvalidInputError("teacher_hidden_states holds NaN or infinity")
    return states
