"""Downloading a policy as a whole model, with the SDK and with the command."""

import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

from samebits.cli import app
from samebits.kernels import select
from samebits.program import Program
from samebits_client import AdamParams
from tests.support.assertions import refused
from tests.support.data import supervised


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
