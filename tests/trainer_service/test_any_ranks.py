"""A LoRA run has the same bits for any number of ranks, pipeline stages and threads."""

import math

import pytest
import torch

from samebits.distributed.group import ALONE
from samebits.kernels import select
from samebits.testing.stack import Stack, wait_for
from samebits.testing.synthetic import write_checkpoint
from samebits_client import AdamParams, ServiceClient
from tests.support import tiny
from tests.support.assertions import assert_same_tensors
from tests.support.data import group, rich, supervised
from tests.support.processes import CPU
from tests.support.sessions import copied, saved_tensors
from tests.trainer_service.helpers import ON_GPU
from trainer_service.parameters import norm

ADAM = AdamParams(learning_rate=1e-2, weight_decay=0.1, grad_clip_norm=0.01)  # Clipping lets the norm decide bits.
BUDGET = ["--token-budget", 256]  # as the shared trainers have


def new_session(server):
    return ServiceClient(server.address).create_lora_training_client(rank=3, seed=0, value_head=True)


def train(session, steps):
    """Take steps of several calls each, and return every call's metrics."""
    futures = []
    for step in steps:
        ragged = [supervised(step + length, length) for length in (300, 1, 200, 130, 90, 7, 140)]
        futures += [
            session.forward_backward([*ragged, *group(step, 40, completion_lengths=[9, 30, 1])], "cross_entropy"),
            session.forward_backward([rich(step, 20), rich(step + 1, 33)], "importance_sampling"),
            session.forward_backward([rich(step, 150), rich(step + 1, 150)], "value_loss"),
            session.optim_step(ADAM),
        ]
    return [future.result().metrics for future in futures]


def outcome(server, steps=2):
    session = new_session(server)
    metrics = train(session, range(steps))
    assert metrics[-1]["grad_norm"] > ADAM.grad_clip_norm
    return metrics, saved_tensors(server, session)


def assert_same_outcomes(first, *others):
    expected_metrics, expected_tensors = outcome(first)
    for other in others:
        metrics, tensors = outcome(other)
        assert_same_tensors(tensors, expected_tensors)
        assert metrics == expected_metrics


def threads(count):
    return {"OMP_NUM_THREADS": str(count), "NUMBA_NUM_THREADS": str(count), "OMP_WAIT_POLICY": "PASSIVE"}


@pytest.mark.skipif(ON_GPU, reason="the shared trainers are then on different devices")
def test_two_ranks_train_to_the_bits_of_one(servers):
    assert_same_outcomes(servers.one, servers.two)


@pytest.mark.full
def test_a_run_that_is_saved_on_two_ranks_and_resumed_on_three_ends_on_the_same_digest(model):
    with Stack() as stack:
        one, two, three = (stack.start("trainer", model, "--ranks", ranks, *BUDGET, *CPU) for ranks in (1, 2, 3))
        wait_for(one, two, three)
        uninterrupted = new_session(one)
        train(uninterrupted, range(4))

        interrupted = new_session(two)
        train(interrupted, range(2))
        path = copied(two, three, interrupted.save_state("halfway").result().path)
        resumed = ServiceClient(three.address).create_training_client_from_state_with_optimizer(path)
        train(resumed, range(2, 4))

        digest = resumed.save_weights_for_sampler("end").result().adapter_digest
        assert digest == uninterrupted.save_weights_for_sampler("end").result().adapter_digest
        assert_same_tensors(saved_tensors(three, resumed), saved_tensors(one, uninterrupted))


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3", "qwen3.5-moe", "glm", "deepseek"])
def test_replicas_of_a_pipeline_train_to_the_bits_of_one_rank_on_two_threads(tmp_path, family):
    model = write_checkpoint(tmp_path, tiny.EVERY_FAMILY[family])
    with Stack() as stack:
        lone = stack.start("trainer", model, *BUDGET, *CPU, env=threads(2))
        spread = stack.start("trainer", model, "--ranks", 4, "--pp", 2, *BUDGET, *CPU, env=threads(1))
        wait_for(lone, spread)
        assert_same_outcomes(lone, spread)


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e30])
def test_the_norm_is_accurate_and_the_same_for_any_order_split_and_device(kernels, scale):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(1_100_003, generator=generator) * torch.rand(1_100_003, generator=generator) ** 8 * scale
    whole = norm.norm([values], world=ALONE, kernels=select("cpu"))
    assert whole == pytest.approx(values.double().norm().item(), rel=1e-7)

    shuffled = values[torch.randperm(len(values), generator=generator)].to(kernels.device)
    assert norm.norm(shuffled.split([7, 0, 1_099_996]), world=ALONE, kernels=kernels) == whole


def test_the_norm_of_zeros_is_zero_and_that_of_a_value_that_is_not_finite_is_not(native_kernels):
    def norm_of(*values):
        return norm.norm([torch.tensor(values, device=native_kernels.device)], world=ALONE, kernels=native_kernels)

    assert norm_of() == norm_of(0.0, -0.0) == 0
    assert norm_of(1.0, -math.inf) == math.inf
    assert math.isnan(norm_of(1.0, math.nan, math.inf))
