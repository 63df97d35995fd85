"""A sampler on two machines, with the flags of its Kubernetes overlay.

`test_several_machines.py` runs this file in namespaces of its own, which are the first machine. The second has another
network namespace and another /dev/shm, and cannot see the first's temporary files or adapters. The tests run in order.
"""

import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

from samebits.testing.stack import Server, Stack, wait_for
from samebits.testing.synthetic import write_adapter, write_checkpoint
from samebits_client import AdamParams, ModelInput, ParityClient, SamplingParams, ServiceClient
from tests.support import scenario, tiny
from tests.support.data import supervised, tokens
from tests.support.pods import K8S, build, container_of, workloads
from tests.support.processes import CPU, loaded_adapters, until
from tests.support.sessions import session_from

FIRST = "192.0.2.1"
SECOND = "192.0.2.2"
CABLE = f"""
mount -t tmpfs none /run
ip netns add second
ip link add name first0 type veth peer name second0 netns second
ip address add {FIRST}/24 dev first0
ip link set first0 up
ip link set lo up
nsenter --net=/run/netns/second sh -ec '
    ip address add {SECOND}/24 dev second0
    ip link set second0 up
    ip link set lo up'
"""
SECOND_DISK_MIB = 24
PROMPT = ModelInput.from_ints(tokens(0, 100))
PARAMS = SamplingParams(max_tokens=12, temperature=0.9, top_p=0.95, ignore_eos=True)


@dataclass(frozen=True)
class Deployment:
    ranks: int
    first: Server
    second: Server
    private: Path  # each machine has a folder of its own here
    service: ServiceClient
    parity: ParityClient


def on_second_machine(private):
    """Return Python's arguments that run the `samebits` command there."""
    mounts = f"mount -t tmpfs none /dev/shm; mount -t tmpfs -o size={SECOND_DISK_MIB}m none {shlex.quote(str(private))}"
    command = ["nsenter", "--net=/run/netns/second", "unshare", "--mount", "sh", "-ec", f'{mounts}; exec "$0" "$@"']
    command += [sys.executable, "-m", "samebits.cli"]
    return ["-c", f"import os, sys; os.execvp('nsenter', {command!r} + sys.argv[1:])"]


def overlay_flags(index, ranks):
    """Return the pod's arguments, for so many CPU ranks in all."""
    sampler = workloads(build(K8S / "overlays" / "multi-node-sampler"))["samebits-sampler"]
    text = " ".join(container_of(sampler)["args"])
    text = text.replace("$(POD_INDEX)", str(index)).replace("samebits-rendezvous", FIRST)
    return [*text.split(), *CPU, "--tp-size", ranks, "--chunked-prefill-size", 64]


@pytest.fixture(scope="module")
def cable():
    assert list(psutil.net_if_stats()) == ["lo"], "this file must run in a network namespace of its own"
    subprocess.run(["sh", "-ec", CABLE], check=True)


@pytest.fixture(scope="module", params=[2, 4], ids=["two-ranks", "four-ranks"])
def deployed(request, cable):
    ranks = request.param
    with Stack() as stack:
        config = tiny.QWEN3 | {"num_attention_heads": 8, "num_key_value_heads": 4}
        model = write_checkpoint(stack.folder / "model", config)
        private = stack.folder / "own"
        private.mkdir()
        preloaded = ["--adapter", f"preloaded={write_adapter(private / 'preloaded', model, rank=5)}"]
        env = {"TMPDIR": str(private)}
        first = stack.start("sampler", model, *preloaded, *overlay_flags(0, ranks), env=env)
        second = stack.start(
            "sampler", model, *preloaded, *overlay_flags(1, ranks), env=env, command=on_second_machine(private)
        )
        trainer = stack.start("trainer", model, "--sampler", first.url, *CPU)
        parity = stack.start("parity", model, *CPU)
        wait_for(first, trainer, parity, tick=lambda _: second.is_ready())  # which raises if it has ended
        yield Deployment(ranks, first, second, private, ServiceClient(trainer.address), ParityClient(parity.address))


def processes_of(server):
    return psutil.Process(server.child.process.pid).children(recursive=True)


def scheduler_of(server):
    """Return a machine's last rank."""
    schedulers = [process for process in processes_of(server) if "scheduler" in process.cmdline()[0]]
    return max(schedulers, key=psutil.Process.cmdline)


