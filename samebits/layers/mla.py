"""Multi-head latent attention (MLA, from DeepSeek-V2) over the keys that an indexer selects (DSA), as in GLM-5.2.

The KV cache holds one small *latent* and one rotary key for each token, which all heads share. kv_b_proj would expand
the latent into each head's key and value. Engines usually do so in training and prefill, but in decode they *absorb*
kv_b_proj into the query and the output, and the two forms round differently. Here every pass takes the absorbed form:

    query = [q_nope @ key half of kv_b_proj, rope(q_rope)]    [rows, heads, latent_size + rope_size]
    key   = [latent, rope(k_rope)]                            [slots, latent_size + rope_size]
    out   = (softmax(query . key) @ latent) @ (value half of kv_b_proj).T
"""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from samebits import ops
from samebits.batch import Batch, MixedLora, ReplacedWeights
from samebits.distributed.group import span
from samebits.kernels.records import LoraTerm, SelectedKeys, score_scale
from samebits.layers.branch import Branch, Share, scaled, unscaled
from samebits.layers.checkpoint_layer import StoredTensor
from samebits.layers.linear import Linear
from samebits.layers.norm import Norm
from samebits.ops import formulas, sparse_attention
from samebits.ops.sparse_attention import KEY_BUFFER, VALUE_BUFFER, CacheColumns

_NORM_EPS = 1e-6  # for the norms in here, whatever the config says


@dataclass(frozen=True, kw_only=True)
class MlaShape:
    heads: int
    query_rank: int  # queries, too, come from a latent, of this size
    latent_size: int
    nope_size: int  # the values of a head's query that RoPE leaves alone
    rope_size: int  # those that it rotates
    value_size: int
    index_heads: int
    index_size: int
    index_top_k: int  # how many keys a row attends to

    @property
    def query_size(self) -> int:
        """The size of a head's query before absorption, which sets the softmax's scale."""
        return self.nope_size + self.rope_size

    @property
    def cache_widths(self) -> tuple[int, int]:
        """A token's width in the KV cache's two buffers: its latent with its rotary key, and the indexer's key."""
        return self.latent_size + self.rope_size, self.index_size

    @property
    def identity(self) -> dict[str, object]:
        """What the fingerprint hashes, so these keys never change."""
        return {
            "heads": self.heads,
            "query_rank": self.query_rank,
            "latent": self.latent_size,
            "plain": self.nope_size,
            "rotary": self.rope_size,
            "value": self.value_size,
            "index_heads": self.index_heads,
            "index_size": self.index_size,
            "top": self.index_top_k,
        }


