"""The *components* of a model, which full-parameter training can train whole: "mlp", "experts", "router" and "all"."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from samebits.kernels.quantised import Encoding, Matrix, mapped
from samebits.layers.checkpoint_layer import CheckpointLayer, Reader, Source
from samebits.layers.linear import MatmulLayer
from samebits.layers.mlp import GatedMlp
from samebits.layers.moe import Experts, MoE

ALL = "all"


@dataclass(frozen=True)
class HeldTensor:
    """How the model holds one of the checkpoint's tensors."""

    shape: tuple[int, ...]  # over all ranks
    encoding: Encoding | None  # None unless it is quantised
    dtype: torch.dtype  # of its values: bf16, or float32 for a few small tensors


Components = Mapping[str, Mapping[str, HeldTensor]]  # by component, and then by the tensor's name


@dataclass(frozen=True)
class Weight:
    """A layer's weight or bias, which is stacked from one or more of the checkpoint's tensors."""

    layer: CheckpointLayer
    attribute: str = "weight"

    @property
    def name(self) -> str:
        """Its key in `ReplacedWeights`: a matmul's name, or else that of its first tensor."""
        if isinstance(self.layer, MatmulLayer) and self.attribute == "weight":
            return self.layer.name
        return self.sources[0].tensor

    @property
    def sources(self) -> list[Source]:
        return self.layer.sources[self.attribute]

    @property
    def encoding(self) -> Encoding | None:
        return self.layer.encoding if self.attribute == "weight" else None

    @property
    def tensors(self) -> dict[str, HeldTensor]:
        """The checkpoint's tensors that it is stacked from, in order."""
        return {
            name: HeldTensor(shape=tuple(self.layer.shapes[name]), encoding=self.encoding, dtype=self.layer.dtype)
            for name, _ in self.sources
        }

    @property
    def matrix(self) -> Matrix:
        """The model's own values."""
        return self.layer.matrix if self.attribute == "weight" else getattr(self.layer, self.attribute)

    def blank(self, device: torch.device) -> Matrix:
        """Allocate another `matrix`, with all the rows that a pass on this rank reads."""
        return mapped(lambda x: torch.empty(x.shape, dtype=x.dtype, device=device), self.matrix)

    def fill(self, target: Matrix, read: Reader) -> None:
        """Fill `target`, which is like `matrix`, from the tensors that `read` gives."""
        self.layer.fill(self.attribute, target, read)


def _trainable(model: nn.Module) -> list[Weight]:
    """Return every weight but those that have no gradient, and those in 4 bits."""
    only_choose_experts = {
        layer for module in model.modules() if isinstance(module, MoE) for layer in (module.table, module.bias)
    }
    found = []
    for layer in model.modules():
        if not isinstance(layer, CheckpointLayer) or layer in only_choose_experts:
            continue
        is_in_indexer = ".indexer." in layer.tensors[0]
        has_four_bits = layer.encoding is not None and layer.encoding.bits == 4
        if not (is_in_indexer or has_four_bits):
            found += [Weight(layer, attribute) for attribute in layer.sources]
    return found


def _weights_by_component(model: nn.Module) -> dict[str, list[Weight]]:
    by_component: dict[str, list[Weight]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, GatedMlp):  # a shared expert is one too
            by_component["mlp"] += [Weight(module.in_proj), Weight(module.out_proj)]
        elif isinstance(module, Experts):
            by_component["experts"] += [Weight(module.in_proj), Weight(module.out_proj)]
        elif isinstance(module, MoE):
            by_component["router"].append(Weight(module.router))
    by_component[ALL] = _trainable(model)
    return by_component


def of(model: nn.Module) -> Components:
    """Return the components that a model has, with their tensors."""
    return {
        component: {name: held for weight in own_weights for name, held in weight.tensors.items()}
        for component, own_weights in _weights_by_component(model).items()
    }


def weights(model: nn.Module, chosen: Collection[str]) -> list[Weight]:
    """Return the weights of the chosen components that this rank holds, each once."""
    found = []
    for component, own_weights in _weights_by_component(model).items():
        if component in chosen:
            found += own_weights
    return list(dict.fromkeys(found))


def tensors(components: Components, chosen: Collection[str]) -> dict[str, HeldTensor]:
    """Return the tensors of the chosen components, by name."""
    found: dict[str, HeldTensor] = {}
    for component, own_tensors in components.items():
        if component in chosen:
            found |= own_tensors
    return found
