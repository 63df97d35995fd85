"""The backward passes on a CPU: plain torch, in float32. `interface.Kernels` documents each method."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from samebits.kernels.cpu import gated_deltanet_backward
from samebits.kernels.cpu.blocks import for_row_blocks, tiled_matmul
from samebits.kernels.interface import Kernels
from samebits.kernels.quantised import Matrix
from samebits.kernels.records import Distribution, QkvLayout, Sequences
from samebits.runtime.threads import map_blocks

_SQUARES_PER_PART = 2**20  # Up to 2^24 of them would fit an int64.

_LEAST_HEAD_PRODUCTS = 1 << 19  # With less work for each head, a sequence's heads are one block.


def _rms_norm_gradient(grad: Tensor, x: Tensor, weight: Tensor, eps: float, gain_offset: float) -> Tensor:
    """Return the float32 gradient of an RMSNorm's input x [..., size]."""
    x = x.to(torch.float32, copy=True)
    inverse_rms = x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    normed = x.mul_(inverse_rms)
    grad = grad * (weight.float() + gain_offset)
    # Scaling x does not change its norm, so the gradient loses its part along x.
    along_x = (grad * normed).mean(-1, keepdim=True)
    return grad.addcmul_(normed, along_x, value=-1).mul_(inverse_rms)


def _norm_and_rope_gradient(
    grad: Tensor, x: Tensor, norm_weight: Tensor | None, angles: Tensor, heads: QkvLayout
) -> Tensor:
    """Return the bf16 gradient of queries or keys x [rows, heads, size], from before their QK-norm and RoPE."""
    cos, sin = angles.chunk(2, dim=-1)
    half = cos.shape[-1]
    lower, upper, unrotated = grad.float().split([half, half, heads.size - 2 * half], dim=-1)
    grad = torch.cat([lower * cos + upper * sin, upper * cos - lower * sin, unrotated], dim=-1)
    if norm_weight is not None:
        grad = _rms_norm_gradient(grad, x, norm_weight, eps=heads.eps, gain_offset=heads.gain_offset)
    return grad.bfloat16()


def _heads_first(x: Tensor, rows: slice) -> Tensor:
    """Return one sequence of x [rows, heads, size] as torch's attention takes it: float32 [1, heads, tokens, size]."""
    return x[None, rows].transpose(1, 2).float()


def _rows_first(x: Tensor) -> Tensor:
    """Turn [1, heads, tokens, size] back into [tokens, heads, size]."""
    return x[0].transpose(0, 1)


