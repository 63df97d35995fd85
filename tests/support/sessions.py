"""Opens sessions on a running trainer, and reads what it holds for them."""

import shutil
import tempfile
import uuid
from pathlib import Path

import torch
from safetensors.torch import load_file

from samebits_client import AdamParams
from trainer_service.parameters.shards import read_values


def session_from(service, adapter_folder, **settings):
    """Return a new session that starts from this PEFT folder."""
    return service.create_lora_training_client(adapter_digest=service.upload_adapter(adapter_folder), **settings)


def logprobs_of(output):
    """Return an array for each datum of a `forward` or `forward_backward` call."""
    return [entry["logprobs"].to_numpy() for entry in output.loss_fn_outputs]


def state_folder(trainer):
    return trainer.log.parent / "state"


def checkpoint_folder(trainer, path):
    """Return the folder in which a trainer keeps the checkpoint with this `samebits://` path."""
    return state_folder(trainer) / "checkpoints" / path.removeprefix("samebits://")


def tensors_in(folder):
    """Return the whole tensors of a checkpoint's shards, read as the manual describes them."""
    by_first_row = {}
    for file in folder.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            key, _, rows = name.partition("[")
            pieces = by_first_row.setdefault(key, {})
            first_row = int(rows.partition(":")[0] or 0)
            assert first_row not in pieces, name
            pieces[first_row] = tensor
    return {
        key: torch.cat([pieces[row] for row in sorted(pieces)]) if len(pieces) > 1 else pieces[0]
        for key, pieces in by_first_row.items()
    }


async def state_of(session):
    """Return what a checkpoint would hold of a `Session` that runs in this process."""
    with tempfile.TemporaryDirectory() as folder:
        for file, checksum in (await session.transfers().save("a test", Path(folder))).items():
            file.rename(file.with_name(f"{checksum}.safetensors"))
        return {key: tensor.clone() for key, tensor in tensors_in(Path(folder)).items()}


def loaded_tensors(checkpoints, path):
    """Return the values that the trainer finds for each tensor of a checkpoint, flattened."""
    shards = checkpoints.stored(path, checkpoints.config_of(path)).shards
    return {key: read_values([piece.extent for piece in pieces]) for key, pieces in shards.pieces.items()}


def saved_tensors(trainer, session):
    """Return the session's weights and Adam's moments, as a new checkpoint stores them."""
    path = session.save_state(uuid.uuid4().hex).result().path
    return tensors_in(checkpoint_folder(trainer, path))


def gradients(trainer, session):
    """Return and clear the session's pending gradient. With beta1 = 0, a step leaves it in Adam's first moment."""
    session.optim_step(AdamParams(learning_rate=0, beta1=0)).result()
    saved = saved_tensors(trainer, session)
    return {key.removesuffix(".exp_avg"): moment for key, moment in saved.items() if key.endswith(".exp_avg")}


def copied(source, target, path):
    """Copy a checkpoint from one trainer to another, and return its path."""
    shutil.copytree(checkpoint_folder(source, path), checkpoint_folder(target, path))
    return path
