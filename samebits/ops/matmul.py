"""A matmul with its bias and its LoRA term (Hu et al., 2021), and their gradients.

    lora_hidden = bf16(x @ lora_a.T * scale)           [rows, rank]
    out         = bf16(x @ weight.T + bias)            [rows, outputs]
    out         = bf16(out + lora_hidden @ lora_b.T)

The kernels read bf16 weights, but the optimizer wants float32 gradients. So a trained weight comes with a *leaf*: a
float32 stand-in of its shape, which autograd takes for an input and no kernel reads. Its gradient collects there.

With an `ExpertAssignment`, each of these is a grouped matmul, which has a matrix for each expert and gives a row for
each token-expert assignment.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd import Function

from samebits.batch import Batch, Lora, MixedLora, ReplacedWeights
from samebits.kernels.interface import Kernels, Matmuls
from samebits.kernels.quantised import Matrix, mapped
from samebits.kernels.records import ExpertAssignment, LoraTerm
from samebits.ops.trained import running_gradient


@dataclass(frozen=True)
class TrainableLoraTerm(LoraTerm):
    """A LoRA term in the trainer."""

    leaves: Sequence[Tensor]  # those of lora_a and lora_b, or none if the term is frozen


def leaves(lora: LoraTerm | None) -> Sequence[Tensor]:
    """Return the leaves that collect a LoRA term's gradients. There are none unless it is being trained."""
    return lora.leaves if isinstance(lora, TrainableLoraTerm) else ()


class AffineOutput(NamedTuple):
    out: Tensor  # [rows, outputs]
    lora_hidden: Tensor | None  # [rows, rank], if there is a LoRA term


def affine(
    kernels: Matmuls, x: Tensor, weight: Matrix, bias: Tensor | None, lora: LoraTerm | None, dtype: torch.dtype
) -> AffineOutput:
    """Multiply x [rows, inputs] by a weight [outputs, inputs], add the bias, and then add the LoRA term."""
    out = kernels.matmul(x, weight, bias, dtype=dtype)
    if lora is None:
        return AffineOutput(out, lora_hidden=None)
    lora_hidden = kernels.add_lora(x, lora, out)
    return AffineOutput(out, lora_hidden)


def lora_hidden_gradient(kernels: Matmuls, grad: Tensor, lora: LoraTerm | None) -> Tensor | None:
    """Return the gradient [rows, rank] of `x @ lora_a.T`, which both `input_gradient` and `lora_gradients` need."""
    if lora is None:
        return None
    return kernels.backward_matmul(grad, lora.lora_b, grad.dtype).mul_(lora.scale)


