"""Gated DeltaNet (Yang et al., 2024), the linear attention of Qwen3.5.

In place of a KV cache, each head keeps one float32 state S [key_size, value_size]. After a short causal convolution
over q, k and v, each token does this:

    S = S * decay                          forget
    S = S + outer(k, (v - k @ S) * beta)   the delta rule: move what k recalls toward v
    o = q @ S

Its output is `RMSNorm(o) * silu(z)`. The usual chunked form of the recurrence rounds differently from decode, so here
every forward pass goes token by token. Only the backward pass is chunked.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from samebits import ops
from samebits.batch import Batch
from samebits.distributed.group import cut
from samebits.kernels.interface import Kernels
from samebits.kernels.records import DeltaNetWeights, Sequences
from samebits.layers.branch import Branch, Share, scaled, share_heads
from samebits.layers.checkpoint_layer import StoredTensor
from samebits.layers.linear import Linear
from samebits.ops.deltanet_weights import DeltaRuleGradients, decay_gradients, with_convolution
from samebits.prefix_tree import PrefixTree


@dataclass(frozen=True, kw_only=True)
class DeltaNetShape:
    key_heads: int  # several value heads share each query and key head
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # the convolution's length

    @property
    def qkv_widths(self) -> list[int]:
        """The widths of a row's queries, keys and values."""
        key_width = self.key_heads * self.key_size
        return [key_width, key_width, self.value_heads * self.value_size]

    @property
    def identity(self) -> dict[str, object]:
        """What the fingerprint hashes, so these keys never change."""
        return {
            "key_heads": self.key_heads,
            "value_heads": self.value_heads,
            "key_size": self.key_size,
            "value_size": self.value_size,
            "taps": self.taps,
        }


def _output_gates(projected: Tensor, weights: DeltaNetWeights) -> Tensor:
    """Return a view of z [rows, value_heads, value_size], from rows that hold q, k, v, z, b and a."""
    start = weights.channels
    stop = start + weights.value_heads * weights.value_size
    return projected[:, start:stop].unflatten(1, (weights.value_heads, weights.value_size))


def _unfolded_delta_rule(kernels: Kernels, projected: Tensor, weights: DeltaNetWeights, tree: PrefixTree) -> Tensor:
    """Run the recurrence over every sequence of a tree from its start, and return the outputs of the tree's rows.

    That repeats the shared prefixes, but the recurrence is a small part of the layer's work.
    """
    outputs = []
    for part in tree.unfolded:
        recalled, _ = kernels.delta_rule(projected[part.tokens.sources], weights, part.sequences, states=None)
        outputs.append(recalled[part.own_tokens])
    return torch.cat(outputs)


def _recurrence_gradients(
    kernels: Kernels,
    grad: Tensor,
    projected: Tensor,
    *,
    saved: Sequence[Tensor],
    weights: DeltaNetWeights,
    sequences: Sequences,
    trained: bool,
) -> DeltaRuleGradients:
    """Go back through the recurrence and the convolution, whose weight gets a gradient if it is `trained`."""
    if trained:
        return with_convolution(kernels, grad, projected, saved=saved, weights=weights, sequences=sequences)
    return DeltaRuleGradients(kernels.delta_rule_backward(grad, projected, saved, weights, sequences), convolution=None)


def _unfolded_gradients(
    kernels: Kernels, grad: Tensor, projected: Tensor, *, weights: DeltaNetWeights, tree: PrefixTree, trained: bool
) -> DeltaRuleGradients:
    """Do the same for a tree, part by part. To save memory, it runs the forward kernel again."""
    total = torch.zeros_like(projected, dtype=torch.float32)
    grad_convolution = torch.zeros_like(weights.convolution, dtype=torch.float32) if trained else None
    for part in tree.unfolded:
        whole = projected[part.tokens.sources]
        recalled, saved = kernels.delta_rule(whole, weights, part.sequences, states=None)
        grad_recalled = recalled.zero_().index_copy_(0, part.own_tokens, grad[part.own_rows])
        term = _recurrence_gradients(
            kernels, grad_recalled, whole, saved=saved, weights=weights, sequences=part.sequences, trained=trained
        )
        total += ops.sum_copies(term.projected, part.tokens)
        if grad_convolution is not None and term.convolution is not None:
            grad_convolution += term.convolution
        del whole, recalled, saved, grad_recalled, term  # before the next part's are made
    return DeltaRuleGradients(total.bfloat16(), grad_convolution)


