"""The life of one rank. The supervisor runs this module, and under torchrun the command calls `run`."""

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from grpc_health.v1 import health

from samebits.errors import InvalidInputError, PreconditionError, reported
from samebits.kernels import select
from samebits.logs import log_to_stderr
from samebits.processes import exit_on_signals
from samebits.program import Program
from samebits.serving.access import PerOwner, owner_folder
from samebits.serving.model_service import ModelService
from samebits.serving.server import check, serve, serve_health
from trainer_service.checkpoints import sweep
from trainer_service.engine import Engine
from trainer_service.ranks import Ranks
from trainer_service.samplers import Samplers
from trainer_service.sampling_service import SamplingService
from trainer_service.service import TrainerService
from trainer_service.settings import TrainerSettings
from trainer_service.supervisor import HANDOVER
from trainer_service.tenants import Tenant

_PING_SECONDS = 2


def _join(s: TrainerSettings, rendezvous: str) -> Ranks:
    env, device, teachers = os.environ, s.device, s.teachers
    if device in ("auto", "cuda") and torch.cuda.is_available():
        if (here := int(env.get("LOCAL_WORLD_SIZE", 1))) > torch.cuda.device_count():
            raise InvalidInputError(f"{here} ranks need as many GPUs, and this machine has {torch.cuda.device_count()}")
        device = f"cuda:{env.get('LOCAL_RANK', 0)}"
    program = Program(s.model, select(device, s.accumulator), longest=s.max_sequence_length)
    backend = "nccl" if program.kernels.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=rendezvous, rank=int(env["RANK"]), world_size=int(env["WORLD_SIZE"]))
    engine = Engine(program, teachers)
    engine.lockstep.start_watchdog(s.hang_seconds)
    return Ranks(engine)


@contextlib.contextmanager
def _state_folder(path: str) -> Iterator[Path]:
    """Held by one trainer at a time, which may therefore clear what a crash left half-written."""
    folder = Path(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise InvalidInputError(f"--state-dir {path} cannot be used: {error.strerror}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PreconditionError(f"another trainer is using --state-dir {path}") from None
        for owner in (folder, *folder.glob("owners/*")):
            sweep(owner)
        yield folder


async def _beat(heartbeat: Path | None) -> None:
    while heartbeat:
        with contextlib.suppress(OSError):
            heartbeat.touch()
        await asyncio.sleep(0.5)


async def _ping(ranks: Ranks) -> None:
    """Finds a lost rank before a caller does."""
    while ranks.count > 1:
        await asyncio.sleep(_PING_SECONDS)
        await ranks.all("ping")


async def _lead(ranks: Ranks, samplers: Samplers, s: TrainerSettings, folder: Path, heartbeat: Path | None) -> None:
    program = ranks.engine.program
    tenants = PerOwner(lambda owner: Tenant(owner_folder(folder, owner), ranks, s))
    services = {
        "TrainerService": TrainerService(ranks, samplers, tenants).add_to,
        "SamplingService": SamplingService(ranks, samplers, lambda: tenants().store, s.max_sequence_length).add_to,
        "ModelService": ModelService(program, lambda: tenants().store).add_to,
    }
    chores = [asyncio.create_task(chore) for chore in (_beat(heartbeat), _ping(ranks), samplers.watch())]
    await serve("trainer", s, services)
    for tenant in tenants:
        await tenant.autosave_all()
    for chore in chores:
        chore.cancel()
    await ranks.dismiss()


async def _answer_probes(s: TrainerSettings) -> None:
    server = await serve_health(s.host, s.health_port or 0, health.aio.HealthServicer())
    await server.wait_for_termination()


def run(s: TrainerSettings, rendezvous: str, heartbeat: Path | None) -> None:
    if int(os.environ["RANK"]):
        ranks = _join(s, rendezvous)
        for number in (signal.SIGINT, signal.SIGTERM):  # torchrun tells every rank, and rank 0 needs all to drain
            signal.signal(number, signal.SIG_IGN)
        if s.health_port and os.environ.get("LOCAL_RANK") == "0":
            threading.Thread(target=asyncio.run, args=(_answer_probes(s),), daemon=True).start()
        return ranks.follow()
    check(s)
    samplers = Samplers(s)
    exit_on_signals()
    with _state_folder(s.state_dir) as folder:
        return asyncio.run(_lead(_join(s, rendezvous), samplers, s, folder, heartbeat))


if __name__ == "__main__":
    fields, place, beat = json.loads(os.environ.pop(HANDOVER))
    log_to_stderr(fields["log_format"])
    with reported():
        run(TrainerSettings(**fields), place, Path(beat))
