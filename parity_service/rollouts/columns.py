"""Putting objects together again that a table has split into columns, such as `sampling_params.top_p`."""

import math
from collections.abc import Sequence
from typing import Any

from parity_service.rollouts.validation import JsonObject

# A line's other fields are the user's own, and may have a dot in their names for any reason.
_OBJECTS = (
    "sampling_params",
    "sampling",
    "fingerprint",
    "routed_experts",
    "allowed_tokens",
    "request",
    "response",
    "meta_info",
)


def _is_empty_cell(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _insert(fields: dict[str, Any], path: Sequence[str], value: object) -> None:
    """Set the field at `path`, unless something is there already. The objects on the way are copied, not changed."""
    *parents, name = path
    for parent in parents:
        inner = fields.get(parent)
        if _is_empty_cell(inner):
            inner = {}
        if not isinstance(inner, dict):
            return
        fields[parent] = dict(inner)
        fields = fields[parent]
    if fields.get(name) is None:
        fields[name] = value


def nested(fields: JsonObject) -> dict[str, Any]:
    """Return the fields with each column also inside its object. A value that the object itself holds wins."""
    result = dict(fields)
    for column, value in fields.items():
        path = column.split(".")
        if len(path) > 1 and path[0] in _OBJECTS and not _is_empty_cell(value):
            _insert(result, path, value)
    return result
