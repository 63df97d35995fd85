"""What is damaged, foreign or unwritable in the state folder is refused with the right status."""

import errno
import json
import os

import numpy as np
import pytest

from samebits.errors import DamagedError, ExhaustedError, PreconditionError, explained
from samebits.testing.stack import wait_for
from samebits.testing.synthetic import write_adapter, write_checkpoint
from samebits_client import ModelInput, SamplingParams, ServiceClient
from tests.support import tiny
from tests.support.assertions import refused
from tests.support.checkpoints import flip
from tests.support.critics import values_of
from tests.support.sessions import checkpoint_folder, copied
from tests.trainer_service.helpers import step_critic, trained_critic


def test_a_checkpoint_that_holds_other_files_is_overwritten_and_deleted(servers, service):
    critic = trained_critic(servers.one, steps=0)
    path = critic.save_state("a").result().path
    folder = checkpoint_folder(servers.one, path)
    (folder / ".ipynb_checkpoints").mkdir()
    step_critic(critic)
    assert critic.save_state("a", overwrite=True).result().step == 1
    assert len(list(folder.glob("*.safetensors"))) == 1
    assert critic.load_state_with_optimizer(path).result().session.step == 1

    (folder / "manifest.json").unlink()
    (folder / "manifest.json").mkdir()
    assert [each.damaged for each in service.list_checkpoints(critic.session_id)] == [True]
    service.delete_checkpoint(path)
    assert not folder.exists()


def test_a_state_folder_that_cannot_be_written_is_a_failed_precondition(servers):
    """A file in a folder's place stops root too, which permissions do not."""
    critic = trained_critic(servers.one, steps=0)
    blocker = checkpoint_folder(servers.one, critic.session_id)
    blocker.parent.mkdir(exist_ok=True)
    blocker.touch()
    for save in (critic.save_state, critic.save_weights_for_sampler):
        with refused("FAILED_PRECONDITION", "cannot use", critic.session_id, "Not a directory"):
            save("a").result()
    blocker.unlink()
    assert critic.save_state("a").result().step == 0


@pytest.mark.parametrize(
    ("number", "kind"),
    [
        (errno.EACCES, PreconditionError),
        (errno.EROFS, PreconditionError),
        (errno.EIO, DamagedError),
        (errno.ENOSPC, ExhaustedError),
        (errno.EMFILE, ExhaustedError),
    ],
)
def test_an_error_of_the_file_system_has_a_status_and_its_cause(number, kind):
    error = explained(OSError(number, os.strerror(number), "state"))
    assert type(error) is kind
    assert os.strerror(number) in str(error)


@pytest.mark.parametrize(
    "damage",
    [flip, lambda file: file.write_bytes(b"short"), lambda file: file.unlink()],
    ids=["flipped", "cut", "gone"],
)
def test_a_damaged_stored_adapter_is_data_loss_in_every_call(servers, service, model, tmp_path, damage):
    digest = service.upload_adapter(write_adapter(tmp_path / "adapter", model, 2, seed=77))
    damage(servers.one.log.parent / "state" / "adapters" / f"{digest}.safetensors")
    sampler = service.create_sampling_client(adapter_digest=digest)
    prompt = ModelInput.from_ints([4, 5])
    with refused("DATA_LOSS", digest):
        sampler.sample(prompt, 1, SamplingParams(max_tokens=1)).result()
    with refused("DATA_LOSS", digest):
        sampler.compute_logprobs(prompt).result()
    with refused("DATA_LOSS", digest):
        sampler.download(tmp_path / "copy")
    with refused("DATA_LOSS", digest):
        service.create_lora_training_client(adapter_digest=digest)


def edit_manifest(folder, **fields):
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | fields))


@pytest.mark.parametrize(
    ("damage", "code", "phrase"),
    [
        (lambda folder: flip(*folder.glob("*.safetensors")), "DATA_LOSS", "tensors fail their checksum"),
        (lambda folder: next(folder.glob("*.safetensors")).unlink(), "DATA_LOSS", "tensors are missing"),
        (lambda folder: edit_manifest(folder, step=7), "DATA_LOSS", "manifest fails its checksum"),
        (lambda folder: (folder / "manifest.json").write_text('{"version": 1'), "DATA_LOSS", "cannot be read"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "DATA_LOSS", "cannot be read"),
        (lambda folder: edit_manifest(folder, version=4), "FAILED_PRECONDITION", "format version 4"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_the_session_is_kept(servers, service, damage, code, phrase):
    critic = trained_critic(servers.one, steps=1)
    path = critic.save_state("victim").result().path
    step_critic(critic)
    before = values_of(critic)
    damage(checkpoint_folder(servers.one, path))
    with refused(code, path, phrase):
        critic.load_state(path).result()
    assert np.array_equal(values_of(critic), before)
    assert [each.path for each in service.list_checkpoints(critic.session_id)] == [path]
    service.delete_checkpoint(path)


def test_another_base_model_refuses_the_checkpoint_and_the_sampler(stack, servers, model):
    other_model = write_checkpoint(stack.folder / "other", tiny.QWEN3, seed=5)
    other = stack.start("trainer", other_model, "--sampler", servers.sampler.url)
    path = trained_critic(servers.one, steps=0).save_state("foreign").result().path
    wait_for(other)
    client = ServiceClient(other.address)
    with refused("FAILED_PRECONDITION", "another base model", str(model)):
        client.create_training_client_from_state(copied(servers.one, other, path))
    with refused("FAILED_PRECONDITION", "program mismatch", "weights_digest"):
        client.create_sampling_client().sample(ModelInput.from_ints([4] * 2290)).result()
    with refused("NOT_FOUND", "no tokenizer"):
        client.get_tokenizer()
    other.child.stop()
