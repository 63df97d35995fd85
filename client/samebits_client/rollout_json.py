"""The fields of a rollout as JSON values, for `Rollout.to_json` and `Rollout.from_json`. See docs/rollouts.md."""

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from samebits_client.data import KeptSets, token_list
from samebits_client.experts import experts_from_json
from samebits_client.fingerprint import Fingerprint
from samebits_client.sampling_params import EDIT_FORMS, NEUTRAL_EDITS, SamplingParams
from samebits_client.seeds import SEED_HEX_FIELD, seed_from_json
from samebits_client.token_masks import TokenMasks
from samebits_client.top_logprobs import TopLogprobs

T = TypeVar("T")

ROLLOUT_FORMAT_VERSION = 1
# A line with logit edits or a grammar's masks has this version, so that a reader that would ignore them refuses it.
EDITS_FORMAT_VERSION = 2
JSON_MINUS_INFINITY = float(np.finfo(np.float32).min)  # JSON has no infinity; SGLang writes this too
# Not "step" and "top_logprobs": a line's other fields are the user's own, and logs use those names for other things.
STEP_FIELD = "adapter_step"
TOP_LOGPROBS_FIELD = "topk_sample_logprobs"
SUPPRESSED_FIELD = "suppressed_token_ids"  # in `sampling_params`
MASK_FIELDS = ("allowed_tokens", "large_kept_sets")

_SETTINGS = ("temperature", "top_k", "top_p", "min_p")


def json_logprob(value: float | None) -> float | None:
    """Give a logprob as strict JSON can hold it.

    Args:
        value: The logprob.

    Returns:
        None for a NaN, the last float32 on its side for an infinity, and any other value as it is.
    """
    if value is None or math.isnan(value):
        return None
    if math.isinf(value):
        return math.copysign(JSON_MINUS_INFINITY, value)
    return value


def top_logprobs_to_json(top: TopLogprobs) -> dict[str, Any]:
    """Give top logprobs as strict JSON can hold them.

    Args:
        top: A rollout's top logprobs.

    Returns:
        An object with the two matrices, `tokens` and `logprobs`.
    """
    rows = [[json_logprob(value) for value in row] for row in top.logprobs.tolist()]
    return {"tokens": top.tokens.tolist(), "logprobs": rows}


def edits_to_json(params: SamplingParams) -> dict[str, Any]:
    """Give the logit edits as a line's `sampling_params` has them.

    Args:
        params: A rollout's settings.

    Returns:
        The edits that are set, in SGLang's form, and with `min_new_tokens` the tokens that it held back.
    """
    edits = params.edits
    if params.logit_bias:
        edits["logit_bias"] = {str(token): float(value) for token, value in params.logit_bias.items()}
    if params.min_new_tokens:
        edits[SUPPRESSED_FIELD] = [int(token) for token in params.suppressed_token_ids]
    return edits


def edits_from_json(given: Mapping[str, Any]) -> dict[str, Any]:
    """Read the logit edits of a line's or a request's `sampling_params`. Their ranges are not checked.

    Args:
        given: That object. Null stands for an absent field, and other fields are ignored.

    Returns:
        Those arguments of `SamplingParams` that it has.

    Raises:
        ValueError: If an edit is of the wrong type.
    """
    converters: dict[str, Callable[[Any], object]] = {"logit_bias": _logit_bias, "min_new_tokens": _integer}
    edits = {name: _read(given, name, converters.get(name, _number), EDIT_FORMS[name]) for name in NEUTRAL_EDITS}
    suppressed = _read(given, SUPPRESSED_FIELD, _whole_numbers, "a list of token ids")
    return {name: value for name, value in {**edits, SUPPRESSED_FIELD: suppressed}.items() if value is not None}


def masks_from_json(name: str, value: object) -> TokenMasks | None:
    """Read one of a line's `MASK_FIELDS`.

    Args:
        name: The field, which an error names.
        value: Its value, or None.

    Returns:
        The record, or None for None.

    Raises:
        ValueError: If the value has another form.
    """
    try:
        return None if value is None else TokenMasks.from_json(value)
    except ValueError as error:
        raise ValueError(f"{name} is malformed: {error}") from None


def check_version(version: object) -> None:
    """Check that this release can read a line.

    Args:
        version: The line's `version`, or None if it has none.

    Raises:
        ValueError: If the line is of a later format.
    """
    if version not in (None, ROLLOUT_FORMAT_VERSION, EDITS_FORMAT_VERSION):
        known = f"{ROLLOUT_FORMAT_VERSION} and {EDITS_FORMAT_VERSION}"
        raise ValueError(f"the rollout has format version {reprlib.repr(version)}; this release reads {known}")


