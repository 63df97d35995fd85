"""A front end can do everything through `Trainer` and plain records. No protobuf message is made here.

The trainer runs in the tests' own process, on one rank.
"""

import asyncio
import json
from dataclasses import replace

import pytest

from samebits import adapters
from samebits.errors import (
    ExhaustedError,
    InvalidInputError,
    NotFoundError,
    PreconditionError,
    RestoredError,
    UnavailableError,
)
from samebits.runtime.processes import free_port
from samebits.testing.synthetic import write_checkpoint
from samebits_client import AdamParams, SamplingParams
from samebits_client.data import IGNORED
from tests.support import tiny
from tests.support.assertions import assert_same_logprobs
from tests.support.data import tokens
from tests.support.foreign_adapters import write_varied_adapter
from tests.trainer_service.helpers import load_ranks, new_trainer
from trainer_service.sessions import tenants
from trainer_service.sessions.records import Call, Datum, NewSession, SampledSpan, SampleRequest, SessionSettings, Work

SEQUENCE = tokens(0, 12)
SUPERVISED = Work(data=[Datum(input_tokens=SEQUENCE[:-1], target_tokens=SEQUENCE[1:])], loss_fn="cross_entropy")
RANK_TWO = NewSession(settings=SessionSettings(rank=2, seed=0))


@pytest.fixture(scope="module")
def dense(model, kernels_in_a_group):
    return load_ranks(model, kernels_in_a_group)


@pytest.fixture(scope="module")
def mixture_folder(tmp_path_factory):
    config = {**tiny.QWEN3, **tiny.MIXTURE, "model_type": "qwen3_moe"}
    return write_checkpoint(tmp_path_factory.mktemp("mixture"), config)


@pytest.fixture(scope="module")
def mixture(mixture_folder, kernels_in_a_group):
    return load_ranks(mixture_folder, kernels_in_a_group)


async def open_session(trainer, request=RANK_TWO):
    session = await trainer.create_session(request)
    return Call(session_id=session.session_id)


async def logprobs(trainer, call):
    result = await trainer.forward(call, SUPERVISED)
    return result.outputs[0].logprobs


async def train(trainer, call):
    await trainer.forward_backward(call, SUPERVISED)
    return await trainer.optim_step(call, AdamParams(learning_rate=1e-2))


def datum_of(rollout, advantage):
    sequence = [*rollout.prompt_ids, *rollout.tokens]
    prompt_rows = len(rollout.prompt_ids) - 1
    rows = len(sequence) - 1
    span = SampledSpan(
        start=prompt_rows,
        end=rows,
        sampling=rollout.sampling,
        adapter_digest=rollout.adapter_digest,
        fingerprint=rollout.fingerprint,
    )
    return Datum(
        input_tokens=sequence[:-1],
        target_tokens=[IGNORED] * prompt_rows + list(rollout.tokens),
        fields={"logprobs": [0.0] * prompt_rows + list(rollout.logprobs), "advantages": [advantage] * rows},
        sampled_spans=[span],
    )


def test_a_groups_prompt_is_prefilled_once_and_its_rollouts_keep_their_bits(dense, servers, tmp_path):
    trainer = new_trainer(dense, tmp_path, sampler=[servers.sampler.url])
    prompt = tokens(4711, 21)  # so short that several copies would fit in one prefill batch
    params = SamplingParams(max_tokens=3, ignore_eos=True, seed=0)

    async def sample_twice():
        request = SampleRequest(prompt_ids=prompt, num_samples=16, params=params)
        new = await trainer.sample(request)
        scored = await trainer.compute_logprobs([*prompt, *new.rollouts[-1].tokens])
        return new, await trainer.sample(request), scored

    new, repeated, scored = asyncio.run(sample_twice())
    assert new.least_cached_tokens < 5
    assert new.cached_tokens == new.least_cached_tokens + 15 * 20
    assert repeated.least_cached_tokens >= 19
    assert_same_logprobs(new.rollouts[-1].logprobs, scored.logprobs[-3:])


