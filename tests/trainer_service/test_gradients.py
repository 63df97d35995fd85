"""A gradient is summed over calls and ranks, divided once, and applied by AdamW."""

import numpy as np
import pytest
import torch

from samebits.testing.stack import wait_for
from samebits_client import AdamParams, Datum, ModelInput
from tests.support.assertions import assert_close, assert_same_logprobs, assert_same_tensors, refused
from tests.support.data import group, supervised
from tests.support.sessions import gradients, logprobs_of, saved_tensors
from tests.trainer_service.helpers import LONG, ON_GPU, ROUNDING, SHORT, gradient_of

UNUSUAL_ADAM = AdamParams(learning_rate=1e-2, beta1=0.5, beta2=0.8, eps=1e-6, weight_decay=0.1, grad_clip_norm=0.01)


@pytest.mark.parametrize("lengths", [(5,), (2000, 8, 8), (8, 300, 1, 200, 100)])
def test_a_rank_without_data_neither_hangs_nor_changes_the_gradient(servers, start, lengths):
    data = [supervised(seed, length) for seed, length in enumerate(lengths)]
    on_one_rank = start(servers.one)
    on_two_ranks = start(servers.two)
    expected = on_one_rank.forward_backward(data, "cross_entropy").result(120)
    output = on_two_ranks.forward_backward(data, "cross_entropy").result(120)

    assert tuple(map(len, logprobs_of(output))) == lengths
    assert output.metrics["tokens:sum"] == sum(lengths)
    if not ON_GPU:  # There the two-rank trainer has the CPU's accumulator, and the other has the GPU's.
        assert_same_logprobs(np.concatenate(logprobs_of(output)), np.concatenate(logprobs_of(expected)))
        assert output.metrics == pytest.approx(expected.metrics, rel=1e-12)
    tolerance = 0.03 if ON_GPU else 1e-3
    assert_close(gradient_of(servers.two, on_two_ranks), gradient_of(servers.one, on_one_rank), tolerance)


def test_groups_share_their_prompts_on_any_number_of_ranks(trainer, servers, start):
    data = [*group(0, 300, completion_lengths=[9, 40, 1]), *group(5, 300, completion_lengths=[20, 20, 10])]
    session = start(trainer)
    together = session.forward_backward(data, "cross_entropy").result()
    gradient = gradient_of(trainer, session)
    assert together.metrics["shared_tokens:sum"] == 4 * 300
    for datum, logprobs in zip(data, logprobs_of(together), strict=True):
        (alone,) = logprobs_of(session.forward_backward([datum], "cross_entropy").result())
        assert_same_logprobs(logprobs, alone)
    assert_close(gradient, gradient_of(trainer, session), 0.02)


def test_recomputing_the_activations_of_a_long_datum_changes_no_bit(stack, model, servers, start):
    def logprobs_and_gradients(server):
        session = start(server)
        output = session.forward_backward([supervised(0, 600)], "cross_entropy").result()
        return {"logprobs": torch.tensor(logprobs_of(output)[0]), **gradients(server, session)}

    roomy = stack.start("trainer", model, "--token-budget", 4096)
    wait_for(roomy)
    without_recomputation = logprobs_and_gradients(roomy)
    roomy.child.stop()
    assert_same_tensors(logprobs_and_gradients(servers.one), without_recomputation)


def test_gradients_accumulate_as_sums_and_are_divided_once(trainer, start):
    session = start(trainer)
    weightless = supervised(3, 30, weights=np.zeros(30))
    in_one_call = gradient_of(trainer, session, [LONG, SHORT])
    assert_close(gradient_of(trainer, session, [LONG], [SHORT], [weightless]), in_one_call, ROUNDING)

    undivided = in_one_call * (40 + 6)
    summing = start(trainer, loss_reduction="sum")
    assert_close(gradient_of(trainer, summing, [LONG, SHORT]), undivided, 1e-6)
    in_two_steps = gradient_of(trainer, session, [LONG]) * 40 + gradient_of(trainer, session, [SHORT]) * 6
    assert_close(in_two_steps, undivided, ROUNDING)


