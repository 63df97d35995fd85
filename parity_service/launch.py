"""Starting the parity server: as one process, or with `--ranks` as one rank of a tensor-parallel model.

The supervisor or torchrun starts the ranks. Rank 0 runs the gRPC server, and the others follow its operations.
"""

import asyncio
import os
import tempfile
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

from parity_service.options import ParitySettings
from parity_service.replay.scorer import Scorer, replay_thread
from parity_service.service import ParityService
from samebits.distributed.lockstep import Lockstep, contiguous_groups
from samebits.kernels import select
from samebits.kernels.interface import Kernels
from samebits.parallel import tensor
from samebits.program import Program
from samebits.runtime.processes import exit_on_signals
from samebits.serving import rank_process
from samebits.serving.access import PerOwner, owner_folder
from samebits.serving.adapter_store import AdapterStore
from samebits.serving.model_service import ModelService
from samebits.serving.ranks import Message, Ranks, Tensors
from samebits.serving.server import Services, serve
from samebits.serving.shared_versions import share
from samebits_client.v1 import gate_pb2_grpc, parity_pb2_grpc


def _program(settings: ParitySettings, kernels: Kernels) -> Program:
    """Build the model, without its weights so far."""
    return Program(
        settings.model,
        kernels,
        head_only=settings.head_only,
        longest=settings.max_sequence_length,
        legacy_weights=settings.legacy_weights,
    )


async def _serve(settings: ParitySettings, scorer: Scorer, model_thread: Executor) -> None:
    """Run the gRPC server until it is stopped. Uploaded adapters last only as long as it does."""
    with tempfile.TemporaryDirectory(prefix="samebits-parity-") as folder:

        def new_store(owner: str) -> AdapterStore:
            return AdapterStore(owner_folder(Path(folder), owner), scorer.program, settings.keep_adapters)

        stores = PerOwner(new_store)
        # The generated stubs' types describe only a synchronous servicer.
        service: Any = ParityService(
            scorer,
            model_thread=model_thread,
            stores=stores,
            samplers=settings.clients(),
            token_budget=settings.token_budget,
        )
        services: Services = {
            "ParityService": partial(parity_pb2_grpc.add_ParityServiceServicer_to_server, service),
            "GateService": partial(gate_pb2_grpc.add_GateServiceServicer_to_server, service),
            "ModelService": ModelService(scorer.program, stores, max_adapter_mib=settings.max_adapter_mib).add_to,
        }
        await serve("parity service", settings, services)


def run_alone(settings: ParitySettings) -> None:
    """Serve from this one process."""
    program = _program(settings, select(settings.device, settings.accumulator)).load()
    program.kernels.warm_up()
    asyncio.run(_serve(settings, Scorer(program), replay_thread(program)))


async def _lead(settings: ParitySettings, ranks: Ranks[Scorer], heartbeat: Path | None) -> None:
    """Serve as rank 0, and have every rank take part in each of the scorer's operations."""

    def run_on_all_ranks(operation: str, tensors: Tensors, **arguments: Any) -> Tensors:
        replies = ranks.lead(operation, [Message(tensors, arguments)] * ranks.count)
        return replies[0]  # every rank has the whole result

    scorer = ranks.engine
    scorer.dispatch = run_on_all_ranks
    scorer.share = partial(share, ranks)
    async with rank_process.leading(ranks, heartbeat):
        await _serve(settings, scorer, ranks.thread)


def run_rank(settings: ParitySettings, rendezvous: str, heartbeat: Path | None) -> None:
    """Join the other ranks, load this rank's shard of the model, and then lead or follow."""
    is_leader = int(os.environ["RANK"]) == 0
    if is_leader:
        exit_on_signals()
    program = _program(settings, rank_process.own_kernels(settings))
    rank_process.join(program.kernels, rendezvous)

    lockstep = Lockstep()
    world_size = int(os.environ["WORLD_SIZE"])
    group = lockstep.group(contiguous_groups(world_size))
    tensor.shard(program.model, group, "--ranks")
    program.load(group)
    program.kernels.warm_up()

    scorer = Scorer(program, group)
    scorer.lockstep = lockstep
    ranks = Ranks(scorer, settings.hang_seconds)
    if is_leader:
        asyncio.run(_lead(settings, ranks, heartbeat))
    else:
        rank_process.follow(ranks, settings)


if __name__ == "__main__":
    rank_process.main(ParitySettings, run_rank)
