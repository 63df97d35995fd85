"""Checkpoints resume on the same bits, and are listed, overwritten and deleted."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from samebits.kernels import select
from samebits.program import Program
from samebits.runtime.processes import free_port
from samebits.testing.stack import wait_for
from samebits_client import ModelInput, SamplingParams, ServiceClient
from tests.support.assertions import assert_same_tensors, refused
from tests.support.critics import DATA, values_of
from tests.support.processes import samebits
from tests.support.sessions import checkpoint_folder, copied, saved_tensors
from tests.trainer_service.helpers import ON_GPU, step_critic, trained_critic
from trainer_service.sessions import checkpoints, paths

PROMPT = ModelInput.from_ints([4, 5, 6])


def scored_by(server, export_path):
    return ServiceClient(server.address).create_sampling_client(export_path).compute_logprobs(PROMPT).result()


@pytest.mark.full
def test_a_restarted_trainer_resumes_on_the_same_bits(stack, model, servers):
    """A named export outlives both the restart and the eviction of unnamed ones."""
    original = stack.start("trainer", model, "--keep-adapters", 1)
    wait_for(original)
    critic = trained_critic(original, steps=3)
    control = trained_critic(servers.one, steps=3)
    path = critic.save_state("step-3").result().path
    export = critic.save_weights_for_sampler("kept").result().path
    scored = scored_by(original, export)

    step_critic(critic)
    evicted = critic.save_weights_and_get_sampling_client()
    step_critic(critic)
    latest = critic.save_weights_and_get_sampling_client()
    with refused("NOT_FOUND", "most recently used"):
        evicted.compute_logprobs(PROMPT).result()
    with refused("FAILED_PRECONDITION", "--sampler"):
        latest.sample(PROMPT).result()

    state_dir = original.log.parent / "state"
    rival = samebits("trainer", "serve", "--model", model, "--port", free_port(), "--state-dir", state_dir)
    assert rival.returncode == 2
    assert "another trainer is using" in rival.stderr
    original.child.process.kill()
    original.child.process.wait()

    restarted = stack.start("trainer", model, "--state-dir", state_dir)
    wait_for(restarted)
    resumed = ServiceClient(restarted.address).create_training_client_from_state_with_optimizer(path)
    assert step_critic(resumed) == step_critic(control)
    assert values_of(resumed).any()
    # The restarted trainer writes to the original's state folder.
    assert_same_tensors(saved_tensors(original, resumed), saved_tensors(servers.one, control))
    assert scored_by(restarted, export) == scored
    restarted.child.stop()
    assert restarted.child.process.returncode == 0


def test_a_checkpoint_loads_on_another_number_of_ranks(servers, service):
    critic = trained_critic(servers.two, steps=2)
    path = copied(servers.two, servers.one, critic.save_state("moved").result().path)
    moved = service.create_training_client_from_state_with_optimizer(path)
    assert_same_tensors(saved_tensors(servers.one, moved), saved_tensors(servers.two, critic))
    if not ON_GPU:  # There the two trainers have different accumulators.
        assert np.array_equal(values_of(moved), values_of(critic))
    assert step_critic(moved) == pytest.approx(step_critic(critic), rel=0.03 if ON_GPU else 1e-3)


def test_loading_takes_the_optimizer_only_if_asked_and_clears_the_gradient(trainer):
    client = ServiceClient(trainer.address)
    critic = trained_critic(trainer, steps=2)
    path = critic.save_state("two").result().path
    saved = saved_tensors(trainer, critic)
    weights_only = {key: x if key.endswith(("lora_A", "lora_B")) else torch.zeros_like(x) for key, x in saved.items()}
    assert_same_tensors(saved_tensors(trainer, client.create_training_client_from_state(path)), weights_only)

    step_critic(critic)
    critic.forward_backward(DATA, "value_loss")
    assert critic.load_state_with_optimizer(path).result().session.step == 2
    assert critic.optim_step().result().metrics["tokens"] == 0
    assert_same_tensors(saved_tensors(trainer, critic), saved)

    assert critic.load_state(path).result().session.step == 0
    assert_same_tensors(saved_tensors(trainer, critic), weights_only)
    with refused("FAILED_PRECONDITION", "differ in rank"):
        client.create_lora_training_client(rank=4).load_state(path).result()


def test_checkpoints_are_listed_overwritten_and_deleted(servers, service):
    critic = trained_critic(servers.one, steps=1)
    path = critic.save_state("a").result().path
    export = critic.save_weights_for_sampler("a").result()
    step_critic(critic)
    with refused("ALREADY_EXISTS", path):
        critic.save_state("a").result()
    critic.save_state("a", overwrite=True).result()

    listed = [(each.path, each.step, each.adapter_digest) for each in service.list_checkpoints(critic.session_id)]
    assert listed == [(export.path, 1, export.adapter_digest), (path, 2, "")]
    assert len(list(checkpoint_folder(servers.one, path).iterdir())) == 2
    with refused("INVALID_ARGUMENT", "sampler export"):
        service.create_training_client_from_state(export.path)

    for each in (path, export.path):
        service.delete_checkpoint(each)
        with refused("NOT_FOUND", each):
            service.delete_checkpoint(each)
    assert service.list_checkpoints(critic.session_id) == []
    with refused("NOT_FOUND", path):
        service.create_training_client_from_state(path)


def test_names_cannot_leave_the_state_folder(servers, service, tmp_path):
    critic = trained_critic(servers.one, steps=0)
    for name in ("../x", "a/b", "..", "", "x\n", "é"):
        with refused("INVALID_ARGUMENT", "the name"):
            critic.save_state(name).result()
    for path in (str(tmp_path), "samebits://../weights/x", "samebits://a/weights/../../.."):
        with refused("INVALID_ARGUMENT", "no checkpoint path"):
            service.delete_checkpoint(path)
    folder = checkpoint_folder(servers.one, critic.save_state("real").result().path)
    folder.with_name("link").symlink_to(tmp_path)
    with refused("INVALID_ARGUMENT", "link"):
        critic.save_state("link").result()
    assert not list(tmp_path.iterdir())


def test_a_clock_that_is_set_back_keeps_the_order_of_checkpoints(model, tmp_path, monkeypatch):
    program = Program(str(model), select("cpu"))
    for step, now in enumerate([2e9, 1e9, 1e9]):
        monkeypatch.setattr(checkpoints, "time", SimpleNamespace(time=lambda now=now: now))
        path = paths.path_of("session", kind=paths.SAMPLER, name=f"n{9 - step}")  # The names sort the other way.
        checkpoints.Checkpoints(tmp_path, program).name_export(path, step, adapter_digest="0" * 32)
    assert [entry.step for entry in checkpoints.Checkpoints(tmp_path, program).entries()] == [0, 1, 2]


def test_more_sessions_than_kept_adapters_each_sample_their_latest(service):
    """There are also more of them than the sampler holds."""

    def new_session(seed=None):
        return service.create_lora_training_client(rank=1, target_modules=["lm_head"], seed=seed)

    def sample(sampler):
        return sampler.sample(ModelInput.from_ints([4]), 1, SamplingParams(max_tokens=1))

    sessions = [new_session(seed) for seed in range(40)]
    samplers = [session.save_weights_and_get_sampling_client() for session in sessions]
    futures = [sample(sampler) for sampler in samplers]
    used = [future.result().sequences[0].adapter_digest for future in futures]
    assert used == [sampler.adapter_digest for sampler in samplers]

    # Once their sessions are closed, the next export evicts all but 32, itself among those.
    for session in sessions:
        session.close()
    with contextlib.closing(new_session()) as last:
        last.save_weights_for_sampler().result()
    usable = [sample(sampler).future().exception() is None for sampler in samplers]
    assert sum(usable) == 31
