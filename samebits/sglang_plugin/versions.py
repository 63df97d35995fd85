"""Versions of full-parameter weights in the scheduler.

To SGLang a version is one more adapter. But it is served by copying it over the model's own weights, since CUDA graphs
read those addresses. So only one version runs at a time.
"""

import torch
from torch import Tensor

from samebits.adapters.full_weights import FullWeights
from samebits.kernels.quantised import Matrix, mapped
from samebits.models import components
from samebits.models.base import LanguageModel
from samebits.models.components import Weight


def _copy_to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


class Versions:
    """The loaded versions, by SGLang's `lora_id`. They wait on the host, as do the base weights that they displace."""

    def __init__(self, model: LanguageModel) -> None:
        self.loaded: dict[str, FullWeights] = {}
        self.serving: str | None = None  # None for the base weights
        self._model = model
        self._base_weights: dict[Weight, Matrix] = {}
        self._overwritten: list[Weight] = []

    def add(self, lora_id: str, version: FullWeights) -> None:
        """Keep a version, and a copy of the base weights that it will overwrite."""
        for weight in components.weights(self._model, version.components):
            if weight not in self._base_weights:
                self._base_weights[weight] = mapped(_copy_to_host, weight.matrix)
        self.loaded[lora_id] = version

    @torch.no_grad()
    def serve(self, lora_id: str | None) -> None:
        """Write that version into the model, or with None the base weights."""
        weights: list[Weight] = []
        if lora_id:
            version = self.loaded[lora_id]
            weights = components.weights(self._model, version.components)
            for weight in weights:
                weight.fill(weight.matrix, version.read)
        for weight in set(self._overwritten) - set(weights):
            mapped(Tensor.copy_, weight.matrix, self._base_weights[weight])
        self.serving = lora_id
        self._overwritten = weights
