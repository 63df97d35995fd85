"""A tensor-parallel rank's shard of full weights, which is all that it keeps of their upload."""

from pathlib import Path

import torch
from torch import Tensor, nn
from typing_extensions import override

from samebits.adapters.full_weights import FullWeights
from samebits.adapters.spilling import spilled
from samebits.kernels.quantised import Matrix, mapped
from samebits.layers.checkpoint_layer import CheckpointLayer


def _piece_name(name: str, part: tuple[slice, ...]) -> str:
    return f"{name}{part}"


class WeightShard(FullWeights):
    """Full weights whose `matrices` are only the pieces that one rank's layers read."""

    @override
    def read(self, name: str, part: tuple[slice, ...]) -> Matrix:
        return self.matrices[_piece_name(name, part)]


def own_shard(weights: FullWeights, model: nn.Module, folder: Path) -> WeightShard:
    """Copy what this rank's `model` reads of the weights into a nameless file in `folder`.

    Many versions can wait at once. In a file, they take only memory that the machine can spare.
    """
    pieces: dict[str, Matrix] = {}

    def note_piece(name: str, part: tuple[slice, ...]) -> Matrix:
        piece = weights.read(name, part)
        pieces[_piece_name(name, part)] = piece
        return piece

    for layer in model.modules():
        if not isinstance(layer, CheckpointLayer):
            continue
        for attribute, sources in layer.sources.items():
            if all(source.tensor in weights.matrices for source in sources):
                held = layer.matrix if attribute == "weight" else getattr(layer, attribute)
                layer.fill(attribute, mapped(_without_memory, held), note_piece)
    return WeightShard(components=weights.components, matrices=spilled(pieces, folder))


def _without_memory(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta")
