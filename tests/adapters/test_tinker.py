"""Adapters that Tinker exports load with their meaning."""

import pytest

from samebits import adapters
from samebits.adapters.peft_format import reading
from tests.adapters.helpers import FAMILIES, assert_loads_whole_in_peft, assert_same_changes, our_changes
from tests.support.foreign_adapters import as_the_cookbook_converts, tinker_adapter, write_export, write_files


@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe", "qwen3.5-nested", "qwen3.5-moe", "glm", "deepseek"])
def test_tinkers_adapter_has_one_meaning_in_both_its_forms(programs, tmp_path, family):
    program = programs(family)
    tensors, changes = tinker_adapter(program.lora_targets, rank=3, alpha=5)
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 5, "target_modules": "all-linear"}
    adapter = adapters.read(write_files(tmp_path / "raw", tensors, config), program)
    assert_same_changes(our_changes(program, adapter), changes)

    tied = program.checkpoint.config.tie_word_embeddings
    nested = "text_config" in FAMILIES[family]
    converted = as_the_cookbook_converts(tensors, experts=7, tied=tied, nested=nested)
    assert adapters.read(write_files(tmp_path / "converted", converted, config), program).digest == adapter.digest
    assert_loads_whole_in_peft(program, adapter, write_export(tmp_path / "export", adapter))


def test_a_large_adapter_is_converted_into_files_and_means_the_same(programs, tmp_path, monkeypatch):
    program = programs("qwen3-moe")
    tensors, _ = tinker_adapter(program.lora_targets, rank=3, alpha=5)
    folder = write_files(tmp_path, tensors, {"peft_type": "LORA", "r": 3, "lora_alpha": 5})
    in_memory = adapters.read(folder, program)
    monkeypatch.setattr(reading, "_MOST_BYTES_IN_MEMORY", 0)
    in_files = adapters.read(folder, program)
    assert in_files.to_bytes("base") == in_memory.to_bytes("base")
    assert all(tensor.untyped_storage().filename for tensor in in_files.tensors.values())


def test_parts_of_one_module_keep_their_own_scales_and_may_be_absent(programs, tmp_path):
    program = programs("qwen3.5-moe")
    tensors, changes = tinker_adapter(program.lora_targets, rank=3, alpha=6 * 3**0.5)
    tensors = {key: tensor for key, tensor in tensors.items() if ".w1." not in key}
    for name, change in changes.items():
        if name.endswith("gate_up_proj"):
            change[:, :40] = 0
        elif name.endswith("in_proj_qkv"):
            change[80:160] /= 3
    config = {"r": 3, "lora_alpha": 6, "use_rslora": True, "alpha_pattern": {"in_proj_k": 2}}
    assert_same_changes(our_changes(program, adapters.read(write_files(tmp_path, tensors, config), program)), changes)
