"""Sequences that share prefixes, laid out so that the model runs each shared token once.

The sequences come in an order in which those with a common prefix are neighbours. Each takes its first tokens' rows
from the sequence before it, and has rows of its *own* only for the rest:

    tokens         shared   rows
    a b c d e      0        0 1 2 3 4
    a b c x y      3        0 1 2 5 6
    a b z          2        0 1 7
    a b            2        0 1

The right-hand column is a page table over the batch's own rows. So the forward pass is a prefill that hits the prefix
cache, and has the same bits as it would without sharing.

The rows are a depth-first walk of the tree. So the rows that attend to a key are consecutive, and start at its own: row
2 is read by the rows 2 to 6. The backward pass is therefore causal attention, in which each key also has a last reader.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.kernels.records import Sequences, to_device

Indices = NDArray[np.int64]

# This tunes only memory and speed.
_UNFOLDED_TOKENS = {"cpu": 1 << 12, "cuda": 40 << 10}  # about how many tokens one `Unfolded` has


def _on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(array), device)


@dataclass(frozen=True)
class Copies:
    """A gather in which a row may be taken any number of times, and its inverse, which lists each row's copies."""

    sources: Tensor  # int64 [copies]: the row that each is a copy of
    order: Tensor  # int64 [copies]: row r has the copies `order[starts[r] : starts[r + 1]]`
    starts: Tensor  # int64 [rows + 1]

    @staticmethod
    def of(sources: Indices, *, rows: int, device: torch.device) -> "Copies":
        """Describe the gather `x[sources]` from so many rows."""
        order = np.argsort(sources, kind="stable")
        starts = np.searchsorted(sources[order], np.arange(rows + 1))
        return Copies(
            sources=_on_device(sources, device), order=_on_device(order, device), starts=_on_device(starts, device)
        )


class Unfolded(NamedTuple):
    """Some consecutive sequences written out whole, for a layer that cannot continue from a shared prefix."""

    sequences: Sequences
    tokens: Copies  # from the batch's rows to these sequences' tokens
    own_rows: slice  # of the batch
    own_tokens: Tensor  # int64: where those rows are among the tokens


class PrefixTree:
    """The rows of sequences of these `lengths`, each of which shares so many tokens with the one before it.

    All is worked out on the host, so no layer has to wait for the device.
    """

    def __init__(self, lengths: Sequence[int], shared_lengths: Sequence[int], device: torch.device) -> None:
        self._device = device
        self._paths: list[Indices] = []  # each position's row, for the sequences that have rows of their own
        own_positions = []
        own_tokens = []
        token_rows = []
        own_starts = [0]

        path = np.zeros(0, dtype=np.int64)
        first_token = 0
        for length, shared in zip(lengths, shared_lengths, strict=True):
            positions = np.arange(shared, length)
            path = np.concatenate([path[:shared], own_starts[-1] + np.arange(len(positions))])
            token_rows.append(path)
            if len(positions):
                self._paths.append(path)
                own_positions.append(positions)
                own_tokens.append(first_token + positions)
                own_starts.append(own_starts[-1] + len(positions))
            first_token += length

        self.token_rows: Indices = np.concatenate(token_rows)  # the row of each token of all the sequences
        self.own_tokens: Indices = np.concatenate(own_tokens)  # the first token that has each row
        self._own_positions = own_positions
        self._own_starts = own_starts

    @property
    def row_count(self) -> int:
        return len(self.own_tokens)

    @property
    def forks(self) -> bool:
        """Whether any sequence goes on from another's rows. If none does, the rows are plain whole sequences."""
        return any(positions[0] > 0 for positions in self._own_positions)

    @cached_property
    def sequences(self) -> Sequences:
        """Each sequence's own rows, with a page table if that is needed to find their prefixes."""
        own_lengths = [len(positions) for positions in self._own_positions]
        if not self.forks:
            return Sequences.packed(own_lengths, self._device)
        page_table = np.zeros((len(self._paths), max(map(len, self._paths))), dtype=np.int32)
        for table_row, path in zip(page_table, self._paths, strict=True):
            table_row[: len(path)] = path
        return Sequences(
            positions=_on_device(np.concatenate(self._own_positions), self._device),
            starts=_on_device(np.array(self._own_starts), self._device),
            max_length=max(own_lengths),
            page_table=_on_device(page_table, self._device),
            table_rows=torch.arange(len(self._paths), device=self._device),
        )

    @cached_property
    def whole_trees(self) -> Sequences:
        """The rows as plain sequences, each of which holds one tree: a root's rows, and those of all its branches."""
        first_rows = self._own_starts[:-1]
        root_rows = [row for row, positions in zip(first_rows, self._own_positions, strict=True) if positions[0] == 0]
        return Sequences.packed(np.diff([*root_rows, self.row_count]).tolist(), self._device)

    @cached_property
    def reader_ends(self) -> Tensor:
        """For each row, the row after the last one that attends to it, as int32 [rows]."""
        ends = np.empty(self.row_count, dtype=np.int32)
        for path, own_end in zip(self._paths, self._own_starts[1:], strict=True):
            ends[path] = own_end
        return _on_device(ends, self._device)

    @cached_property
    def unfolded(self) -> list[Unfolded]:
        """The sequences that have rows of their own, written out whole, in parts of a bounded size."""
        lengths = np.array([len(path) for path in self._paths])
        first_tokens = lengths.cumsum() - lengths
        part_numbers = first_tokens // _UNFOLDED_TOKENS[self._device.type]
        parts = groupby(range(len(lengths)), key=lambda sequence: part_numbers[sequence])
        return [self._unfold(list(members)) for _, members in parts]

    def _unfold(self, members: Sequence[int]) -> Unfolded:
        paths = [self._paths[member] for member in members]
        own_tokens = []
        first_token = 0
        for member, path in zip(members, paths, strict=True):
            own_tokens.append(first_token + self._own_positions[member])
            first_token += len(path)
        return Unfolded(
            sequences=Sequences.packed([len(path) for path in paths], self._device),
            tokens=Copies.of(np.concatenate(paths), rows=self.row_count, device=self._device),
            own_rows=slice(self._own_starts[members[0]], self._own_starts[members[-1] + 1]),
            own_tokens=_on_device(np.concatenate(own_tokens), self._device),
        )