class _GatedDeltaRule(Function):
    """The convolution, the recurrence and the gated norm.

    It saves its input, the recurrence's output for the norm's gradient, and whatever the kernel asks to keep. A state
    for every token would be far too large, so the backward kernel makes those again. `trained` has the convolution,
    A_log, dt_bias and the norm's weight, or nothing if they are frozen.
    """

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, batch: Batch, module: "GatedDeltaNet", weights: DeltaNetWeights, *trained: Tensor
    ) -> Tensor:
        kernels = batch.kernels
        norm_weight: Tensor = module.norm.weight
        if trained:
            convolution, a_log, dt_bias, norm_weight = (weight.detach() for weight in trained)
            weights = replace(weights, convolution=convolution, a_log=a_log, dt_bias=dt_bias)
        states = None
        if batch.cache and batch.cache.recurrent:
            states = batch.cache.recurrent(module.layer)
        kept_by_kernel: Sequence[Tensor] = ()
        if batch.tree:
            recalled = _unfolded_delta_rule(kernels, projected, weights, batch.tree)
        elif batch.cache and batch.cache.tentative_recurrence:
            recalled = batch.cache.tentative_recurrence(module.layer, projected, weights)
        else:
            recalled, kept_by_kernel = kernels.delta_rule(projected, weights, batch.sequences, states)
        batch.traced(f"{module.name}.recurrence", recalled)

        ctx.kernels = kernels
        ctx.sequences = batch.sequences
        ctx.tree = batch.tree
        ctx.weights = weights
        ctx.is_trained = bool(trained)
        ctx.norm_weight = norm_weight
        ctx.eps = module.eps
        ctx.save_for_backward(projected, recalled, *kept_by_kernel)
        gates = _output_gates(projected, weights)
        return kernels.output_gate(recalled, gates, weight=norm_weight, eps=module.eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels: Kernels = ctx.kernels
        projected, recalled, *kept_by_kernel = ctx.saved_tensors
        gates = _output_gates(projected, ctx.weights)
        grad_recalled, grad_gates = kernels.output_gate_backward(
            grad.contiguous(), recalled, gates, weight=ctx.norm_weight, eps=ctx.eps
        )
        if ctx.tree:
            grad_projected, grad_convolution = _unfolded_gradients(
                kernels, grad_recalled, projected, weights=ctx.weights, tree=ctx.tree, trained=ctx.is_trained
            )
        else:
            grad_projected, grad_convolution = _recurrence_gradients(
                kernels,
                grad_recalled,
                projected,
                saved=kept_by_kernel,
                weights=ctx.weights,
                sequences=ctx.sequences,
                trained=ctx.is_trained,
            )
        _output_gates(grad_projected, ctx.weights).copy_(grad_gates)
        if not ctx.is_trained:
            return grad_projected, None, None, None

        grad_a_log, grad_dt_bias = decay_gradients(grad_projected, projected, ctx.weights)
        grad_norm = kernels.gain_gradient(grad.contiguous() * functional.silu(gates.float()), recalled, ctx.eps)
        return grad_projected, None, None, None, grad_convolution, grad_a_log, grad_dt_bias, grad_norm


class GatedDeltaNet(Branch):
    """A Gated DeltaNet layer. `layer` is its place in the sampler's store of recurrent states."""

    mixes_rows = True

    def __init__(self, name: str, *, layer: int, hidden: int, shape: DeltaNetShape, eps: float) -> None:
        super().__init__()
        self.name = name
        self.layer = layer
        self.shape = shape
        self.eps = eps
        self.most_shares = shape.value_heads

        value_width = shape.value_heads * shape.value_size
        input_modules: dict[str, int | list[int]] = {
            f"{name}.in_proj_qkv": shape.qkv_widths,
            f"{name}.in_proj_z": value_width,  # the output gate
            f"{name}.in_proj_b": shape.value_heads,  # beta = sigmoid(b)
            f"{name}.in_proj_a": shape.value_heads,  # decay = exp(-exp(A_log) * softplus(a + dt_bias))
        }
        self.in_proj = Linear(hidden, input_modules)
        self.out_proj = Linear(value_width, {f"{name}.out_proj": hidden})
        self.convolution = StoredTensor(f"{name}.conv1d.weight", sum(shape.qkv_widths), 1, shape.taps)
        self.a_log = StoredTensor(f"{name}.A_log", shape.value_heads, may_be_float32=True)
        self.dt_bias = StoredTensor(f"{name}.dt_bias", shape.value_heads, may_be_float32=True)
        self.norm = StoredTensor(f"{name}.norm.weight", shape.value_size, may_be_float32=True)
        self._share = self.share(count=1, index=0)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """Map x [rows, hidden] to [rows, hidden]."""
        weights = self.own_weights()
        small_weights = (weights.convolution, weights.a_log, weights.dt_bias, self.norm.weight)
        trained = small_weights if self.norm.weight.requires_grad else ()
        gated = _GatedDeltaRule.apply(self.in_proj(x, batch), batch, self, weights, *trained).flatten(1)
        return self.out_proj(batch.traced(f"{self.name}.norm", gated), batch)

    def own_weights(self) -> DeltaNetWeights:
        """Return the small weights of this rank's heads. Every rank holds those of all heads."""
        query_columns, key_columns, value_columns, _, heads, _ = self._share.in_proj
        convolution: Tensor = self.convolution.weight
        if len(heads) < self.shape.value_heads:
            queries, keys, values = convolution.split(self.shape.qkv_widths)
            convolution = torch.cat([queries[cut(query_columns)], keys[cut(key_columns)], values[cut(value_columns)]])
        return DeltaNetWeights(
            key_heads=len(key_columns) // self.shape.key_size,
            value_heads=len(heads),
            key_size=self.shape.key_size,
            value_size=self.shape.value_size,
            convolution=convolution,
            a_log=self.a_log.weight[cut(heads)],
            dt_bias=self.dt_bias.weight[cut(heads)],
        )

    def share(self, count: int, index: int) -> Share:
        shape = self.shape
        heads, key_heads = share_heads(heads=shape.value_heads, groups=shape.key_heads, count=count, index=index)
        key_columns = scaled(key_heads, shape.key_size)
        value_columns = scaled(heads, shape.value_size)
        return Share(
            in_proj=[key_columns, key_columns, value_columns, value_columns, heads, heads],  # q, k, v, z, b and a
            out_proj=value_columns,
        )

    def keep(self, share: Share) -> None:
        self._share = share
