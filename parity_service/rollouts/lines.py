"""One line of a rollouts file: its schema, and the `Rollout` that it describes."""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field, StrictFloat, StrictStr, ValidationInfo

from parity_service.rollouts import sampling_fields
from parity_service.rollouts.validation import Int32, JsonModel, JsonObject, missing_field, quoted, validate
from samebits.errors import InvalidInputError, UnsupportedError
from samebits_client import Fingerprint, Rollout, TokenMasks
from samebits_client.experts import experts_from_json
from samebits_client.rollout_json import JSON_MINUS_INFINITY, check_version, masks_from_json


def _check_before_reading_ids(value: object, info: ValidationInfo) -> object:
    """Explain a common mistake, and refuse an overlong list before it is copied. The context has each field's limit."""
    name = info.field_name
    if isinstance(value, dict):
        raise ValueError(f'{name} must be a list, not an object; pandas writes rows with orient="records"')
    limit = (info.context or {}).get(name)
    if isinstance(value, list) and limit is not None and len(value) > limit:
        raise ValueError(f"{name} has {len(value)} tokens, more than the context length of {limit}")
    return value


def _spelled_non_finite(value: Any) -> object:
    """JSON has no NaN and no infinity, so writers put null or a string in their place."""
    if value is None:
        return math.nan
    if value in ("NaN", "Infinity", "-Infinity"):
        return float(value)
    return value


def _lowest_as_minus_infinity(logprob: float) -> float:
    """SGLang and the SDK write the lowest float32 for minus infinity."""
    return -math.inf if logprob <= JSON_MINUS_INFINITY else logprob


def _hidden_states_array(rows: object) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):
            return np.array(rows, np.float32, ndmin=2)
    except (ValueError, TypeError, OverflowError):
        raise ValueError("hidden_states must be rows of numbers, all equally long") from None


_TokenIds = Annotated[list[Int32], Field(fail_fast=True), BeforeValidator(_check_before_reading_ids)]
_Logprob = Annotated[StrictFloat, BeforeValidator(_spelled_non_finite), AfterValidator(_lowest_as_minus_infinity)]


class _Fingerprint(JsonModel):
    arithmetic_version: Int32
    accumulator: StrictStr
    family: StrictStr
    weights_digest: StrictStr

    def to_fingerprint(self) -> Fingerprint:
        return Fingerprint(
            arithmetic_version=abs(self.arithmetic_version),  # the proto's field is unsigned
            accumulator=self.accumulator,
            family=self.family,
            weights_digest=self.weights_digest,
        )


class _Line(JsonModel):
    """The fields that both `score` and `verify` read. `sampling_fields` finds the settings, which have no one place."""

    prompt_ids: _TokenIds
    output_ids: _TokenIds
    fingerprint: _Fingerprint | None = None
    adapter_digest: StrictStr | None = None
    hidden_states: Annotated[np.ndarray, BeforeValidator(_hidden_states_array)] | None = None
    routed_experts: Annotated[np.ndarray, BeforeValidator(experts_from_json)] | None = None


class _Logprobs(JsonModel):
    """The field that only `verify` reads."""

    logprobs: Annotated[list[_Logprob], Field(fail_fast=True)] | None = None


def _logprobs(fields: JsonObject, token_count: int) -> list[float]:
    logprobs = validate(_Logprobs, fields).logprobs
    if logprobs is None and token_count:
        raise missing_field("logprobs", fields)
    return logprobs or []


def _allowed_tokens(fields: JsonObject, grammar: str | None, token_count: int) -> TokenMasks | None:
    """Read the record of what a grammar allowed. A line whose settings name a `grammar` must have one."""
    try:
        record = masks_from_json("allowed_tokens", fields.get("allowed_tokens"))
    except ValueError as error:
        raise InvalidInputError(str(error)) from None
    if record is None and grammar and token_count:
        raise UnsupportedError(
            f"{grammar} can be replayed only with allowed_tokens, the sampler's record of what it allowed"
        )
    return record


def parse(fields: object, *, with_logprobs: bool, context: int | None = None) -> Rollout:
    """Return the rollout that a line describes.

    With `with_logprobs` the line must have logprobs, and otherwise they are ignored. A list of more than `context`
    token ids is refused unread.
    """
    if not isinstance(fields, dict):
        raise InvalidInputError(f"a rollout must be a JSON object, not {quoted(fields)}")
    try:
        check_version(fields.get("version"))
    except ValueError as error:
        raise UnsupportedError(str(error)) from None

    # A request that got no token may have been refused for the very length of its prompt.
    prompt_limit = None if fields.get("output_ids") == [] else context
    line = validate(_Line, fields, context={"prompt_ids": prompt_limit, "output_ids": context})
    settings = sampling_fields.read(fields)
    return Rollout(
        prompt_ids=line.prompt_ids,
        tokens=line.output_ids,
        logprobs=_logprobs(fields, len(line.output_ids)) if with_logprobs else None,
        sampling=settings.params,
        fingerprint=line.fingerprint.to_fingerprint() if line.fingerprint else None,
        adapter_digest=line.adapter_digest,
        hidden_states=line.hidden_states,
        routed_experts=line.routed_experts,
        allowed_tokens=_allowed_tokens(fields, settings.grammar, len(line.output_ids)),
    )
