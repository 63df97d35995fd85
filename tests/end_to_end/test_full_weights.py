"""Full-parameter training, and publishing whole weights to a real sampler."""

from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from samebits.kernels import select
from samebits.program import Program
from samebits.testing.stack import Server, Stack, wait_for
from samebits.testing.synthetic import write_adapter
from samebits_client import (
    AdamParams,
    ModelInput,
    Outcome,
    ParityClient,
    SamplingParams,
    ServiceClient,
    explained_variance,
)
from tests.support import scenario, tiny
from tests.support.assertions import (
    assert_close,
    assert_gate_passes,
    assert_same_bits,
    assert_same_outputs,
    assert_same_tensors,
    refused,
)
from tests.support.checkpoints import checkpoint
from tests.support.critics import DATA, values_of
from tests.support.data import supervised, tokens
from tests.support.marks import full
from tests.support.processes import CPU, requests_in, until
from tests.support.references import ours
from tests.support.sessions import copied, gradients, saved_tensors

COMPONENTS = {"dense": ["mlp"], "glm": ["experts", "mlp"], "deepseek": ["mlp", "router"]}
PROMPT = ModelInput.from_ints(tokens(0, 100))


@dataclass(frozen=True)
class Deployment:
    model: Path
    components: list[str]  # those that its tests train
    sampler: Server
    trainer: Server
    service: ServiceClient
    parity: ParityClient


@pytest.fixture(scope="module", params=["dense", full("glm"), full("deepseek")])
def served(request):
    """Servers with a trainer of their own, since a full-parameter session needs that."""
    with Stack() as stack:
        if request.param == "dense":
            model = request.getfixturevalue("model")
            shared = request.getfixturevalue("servers")
            sampler = shared.sampler
            parity = shared.parity
        else:
            model = checkpoint(stack.folder / "model", request.param)
            sampler = stack.start("sampler", model, "--", *tiny.sampler_flags())
            parity = stack.start("parity", model, "--sampler", sampler.url)
        trainer = stack.start("trainer", model, "--sampler", sampler.url)
        wait_for(sampler, parity, trainer)
        yield Deployment(
            model=model,
            components=COMPONENTS[request.param],
            sampler=sampler,
            trainer=trainer,
            service=ServiceClient(trainer.address),
            parity=ParityClient(parity.address),
        )


@pytest.fixture(autouse=True)
def closing_sessions(request):
    """A failed test leaves its session open, which would keep out those of all later tests."""
    service = request.getfixturevalue("served").service if "served" in request.fixturenames else None
    yield
    for session in service.list_sessions() if service else ():
        service.get_training_client(session.session_id).close()


def sample_two(sampler, max_tokens=12):
    """Return the future of two seeded rollouts."""
    params = SamplingParams(max_tokens=max_tokens, temperature=0.9, top_p=0.95, ignore_eos=True, seed=0)
    return sampler.sample(PROMPT, 2, params)


def session_after_a_step(served, components, seed):
    session = served.service.create_full_training_client(components=components)
    session.forward_backward([supervised(seed, 30)], "cross_entropy")
    session.optim_step(AdamParams(1e-2))
    return session


def assert_exact(served, session, sampler):
    """The sampler's new rollouts have the bits of the session and of replay. Returns them."""
    rollouts = sample_two(sampler).result().sequences
    metrics = session.forward([rollout.to_datum(1.0) for rollout in rollouts], "importance_sampling").result().metrics
    assert metrics["sampled_tokens:sum"] == 24
    assert metrics["differing_tokens:sum"] == 0
    assert metrics["stale_tokens:sum"] == 0
    assert served.parity.replay(rollouts).result().verdict.outcome is Outcome.PARITY
    return rollouts


def prompt_logprobs(sampler):
    """Return the prompt's logprobs, on which SGLang and the trainer must agree."""
    response = sampler.sample(PROMPT, 1, SamplingParams(max_tokens=1), include_prompt_logprobs=True).result()
    assert response.prompt_logprobs == sampler.compute_logprobs(PROMPT).result()
    return response.prompt_logprobs


