"""Each rank writes and reads its own part of a checkpoint, with or without a folder that they all see."""

import asyncio
import hashlib
import json
import random
import shutil
import threading

import httpx
import pytest
import torch
from safetensors.torch import load_file, save

from samebits.errors import DamagedError
from samebits.kernels import select
from samebits.program import Program
from samebits.runtime.processes import free_port
from samebits.testing.stack import Stack, wait_for
from samebits.testing.synthetic import write_checkpoint
from samebits_client import AdamParams, Rollout, ServiceClient
from tests.support import tiny
from tests.support.assertions import assert_same_tensors, refused
from tests.support.checkpoints import flip
from tests.support.data import supervised
from tests.support.processes import CPU, until
from tests.support.record import FOLDER
from tests.support.sessions import checkpoint_folder, copied, saved_tensors, tensors_in
from tests.trainer_service.helpers import start_on_two_machines
from trainer_service.parameters import shards
from trainer_service.parameters.shards import Shards, Span
from trainer_service.sessions.checkpoints import Checkpoints
from trainer_service.sessions.transfers import BUFFER_BYTES

LARGE_RANK = 1024  # The tiny model's state then fills more than one buffer.
SHAPES = {"experts": (4, 2, 3), "step": ()}
EXPERTS = torch.arange(24.0).view(4, 2, 3)


def trained(server, rank=LARGE_RANK, **settings):
    session = ServiceClient(server.address).create_lora_training_client(rank=rank, seed=0, **settings)
    step(session)
    return session


def step(session):
    session.forward_backward([supervised(0, 9), supervised(1, 9)], "cross_entropy")
    return session.optim_step(AdamParams(1e-2)).result().metrics["step"]


def shard_files(server, path):
    return sorted(checkpoint_folder(server, path).glob("*.safetensors"))


def shards_of(folder, *contents):
    files = [folder / str(index) for index in range(len(contents))]
    for file, tensors in zip(files, contents, strict=True):
        file.write_bytes(save(tensors))
    return Shards.of("a checkpoint", files, SHAPES)


