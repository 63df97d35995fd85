"""The sampling settings in a line of a rollouts file, wherever its writer put them."""

from dataclasses import dataclass
from typing import Any

from pydantic import StrictFloat

from parity_service.rollouts.validation import Int64, JsonModel, JsonObject, validate, without_nulls
from samebits.errors import InvalidInputError
from samebits_client import SamplingParams
from samebits_client.rollout_json import edits_from_json
from samebits_client.sampling_params import GRAMMARS, NEUTRAL_EDITS
from samebits_client.seeds import SEED_HEX_FIELD, seed_from_json

SETTINGS = ("temperature", "top_k", "top_p", "min_p")

# A line's other fields are the user's own, and may be called `regex` or `watermark` for any reason.
_READ_AT_TOP_LEVEL = (*SETTINGS, "sampling_seed", "frequency_penalty", "presence_penalty", "repetition_penalty")
_INVALID_TOP_K = -2  # it stands for all lower values, which a proto could not hold
_LONGEST_FIELD_NAME = 80


class _UsualPlace(JsonModel):
    sampling_params: dict[Any, Any] = {}  # noqa: RUF012 (pydantic copies a default)


class _SettingValues(JsonModel):
    temperature: StrictFloat = 1.0
    top_k: Int64 = -1
    top_p: StrictFloat = 1.0
    min_p: StrictFloat = 0.0


@dataclass(frozen=True)
class Settings:
    """A line's sampling settings, and what `verify` needs to say that a mismatch may be due to them."""

    params: SamplingParams
    given: bool  # whether the line has any of `SETTINGS`, or a logit edit, in a place that is read
    unread: str | None  # a field that looks like a setting, was not read, and disagrees with `params`
    grammar: str | None = None  # the kind of grammar that the settings name


def _has_a_setting(fields: JsonObject) -> bool:
    return any(name in fields for name in SETTINGS)


def _gather(fields: JsonObject) -> dict[str, Any]:
    """Return `sampling_params` if it holds a setting, and else add `sampling` and the line's own fields to it."""
    in_sampling_params = without_nulls(validate(_UsualPlace, fields).sampling_params)
    if _has_a_setting(in_sampling_params):
        return in_sampling_params

    sampling = fields.get("sampling")
    in_sampling = without_nulls(sampling) if isinstance(sampling, dict) else {}
    at_top_level = without_nulls({name: fields.get(name) for name in _READ_AT_TOP_LEVEL})
    if not _has_a_setting(at_top_level):
        return in_sampling | in_sampling_params

    for name in SETTINGS:
        if name in in_sampling and name in at_top_level and in_sampling[name] != at_top_level[name]:
            raise InvalidInputError(f"{name} and sampling.{name} differ; put the right one in sampling_params")
    return at_top_level | in_sampling | in_sampling_params


def _unread_field(fields: JsonObject, params: SamplingParams) -> str | None:
    """Name a field of the line, or of an object in it, that has a setting's name and another value than was read."""
    candidates = dict(fields)
    for outer_name, inner in fields.items():
        if isinstance(inner, dict):
            candidates |= {f"{outer_name}.{name}": inner[name] for name in (*SETTINGS, *NEUTRAL_EDITS) if name in inner}
    for field, value in without_nulls(candidates).items():
        name = field.rpartition(".")[-1]
        is_other_setting = name in SETTINGS and value != getattr(params, name)
        is_lost_edit = name in NEUTRAL_EDITS and name not in params.edits and value not in (NEUTRAL_EDITS[name], {})
        if is_other_setting or is_lost_edit:
            return field[:_LONGEST_FIELD_NAME]
    return None


def read(fields: JsonObject) -> Settings:
    """Read a line's settings, and refuse those that replay cannot model, such as beam search."""
    # This brings torch, and every command imports this module.
    from samebits.head.sampling import NO_TOP_K, refuse_unmodelled

    given = _gather(fields)
    refuse_unmodelled(given.get)
    values = validate(_SettingValues, given)
    seed = None
    try:
        edits = edits_from_json(given)
        if "sampling_seed" in given:
            seed = seed_from_json(given["sampling_seed"], in_hex=fields.get(SEED_HEX_FIELD))
    except ValueError as error:
        raise InvalidInputError(str(error)) from None
    params = SamplingParams(
        temperature=values.temperature,
        top_k=max(_INVALID_TOP_K, min(values.top_k, NO_TOP_K)),
        top_p=values.top_p,
        min_p=values.min_p,
        seed=seed,
        **edits,
    )
    return Settings(
        params,
        given=_has_a_setting(given) or bool(params.edits),
        unread=_unread_field(fields, params),
        grammar=next((name for name in GRAMMARS if given.get(name)), None),
    )