def rollout_fields(line: object) -> dict[str, Any]:
    """Check a line of a rollouts file, and read it.

    Args:
        line: What `Rollout.to_json` gave. Null stands for an absent field, and unknown fields are ignored.

    Returns:
        The arguments of `Rollout`.

    Raises:
        ValueError: If a field is missing or malformed, or the line is of a later format.
    """
    if not isinstance(line, Mapping):
        raise ValueError(f"a rollout must be a JSON object, not {reprlib.repr(line)}")
    check_version(line.get("version"))
    for name in ("prompt_ids", "output_ids"):
        if line.get(name) is None:
            is_response = "choices" in line or "response" in line
            advice = "; pass a chat response to Rollout.from_chat_completion" if is_response else ""
            raise ValueError(f"{name} is missing{advice}")

    fields: dict[str, Any] = {
        "prompt_ids": _read(line, "prompt_ids", _token_ids, "a list of token ids"),
        "tokens": _read(line, "output_ids", _token_ids, "a list of token ids"),
        "logprobs": _read(line, "logprobs", _logprobs, "a list of numbers"),
        "sampling": _sampling(line),
        "fingerprint": _read(line, "fingerprint", _fingerprint, "an object with the fields of a Fingerprint"),
        "adapter_digest": _read(line, "adapter_digest", _text, "a string"),
        "stop_reason": _read(line, "stop_reason", _stop_reason, '"length" or "stop"'),
        "kept_sets": _read(line, "kept_sets", _kept_sets, "a list of token ids for each token"),
        "hidden_states": _read(line, "hidden_states", _matrix, "rows of numbers, all equally long"),
        "top_logprobs": _read(line, TOP_LOGPROBS_FIELD, _top_logprobs, "two equal matrices, tokens and logprobs"),
        "step": _read(line, STEP_FIELD, _step, "an integer of at least 0"),
    }
    for name in MASK_FIELDS:
        fields[name] = masks_from_json(name, line.get(name))
    if line.get("routed_experts") is not None:
        fields["routed_experts"] = experts_from_json(line["routed_experts"])
    _check_lengths(fields)
    return fields


def _read(fields: Mapping[str, Any], name: str, convert: Callable[[Any], T], expected: str) -> T | None:
    """Convert a field, if it is there. `convert` raises any of Python's own errors for a value of the wrong form."""
    value = fields.get(name)
    if value is None:
        return None
    try:
        return convert(value)
    except (LookupError, TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} must be {expected}, not {reprlib.repr(value)}") from None


def _check_lengths(fields: Mapping[str, Any]) -> None:
    per_token = {name: fields[name] for name in ("logprobs", "kept_sets", "hidden_states", *MASK_FIELDS)}
    if fields["top_logprobs"] is not None:
        per_token[TOP_LOGPROBS_FIELD] = fields["top_logprobs"].tokens
    count = len(fields["tokens"])
    for name, values in per_token.items():
        if values is not None and len(values) != count:
            raise ValueError(f"output_ids has {count} tokens, but {name} has {len(values)} entries")


def _sampling(line: Mapping[str, Any]) -> SamplingParams:
    given = _read(line, "sampling_params", dict, "an object") or {}
    if not any(name in given for name in _SETTINGS):
        for name in ("sampling", *_SETTINGS, *(f"sampling_params.{setting}" for setting in _SETTINGS)):
            if line.get(name) is not None:
                raise ValueError(f"the line has {name}, but settings are read only from the object sampling_params")

    settings: dict[str, Any] = {
        "temperature": _read(given, "temperature", _number, "a number"),
        "top_k": _read(given, "top_k", _integer, "an integer"),
        "top_p": _read(given, "top_p", _number, "a number"),
        "min_p": _read(given, "min_p", _number, "a number"),
        **edits_from_json(given),
    }
    if given.get("sampling_seed") is not None:
        settings["seed"] = seed_from_json(given["sampling_seed"], in_hex=line.get(SEED_HEX_FIELD))
    return SamplingParams(**{name: value for name, value in settings.items() if value is not None})


def _number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError
    return float(value)


def _integer(value: object) -> int:
    """Accept 7.0 for 7, as data frames write it."""
    number = _number(value)
    if not number.is_integer():
        raise ValueError
    return int(number)


def _whole_numbers(values: object) -> tuple[int, ...]:
    if not isinstance(values, list | tuple):
        raise TypeError
    return tuple(_integer(value) for value in values)


def _logit_bias(value: object) -> dict[int, float] | None:
    """JSON's keys are text. A table gives each of its rows the keys of all, with null for those that the row lacks."""
    if not isinstance(value, Mapping):
        raise TypeError
    bias = {int(token): _number(number) for token, number in value.items() if number is not None}
    return dict(sorted(bias.items())) or None


def _step(value: object) -> int:
    step = _integer(value)
    if step < 0:
        raise ValueError
    return step


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _stop_reason(value: str) -> str:
    if value not in ("length", "stop"):
        raise ValueError
    return value


def _token_ids(values: list[Any]) -> list[int]:
    return token_list(np.array(values), name="the ids")


def _kept_sets(supports: list[Any]) -> KeptSets:
    return [_token_ids(support) for support in supports]


def _logprob(value: object) -> float:
    """Undo `json_logprob`."""
    if value is None:
        return math.nan
    number = _number(value)
    return math.copysign(math.inf, number) if abs(number) >= -JSON_MINUS_INFINITY else number


def _logprobs(values: list[Any]) -> list[float]:
    return [_logprob(value) for value in values]


def _matrix(rows: list[Any]) -> NDArray[np.float32]:
    array = np.array(rows, dtype=np.float32)
    if array.size and array.ndim != 2:
        raise ValueError
    return array


def _top_logprobs(value: Mapping[str, Any]) -> TopLogprobs:
    tokens = np.array([_token_ids(row) for row in value["tokens"]], dtype=np.int32)
    logprobs = _matrix([_logprobs(row) for row in value["logprobs"]])
    if tokens.shape != logprobs.shape:
        raise ValueError
    return TopLogprobs(tokens=tokens, logprobs=logprobs)


def _fingerprint(value: Mapping[str, Any]) -> Fingerprint:
    return Fingerprint(
        arithmetic_version=_integer(value["arithmetic_version"]),
        accumulator=_text(value["accumulator"]),
        family=_text(value["family"]),
        weights_digest=_text(value["weights_digest"]),
    )
