"""A model's tensors with an adapter merged in, or with full weights in their place, a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from samebits.adapters.adapter import Adapter, Version
from samebits.adapters.full_weights import FullWeights
from samebits.adapters.lora import LoraWeights
from samebits.distributed.group import cut
from samebits.kernels.quantised import dequantise
from samebits.layers.checkpoint_layer import pieces
from samebits.loading.checkpoint import Checkpoint, tensor_dtypes, tensor_shapes

LM_HEAD_WEIGHT = "lm_head.weight"

RowReader = Callable[[slice], Tensor]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose values are read only when they are wanted."""

    shape: list[int]
    dtype: torch.dtype
    read: RowReader

    def pieces(self) -> Iterator[Tensor]:
        """Yield its values in runs of rows."""
        for rows in pieces(self.shape, range(self.shape[0])):
            yield self.read(cut(rows)).to(self.dtype)


def merged_tensors(checkpoint: Checkpoint, version: Version | None) -> dict[str, LazyTensor]:
    """Return the text model's tensors under that version, by transformers' names. None is quantised.

    A tied model has the LM head among them only if LoRA adapts that head.
    """
    model = checkpoint.build(torch.device("meta"))
    shapes = tensor_shapes(model)
    tensors = {}
    for name, dtype in tensor_dtypes(model).items():
        read: RowReader = partial(checkpoint.tensor, name)
        if isinstance(version, FullWeights) and name in version.matrices:
            read = partial(_trained_rows, version, name)
        tensors[name] = LazyTensor(shapes[name], dtype if dtype.is_floating_point else torch.int64, read)

    if isinstance(version, Adapter):
        if model.lm_head.name in version.weights:
            (stored_head,) = model.lm_head.tensors
            tensors[LM_HEAD_WEIGHT] = tensors[stored_head]
        for module, scale in version.scales.items():
            lora = version.weights[module]
            name = module if lora.is_for_experts else f"{module}.weight"
            base = tensors[name]
            tensors[name] = LazyTensor(base.shape, base.dtype, read=partial(_merged_rows, base, lora, scale))
    return tensors


def _trained_rows(weights: FullWeights, name: str, rows: slice) -> Tensor:
    return dequantise(weights.read(name, (rows,)))


def _merged_rows(base: LazyTensor, lora: LoraWeights, scale: float, rows: slice) -> Tensor:
    """Return these rows, or experts, of `base + scale * lora_b @ lora_a` in float32."""
    lora_a = lora.lora_a[rows] if lora.is_for_experts else lora.lora_a
    update = lora.lora_b[rows].float() @ lora_a.float()
    base_rows = base.read(rows).to(base.dtype)  # as the kernels read them
    return update.mul_(scale).add_(base_rows)
