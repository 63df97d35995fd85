"""GLM-5.2 and DeepSeek-V4 as whole models, in one process."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from samebits import adapters, head
from samebits.batch import Batch, MixedLora
from samebits.errors import InvalidInputError
from samebits.head.sampling import Sampling
from samebits.kernels import select
from samebits.kernels.records import Sequences
from samebits.models import FAMILIES
from samebits.program import Program
from samebits.testing.synthetic import hashed_adapter, write_adapter, write_checkpoint
from tests.support import statement, tiny
from tests.support.assertions import assert_close, assert_same_bits, assert_same_logprobs, numpy
from tests.support.caches import PagedCache
from tests.support.checkpoints import edited
from tests.support.data import normal
from tests.support.quantising import deepseek_name, one_by_one, write_published
from tests.support.references import (
    SEQUENCE,
    assert_gradients_agree,
    follow_selections,
    ours,
    peer_with_routes,
    record_selections,
    reference,
    theirs,
)

EVERY_MODULE = [""]
ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "compress_ratios": [4], "index_topk": 3}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_checkpoint(tmp_path_factory.mktemp(name), config) for name, config in tiny.FRONTIER.items()}


# DeepSeek's clamp is set low here, and a value beside it can fall on either side. `test_layer_by_layer.py` is tighter.
@pytest.mark.parametrize(("name", "tolerance"), [("glm", 0.06), ("deepseek", 0.13)])
def test_logprobs_gradients_and_selected_keys_agree_with_transformers_in_float32(
    folders, name, tolerance, native_kernels, monkeypatch, tmp_path
):
    adapter = write_adapter(tmp_path, folders[name], rank=5)
    model, chosen = peer_with_routes(folders[name], adapter)
    selections = record_selections(model)
    agreements = follow_selections(monkeypatch, selections)
    assert_gradients_agree(folders[name], adapter, native_kernels, model, chosen, tolerance)
    assert len(agreements) == len(selections) > 1
    assert min(agreements) > 0.97


def assert_a_kv_cache_keeps_the_bits(folder, kernels):
    """Two sequences, each with its own adapter, go through a paged KV cache in chunks and in single tokens."""
    program = Program(str(folder), kernels).load()
    model = program.model
    device = kernels.device
    length = 100
    token_ids = torch.tensor([SEQUENCE[:length], SEQUENCE[-length:]])
    loras = [hashed_adapter(program.lora_targets, rank, rank, EVERY_MODULE).matmuls(model, device) for rank in (3, 20)]

    def one_pass(index):
        return model(Batch.packed(kernels, token_ids[index], [length], loras[index]))

    matmul_names = [name for matmul in model.matmuls for name in matmul.routed_names or [matmul.name]]
    lora_slots = kernels.lora_slots(matmul_names, 2, 64)
    paged = PagedCache(model, sequences=2, length=length, device=device)
    both = torch.tensor([0, 1], device=device)

    def chunk(start, stop):
        count = stop - start
        positions = torch.arange(start, stop, device=device).repeat(2)
        is_decode = count == 1
        starts = None if is_decode else torch.tensor([0, count, 2 * count], device=device)
        sequences = Sequences(positions, starts, count, paged.page_table, both)
        lora = MixedLora(lora_slots, both.int().repeat_interleave(count))
        cache = paged.for_positions(start, stop)
        return model(Batch(kernels, token_ids[:, start:stop].flatten().to(device), sequences, lora, cache))

    with torch.no_grad():
        expected = torch.stack([one_pass(0), one_pass(1)])
        for slot, lora in enumerate(loras):
            lora_slots.assign(slot, lora)
        # The chunks end on both sides of the compressors' rates and of the indexer's top-k.
        for start, stop in pairwise([0, 2, 3, 4, 23, 24, 25, 70, 71, 72, 94, 95, 96, length]):
            assert_same_bits(chunk(start, stop), expected[:, start:stop].flatten(0, 1))


@pytest.mark.parametrize("name", tiny.FRONTIER)
def test_chunks_decode_and_mixed_adapters_in_a_kv_cache_have_the_bits_of_one_pass(folders, name, native_kernels):
    assert_a_kv_cache_keeps_the_bits(folders[name], native_kernels)


@pytest.mark.full
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "glm_moe_dsa", "num_hidden_layers": 1, "first_k_dense_replace": 0, "index_topk": 70},
        {"model_type": "deepseek_v4", "num_hidden_layers": 1, "compress_ratios": [4], "index_topk": 9},
    ],
    ids=tiny.FRONTIER,
)
def test_a_kv_cache_keeps_the_bits_in_a_layer_of_the_published_width(config, tmp_path):
    """The widths are transformers' defaults."""
    small = {"n_routed_experts": 2, "num_experts_per_tok": 1, "vocab_size": 301, "max_position_embeddings": 128}
    assert_a_kv_cache_keeps_the_bits(write_checkpoint(tmp_path, config | small), select())


