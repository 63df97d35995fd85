"""A PEFT folder is read, or refused by name."""

import peft
import pytest
import torch

from samebits import adapters
from samebits.errors import InvalidInputError, UnsupportedError
from samebits.kernels import select
from samebits.program import Program
from samebits.testing.synthetic import write_adapter
from tests.support.data import tokens
from tests.support.foreign_adapters import rewritten
from tests.support.references import assert_as_close_as_bf16, reference

SEQUENCE = tokens(0, 700)


@pytest.mark.parametrize("options", [{"target_modules": ["q_proj", "down_proj", "lm_head"]}, {"use_rslora": True}])
def test_an_adapter_that_peft_saved_is_read(model, tmp_path, options):
    torch.manual_seed(0)
    defaults = {"r": 3, "lora_alpha": 2, "init_lora_weights": False, "target_modules": "all-linear"}
    config = peft.LoraConfig(**(defaults | options))
    peft.get_peft_model(reference(model, torch.bfloat16), config).save_pretrained(tmp_path)
    assert_as_close_as_bf16(model, SEQUENCE, tmp_path)


@pytest.mark.parametrize(
    ("config", "tensors", "named"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"rank_pattern": {"lm_head": 2}}, {}, "rank_pattern"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"r": 4}, {}, r"lm_head.lora_A is torch.bfloat16 \[3, 72\]"),
        ({"r": "3"}, {}, "r must be"),
        ({}, {"lm_head.lora_B.weight": None}, "lacks lm_head.lora_B"),
        ({}, {"lm_head.lora_A.weight": torch.full((3, 72), torch.nan)}, "NaN"),
        ({}, {"lm_head.base_layer.weight": torch.ones(301, 72)}, "differs from the base"),
        ({}, {"model.embed_tokens.lora_embedding_A": torch.ones(3, 301)}, "lora_embedding_A"),
    ],
)
def test_a_bad_adapter_is_refused_by_name(model, tmp_path, config, tensors, named):
    good = write_adapter(tmp_path / "good", model, rank=3, targets=["lm_head"])
    folder = rewritten(good, tmp_path / "bad", config, tensors)
    with pytest.raises((InvalidInputError, UnsupportedError), match=named):
        adapters.read(folder, Program(str(model), select("cpu")))


def test_saving_into_a_folder_again_does_not_change_what_was_read_from_it(model, tmp_path):
    program = Program(str(model), select("cpu"))
    first = adapters.read(write_adapter(tmp_path, model, rank=4, seed=1), program)
    content = first.to_bytes("base")
    write_adapter(tmp_path, model, rank=4, seed=2)
    assert first.to_bytes("base") == content