class _Indexer(nn.Module):
    """DSA's lightning indexer, which selects each row's keys. That has no gradient, so LoRA does not reach it."""

    def __init__(self, name: str, *, layer: int, hidden: int, shape: MlaShape) -> None:
        super().__init__()
        self._shape = shape
        self._cache_columns = CacheColumns(layer, VALUE_BUFFER)
        self.seen = sparse_attention.SharedByAllRows()
        self.queries = Linear.unadapted(
            f"{name}.wq_b", inputs=shape.query_rank, outputs=shape.index_heads * shape.index_size
        )
        self.keys = Linear.unadapted(f"{name}.wk", inputs=hidden, outputs=shape.index_size)
        self.head_weights = Linear.unadapted(
            f"{name}.weights_proj", inputs=hidden, outputs=shape.index_heads, dtype=torch.float32
        )
        self.key_gain = StoredTensor(f"{name}.k_norm.weight", shape.index_size)
        self.key_bias = StoredTensor(f"{name}.k_norm.bias", shape.index_size)

    @torch.no_grad()
    def forward(self, x: Tensor, query_latent: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        """Return the positions that each row attends to, as int32 [rows, at most index_top_k], padded with -1."""
        kernels = batch.kernels
        keys = self.keys(x, batch)
        keys = formulas.layer_norm(kernels, keys, weight=self.key_gain.weight, bias=self.key_bias.weight, eps=_NORM_EPS)
        keys = formulas.rotated(kernels, keys, angles, last=False)
        keys = sparse_attention.with_past(batch, self.seen(keys), self._cache_columns)

        queries = self.queries(query_latent, batch).unflatten(1, (-1, self._shape.index_size))
        queries = formulas.rotated(kernels, queries, angles, last=False)
        weights = self.head_weights(x, batch)
        locations = sparse_attention.key_locations(batch)
        step = 1  # every position has a key
        return sparse_attention.select(kernels, queries, weights, keys, locations, step, self._shape.index_top_k)


class _Halves(NamedTuple):
    keys: Tensor  # [heads, nope_size, columns]
    values: Tensor  # [heads, value_size, columns]


class _LoraByHead(NamedTuple):
    lora_a: Tensor  # [heads, rank, inputs]
    lora_b: Tensor  # [heads, outputs, rank]


class _AbsorbedExpansion(Linear):
    """kv_b_proj, from the latent to each head's key and value.

    It never runs as such. Its halves run as two matmuls by head, and its LoRA term is split in the same way.
    """

    def __init__(self, name: str, shape: MlaShape) -> None:
        super().__init__(shape.latent_size, {name: shape.heads * (shape.nope_size + shape.value_size)})
        self._half_sizes = [shape.nope_size, shape.value_size]
        self._key_matmul = f"{name} keys"
        self._value_matmul = f"{name} values"
        self.routed_names = [self._key_matmul, self._value_matmul]

    def query_to_latent(self, queries: Tensor, batch: Batch) -> Tensor:
        """Map queries [rows, heads, nope_size] to [rows, heads, latent_size], by the key half transposed."""
        return self._by_head(self._key_matmul, queries, batch)

    def latent_to_value(self, attended: Tensor, batch: Batch) -> Tensor:
        """Map attention's output [rows, heads, latent_size] to [rows, heads, value_size], by the value half."""
        return self._by_head(self._value_matmul, attended, batch)

    def _by_head(self, matmul: str, x: Tensor, batch: Batch) -> Tensor:
        """Run one of the two matmuls, with the batch's LoRA term or replaced weight for kv_b_proj."""
        lora = batch.lora
        if not (isinstance(lora, ReplacedWeights) and self.name in lora.matrices):
            weight = self._half_for(matmul, batch.kernels.dequantise(self.matrix))
            return ops.by_head(self._with_routed_lora(batch), matmul, x, weight=weight)

        weight = self._half_for(matmul, batch.kernels.dequantise(lora.matrices[self.name]))
        leaves = {matmul: self._half_for(matmul, lora.leaves[self.name])} if lora.leaves else {}
        batch = copy.copy(batch)
        batch.lora = ReplacedWeights({matmul: weight}, leaves)
        return ops.by_head(batch, matmul, x, weight=weight)

    def _half_for(self, matmul: str, matrix: Tensor) -> Tensor:
        """Return a view [heads, outputs, inputs] of the half of kv_b_proj's `matrix` that this matmul reads."""
        halves = self._halves(matrix)
        return halves.keys.mT if matmul == self._key_matmul else halves.values

    def routed(self, lora: LoraTerm) -> dict[str, LoraTerm]:
        split_leaves = {}
        if ops.leaves(lora):
            leaf_a, leaf_b = ops.leaves(lora)
            split_leaves = self._split_lora(leaf_a, leaf_b)  # as views, through which gradients reach the whole leaves
        return {
            name: ops.TrainableLoraTerm(
                lora_a=lora_a.contiguous(),
                lora_b=lora_b.contiguous(),
                scale=lora.scale,
                leaves=split_leaves.get(name, ()),
            )
            for name, (lora_a, lora_b) in self._split_lora(lora.lora_a, lora.lora_b).items()
        }

    def _halves(self, matrix: Tensor) -> _Halves:
        """Split a matrix that has a row for each of kv_b_proj's outputs."""
        keys, values = matrix.unflatten(0, (-1, sum(self._half_sizes))).split(self._half_sizes, dim=1)
        return _Halves(keys, values)

    def _split_lora(self, lora_a: Tensor, lora_b: Tensor) -> dict[str, _LoraByHead]:
        b_halves = self._halves(lora_b)
        a_by_head = lora_a.expand(len(b_halves.keys), *lora_a.shape)
        return {
            # The key half runs transposed, and (B @ A).T is A.T @ B.T, so the two swap roles.
            self._key_matmul: _LoraByHead(lora_a=b_halves.keys.mT, lora_b=a_by_head.mT),
            self._value_matmul: _LoraByHead(lora_a=a_by_head, lora_b=b_halves.values),
        }

    def _with_routed_lora(self, batch: Batch) -> Batch:
        """Return a batch that has the halves' LoRA terms. A loaded adapter brings them; one in training does not."""
        lora = batch.lora
        if isinstance(lora, MixedLora) or self.name not in lora or self._key_matmul in lora:
            return batch
        batch = copy.copy(batch)
        batch.lora = self.routed(lora[self.name])
        return batch


class MultiHeadLatentAttention(Branch):
    """Sparse MLA. `indexer_layer` is the layer whose indexer selects its keys: its own `layer`, or an earlier one."""

    def __init__(
        self, name: str, *, layer: int, indexer_layer: int, hidden: int, shape: MlaShape, rope: Tensor
    ) -> None:
        super().__init__()
        self.name = name
        self.layer = layer
        self.indexer_layer = indexer_layer
        self.shape = shape
        self.rope = rope
        self.most_shares = shape.heads

        latent_modules = {
            f"{name}.q_a_proj": shape.query_rank,
            f"{name}.kv_a_proj_with_mqa": shape.latent_size + shape.rope_size,
        }
        self.down = Linear(hidden, latent_modules)
        self.query_norm = Norm(f"{name}.q_a_layernorm", size=shape.query_rank, eps=_NORM_EPS)
        self.latent_norm = Norm(f"{name}.kv_a_layernorm", size=shape.latent_size, eps=_NORM_EPS)
        self.in_proj = Linear(shape.query_rank, {f"{name}.q_b_proj": shape.heads * shape.query_size})
        self.expansion = _AbsorbedExpansion(f"{name}.kv_b_proj", shape)
        self.seen = sparse_attention.SharedByAllRows()
        self.out_proj = Linear(shape.heads * shape.value_size, {f"{name}.o_proj": hidden})
        self.indexer = None
        if indexer_layer == layer:
            self.indexer = _Indexer(f"{name}.indexer", layer=layer, hidden=hidden, shape=shape)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """Map x [rows, hidden] to [rows, hidden]."""
        shape = self.shape
        locations = sparse_attention.key_locations(batch)
        angles = self.rope[locations.positions]

        down_sizes = [shape.query_rank, shape.latent_size, shape.rope_size]
        query_latent, kv_latent, key_rope = self.down(x, batch).split(down_sizes, dim=1)
        query_latent = self.query_norm(query_latent, batch)
        keys = self._keys(kv_latent, key_rope, angles=angles, batch=batch)

        # A layer that is being recomputed for the backward pass finds its selection already there.
        if self.indexer and self.layer not in batch.selections:
            batch.selections[self.layer] = self.indexer(x, query_latent, angles=angles, batch=batch)
            batch.traced(f"{self.name}.selection", batch.selections[self.layer] + 1)  # so that padding is 0

        queries = self._queries(query_latent, angles, batch)
        selected = SelectedKeys(
            slots=locations.slots(batch.selections[self.indexer_layer]),
            value_size=shape.latent_size,
            scale=score_scale(shape.query_size),
        )
        attended = sparse_attention.attend(batch.kernels, queries, keys, selected)
        batch.traced(f"{self.name}.attention", attended)
        return self.out_proj(self.expansion.latent_to_value(attended, batch).flatten(1), batch)

    def _keys(self, kv_latent: Tensor, key_rope: Tensor, *, angles: Tensor, batch: Batch) -> Tensor:
        """Cache this batch's keys, and return all keys as [slots, latent_size + rope_size]."""
        kv_latent = self.latent_norm(kv_latent, batch)
        key_rope = formulas.rotated(batch.kernels, key_rope, angles)
        keys = batch.traced(f"{self.name}.keys", torch.cat([kv_latent, key_rope], dim=1))
        return sparse_attention.with_past(batch, self.seen(keys), CacheColumns(self.layer, KEY_BUFFER))

    def _queries(self, query_latent: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        """Return the absorbed queries, as [rows, heads, latent_size + rope_size]."""
        shape = self.shape
        queries = self.in_proj(query_latent, batch).unflatten(1, (-1, shape.query_size))
        query_nope, query_rope = queries.split([shape.nope_size, shape.rope_size], dim=2)
        absorbed = self.expansion.query_to_latent(query_nope, batch)
        return torch.cat([absorbed, formulas.rotated(batch.kernels, query_rope, angles)], dim=2)

    def share(self, count: int, index: int) -> Share:
        heads = span(self.shape.heads, count, index)
        return Share(in_proj=[scaled(heads, self.shape.query_size)], out_proj=scaled(heads, self.shape.value_size))

    def keep(self, share: Share) -> None:
        heads = unscaled(share.out_proj, self.shape.value_size)
        self.expansion.narrow([scaled(heads, self.shape.nope_size + self.shape.value_size)])
