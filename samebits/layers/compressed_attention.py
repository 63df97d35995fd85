"""DeepSeek-V4's attention, over a sliding window of recent tokens and over compressed *entries* for all earlier ones.

A compressor pools every `rate` tokens into one entry. There are three kinds of layer:

    sliding window only                    no entries
    heavily compressed attention (HCA)     a high rate, and a row attends to all entries
    compressed sparse attention (CSA)      a low rate, and a row attends to the entries that an indexer selects (DSA)

All heads share one key for each token or entry, as in multi-query attention, and a key is also its own value.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from samebits import ops
from samebits.batch import Batch
from samebits.distributed.group import cut, span
from samebits.kernels import rules
from samebits.kernels.quantised import mapped
from samebits.kernels.records import KeyLocations, SelectedKeys, score_scale
from samebits.layers.branch import Branch, Share, scaled, unscaled
from samebits.layers.checkpoint_layer import StoredTensor
from samebits.layers.compressed_cache import CacheShape, CompressorName, Past, past_of
from samebits.layers.linear import Linear
from samebits.layers.norm import Norm, unit_norm
from samebits.ops import formulas, sparse_attention


@dataclass(frozen=True, kw_only=True)
class CompressedShape:
    """The sizes of a layer."""

    heads: int
    head_size: int
    query_rank: int  # queries come from a latent of this size
    output_groups: int  # o_a_proj has a matrix for each of these groups of heads
    group_rank: int  # the outputs of each such matrix
    window: int
    index_heads: int
    index_size: int
    index_top_k: int  # how many entries the indexer selects
    eps: float

    @property
    def group_width(self) -> int:
        """The width of one group's heads."""
        return self.heads // self.output_groups * self.head_size

    @property
    def identity(self) -> dict[str, object]:
        """What the fingerprint hashes, so these keys never change."""
        return {
            "heads": self.heads,
            "size": self.head_size,
            "query_rank": self.query_rank,
            "groups": self.output_groups,
            "group_rank": self.group_rank,
            "window": self.window,
            "index_heads": self.index_heads,
            "index_size": self.index_size,
            "top": self.index_top_k,
            "eps": self.eps,
        }