def _whole_sequence_gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """Run torch's own attention under autograd. All tensors are as `_heads_first` gives them."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    with torch.enable_grad():
        recomputed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return torch.autograd.grad(recomputed, (q, k, v), grad)


def _partial_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *, out: Tensor, log_sum_exp: Tensor
) -> Sequence[Tensor]:
    """Return the terms of these keys, in a softmax that has other keys too and so cannot be run again from here.

    The first query is in the row of the first key. There may be more queries than keys.
    """
    kv_heads = k.shape[1]
    group_size = q.shape[1] // kv_heads
    grad_q, grad_k, grad_v = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad_out=grad,
        query=q,
        key=k.repeat_interleave(group_size, dim=1),
        value=v.repeat_interleave(group_size, dim=1),
        out=out,
        logsumexp=log_sum_exp * math.log(2),  # ours is in base 2
        dropout_p=0.0,
        is_causal=True,
    )
    by_kv_head = (kv_heads, group_size)
    return grad_q, grad_k.unflatten(1, by_kv_head).sum(2), grad_v.unflatten(1, by_kv_head).sum(2)


def _by_heads(
    gradients: Callable[..., Sequence[Tensor]], grad: Tensor, q: Tensor, k: Tensor, v: Tensor, **results: Tensor
) -> Sequence[Tensor]:
    """Call one of the two functions above, with each query head as a block. `results` are the forward pass's."""
    _, query_heads, queries, size = q.shape
    _, kv_heads, keys, _ = k.shape
    if queries * keys * size < _LEAST_HEAD_PRODUCTS:
        return gradients(grad, q, k, v, **results)
    group_size = query_heads // kv_heads

    def of_head(head: int) -> Sequence[Tensor]:
        own = slice(head, head + 1)
        shared = slice(head // group_size, head // group_size + 1)
        own_results = {name: x[:, own] for name, x in results.items()}
        return gradients(grad[:, own], q[:, own], k[:, shared], v[:, shared], **own_results)

    by_head = map_blocks(of_head, range(query_heads))
    grad_q, grad_k, grad_v = (torch.cat(heads, dim=1) for heads in zip(*by_head, strict=True))
    by_kv_head = (kv_heads, group_size)
    return grad_q, grad_k.unflatten(1, by_kv_head).sum(2), grad_v.unflatten(1, by_kv_head).sum(2)


def _tree_gradients(
    grad: Tensor, inputs: Sequence[Tensor], *, out: Tensor, log_sum_exp: Tensor, reader_ends: Tensor
) -> Sequence[Tensor]:
    """Take together each run of keys that have the same last reader."""
    queries, keys, values = inputs
    grad_queries, grad_keys, grad_values = (torch.zeros(x.shape) for x in inputs)
    ends, key_counts = reader_ends.unique_consecutive(return_counts=True)
    start = 0
    for end, key_count in zip(ends.tolist(), key_counts.tolist(), strict=True):
        key_rows = slice(start, start + key_count)
        readers = slice(start, end)
        grad_q, grad_k, grad_v = _by_heads(
            _partial_gradients,
            _heads_first(grad, readers),
            q=_heads_first(queries, readers),
            k=_heads_first(keys, key_rows),
            v=_heads_first(values, key_rows),
            out=_heads_first(out, readers),
            log_sum_exp=_heads_first(log_sum_exp, readers),
        )
        grad_queries[readers] += _rows_first(grad_q)
        grad_keys[key_rows] = _rows_first(grad_k)
        grad_values[key_rows] = _rows_first(grad_v)
        start += key_count
    return grad_queries, grad_keys, grad_values


class TorchBackward(Kernels):
    """The backward half of `CpuKernels`."""

    def backward_matmul(self, a: Tensor, b: Matrix, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
        return tiled_matmul(a, self.dequantise(b), dtype, into)

    def norm_backward(
        self, grad: Tensor, grad_sum: Tensor | None, x: Tensor, weight: Tensor, eps: float, gain_offset: float
    ) -> Tensor:
        grad_x = torch.empty(x.shape, dtype=torch.bfloat16)

        def compute(rows: slice) -> None:
            unrounded = _rms_norm_gradient(grad[rows], x[rows], weight, eps=eps, gain_offset=gain_offset)
            if grad_sum is not None:
                unrounded.add_(grad_sum[rows])
            grad_x[rows] = unrounded

        for_row_blocks(compute, x)
        return grad_x

    def gain_gradient(self, grad: Tensor, x: Tensor, eps: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float32).square() / x.shape[2]
        normed = x * (mean_square + eps).rsqrt()
        return normed.mul_(grad).sum(dim=(0, 1))

    def integer_squares(self, x: Tensor, unit: Tensor) -> Tensor:
        sums = [(part / unit).square_().round_().sum(dtype=torch.int64) for part in x.split(_SQUARES_PER_PART)]
        return torch.stack(sums)

    def swiglu_backward(self, grad: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        grad_gate_up = torch.empty_like(gate_up)
        grad_gate, grad_up = grad_gate_up.chunk(2, dim=-1)

        def compute(rows: slice) -> None:
            grad_out = grad[rows].float()
            gate, up = gate_up[rows].float().chunk(2, dim=-1)
            grad_gate[rows] = torch.ops.aten.silu_backward(grad_out * up, gate)
            grad_up[rows] = functional.silu(gate).mul_(grad_out)

        for_row_blocks(compute, gate_up)
        return grad_gate_up, self.swiglu(gate_up)

    def qkv_rope_backward(self, grads: Sequence[Tensor], qkv: Tensor, layout: QkvLayout, positions: Tensor) -> Tensor:
        grad_q, grad_k, grad_v = grads
        head_counts = [layout.query_heads, layout.kv_heads, layout.kv_heads]
        heads = qkv.view(len(qkv), -1, layout.size)
        q, k, _ = heads.split(head_counts, dim=1)
        grad_heads = torch.empty(heads.shape, dtype=torch.bfloat16)
        to_q, to_k, to_v = grad_heads.split(head_counts, dim=1)

        def compute(rows: slice) -> None:
            angles = layout.rope[positions[rows], None]
            to_q[rows] = _norm_and_rope_gradient(grad_q[rows], q[rows], layout.query_norm, angles, heads=layout)
            to_k[rows] = _norm_and_rope_gradient(grad_k[rows], k[rows], layout.key_norm, angles, heads=layout)
            to_v[rows] = grad_v[rows]

        for_row_blocks(compute, qkv)
        return grad_heads.flatten(1)

    def attend_backward(
        self,
        grad: Tensor,
        inputs: Sequence[Tensor],
        out: Tensor,
        log_sum_exp: Tensor,
        sequences: Sequences,
        reader_ends: Tensor | None = None,
    ) -> Sequence[Tensor]:
        if reader_ends is not None:
            return _tree_gradients(grad, inputs, out=out, log_sum_exp=log_sum_exp, reader_ends=reader_ends)
        assert sequences.starts is not None
        input_grads = [torch.empty(x.shape) for x in inputs]
        for start, end in pairwise(sequences.starts.tolist()):
            rows = slice(start, end)
            q, k, v = (_heads_first(x, rows) for x in inputs)
            sequence_grads = _by_heads(_whole_sequence_gradients, _heads_first(grad, rows), q, k, v)
            for input_grad, sequence_grad in zip(input_grads, sequence_grads, strict=True):
                input_grad[rows] = _rows_first(sequence_grad)
        return input_grads

    def sparse_attention_gradients(
        self,
        grad: Tensor,
        queries: Tensor,
        keys: Tensor,
        masked_out: Tensor,
        log_sum_exp: Tensor,
        output_dot_grad: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        scores = self.backward_matmul(queries, keys.T, torch.float32).mul_(scale)
        probabilities = scores.sub_(log_sum_exp[:, None]).exp2_()
        probabilities.view(len(masked_out), -1, len(keys)).masked_fill_(masked_out[:, None], 0)

        values = keys[:, : grad.shape[1]]
        grad_probabilities = self.backward_matmul(grad, values.T, torch.float32)
        grad_scores = grad_probabilities.sub_(output_dot_grad[:, None]).mul_(probabilities)
        grad_dots = grad_scores.mul_(scale * math.log(2))  # the scores are in base 2
        return probabilities.bfloat16(), grad_dots.bfloat16()

    def output_gate_backward(
        self, grad: Tensor, x: Tensor, z: Tensor, weight: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        x = x.detach().float().requires_grad_()
        z = z.detach().float().requires_grad_()
        with torch.enable_grad():
            if weight is None:
                out = x * z.sigmoid()
            else:
                out = functional.rms_norm(x, weight.shape, weight.float(), eps) * functional.silu(z)
        grad_x, grad_z = torch.autograd.grad(out, (x, z), grad.float())
        return grad_x.bfloat16(), grad_z.bfloat16()

    delta_rule_backward = staticmethod(gated_deltanet_backward.delta_rule_backward)

    def weighted_sum_backward(self, grad: Tensor, vectors: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        grad = grad.float()
        grad_payloads = (weights.mT @ grad).to(vectors.dtype)
        grad_weights = grad @ vectors.float().mT
        return grad_payloads, grad_weights

    def sinkhorn_backward(self, grad: Tensor, out: Tensor, divisors: Tensor, floor: float) -> Tensor:
        # Undo the steps from the last, which normalised the columns. Each transposes, as in the forward pass.
        for divisor in reversed(divisors[:, :, None].unbind(1)):
            grad = ((grad - (grad * out).sum(1, keepdim=True)) / divisor).mT
            out = (out * divisor).mT

        grad = grad.mT
        softmax = out.mT - floor
        return softmax * (grad - (grad * softmax).sum(2, keepdim=True))

    def logprobs_backward(self, grad: Tensor, logits: Tensor, distribution: Distribution, tokens: Tensor) -> Tensor:
        """The gradient is `grad * (one_hot(token) - probabilities) / temperature`."""
        logprobs = self.logprobs(logits, distribution, tokens=None)
        nearest_columns = tokens.clamp(0, logits.shape[1] - 1)
        is_on_this_shard = nearest_columns == tokens
        row_scales = -grad / distribution.sampling.temperature
        grad_logits = torch.empty(logits.shape, dtype=torch.bfloat16)

        def compute(rows: slice) -> None:
            unscaled = logprobs[rows].exp_()
            unscaled[torch.arange(len(unscaled)), nearest_columns[rows]] -= is_on_this_shard[rows].float()
            grad_logits[rows] = unscaled.mul_(row_scales[rows, None])

        for_row_blocks(compute, logits)
        return grad_logits
