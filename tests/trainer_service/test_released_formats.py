"""State folders as a release wrote them still open. Their files are never written again: a new format adds its own."""

import asyncio
import json
import shutil

import pytest
from safetensors.torch import load_file

from samebits.kernels import select
from samebits.program import Program
from samebits.serving.adapter_store import AdapterStore
from samebits.testing.synthetic import write_checkpoint
from tests.support import tiny
from tests.support.assertions import assert_same_tensors
from tests.support.record import FOLDER
from tests.support.sessions import checkpoint_folder, loaded_tensors, saved_tensors, tensors_in
from tests.trainer_service.helpers import load_ranks, new_trainer, step_critic
from trainer_service.parameters.full_weights import SessionWeights
from trainer_service.parameters.lora import SessionLora
from trainer_service.sessions.checkpoints import Checkpoints
from trainer_service.sessions.manifests import Manifest
from trainer_service.sessions.paths import SAMPLER, TRAINING
from trainer_service.sessions.records import Call, NewSession

DENSE_STATE = FOLDER / "state.v1"
MIXTURE_STATE = FOLDER / "mixture-state.v1"
SHARDED_STATE = FOLDER / "mixture-state.v3"  # from a trainer with --ep 2
MIXTURE_MODEL = {
    **tiny.QWEN3,
    "model_type": "qwen3_moe",
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
}


def test_a_critics_state_folder_of_format_version_1_opens_whole(servers, service, model):
    (stored,) = (DENSE_STATE / "checkpoints").iterdir()
    shutil.copytree(stored, checkpoint_folder(servers.one, stored.name))
    critic = service.create_training_client_from_state_with_optimizer(f"samebits://{stored.name}/weights/two-steps")
    assert (critic.config.rank, critic.config.value_head, critic.config.frozen_module_patterns) == (1, True, ["k_proj"])
    assert_same_tensors(saved_tensors(servers.one, critic), load_file(*stored.glob("weights/*/*.safetensors")))

    digest = critic.save_weights_for_sampler().result().adapter_digest
    stored_export = service.create_sampling_client(f"samebits://{stored.name}/sampler_weights/two-steps")
    assert stored_export.adapter_digest == digest
    store = AdapterStore(DENSE_STATE / "adapters", Program(str(model), select("cpu")), keep=1)
    assert store.get(digest).rank == 1
    assert step_critic(critic)["step"] == 3


@pytest.mark.parametrize(("name", "masters_type"), [("lora", SessionLora), ("full", SessionWeights)])
def test_experts_checkpoints_and_exports_of_format_version_1_open_whole(tmp_path, name, masters_type):
    program = Program(str(write_checkpoint(tmp_path, MIXTURE_MODEL)), select("cpu"))
    checkpoints = Checkpoints(MIXTURE_STATE / "checkpoints", program)
    (saved,) = [entry for entry in checkpoints.entries(TRAINING) if entry.path.endswith(name)]
    (export,) = [entry for entry in checkpoints.entries(SAMPLER) if entry.path.endswith(name)]

    assert saved.step == export.step == 2
    (file,) = MIXTURE_STATE.glob(f"checkpoints/*/{TRAINING}/{name}/*.safetensors")
    tensors = load_file(file)
    assert_same_tensors(loaded_tensors(checkpoints, saved.path), {key: x.flatten() for key, x in tensors.items()})

    published = AdapterStore(MIXTURE_STATE / "adapters", program, keep=2).get(export.adapter_digest).tensors
    assert any(".experts." in key for key in published)
    assert_same_tensors(masters_type(saved.config, program, tensors).copies, published)


@pytest.mark.parametrize("name", ["varied", "all"])
def test_sharded_checkpoints_and_exports_of_version_2_open_whole(kernels_in_a_group, tmp_path, name):
    """The session "varied" has LoRA of several ranks, on routers too. "all" is a critic that trains every weight."""
    state = shutil.copytree(SHARDED_STATE, tmp_path / "state")
    ranks = load_ranks(write_checkpoint(tmp_path / "model", MIXTURE_MODEL), kernels_in_a_group)
    trainer = new_trainer(ranks, state)
    (folder,) = state.glob(f"checkpoints/*/{TRAINING}/{name}")
    assert json.loads((folder / "manifest.json").read_text())["version"] == 3

    async def reopen():
        saved, export = [entry for entry in await trainer.list_checkpoints() if entry.path.endswith(f"/{name}")]
        assert saved.step == export.step == 2
        assert saved.labels.session_metadata == export.labels.session_metadata == {"kind": name}
        session = await trainer.create_session(NewSession(checkpoint_path=saved.path, with_optimizer=True))
        call = Call(session_id=session.session_id)
        await trainer.save_state(call, "again")
        assert_same_tensors(
            tensors_in(state / "checkpoints" / call.session_id / TRAINING / "again"), tensors_in(folder)
        )
        assert trainer.adapter_store().get(export.adapter_digest).digest == export.adapter_digest
        assert (await trainer.publish(call)).adapter_digest == export.adapter_digest

    asyncio.run(reopen())


def test_an_autosaved_session_comes_back_with_its_name(kernels_in_a_group, tmp_path):
    state = shutil.copytree(SHARDED_STATE, tmp_path / "state")
    trainer = new_trainer(load_ranks(write_checkpoint(tmp_path / "model", MIXTURE_MODEL), kernels_in_a_group), state)
    (session,) = trainer.list_sessions()
    assert (session.interrupted, session.details.name, session.details.metadata) == (True, "varied", {"kind": "varied"})
    assert asyncio.run(trainer.resume_session(Call(session_id=session.session_id))).step == 2


@pytest.mark.parametrize(("state", "count"), [(MIXTURE_STATE, 4), (SHARDED_STATE, 5)], ids=["v1", "v2 and v3"])
def test_a_released_manifest_is_written_back_byte_for_byte(state, count):
    files = list(state.glob("checkpoints/*/*/*/manifest.json"))
    assert len(files) == count
    for file in files:
        data = file.read_bytes()
        assert Manifest.from_bytes(data, path=file.name).to_bytes() == data