def input_gradient(
    kernels: Matmuls,
    grad: Tensor,
    *,
    weight: Matrix,
    lora: LoraTerm | None,
    grad_lora_hidden: Tensor | None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Return the gradient [rows, inputs] of `affine`'s x, from that of its output."""
    through_lora = None
    if lora is not None and grad_lora_hidden is not None:
        through_lora = kernels.backward_matmul(grad_lora_hidden, lora.lora_a, dtype)
    return kernels.backward_matmul(grad, weight, dtype, into=through_lora)


def lora_gradients(
    kernels: Matmuls, grad: Tensor, *, x: Tensor, lora_hidden: Tensor | None, grad_lora_hidden: Tensor | None
) -> list[Tensor]:
    """Return the float32 gradients of lora_a and lora_b, in the order of their leaves."""
    assert lora_hidden is not None and grad_lora_hidden is not None
    grad_lora_a = kernels.weight_gradient(grad_lora_hidden, x)
    grad_lora_b = kernels.weight_gradient(grad, lora_hidden)
    return [grad_lora_a, grad_lora_b]


def _whole_gradients(
    kernels: Matmuls, grad: Tensor, *, x: Tensor, trained_leaves: Sequence[Tensor]
) -> list[Tensor | None]:
    """Return what autograd has yet to add to the leaf of a weight that is trained whole, and to any of its bias."""
    running = running_gradient(trained_leaves[0])
    grad_weight = kernels.weight_gradient(grad, x, into=running)
    gradients = [grad_weight if running is None else None]
    if len(trained_leaves) == 2:
        gradients.append(grad.sum(0, dtype=torch.float32))
    return gradients


class _LinearCall(NamedTuple):
    """The arguments of `_Linear` that get no gradient."""

    kernels: Kernels
    matmuls: Matmuls  # the plain ones, or those grouped by expert
    weight: Matrix
    bias: Tensor | None
    lora: LoraTerm | None
    dtype: torch.dtype
    gated: bool


class _Linear(Function):
    """`affine`, after SwiGLU if the call is `gated`. The leaves are the LoRA term's, or else those of the weight
    and, if it is trained too, of the bias.

    It saves x and `lora_hidden` for the gradients of trained weights, so a frozen matmul saves nothing. A gated call
    always saves x, and never SwiGLU's output, which the backward pass makes again from it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _LinearCall, *trained_leaves: Tensor) -> Tensor:
        inputs = call.kernels.swiglu(x) if call.gated else x
        out, lora_hidden = affine(
            call.matmuls, inputs, weight=call.weight, bias=call.bias, lora=call.lora, dtype=call.dtype
        )
        ctx.call = call
        ctx.rows = len(x)
        ctx.is_trained = bool(trained_leaves)
        ctx.leaves = trained_leaves
        saved_x = x if ctx.is_trained or call.gated else None
        saved_lora_hidden = lora_hidden if ctx.is_trained else None
        ctx.save_for_backward(saved_x, saved_lora_hidden)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call: _LinearCall = ctx.call
        x, lora_hidden = ctx.saved_tensors
        grad = grad.bfloat16().contiguous()
        grad_lora_hidden = lora_hidden_gradient(call.matmuls, grad, call.lora)

        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = input_gradient(
                call.matmuls, grad, weight=call.weight, lora=call.lora, grad_lora_hidden=grad_lora_hidden
            )
            if len(grad_x) > ctx.rows:  # each row went to several experts
                grad_x = grad_x.unflatten(0, (ctx.rows, -1)).sum(1)

        # From here on, x is what the matmul read.
        if call.gated and grad_x is not None:
            grad_x, x = call.kernels.swiglu_backward(grad_x, x)
        elif call.gated:
            x = call.kernels.swiglu(x)

        if not ctx.is_trained:
            return grad_x, None
        if call.lora is None:
            return grad_x, None, *_whole_gradients(call.matmuls, grad, x=x, trained_leaves=ctx.leaves)
        grad_leaves = lora_gradients(
            call.matmuls, grad, x=x, lora_hidden=lora_hidden, grad_lora_hidden=grad_lora_hidden
        )
        return grad_x, None, *grad_leaves


def _matmuls(kernels: Kernels, assignment: ExpertAssignment | None) -> Matmuls:
    return kernels.by_expert(assignment) if assignment else kernels


def project(
    kernels: Kernels,
    lora: Lora,
    name: str,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    assignment: ExpertAssignment | None = None,
) -> Tensor:
    """Run the matmul `name` outside autograd, with each row's LoRA term for it."""
    if isinstance(lora, MixedLora):
        return lora.adapters.matmul(
            name, x, slots=lora.slots, weight=weight, bias=bias, dtype=dtype, assignment=assignment
        )
    return affine(_matmuls(kernels, assignment), x, weight=weight, bias=bias, lora=lora.get(name), dtype=dtype).out


def linear(
    batch: Batch,
    name: str,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    *,
    gated: bool = False,
    assignment: ExpertAssignment | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Run the matmul `name` on x [rows, inputs], with the batch's LoRA term or replaced weight for it.

    With `gated`, x [rows, 2 * inputs] holds an MLP's gate and up halves, and the matmul reads their SwiGLU. That only
    saves memory for the backward pass, so x must have a gradient.
    """
    weight_leaves = []
    if isinstance(batch.lora, ReplacedWeights) and name in batch.lora.matrices:
        weight = batch.lora.matrices[name]
        bias_name = f"{name}.bias"
        bias = cast(Tensor | None, batch.lora.matrices.get(bias_name, bias))
        weight_leaves = [batch.lora.leaves[key] for key in (name, bias_name) if key in batch.lora.leaves]

    if isinstance(batch.lora, MixedLora) or not torch.is_grad_enabled():
        return project(batch.kernels, batch.lora, name, x, weight=weight, bias=bias, dtype=dtype, assignment=assignment)

    call = _LinearCall(
        kernels=batch.kernels,
        matmuls=_matmuls(batch.kernels, assignment),
        weight=weight,
        bias=bias,
        lora=batch.lora.get(name),
        dtype=dtype,
        gated=gated,
    )
    trained_leaves = weight_leaves or leaves(call.lora)
    return _Linear.apply(x, call, *trained_leaves)


def _split_by_head(replaced: ReplacedWeights, name: str, heads: int) -> ReplacedWeights:
    """View a replaced weight and its leaf as [heads, outputs, inputs], if they are one matrix for all heads."""

    def split(x: Tensor) -> Tensor:
        return x.unflatten(0, (heads, -1)) if x.dim() == 2 else x

    leaf = {name: split(replaced.leaves[name])} if name in replaced.leaves else {}
    return ReplacedWeights({name: mapped(split, replaced.matrices[name])}, leaf)


def by_head(batch: Batch, name: str, x: Tensor, weight: Matrix) -> Tensor:
    """Multiply each head of x [rows, heads, inputs] by its own matrix of `weight` [heads, outputs, inputs].

    It runs as a grouped matmul, in which each head is an expert that every row is assigned to.
    """
    rows, heads, _ = x.shape
    row_major = torch.arange(rows * heads, dtype=torch.int32, device=x.device).view(rows, heads)
    assignment = ExpertAssignment(
        order=row_major.T.contiguous().flatten(),
        starts=torch.arange(heads + 1, dtype=torch.int32, device=x.device) * rows,
    )
    if isinstance(batch.lora, ReplacedWeights) and name in batch.lora.matrices:
        batch = copy.copy(batch)
        batch.lora = _split_by_head(cast(ReplacedWeights, batch.lora), name, heads)
    out = linear(batch, name, x.contiguous().flatten(0, 1), weight=weight, bias=None, assignment=assignment)
    return out.unflatten(0, (rows, heads))
