"""The master weights of a full-parameter session.

The forward and backward passes read their rounded copies in place of the base model's weights, which stay as they
are. A weight that the base model stores in FP8 is rounded to FP8 again, so the sampler keeps its kernels.

Each replica holds only its own rows of a master. It rounds those, and an all-gather completes the rounded copy.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.adapters.full_weights import flattened
from samebits.batch import ReplacedWeights
from samebits.distributed.group import ALONE, Group, cut
from samebits.kernels.quantised import Matrix, Quantised, dequantise, mapped, to_fp8
from samebits.layers.checkpoint_layer import pieces
from samebits.layers.moe import ExpertLinear
from samebits.models import components
from samebits.models.components import HeldTensor, Weight
from samebits.ops.formulas import pairwise
from samebits.program import Program
from trainer_service.parameters.config import LM_HEAD, SessionConfig
from trainer_service.parameters.masters import (
    VALUE_HEAD_WEIGHT,
    GradientSource,
    Masters,
    is_per_expert,
    local_experts,
    local_rows,
    unwatched,
)
from trainer_service.parameters.sharding import RowSharding


def master_values(matrix: Matrix) -> Tensor:
    """Return the values that a stored weight gives its master. Rounding them gives the stored weight back."""
    return matrix.values() if isinstance(matrix, Quantised) else matrix


class _Quantisation(NamedTuple):
    """How this rank's rows of a master are rounded to FP8."""

    min_scales: Tensor  # the base model's block scales; a scale may grow past them, but never shrinks
    matrix_rows: int  # of each matrix that is quantised by itself, such as one expert's gate projection


