"""Qwen3.5's MTP layer computes what transformers' layers do, when they are put together as its makers describe."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from samebits.batch import Batch
from samebits.errors import InvalidInputError
from samebits.kernels import select
from samebits.loading import mtp
from samebits.loading.checkpoint import Checkpoint
from samebits.testing.synthetic import hashed, write_checkpoint
from tests.support import tiny
from tests.support.assertions import assert_close
from tests.support.mtp import mtp_tensors

ROWS = 20


def reference(config, tensors, hidden, embeddings):
    """transformers has no MTP layer, but that is a text model of one layer, with another input."""
    config = copy.deepcopy(config)
    config.update({"num_hidden_layers": 1, "layer_types": ["full_attention"]})
    model = AutoModel.from_config(config, dtype=torch.float32)
    weights = {name.removeprefix("mtp."): tensor.float() for name, tensor in tensors.items()}
    assert model.load_state_dict(weights, strict=False).missing_keys == ["embed_tokens.weight"]

    def normed(x, name):
        norm = copy.deepcopy(model.norm)
        norm.weight.data = weights[f"pre_fc_norm_{name}.weight"]
        return norm(x.float())

    joined = torch.cat([normed(embeddings, "embedding"), normed(hidden, "hidden")], dim=1)
    return model(inputs_embeds=(joined @ weights["fc.weight"].T)[None]).last_hidden_state[0]


def test_it_matches_transformers(tmp_path):
    folder = write_checkpoint(tmp_path, tiny.SPARSE["qwen3.5"])
    with pytest.raises(InvalidInputError, match=r"the MTP layer's tensor mtp\..* is missing"):
        mtp.checked_files(Checkpoint(str(folder)))
    tensors = mtp_tensors(folder)
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")

    checkpoint = Checkpoint(str(folder))
    kernels = select("cpu")
    hidden, embeddings = (hashed(name, [ROWS, checkpoint.config.hidden_size], spread=2) for name in ("h", "e"))
    with torch.no_grad():
        batch = Batch.packed(kernels, [0] * ROWS, [ROWS], lora={})
        predicted = mtp.load(checkpoint, kernels.device)(hidden, embeddings, batch)
        assert_close(predicted, reference(checkpoint.config, tensors, hidden, embeddings), relative=0.015)
