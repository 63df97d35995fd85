"""Starting the ranks: by `--ranks` on one machine, or by torchrun. `python -m` this module is one such rank."""

import asyncio
import contextlib
import fcntl
import json
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from samebits.batch import TOKEN_BUDGETS
from samebits.errors import InvalidInputError, PreconditionError
from samebits.kernels import select
from samebits.processes import Child, exit_on_signals, log_to_stderr
from samebits.program import Program
from samebits.serving.adapter_store import AdapterStore
from samebits.serving.files import PARTIAL
from samebits.serving.model_service import ModelService
from samebits.serving.sampler_client import SamplerClient
from samebits.serving.server import check_port, serve
from trainer_service.checkpoints import Checkpoints
from trainer_service.engine import Engine
from trainer_service.ranks import Ranks
from trainer_service.samplers import Samplers
from trainer_service.sampling_service import SamplingService
from trainer_service.service import TrainerService
from trainer_service.settings import FrontSettings, RankSettings

_log = logging.getLogger(__name__)


def _program(settings: RankSettings, local_rank: int, local_ranks: int) -> Program:
    device = settings.device
    if device in ("auto", "cuda") and torch.cuda.is_available():
        if local_ranks > torch.cuda.device_count():
            raise InvalidInputError(
                f"{local_ranks} ranks need as many GPUs, and this machine has {torch.cuda.device_count()}"
            )
        device = f"cuda:{local_rank}"
    return Program(settings.model, select(device, settings.accumulator))


def _join(program: Program, settings: RankSettings, rank: int, count: int, rendezvous: str) -> Ranks:
    backend = "nccl" if program.kernels.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=rendezvous, rank=rank, world_size=count)
    return Ranks(Engine(program, settings.teachers))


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
        for leftover in (*folder.glob(f"adapters/.*{PARTIAL}"), *folder.glob(f"checkpoints/*/*/*/.*{PARTIAL}")):
            leftover.unlink()
        yield folder


def _serve(ranks: Ranks, front: FrontSettings, folder: Path, clients: list[SamplerClient]) -> None:
    program = ranks.engine.program
    saved = Checkpoints(folder / "checkpoints", program)
    store = AdapterStore(folder / "adapters", program, front.keep_adapters, saved.exported_digests)
    samplers = Samplers(clients, store, program.fingerprint)
    budget = front.token_budget or TOKEN_BUDGETS[program.kernels.device.type]
    services = {
        "TrainerService": TrainerService(ranks, samplers, store, saved, budget).add_to,
        "SamplingService": SamplingService(ranks, samplers, store).add_to,
        "ModelService": ModelService(program, store).add_to,
    }
    asyncio.run(serve("trainer", front.host, front.port, services))


def _watch(child: Child, rank: int, stopping: threading.Event) -> None:
    code = child.process.wait()
    if not stopping.is_set():
        _log.error("rank %d ended with code %d, so the trainer stops", rank, code)
        os._exit(1)


def run(settings: RankSettings, front: FrontSettings, count: int) -> None:
    """Be this process's rank. Without torchrun, that is rank 0, which starts the others."""
    env = os.environ
    launched = "TORCHELASTIC_RUN_ID" in env or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys()
    rank, count = (int(env["RANK"]), int(env["WORLD_SIZE"])) if launched else (0, count)
    place = (int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))) if launched else (0, count)
    if rank:
        return _join(_program(settings, *place), settings, rank, count, "env://").follow()
    check_port(front.host, front.port)
    clients = [SamplerClient(url, front.sampler_key, front.sampler_admin_key) for url in front.samplers]
    exit_on_signals()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(_state_folder(front.state_dir))
        program, rendezvous = _program(settings, *place), "env://"
        if not launched:
            # A file and the loopback interface: torch's default rendezvous listens on every interface.
            rendezvous = f"file://{stack.enter_context(tempfile.TemporaryDirectory(prefix='samebits-'))}/rendezvous"
            env.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
            stopping = threading.Event()
            for other in range(1, count):
                theirs = {**asdict(settings), "model": str(program.checkpoint.folder)}
                child = Child(["-m", "trainer_service.launch", json.dumps([theirs, other, count, rendezvous])])
                stack.callback(child.stop, 0)
                threading.Thread(target=_watch, args=(child, other, stopping), daemon=True).start()
            stack.callback(stopping.set)
        return _serve(_join(program, settings, rank, count, rendezvous), front, folder, clients)


def _follow(fields: dict[str, Any], rank: int, count: int, rendezvous: str) -> None:
    log_to_stderr()
    settings = RankSettings(**fields)
    _join(_program(settings, rank, count), settings, rank, count, rendezvous).follow()


if __name__ == "__main__":
    _follow(*json.loads(sys.argv[1]))
