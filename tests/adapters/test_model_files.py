"""A policy as a Hugging Face checkpoint: what transformers and our own loader make of it."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from samebits import adapters
from samebits.adapters.model_files import model_files
from samebits.errors import PreconditionError
from samebits.kernels import select
from samebits.layers import checkpoint_layer
from samebits.program import Program
from samebits.testing.synthetic import write_adapter, write_checkpoint
from tests.support import tiny
from tests.support.checkpoints import checkpoint, edited
from tests.support.marks import full
from tests.support.references import SEQUENCE, ours, reference

FAMILIES = ["qwen3", "glm", *map(full, ["llama-biased", "qwen3-moe", "qwen3.5", "qwen3.5-moe", "deepseek"])]


def written(folder, program, version, shard_bytes=100_000):
    folder.mkdir()
    for name, data in model_files(program, version, shard_bytes=shard_bytes):
        with (folder / name).open("ab") as file:
            file.write(data)
    return folder


def tensors_of(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_merged_model_has_the_weights_of_pefts_merge(tmp_path, name, monkeypatch):
    monkeypatch.setattr(checkpoint_layer, "_PIECE_VALUES", 4000)  # so that tensors come in several pieces
    # transformers does not read the tests' quantised DeepSeek, whose export the next test loads.
    base = (
        write_checkpoint(tmp_path / "base", tiny.DEEPSEEK)
        if name == "deepseek"
        else checkpoint(tmp_path / "base", name)
    )
    plain = base / "plain" if (base / "plain").exists() else base
    adapter_folder = write_adapter(tmp_path / "adapter", plain, rank=4)
    program = Program(str(base), select("cpu"))
    merged = written(tmp_path / "merged", program, adapters.read(adapter_folder, program))

    with_peft = reference(plain, torch.float32, adapter_folder)
    lm_head = with_peft.get_base_model().lm_head.base_layer
    lm_head.weight = torch.nn.Parameter(lm_head.weight.detach().clone())  # unties it
    with_peft.get_base_model().config.tie_word_embeddings = False
    expected = with_peft.merge_and_unload().state_dict()
    found = reference(merged, torch.float32).state_dict()
    assert found.keys() == expected.keys()
    for key, weight in found.items():
        torch.testing.assert_close(weight, expected[key], rtol=2**-8, atol=1e-6, msg=key)  # one rounding to bf16

    adapted = ours(base, SEQUENCE[:40], adapter_folder)
    error = np.median(np.abs(ours(merged, SEQUENCE[:40]) - adapted))
    assert error < 0.2 * np.median(np.abs(ours(base, SEQUENCE[:40]) - adapted))


@pytest.mark.parametrize("name", ["qwen3.5", "deepseek", full("qwen3-moe"), full("glm")])
def test_the_base_model_keeps_its_fingerprint_and_its_tie(tmp_path, name):
    program = Program(str(checkpoint(tmp_path / "base", name)), select("cpu"))
    folder = written(tmp_path / "copy", program, version=None)
    copy = Program(str(folder), select("cpu"))
    assert copy.fingerprint == program.fingerprint
    is_tied = reference(folder, torch.bfloat16).config.tie_word_embeddings
    assert is_tied == program.checkpoint.config.tie_word_embeddings

    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(weight_map.values())) > 2
    for file in set(weight_map.values()):
        shard = load_file(folder / file)
        assert shard.keys() == {key for key in weight_map if weight_map[key] == file}
        assert len(shard) == 1 or sum(x.nbytes for x in shard.values()) <= 100_000


def test_a_vision_tower_and_a_draft_layer_are_copied(tmp_path):
    extras = {"mtp.norm.weight": torch.arange(72).bfloat16(), "model.visual.merger.norm.bias": torch.arange(16.0)}
    base = edited(checkpoint(tmp_path / "source", "qwen3.5-moe"), tmp_path / "base", tensors=extras)
    folder = written(tmp_path / "copy", Program(str(base), select("cpu")), version=None)
    torch.testing.assert_close(tensors_of(folder), tensors_of(base), rtol=0, atol=0)


def test_a_server_with_only_the_head_refuses(model, tmp_path):
    with pytest.raises(PreconditionError, match="only the LM head"):
        written(tmp_path / "copy", Program(str(model), select("cpu"), head_only=True), version=None)
