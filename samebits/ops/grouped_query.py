"""Causal grouped-query attention, from the output of the joint QKV matmul: QK-norm, RoPE, the KV cache, and softmax.

Training, prefill and decode all run the same two kernels. They differ only in where the keys and values are written: to
the sampler's KV cache, or to scratch tensors with a slot for each row.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from samebits.batch import Batch
from samebits.kernels.interface import Kernels
from samebits.kernels.records import QkvLayout, Sequences
from samebits.prefix_tree import PrefixTree


class _Heads(NamedTuple):
    queries: Tensor  # [rows, query_heads, size]
    keys: Tensor  # [rows, kv_heads, size]
    values: Tensor  # [rows, kv_heads, size]


def _split_heads(kernels: Kernels, qkv: Tensor, layout: QkvLayout, sequences: Sequences) -> _Heads:
    """Split qkv into normed and rotated heads, for a pass that has no KV cache."""
    rows = len(qkv)
    keys = qkv.new_empty(rows, layout.kv_heads, layout.size)
    values = qkv.new_empty(rows, layout.kv_heads, layout.size)
    slots = torch.arange(rows, device=qkv.device)
    queries = kernels.qkv_rope(qkv.detach(), layout, sequences.positions, keys=keys, values=values, slots=slots)
    return _Heads(queries, keys, values)


class _Attention(Function):
    """As FlashAttention does, it saves the output and the log-sum-exp, from which the softmax can be made again.

    It also saves qkv. The rotated heads are cheaper to redo from that than to keep. The `trained_norms` are the
    layout's query and key norms, or none if they are frozen.
    """

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, batch: Batch, layer: int, layout: QkvLayout, *trained_norms: Tensor) -> Tensor:
        ctx.trains_norms = bool(trained_norms)
        if trained_norms:
            query_norm, key_norm = trained_norms
            layout = replace(layout, query_norm=query_norm.detach(), key_norm=key_norm.detach())
        out, log_sum_exp = _attend_once(qkv, batch, layer, layout)
        ctx.kernels = batch.kernels
        ctx.layout = layout
        ctx.sequences = batch.sequences
        ctx.tree = batch.tree
        ctx.save_for_backward(qkv, out, log_sum_exp)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels: Kernels = ctx.kernels
        tree: PrefixTree | None = ctx.tree
        qkv, out, log_sum_exp = ctx.saved_tensors
        heads = _split_heads(kernels, qkv, ctx.layout, ctx.sequences)
        sequences = tree.whole_trees if tree else ctx.sequences
        reader_ends = tree.reader_ends if tree else None
        grad_heads = kernels.attend_backward(grad.contiguous(), heads, out, log_sum_exp, sequences, reader_ends)
        positions = ctx.sequences.positions
        grad_norms = _norm_gradients(kernels, grad_heads, qkv, ctx.layout, positions) if ctx.trains_norms else []
        grad_qkv = kernels.qkv_rope_backward(grad_heads, qkv, ctx.layout, positions)
        return grad_qkv, None, None, None, *grad_norms


def _norm_gradients(
    kernels: Kernels, grad_heads: Sequence[Tensor], qkv: Tensor, layout: QkvLayout, positions: Tensor
) -> list[Tensor]:
    """Return the gradients of the query norm's and the key norm's weights, from those of the rotated heads."""
    head_counts = [layout.query_heads, layout.kv_heads, layout.kv_heads]
    only_rope = replace(layout, query_norm=None, key_norm=None)
    grad_normed = kernels.qkv_rope_backward(grad_heads, qkv, only_rope, positions)
    grad_queries, grad_keys, _ = grad_normed.unflatten(1, (-1, layout.size)).split(head_counts, dim=1)
    queries, keys, _ = qkv.unflatten(1, (-1, layout.size)).split(head_counts, dim=1)
    return [
        kernels.gain_gradient(grad_queries, queries, layout.eps),
        kernels.gain_gradient(grad_keys, keys, layout.eps),
    ]


def _attend_once(qkv: Tensor, batch: Batch, layer: int, layout: QkvLayout) -> tuple[Tensor, Tensor]:
    """Return attention's output and log-sum-exp. When a layer is recomputed, they are those of its first run."""
    kept = batch.kept_attention
    if kept and layer in kept:
        return kept.pop(layer)
    queries, keys, values = _split_heads(batch.kernels, qkv, layout, batch.sequences)
    out, log_sum_exp = batch.kernels.attend(queries, keys, values, batch.sequences)
    if kept is not None:
        kept[layer] = (out.detach(), log_sum_exp)
    return out, log_sum_exp


def attention(batch: Batch, name: str, layer: int, qkv: Tensor, heads: QkvLayout) -> Tensor:
    """Attend from qkv [rows, (query_heads + 2 * kv_heads) * size], and return [rows, query_heads * size].

    `layer` is the place in the KV cache, if the batch has one. `name` starts the names of the traced operations.
    """
    kernels = batch.kernels
    sequences = batch.sequences
    cache = batch.cache
    if qkv.requires_grad:
        trained_norms = [norm for norm in (heads.query_norm, heads.key_norm) if norm is not None and norm.requires_grad]
        return _Attention.apply(qkv, batch, layer, heads, *trained_norms).flatten(1)

    if cache is None:
        queries, keys, values = _split_heads(kernels, qkv, heads, sequences)
    else:
        keys, values = cache.layer(layer)
        queries = kernels.qkv_rope(qkv, heads, sequences.positions, keys=keys, values=values, slots=cache.slots)
    if batch.tracer:
        new_keys = keys if cache is None else keys[cache.slots]
        batch.tracer(f"{name}.rope", torch.cat([queries, new_keys], dim=1))

    out, _ = kernels.attend(queries, keys, values, sequences)
    return batch.traced(f"{name}.attention", out.flatten(1))


class _SigmoidGate(Function):
    """`x * sigmoid(gates)`. It saves both inputs, since each one's gradient needs the gates, and theirs needs x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gates: Tensor, kernels: Kernels) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(x, gates)
        return kernels.output_gate(x, gates, weight=None, eps=0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels: Kernels = ctx.kernels
        x, gates = ctx.saved_tensors
        grad_x, grad_gates = kernels.output_gate_backward(grad.contiguous(), x, gates, weight=None, eps=0.0)
        return grad_x, grad_gates, None


def gated_attention(batch: Batch, name: str, layer: int, qkv: Tensor, heads: QkvLayout) -> Tensor:
    """Run `attention` with a sigmoid gate on its output (Qiu et al., 2025), as Qwen3.5 does.

    In qkv, each head's query is followed by that head's gate.
    """
    gated_width = 2 * heads.query_heads * heads.size
    queries_and_gates, keys_and_values = qkv.split([gated_width, qkv.shape[1] - gated_width], dim=1)
    queries, gates = queries_and_gates.unflatten(1, (-1, 2, heads.size)).unbind(2)
    ungated_qkv = torch.cat([queries, keys_and_values.unflatten(1, (-1, heads.size))], dim=1).flatten(1)

    out = attention(batch, name, layer=layer, qkv=ungated_qkv, heads=heads)
    out = _SigmoidGate.apply(out.view(queries.shape), gates, batch.kernels)
    return batch.traced(f"{name}.gate", out.flatten(1))
