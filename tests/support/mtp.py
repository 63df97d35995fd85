"""Checkpoints with an MTP layer whose drafts are often right, although nothing was trained."""

import torch
from safetensors.torch import load_file, save_file

from samebits.loading.checkpoint import read_config, tensor_shapes
from samebits.models.qwen3_5_mtp import MtpLayer
from samebits.testing.synthetic import meta_model, weight, write_checkpoint

_BRANCH_OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")


def mtp_tensors(folder):
    """Return random tensors for the MTP layer of the model in this folder, by their stored names."""
    model = meta_model(folder)
    shapes = tensor_shapes(MtpLayer(read_config(folder), torch.device("meta")))
    return {
        name.replace("model.", "mtp.", 1): weight(name, shape, seed=7, model=model) for name, shape in shapes.items()
    }


def write_checkpoint_with_mtp(folder, config):
    """Every branch adds little, so the next token depends mostly on the last. The MTP layer passes that one on."""
    file = write_checkpoint(folder, config) / "model.safetensors"
    tensors = load_file(file) | mtp_tensors(folder)
    for name in tensors:
        if name.endswith(_BRANCH_OUTPUTS):
            tensors[name] = tensors[name] * 0.01
    hidden = len(tensors["mtp.fc.weight"])
    tensors["mtp.fc.weight"] = (torch.eye(hidden, 2 * hidden) + 0.02 * tensors["mtp.fc.weight"]).bfloat16()
    tensors["mtp.pre_fc_norm_embedding.weight"].zero_()
    (final_norm,) = [name for name in tensors if name.endswith("model.norm.weight")]
    tensors["mtp.norm.weight"] = tensors[final_norm].clone()
    save_file(tensors, file, metadata={"format": "pt"})
    return folder
