"""Gradients for weights that are trained whole. Each collects its float32 gradient in a leaf."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function


def running_gradient(leaf: Tensor) -> Tensor | None:
    """Return the gradient that earlier micro-batches left in a leaf, unless it is a view of one.

    An operation adds its term to that in place, and gives autograd none. That saves two passes over a tensor as large
    as the weight.
    """
    return leaf.grad if leaf.is_leaf else None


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
        ctx.leaf = leaf
        ctx.save_for_backward(tokens)
        return embeddings.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tokens,) = ctx.saved_tensors
        in_order = tokens.sort().values
        first_places = torch.searchsorted(in_order, tokens.contiguous())
        # Unlike indexing's backward pass, this adds a token's rows in a fixed order on every device.
        sums = torch.ops.aten.embedding_dense_backward(
            grad.float(), first_places, num_weights=len(tokens), padding_idx=-1, scale_grad_by_freq=False
        )
        running = running_gradient(ctx.leaf)
        table = sums.new_zeros(ctx.leaf.shape) if running is None else running
        table.index_add_(0, in_order, sums)  # A token's other places hold zeros, so their order does not matter.
        return None, None, table if running is None else None


def embedded(embeddings: Tensor, tokens: Tensor, leaf: Tensor) -> Tensor:
    """Return the tokens' embeddings [rows, hidden], as a tensor whose gradient goes to their rows of `leaf`."""
    return _Embedded.apply(embeddings, tokens, leaf)
