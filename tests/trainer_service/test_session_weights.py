"""The weights of a full-parameter session, in one process: their gradients, their export, and what is refused."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save

from samebits import adapters
from samebits.adapters.full_weights import FullWeights
from samebits.errors import InvalidInputError, PreconditionError
from samebits.kernels import select
from samebits.program import Program
from tests.support import tiny
from tests.support.assertions import assert_close
from tests.support.checkpoints import checkpoint
from tests.support.quantising import write_published
from tests.support.references import (
    SEQUENCE,
    backward_cross_entropy,
    gradients_of,
    peer_with_routes,
    routed_experts,
    session_config,
    theirs,
)
from trainer_service.parameters.full_weights import SessionWeights


def config_of(components):
    return session_config(alpha=32, components=components)


def fresh_weights(program, components):
    return SessionWeights(config_of(components), program, {})


def exported(weights, program):
    return FullWeights.from_tensors(weights.copies, weights.config.components, program)


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """A tiny GLM in FP8."""
    return Program(str(write_published(tmp_path_factory.mktemp("glm"), tiny.GLM)), select("cpu"))


@pytest.mark.parametrize("name", ["glm", "qwen3.5-moe"])
def test_gradients_agree_with_transformers_in_float32(tmp_path, name, native_kernels):
    """GLM's are taken through its FP8 weights."""
    folder = checkpoint(tmp_path, name)
    sequence = SEQUENCE[:70]  # too short for the indexer to choose
    model, chosen = peer_with_routes(folder / "plain" if name == "glm" else folder, adapter=None)
    (-theirs(model, sequence)).sum().backward()

    program = Program(str(folder), native_kernels).load()
    weights = fresh_weights(program, ["experts", "mlp", "router"])
    experts = routed_experts(chosen, program.model.routing.layers)
    backward_cross_entropy(program, weights, sequence, routed_experts=experts)
    gradients = gradients_of(weights)
    assert gradients.keys() == {key for key, _ in model.named_parameters() if ".mlp." in key}
    for key, gradient in gradients.items():
        assert_close(gradient, model.get_parameter(key).grad, 0.06)
    assert all(weight.grad is None for weight in program.model.parameters())


def test_fresh_weights_have_the_base_models_bytes(glm):
    matrices = exported(fresh_weights(glm, ["experts", "mlp"]), glm).matrices
    assert matrices
    for name, matrix in matrices.items():
        base = glm.checkpoint.files.read(name)
        assert torch.equal(matrix.codes, base.codes)
        assert torch.equal(matrix.scales, base.scales)


def test_a_weight_that_grows_changes_the_scale_of_its_own_block_alone(glm):
    weights = fresh_weights(glm, ["experts", "mlp"])
    name = "model.layers.1.mlp.experts.gate_up_proj"
    weights.change(lambda: weights.masters[name][2, 65, 33].fill_(9))
    changed = exported(weights, glm).matrices[name].scales != glm.checkpoint.files.read(name).scales
    assert changed.nonzero().tolist() == [[2, row, 1] for row in range(64, 80)]  # a block is 16 by 32


def test_a_copy_that_a_failed_step_left_stale_is_an_error(glm):
    weights = fresh_weights(glm, ["router"])
    weights.check_fresh()

    def fail_halfway():
        weights.flat.add_(1)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        weights.change(fail_halfway)
    with pytest.raises(PreconditionError, match="stale"):
        weights.check_fresh()


def test_damaged_or_partial_weights_are_refused_by_name(glm, tmp_path):
    weights = exported(fresh_weights(glm, ["mlp"]), glm)
    file = tmp_path / "weights"
    file.write_bytes(weights.to_bytes(""))
    assert adapters.read(file, glm).digest == weights.digest
    good_tensors = load_file(file)
    good_config = json.loads(weights.config(""))

    def assert_refused(message, tensors=None, config=None):
        merged = good_tensors | (tensors or {})
        changed = tmp_path / "changed"
        changed.write_bytes(save({key: tensor for key, tensor in merged.items() if tensor is not None}))
        with pytest.raises(InvalidInputError, match=message):
            adapters.parse(changed, json.dumps(good_config | (config or {})), glm)

    name = "model.layers.0.mlp.up_proj.weight"
    scales = f"{name}_scale_inv"
    flipped = good_tensors[name].clone()
    flipped.view(torch.uint8)[3, 3] ^= 1
    assert_refused("fail their checksum", tensors={name: flipped})
    assert_refused("up_proj.weight_scale_inv is missing", tensors={scales: None})
    assert_refused("up_proj.weight is .torch.bfloat16", tensors={name: flipped.bfloat16()})
    assert_refused("lm_head.weight is .* needs none", tensors={"lm_head.weight": flipped.clone()})
    assert_refused("up_proj.weight holds NaN", tensors={name: torch.full(flipped.shape, torch.nan).to(flipped.dtype)})
    assert_refused("scale_inv holds NaN or infinity", tensors={scales: good_tensors[scales] / 0})
    assert_refused("'attn' is no component of this model; it has mlp, router, experts", config={"components": ["attn"]})
    assert_refused("must be a list", config={"components": "mlp"})


@pytest.mark.parametrize(("setting", "value"), [("rank", 2), ("alpha", np.nan), ("rank_stabilised", True)])
def test_loras_settings_are_refused(glm, setting, value):
    with pytest.raises(InvalidInputError, match=f"{setting} is for LoRA"):
        replace(config_of(["mlp"]), **{setting: value}).check(glm)


def test_four_bit_experts_are_not_trained(tmp_path):
    program = Program(str(write_published(tmp_path, tiny.DEEPSEEK)), select("cpu"))
    config_of(["mlp", "router"]).check(program)
    with pytest.raises(InvalidInputError, match="'experts' is stored in 4 bits"):
        config_of(["experts"]).check(program)
