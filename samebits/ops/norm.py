"""RMSNorm (Zhang and Sennrich, 2019), fused with the residual addition before it."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Function

from samebits.kernels.interface import Kernels


class ResidualAndNorm(NamedTuple):
    residual: Tensor  # [rows, size]: the stream with the branch added, rounded to bf16
    normed: Tensor  # [rows, size]: the RMSNorm of that rounded sum


class _AddNorm(Function):
    """Saves only the sum. Its two terms have the same gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, kernels: Kernels, weight: Tensor, eps: float, gain_offset: float
    ) -> tuple[Tensor, Tensor]:
        branch = None if branch is None else branch.detach()
        weight = weight.detach()
        residual, normed = kernels.add_norm(x.detach(), branch, weight, eps, gain_offset)
        ctx.kernels = kernels
        ctx.weight = weight
        ctx.eps = eps
        ctx.gain_offset = gain_offset
        ctx.save_for_backward(residual)
        ctx.set_materialize_grads(value=False)  # a sum that nothing reads gets None for a gradient, and not zeros
        return residual, normed

    @staticmethod
    def backward(ctx: Any, grad_residual: Tensor | None, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
        kernels: Kernels = ctx.kernels
        (residual,) = ctx.saved_tensors
        grad_normed = grad_normed.contiguous()
        grad_weight = None
        if ctx.needs_input_grad[3]:
            grad_weight = kernels.gain_gradient(grad_normed[:, None], residual[:, None], ctx.eps)
        grad_x = kernels.norm_backward(
            grad_normed, grad_residual, residual, ctx.weight, eps=ctx.eps, gain_offset=ctx.gain_offset
        )
        grad_branch = grad_x if ctx.needs_input_grad[1] else None
        return grad_x, grad_branch, None, grad_weight, None, None


def add_norm(
    kernels: Kernels, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, gain_offset: float = 0.0
) -> ResidualAndNorm:
    """Return `x + branch` and its RMSNorm, whose gain is `weight + gain_offset`. All rows are [rows, size]."""
    if x.requires_grad or weight.requires_grad or (branch is not None and branch.requires_grad):
        residual, normed = _AddNorm.apply(x, branch, kernels, weight, eps, gain_offset)
    else:
        residual, normed = kernels.add_norm(x, branch, weight, eps, gain_offset)
    return ResidualAndNorm(residual, normed)


def rms_norm(kernels: Kernels, x: Tensor, *, weight: Tensor, eps: float) -> Tensor:
    """Return the RMSNorm of x [rows, size]."""
    return add_norm(kernels, x, branch=None, weight=weight, eps=eps).normed
