"""Gated DeltaNet's float32 tensors are kept unrounded, and what release 0.1 made from rounded ones still works."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from samebits.errors import PreconditionError
from samebits.program import Program
from samebits.testing.stack import Stack
from samebits.testing.synthetic import write_checkpoint
from samebits_client import ServiceClient
from tests.adapters.helpers import lora_session_config
from tests.loading.helpers import SEQUENCE, digest, program
from tests.support import tiny
from tests.support.assertions import assert_same_tensors
from tests.support.checkpoints import edited, in_float32
from tests.support.processes import samebits
from tests.support.references import ours
from tests.support.sessions import loaded_tensors
from tests.support.three_servers import assert_a_step_is_exact, start_three_servers
from trainer_service.parameters.optimizer import state_shapes
from trainer_service.sessions.checkpoints import Checkpoints

FAR_FROM_BF16 = 1 + 2**-9 - 2**-14  # moves a value as far as it can be from the bf16 that it rounds to
A_LOG = "model.layers.0.linear_attn.A_log"
GATED_NORM = "model.layers.0.linear_attn.norm.weight"


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), tiny.SPARSE["qwen3.5"])


@pytest.fixture(scope="module")
def unrounded(hybrid, tmp_path_factory):
    """A checkpoint that release 0.1 rounded, and so read as `hybrid`."""
    tensors = in_float32(hybrid, FAR_FROM_BF16)
    return edited(hybrid, tmp_path_factory.mktemp("unrounded") / "model", tensors=tensors)


def test_float32_tensors_that_hold_bf16_values_keep_the_fingerprint(hybrid, tmp_path):
    assert digest(edited(hybrid, tmp_path / "model", tensors=in_float32(hybrid, 1))) == digest(hybrid)


@pytest.mark.parametrize("name", [A_LOG, GATED_NORM])
def test_gated_deltanets_float32_tensors_are_not_rounded(hybrid, tmp_path, native_kernels, name):
    values = in_float32(hybrid, FAR_FROM_BF16)[name]
    folder = edited(hybrid, tmp_path / "model", tensors={name: values})
    deltanet = Program(str(folder), native_kernels).load().model.layers[0].mixer
    held = deltanet.a_log if name == A_LOG else deltanet.norm
    assert torch.equal(held.weight.cpu(), values)

    logprobs = ours(folder, SEQUENCE, kernels=native_kernels)
    rounded_logprobs = ours(hybrid, SEQUENCE, kernels=native_kernels)
    assert not np.array_equal(logprobs, rounded_logprobs)
    assert digest(folder) != digest(hybrid)
    assert digest(folder, legacy_weights=True) == program(folder).legacy_weights_digest == digest(hybrid)


@pytest.mark.full
def test_rollouts_from_rounded_weights_verify_with_the_flag_that_their_mismatch_names(hybrid, unrounded):
    line = json.dumps({"prompt_ids": SEQUENCE[:20], "output_ids": SEQUENCE[20:]})
    scored = samebits("score", "-", "--model", hybrid, stdin=line)
    assert scored.returncode == 0, scored.stderr
    old_rollout = scored.stdout

    without = samebits("verify", "-", "--model", unrounded, stdin=old_rollout)
    assert without.returncode == 1
    assert "--legacy-weights" in without.stdout
    assert samebits("verify", "-", "--model", unrounded, "--legacy-weights", stdin=old_rollout).returncode == 0


def test_a_session_stored_for_rounded_weights_opens_on_the_corrected_ones(hybrid, unrounded, model, tmp_path):
    config = lora_session_config(rank=4, alpha=8.0)
    tensors = {key: torch.ones(shape) for key, shape in state_shapes(config, program(hybrid)).items()}
    path = "samebits://old/weights/kept"
    old = Checkpoints(tmp_path, program(hybrid))
    save_file(tensors, old.make_folder(path) / f"{'0' * 64}.safetensors")
    old.commit(path, ["0" * 64], config=config, step=3)

    loaded = loaded_tensors(Checkpoints(tmp_path, program(unrounded)), path)
    assert_same_tensors(loaded, {key: x.flatten() for key, x in tensors.items()})
    with pytest.raises(PreconditionError, match="another base model"):
        Checkpoints(tmp_path, program(model)).config_of(path)


@pytest.mark.full
def test_all_three_servers_can_read_weights_as_release_0_1_did(hybrid, unrounded, tmp_path):
    with Stack() as stack:
        _, trainer, parity = start_three_servers(stack, unrounded, "--legacy-weights")
        session = ServiceClient(trainer.address).create_lora_training_client(rank=4)
        rollouts = assert_a_step_is_exact(session, parity, tmp_path)
    assert rollouts[0].fingerprint.weights_digest == digest(hybrid)