def test_three_published_steps_lower_the_loss_stay_exact_and_leave_the_base_model_alone(served, tmp_path):
    base = served.service.create_sampling_client()
    base_rollouts = sample_two(base).result().sequences
    session = served.service.create_full_training_client(components=served.components)
    untrained = session.forward([rollout.to_datum() for rollout in base_rollouts], "cross_entropy").result()
    assert untrained.metrics["differing_tokens:sum"] == 0

    batch = [supervised(0, 120), supervised(1, 9)]
    losses = []
    versions = []
    for _ in range(3):
        losses.append(session.forward_backward(batch, "cross_entropy").result().metrics["loss:mean"])
        session.optim_step(AdamParams(4e-3))
        versions.append(scenario.publish(session, served.parity))
        rollouts = assert_exact(served, session, versions[-1])
    losses.append(session.forward(batch, "cross_entropy").result().metrics["loss:mean"])
    assert all(np.diff(losses) < -0.05), losses
    with_the_first_version = served.parity.replay(rollouts, versions[0].adapter_digest).result()
    assert with_the_first_version.verdict.outcome is Outcome.VERSION_MISMATCH

    # What is frozen is never written: the base model still has its bits, in the sampler and in the trainer.
    assert sample_two(base).result().sequences == base_rollouts
    assert prompt_logprobs(base) != prompt_logprobs(versions[1])
    published = load_file(versions[-1].download(tmp_path) / "adapter_model.safetensors")
    components = Program(str(served.model), select("cpu")).components
    trained = {key for name in served.components for key in components[name]}
    assert {key.removesuffix("_scale_inv") for key in published} == trained
    session.close()


def test_the_whole_model_trains_stays_exact_and_downloads_with_its_bits(served, tmp_path):
    base = served.service.create_sampling_client()
    base_rollouts = sample_two(base).result().sequences
    session = session_after_a_step(served, ["all"], seed=3)
    version = scenario.publish(session, served.parity)
    assert_exact(served, session, version)
    session.close()
    assert sample_two(base).result().sequences == base_rollouts
    assert_same_bits(ours(version.download_model(tmp_path), PROMPT.tokens), prompt_logprobs(version)[1:])
    assert "all" not in served.service.get_model_info().components  # which is what a session trains by default


def test_a_full_parameter_critic_starts_at_zero_learns_and_resumes(served):
    critic = served.service.create_full_training_client(components=["all"], value_head=True)
    assert not values_of(critic).any()
    before = saved_tensors(served.trainer, critic)
    for _ in range(12):
        metrics = critic.forward_backward(DATA, "value_loss").result().metrics
        critic.optim_step(AdamParams(3e-3))
    assert explained_variance(metrics) > 0.3
    after = saved_tensors(served.trainer, critic)
    assert all(key.startswith("lm_head") for key in before if torch.equal(before[key], after[key]))

    values = values_of(critic)
    assert_same_bits(values_of(critic, DATA[:1]), values[:20])
    path = critic.save_state("critic").result().path
    critic.close()
    resumed = served.service.create_training_client_from_state(path)
    assert_same_bits(values_of(resumed), values)
    resumed.close()


def test_a_session_resumes_on_the_same_bits_from_a_checkpoint_or_from_published_weights(served, caplog):
    def step(session):
        session.forward_backward([supervised(0, 120), supervised(1, 9)], "cross_entropy")
        session.optim_step(AdamParams(4e-3))
        return session.save_weights_and_get_sampling_client().adapter_digest

    session = served.service.create_full_training_client(components=served.components)
    first_digest = step(session)
    step(session)
    path = session.save_state("second").result().path
    third_digest = step(session)
    expected = saved_tensors(served.trainer, session)
    session.close()

    resumed = served.service.create_training_client_from_state_with_optimizer(path)
    assert step(resumed) == third_digest
    assert_same_tensors(saved_tensors(served.trainer, resumed), expected)
    resumed.close()

    with refused("INVALID_ARGUMENT", "names full weights"):
        served.service.create_lora_training_client(adapter_digest=first_digest)
    from_published = served.service.create_full_training_client(adapter_digest=first_digest)
    assert from_published.save_weights_and_get_sampling_client().adapter_digest == first_digest
    from_published.close()
    assert "is ignored" not in caplog.text
    served.service.create_full_training_client(adapter_digest=first_digest, components=["all"]).close()
    assert "components=['all'] is ignored" in caplog.text


def test_no_rollout_mixes_versions_while_they_take_turns_in_the_sampler(served, tmp_path):
    lora = write_adapter(tmp_path / "lora", served.model, rank=4)
    served.parity.upload_adapter(lora)
    versions = [
        served.service.create_sampling_client(),
        served.service.create_sampling_client(adapter_digest=served.service.upload_adapter(lora)),
    ]
    futures = [sample_two(version, max_tokens=60) for version in versions]
    for components in (served.components, served.components[-1:]):
        session = session_after_a_step(served, components, seed=len(versions))
        versions.append(scenario.publish(session, served.parity))
        session.close()
        futures += [sample_two(version, max_tokens=25) for version in reversed(versions)]

    responses = [future.result() for future in futures]
    rollouts = [rollout for response in responses for rollout in response.sequences]
    verdict = served.parity.replay(rollouts).result().verdict
    assert verdict.outcome is Outcome.PARITY
    assert verdict.tokens_compared == 2 * (2 * 60 + 7 * 25)
    assert len({tuple(response.sequences[0].logprobs[:25]) for response in responses}) == len(versions)
    assert sample_two(versions[2]).result().prompt_cache_hit_tokens > 100


