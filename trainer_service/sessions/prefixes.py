"""Finds the prefixes that a call's datums share, such as a group's prompt or the earlier turns of an episode.

Sorting the datums by their tokens walks their prefix tree depth first. What a datum shares with any earlier one, it
then shares with the one just before it, so comparing neighbours finds everything.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from samebits.serving.ranks import Tensors

# A shorter prefix costs more to share than it saves.
_SHORTEST_PREFIX = 16
_LEAST_FRACTION = 1 / 16  # of the datum


def _contents(datum: Tensors) -> bytes:
    """Return all that decides the datum's hidden states, as equally many bytes for each token."""
    length = len(datum["input_tokens"])
    tokens = datum["input_tokens"].numpy().astype(np.int32).reshape(length, 1)
    if not len(datum["routed_experts"]):
        return tokens.tobytes()
    experts = datum["routed_experts"].numpy().reshape(length, -1)
    return np.concatenate([tokens.view(np.uint8), experts.view(np.uint8)], axis=1).tobytes()


class Prefixes:
    """Compares datums, by their index in the call. If it is not `enabled`, it finds that nothing is shared."""

    def __init__(self, datums: Sequence[Tensors], *, device: str, enabled: bool) -> None:
        self.device = device
        self.lengths = [len(datum["input_tokens"]) for datum in datums]
        self._contents = [_contents(datum) if enabled else b"" for datum in datums]

    def _token_bytes(self, index: int) -> int:
        return len(self._contents[index]) // self.lengths[index]

    def in_order(self, indices: Iterable[int]) -> list[int]:
        """Sort datums so that those which share are neighbours. One that is a prefix of another comes after it."""
        return sorted(indices, key=lambda index: (self._token_bytes(index), self._contents[index]), reverse=True)

    def common_length(self, index: int, other: int) -> int:
        """Return how many leading tokens two datums have in common, with the same recorded experts or with none."""
        token_bytes = self._token_bytes(index)
        if not token_bytes or token_bytes != self._token_bytes(other):
            return 0
        shorter = min(self.lengths[index], self.lengths[other])
        ours = np.frombuffer(self._contents[index], dtype=np.uint8, count=shorter * token_bytes)
        theirs = np.frombuffer(self._contents[other], dtype=np.uint8, count=shorter * token_bytes)
        differs = ours != theirs
        return int(differs.argmax()) // token_bytes if differs.any() else shorter

    def shared_lengths(self, ordered: Sequence[int]) -> list[int]:
        """Return how many tokens each of these datums should take from the one before it."""
        shared = [0] * len(ordered)
        for place, (previous, index) in enumerate(pairwise(ordered), start=1):
            common = self.common_length(previous, index)
            if common >= max(_SHORTEST_PREFIX, _LEAST_FRACTION * self.lengths[index]):
                shared[place] = common
        return shared
