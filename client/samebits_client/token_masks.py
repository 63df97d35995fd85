"""Sets of tokens of any size, one for each token of a rollout, such as those that a grammar allowed."""

import base64
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits_client.v1 import types_pb2

NO_MASK = -1
"""In `TokenMasks.indices`: the token has no set."""

_LARGEST_VOCABULARY = 1 << 24


def compress_bitmask(bitmask: bytes) -> bytes:
    """Turn a bitmask into an entry of `TokenMasks.masks`.

    Args:
        bitmask: Bit i of byte j, counted from the lowest, says whether the set has token 8 j + i.

    Returns:
        A zlib stream of those bytes, without the zeros at their end.
    """
    return zlib.compress(bitmask.rstrip(b"\0"), level=1)


def expand_bitmask(mask: bytes, vocabulary: int) -> NDArray[np.uint8]:
    """Undo `compress_bitmask`. However long the stream is, no more than the vocabulary's bytes are expanded.

    Args:
        mask: An entry of `TokenMasks.masks`.
        vocabulary: The number of token ids.

    Returns:
        The bitmask, with a bit for every token of the vocabulary.

    Raises:
        ValueError: If the entry is no zlib stream, or has a token outside the vocabulary.
    """
    size = (vocabulary + 7) // 8
    stream = zlib.decompressobj()
    try:
        bitmask = stream.decompress(mask, size + 1)
    except zlib.error:
        raise ValueError("it is not a zlib stream") from None
    bits_in_last_byte = vocabulary - 8 * (size - 1)
    if len(bitmask) > size or (len(bitmask) == size and bitmask[-1] >> bits_in_last_byte):
        raise ValueError(f"it reaches beyond the vocabulary of {vocabulary} tokens")
    if not stream.eof or stream.unused_data:
        raise ValueError("it is not one whole zlib stream")
    return np.frombuffer(bitmask.ljust(size, b"\0"), np.uint8)


@dataclass(frozen=True)
class TokenMasks:
    """A set of token ids for each of a run of sampled tokens. A set that comes again is stored once.

    A slice of the record is the record of those tokens.

    Attributes:
        masks: The distinct sets, each as a compressed bitmask over the vocabulary.
        indices: For each sampled token, the index of its set in `masks`, or -1 if it has none.
    """

    masks: Sequence[bytes] = field(repr=False)
    indices: Sequence[int]

    @staticmethod
    def from_masks(masks: Iterable[bytes | None]) -> "TokenMasks":
        """Make the record from compressed bitmasks.

        Args:
            masks: One for each sampled token, or None where it has no set.

        Returns:
            The record.
        """
        distinct: dict[bytes, int] = {}
        indices = [NO_MASK if mask is None else distinct.setdefault(mask, len(distinct)) for mask in masks]
        return TokenMasks(masks=list(distinct), indices=indices)

    @staticmethod
    def from_token_ids(sets: Iterable[Sequence[int] | None]) -> "TokenMasks":
        """Make the record from token ids.

        Args:
            sets: For each sampled token, the ids in its set, or None where it has no set.

        Returns:
            The record.

        Raises:
            ValueError: If an id is negative.
        """

        def mask_of(ids: Sequence[int]) -> bytes:
            is_in_set = np.bincount(np.array(ids, dtype=np.int64)) > 0
            return compress_bitmask(np.packbits(is_in_set, bitorder="little").tobytes())

        return TokenMasks.from_masks(None if ids is None else mask_of(ids) for ids in sets)

    def mask(self, position: int) -> bytes | None:
        """Give one sampled token's set as it is stored.

        Args:
            position: The token's index in the output.

        Returns:
            The compressed bitmask, or None if the token has no set.
        """
        index = self.indices[position]
        return None if index == NO_MASK else self.masks[index]

    def token_ids(self, position: int) -> list[int] | None:
        """Give one sampled token's set as token ids.

        Args:
            position: The token's index in the output.

        Returns:
            The ids in rising order, or None if the token has no set.
        """
        mask = self.mask(position)
        if mask is None:
            return None
        bitmask = np.trim_zeros(expand_bitmask(mask, _LARGEST_VOCABULARY), "b")
        return np.flatnonzero(np.unpackbits(bitmask, bitorder="little")).tolist()

    def __getitem__(self, positions: slice) -> "TokenMasks":
        return TokenMasks.from_masks(self.mask(position) for position in range(len(self))[positions])

    def __len__(self) -> int:
        return len(self.indices)

    def to_json(self) -> dict[str, Any]:
        """Convert the record for a rollouts file.

        Returns:
            An object with the `masks` in base64, and the `indices`.
        """
        return {"masks": [base64.b64encode(mask).decode() for mask in self.masks], "indices": list(self.indices)}

    @staticmethod
    def from_json(value: object) -> "TokenMasks":
        """Read what `to_json` wrote.

        Args:
            value: That object.

        Returns:
            The record. Only replay and the trainer know the vocabulary, so they check the masks themselves.

        Raises:
            ValueError: If the object has another form.
        """
        if not isinstance(value, Mapping) or not all(isinstance(value.get(key), list) for key in ("masks", "indices")):
            raise ValueError("it must be an object with the lists masks and indices")
        try:
            masks = [base64.b64decode(mask, validate=True) for mask in value["masks"]]
        except (TypeError, ValueError):
            raise ValueError("its masks must be base64 text") from None
        if not all(type(index) is int and NO_MASK <= index < len(masks) for index in value["indices"]):
            raise ValueError(f"its indices must be integers from {NO_MASK} to {len(masks) - 1}")
        return TokenMasks(masks=masks, indices=list(value["indices"]))

    def to_proto(self) -> types_pb2.TokenMasks:
        """Convert the record for the generated stubs.

        Returns:
            The protobuf message.
        """
        return types_pb2.TokenMasks(masks=self.masks, indices=self.indices)

    @staticmethod
    def from_proto(m: types_pb2.TokenMasks) -> "TokenMasks":
        """Read a record from the generated stubs.

        Args:
            m: The protobuf message.

        Returns:
            The record.
        """
        return TokenMasks(masks=list(m.masks), indices=list(m.indices))
