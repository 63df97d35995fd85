"""The kernels under autograd. Without gradients, each operation calls the same forward kernels directly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from samebits.batch import Batch, Lora, Replaced, Routing
from samebits.kernels.interface import Kernels, Products
from samebits.kernels.quantised import Matrix
from samebits.kernels.records import Assignment, Factors, Heads, Sequences


@dataclass(frozen=True)
class TrainableFactors(Factors):
    leaves: Sequence[Tensor]  # float32 stand-ins for a and b, which collect their gradients


Weights = tuple[Matrix, Tensor | None, TrainableFactors]  # a product's weight, bias and factors


def leaves(factors: Factors | None) -> Sequence[Tensor]:
    return factors.leaves if isinstance(factors, TrainableFactors) else ()


def affine(
    kernels: Products, x: Tensor, weight: Matrix, bias: Tensor | None, factors: Factors | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """The product with its LoRA term and bias, and the low-rank activations."""
    out = kernels.product(x, weight, bias, dtype=dtype)
    return out, None if factors is None else kernels.add_lora(x, factors, out)


def low_gradient(kernels: Products, grad: Tensor, factors: Factors | None) -> Tensor | None:
    """The gradient of `x @ a.T`, which the next two functions share."""
    return None if factors is None else kernels.matmul(grad, factors.b, grad.dtype).mul_(factors.scale)


def input_gradient(
    kernels: Products,
    grad: Tensor,
    grad_low: Tensor | None,
    weight: Matrix,
    factors: Factors | None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    term = None if factors is None or grad_low is None else kernels.matmul(grad_low, factors.a, dtype)
    return kernels.matmul(grad, weight, dtype, term)


def factor_gradients(
    kernels: Products, grad: Tensor, grad_low: Tensor | None, x: Tensor, low: Tensor | None
) -> Sequence[Tensor]:
    """Those of a and b, in float32."""
    assert grad_low is not None and low is not None
    return kernels.outer(grad_low, x), kernels.outer(grad, low)


class _Linear(Function):
    """With `gated`, its input passes through SwiGLU, whose output is made again in the backward pass, not kept."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        kernels: Kernels,
        products: Products,
        weights: tuple[Matrix, Tensor | None, Factors | None],
        dtype: torch.dtype,
        gated: bool,
        *trained: Tensor,
    ) -> Tensor:
        out, low = affine(products, kernels.swiglu(x) if gated else x, *weights, dtype)
        ctx.fixed = kernels, products, weights, gated, len(x), bool(trained)
        ctx.save_for_backward(x if trained or gated else None, low if trained else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, products, (weight, _, factors), gated, rows, trained = ctx.fixed
        (x, low), grad = ctx.saved_tensors, grad.bfloat16().contiguous()
        grad_low, grad_x = low_gradient(products, grad, factors), None
        if ctx.needs_input_grad[0]:
            grad_x = input_gradient(products, grad, grad_low, weight, factors)
            if len(grad_x) > rows:  # each row went to several experts
                grad_x = grad_x.unflatten(0, (rows, -1)).sum(1)
        if gated:
            grad_x, x = (None, kernels.swiglu(x)) if grad_x is None else kernels.swiglu_backward(grad_x, x)
        grads = factor_gradients(products, grad, grad_low, x, low) if leaves(factors) else ()
        if trained and factors is None:  # the weight itself
            grads = [products.outer(grad, x)]
        return grad_x, None, None, None, None, None, *grads


def project(
    kernels: Kernels,
    lora: Lora,
    name: str,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    assignment: Assignment | None = None,
) -> Tensor:
    """The named product, outside autograd."""
    if isinstance(lora, Routing):
        return lora.router.product(name, x, lora.slots, weight, bias, dtype, assignment)
    return affine(kernels.by_expert(assignment) if assignment else kernels, x, weight, bias, lora.get(name), dtype)[0]


def linear(
    batch: Batch,
    name: str,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    gated: bool = False,
    assignment: Assignment | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """With `gated`, x holds the gate and up halves and has a gradient, and the product reads their SwiGLU."""
    kernels, trained = batch.kernels, []
    if isinstance(batch.lora, Replaced) and name in batch.lora.matrices:
        weight, trained = batch.lora.matrices[name], [batch.lora.leaves[name]] if batch.lora.leaves else []
    if isinstance(batch.lora, Routing) or not torch.is_grad_enabled():
        return project(kernels, batch.lora, name, x, weight, bias, dtype, assignment)
    factors, products = batch.lora.get(name), kernels.by_expert(assignment) if assignment else kernels
    return _Linear.apply(x, kernels, products, (weight, bias, factors), dtype, gated, *(trained or leaves(factors)))


def by_head(batch: Batch, name: str, x: Tensor, weight: Matrix) -> Tensor:
    """A product with a matrix for each head of x [rows, heads, size], which runs as if the heads were experts."""
    rows, heads, _ = x.shape
    order, starts = (torch.arange(count, dtype=torch.int32, device=x.device) for count in (rows * heads, heads + 1))
    assignment = Assignment(order.view(rows, heads).T.contiguous().flatten(), starts * rows)
    return linear(batch, name, x.contiguous().flatten(0, 1), weight, None, False, assignment).unflatten(
        0, (rows, heads)
    )


class _AdaptedMlp(Function):
    """Both products of a gated MLP, when both are trained. The kernels around SwiGLU then take on LoRA's work."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: Kernels, first: Weights, second: Weights, *trained: Tensor) -> Tensor:
        (weight, bias, factors), low = first, kernels.product(x, first[2].a, scale=first[2].scale)
        base = kernels.product(x, weight, bias)
        out, next_low = affine(kernels, kernels.adapted_swiglu(base, low, factors.b), *second, torch.bfloat16)
        ctx.fixed = kernels, first, second
        ctx.save_for_backward(x, low, base, next_low)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, (weight, _, factors), (next_weight, _, next_factors) = ctx.fixed
        x, low, base, next_low = ctx.saved_tensors
        grad_low = low_gradient(kernels, grad, next_factors)
        for_next_b = kernels.outer(grad, next_low)
        grad, for_b, for_next_a = kernels.adapted_swiglu_backward(
            kernels.matmul(grad, next_weight, grad.dtype), base, low, factors.b, grad_low, next_factors.a
        )
        grad_low = low_gradient(kernels, grad, factors)
        assert grad_low is not None
        grad_x = input_gradient(kernels, grad, grad_low, weight, factors) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, None, kernels.outer(grad_low, x), for_b, for_next_a, for_next_b


def adapted_mlp(kernels: Kernels, x: Tensor, first: Weights, second: Weights) -> Tensor:
    return _AdaptedMlp.apply(x, kernels, first, second, *first[2].leaves, *second[2].leaves)


class _AddNorm(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor, kernels: Kernels, weight: Tensor, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        total, normed = kernels.add_norm(x.detach(), None if branch is None else branch.detach(), weight, eps, offset)
        ctx.fixed = kernels, weight, eps, offset
        ctx.save_for_backward(total)
        ctx.set_materialize_grads(False)
        return total, normed

    @staticmethod
    def backward(ctx: Any, grad_sum: Tensor | None, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, *norm = ctx.fixed
        result = kernels.norm_backward(grad.contiguous(), grad_sum, *ctx.saved_tensors, *norm)
        return result, result if ctx.needs_input_grad[1] else None, None, None, None, None


def add_norm(
    kernels: Kernels, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    if x.requires_grad or (branch is not None and branch.requires_grad):
        return _AddNorm.apply(x, branch, kernels, weight, eps, offset)
    return kernels.add_norm(x, branch, weight, eps, offset)


def _split_heads(kernels: Kernels, qkv: Tensor, heads: Heads, sequences: Sequences) -> tuple[Tensor, Tensor, Tensor]:
    keys, values = (qkv.new_empty(len(qkv), heads.kv_heads, heads.size) for _ in range(2))
    slots = torch.arange(len(qkv), device=qkv.device)
    return kernels.rotate(qkv.detach(), heads, sequences.positions, keys, values, slots), keys, values


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, kernels: Kernels, heads: Heads, sequences: Sequences) -> Tensor:
        out, log_sum = kernels.attend(*_split_heads(kernels, qkv, heads, sequences), sequences)
        ctx.fixed = kernels, heads, sequences
        ctx.save_for_backward(qkv, out, log_sum)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, heads, sequences = ctx.fixed
        qkv, out, log_sum = ctx.saved_tensors
        inputs = _split_heads(kernels, qkv, heads, sequences)  # cheaper to redo than to keep
        grads = kernels.attend_backward(grad.contiguous(), inputs, out, log_sum, sequences)
        return kernels.rotate_backward(grads, qkv, heads, sequences.positions), None, None, None


class _SigmoidGate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, z: Tensor, kernels: Kernels) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(x, z)
        return kernels.gate(x, z, None, 0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.gate_backward(grad.contiguous(), *ctx.saved_tensors, None, 0.0), None


def gated_attention(batch: Batch, name: str, layer: int, qkv: Tensor, heads: Heads) -> Tensor:
    """Each head's query is followed by the gate for its output."""
    width = 2 * heads.query_heads * heads.size
    both, rest = qkv.split([width, qkv.shape[1] - width], 1)
    queries, gates = both.unflatten(1, (-1, 2, heads.size)).unbind(2)
    plain = torch.cat([queries, rest.unflatten(1, (-1, heads.size))], 1).flatten(1)
    out = _SigmoidGate.apply(attention(batch, name, layer, plain, heads).view(queries.shape), gates, batch.kernels)
    return batch.shown(f"{name}.gate", out.flatten(1))


def attention(batch: Batch, name: str, layer: int, qkv: Tensor, heads: Heads) -> Tensor:
    kernels, sequences = batch.kernels, batch.sequences
    if qkv.requires_grad:
        return _Attention.apply(qkv, kernels, heads, sequences).flatten(1)
    if batch.cache is None:
        queries, keys, values = _split_heads(kernels, qkv, heads, sequences)
    else:
        keys, values = batch.cache.layer(layer)
        queries = kernels.rotate(qkv, heads, sequences.positions, keys, values, batch.cache.slots)
    if batch.tap:
        batch.tap(f"{name}.rope", torch.cat([queries, keys[batch.cache.slots] if batch.cache else keys], 1))
    return batch.shown(f"{name}.attention", kernels.attend(queries, keys, values, sequences)[0].flatten(1))
