"""Small float32 rules, written once for all devices and under autograd.

Each of torch's additions, multiplications and divisions of two tensors is one IEEE operation. Its sums, its functions
and its division by a Python number are not the same everywhere, so they are never used here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from samebits.kernels.interface import FunctionName, Kernels


class _Apply(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: Kernels, name: FunctionName) -> Tensor:
        ctx.name = name
        ctx.save_for_backward(out := kernels.function(x.contiguous(), name))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slopes = {
            "exp": lambda y: y,
            "sigmoid": lambda y: y * (1 - y),
            "softplus": lambda y: -(-y).expm1(),
            "sqrt": lambda y: 0.5 / y.clamp(min=1e-19),
        }
        return grad * slopes[ctx.name](*ctx.saved_tensors), None, None


def apply(kernels: Kernels, x: Tensor, *names: FunctionName) -> Tensor:
    """These functions, one after the other."""
    for name in names:
        x = _Apply.apply(x, kernels, name)
    return x


def pairwise(terms: Tensor, dim: int = -1) -> Tensor:
    """The dimension stays, with size 1."""
    dim %= terms.dim()
    while (count := terms.shape[dim]) > 1:
        paired, odd = terms.split([count - count % 2, count % 2], dim) if count % 2 else (terms, None)
        sums = torch.add(*paired.unflatten(dim, (-1, 2)).unbind(dim + 1))
        terms = sums if odd is None else torch.cat([sums, odd], dim)
    return terms


def pairwise_of(terms: Sequence[Tensor]) -> Tensor:
    """For terms that are too large to stack."""
    half = 1 << (len(terms) - 1).bit_length() >> 1
    return pairwise_of(terms[:half]) + pairwise_of(terms[half:]) if half else terms[0]


def softmax(kernels: Kernels, x: Tensor, dim: int) -> Tensor:
    masses = apply(kernels, x - x.detach().amax(dim, keepdim=True), "exp")
    return masses / pairwise(masses, dim)


def layer_norm(kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    x = x.float()
    size = x.new_full((1,), x.shape[-1])
    x = x - pairwise(x) / size
    return (x / apply(kernels, pairwise(x * x) / size + eps, "sqrt") * weight + bias).bfloat16()


def rotated(x: Tensor, angles: Tensor, last: bool = True, back: bool = False) -> Tensor:
    """RoPE on adjacent pairs, among the last values of each head or the first. `angles` has a row for each of x."""
    width = angles.shape[1]
    cos, sin = angles.view(len(x), *[1] * (x.dim() - 2), width).chunk(2, -1)
    sin = -sin if back else sin
    turned, rest = (
        x.split([x.shape[-1] - width, width], -1)[::-1] if last else x.split([width, x.shape[-1] - width], -1)
    )
    a, b = turned.float().unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).bfloat16()
    return torch.cat([rest, turned] if last else [turned, rest], -1)
