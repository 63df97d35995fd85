"""What several of the trainer's test files share."""

import shlex
import sys
from contextlib import contextmanager
from dataclasses import fields

import numpy as np
import pytest
import torch
import torch.distributed as dist

from samebits.distributed.group import ALONE
from samebits.program import Program
from samebits.runtime.processes import free_port
from samebits.serving import rank_process
from samebits.serving.ranks import Ranks
from samebits_client import AdamParams, ServiceClient
from tests.support.critics import DATA
from tests.support.data import supervised
from tests.support.paths import SUPPORT
from tests.support.sessions import gradients
from trainer_service.parallel.groups import Groups
from trainer_service.sessions.samplers import Samplers
from trainer_service.sessions.trainer import Trainer
from trainer_service.settings import TrainerSettings
from trainer_service.worker.engine import Engine

ON_GPU = torch.cuda.is_available()
ROUNDING = 0.01 if ON_GPU else 1e-3  # A GPU's backward matmuls round by their shape.
ONE_RANK = Groups(**{field.name: ALONE for field in fields(Groups)})

LONG = supervised(1, 40)
SHORT = supervised(2, 7, weights=np.linspace(-1, 2, 7))  # One of its weights is 0, so six tokens count.


def flat(tensors):
    return torch.cat([tensors[key].flatten() for key in sorted(tensors)])


def gradient_of(server, session, *batches):
    """Run each batch as a call of its own, and return the session's whole gradient as one vector."""
    for batch in batches:
        session.forward_backward(batch, "cross_entropy").result()
    return flat(gradients(server, session))


def step_critic(critic):
    """Take a step that reaches both heads, and return its metrics."""
    critic.forward_backward(DATA, "value_loss")
    critic.forward_backward(DATA[:2], "cross_entropy")
    return critic.optim_step(AdamParams(1e-2, weight_decay=0.1)).result().metrics


def trained_critic(server, steps):
    client = ServiceClient(server.address)
    critic = client.create_lora_training_client(rank=3, seed=1, value_head=True, frozen_module_patterns=["k_proj"])
    for _ in range(steps):
        step_critic(critic)
    return critic


def load_ranks(model, kernels):
    layout = TrainerSettings(model=str(model), port=0, state_dir="").layout(ranks=1)
    engine = Engine(Program(str(model), kernels), layout, teachers={}, token_budget=None)
    return Ranks(engine, hang_seconds=3600)


def new_trainer(ranks, folder, **flags):
    """A trainer in the tests' own process. A second one on the same folder finds what a restarted one would."""
    settings = TrainerSettings(model=ranks.engine.program.name, port=0, state_dir=str(folder), **flags)
    return Trainer(ranks=ranks, samplers=Samplers(settings), settings=settings, folder=folder)


def _second_machine(hidden_folder):
    """Return Python's arguments that run the further ones with an empty folder mounted over this one."""
    script = f'mount -t tmpfs none {shlex.quote(str(hidden_folder))} && exec "$0" "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, sys.executable]
    return ["-c", f"import os, sys; os.execvp('unshare', {command!r} + sys.argv[1:])"]


def start_on_two_machines(stack, model, *flags, state):
    """Start a trainer with two ranks on each machine, and return the first machine. Only that one sees `state`."""
    torchrun = [str(SUPPORT / "torchrun.py"), "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]

    def start(node, prefix):
        command = [*prefix, *torchrun, f"--node-rank={node}", "-m", "--", "samebits.cli"]
        env = {"GLOO_SOCKET_IFNAME": "lo"}
        return stack.start("trainer", model, *flags, "--state-dir", state, command=command, env=env)

    first = start(node=0, prefix=[])
    start(node=1, prefix=_second_machine(state))
    return first


@contextmanager
def as_the_only_rank(kernels, folder):
    """Make the tests' own process a trainer's only rank."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", "0")
        patch.setenv("WORLD_SIZE", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        rank_process.join(kernels, f"file://{folder}/rendezvous")
        yield
        dist.destroy_process_group()
