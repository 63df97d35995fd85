"""Seeded damage to protobuf messages, JSON values and bytes. `noise` is a `random.Random`."""

import copy
import math

from google.protobuf.descriptor import FieldDescriptor as Field

TEXTS = [
    "",
    " ",
    "\0",
    "../..",
    "*",
    "é" * 300,
    "{0}%s",
    "0" * 32,
    "samebits://a/weights/b",
    "lm_head",
    "ppo",
    "hopper",
]
FLOATS = [0.0, -0.0, -1.0, 0.5, 2.0, 1e-45, 1e-320, 3e38, -3e38, 1e308, math.inf, -math.inf, math.nan]
_SCALARS = {
    Field.CPPTYPE_INT32: [0, 1, -1, -100, 300, 301, 2**31 - 1, -(2**31)],
    Field.CPPTYPE_INT64: [0, -1, 2**63 - 1, -(2**63)],
    Field.CPPTYPE_UINT32: [0, 1, 2, 7, 2**31, 2**32 - 1],
    Field.CPPTYPE_UINT64: [0, 1, 2**63, 2**64 - 1],
    Field.CPPTYPE_FLOAT: FLOATS,
    Field.CPPTYPE_DOUBLE: FLOATS,
    Field.CPPTYPE_BOOL: [False, True],
    Field.CPPTYPE_ENUM: [0, 1, 2, 99, -1],
    Field.CPPTYPE_STRING: TEXTS,
}
_JSON_VALUES = [None, True, [], {}, [[]], [None], {"": 1}, 0, -1, 2**31, 2**64, 10**400, "\ud800", *TEXTS, *FLOATS]
_MAP_KEYS = ["beta", "mode", "clip_range", ""]


def damage_bytes(noise, data):
    """Return the bytes with a few inserted and a few, or all the rest, dropped. Headers are the likeliest place."""
    reach = noise.choice([16, 300, 1 << 30])
    start = noise.randrange(min(len(data), reach) + 1)
    inserted = noise.randbytes(noise.randrange(3))
    dropped = noise.choice([0, 1, 2, len(data)])
    return data[:start] + inserted + data[start + dropped :]


def _damage_repeated(noise, field, values):
    if field.message_type:
        damage_message(noise, noise.choice(values) if values and noise.random() < 0.9 else values.add())
    elif field.type == Field.TYPE_BYTES:
        values.append(damage_bytes(noise, values.pop() if values else b""))
    elif values and noise.random() < 0.8:
        values[noise.randrange(len(values))] = noise.choice(_SCALARS[field.cpp_type])
    else:
        values.append(noise.choice(_SCALARS[field.cpp_type]))


def _damage_map(noise, field, entries):
    key_field, value_field = field.message_type.fields
    if value_field.message_type:
        damage_message(noise, entries[noise.choice([*entries, *entries, *_MAP_KEYS])])
    else:
        entries[noise.choice(_SCALARS[key_field.cpp_type])] = noise.choice(_SCALARS[value_field.cpp_type])


def damage_message(noise, message):
    """Change one field in place, at any depth. Those that hold messages are likelier, since they hold the most."""
    fields = message.DESCRIPTOR.fields
    if not fields:
        return
    weights = [4 if field.message_type and field.name != "call" else 1 for field in fields]
    (field,) = noise.choices(fields, weights)
    value = getattr(message, field.name)
    if noise.random() < 0.08:
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        _damage_map(noise, field, value)
    elif hasattr(value, "extend"):
        _damage_repeated(noise, field, value)
    elif field.message_type:
        damage_message(noise, value)
    elif field.type == Field.TYPE_BYTES:
        setattr(message, field.name, damage_bytes(noise, value))
    else:
        setattr(message, field.name, noise.choice(_SCALARS[field.cpp_type]))


def damaged_json(noise, value):
    """Return a copy in which one member, at any depth, is missing or has been replaced."""
    if not value or not isinstance(value, dict | list) or noise.random() < 0.1:
        return noise.choice(_JSON_VALUES)
    value = copy.copy(value)
    key = noise.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if noise.random() < 0.15:
        del value[key]
    else:
        value[key] = damaged_json(noise, value[key])
    return value