class _Compressor(nn.Module):
    """Pools every `rate` tokens into an entry of `size`: in each column, their values by a softmax of their gates.

    With `overlap`, an entry also pools the `rate` tokens before those. A token then has two *series* of values and
    gates: the first goes to the next entry, and the last to its own. LoRA reaches it only if it is `adapted`.
    """

    def __init__(
        self, name: str, hidden: int, size: int, rate: int, *, overlap: bool, eps: float, adapted: bool
    ) -> None:
        super().__init__()
        self._name = name
        self._size = size
        self._rate = rate
        self._series = 2 if overlap else 1
        self._eps = eps

        width = self._series * size
        self.input_width = 2 * width  # of a token's values and gates
        self.reach = self._series * rate  # the tokens that an entry pools
        modules = {f"{name}.kv_proj": width, f"{name}.gate_proj": width}
        self.inputs = Linear(hidden, modules, unadapted=() if adapted else modules)
        self.seen = sparse_attention.SharedByAllRows()
        self.bias = StoredTensor(f"{name}.position_bias", rate, width, dtype=torch.float32)
        self.norm = StoredTensor(f"{name}.kv_norm.weight", size)

    def forward(self, x: Tensor, rope: Tensor, batch: Batch, past: Past, cached_as: CompressorName) -> Tensor:
        """Return [rows of all ranks, size]: for each row the entry that ends with it, or else zeros."""
        inputs = self.seen(self.inputs(x, batch))
        inputs = past.with_inputs(cached_as, inputs)

        locations = sparse_attention.key_locations(batch, all_ranks=True)
        ends_entry = (locations.positions + 1) % self._rate == 0
        rows = self._candidate_rows(ends_entry, batch)
        locations = replace(locations, positions=locations.positions[rows], origins=locations.origins[rows])

        # The tokens of each entry, as [entries, series * rate], the oldest first.
        positions = locations.positions[:, None] + torch.arange(1 - self._series * self._rate, 1, device=x.device)
        slots = past.window_slots(locations.slots(positions.clamp(min=0)))
        entries = self._pooled(inputs, positions, slots=slots, batch=batch)
        entries = ops.rms_norm(batch.kernels, entries, weight=self.norm.weight, eps=self._eps)
        entry_starts = positions[:, -self._rate].clamp(min=0)
        entries = formulas.rotated(batch.kernels, entries, rope[entry_starts])

        by_row = x.new_zeros(len(ends_entry), self._size).index_copy(0, rows, entries)
        return batch.traced(self._name, by_row * ends_entry[:, None])

    def _candidate_rows(self, ends_entry: Tensor, batch: Batch) -> Tensor:
        """Return all rows that end an entry, and perhaps some more, since counting them exactly would stall a GPU."""
        starts = batch.sequences.starts
        if starts is None:  # in decode, any row may
            return torch.arange(len(ends_entry), device=ends_entry.device)
        sequence_count = len(starts) - 1
        most = len(ends_entry) // self._rate + sequence_count
        return ends_entry.argsort(descending=True, stable=True)[:most]

    def _pooled(self, inputs: Tensor, positions: Tensor, *, slots: Tensor, batch: Batch) -> Tensor:
        """Pool `inputs` [slots, 2 * series * size] at the `slots` of each entry, into bf16 [entries, size]."""
        series = self._series
        slots = slots.unflatten(1, (series, self._rate))

        # The older `rate` tokens give their first series, and the newer their last.
        series_of_token = torch.arange(series, device=inputs.device)[:, None]
        taken = inputs.unflatten(1, (2, series, -1))[slots, :, series_of_token]  # [entries, series, rate, 2, size]
        values, gates = taken.flatten(1, 2).float().unbind(2)

        position_bias = self.bias.weight.unflatten(1, (series, -1)).transpose(0, 1).flatten(0, 1)
        gates = gates + position_bias
        gates = gates.masked_fill(positions[..., None] < 0, -torch.inf)  # the first entry overlaps nothing
        weights = formulas.softmax(batch.kernels, gates, dim=1)
        return formulas.pairwise(values * weights, dim=1)[:, 0].bfloat16()


class _Indexer(nn.Module):
    """Selects each row's entries, by small entries of its own. That has no gradient, so LoRA does not reach it."""

    def __init__(self, name: str, *, hidden: int, shape: CompressedShape, rate: int) -> None:
        super().__init__()
        self._shape = shape
        self._rate = rate
        self.compressor = _Compressor(
            name, hidden=hidden, size=shape.index_size, rate=rate, overlap=True, eps=shape.eps, adapted=False
        )
        self.queries = Linear.unadapted(
            f"{name}.q_b_proj", inputs=shape.query_rank, outputs=shape.index_heads * shape.index_size
        )
        self.head_weights = Linear.unadapted(
            f"{name}.scorer.weights_proj", inputs=hidden, outputs=shape.index_heads, dtype=torch.float32
        )

    @torch.no_grad()
    def forward(self, x: Tensor, query_latent: Tensor, rope: Tensor, batch: Batch, past: Past) -> Tensor:
        """Return where each row's selected entries end, as int32 [rows, at most index_top_k], padded with -1."""
        shape = self._shape
        locations = sparse_attention.key_locations(batch)
        keys = past.with_index_entries(self.compressor(x, rope, batch, past, cached_as="indexer"))

        queries = self.queries(query_latent, batch).unflatten(1, (-1, shape.index_size))
        queries = formulas.rotated(batch.kernels, queries, rope[locations.positions])
        weights = self.head_weights(x, batch)
        return sparse_attention.select(batch.kernels, queries, weights, keys, locations, self._rate, shape.index_top_k)


