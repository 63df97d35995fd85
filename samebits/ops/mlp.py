"""A gated MLP with LoRA on its matmuls.

It has the bits of two calls of `linear`. It is faster, because the kernels around SwiGLU take on LoRA's work, and so
pass over the wide activations fewer times.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Function

from samebits.kernels.interface import Kernels
from samebits.kernels.quantised import Matrix
from samebits.kernels.records import LoraTerm
from samebits.ops.matmul import TrainableLoraTerm, input_gradient, lora_hidden_gradient


class AdaptedMatmul(NamedTuple):
    """The weights of a matmul whose LoRA term is being trained."""

    weight: Matrix
    bias: Tensor | None
    lora: TrainableLoraTerm


class Activations(NamedTuple):
    """The first half of an MLP."""

    lora_hidden: Tensor  # [rows, rank]
    base_gate_up: Tensor  # [rows, 2 * inner]: the gate and up, before their LoRA term
    activated: Tensor  # [rows, inner]: SwiGLU's output


def activate(kernels: Kernels, x: Tensor, *, weight: Matrix, bias: Tensor | None, lora: LoraTerm) -> Activations:
    """Run the gate and up matmul on x [rows, hidden] with its LoRA term, and then SwiGLU, outside autograd."""
    lora_hidden = kernels.matmul(x, lora.lora_a, scale=lora.scale)
    base_gate_up = kernels.matmul(x, weight, bias)
    activated = kernels.adapted_swiglu(base_gate_up, lora_hidden, lora.lora_b)
    return Activations(lora_hidden, base_gate_up, activated)


class _Activate(Function):
    """Returns SwiGLU's output, and its product with the down projection's lora_a.

    The adapted gate and up, and SwiGLU's output, are never kept: the backward kernel makes them again.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kernels: Kernels, gate_up: AdaptedMatmul, down_lora: LoraTerm, *trained_leaves: Tensor
    ) -> tuple[Tensor, Tensor]:
        half = activate(kernels, x, weight=gate_up.weight, bias=gate_up.bias, lora=gate_up.lora)
        down_hidden = kernels.matmul(half.activated, down_lora.lora_a, scale=down_lora.scale)
        ctx.kernels = kernels
        ctx.gate_up = gate_up
        ctx.down_lora = down_lora
        ctx.save_for_backward(x, half.lora_hidden, half.base_gate_up)
        return half.activated, down_hidden

    @staticmethod
    def backward(ctx: Any, grad_activated: Tensor, grad_scaled_hidden: Tensor) -> tuple[Tensor | None, ...]:
        kernels: Kernels = ctx.kernels
        gate_up: AdaptedMatmul = ctx.gate_up
        down_lora: LoraTerm = ctx.down_lora
        x, gate_up_hidden, base_gate_up = ctx.saved_tensors

        grad_down_hidden = grad_scaled_hidden * down_lora.scale
        grad_gate_up, grad_gate_up_lora_b, grad_down_lora_a = kernels.adapted_swiglu_backward(
            grad_activated, base_gate_up, gate_up_hidden, gate_up.lora.lora_b, grad_down_hidden, down_lora.lora_a
        )

        grad_gate_up_hidden = lora_hidden_gradient(kernels, grad_gate_up, gate_up.lora)
        assert grad_gate_up_hidden is not None
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = input_gradient(
                kernels, grad_gate_up, weight=gate_up.weight, lora=gate_up.lora, grad_lora_hidden=grad_gate_up_hidden
            )
        grad_gate_up_lora_a = kernels.weight_gradient(grad_gate_up_hidden, x)
        return grad_x, None, None, None, grad_gate_up_lora_a, grad_gate_up_lora_b, grad_down_lora_a


class _Down(Function):
    """The down projection, from the two results of `_Activate`.

    Recomputation ends at a layer's last saved tensor. So this saves none, and is not run again. It holds on to the
    narrow `down_hidden` by itself.
    """

    @staticmethod
    def forward(
        ctx: Any, activated: Tensor, down_hidden: Tensor, kernels: Kernels, down: AdaptedMatmul, leaf_b: Tensor
    ) -> Tensor:
        ctx.kernels = kernels
        ctx.down = down
        ctx.down_hidden = down_hidden.detach()
        base = kernels.matmul(activated, down.weight, down.bias)
        return kernels.matmul(down_hidden, down.lora.lora_b, addend=base)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels: Kernels = ctx.kernels
        down: AdaptedMatmul = ctx.down
        grad_activated = kernels.backward_matmul(grad, down.weight, grad.dtype)
        grad_down_hidden = kernels.backward_matmul(grad, down.lora.lora_b, grad.dtype)
        grad_lora_b = kernels.weight_gradient(grad, ctx.down_hidden)
        return grad_activated, grad_down_hidden, None, None, grad_lora_b


def adapted_mlp(kernels: Kernels, x: Tensor, *, gate_up: AdaptedMatmul, down: AdaptedMatmul) -> Tensor:
    """Return `down(swiglu(gate_up(x)))`. Both x and the result are [rows, hidden]."""
    down_leaf_a, down_leaf_b = down.lora.leaves
    activated, down_hidden = _Activate.apply(x, kernels, gate_up, down.lora, *gate_up.lora.leaves, down_leaf_a)
    return _Down.apply(activated, down_hidden, kernels, down, down_leaf_b)
