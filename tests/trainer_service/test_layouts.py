"""Every parallel layout gives the logprobs of one rank, bit for bit. All of it runs in real processes."""

import sys

import numpy as np
import psutil
import pytest

from samebits.errors import InvalidInputError, UnavailableError
from samebits.runtime.processes import Child, free_port
from samebits.testing.stack import Stack, wait_for
from samebits.testing.synthetic import write_checkpoint
from samebits_client import AdamParams, ModelInput, ParityClient, SamplingParams, ServiceClient
from tests.support import scenario, tiny
from tests.support.assertions import assert_close, assert_same_logprobs, assert_same_tensors, refused
from tests.support.data import rich, supervised, tokens, with_target_matrix, with_top_logprobs
from tests.support.marks import full
from tests.support.paths import ROOT, SUPPORT
from tests.support.processes import CPU, samebits
from tests.support.sessions import copied, gradients, logprobs_of, saved_tensors
from tests.trainer_service.helpers import ON_GPU, flat
from trainer_service.objectives.losses import OBJECTIVES
from trainer_service.parallel.layout import Layout

LAYOUTS = [
    "--pp 2 --cp 2 --head-shards 2",
    *map(full, ("--ranks 2", "--cp 2", "--pp 2", "--ranks 4 --cp 2", "--pp 2 --cp 2", "--head-shards 3")),
    full("--ranks 6 --cp 3 --head-shards 2"),  # groups that cut across each other
]
LOSSES = [
    *((name, {}) for name in OBJECTIVES),
    ("drgrpo", {"ratio": "sequence", "beta": 0.5}),
    ("opd", {"mode": "reverse", "teacher": "small"}),
    ("opd", {"mode": "forward", "teacher": "small"}),
]


def run_ranks(name, arguments, count, folder):
    script = SUPPORT / name
    env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    env |= {"PYTHONPATH": ":".join([str(ROOT), *sys.path]), "OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
    ranks = [
        Child([*map(str, (script, *arguments, rank, count, folder))], env, folder / "log") for rank in range(count)
    ]
    try:
        assert [rank.process.wait(300) for rank in ranks] == [0] * count, (folder / "log").read_text()
    finally:
        for rank in ranks:
            rank.stop()


@pytest.mark.full
@pytest.mark.parametrize(("family", "count", "tokens"), [("glm_moe_dsa", 16, 9680), ("deepseek_v4", 8, 16160)])
def test_the_head_has_the_same_bits_in_the_published_shards(tmp_path, family, count, tokens):
    run_ranks("head_shards.py", (family, tokens), count, tmp_path)


@pytest.mark.parametrize(
    ("backend", "device", "count"),
    [
        full("gloo", "cpu", 3),
        pytest.param("gloo", "cuda", 3, marks=pytest.mark.gpu),
        pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
    ],
)
def test_the_head_the_layers_and_the_schedule_on_several_ranks(tmp_path, backend, device, count):
    run_ranks("ranks.py", (backend, device), count, tmp_path)


@pytest.fixture(scope="module")
def flags(servers, teacher):
    return ["--sampler", servers.sampler.url, "--teacher", f"small={teacher}", "--token-budget", 64, *CPU]


@pytest.fixture(scope="module")
def lone(stack, model, servers, flags):
    """A trainer with one rank, on a CPU."""
    if not ON_GPU:
        return servers.one
    server = stack.start("trainer", model, *flags)
    wait_for(server)
    return server


@pytest.fixture(scope="module", params=LAYOUTS)
def spread(request, model, flags):
    """A trainer under each parallel layout in turn."""
    with Stack() as stack:
        server = stack.start("trainer", model, *flags, *request.param.split())
        wait_for(server)
        yield server


def run_loss(server, session, *, data, name, options):
    """Return a loss's output, and its gradients if it has any."""
    objective = OBJECTIVES[name]
    if objective.centered:
        data = [with_top_logprobs(datum, k=1 + index % 5) for index, datum in enumerate(data)]
    if objective.matrix_targets:  # Some micro-batches then have no matrix, and the others' differ in width.
        data = [with_target_matrix(datum, k=index) if index in (2, 5) else datum for index, datum in enumerate(data)]
    if not objective.trains:
        return session.forward(data, name, options, include_entropy=not objective.critic).result(), {}
    output = session.forward_backward(data, name, options, include_entropy=not objective.critic).result()
    return output, gradients(server, session)


@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param((1,), id="one token"),
        pytest.param((40, 1, 301, 7, 64, 33, 90, 2, *[50] * 20), id="ragged", marks=pytest.mark.full),
    ],
)
def test_outputs_have_one_ranks_bits_and_gradients_match_for_every_objective(lone, spread, start, lengths):
    data = [rich(seed, length) for seed, length in enumerate(lengths)]
    is_ragged = len(lengths) > 1
    on_lone = start(lone, value_head=True)
    on_spread = start(spread, value_head=True)
    on_lone.forward_backward(data[:1], "value_loss")  # so that the value head is not zero
    on_lone.optim_step(AdamParams(0.05))
    path = copied(lone, spread, on_lone.save_state("start").result().path)
    on_lone.load_state(path).result()
    on_spread.load_state(path).result()

    losses = LOSSES if is_ragged else [("importance_sampling", {}), ("value_loss", {})]
    for name, options in losses:
        expected, expected_gradients = run_loss(lone, on_lone, data=data, name=name, options=options)
        output, found_gradients = run_loss(spread, on_spread, data=data, name=name, options=options)
        field = "state_values" if OBJECTIVES[name].critic else "logprobs"
        for ours, theirs in zip(output.loss_fn_outputs, expected.loss_fn_outputs, strict=True):
            assert_same_logprobs(ours[field].to_numpy(), theirs[field].to_numpy())
            assert theirs[field].to_numpy().any()
        assert output.metrics == pytest.approx(expected.metrics, rel=1e-5), name
        if expected_gradients:
            assert_close(flat(found_gradients), flat(expected_gradients), 0.02)
        for key, expected_gradient in expected_gradients.items():
            if is_ragged and expected_gradient.any():
                assert_close(found_gradients[key], expected_gradient, 0.03)
    on_lone.close()
    on_spread.close()


