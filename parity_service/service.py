"""ParityService, and the server that hosts it."""

import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from parity_service.replay import Replayer
from samebits.kernels import select
from samebits.program import Program
from samebits.serving.adapter_store import AdapterStore
from samebits.serving.model_service import ModelService
from samebits.serving.server import serve
from samebits_client import ReplayResult, Rollout
from samebits_client.v1 import parity_pb2 as pb
from samebits_client.v1 import parity_pb2_grpc


class ParityService:
    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        self._thread = ThreadPoolExecutor(1, "replay", select, (replayer.program.kernels.device,))

    def add_to(self: Any, server: Any) -> None:
        parity_pb2_grpc.add_ParityServiceServicer_to_server(self, server)

    def _replay(self, request: pb.ReplayRequest) -> pb.ReplayResponse:
        adapter = request.adapter_digest if request.HasField("adapter_digest") else None
        results = self._replayer.replay([Rollout.from_proto(r) for r in request.rollouts], adapter, request.accumulator)
        return pb.ReplayResponse(
            verdict=ReplayResult(results).verdict.to_proto(),
            rollouts=[
                pb.Replayed(
                    logprobs=r.logprobs,
                    verdict=r.verdict.to_proto(),
                    fingerprint=r.fingerprint.to_proto(),
                    adapter_digest=r.adapter_digest,
                )
                for r in results
            ],
        )

    async def Replay(self, request: pb.ReplayRequest, context: object) -> pb.ReplayResponse:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._replay, request)


def run(program: Program, host: str, port: int, token_budget: int | None, keep_adapters: int) -> None:
    with tempfile.TemporaryDirectory(prefix="samebits-parity-") as folder:
        store = AdapterStore(Path(folder), program, keep_adapters)
        services = {
            "ParityService": ParityService(Replayer(program, store.get, token_budget)).add_to,
            "ModelService": ModelService(program, store).add_to,
        }
        asyncio.run(serve("parity service", host, port, services))