def output_and_input_gradient(folder, kernels):
    model = Program(str(folder), kernels).load().model
    lora = hashed_adapter(model.lora_targets, 3, 0, EVERY_MODULE).matmuls(model, kernels.device)
    batch = Batch.packed(kernels, SEQUENCE[:21], [20, 1], lora)
    state = model.begin(batch)
    embedding = state[0].requires_grad_()
    hidden = model.end(model.through_layers(state, batch), batch)
    (gradient,) = torch.autograd.grad(hidden, embedding, hidden.detach().flip(0))
    return hidden, gradient


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("name", tiny.FRONTIER)
def test_a_quantised_layer_has_the_bits_and_gradients_of_its_bf16_values_on_a_cpu(name, kernels, tmp_path):
    quantised = write_published(tmp_path, tiny.FRONTIER[name] | ONE_LAYER)
    hidden, gradient = output_and_input_gradient(quantised, kernels)
    cpu_kernels = select("cpu", kernels.accumulator)
    expected_hidden, expected_gradient = output_and_input_gradient(quantised / "plain", cpu_kernels)
    assert_same_bits(hidden, expected_hidden)
    assert_close(gradient, expected_gradient, 0.02)


def test_deepseeks_own_tensor_names_mean_what_they_do_in_transformers(folders, tmp_path):
    original = folders["deepseek"]
    renamed = edited(original, tmp_path / "renamed")
    tensors = one_by_one(load_file(renamed / "model.safetensors"))
    save_file({deepseek_name(name): x for name, x in tensors.items()}, renamed / "model.safetensors", {"format": "pt"})
    model = reference(original, torch.float32)
    assert torch.equal(theirs(reference(renamed, torch.float32), SEQUENCE), theirs(model, SEQUENCE))

    model.save_pretrained(tmp_path / "saved")
    for other in (renamed, tmp_path / "saved"):
        assert Program(str(other), select("cpu")).fingerprint == Program(str(original), select("cpu")).fingerprint


def test_a_float32_tensor_is_neither_rounded_nor_named_by_its_rounding(folders, tmp_path):
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    bias = load_file(folders["glm"] / "model.safetensors")[name]
    rounded = edited(folders["glm"], tmp_path / "rounded", tensors={name: bias.bfloat16().float()})
    program = Program(str(folders["glm"]), select("cpu")).load()
    assert torch.equal(program.model.layers[1].mlp.bias.weight, bias)
    assert program.fingerprint != Program(str(rounded), select("cpu")).fingerprint


@pytest.mark.parametrize("name", tiny.FRONTIER)
@pytest.mark.parametrize("length", [30, 100], ids=["every key is kept", "the indexer must choose"])
def test_a_logprob_does_not_depend_on_the_tokens_that_follow(folders, name, length):
    assert_same_logprobs(ours(folders[name], SEQUENCE[:length]), ours(folders[name], SEQUENCE)[: length - 1])


@pytest.mark.parametrize("trained", [False, True])
def test_deepseeks_head_rounds_its_logits_before_and_after_the_temperature(kernels, trained):
    rng = np.random.default_rng(0)
    sampling = Sampling(temperature=0.7, top_k=20, top_p=0.9)
    hidden = normal(rng, kernels, 4, 24).requires_grad_()
    weight = normal(rng, kernels, 301, 24, scale=0.4)
    logits = statement.linear(numpy(hidden), numpy(weight), kernels.accumulator)
    tempered = statement.bf16(logits / np.float32(sampling.temperature))
    expected = np.array([statement.head(row, temperature=1, top_k=20, top_p=0.9, min_p=0)[0] for row in tempered])
    targets = expected.argmax(1)

    settings = head.repeated([sampling], [4], kernels.device)
    query = head.Query(torch.tensor(targets, device=kernels.device), settings, plain=trained)
    lm_head = head.Head(weight, None, FAMILIES["deepseek_v4"].contract)
    logprobs = head.score(kernels, hidden, lm_head, query).logprobs
    assert_same_logprobs(numpy(logprobs), expected.max(1))

    (gradient,) = torch.autograd.grad(logprobs.sum(), hidden)
    expected_gradient = (np.eye(301)[targets] - np.exp(expected)) @ numpy(weight) / sampling.temperature
    assert_close(gradient, expected_gradient, 0.02)


HASH_TABLE = "model.layers.0.mlp.gate.tid2eid"


@pytest.mark.parametrize(
    ("name", "config", "tensors", "message"),
    [
        ("glm", {"n_group": 7}, None, "n_group 7"),
        ("glm", {"index_topk_pattern": "SFFF"}, None, "the first must be 'full'"),
        ("glm", {"indexer_rope_interleave": False}, None, "indexer_rope_interleave False"),
        ("deepseek", {"scoring_func": "softmax"}, None, "scoring_func must be"),
        ("deepseek", None, {HASH_TABLE: torch.tensor([0, 1, 7]).repeat(301, 1)}, "different experts, below 7"),
        ("deepseek", None, {HASH_TABLE: torch.tensor([1, 0, 1]).repeat(301, 1)}, "different experts, below 7"),
        ("deepseek", None, {HASH_TABLE: torch.ones(301, 3)}, "tid2eid is F32, not I32/I64"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(folders, tmp_path, name, config, tensors, message):
    unsupported = edited(folders[name], tmp_path / "model", config, tensors)
    with pytest.raises(InvalidInputError, match=message):
        Program(str(unsupported), select("cpu"))


def test_an_adapter_on_the_indexer_is_refused(folders, tmp_path):
    write_adapter(tmp_path, folders["glm"], rank=3, targets=["layers.0.self_attn.q_b"])
    file = tmp_path / "adapter_model.safetensors"
    save_file({name.replace("q_b_proj", "indexer.wq_b"): x.clone() for name, x in load_file(file).items()}, file)
    with pytest.raises(InvalidInputError, match="wq_b"):
        adapters.read(tmp_path, Program(str(folders["glm"]), select("cpu")))
