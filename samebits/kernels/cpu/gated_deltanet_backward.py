"""Gated DeltaNet's backward pass: the layer is run again in its chunked form, in ordinary float32, under autograd."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from samebits.kernels.records import DeltaNetWeights, Sequences
from samebits.kernels.rules import DELTA_EPS
from samebits.runtime.threads import map_blocks

_CHUNK_TOKENS = 64


class _Chunk(NamedTuple):
    """The recurrence's inputs for some consecutive tokens."""

    q: Tensor  # [value heads, tokens, key size]
    k: Tensor  # [value heads, tokens, key size]
    v: Tensor  # [value heads, tokens, value size]
    beta: Tensor  # [value heads, tokens, 1]
    log_decay: Tensor  # [value heads, tokens, 1]


def _for_each_value_head(x: Tensor, weights: DeltaNetWeights) -> Tensor:
    """Repeat queries or keys [tokens, key width] as [tokens, value heads, key size]."""
    heads = x.unflatten(1, (-1, weights.key_size))
    return heads.repeat_interleave(weights.value_heads // weights.key_heads, dim=1)


def _l2_normalise(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + DELTA_EPS).rsqrt()


def _split_tokens(x: Tensor) -> Sequence[Tensor]:
    """Cut [tokens, heads, size] into chunks [heads, chunk tokens, size]."""
    return x.transpose(0, 1).split(_CHUNK_TOKENS, dim=1)


def _chunks(x: Tensor, weights: DeltaNetWeights) -> list[_Chunk]:
    """Compute the recurrence's inputs from one sequence's float32 rows."""
    widths = [weights.channels, weights.value_width, weights.value_heads, weights.value_heads]
    channels, _output_gates, b, a = x.split(widths, dim=1)

    padded = functional.pad(channels.T, (weights.convolution.shape[-1] - 1, 0))
    mixed = functional.silu(functional.conv1d(padded, weights.convolution.float(), groups=weights.channels)).T
    q, k, v = mixed.split([weights.key_width, weights.key_width, weights.value_width], dim=1)
    q = _for_each_value_head(q, weights)
    k = _for_each_value_head(k, weights)
    q = _l2_normalise(q)
    k = _l2_normalise(k)
    log_decay = -weights.a_log.float().exp() * functional.softplus(a + weights.dt_bias)
    q = q * weights.key_size**-0.5
    v = v.unflatten(1, (-1, weights.value_size))
    beta = b.sigmoid()

    by_field = [_split_tokens(field) for field in (q, k, v, beta[..., None], log_decay[..., None])]
    return [_Chunk._make(fields) for fields in zip(*by_field, strict=True)]


def _chunked_forward(x: Tensor, weights: DeltaNetWeights) -> Tensor:
    """Return one sequence's output [tokens, value heads, value size]."""
    state = torch.zeros(weights.value_heads, weights.key_size, weights.value_size)
    outputs = []
    for q, k, v, beta, log_decay in _chunks(x, weights):
        # The log of the decay from the chunk's start to each token, and the decay from each token to each later one.
        cumulative = log_decay.cumsum(1)
        decay_between = (cumulative - cumulative.mT).tril().exp().tril()

        # A token's delta depends on those of the tokens before it, which makes a triangular system.
        coupling = beta * (k @ k.mT) * decay_between
        targets = beta * (v - cumulative.exp() * k @ state)
        deltas = torch.linalg.solve_triangular(coupling, targets, upper=False, unitriangular=True)

        from_state = cumulative.exp() * q @ state
        from_chunk = (q @ k.mT * decay_between) @ deltas
        outputs.append(from_state + from_chunk)

        decayed_state = cumulative[:, -1:].exp() * state
        decay_to_end = (cumulative[:, -1:] - cumulative).exp()
        state = decayed_state + (decay_to_end * k).mT @ deltas
    return torch.cat(outputs, dim=1).transpose(0, 1)


def delta_rule_backward(
    grad: Tensor, x: Tensor, saved: Sequence[Tensor], layer: DeltaNetWeights, sequences: Sequences
) -> Tensor:
    """See `Kernels.delta_rule_backward`. A CPU's forward pass keeps nothing."""
    assert sequences.starts is not None
    grad_x = torch.empty_like(x)

    def compute(bounds: tuple[int, int]) -> None:
        start, end = bounds
        with torch.enable_grad():
            rows = x[start:end].detach().float().requires_grad_()
            out = _chunked_forward(rows, layer)
            (grad_rows,) = torch.autograd.grad(out, rows, grad[start:end].float())
        grad_x[start:end] = grad_rows

    map_blocks(compute, list(pairwise(sequences.starts.tolist())))
    return grad_x
