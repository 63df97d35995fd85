"""A session's float32 master weights, and their one rounded copy.

The optimizer updates the masters. After each change they are rounded once, and both the forward pass and publishing
read that copy. So the sampler gets the very weights that the trainer computes with.

A master's key is "MODULE.lora_A" or "MODULE.lora_B", or the checkpoint's name for a weight that is trained whole.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.adapters.lora import KINDS
from samebits.distributed.group import cut
from samebits.errors import PreconditionError
from samebits.kernels.quantised import Matrix
from samebits.kernels.records import LoraTerm
from samebits.layers.linear import TargetModule
from samebits.models import components
from samebits.program import Program
from trainer_service.parameters.config import EXPERTS, TRUNK, VALUE_HEAD, SessionConfig

Shape = tuple[int, ...]
Index = slice | tuple[slice | EllipsisType, ...]

# Each part of the flat buffer is padded to a multiple of this. Fused AdamW rounds differently in its vector loop than
# in the loop for the last few values, and which values those are would depend on the pipeline stage.
_PART_ALIGNMENT = 64


def unwatched() -> None:
    """Take the place of the watchdog's `tick`, where there is no watchdog."""


def is_per_expert(shape: Sequence[int]) -> bool:
    """Tell whether a weight is a stack of matrices, [experts, outputs, inputs]."""
    return len(shape) == 3


def lora_keys(module: str) -> list[str]:
    """Return the keys of a target module's lora_a and lora_b."""
    return [f"{module}.{kind}" for kind in KINDS]


def master_shapes(config: SessionConfig, program: Program) -> dict[str, Shape]:
    """Return the shape of each of a session's masters, for the whole model."""
    if config.components:
        weights = components.tensors(program.components, config.components)
        return {key: weight.shape for key, weight in weights.items()}

    value_head = TargetModule(
        name=VALUE_HEAD,
        matmul=VALUE_HEAD,
        inputs=program.model.hidden_size,
        outputs=1,
        rows=[range(1)],
        offset=0,
        matmul_outputs=1,
    )
    modules = program.lora_targets | {VALUE_HEAD: value_head}
    shapes: dict[str, Shape] = {}
    for name in config.lora_targets(program.lora_targets):
        lora_shapes = modules[name].lora_shapes(config.rank_of(name))
        shapes.update(zip(lora_keys(name), lora_shapes, strict=True))
    return shapes


def trainable_keys(config: SessionConfig, program: Program) -> dict[str, list[str]]:
    """Return the keys of the masters that are not frozen, by their part of the model."""
    by_part: dict[str, list[str]] = {}
    if config.components:
        for key, shape in master_shapes(config, program).items():
            part = EXPERTS if is_per_expert(shape) else TRUNK
            by_part.setdefault(part, []).append(key)
        return by_part
    for part, modules in config.trainable(program.lora_targets).items():
        for module in modules:
            by_part.setdefault(part, []).extend(lora_keys(module))
    return by_part


def _local_experts(program: Program) -> range:
    """Return the experts of each layer that this rank holds."""
    for module in program.model.lora_targets.values():
        if module.experts:
            return module.held
    return range(0)


class GradientSource(NamedTuple):
    """Where a master's gradient is found after a backward pass."""

    leaf: str
    block: Index  # of the leaf's gradient
    scale: float | None = None  # set for a master that is multiplied by it on its way into the matmul


class Masters(ABC):
    """The masters that this rank holds. The trainable ones are views of one flat buffer, part after part.

    Autograd never sees the masters. It sees a leaf for each fused matmul's weight, of which a master is one block.
    """

    lora: Mapping[str, LoraTerm]  # what the forward pass reads, by matmul
    copies: dict[str, Tensor]  # the rounded masters by their published names; most are views of `lora`
    rounded: Mapping[str, Matrix]  # the same by key, with a quantised matrix's codes and scales as one

    def __init__(self, config: SessionConfig, program: Program, holds: Callable[[str], bool]) -> None:
        """Allocate the masters whose keys this rank `holds`. A subclass fills them, and then calls `change`."""
        self.config = config
        self.experts = _local_experts(program)  # those of each layer that this rank holds
        self._shapes = {
            key: self._local_shape(shape) for key, shape in master_shapes(config, program).items() if holds(key)
        }

        self.keys: dict[str, list[str]] = {}  # of the trainable masters, by part
        self.spans: dict[str, slice] = {}  # of `flat`, by part
        size = 0
        for part, keys in trainable_keys(config, program).items():
            self.keys[part] = [key for key in keys if key in self._shapes]
            part_size = sum(math.prod(self._shapes[key]) for key in self.keys[part])
            part_size += -part_size % _PART_ALIGNMENT
            self.spans[part] = slice(size, size + part_size)
            size += part_size

        device = program.kernels.device
        self.flat = torch.zeros(size, device=device)
        trainable = self.views(self.flat)
        self.masters = {
            key: trainable[key].detach() if key in trainable else torch.empty(shape, device=device)
            for key, shape in self._shapes.items()
        }
        self.leaves: dict[str, Tensor] = {}
        self._gradient_sources: dict[str, GradientSource] = {}
        self._stale = True

    def _local_shape(self, shape: Shape) -> Shape:
        return (len(self.experts), *shape[1:]) if is_per_expert(shape) else shape

    def _track_gradient(self, key: str, source: GradientSource, leaf_shape: Sequence[int]) -> None:
        """Record where a master's gradient is found, and make that leaf if it is new."""
        self._gradient_sources[key] = source
        if source.leaf not in self.leaves:
            # Its values are never read, so it is one expanded zero. It only collects a float32 gradient.
            self.leaves[source.leaf] = self.flat.new_zeros(()).expand(*leaf_shape).detach().requires_grad_()

    def local_part(self, whole: Tensor) -> Tensor:
        """Return this rank's experts of a master, or all of it if it has no experts."""
        return whole[cut(self.experts)] if is_per_expert(whole.shape) else whole

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Split a buffer that is laid out like `self.flat` into one view for each trainable master."""
        views = {}
        for part, keys in self.keys.items():
            counts = [math.prod(self._shapes[key]) for key in keys]
            without_padding = flat[self.spans[part]][: sum(counts)]
            for key, piece in zip(keys, without_padding.split(counts), strict=True):
                views[key] = piece.view(self._shapes[key])
        return views

    @abstractmethod
    def _round(self) -> None:
        """Round the masters into the copies."""

    def change(self, update: Callable[[], object] | None = None) -> None:
        """Run `update` on the masters, and round them. This is the only way to change them."""
        self._stale = True
        if update is not None:
            update()
        self._round()
        self._stale = False

    def check_fresh(self) -> None:
        """Refuse to go on if the copies may not be the rounded masters."""
        if self._stale:
            raise PreconditionError(
                "the session's rounded weights are stale, since a step failed halfway; load a checkpoint, or close it"
            )

    def leaves_of(self, part: str) -> dict[str, Tensor]:
        """Return the leaves that collect a part's gradients, by name."""
        names = [self._gradient_sources[key].leaf for key in self.keys[part]]
        return {name: self.leaves[name] for name in names}

    def gather(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """Copy some leaves' gradients into a new buffer like `self.flat`, which is 0 for the other leaves."""
        flat = torch.zeros_like(self.flat)
        for key, view in self.views(flat).items():
            source = self._gradient_sources[key]
            if source.leaf not in gradients:
                continue
            view.copy_(gradients[source.leaf][source.block])
            if source.scale is not None:
                view *= source.scale
        return flat
