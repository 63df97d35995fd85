"""Reading the MTP layer of a Qwen3.5 checkpoint, which `Checkpoint` leaves out."""

import torch

from samebits.errors import InvalidInputError, UnsupportedError
from samebits.layers.checkpoint_layer import CheckpointLayer
from samebits.loading.checkpoint import Checkpoint, tensor_shapes
from samebits.loading.config import read_fp8_block
from samebits.loading.tensor_files import TensorFiles, text_name
from samebits.models.qwen3_5 import Qwen35
from samebits.models.qwen3_5_mtp import STORED_PREFIX, MtpLayer
from samebits.runtime.hub import weight_files


def _layer_name(stored: str) -> str | None:
    """Return the MTP layer's name for a stored tensor, or None if it is another's."""
    name = text_name(stored).removeprefix("model.")
    return "model." + name.removeprefix(STORED_PREFIX) if name.startswith(STORED_PREFIX) else None


def checked_files(checkpoint: Checkpoint) -> TensorFiles:
    """Return the MTP layer's tensors, after checking that the checkpoint has them all."""
    if checkpoint.config.model_type not in Qwen35.architectures:
        raise UnsupportedError(f"only Qwen3.5's MTP layer can draft, and this model's family is {checkpoint.family}")
    folder = checkpoint.folder
    files = TensorFiles(weight_files(str(folder)), rename=_layer_name, fp8_block=read_fp8_block(folder))
    for name, shape in tensor_shapes(MtpLayer(checkpoint.config, torch.device("meta"))).items():
        stored_shape = files.shapes.get(name)
        if stored_shape != shape:
            problem = "is missing" if stored_shape is None else f"has shape {stored_shape}, not {shape}"
            stored_name = STORED_PREFIX + name.removeprefix("model.")
            raise InvalidInputError(f"{folder}: the MTP layer's tensor {stored_name} {problem}")
    return files


def load(checkpoint: Checkpoint, device: torch.device) -> MtpLayer:
    """Return the whole MTP layer in bf16, on the device."""
    files = checked_files(checkpoint)
    layer = MtpLayer(checkpoint.config, device)
    layer.to_empty(device=device)
    for module in layer.modules():
        if isinstance(module, CheckpointLayer):
            module.load(files.read)
    return layer