def test_replicas_share_a_large_checkpoint_out_and_it_loads_on_other_ranks(servers, service):
    session = trained(servers.two)
    path = session.save_state("large").result().path
    manifest = json.loads((checkpoint_folder(servers.two, path) / "manifest.json").read_text())
    files = shard_files(servers.two, path)
    assert manifest["version"] == 3
    assert sorted(manifest["shards_sha256"]) == [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    smaller, larger = sorted(file.stat().st_size for file in files)
    assert BUFFER_BYTES / 2 < smaller <= larger < 1.2 * smaller
    stored = tensors_in(checkpoint_folder(servers.two, path))

    moved = service.create_training_client_from_state_with_optimizer(copied(servers.two, servers.one, path))
    assert_same_tensors(saved_tensors(servers.one, moved), stored)
    step(session)
    session.load_state_with_optimizer(copied(servers.one, servers.two, moved.save_state("back").result().path))
    assert_same_tensors(saved_tensors(servers.two, session), stored)

    for file in files:  # Each rank checks one.
        flip(file)
        with refused("DATA_LOSS", path, "fail their checksum"):
            session.load_state(path).result()
        flip(file)
    files[1].unlink()
    with refused("DATA_LOSS", path, files[1].name):
        session.load_state(path).result()
    assert step(session) == 2
    session.close()
    moved.close()


def test_a_small_checkpoint_of_replicas_stays_one_file_of_version_1(servers):
    path = trained(servers.two, rank=2).save_state("small").result().path
    assert len(shard_files(servers.two, path)) == 1
    assert json.loads((checkpoint_folder(servers.two, path) / "manifest.json").read_text())["version"] == 1


def test_a_span_is_read_across_the_shards_that_hold_it(tmp_path):
    later = {"experts[1:4]": EXPERTS[1:]}
    stored = shards_of(tmp_path, later, {"experts[0:1]": EXPERTS[:1], "step": torch.tensor(7.0)})
    extents = [*stored.extents(Span("experts", 4, 13)), *stored.extents(Span("step", 0, 1))]
    assert shards.read_values(extents).tolist() == [*range(4, 13), 7]


def test_safetensors_reads_the_header_that_a_rank_writes(tmp_path):
    header = shards.header([Span("step", 0, 1), Span("experts", 6, 18)], SHAPES)
    values = torch.cat([torch.ones(1), EXPERTS[1:3].flatten()])
    (tmp_path / "shard").write_bytes(header + values.numpy().tobytes())
    assert_same_tensors(load_file(tmp_path / "shard"), {"step": torch.tensor(1.0), "experts[1:3]": EXPERTS[1:3]})


@pytest.mark.parametrize(
    "rest",
    [
        {},
        {"experts[3:4]": EXPERTS[3:]},
        {"experts[1:4]": EXPERTS[1:]},
        {"experts[2:3]": EXPERTS[2:]},
        {"experts[2:5]": EXPERTS[1:]},
        {"experts[2:4]": EXPERTS[2:].double()},
        {"experts[2:4]": EXPERTS[2:].view(2, 3, 2)},
        {"experts[2:4]": EXPERTS[2:], "other": torch.ones(1)},
        {"experts[2:4]": EXPERTS[2:], "step": torch.tensor(1.0)},
    ],
    ids=["short", "gap", "overlap", "misnamed", "too long", "float64", "reshaped", "unknown", "twice"],
)
def test_shards_must_hold_each_value_once(tmp_path, rest):
    with pytest.raises(DamagedError, match="not those that its settings imply"):
        shards_of(tmp_path, {"experts[0:2]": EXPERTS[:2], "step": torch.tensor(1.0)}, rest)


def test_a_checkpoint_that_is_deleted_during_a_load_keeps_its_shards_until_that_ends(model, tmp_path):
    shutil.copytree(FOLDER / "state.v1" / "checkpoints", tmp_path, dirs_exist_ok=True)
    checkpoints = Checkpoints(tmp_path, Program(str(model), select("cpu")))
    (entry,) = checkpoints.entries("weights")

    async def load():
        async with checkpoints.using(entry.path):
            files = checkpoints.stored(entry.path, entry.config).shards.files
            checkpoints.delete(entry.path)
            assert checkpoints.entries("weights") == []
            shards.verify(entry.path, files)
        return files

    (file,) = asyncio.run(load())
    assert not file.parent.exists()


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    config = {**tiny.QWEN3, **tiny.MIXTURE, "model_type": "qwen3_moe"}
    return write_checkpoint(tmp_path_factory.mktemp("mixture"), config)


@pytest.mark.full
def test_machines_that_share_no_folder_save_and_load_their_stages_and_experts(mixture, tmp_path):
    metrics_port = free_port()
    flags = ["--pp", 2, "--ep", 2, "--metrics-port", metrics_port, *CPU]
    with Stack() as stack:
        spread = start_on_two_machines(stack, mixture, *flags, state=tmp_path)
        lone = stack.start("trainer", mixture, *CPU)
        wait_for(spread, lone)
        (spread.log.parent / "state").symlink_to(tmp_path)

        for settings in ({"rank": LARGE_RANK}, {"rank": 3, "value_head": True}):
            original = trained(lone, **settings)
            path = copied(lone, spread, original.save_state("there").result().path)
            moved = ServiceClient(spread.address).create_training_client_from_state_with_optimizer(path)
            path = moved.save_state("back").result().path
            assert len(shard_files(spread, path)) == 4
            expected = saved_tensors(lone, original)
            assert_same_tensors(tensors_in(checkpoint_folder(spread, path)), expected)
            digest = original.save_weights_for_sampler("a").result().adapter_digest
            sampled = Rollout([4], [5], [-1.0], adapter_digest=digest).to_datum()
            assert moved.forward([sampled], "cross_entropy").result().metrics["fresh_tokens:sum"] == 1
            assert moved.save_weights_for_sampler("a").result().adapter_digest == digest

            step(original)
            original.load_state_with_optimizer(copied(spread, lone, path)).result()
            assert_same_tensors(saved_tensors(lone, original), expected)
        exposition = httpx.get(f"http://127.0.0.1:{metrics_port}/metrics").text
        for work in ("save", "verify", "load"):
            assert f'samebits_transferred_bytes_total{{work="{work}"}}' in exposition


@pytest.mark.full
def test_a_checkpoint_is_whole_or_absent_whichever_rank_is_killed_while_it_is_saved(model):
    noise = random.Random(0)
    with Stack() as stack:
        server = stack.start("trainer", model, "--pp", 2, "--autosave-steps", 1000, *CPU)
        wait_for(server)
        patient = ServiceClient(server.address, retry_seconds=300)
        session_id = trained(server).session_id
        folder = checkpoint_folder(server, session_id)

        def kill(victim, earlier_files):
            seen = set()

            def is_time():
                seen.update(folder.glob("*/*/.*.partial"))
                return len(seen) > earlier_files and len(list(folder.glob("*/*/.*.partial"))) == 2

            until(is_time, pause=0.0005)
            victim.kill()

        for rank in (0, 1, 1, 0):
            session = ServiceClient(server.address, retry_seconds=0).get_training_client(session_id)
            session.resume()
            acknowledged = session.save_state("again", overwrite=True).result().step
            killer = threading.Thread(target=kill, args=(server.workers[rank], noise.randrange(8)))
            killer.start()
            with refused("UNAVAILABLE"):
                while True:
                    step(session)
                    acknowledged = session.save_state("again", overwrite=True).result().step
            killer.join()

            listed = patient.list_checkpoints(session_id)
            assert not any(folder.glob("*/*/.*.partial"))
            assert listed[-1].step in (acknowledged, acknowledged + 1)
            assert len(listed) == 2
            for checkpoint in listed:
                patient.create_training_client_from_state_with_optimizer(checkpoint.path).close()
