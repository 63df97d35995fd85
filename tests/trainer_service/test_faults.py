"""Real processes are killed, frozen, and denied memory and disk."""

import contextlib
import itertools
import random
import resource
import threading
import time

import httpx
import psutil
import pytest

from samebits.runtime.processes import free_port
from samebits.testing.stack import Stack, wait_for
from samebits_client import (
    AdamParams,
    ModelInput,
    ParityClient,
    Rollout,
    SamplingParams,
    ServiceClient,
    ServiceError,
    SessionRestoredError,
)
from samebits_client.v1 import trainer_pb2 as pb
from samebits_client.v1.trainer_pb2_grpc import TrainerServiceStub
from tests.support.assertions import assert_same_tensors, refused
from tests.support.data import supervised, unrelated
from tests.support.marks import full
from tests.support.processes import limit, requests_in, until
from tests.support.sessions import checkpoint_folder, gradients, saved_tensors

HANG = 20  # also what one layer may take on a busy machine, over the many tokens that exhaust its memory
MANY_TOKENS = 250_000  # A micro-batch of so many exhausts the memory that a starved rank is left.


@pytest.fixture(scope="module")
def fragile(model):
    """Trainers that autosave, by their number of ranks."""
    with Stack() as stack:
        flags = ["--device", "cpu", "--max-restarts", 100, "--token-budget", MANY_TOKENS]
        trainers = {
            1: stack.start("trainer", model, *flags, "--autosave-steps", 1),
            2: stack.start("trainer", model, *flags, "--autosave-steps", 2, "--ranks", 2, "--hang-seconds", HANG),
        }
        wait_for(*trainers.values())
        yield trainers


def new_session(server, rank=4, retry_seconds=120):
    return ServiceClient(server.address, retry_seconds=retry_seconds).create_lora_training_client(rank=rank, seed=0)


def queue_step(session, step, datums):
    """Return the futures of a training step's two calls."""
    data = [supervised(step + index, 200) for index in range(datums)]
    return session.forward_backward(data, "cross_entropy"), session.optim_step(AdamParams(1e-2))


def train(session, step, datums=2):
    """Take a training step, and return its metrics."""
    gradient_call, step_call = queue_step(session, step, datums)
    gradient_call.result()
    return step_call.result().metrics


@pytest.mark.parametrize(("fault", "rank"), [("kill", 1), full("suspend", 1), full("kill", 0), full("suspend", 0)])
def test_a_rank_lost_in_mid_step_is_survived_on_the_same_bits(fragile, fault, rank):
    server = fragile[2]
    sizes = [2, 2, 2, 75, 2]  # The fault strikes in the long step.
    control = new_session(server)
    session = new_session(server)
    for step, size in enumerate(sizes):
        train(control, step, size)
    expected = saved_tensors(server, control)
    control.close()
    for step in range(3):
        train(session, step)
    victim = server.workers[rank]
    leader = server.workers[0]  # It runs the long step's one micro-batch, in lockstep with the other rank.
    idle = leader.cpu_times().user
    queued = queue_step(session, step=3, datums=sizes[3])
    impatient = ServiceClient(server.address, retry_seconds=0).create_sampling_client()
    until(lambda: leader.cpu_times().user > idle + 0.3)
    getattr(victim, fault)()
    with refused("UNAVAILABLE"):
        impatient.compute_logprobs(ModelInput.from_ints([4, 5])).result(HANG + 30)
    for future in queued:  # the SDK retries these until the trainer is back
        with pytest.raises(SessionRestoredError, match="now at step 2") as caught:
            future.result(120)
        assert caught.value.step == 2
    client = ServiceClient(server.address)
    (listed,) = client.list_sessions()
    assert (listed.session_id, listed.interrupted, listed.step, listed.config.rank) == (session.session_id, True, 2, 4)
    with refused("ABORTED"):
        TrainerServiceStub(client.channel).OptimStep(pb.OptimStepRequest(call={"session_id": session.session_id}))
    assert client.get_training_client(session.session_id).resume() == 2
    with refused("ABORTED"):  # this client has still not acknowledged it
        session.optim_step().result()
    for step in range(session.resume(), len(sizes)):
        train(session, step, sizes[step])
    assert_same_tensors(saved_tensors(server, session), expected)
    session.close()