def test_a_checkpoint_resumes_under_another_layout(lone, spread, start):
    data = [supervised(0, 50), supervised(1, 9)]
    for source, target in ((spread, lone), (lone, spread)):
        original = start(source, value_head=True, frozen_module_patterns=["layers.0.mlp.up_proj"])
        for loss in ("cross_entropy", "value_loss"):
            original.forward_backward([rich(0, 20)], loss)
            original.optim_step(AdamParams(1e-2))
        path = copied(source, target, original.save_state("moved").result().path)
        moved = ServiceClient(target.address).create_training_client_from_state_with_optimizer(path)
        before = saved_tensors(source, original)
        assert_same_tensors(saved_tensors(target, moved), before)

        assert_same_logprobs(logprobs_after_backward(moved, data), logprobs_after_backward(original, data))
        metrics = moved.optim_step(AdamParams(1e-2)).result().metrics
        assert original.optim_step(AdamParams(1e-2)).result().metrics == pytest.approx(metrics, rel=0.01)
        assert metrics["step"] == 3
        original_change = flat(saved_tensors(source, original)) - flat(before)
        moved_change = flat(saved_tensors(target, moved)) - flat(before)
        assert_close(original_change, moved_change, 0.05)


def logprobs_after_backward(session, data):
    return np.concatenate(logprobs_of(session.forward_backward(data, "cross_entropy").result()))


@pytest.mark.parametrize("targets", [["lm_head"], ["layers.0.self_attn.q_proj"], ["layers.1.mlp"]])
def test_a_stage_may_have_nothing_to_train(lone, spread, targets):
    def gradient_on(server):
        session = ServiceClient(server.address).create_lora_training_client(rank=3, seed=0, target_modules=targets)
        session.forward_backward([supervised(0, 30), supervised(1, 200)], "cross_entropy")
        return flat(gradients(server, session))

    assert_close(gradient_on(lone), gradient_on(spread), 0.02)


def test_scoring_outside_a_session_has_the_same_bits(lone, spread, adapters):
    def scorer_on(server):
        client = ServiceClient(server.address)
        return client.create_sampling_client(adapter_digest=client.upload_adapter(adapters["all"]))

    sequence = ModelInput.from_ints(tokens(0, 42))
    on_lone = scorer_on(lone)
    on_spread = scorer_on(spread)
    expected_logprobs = on_lone.compute_logprobs(sequence).result()[1:]
    assert_same_logprobs(on_spread.compute_logprobs(sequence).result()[1:], expected_logprobs)
    expected_hidden_states = on_lone.compute_hidden_states(sequence).result()
    assert np.array_equal(on_spread.compute_hidden_states(sequence).result(), expected_hidden_states)