class SessionWeights(Masters):
    """The weights of the components that a session trains whole, and a critic's value head."""

    def __init__(
        self,
        config: SessionConfig,
        program: Program,
        start: Mapping[str, Tensor],
        tick: Callable[[], None] = unwatched,
        *,
        replicas: Callable[[str], Group] = lambda key: ALONE,
    ) -> None:
        """Take the masters that `start` has, and read the others from the base model. `tick` is called for each.

        `replicas` gives the ranks that share out a master, by its key. They all call this.
        """
        self._program = program
        weights = components.weights(program.model, config.components)
        self.shardings = _shardings(weights, program, replicas)
        has_value_head = config.value_head and LM_HEAD in program.model.lora_targets  # Both are on the last stage.
        if has_value_head:
            self.shardings[VALUE_HEAD_WEIGHT] = RowSharding(range(1), replicas(VALUE_HEAD_WEIGHT))
        super().__init__(config, program, rows={key: sharding.own for key, sharding in self.shardings.items()})

        self.rounded: dict[str, Matrix] = {}
        self.lora = self._lay_out(weights)
        self.copies = flattened(self.rounded)
        self._value_weight: Tensor | None = None
        if has_value_head:
            self._value_weight = self.flat.new_zeros(1, program.model.hidden_size).requires_grad_()
            self.leaves[VALUE_HEAD_WEIGHT] = self._value_weight  # It runs in float32, so it is its own leaf.
            self._gradient_sources[VALUE_HEAD_WEIGHT] = GradientSource(VALUE_HEAD_WEIGHT, block=())

        self._quantisations: dict[str, _Quantisation] = {}
        for weight in weights:
            for key, held in weight.tensors.items():
                if key not in start:
                    self._read_master(key, held)
                if held.encoding:
                    self._note_quantisation(key, weight)
                tick()
        for key in self.masters.keys() & start.keys():
            self.masters[key].copy_(start[key][cut(self.rows[key])])
        self.change()

    def _lay_out(self, weights: list[Weight]) -> ReplacedWeights:
        """Allocate the rounded copies and the leaves, and return them as the forward pass reads them."""
        model = self._program.model
        vocabulary_layers = (model.embed_tokens, getattr(model, LM_HEAD, None))
        matrices = {}
        leaves = {}
        for weight in weights:
            place = self._place_vocabulary if weight.layer in vocabulary_layers else self._place_stacked
            matrices[weight.name], leaves[weight.name] = place(weight)
        return ReplacedWeights(matrices, leaves)

    def _place_stacked(self, weight: Weight) -> tuple[Matrix, Tensor]:
        """Return a weight's rounded copy and its leaf, of which each of its masters is one block."""
        stacked = weight.blank(self.flat.device)
        offset = 0
        for key in weight.tensors:
            block = slice(offset, offset + len(self.shardings[key].rows))
            offset = block.stop
            self.rounded[key] = stacked[block]
            self._track_gradient(key, GradientSource(weight.name, block), stacked.shape)
        return stacked, self.leaves[weight.name]

    def _place_vocabulary(self, weight: Weight) -> tuple[Matrix, Tensor]:
        """Do the same for the embedding or the LM head. They may be tied, and the head may have only some rows."""
        ((key, rows),) = weight.sources
        held = weight.tensors[key]
        if key not in self.rounded:
            self.rounded[key] = self.flat.new_empty(held.shape, dtype=held.dtype)
            self._track_gradient(key, GradientSource(key, block=()), held.shape)
        if len(rows) == held.shape[0]:
            return self.rounded[key], self.leaves[key]
        return self.rounded[key][cut(rows)], self.leaves[key][cut(rows)]

    def _read_master(self, key: str, held: HeldTensor) -> None:
        """Fill this rank's rows of a master with the base model's values, as the kernels read them."""
        own = self.rows[key]
        for rows in pieces(held.shape, own):
            base = self._program.checkpoint.files.read(key, (cut(rows),))
            values = master_values(base) if held.encoding else dequantise(base).to(held.dtype)
            self.masters[key][rows.start - own.start : rows.stop - own.start] = values

    def _note_quantisation(self, key: str, weight: Weight) -> None:
        """Keep the base model's scales for this rank's rows of a master, if it has any."""
        scales = []
        for rows in pieces(weight.tensors[key].shape, self.rows[key]):
            base = self._program.checkpoint.files.read(key, (cut(rows),))
            assert isinstance(base, Quantised)
            scales.append(base.scales)
        if scales:
            layer = weight.layer
            self._quantisations[key] = _Quantisation(
                min_scales=torch.cat(scales).to(self.flat.device),
                matrix_rows=layer.blocks[0] if isinstance(layer, ExpertLinear) else len(self.rows[key]),
            )

    def _round(self) -> None:
        for key, copy in self.rounded.items():
            sharding = self.shardings[key]
            first = sharding.own.start - sharding.rows.start
            own = copy[first : first + len(sharding.own)]
            if not isinstance(own, Quantised):
                own.copy_(self.masters[key])
            elif len(own):
                self._quantise(key, own)
            if not sharding.replicas.alone:
                mapped(Tensor.copy_, copy, mapped(sharding.all_gather, own))
        if self._value_weight is not None:
            whole = self.shardings[VALUE_HEAD_WEIGHT].all_gather(self.masters[VALUE_HEAD_WEIGHT])
            self._value_weight.detach().copy_(whole)

    def _quantise(self, key: str, copy: Quantised) -> None:
        """Round this rank's rows of a master into those of its FP8 copy, one matrix at a time."""
        quantisation = self._quantisations[key]

        def by_matrix(x: Tensor) -> Tensor:
            return x.view(-1, quantisation.matrix_rows, x.shape[-1])

        min_scales = by_matrix(quantisation.min_scales)
        codes = by_matrix(copy.codes)
        scales = by_matrix(copy.scales)
        for index, master in enumerate(by_matrix(self.masters[key])):
            rounded = to_fp8(master, min_scales[index], copy.encoding)
            codes[index] = rounded.codes
            scales[index] = rounded.scales

    def values(self, hidden: Tensor) -> Tensor:
        """The value head is one float32 row, which starts at zero."""
        assert self._value_weight is not None
        values = pairwise(hidden.float() * self._value_weight)[:, 0]
        return values + 0.0  # turns -0.0 into 0.0


def _shardings(weights: list[Weight], program: Program, replicas: Callable[[str], Group]) -> dict[str, RowSharding]:
    """Share out the master of each of these weights' tensors."""
    experts = local_experts(program)
    shardings = {}
    for weight in weights:
        for key, held in weight.tensors.items():
            block_height = held.encoding.height if held.encoding and not is_per_expert(key) else 1
            shardings[key] = RowSharding(local_rows(key, held.shape, experts), replicas(key), block_height)
    return shardings
