"""Gradients for the weights that are no matmul's, such as norms and the embedding, in plain torch.

As a matmul's weight does, each collects its float32 gradient in a leaf.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function


class _WithLeaf(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, leaf: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, grad.float()


def with_leaf(values: Tensor, leaf: Tensor) -> Tensor:
    """Return a weight's values, as a tensor whose gradient goes to `leaf`."""
    return _WithLeaf.apply(values, leaf)


class _Embedded(Function):
    @staticmethod
    def forward(ctx: Any, embeddings: Tensor, tokens: Tensor, leaf: Tensor) -> Tensor:
        ctx.vocabulary = len(leaf)
        ctx.save_for_backward(tokens)
        return embeddings.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tokens,) = ctx.saved_tensors
        # Unlike indexing's backward pass, this adds a token's rows in a fixed order on every device.
        grad_table = torch.ops.aten.embedding_dense_backward(
            grad.float(), tokens, num_weights=ctx.vocabulary, padding_idx=-1, scale_grad_by_freq=False
        )
        return None, None, grad_table


def embedded(embeddings: Tensor, tokens: Tensor, leaf: Tensor) -> Tensor:
    """Return the tokens' embeddings [rows, hidden], as a tensor whose gradient goes to their rows of `leaf`."""
    return _Embedded.apply(embeddings, tokens, leaf)


def gain_gradient(grad_normed: Tensor, x: Tensor, eps: float) -> Tensor:
    """Return the float32 gradient [size] of an RMSNorm's weight. The other two tensors are [..., size]."""
    x = x.flatten(0, -2)
    mean_square = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32).square() / x.shape[1]
    normed = x * (mean_square + eps).rsqrt()
    return normed.mul_(grad_normed.flatten(0, -2)).sum(0)
