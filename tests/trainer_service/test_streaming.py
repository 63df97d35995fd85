"""Adapters and full weights move a buffer at a time: out of the ranks, through uploads, and back to the ranks."""

import asyncio
import errno

import httpx
import pytest

from samebits.adapters import Adapter
from samebits.adapters.full_weights import FullWeights
from samebits.errors import ExhaustedError, InvalidInputError
from samebits.runtime.processes import free_port
from samebits.serving import growing_file, uploads
from samebits.serving.growing_file import GrowingFile
from samebits.testing.stack import Stack, wait_for
from samebits.testing.synthetic import write_checkpoint
from samebits_client import AdamParams, ModelInput, ParityClient, Rollout, ServiceClient
from samebits_client.adapter_files import CONFIG_FILE, WEIGHTS_FILE
from samebits_client.v1.types_pb2 import FileChunk
from tests.support import tiny
from tests.support.assertions import assert_same_logprobs, refused
from tests.support.data import supervised, tokens
from tests.support.processes import CPU
from tests.support.quantising import write_published
from tests.trainer_service.helpers import load_ranks, new_trainer, start_on_two_machines
from trainer_service.parameters import exports
from trainer_service.sessions import transfers
from trainer_service.sessions.records import Call, Datum, NewSession, SessionSettings, Work

SEQUENCE = tokens(0, 12)
SUPERVISED = Work(data=[Datum(input_tokens=SEQUENCE[:-1], target_tokens=SEQUENCE[1:])], loss_fn="cross_entropy")
MIXTURE = {**tiny.QWEN3, **tiny.MIXTURE, "model_type": "qwen3_moe"}
SMALL_BUFFER_VALUES = 20_000


@pytest.fixture(scope="module")
def glm(tmp_path_factory, kernels_in_a_group):
    """It has experts, and tensors in FP8, bf16 and float32."""
    return load_ranks(write_published(tmp_path_factory.mktemp("glm"), tiny.GLM), kernels_in_a_group)


def held_whole(ranks):
    """The only session's weights, taken straight from the rank."""
    (shard,) = ranks.engine._sessions.values()
    config = shard.masters.config
    copies = {key: tensor.cpu() for key, tensor in shard.masters.copies.items()}
    if config.components:
        return FullWeights.from_tensors(copies, config.components, ranks.engine.program)
    modules = [key.removesuffix(".lora_A") for key in copies if key.endswith(".lora_A")]
    pairs = {module: (copies[f"{module}.lora_A"], copies[f"{module}.lora_B"]) for module in modules}
    return Adapter(config.rank, config.alpha, pairs)


@pytest.mark.parametrize("settings", [{"rank": 8}, {"components": ["all"]}], ids=["lora", "all"])
def test_small_buffers_carry_the_very_weights_out_and_back(glm, tmp_path, monkeypatch, settings):
    monkeypatch.setattr(exports, "BUFFER_VALUES", SMALL_BUFFER_VALUES)
    monkeypatch.setattr(transfers, "BUFFER_BYTES", 4 * SMALL_BUFFER_VALUES + 4)  # so that spans end inside rows
    buffer_sizes = []
    file_values = exports.file_values

    def counted(*arguments):
        values = file_values(*arguments)
        buffer_sizes.append(sum(tensor.numel() for tensor in values.values()))
        return values

    monkeypatch.setattr(exports, "file_values", counted)
    trainer = new_trainer(glm, tmp_path)
    chosen = SessionSettings(seed=0, **settings)

    async def scenario():
        call = Call(session_id=(await trainer.create_session(NewSession(settings=chosen))).session_id)
        await trainer.forward_backward(call, SUPERVISED)
        await trainer.optim_step(call, AdamParams(learning_rate=1e-2))
        digest = (await trainer.publish(call)).adapter_digest
        assert digest == held_whole(glm).digest
        expected = (await trainer.forward(call, SUPERVISED)).outputs[0].logprobs
        await trainer.close_session(call)

        stored = trainer.adapter_store().get(digest)
        assert (tmp_path / "adapters" / f"{digest}.safetensors").read_bytes() == stored.to_bytes(trainer.program.name)
        assert_same_logprobs((await trainer.compute_logprobs(SEQUENCE, adapter_digest=digest)).logprobs, expected)
        again = await trainer.create_session(NewSession(settings=chosen, adapter_digest=digest))
        assert held_whole(glm).digest == digest
        await trainer.close_session(Call(session_id=again.session_id))

    asyncio.run(scenario())
    assert len(buffer_sizes) > 2
    assert max(buffer_sizes) < 0.5 * sum(buffer_sizes)


def test_a_disk_that_fills_during_a_publish_keeps_nothing_and_the_next_one_serves(
    model, kernels_in_a_group, servers, tmp_path, monkeypatch
):
    monkeypatch.setattr(exports, "BUFFER_VALUES", 2000)
    trainer = new_trainer(load_ranks(model, kernels_in_a_group), tmp_path, sampler=[servers.sampler.url])
    append = growing_file.append

    def onto_a_small_disk(path, parts):
        if path.stat().st_size > 10_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(path, parts)

    async def scenario():
        session = await trainer.create_session(NewSession(settings=SessionSettings(rank=6, seed=77)))
        call = Call(session_id=session.session_id)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(growing_file, "append", onto_a_small_disk)
            await trainer.publish(call, "lost")
        assert not list((tmp_path / "adapters").iterdir())
        assert await trainer.list_checkpoints() == []
        return (await trainer.publish(call, "lost")).adapter_digest

    digest = asyncio.run(scenario())
    assert httpx.head(f"{servers.sampler.url}/samebits/adapters/{digest}").is_success