def test_only_an_ignored_target_or_a_zero_weight_masks_a_token(service):
    session = service.create_lora_training_client(rank=2)
    fields = {
        "target_tokens": [5, -100, 6, 7],
        "weights": [1, 1, 0, -0.5],
        "logprobs": [-5.0] * 4,
        "advantages": [0, 1, 1, 2],
    }
    output = session.forward([Datum(ModelInput.from_ints([1, 2, 3, 4]), fields)], "importance_sampling").result()
    (logprobs,) = logprobs_of(output)
    assert output.metrics["tokens:sum"] == 2
    assert logprobs[1] == 0
    assert logprobs[2] < 0
    assert output.metrics["loss:sum"] == pytest.approx(np.exp(logprobs[3] + 5.0))


def test_interleaved_sessions_step_as_each_would_alone(trainer, start):
    def train(recipes):
        sessions = [start(trainer) for _ in recipes]
        for _ in range(2):
            for session, (datum, _) in zip(sessions, recipes, strict=True):
                session.forward_backward([datum], "cross_entropy").result()
            for session, (_, adam) in zip(sessions, recipes, strict=True):
                session.optim_step(adam).result()
        return [saved_tensors(trainer, session) for session in sessions]

    recipes = [(LONG, UNUSUAL_ADAM), (SHORT, AdamParams(3e-3))]
    for recipe, interleaved in zip(recipes, train(recipes), strict=True):
        (alone,) = train([recipe])
        assert_same_tensors(interleaved, alone)


def test_a_step_is_torchs_clipping_and_adamw(trainer, start):
    session = start(trainer)
    before = saved_tensors(trainer, session)
    twin = start(trainer)
    twin.forward_backward([LONG], "cross_entropy")
    expected = {}
    for key, gradient in gradients(trainer, twin).items():
        expected[key] = before[key].clone().requires_grad_()
        expected[key].grad = gradient.clone()
    norm = torch.nn.utils.clip_grad_norm_(expected.values(), max_norm=0.01)
    assert norm > 0.01
    torch.optim.AdamW(expected.values(), lr=1e-2, betas=(0.5, 0.8), eps=1e-6, weight_decay=0.1).step()

    session.forward_backward([LONG], "cross_entropy")
    metrics = session.optim_step(UNUSUAL_ADAM).result().metrics

    assert metrics == pytest.approx({"grad_norm": norm.item(), "tokens": 40, "step": 1}, rel=1e-5)
    after = saved_tensors(trainer, session)
    for key, weight in expected.items():
        assert_close(after[key] - before[key], weight - before[key], 1e-4)


def test_a_gradient_that_is_not_finite_refuses_the_step(trainer, start):
    session = start(trainer)
    control = start(trainer)
    session.forward_backward([LONG, supervised(4, 9, weights=np.full(9, 3e38))], "cross_entropy")
    with refused("FAILED_PRECONDITION", "norm is", "unchanged"):
        session.optim_step().result()
    for each in (session, control):
        each.forward_backward([LONG], "cross_entropy")
        assert each.optim_step().result().metrics["step"] == 1
    assert_same_tensors(saved_tensors(trainer, session), saved_tensors(trainer, control))


def test_a_step_without_a_gradient_changes_nothing(servers, start):
    session = start(servers.one)
    before = saved_tensors(servers.one, session)
    session.forward([LONG], "cross_entropy")
    session.forward_backward([supervised(3, 5, weights=np.zeros(5))], "cross_entropy")
    metrics = session.optim_step(AdamParams(1, weight_decay=0.5)).result().metrics
    assert metrics == {"grad_norm": 0, "tokens": 0, "step": 0}
    assert_same_tensors(saved_tensors(servers.one, session), before)
