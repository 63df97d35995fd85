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
from samebits.errors import PreconditionError
from samebits.kernels.quantised import Matrix
from samebits.kernels.records import LoraTerm
from samebits.layers.linear import TargetModule
from samebits.models import components
from samebits.program import Program
from trainer_service.parameters.config import EXPERTS, VALUE_HEAD, SessionConfig, part_of

Shape = tuple[int, ...]
Index = slice | tuple[slice | EllipsisType, ...]

VALUE_HEAD_WEIGHT = f"{VALUE_HEAD}.weight"  # a full-parameter critic's

# Each part of the flat buffer is padded to a multiple of this. Fused AdamW rounds differently in its vector loop than
# in the loop for the last few values, and which values those are would depend on the pipeline stage.
_PART_ALIGNMENT = 64


def unwatched() -> None:
    """Take the place of the watchdog's `tick`, where there is no watchdog."""


def is_per_expert(key: str) -> bool:
    """Tell whether a master, or a tensor that is named after one, is a stack of matrices with one for each expert."""
    return part_of(key) == EXPERTS


def lora_keys(module: str) -> list[str]:
    """Return the keys of a target module's lora_a and lora_b."""
    return [f"{module}.{kind}" for kind in KINDS]


def master_shapes(config: SessionConfig, program: Program) -> dict[str, Shape]:
    """Return the shape of each of a session's masters, for the whole model."""
    if config.components:
        weights = components.tensors(program.components, config.components)
        whole_shapes = {key: weight.shape for key, weight in weights.items()}
        if config.value_head:
            whole_shapes[VALUE_HEAD_WEIGHT] = (1, program.model.hidden_size)
        return whole_shapes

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
        for key in master_shapes(config, program):
            by_part.setdefault(part_of(key.removesuffix(".weight")), []).append(key)
        return by_part
    for part, modules in config.trainable(program.lora_targets).items():
        for module in modules:
            by_part.setdefault(part, []).extend(lora_keys(module))
    return by_part


def local_rows(key: str, shape: Shape, experts: range) -> range:
    """Return the rows of a master that a rank with these experts computes with."""
    return experts if is_per_expert(key) else range(shape[0])


def local_experts(program: Program) -> range:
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

    def __init__(self, config: SessionConfig, program: Program, rows: Mapping[str, range]) -> None:
        """Allocate these `rows` of each master that they name. A subclass fills them, and then calls `change`."""
        self.config = config
        self.kernels = program.kernels
        self.rows = rows
        self._shapes = {
            key: (len(rows[key]), *shape[1:]) for key, shape in master_shapes(config, program).items() if key in rows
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

    def _track_gradient(self, key: str, source: GradientSource, leaf_shape: Sequence[int]) -> None:
        """Record where a master's gradient is found, and make that leaf if it is new."""
        self._gradient_sources[key] = source
        if source.leaf not in self.leaves:
            # Its values are never read, so it is one expanded zero. It only collects a float32 gradient.
            self.leaves[source.leaf] = self.flat.new_zeros(()).expand(*leaf_shape).detach().requires_grad_()

    @abstractmethod
    def values(self, hidden: Tensor) -> Tensor:
        """Apply a critic's value head to final hidden states [tokens, hidden], and return float32 [tokens].

        Its sums have a fixed order, so it is batch-invariant.
        """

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

    def by_key(self, leaf_gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a view of each master's block of these leaves' gradients."""
        return {
            key: leaf_gradients[source.leaf][source.block]
            for key, source in self._gradient_sources.items()
            if source.leaf in leaf_gradients
        }

    def gather(self, gradients: Mapping[str, Tensor], *, divisor: int = 1) -> Tensor:
        """Divide some masters' gradients, by key, into a new buffer like `self.flat`, which is 0 for the others."""
        flat = torch.empty_like(self.flat)
        for span in self.spans.values():
            flat[span][-_PART_ALIGNMENT:] = 0  # which covers the padding
        for key, view in self.views(flat).items():
            if key not in gradients:
                view.zero_()
                continue
            gradient = gradients[key]
            scale = self._gradient_sources[key].scale
            if scale is not None:
                gradient = gradient * scale
            torch.div(gradient, divisor, out=view)
        return flat