def _window_positions(locations: KeyLocations, window: int) -> Tensor:
    """Return [rows, at most window]: the latest positions up to each row's own, in rising order and padded with -1."""
    width = min(window, locations.position_bound)
    own = locations.positions[:, None]
    oldest = (own - (width - 1)).clamp(min=0)
    positions = oldest + torch.arange(width, device=own.device)
    return positions.masked_fill(positions > own, -1)


def _all_entry_ends(locations: KeyLocations, rate: int) -> Tensor:
    """Return [rows, entries]: the last position of each entry that is complete by a row's own, padded with -1."""
    own = locations.positions[:, None]
    ends = torch.arange(1, locations.position_bound // rate + 1, device=own.device) * rate - 1
    return ends.where(ends <= own, -1)


def _joined_lists(window_slots: Tensor, entry_slots: Tensor, positions: Tensor) -> Tensor:
    """Join each row's two lists, so that the entries follow the window's last key and all padding is at the end."""
    rows, width = window_slots.shape
    joined_width = width + entry_slots.shape[1]
    padding = window_slots.new_full((rows, 1), -1)
    slots = torch.cat([window_slots, entry_slots, padding], dim=1)

    window_counts = (positions[:, None] + 1).clamp(max=width)
    columns = torch.arange(joined_width, device=slots.device)
    source_columns = columns.where(columns < window_counts, columns + width - window_counts)
    return slots.gather(1, source_columns.clamp(max=joined_width))


class CompressedAttention(Branch):
    """With a `rate` of 0 it has only the window. Otherwise it is CSA if `sparse`, and else HCA."""

    def __init__(
        self, name: str, *, layer: int, hidden: int, shape: CompressedShape, rope: Tensor, rate: int, sparse: bool
    ) -> None:
        super().__init__()
        self.name = name
        self.layer = layer
        self.shape = shape
        self.rope = rope
        self.most_shares = shape.output_groups
        self._rate = rate
        self._own_heads = range(shape.heads)

        self.down = Linear(hidden, {f"{name}.q_a_proj": shape.query_rank, f"{name}.kv_proj": shape.head_size})
        self.query_norm = Norm(f"{name}.q_a_norm", size=shape.query_rank, eps=shape.eps)
        self.key_norm = Norm(f"{name}.kv_norm", size=shape.head_size, eps=shape.eps)
        self.in_proj = Linear(shape.query_rank, {f"{name}.q_b_proj": shape.heads * shape.head_size})
        self.seen = sparse_attention.SharedByAllRows()
        self.sinks = StoredTensor(f"{name}.sinks", shape.heads, dtype=torch.float32)

        # PEFT cannot adapt o_a_proj, which has a matrix for each group.
        grouped_width = shape.output_groups * shape.group_rank
        self.grouped = Linear.unadapted(f"{name}.o_a_proj", inputs=shape.group_width, outputs=grouped_width)
        self.out_proj = Linear(grouped_width, {f"{name}.o_b_proj": hidden})

        self.compressor = None
        if rate:
            self.compressor = _Compressor(
                f"{name}.compressor",
                hidden=hidden,
                size=shape.head_size,
                rate=rate,
                overlap=sparse,
                eps=shape.eps,
                adapted=True,
            )
        self.indexer = None
        if sparse:
            self.indexer = _Indexer(f"{name}.compressor.indexer", hidden=hidden, shape=shape, rate=rate)

    @property
    def cache_shape(self) -> CacheShape:
        """What this layer keeps in a sampler's KV cache."""
        compressors: dict[CompressorName, _Compressor] = {}
        if self.compressor:
            compressors["attention"] = self.compressor
        if self.indexer:
            compressors["indexer"] = self.indexer.compressor
        return CacheShape(
            head_size=self.shape.head_size,
            index_size=self.shape.index_size if self.indexer else 0,
            rate=self._rate,
            input_widths={name: compressor.input_width for name, compressor in compressors.items()},
            reach=max([self.shape.window, *(compressor.reach for compressor in compressors.values())]),
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """Map x [rows, hidden] to [rows, hidden]."""
        shape = self.shape
        kernels = batch.kernels
        locations = sparse_attention.key_locations(batch)
        angles = self.rope[locations.positions]
        past = past_of(batch, self.layer)

        query_latent, token_keys = self.down(x, batch).split([shape.query_rank, shape.head_size], dim=1)
        query_latent = self.query_norm(query_latent, batch)
        keys = self._keys(x, token_keys, angles=angles, batch=batch, past=past)

        queries = self.in_proj(query_latent, batch).unflatten(1, (-1, shape.head_size))
        queries = unit_norm(kernels, queries, shape.eps)
        queries = formulas.rotated(kernels, queries, angles)

        selected = SelectedKeys(
            slots=self._attended_slots(x, query_latent, locations=locations, batch=batch, past=past),
            value_size=shape.head_size,
            scale=score_scale(shape.head_size),
            sinks=self.sinks.weight[cut(self._own_heads)] * rules.LOG2_E[0],  # the kernels' scores are in base 2
        )
        attended = batch.traced(f"{self.name}.attention", sparse_attention.attend(kernels, queries, keys, selected))
        # The values are rotated keys. Rotating back by the row's own position leaves only their relative positions.
        attended = formulas.rotated(kernels, attended, angles, inverse=True)
        return self._project_output(attended, batch)

    def _keys(self, x: Tensor, token_keys: Tensor, *, angles: Tensor, batch: Batch, past: Past) -> Tensor:
        """Cache this batch's keys and entries, and return all that its rows may attend to, as [keys, head_size]."""
        token_keys = self.seen(formulas.rotated(batch.kernels, self.key_norm(token_keys, batch), angles))
        if self.compressor:
            entries = self.compressor(x, self.rope, batch, past, cached_as="attention")
        else:
            entries = torch.zeros_like(token_keys)
        return past.with_keys(token_keys, entries)

    def _attended_slots(
        self, x: Tensor, query_latent: Tensor, *, locations: KeyLocations, batch: Batch, past: Past
    ) -> Tensor:
        """Return which of the `_keys` each row attends to: its window's, then its entries, then negative padding."""
        window_slots = past.key_rows(locations.slots(_window_positions(locations, self.shape.window)))
        if not self._rate:
            return window_slots
        if self.indexer:
            entry_ends = self.indexer(x, query_latent, rope=self.rope, batch=batch, past=past)
            batch.traced(f"{self.name}.selection", entry_ends + 1)  # so that padding is 0
        else:
            entry_ends = _all_entry_ends(locations, self._rate)
        entry_slots = past.entry_rows(locations.slots(entry_ends))
        return _joined_lists(window_slots, entry_slots, locations.positions)

    def _project_output(self, attended: Tensor, batch: Batch) -> Tensor:
        """Map [rows, heads, head_size] to [rows, hidden]: each group of heads by o_a_proj, and then all by o_b_proj."""
        by_group = attended.view(len(attended), -1, self.shape.group_width)
        group_weights = mapped(lambda rows: rows.unflatten(0, (-1, self.shape.group_rank)), self.grouped.matrix)
        narrowed = ops.by_head(batch, self.grouped.name, by_group, weight=group_weights)
        return self.out_proj(narrowed.flatten(1), batch)

    def share(self, count: int, index: int) -> Share:
        groups = span(self.shape.output_groups, count, index)
        return Share(in_proj=[scaled(groups, self.shape.group_width)], out_proj=scaled(groups, self.shape.group_rank))

    def keep(self, share: Share) -> None:
        (query_columns,) = share.in_proj
        self._own_heads = unscaled(query_columns, self.shape.head_size)
        self.grouped.narrow([share.out_proj])
