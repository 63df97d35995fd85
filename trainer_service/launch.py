"""The process of one trainer rank. Rank 0 serves the calls, and the other ranks do what it asks.

The supervisor runs this module once for each rank. Under torchrun, the command calls `run` itself.
"""

import asyncio
import os
from pathlib import Path

from samebits.program import Program
from samebits.runtime.processes import exit_on_signals
from samebits.serving import rank_process, server
from samebits.serving.model_service import ModelService
from samebits.serving.ranks import Ranks
from trainer_service.rpc.sampling import SamplingService
from trainer_service.rpc.trainer import TrainerService
from trainer_service.sessions import state_folder
from trainer_service.sessions.samplers import Samplers
from trainer_service.sessions.trainer import Trainer
from trainer_service.sessions.warm_up import warm_up
from trainer_service.settings import TrainerSettings
from trainer_service.worker.engine import Engine


def _join_ranks(settings: TrainerSettings, rendezvous: str) -> Ranks[Engine]:
    """Join the process group, and load this rank's part of the model."""
    teachers = settings.teachers  # A malformed flag is refused before the slow work begins.
    program = Program(
        settings.model,
        rank_process.own_kernels(settings),
        longest=settings.max_sequence_length,
        legacy_weights=settings.legacy_weights,
    )
    rank_process.join(program.kernels, rendezvous)
    layout = settings.layout(int(os.environ["WORLD_SIZE"]))
    engine = Engine(program, layout, teachers=teachers, token_budget=settings.token_budget)
    return Ranks(engine, settings.hang_seconds)


async def _serve(trainer: Trainer, ranks: Ranks[Engine], settings: TrainerSettings, heartbeat: Path | None) -> None:
    """Serve gRPC, and Tinker's API if it is asked for, until a signal stops the server."""
    model_service = ModelService(trainer.program, trainer.adapter_store, max_adapter_mib=settings.max_adapter_mib)
    services = {
        "TrainerService": TrainerService(trainer).add_to,
        "SamplingService": SamplingService(trainer).add_to,
        "ModelService": model_service.add_to,
    }
    tinker_server = None
    if settings.tinker_port:
        from trainer_service.tinker_api.server import TinkerServer  # FastAPI takes a while to import.

        tinker_server = TinkerServer(trainer, settings, port=settings.tinker_port)
    async with rank_process.leading(ranks, heartbeat), trainer.running():
        await warm_up(ranks)
        await server.serve("trainer", settings, services, front_end=tinker_server)


def run(settings: TrainerSettings, rendezvous: str, heartbeat: Path | None) -> None:
    """Be the rank that the environment names. Rank 0 touches `heartbeat` to show the supervisor that it is alive."""
    if int(os.environ["RANK"]) != 0:
        rank_process.follow(_join_ranks(settings, rendezvous), settings)
        return

    # Bad settings are refused before the model loads.
    server.check(settings, settings.tinker_port)
    samplers = Samplers(settings)
    exit_on_signals()
    with state_folder.locked(settings.state_dir) as folder:
        ranks = _join_ranks(settings, rendezvous)
        trainer = Trainer(ranks=ranks, samplers=samplers, settings=settings, folder=folder)
        asyncio.run(_serve(trainer, ranks=ranks, settings=settings, heartbeat=heartbeat))


if __name__ == "__main__":
    rank_process.main(TrainerSettings, run)
