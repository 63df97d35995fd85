"""Downloading a policy as a whole model, with the SDK and with the command."""

import os
import shutil
import time

import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

from samebits.cli import app
from samebits.kernels import select
from samebits.program import Program
from samebits_client import AdamParams
from samebits_client.v1 import model_pb2, model_pb2_grpc
from tests.support.assertions import refused
from tests.support.data import supervised
from tests.support.processes import until


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_sdk_and_the_command_write_the_same_untied_model(service, tmp_path):
    session = service.create_lora_training_client(rank=2)
    session.forward_backward([supervised(0, 20)], "cross_entropy")
    session.optim_step(AdamParams(1e-2))
    export = session.save_weights_for_sampler("whole").result()
    session.close()

    folder = service.create_sampling_client(export.path).download_model(tmp_path / "sdk", max_shard_bytes=10**5)
    program = Program(str(folder), select("cpu"))
    assert not program.checkpoint.config.tie_word_embeddings
    assert program.weights_digest != service.get_model_info().fingerprint.weights_digest
    assert AutoTokenizer.from_pretrained(folder).get_vocab() == service.get_tokenizer().get_vocab()

    flags = ["--trainer", service.address, "--export", export.path, "--max-shard-bytes", "100000"]
    result = CliRunner().invoke(app, ["download-model", str(tmp_path / "command"), *flags])
    assert result.exit_code == 0, result.output
    assert contents(tmp_path / "command") == contents(folder)


def test_a_failed_download_leaves_nothing_and_overwrites_nothing(service, tmp_path):
    with refused("NOT_FOUND", "there is no adapter"):
        service.download_model("0" * 32, tmp_path)
    assert contents(tmp_path) == {}

    (tmp_path / "model.safetensors").write_bytes(b"mine")
    with pytest.raises(FileExistsError, match="not empty"):
        service.create_sampling_client().download_model(tmp_path)
    assert contents(tmp_path) == {"model.safetensors": b"mine"}


def test_what_a_killed_download_left_does_not_block_the_next_and_is_removed(service, adapters, tmp_path):
    def leave(name, age_seconds):
        partial = tmp_path / name / f".samebits-partial-{age_seconds}"
        partial.mkdir(parents=True)
        (partial / "weights").write_bytes(b"half")
        for path in (partial / "weights", partial):
            os.utime(path, (time.time() - age_seconds,) * 2)
        return partial

    killed = leave("model", age_seconds=0)
    assert (service.download_model("", tmp_path / "model") / "config.json").exists()
    assert not killed.exists()

    abandoned = leave("adapter", age_seconds=3600)
    running = leave("adapter", age_seconds=0)
    service.download_adapter(service.upload_adapter(adapters["mlp"]), tmp_path / "adapter")
    assert (abandoned.exists(), running.exists()) == (False, True)


def test_a_download_that_its_caller_leaves_is_logged_as_cancelled(servers, service):
    session = service.create_lora_training_client(rank=1024)
    request = model_pb2.DownloadAdapterRequest(
        adapter_digest=session.save_weights_for_sampler().result().adapter_digest
    )
    session.close()
    earlier = len(servers.one.log.read_text())
    for _ in range(8):
        call = model_pb2_grpc.ModelServiceStub(service.channel).DownloadAdapter(request)
        next(call), next(call), next(call)
        call.cancel()
    until(lambda: servers.one.log.read_text()[earlier:].count('method="DownloadAdapter"') == 8)
    assert "INTERNAL" not in servers.one.log.read_text()[earlier:]


def test_slips_with_adapters_name_their_remedy(service, adapters, tmp_path):
    with refused("INVALID_ARGUMENT", "the base model has no adapter", "download_model"):
        service.create_sampling_client().download(tmp_path)
    shutil.copy(adapters["mlp"] / "adapter_config.json", tmp_path)
    (tmp_path / "adapter_model.bin").touch()
    with pytest.raises(FileNotFoundError, match="safe_serialization=True"):
        service.upload_adapter(tmp_path)