def test_the_sampler_refuses_weights_that_are_damaged_or_misnamed(served, tmp_path):
    session = session_after_a_step(served, served.components, seed=2)
    folder = session.save_weights_and_get_sampling_client().download(tmp_path)
    session.close()
    intact = (folder / "adapter_model.safetensors").read_bytes()
    damaged = intact[:-1] + bytes([intact[-1] ^ 64])
    wrong_digest = "0" * 32
    for content, message in [(damaged, "fail their checksum"), (intact, f"named {wrong_digest} has the digest")]:
        answer = httpx.put(f"{served.sampler.url}/samebits/adapters/{wrong_digest}", content=content, timeout=60)
        assert answer.status_code == 400
        assert message in answer.text


def test_a_busy_version_does_not_starve_the_base_model(served):
    session = served.service.create_full_training_client(components=served.components)
    version = session.save_weights_and_get_sampling_client()
    session.close()
    base = served.service.create_sampling_client()
    long_request = {
        "input_ids": [5],
        "lora_path": version.adapter_digest,
        "sampling_params": {"max_new_tokens": 2300, "ignore_eos": True},
        "stream": True,
    }
    with httpx.stream("POST", f"{served.sampler.url}/generate", json=long_request, timeout=60) as busy:
        lines = busy.iter_lines()
        next(lines)
        futures = []
        for sampler in (base, version):  # the second could join the running batch, but waits behind the first
            futures.append(sampler.sample(ModelInput.from_ints([5]), 1, SamplingParams(max_tokens=1)))
            until(lambda: requests_in(served.sampler, "waiting") == len(futures))
        lines.close()
    assert [len(future.result().sequences[0].tokens) for future in futures] == [1, 1]


@pytest.mark.full
def test_the_gate_probes_full_weights(served, tmp_path):
    session = session_after_a_step(served, served.components, seed=7)
    folder = session.save_weights_and_get_sampling_client().download(tmp_path)
    session.close()
    assert_gate_passes("--sampler", served.sampler.url, "--model", served.model, "--adapter", folder)


def test_a_full_parameter_session_has_the_base_model_to_itself(served):
    service = served.service
    lora = service.create_lora_training_client(rank=2)
    lora_checkpoint = lora.save_state("lora").result().path
    lora_digest = lora.save_weights_for_sampler().result().adapter_digest
    with refused("FAILED_PRECONDITION", "needs the base model to itself", "1 other"):
        service.create_full_training_client(components=["mlp"])
    lora.close()
    with refused("INVALID_ARGUMENT", "names a LoRA adapter"):
        service.create_full_training_client(adapter_digest=lora_digest)
    with refused("INVALID_ARGUMENT", "'norms' is no component"):
        service.create_full_training_client(components=["norms"])

    session = service.create_full_training_client(components=["mlp"])
    with refused("FAILED_PRECONDITION", "has the base model to itself"):
        service.create_lora_training_client()
    with refused("FAILED_PRECONDITION", "has the base model to itself"):
        service.create_full_training_client(components=["mlp"])
    with refused("FAILED_PRECONDITION", "differ in components"):
        session.load_state(lora_checkpoint).result()
    assert [list(listed.config.components) for listed in service.list_sessions()] == [["mlp"]]
    session.close()
    service.create_lora_training_client(rank=2).close()


@pytest.mark.full
@pytest.mark.parametrize("layout", ["--pp 2 --cp 2", "--ranks 4 --ep 2"])
def test_layouts_keep_the_bits_and_the_gradients_of_fp8_training(layout):
    batch = [supervised(0, 150), supervised(1, 1), supervised(2, 40)]
    with Stack() as stack:
        model = checkpoint(stack.folder / "model", "glm")
        lone = stack.start("trainer", model, "--token-budget", 64, *CPU)
        spread = stack.start("trainer", model, "--token-budget", 64, *CPU, *layout.split())
        wait_for(lone, spread)
        lone_session = ServiceClient(lone.address).create_full_training_client()
        spread_session = ServiceClient(spread.address).create_full_training_client()
        for step in range(2):
            expected = lone_session.forward_backward(batch, "cross_entropy").result()
            assert_same_outputs(spread_session.forward_backward(batch, "cross_entropy").result(), expected)
            found_gradients = gradients(spread, spread_session)
            for key, expected_gradient in gradients(lone, lone_session).items():
                assert_close(found_gradients[key], expected_gradient, 0.05)

            # Both go on from the layout's own step.
            spread_session.forward_backward(batch, "cross_entropy")
            spread_session.optim_step(AdamParams(1e-2))
            path = spread_session.save_state(f"moved{step}").result().path
            lone_session.load_state_with_optimizer(copied(spread, lone, path))
            expected_digest = lone_session.save_weights_for_sampler().result().adapter_digest
            assert spread_session.save_weights_for_sampler().result().adapter_digest == expected_digest
