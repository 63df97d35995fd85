"""The trainer's layouts and a tensor-parallel sampler on real NCCL ranks, which all share one GPU."""

import os

import pytest

from samebits.runtime.processes import free_port
from samebits.testing.stack import Stack, wait_for
from samebits.testing.synthetic import write_adapter, write_checkpoint
from samebits_client import ParityClient, ServiceClient
from tests.support import scenario, tiny
from tests.support.assertions import assert_close, assert_same_outputs, assert_same_tensors
from tests.support.data import rich
from tests.support.marks import full
from tests.support.paths import SUPPORT
from tests.support.sessions import copied, gradients, saved_tensors, session_from
from tests.trainer_service.helpers import flat
from tests.trainer_service.test_any_ranks import BUDGET, assert_same_outcomes

pytestmark = pytest.mark.gpu


def sharing_the_gpu():
    folders = [str(SUPPORT / "one_gpu"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def start(stack, model, layout=""):
    server = stack.start("trainer", model, "--device", "cuda", *BUDGET, *layout.split(), env=sharing_the_gpu())
    wait_for(server)
    return server


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("mixture"), tiny.EVERY_FAMILY["qwen3-moe"])


@pytest.fixture(scope="module")
def lone(mixture):
    with Stack() as stack:
        yield start(stack, mixture)


def assert_a_checkpoint_moves(session, source, target):
    path = copied(source, target, session.save_state("moved").result().path)
    moved = ServiceClient(target.address).create_training_client_from_state_with_optimizer(path)
    assert_same_tensors(saved_tensors(target, moved), saved_tensors(source, session))
    digests = {each.save_weights_for_sampler().result().adapter_digest for each in (session, moved)}
    assert len(digests) == 1
    moved.close()


@pytest.mark.parametrize("layout", ["--ranks 4 --pp 2", full("--ranks 3"), full("--pp 3")])
def test_replicas_and_stages_train_to_the_bits_of_one_rank(mixture, lone, layout):
    with Stack() as stack:
        assert_same_outcomes(lone, start(stack, mixture, layout))


@pytest.mark.parametrize(
    "layout",
    ["--pp 2 --cp 2 --ep 2 --head-shards 2", full("--ranks 4 --ep 2"), full("--cp 2"), full("--head-shards 3")],
)
def test_other_layouts_have_one_ranks_logprobs_and_its_checkpoints(mixture, lone, layout, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", mixture, rank=4)
    data = [rich(seed, length) for seed, length in enumerate((40, 1, 301, 7, 200))]
    with Stack() as stack:
        spread = start(stack, mixture, layout)
        on_lone = session_from(ServiceClient(lone.address), adapter, seed=0)
        on_spread = session_from(ServiceClient(spread.address), adapter, seed=0)
        expected = on_lone.forward_backward(data, "importance_sampling").result()
        assert_same_outputs(on_spread.forward_backward(data, "importance_sampling").result(), expected)
        assert_close(flat(gradients(spread, on_spread)), flat(gradients(lone, on_lone)), 0.03)

        assert_a_checkpoint_moves(on_spread, source=spread, target=lone)
        assert_a_checkpoint_moves(on_lone, source=lone, target=spread)


def test_whole_weights_that_replicas_share_out_have_one_ranks_logprobs_and_gradients(mixture):
    data = [rich(seed, length) for seed, length in enumerate((40, 301, 200))]
    with Stack() as stack:
        trainers = [start(stack, mixture, layout) for layout in ("", "--ranks 4 --ep 2")]
        sessions = [ServiceClient(each.address).create_full_training_client(components=["all"]) for each in trainers]
        expected, found = (session.forward_backward(data, "importance_sampling").result() for session in sessions)
        assert_same_outputs(found, expected)
        expected, found = (flat(gradients(*pair)) for pair in zip(trainers, sessions, strict=True))
        assert_close(found, expected, 0.03)

        sessions[0].close()
        assert_a_checkpoint_moves(sessions[1], source=trainers[1], target=trainers[0])


def test_a_sampler_on_two_ranks_has_the_trainers_bits_under_cuda_graphs(mixture, tmp_path):
    """SGLang gives each rank of a machine its own GPU. So the ranks pose as two machines, which meet in a file."""
    env = sharing_the_gpu() | {
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path}/rendezvous",
        "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",  # the ranks measure one GPU's free memory at different times
    }
    flags = ["--device", "cuda", "--tp-size", 2, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    flags += tiny.sampler_flags()
    adapter = write_adapter(tmp_path / "adapter", mixture, rank=4)
    with Stack() as stack:
        first, second = (stack.start("sampler", mixture, "--", *flags, "--node-rank", node, env=env) for node in (0, 1))
        trainer = stack.start("trainer", mixture, "--device", "cuda", "--sampler", first.url)
        parity = stack.start("parity", mixture, "--device", "cuda")
        wait_for(first, trainer, parity, tick=lambda _: second.is_ready())  # which raises if it has ended

        service = ServiceClient(trainer.address)
        assert scenario.run(service, ParityClient(parity.address), [adapter], chunk=64, steps=2) > 1000
        assert "cuda graph: True" in first.log.read_text()