def seen_by(server, path):
    """Return the path by which we reach what a machine has at `path`."""
    return Path(f"/proc/{server.child.process.pid}/root{path}")


def assert_exact(deployed, session):
    sampler = scenario.publish(session, deployed.parity)
    scenario.assert_parity(session, deployed.parity, sampler.sample(PROMPT, 3, PARAMS).result().sequences)
    return sampler


def test_the_ranks_talk_over_the_cable_and_share_no_folder(deployed):
    peers = {connection.raddr.ip for connection in scheduler_of(deployed.first).net_connections() if connection.raddr}
    assert SECOND in peers
    assert not seen_by(deployed.second, deployed.private / "preloaded").exists()
    assert "unpickle" in deployed.second.log.read_text()


def test_an_adapter_that_only_the_first_machine_has_serves_from_the_start(deployed):
    session = session_from(deployed.service, deployed.private / "preloaded")
    request = {"input_ids": tokens(0, 100), "lora_path": "preloaded", "return_logprob": True, "logprob_start_len": 0}
    request["sampling_params"] = {"max_new_tokens": 1}
    answer = httpx.post(f"{deployed.first.url}/generate", json=request, timeout=120).json()
    sampled = [logprob for logprob, *_ in answer["meta_info"]["input_token_logprobs"]]
    assert sampled == session.save_weights_and_get_sampling_client().compute_logprobs(PROMPT).result()
    session.close()


def test_published_adapters_have_the_trainers_bits(deployed):
    session = deployed.service.create_lora_training_client(rank=8, seed=0)
    for _ in range(3):
        assert_exact(deployed, session)
        session.optim_step(AdamParams(1e-2)).result()
    session.close()


def test_full_weights_have_the_trainers_bits_and_each_rank_keeps_its_shard(deployed, tmp_path):
    session = deployed.service.create_full_training_client(components=["mlp"])
    session.forward_backward([supervised(0, 30)], "cross_entropy")
    session.optim_step(AdamParams(1e-2)).result()
    sampler = assert_exact(deployed, session)
    session.close()

    whole_bytes = (Path(sampler.download(tmp_path)) / "adapter_model.safetensors").stat().st_size
    for machine in (deployed.first, deployed.second):
        maps = scheduler_of(machine).memory_maps()
        kept_bytes = sum(entry.size for entry in maps if "/adapters/" in entry.path)
        assert 0.8 * whole_bytes < kept_bytes * deployed.ranks < 1.2 * whole_bytes
        assert list(seen_by(machine, deployed.private).glob("samebits-sampler-*/adapters/*")) == []


def test_a_refused_upload_names_its_cause_and_can_be_sent_again(deployed, tmp_path):
    def upload(digest, content):
        return httpx.put(f"{deployed.first.url}/samebits/adapters/{digest}", content=content, timeout=120)

    for content in (b"", os.urandom(17 << 20)):
        assert "not a safetensors file" in upload("0" * 32, content).text
    too_large = bytes((2 * SECOND_DISK_MIB + 1) << 20)
    assert "machine 1 cannot store the adapter" in upload("0" * 32, too_large).text

    # With room for the upload but not for its shard too, only the first machine's ranks can take these weights.
    session = deployed.service.create_full_training_client(components=["mlp"])
    sampler = session.save_weights_and_get_sampling_client()
    digest = sampler.adapter_digest
    content = (Path(sampler.download(tmp_path)) / "adapter_model.safetensors").read_bytes()
    httpx.delete(f"{deployed.first.url}/samebits/adapters/{digest}", timeout=120).raise_for_status()
    filler = seen_by(deployed.second, deployed.private / "filler")
    filler.write_bytes(bytes(psutil.disk_usage(str(filler.parent)).free - len(content) - 8192))
    assert "No space left" in upload(digest, content).text
    assert digest not in loaded_adapters(deployed.first)
    filler.unlink()
    assert upload(digest, content).is_success
    assert_exact(deployed, session)
    session.close()


def test_when_a_rank_dies_both_machines_end(deployed):
    scheduler_of(deployed.first if deployed.ranks == 2 else deployed.second).kill()
    until(lambda: all(machine.child.process.poll() is not None for machine in (deployed.first, deployed.second)))
    assert deployed.first.child.process.returncode != 0