def test_a_growing_file_is_read_before_it_is_whole_and_waits_for_no_reader(tmp_path):
    (tmp_path / "file").touch()
    file = GrowingFile(tmp_path / "file", size=6)

    async def scenario():
        early = file.read()
        seen = []

        async def batches():
            yield [memoryview(b"ab"), memoryview(b"c")]
            seen.append(await anext(early))
            yield [memoryview(b"def")]

        await file.write(batches())
        return seen + [chunk async for chunk in early], [chunk async for chunk in file.read()]

    assert asyncio.run(scenario()) == ([b"abc", b"def"], [b"abcdef"])


def received(file, chunks, max_mib=100):
    async def stream():
        for name, data in chunks:
            yield FileChunk(name=name, data=data)

    file.touch()
    return asyncio.run(uploads.receive(stream(), file, max_mib=max_mib))


def test_an_uploads_files_may_be_interleaved_and_its_weights_reach_the_disk_on_the_way(tmp_path):
    file = tmp_path / "weights"
    mib = [bytes([index]) * 2**20 for index in range(20)]

    def chunks():
        yield CONFIG_FILE, b"{"
        yield from ((WEIGHTS_FILE, data) for data in mib)
        assert file.stat().st_size >= 2**24
        yield CONFIG_FILE, b"}"

    assert received(file, chunks()) == b"{}"
    assert file.read_bytes() == b"".join(mib)


@pytest.mark.parametrize(
    ("name", "data", "error", "reason"),
    [
        (WEIGHTS_FILE, bytes(2**20), ExhaustedError, r"limit of 100 MiB \(--max-adapter-mib\)"),
        (CONFIG_FILE, bytes(2**20), ExhaustedError, "adapter_config.json is over the limit of 64 MiB"),
        ("adapter_model.bin", b"", InvalidInputError, "not .'adapter_model.bin'"),
    ],
    ids=["weights", "config", "another file"],
)
def test_an_endless_upload_is_refused(tmp_path, name, data, error, reason):
    with pytest.raises(error, match=reason):
        received(tmp_path / "weights", iter(lambda: (name, data), None))


def test_a_refused_upload_or_download_leaves_no_file(servers, service, adapters, tmp_path):
    (tmp_path / CONFIG_FILE).write_bytes((adapters["all"] / CONFIG_FILE).read_bytes())
    (tmp_path / WEIGHTS_FILE).write_bytes(b"")
    with refused("INVALID_ARGUMENT", "not a safetensors file"):
        service.upload_adapter(tmp_path)
    assert not list(servers.one.log.parent.glob("state/adapters/.*"))
    with refused("NOT_FOUND"):
        service.download_adapter("0" * 32, tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


@pytest.mark.full
def test_versions_of_several_buffers_move_between_machines_that_share_no_folder(tmp_path):
    """Seven experts lie on two ranks, and each layer's gate_up_proj is larger than a buffer."""
    model = write_checkpoint(tmp_path / "model", {**MIXTURE, "moe_intermediate_size": 20_000})
    state = tmp_path / "state"
    state.mkdir()
    metrics_port = free_port()
    flags = ["--pp", 2, "--ep", 2, "--metrics-port", metrics_port, *CPU]
    with Stack() as stack:
        spread = start_on_two_machines(stack, model, *flags, state=state)
        parity_server = stack.start("parity", model, "--ranks", 2, "--max-adapter-mib", 200, *CPU)
        wait_for(spread, parity_server)
        service = ServiceClient(spread.address)
        parity = ParityClient(parity_server.address)
        datum = supervised(0, 12)
        sequence = [*datum.model_input.to_ints(), datum.loss_fn_inputs["target_tokens"].tolist()[-1]]

        kinds = [(service.create_lora_training_client, {"rank": 32}), (service.create_full_training_client, {})]
        for create, settings in kinds:
            session = create(**settings)
            session.forward_backward([datum], "cross_entropy")
            session.optim_step(AdamParams(1e-3))
            expected = session.forward([datum], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist()
            sampling = session.save_weights_and_get_sampling_client()
            digest = sampling.adapter_digest
            session.close()
            assert_same_logprobs(sampling.compute_logprobs(ModelInput.from_ints(sequence)).result()[1:], expected)

            assert parity.upload_adapter(sampling.download(tmp_path / digest)) == digest
            replayed = parity.replay([Rollout(sequence[:1], sequence[1:])], digest).result()
            assert_same_logprobs(replayed.rollouts[0].logprobs, expected)

            again = create(adapter_digest=digest)
            assert again.save_weights_and_get_sampling_client().adapter_digest == digest
            again.close()

        exposition = httpx.get(f"http://127.0.0.1:{metrics_port}/metrics").text
        for work in ("publish", "relay"):
            assert f'samebits_transferred_bytes_total{{work="{work}"}}' in exposition
        with (tmp_path / digest / WEIGHTS_FILE).open("ab") as weights:
            weights.truncate(201 * 2**20)
        with refused("RESOURCE_EXHAUSTED", "200 MiB (--max-adapter-mib)"):
            parity.upload_adapter(tmp_path / digest)