@pytest.mark.parametrize("kills", [2, pytest.param(50, marks=[pytest.mark.full, pytest.mark.timeout(1800)])])
def test_kill_9_during_saves_loses_nothing_that_was_acknowledged(fragile, kills):
    server = fragile[1]
    noise = random.Random(0)
    names = itertools.count()
    patient = ServiceClient(server.address, retry_seconds=120)
    session = new_session(server, rank=256, retry_seconds=0)
    folder = checkpoint_folder(server, session.session_id)
    loaded = 0
    cut_short = 0

    def kill(victim):
        time.sleep(noise.uniform(0.05, 0.5))
        until(lambda: any(folder.glob("*/*/.*.partial")), pause=0.0005)
        time.sleep(noise.uniform(0, 0.01))
        victim.kill()

    for _ in range(kills):
        acknowledged = {}
        step = session.resume()
        killer = threading.Thread(target=kill, args=(server.workers[0],))
        killer.start()
        with refused("UNAVAILABLE"):
            while True:
                step = int(train(session, step, datums=1)["step"])
                for name in (f"n{next(names)}", "again"):
                    acknowledged[session.save_state(name, overwrite=True).result().path] = step
        killer.join()
        if any(folder.glob("*/*/.*.partial")):
            cut_short += 1
        listed = {checkpoint.path: checkpoint for checkpoint in patient.list_checkpoints(session.session_id)}
        assert all(listed[path].step >= saved for path, saved in acknowledged.items())
        assert not any(folder.glob("*/*/.*.partial"))
        for path, checkpoint in listed.items():
            assert not checkpoint.damaged
            patient.create_training_client_from_state_with_optimizer(path).close()
            if "/weights/n" in path:
                patient.delete_checkpoint(path)
        loaded += len(listed)
        session = ServiceClient(server.address, retry_seconds=0).get_training_client(session.session_id)
        assert session.resume() in (step, step + 1)
    print(f"{kills} kills, {cut_short} of them with a file half written; all {loaded} listed checkpoints loaded")
    session.close()


