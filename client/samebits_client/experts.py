"""Recorded experts, as an integer array [positions, layers, experts of a token], on the wire and in files."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits_client.v1 import types_pb2

_TYPES = {1: "u1", 2: "<u2", 4: "<i4"}


def experts_from_bytes(data: bytes, shape: Sequence[int]) -> NDArray[Any]:
    """Each id takes 1, 2 or 4 bytes. SGLang's take 4."""
    width, rest = divmod(len(data), math.prod(shape) or 1)
    if rest or width not in _TYPES or not math.prod(shape):
        raise ValueError(f"routed_experts has {len(data)} bytes, which are not 1, 2 or 4 for each id of {list(shape)}")
    return np.frombuffer(data, _TYPES[width]).reshape(shape)


def _packed(ids: Any) -> NDArray[Any]:
    ids = np.asarray(ids)
    if ids.ndim == 3 and ids.dtype.kind in "iu" and ids.size:
        low, high = (0, 0) if ids.dtype == np.uint8 else (ids.min(), ids.max())
        if low >= -(2**31) and high < 2**31:
            return ids.astype(_TYPES[4 if low < 0 or high >= 2**16 else 2 if high >= 2**8 else 1], copy=False)
    raise ValueError("routed_experts must be an array of expert ids, as [positions, layers, experts of a token]")


def experts_to_proto(ids: Any) -> types_pb2.RoutedExperts:
    rows, layers, count = (ids := _packed(ids)).shape
    return types_pb2.RoutedExperts(rows=rows, layers=layers, experts_per_token=count, ids=ids.tobytes())


def experts_from_proto(m: types_pb2.RoutedExperts) -> NDArray[Any]:
    return experts_from_bytes(m.ids, (m.rows, m.layers, m.experts_per_token))


def experts_to_json(ids: Any) -> dict[str, Any]:
    return {"shape": list((ids := _packed(ids)).shape), "base64": base64.b64encode(ids.tobytes()).decode()}


def experts_from_json(value: Any) -> NDArray[Any]:
    match value:
        case {"shape": [int(), int(), int()] as shape, "base64": str(text)} if min(shape) > 0:
            try:
                data = base64.b64decode(text, validate=True)
            except ValueError as error:
                raise ValueError(f"routed_experts is not base64: {error}") from error
            return experts_from_bytes(data, shape)
    raise ValueError('routed_experts must be {"shape": [positions, layers, experts of a token], "base64": "..."}')
