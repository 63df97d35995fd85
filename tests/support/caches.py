"""A paged KV cache for a model whose heads share their keys, without a sampler."""

import math

import torch

from samebits.batch import KVCache
from samebits.layers.compressed_cache import PAGE_SIZE, CompressedCache, LayerCache
from samebits.models.deepseek_v4 import DeepseekV4


class PagedCache:
    """Its pages are shuffled. Whatever was never written, or has left the window, reads as NaN."""

    def __init__(self, model, *, sequences, length, device):
        generator = torch.Generator().manual_seed(0)
        pages = 1 + torch.randperm(sequences * math.ceil(length / PAGE_SIZE), generator=generator)
        slots = (1 + len(pages)) * PAGE_SIZE
        self.page_table = (pages[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).view(sequences, -1).int().to(device)
        self._compressed = isinstance(model, DeepseekV4)
        if not self._compressed:
            self._layers = [
                [torch.full((slots, 1, width), torch.nan, device=device).bfloat16() for width in model.cache_widths]
                for _ in model.layers
            ]
            return

        self._window_slot_of = torch.randperm(slots, generator=generator).to(device)
        self._layers = [
            LayerCache(shape, slots=slots, window_slots=slots, device=device) for shape in model.cache_shapes
        ]
        for layer in self._layers:
            for buffer in (layer.keys, layer.index_values, *layer.inputs.values()):
                buffer.fill_(torch.nan)

    def for_positions(self, start, stop):
        """Return the cache of a pass over these positions of every sequence."""
        slots = self.page_table[:, start:stop].flatten().long()
        if not self._compressed:
            return KVCache(self._layers.__getitem__, slots)
        for layer in self._layers:
            left_the_window = self.page_table[:, : max(0, start + 1 - layer.shape.reach)].flatten()
            for buffer in (layer.keys, *layer.inputs.values()):
                buffer[self._window_slot_of[left_the_window]] = torch.nan
        return CompressedCache(None, slots, layers=self._layers, window_slot_of=self._window_slot_of)