def test_the_base_models_rollouts_keep_their_staleness_after_any_number_of_publications(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(tenants, "_REMEMBERED_STEPS", 1)
    trainer = new_trainer(dense, tmp_path)
    span = SampledSpan(start=0, end=11, sampling=SamplingParams(), adapter_digest="")
    work = replace(SUPERVISED, data=[replace(SUPERVISED.data[0], sampled_spans=[span])])

    async def staleness():
        call = await open_session(trainer)
        await train(trainer, call)
        await trainer.publish(call)
        return (await trainer.forward(call, work)).outputs[0].staleness

    assert asyncio.run(staleness()) == 1


def test_an_rl_loop_has_no_differing_token(dense, servers, tmp_path):
    trainer = new_trainer(dense, tmp_path, sampler=[servers.sampler.url])
    params = SamplingParams(max_tokens=6, temperature=0.8, top_p=0.9, ignore_eos=True, seed=0)

    async def loop():
        async with trainer.running():
            call = await open_session(trainer)
            for step in (1, 2):
                published = await trainer.publish(call)
                samples = await trainer.sample(
                    SampleRequest(
                        prompt_ids=[4, 5, 6], num_samples=2, params=params, adapter_digest=published.adapter_digest
                    )
                )
                data = [datum_of(rollout, advantage=index + 1) for index, rollout in enumerate(samples.rollouts)]
                result = await trainer.forward_backward(call, Work(data=data, loss_fn="ppo"))
                assert result.metrics["fresh_tokens:sum"] == 12
                assert result.metrics["differing_tokens:sum"] == 0
                metrics = await trainer.optim_step(call, AdamParams(learning_rate=1e-2))
                assert metrics["step"] == step
                assert metrics["grad_norm"] > 0

    asyncio.run(loop())


def test_an_adapter_that_reached_no_sampler_is_kept_only_under_a_name(dense, tmp_path):
    async def publish_twice():
        trainer = new_trainer(dense, tmp_path, sampler=[f"http://127.0.0.1:{free_port()}"])
        session = await trainer.create_session(RANK_TWO)
        call = Call(session_id=session.session_id)
        with pytest.raises(UnavailableError):
            await trainer.publish(call)
        assert list((tmp_path / "adapters").iterdir()) == []
        named = await trainer.publish(call, "kept")
        assert [file.stem for file in (tmp_path / "adapters").iterdir()] == [named.adapter_digest]
        await trainer.close_session(call)

    asyncio.run(publish_twice())


def test_a_session_is_saved_published_loaded_and_closed(dense, tmp_path):
    trainer = new_trainer(dense, tmp_path)

    async def life():
        call = await open_session(trainer)
        await train(trainer, call)
        saved = await logprobs(trainer, call)
        checkpoint = await trainer.save_state(call, "one")
        export = await trainer.publish(call, "one")
        scored = await trainer.compute_logprobs(SEQUENCE, adapter_digest=export.adapter_digest)
        assert_same_logprobs(scored.logprobs, saved)

        await train(trainer, call)
        assert (await logprobs(trainer, call) != saved).any()
        loaded = await trainer.load_state(call, checkpoint.path, with_optimizer=True)
        assert loaded.step == 1
        assert_same_logprobs(await logprobs(trainer, call), saved)

        await trainer.close_session(call)
        assert trainer.list_sessions() == []
        with pytest.raises(NotFoundError):
            await trainer.forward(call, SUPERVISED)
        await trainer.delete_checkpoint(checkpoint.path)
        assert [each.path for each in await trainer.list_checkpoints()] == [export.path]

    asyncio.run(life())


def test_calls_run_in_their_stated_order_and_a_retry_is_applied_once(dense, tmp_path):
    trainer = new_trainer(dense, tmp_path)

    async def out_of_order():
        call = await open_session(trainer)
        gradient_call = replace(call, call_id="gradient")
        metrics, _, _ = await asyncio.gather(
            trainer.optim_step(replace(call, call_id="step", after="gradient"), AdamParams()),
            trainer.forward_backward(gradient_call, SUPERVISED),
            trainer.forward_backward(gradient_call, SUPERVISED),
        )
        assert metrics["tokens"] == len(SEQUENCE) - 1

    asyncio.run(out_of_order())


def test_limits_and_checks_need_no_front_end(dense, tmp_path):
    trainer = new_trainer(dense, tmp_path, max_sessions=1)
    bad_data = {
        r"datum 0: input_tokens\[0\] is 301": Datum(input_tokens=[301], target_tokens=[1]),
        "datum 0: unknown field 'weight'": Datum(input_tokens=[1], target_tokens=[1], fields={"weight": [1.0]}),
    }

    async def misuse():
        call = await open_session(trainer)
        with pytest.raises(ExhaustedError, match="--max-sessions"):
            await open_session(trainer)
        for message, datum in bad_data.items():
            with pytest.raises(InvalidInputError, match=message):
                await trainer.forward(call, replace(SUPERVISED, data=[datum]))
        with pytest.raises(InvalidInputError, match=r"beta1 must be in \[0, 1\), not 1.0"):
            await trainer.optim_step(call, AdamParams(beta1=1.0))
        with pytest.raises(InvalidInputError, match="num_samples"):
            await trainer.sample(SampleRequest(prompt_ids=[4], num_samples=0))

    asyncio.run(misuse())


def test_a_drain_keeps_the_last_step_although_its_named_checkpoints_were_deleted(dense, tmp_path):
    async def run_and_restart():
        trainer = new_trainer(dense, tmp_path, autosave_steps=5)
        async with trainer.running():
            call = await open_session(trainer)
            for step in range(1, 23):
                await train(trainer, call)
                if step % 4 == 0:
                    checkpoint = await trainer.save_state(call, "passing")
                    await trainer.delete_checkpoint(checkpoint.path)
            before = await logprobs(trainer, call)

        restarted = new_trainer(dense, tmp_path, autosave_steps=5)
        with pytest.raises(RestoredError):
            await logprobs(restarted, call)
        assert (await restarted.resume_session(call)).step == 22
        assert_same_logprobs(await logprobs(restarted, call), before)

    asyncio.run(run_and_restart())


def upload(trainer, adapter):
    return trainer.adapter_store().put(adapter)


@pytest.fixture
def varied_adapter(dense, model, tmp_path):
    """Its own rank is 5. Some of its target modules have the rank 18, and some another alpha."""
    return adapters.read(write_varied_adapter(tmp_path / "varied", model), dense.engine.program)


async def saved_manifest(trainer, request, folder):
    """Train a new session, save it, and check that the checkpoint gives its bits back."""
    call = await open_session(trainer, request)
    await train(trainer, call)
    checkpoint = await trainer.save_state(call, "saved")
    copy = await open_session(trainer, NewSession(checkpoint_path=checkpoint.path, with_optimizer=True))
    assert_same_logprobs(await logprobs(trainer, copy), await logprobs(trainer, call))
    file = folder / "checkpoints" / call.session_id / "weights" / "saved" / "manifest.json"
    return json.loads(file.read_text())


def test_a_plain_session_writes_manifest_version_1_with_its_released_keys(mixture, tmp_path):
    manifest = asyncio.run(saved_manifest(new_trainer(mixture, tmp_path), RANK_TWO, tmp_path))
    assert manifest["version"] == 1
    assert list(manifest) == ["version", "base", "model", "step", "created", "config", "tensors_sha256", "checksum"]
    assert manifest["config"] == {
        "rank": 2,
        "alpha": 32.0,
        "target_modules": [],
        "seed": 0,
        "value_head": False,
        "frozen_module_patterns": [],
        "token_mean": True,
        "rank_stabilised": False,
        "components": [],
    }


def test_a_session_that_adapts_a_router_writes_manifest_version_2(mixture, tmp_path):
    request = NewSession(settings=SessionSettings(rank=2, target_modules=["gate"]))
    manifest = asyncio.run(saved_manifest(new_trainer(mixture, tmp_path), request, tmp_path))
    assert manifest["version"] == 2


@pytest.mark.parametrize("key", ["module_ranks", "module_alphas"])
def test_a_session_with_per_module_settings_writes_manifest_version_2(dense, varied_adapter, tmp_path, key):
    if key == "module_ranks":
        adapter = replace(varied_adapter, module_alphas={})
    else:
        of_one_rank = {name: x for name, x in varied_adapter.lora_weights.items() if varied_adapter.ranks[name] == 5}
        adapter = replace(varied_adapter, lora_weights=of_one_rank, module_alphas={next(iter(of_one_rank)): 4.0})
    trainer = new_trainer(dense, tmp_path)
    request = NewSession(adapter_digest=upload(trainer, adapter))
    manifest = asyncio.run(saved_manifest(trainer, request, tmp_path))
    assert manifest["version"] == 2
    assert manifest["config"].keys() & {"module_ranks", "module_alphas"} == {key}


def test_max_rank_bounds_the_largest_modules_rank_at_creation_and_at_resumption(dense, varied_adapter, tmp_path):
    assert varied_adapter.rank == 5

    async def create_and_restart():
        roomy = new_trainer(dense, tmp_path, max_rank=18, autosave_steps=1)
        request = NewSession(adapter_digest=upload(roomy, varied_adapter))
        call = await open_session(roomy, request)

        strict = new_trainer(dense, tmp_path, max_rank=17)
        with pytest.raises(ExhaustedError, match="rank 18 is over the limit of 17"):
            await strict.create_session(request)
        with pytest.raises(ExhaustedError, match="rank 18 is over the limit of 17"):
            await strict.resume_session(call)

    asyncio.run(create_and_restart())


def test_a_mismatch_with_the_weights_as_release_0_1_read_them_names_the_flag(dense, servers, tmp_path, monkeypatch):
    """The trainer's digests are set as if its checkpoint read differently now, and the sampler had the old reading."""
    program = dense.engine.program
    samplers_fingerprint = program.fingerprint
    monkeypatch.setattr(program, "legacy_weights_digest", program.weights_digest)
    monkeypatch.setattr(program, "weights_digest", "0" * 32)
    trainer = new_trainer(dense, tmp_path, sampler=[servers.sampler.url])

    async def mismatch_of(call, fingerprint):
        datum = replace(SUPERVISED.data[0], sampled_spans=[SampledSpan(start=0, end=1, fingerprint=fingerprint)])
        result = await trainer.forward(call, replace(SUPERVISED, data=[datum]))
        return result.program_mismatch

    async def mismatches():
        call = await open_session(trainer)
        assert (await mismatch_of(call, samplers_fingerprint)).endswith("which --legacy-weights selects")
        unrelated = await mismatch_of(call, replace(samplers_fingerprint, weights_digest="f" * 32))
        assert unrelated.endswith(f"weights_digest is {'f' * 32}, not {'0' * 32}")
        with pytest.raises(PreconditionError, match=r"program mismatch.*which --legacy-weights selects$"):
            await trainer.sample(SampleRequest(prompt_ids=[4], params=SamplingParams(max_tokens=1)))

    asyncio.run(mismatches())
