"""The KV cache of compressed attention, which keeps only entries for the long range.

Every token has a *slot*, as in any KV cache, and a page of `PAGE_SIZE` slots holds consecutive tokens. Only a recent
token also has a *window slot*, with its key and its inputs to the compressors. An entry is found by the slot of its
last token, so requests that share a prefix share its entries.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from samebits.batch import Batch, KVCache

PAGE_SIZE = 16  # a sampler's pages may also be a multiple of this
WINDOW_SHARE = 0.08  # by default, a large cache has so many window slots for each slot

CompressorName = Literal["attention", "indexer"]


@dataclass(frozen=True, kw_only=True)
class CacheShape:
    """What one layer keeps."""

    head_size: int
    index_size: int  # 0 without an indexer
    rate: int  # 0 without entries
    input_widths: dict[CompressorName, int]
    reach: int  # a row reads the window slots of so many tokens, its own included

    @property
    def spacing(self) -> int:
        """Entries end only in the last of every so many slots, since a page starts at a multiple of its size."""
        return math.gcd(self.rate, PAGE_SIZE)

    @property
    def index_stride(self) -> int:
        """A slot's share of the values of the indexer's entries."""
        return math.ceil(self.index_size / self.spacing)

    @property
    def values_per_slot(self) -> int:
        return math.ceil(self.head_size / self.spacing) + self.index_stride if self.rate else 0

    @property
    def values_per_window_slot(self) -> int:
        return self.head_size + sum(self.input_widths.values())


class Past:
    """Where a layer's rows find earlier tokens. Without a KV cache, those are the batch's own rows.

    The first three methods are given the new values of all rows, and return those of all tokens. A row's entry is the
    one that ends with it, or else zeros.
    """

    def with_inputs(self, compressor: CompressorName, inputs: Tensor) -> Tensor:
        """Return a compressor's inputs, [window slots, width]."""
        return inputs

    def with_index_entries(self, entries: Tensor) -> Tensor:
        """Return the indexer's entries, [slots, index_size]. Only a slot in which one ends may be read."""
        return entries

    def with_keys(self, token_keys: Tensor, entries: Tensor) -> Tensor:
        """Return keys and entries in one matrix of `head_size` columns, as attention takes them."""
        return torch.cat([token_keys, entries], dim=1).view(-1, token_keys.shape[1])

    def window_slots(self, slots: Tensor) -> Tensor:
        """Return the window slots of recent tokens. Here and below, a negative slot gives a negative result."""
        return slots

    def key_rows(self, slots: Tensor) -> Tensor:
        """Return the rows of `with_keys` that have these recent tokens' keys."""
        return 2 * slots

    def entry_rows(self, slots: Tensor) -> Tensor:
        """Return the rows of `with_keys` that have the entries that end in these slots."""
        return 2 * slots + 1


class LayerCache:
    """One layer's buffers. The first page of each kind of slot belongs to no token, and takes unwanted writes."""

    def __init__(self, shape: CacheShape, *, slots: int, window_slots: int, device: torch.device) -> None:
        def zeros(rows: int, width: int) -> Tensor:
            return torch.zeros(rows, width, dtype=torch.bfloat16, device=device)

        self.shape = shape
        self.first_entry_row = window_slots
        entry_count = math.ceil(slots / shape.spacing) if shape.rate else 0
        self.keys = zeros(window_slots + entry_count, shape.head_size)
        self.inputs = {compressor: zeros(window_slots, width) for compressor, width in shape.input_widths.items()}

        # The indexer's kernels look an entry up by its slot. So they get a view whose rows overlap, in which the last
        # of every `spacing` rows is a whole entry. The spare row is for the last entry's end.
        self.index_values = zeros(entry_count + 1, shape.spacing * shape.index_stride)
        self.index_entries_by_slot = self.index_values.as_strided(
            size=(entry_count * shape.spacing, shape.index_size), stride=(shape.index_stride, 1)
        )
        self.index_entries = self.index_entries_by_slot[shape.spacing - 1 :: shape.spacing]


@dataclass(frozen=True, kw_only=True)
class CompressedCache(KVCache):
    """A sampler's cache for a model with compressed attention, which reads these fields and `slots`."""

    layers: Sequence[LayerCache]
    window_slot_of: Tensor  # int64 [slots]


class _CachedPast(Past):
    """Writes a batch's rows to the cache. No shape depends on the positions, so a CUDA graph can hold it."""

    def __init__(self, cache: CompressedCache, layer: int, positions: Tensor) -> None:
        self._buffers = cache.layers[layer]
        self._window_slot_of = cache.window_slot_of
        self._new_window_slots = cache.window_slot_of[cache.slots]
        shape = self._buffers.shape
        if shape.rate:
            ends_entry = (positions + 1) % shape.rate == 0
            self._new_entries = cache.slots // shape.spacing * ends_entry  # the other rows write to the first page

    def with_inputs(self, compressor: CompressorName, inputs: Tensor) -> Tensor:
        buffer = self._buffers.inputs[compressor]
        buffer[self._new_window_slots] = inputs
        return buffer

    def with_index_entries(self, entries: Tensor) -> Tensor:
        self._buffers.index_entries[self._new_entries] = entries
        return self._buffers.index_entries_by_slot

    def with_keys(self, token_keys: Tensor, entries: Tensor) -> Tensor:
        keys = self._buffers.keys
        keys[self._new_window_slots] = token_keys
        if self._buffers.shape.rate:
            keys[self._buffers.first_entry_row + self._new_entries] = entries
        return keys

    def window_slots(self, slots: Tensor) -> Tensor:
        return self._window_slot_of[slots.clamp(min=0)].int().masked_fill(slots < 0, -1)

    def key_rows(self, slots: Tensor) -> Tensor:
        return self.window_slots(slots)

    def entry_rows(self, slots: Tensor) -> Tensor:
        rows = self._buffers.first_entry_row + slots // self._buffers.shape.spacing
        return rows.masked_fill(slots < 0, -1)


def past_of(batch: Batch, layer: int) -> Past:
    """Return where a layer finds the earlier tokens of this batch's sequences."""
    if batch.cache is None:
        return Past()
    if not isinstance(batch.cache, CompressedCache):
        raise TypeError("compressed attention needs a CompressedCache")
    return _CachedPast(batch.cache, layer, positions=batch.sequences.positions)
