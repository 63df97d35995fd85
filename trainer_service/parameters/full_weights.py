"""The master weights of a full-parameter session.

The forward and backward passes read their rounded copies in place of the base model's weights, which stay as they
are. A weight that the base model stores in FP8 is rounded to FP8 again, so the sampler keeps its kernels.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from samebits.adapters.full_weights import flattened
from samebits.batch import ReplacedWeights
from samebits.distributed.group import cut
from samebits.kernels.quantised import Matrix, Quantised, dequantise, to_fp8
from samebits.layers.linear import MatmulLayer
from samebits.layers.moe import ExpertLinear
from samebits.models import components
from samebits.program import Program
from trainer_service.parameters.config import SessionConfig
from trainer_service.parameters.masters import GradientSource, Masters, unwatched


def master_values(matrix: Matrix) -> Tensor:
    """Return the values that a stored weight gives its master. Rounding them gives the stored weight back."""
    return matrix.values() if isinstance(matrix, Quantised) else matrix.bfloat16()


class _Quantisation(NamedTuple):
    """How a master is rounded to FP8."""

    min_scales: Tensor  # the base model's block scales; a scale may grow past them, but never shrinks
    matrix_rows: int  # of each matrix that is quantised by itself, such as one expert's gate projection


class SessionWeights(Masters):
    """The weights of the components that a session trains whole."""

    def __init__(
        self, config: SessionConfig, program: Program, start: Mapping[str, Tensor], tick: Callable[[], None] = unwatched
    ) -> None:
        """Take the masters that `start` has, and read the others from the base model. `tick` is called for each."""
        layers = components.layers(program.model, config.components)
        held_keys: set[str] = set()
        for layer in layers:
            held_keys.update(layer.tensors)
        super().__init__(config, program, holds=lambda key: key in held_keys)

        self.rounded: dict[str, Matrix] = {}
        self._quantisations: dict[str, _Quantisation] = {}
        fused_weights = {layer.name: layer.blank(program.kernels.device) for layer in layers}
        for layer in layers:
            fused_weight = fused_weights[layer.name]
            offset = 0
            for key, rows in layer.sources["weight"]:
                block = slice(offset, offset + len(rows))
                offset = block.stop
                self._fill_master(key, rows=rows, layer=layer, program=program, given=start.get(key))
                tick()
                self.rounded[key] = fused_weight[block]
                self._track_gradient(key, GradientSource(layer.name, block), fused_weight.shape)
        self.lora = ReplacedWeights(fused_weights, self.leaves)
        self.copies = flattened(self.rounded)
        self.change()

    def _fill_master(
        self, key: str, *, rows: range, layer: MatmulLayer, program: Program, given: Tensor | None
    ) -> None:
        """Fill one master from the `given` weight, or else from these rows of the base model's."""
        if given is not None:
            self.masters[key].copy_(self.local_part(given))
            if not layer.encoding:  # A quantised layer still needs the base model's scales.
                return
        base = program.checkpoint.files.read(key, (cut(rows),))
        if not layer.encoding:
            base = dequantise(base)
        if isinstance(base, Quantised):
            self._quantisations[key] = _Quantisation(
                min_scales=base.scales.to(program.kernels.device),
                matrix_rows=layer.blocks[0] if isinstance(layer, ExpertLinear) else len(rows),
            )
        if given is None:
            self.masters[key].copy_(master_values(base))

    def _round(self) -> None:
        for key, copy in self.rounded.items():
            if isinstance(copy, Quantised):
                self._quantise(key, copy)
            else:
                copy.copy_(self.masters[key])

    def _quantise(self, key: str, copy: Quantised) -> None:
        """Round a master into its FP8 copy, one matrix at a time."""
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