@pytest.mark.parametrize(("ranks", "starved"), [(1, 0), (2, 1)])
def test_running_out_of_memory_fails_that_call_alone(fragile, ranks, starved):
    server = fragile[ranks]
    small = [supervised(0, 30), supervised(1, 30)]
    session = new_session(server)
    control = new_session(server)
    for each in (session, control):
        train(each, 0)
        each.forward_backward(small, "cross_entropy").result()
    workers = server.workers
    phrases = ["out of memory", "rank 1"] if starved else ["out of memory"]
    room = workers[starved].memory_info().vms + (300 << 20)
    with limit(workers[starved], resource.RLIMIT_AS, room), refused("RESOURCE_EXHAUSTED", *phrases):
        session.forward_backward(unrelated(MANY_TOKENS // 100 * ranks, length=100), "cross_entropy").result()
    for each in (session, control):
        each.forward_backward(small, "cross_entropy").result()
    assert_same_tensors(gradients(server, session), gradients(server, control))
    assert server.workers == workers
    session.close()
    control.close()


def test_a_full_disk_fails_that_call_alone(fragile):
    server = fragile[1]
    client = ServiceClient(server.address)
    session = new_session(server, rank=512)
    path = session.save_state("kept").result().path
    before = saved_tensors(server, session)
    listed = client.list_checkpoints()
    session_count = len(client.list_sessions())
    with limit(server.workers[0], resource.RLIMIT_FSIZE, 2 << 20):
        metrics = train(session, 0)
        assert (metrics["step"], metrics["saved_step"]) == (1, 0)
        for call in (
            lambda: session.save_state("kept", overwrite=True).result(),
            lambda: session.save_weights_for_sampler("new").result(),
            lambda: new_session(server, rank=512),
        ):
            with refused("RESOURCE_EXHAUSTED", "disk"):
                call()
    assert client.list_checkpoints() == listed
    assert len(client.list_sessions()) == session_count
    assert train(session, 1)["saved_step"] == 2
    session.load_state_with_optimizer(path).result()
    assert_same_tensors(saved_tensors(server, session), before)
    session.close()
    assert not any("/autosave/" in checkpoint.path for checkpoint in client.list_checkpoints(session.session_id))


def rl_step(session, step, meanwhile=lambda: None):
    sampler = session.save_weights_and_get_sampling_client()
    params = [SamplingParams(max_tokens=120, top_p=0.9, ignore_eos=True, seed=10 * step + i) for i in range(4)]
    futures = [sampler.sample(ModelInput.from_ints([4, 5]), 1, each) for each in params]
    meanwhile()
    data = [future.result(120).sequences[0].to_datum((-1) ** i) for i, future in enumerate(futures)]
    assert session.forward_backward(data, "importance_sampling").result().metrics["differing_tokens:sum"] == 0
    session.optim_step(AdamParams(1e-2)).result()
    return sampler


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.full
def test_samplers_join_hang_and_die_without_moving_a_bit(servers, model, restart):
    with Stack() as stack:
        port = free_port()
        steps = itertools.count()
        flags = ["--sampler", f"127.0.0.1:{port}", "--sampler", servers.sampler.url, "--sampler-timeout", 3]
        trainer = stack.start("trainer", model, *flags, "--token-budget", 256)
        wait_for(trainer)
        session = new_session(trainer)
        early = rl_step(session, next(steps))

        def changes(state):
            return trainer.log.read_text().count(f"a sampler is {state}")

        def joins():
            ups = changes("up")
            sampler = stack.start("sampler", model, "--port", port, "--", "--max-total-tokens", 4096)
            wait_for(sampler)
            until(lambda: changes("up") > ups)
            early.sample(ModelInput.from_ints([4]), 1, SamplingParams(max_tokens=1)).result()
            assert httpx.head(f"{sampler.url}/samebits/adapters/{early.adapter_digest}").is_success
            return sampler, psutil.Process(sampler.child.process.pid).children(recursive=True)

        def strike(method):
            until(lambda: requests_in(victim, "running"))
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    getattr(process, method)()

        victim, family = joins()
        rl_step(session, next(steps), lambda: strike("suspend"))
        assert changes("down") == 2
        for process in family:
            process.resume()
        until(lambda: changes("up") == 2 and not requests_in(victim, "running"))
        rl_step(session, next(steps), lambda: strike("kill"))
        assert changes("down") == 3
        if restart:
            joins()
        last = next(steps)
        rl_step(session, last)
        control = new_session(servers.one)
        for step in range(last + 1):
            rl_step(control, step)
        assert_same_tensors(saved_tensors(trainer, session), saved_tensors(servers.one, control))


def test_a_deadline_frees_its_work(servers):
    """Each call is minutes of work. Once it has expired, its server must go idle."""
    hasty = ServiceClient(servers.one.address, timeout=2)
    parity = ParityClient(servers.parity.address, timeout=2)
    session = hasty.create_lora_training_client()
    endless = SamplingParams(max_tokens=2000, ignore_eos=True)
    futures = [
        session.forward_backward(unrelated(1000, length=2000), "cross_entropy"),
        parity.replay([Rollout([4] * 2000, [5], [-1.0])] * 3000),
        hasty.create_sampling_client().sample(ModelInput.from_ints([4]), 64, endless),
    ]
    for future in futures:
        with pytest.raises(ServiceError, match="DEADLINE_EXCEEDED"):
            future.result()
    until(lambda: not requests_in(servers.sampler, "running"), seconds=20)
    for process in (servers.one.workers[0], psutil.Process(servers.parity.child.process.pid)):
        until(lambda process=process: process.cpu_percent(0.3) < 10, seconds=20)
    assert session.optim_step().result().metrics["tokens"] == 0
