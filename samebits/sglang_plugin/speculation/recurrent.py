"""Gated DeltaNet under speculation.

A rejected draft's keys are simply overwritten later, but a recurrent state cannot be wound back. So a verify pass runs
the recurrence on a copy of each state, and keeps each layer's input. Once it is known which rows count, `commit` runs
just those again, on the real states.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from samebits.kernels.records import DeltaNetWeights, RecurrentStates, Sequences
from samebits.layers.gated_deltanet import GatedDeltaNet
from samebits.program import Program


class TentativeRecurrence:
    """Serves verify passes of up to `max_requests` requests, each with `width` rows."""

    def __init__(self, program: Program, *, max_requests: int, width: int) -> None:
        self._kernels = program.kernels
        self._width = width
        self._layers = [module for module in program.model.modules() if isinstance(module, GatedDeltaNet)]
        # By layer. These are allocated once, since CUDA graphs write to them.
        self._inputs: dict[int, Tensor] = {}
        for layer in self._layers:
            columns = sum(layer.own_weights().widths)
            self._inputs[layer.layer] = torch.empty(
                max_requests * width, columns, dtype=torch.bfloat16, device=self._kernels.device
            )

    def run(
        self, layer: int, projected: Tensor, weights: DeltaNetWeights, states: RecurrentStates, *, positions: Tensor
    ) -> Tensor:
        """Return the recurrence's output for a verify pass's rows, and leave `states` as they are."""
        self._inputs[layer][: len(projected)] = projected
        boundaries = torch.arange(len(states.slots) + 1, device=projected.device)
        requests = boundaries[:-1]
        copies = RecurrentStates(
            window=states.window[states.slots],
            matrix=states.matrix[states.slots],
            slots=requests,
            copy_slots=requests,
            copy_after=torch.zeros_like(requests),
        )
        sequences = Sequences(positions=positions, starts=boundaries * self._width, max_length=self._width)
        recalled, _ = self._kernels.delta_rule(projected, weights, sequences, copies)
        return recalled

    def commit(self, states_of_layer: Callable[[int], RecurrentStates], *, positions: Tensor, accepted: Tensor) -> None:
        """Advance the states over the first `accepted` `[requests]` rows of each request in the last verify pass."""
        is_rejected = torch.arange(self._width, device=accepted.device) >= accepted[:, None]
        # The accepted rows come first, end to end. The others follow in no sequence, so the host need not count them.
        rows = is_rejected.flatten().int().argsort(stable=True)
        starts = functional.pad(accepted.cumsum(0), (1, 0))
        sequences = Sequences(positions=positions[rows], starts=starts, max_length=self._width)
        for layer in self._layers:
            projected = self._inputs[layer.layer][rows]
            self._kernels.delta_rule(projected, layer.own_weights(), sequences, states_of_layer(layer.layer))
