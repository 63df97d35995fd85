"""Training the whole model: against a real sampler, as a critic, and on several ranks."""

import numpy as np
import pytest
import torch

from samebits.testing.stack import Stack, wait_for
from samebits_client import AdamParams, ModelInput, Outcome, ParityClient, SamplingParams, ServiceClient
from tests.support import scenario, tiny
from tests.support.assertions import assert_close, assert_same_bits, assert_same_outputs, assert_same_tensors, refused
from tests.support.checkpoints import checkpoint
from tests.support.critics import DATA, values_of
from tests.support.data import supervised, tokens
from tests.support.processes import CPU
from tests.support.references import ours
from tests.support.sessions import checkpoint_folder, copied, gradients, saved_tensors

pytestmark = pytest.mark.full

BATCH = [supervised(0, 100), supervised(1, 1), supervised(2, 40)]
PROMPT = ModelInput.from_ints(tokens(0, 90))
PARAMS = SamplingParams(max_tokens=12, temperature=0.9, top_p=0.95, ignore_eos=True, seed=0)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek", "glm", "llama-biased", "qwen3-moe", "qwen3.5"])
def test_published_weights_have_no_differing_token(name, tmp_path):
    with Stack() as stack:
        model = checkpoint(stack.folder / "model", name)
        sglang = stack.start("sampler", model, "--", *tiny.sampler_flags())
        trainer = stack.start("trainer", model, "--sampler", sglang.url)
        wait_for(sglang, trainer)
        service = ServiceClient(trainer.address)
        base = service.create_sampling_client()
        base_rollouts = base.sample(PROMPT, 2, PARAMS).result().sequences

        session = service.create_full_training_client(components=["all"])
        untrained = session.forward([rollout.to_datum() for rollout in base_rollouts], "cross_entropy").result()
        assert untrained.metrics["differing_tokens:sum"] == 0
        before = saved_tensors(trainer, session)
        for _ in range(2):
            session.forward_backward(BATCH, "cross_entropy")
            session.optim_step(AdamParams(1e-2))
            policy = session.save_weights_and_get_sampling_client()
            rollouts = policy.sample(PROMPT, 2, PARAMS).result().sequences
            data = [rollout.to_datum(1.0) for rollout in rollouts]
            metrics = session.forward(data, "importance_sampling").result().metrics
            assert (metrics["fresh_tokens:sum"], metrics["differing_tokens:sum"]) == (24, 0)

        after = saved_tensors(trainer, session)
        assert [key for key in before if torch.equal(before[key], after[key])] == []
        assert base.sample(PROMPT, 2, PARAMS).result().sequences == base_rollouts
        downloaded = policy.download_model(tmp_path)
        assert_same_bits(ours(downloaded, PROMPT.tokens), policy.compute_logprobs(PROMPT).result()[1:])


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="the sampler needs two GPUs, or none")
def test_a_tensor_parallel_sampler_and_parity_service_serve_a_tied_model_exactly(model):
    with Stack() as stack:
        sglang = stack.start("sampler", model, "--", *tiny.sampler_flags(), "--tp-size", 2)
        parity_server = stack.start("parity", model, "--ranks", 2)
        trainer = stack.start("trainer", model, "--sampler", sglang.url)
        wait_for(sglang, parity_server, trainer)
        parity = ParityClient(parity_server.address)
        session = ServiceClient(trainer.address).create_full_training_client(components=["all"])
        session.forward_backward(BATCH, "cross_entropy")
        session.optim_step(AdamParams(1e-2))
        rollouts = scenario.publish(session, parity).sample(PROMPT, 2, PARAMS).result().sequences
        metrics = session.forward([rollout.to_datum() for rollout in rollouts], "cross_entropy").result().metrics
        assert (metrics["fresh_tokens:sum"], metrics["differing_tokens:sum"]) == (24, 0)
        assert parity.replay(rollouts).result().verdict.outcome is Outcome.PARITY


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3.5-moe", "--pp 2 --cp 2"),
        ("glm", "--ranks 4 --ep 2"),
        ("qwen3", "--ranks 3 --head-shards 3"),
        ("deepseek", "--cp 2"),
    ],
)
def test_a_layout_keeps_the_bits_and_the_gradients_and_shards_the_state(name, layout):
    with Stack() as stack:
        model = checkpoint(stack.folder / "model", name)
        lone = stack.start("trainer", model, "--token-budget", 64, *CPU)
        spread = stack.start("trainer", model, "--token-budget", 64, *CPU, *layout.split())
        wait_for(lone, spread)
        settings = {"components": ["all"], "value_head": True}
        lone_session = ServiceClient(lone.address).create_full_training_client(**settings)
        spread_session = ServiceClient(spread.address).create_full_training_client(**settings)
        assert_same_tensors(saved_tensors(spread, spread_session), saved_tensors(lone, lone_session))

        for step in range(2):
            expected = lone_session.forward_backward(BATCH, "cross_entropy").result()
            assert_same_outputs(spread_session.forward_backward(BATCH, "cross_entropy").result(), expected)
            assert_same_bits(values_of(spread_session), values_of(lone_session))
            for session in (lone_session, spread_session):
                session.forward_backward(DATA, "value_loss").result()
            found_gradients = gradients(spread, spread_session)
            for key, expected_gradient in gradients(lone, lone_session).items():
                assert_close(found_gradients[key], expected_gradient, 0.05)

            # Both go on from the layout's own step.
            spread_session.forward_backward(BATCH, "cross_entropy")
            spread_session.forward_backward(DATA, "value_loss")
            spread_session.optim_step(AdamParams(1e-3))
            path = spread_session.save_state(f"moved{step}").result().path
            lone_session.load_state_with_optimizer(copied(spread, lone, path))
            expected_digest = lone_session.save_weights_for_sampler().result().adapter_digest
            assert spread_session.save_weights_for_sampler().result().adapter_digest == expected_digest

        # A rank writes only what it holds.
        shard_sizes = [file.stat().st_size for file in checkpoint_folder(spread, path).glob("*.safetensors")]
        assert len(shard_sizes) == len(spread.workers)
        assert max(shard_sizes) < 1.5 * np.mean(shard_sizes)

        back = lone_session.save_state("back").result().path
        spread_session.load_state_with_optimizer(copied(lone, spread, back))
        assert_same_tensors(saved_tensors(spread, spread_session), saved_tensors(lone, lone_session))


def test_a_tied_model_is_refused_under_pipeline_parallelism(model):
    with Stack() as stack:
        trainer = stack.start("trainer", model, *CPU, "--pp", 2)
        wait_for(trainer)
        service = ServiceClient(trainer.address)
        with refused("INVALID_ARGUMENT", "tied to its embedding"):
            service.create_full_training_client(components=["all"])
        service.create_full_training_client()
        assert [list(listed.config.components) for listed in service.list_sessions()] == [["mlp"]]
