"""A mixture of experts: the routing, one matmul for each expert, and the weighted sum of their outputs."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.cpu.arrays import to_float32, to_tensor
from samebits.kernels.cpu.elementwise import exp, pairwise_sum, sigmoid
from samebits.kernels.interface import Matmuls
from samebits.kernels.quantised import Matrix, mapped
from samebits.kernels.records import ExpertAssignment, ExpertChoice


def route(scores: Tensor, choice: ExpertChoice, recorded: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """See `Kernels.route`."""
    expert_scores, shared_gate = np.split(to_float32(scores), [choice.experts], axis=1)
    ranking = np.argsort(-expert_scores, axis=1, kind="stable")  # the lower id comes first among equals
    best = np.sort(ranking[:, : choice.count], axis=1).astype(np.int32)
    used = best if recorded is None else np.where(recorded.numpy() < 0, best, recorded.numpy())

    used_scores = np.take_along_axis(expert_scores, used, axis=1)
    softmax_scores = used_scores if choice.normalised else expert_scores
    max_score = softmax_scores.max(axis=1, keepdims=True)
    routed_weights = exp(used_scores - max_score) / pairwise_sum(exp(softmax_scores - max_score))
    weights = np.concatenate([routed_weights, sigmoid(shared_gate)], axis=1, dtype=np.float32)
    return torch.from_numpy(best), torch.from_numpy(used), torch.from_numpy(weights)


def sort_by_expert(ids: Tensor, experts: int) -> ExpertAssignment:
    """See `Kernels.sort_by_expert`."""
    sorted_ids, order = ids.flatten().sort(stable=True)
    starts = torch.searchsorted(sorted_ids, torch.arange(experts + 1, dtype=sorted_ids.dtype))
    return ExpertAssignment(order, starts)


def weighted_sum(vectors: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    """See `Kernels.weighted_sum`."""
    with_shared = vectors if shared is None else torch.cat([vectors, shared[:, None]], dim=1)
    terms = to_float32(with_shared)[:, None] * to_float32(weights)[..., None]  # [rows, sums, vectors, size]
    sums = pairwise_sum(terms.swapaxes(2, 3))[..., 0]
    return to_tensor(sums, vectors.dtype)


class GroupedMatmuls(Matmuls):
    """`Kernels.by_expert`: for each expert, gather its rows, run a dense matmul, and scatter the results.

    The dense matmul is batch-invariant, so it does not matter which other tokens chose the same expert.
    """

    def __init__(self, dense: Matmuls, assignment: ExpertAssignment) -> None:
        self._dense = dense
        self._assignment_count = len(assignment.order)
        self._expert_count = len(assignment.starts) - 1
        self._assignments_by_expert = {
            expert: assignment.order[start:end]
            for expert, (start, end) in enumerate(pairwise(assignment.starts.tolist()))
            if start < end
        }

    def _gather(self, x: Tensor, assignments: Tensor) -> Tensor:
        """Return the assignments' rows of x, which has a row for each assignment or else for each token."""
        assignments_per_row = self._assignment_count // len(x)
        return x[assignments // assignments_per_row]

    def matmul(
        self,
        x: Tensor,
        weight: Matrix,
        addend: Tensor | None = None,
        scale: float = 1.0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        out = x.new_empty(self._assignment_count, weight.shape[1], dtype=dtype) if addend is None else addend
        for expert, assignments in self._assignments_by_expert.items():
            out[assignments] = self._dense.matmul(
                self._gather(x, assignments),
                mapped(Tensor.contiguous, weight[expert]),
                addend=None if addend is None else addend[assignments],
                scale=scale,
                dtype=dtype,
            )
        return out

    def backward_matmul(self, a: Tensor, b: Matrix, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
        out = a.new_empty(len(a), b.shape[2], dtype=dtype) if into is None else into
        for expert, assignments in self._assignments_by_expert.items():
            addend = None if into is None else into[assignments]
            out[assignments] = self._dense.backward_matmul(a[assignments], b[expert], dtype, into=addend)
        return out

    def weight_gradient(self, grad: Tensor, x: Tensor, into: Tensor | None = None) -> Tensor:
        out = torch.zeros(self._expert_count, grad.shape[1], x.shape[1]) if into is None else into
        for expert, assignments in self._assignments_by_expert.items():
            self._dense.weight_gradient(grad[assignments], self._gather(x, assignments), into=out[expert])
        return out