@pytest.mark.skipif(ON_GPU, reason="the shared sampler is on the GPU, whose accumulator these CPU ranks do not use")
def test_rollouts_stay_on_policy_through_updates(spread, start):
    session = start(spread)
    params = SamplingParams(max_tokens=12, top_p=0.9, ignore_eos=True)
    for _ in range(2):
        sampler = session.save_weights_and_get_sampling_client()
        rollouts = sampler.sample(ModelInput.from_ints(tokens(0, 9)), 3, params).result().sequences
        data = [rollout.to_datum(index - 0.5) for index, rollout in enumerate(rollouts)]
        metrics = session.forward_backward(data, "importance_sampling").result().metrics
        assert metrics["sampled_tokens:sum"] == 36
        assert metrics["differing_tokens:sum"] == 0
        session.optim_step(AdamParams(1e-2))


@pytest.mark.full
def test_a_tensor_parallel_sampler_a_sharded_parity_service_and_a_spread_trainer_agree(model, adapters):
    with Stack() as stack:
        sampler = stack.start("sampler", model, "--", "--tp-size", 2, "--chunked-prefill-size", 64, *CPU)
        trainer = stack.start("trainer", model, "--sampler", sampler.url, "--pp", 2, "--cp", 2, *CPU)
        parity = stack.start("parity", model, "--sampler", sampler.url, "--ranks", 3, *CPU)
        wait_for(sampler, trainer, parity)
        clients = ServiceClient(trainer.address), ParityClient(parity.address)
        assert scenario.run(*clients, [adapters["all"], adapters["head"]], 64, steps=2) > 1500
        gate = samebits("gate", "--sampler", sampler.url, "--parity", parity.address)
        assert gate.returncode == 0, gate.stdout + gate.stderr


@pytest.mark.full
def test_two_launchers_form_one_trainer(model, lone, start):
    torchrun = [str(SUPPORT / "torchrun.py"), "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    flags = ["--pp", 2, "--cp", 2, *CPU]
    with Stack() as stack:
        nodes = [
            stack.start(
                "trainer",
                model,
                *flags,
                command=[*torchrun, f"--node-rank={node}", "-m", "--", "samebits.cli"],
                env={"GLOO_SOCKET_IFNAME": "lo"},
            )
            for node in range(2)
        ]
        wait_for(nodes[0])
        data = [supervised(0, 33), supervised(1, 1)]
        assert_same_logprobs(logprobs_after_backward(start(nodes[0]), data), logprobs_after_backward(start(lone), data))


@pytest.mark.full
@pytest.mark.parametrize("starved", [0, 3])
def test_a_stage_that_runs_out_of_memory_fails_that_call_alone(model, starved):
    with Stack() as stack:
        server = stack.start("trainer", model, "--pp", 2, "--cp", 2, "--token-budget", 100_000, *CPU)
        wait_for(server)
        session = ServiceClient(server.address).create_lora_training_client(rank=4)
        small = [supervised(0, 30)] * 3
        session.forward_backward(small, "cross_entropy")
        expected = gradients(server, session)
        victim = server.workers[starved]
        victim.rlimit(psutil.RLIMIT_AS, (victim.memory_info().vms + (200 << 20), psutil.RLIM_INFINITY))
        with refused("RESOURCE_EXHAUSTED", "out of memory"):
            session.forward_backward([supervised(0, 100)] * 4000, "cross_entropy").result()
        victim.rlimit(psutil.RLIMIT_AS, (psutil.RLIM_INFINITY,) * 2)
        session.forward_backward(small, "cross_entropy")
        assert_same_tensors(gradients(server, session), expected)


@pytest.mark.parametrize(
    ("ranks", "degrees", "words"),
    [
        (3, {"pp": 2}, "--pp 2 is impossible: it does not divide the 3 ranks"),
        (4, {"pp": 2, "cp": 4}, "--cp 4 is impossible: it does not divide the 2 ranks of a pipeline stage"),
        (4, {"head_shards": 3}, "--head-shards 3 is impossible"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused(ranks, degrees, words):
    with pytest.raises(InvalidInputError, match=words):
        Layout.checked(ranks, **{"pp": 1, "cp": 1, "head_shards": 1} | degrees)


def test_without_a_number_of_ranks_a_layout_takes_the_fewest_that_fit():
    assert Layout.checked(ranks=None, pp=2, cp=2, head_shards=3).ranks == 12


@pytest.mark.full
@pytest.mark.parametrize(("flag", "words"), [("--pp", "the model has 1 layers"), ("--cp", "has only 1 parts")])
def test_a_layout_that_the_model_cannot_have_is_refused_at_the_start(tmp_path, flag, words):
    config = {**tiny.QWEN3, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    with Stack() as stack, pytest.raises(UnavailableError, match=f"(?s)code 2.*{flag} 2 is impossible.*{words}"):
        wait_for(stack.start("trainer", write_checkpoint(tmp_path, config), flag, 2, *CPU))
