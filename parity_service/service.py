"""ParityService and GateService, and the server that hosts them."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from parity_service.gate.run import Gate
from parity_service.replay import Replayer
from samebits.errors import InvalidInputError, PreconditionError
from samebits.kernels import select
from samebits.program import Program
from samebits.serving.adapter_store import AdapterStore
from samebits.serving.model_service import ModelService
from samebits.serving.sampler_client import SamplerClient
from samebits.serving.server import serve
from samebits_client import ReplayResult, Rollout
from samebits_client.v1 import gate_pb2, gate_pb2_grpc, parity_pb2_grpc
from samebits_client.v1 import parity_pb2 as pb


def _rollout(index: int, message: Any) -> Rollout:
    try:
        return Rollout.from_proto(message)
    except ValueError as error:
        raise InvalidInputError(f"rollout {index}: {error}") from error


class ParityService:
    def __init__(self, replayer: Replayer, store: AdapterStore, samplers: Sequence[SamplerClient]) -> None:
        self._replayer, self._store = replayer, store
        self._samplers = {sampler.url: sampler for sampler in samplers}
        self._gating = {url: asyncio.Lock() for url in self._samplers}  # two runs would disturb each other's probes
        self._thread = ThreadPoolExecutor(1, "replay", select, (replayer.program.kernels.device,))

    def _replay(self, request: pb.ReplayRequest) -> pb.ReplayResponse:
        adapter = request.adapter_digest if request.HasField("adapter_digest") else None
        rollouts = [_rollout(*pair) for pair in enumerate(request.rollouts)]
        results = self._replayer.replay(rollouts, adapter, request.accumulator, request.head_only)
        return pb.ReplayResponse(
            verdict=ReplayResult(results).verdict.to_proto(), rollouts=[r.to_proto() for r in results]
        )

    async def Replay(self, request: pb.ReplayRequest, context: object) -> pb.ReplayResponse:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._replay, request)

    async def Gate(self, request: gate_pb2.GateRequest, context: object) -> AsyncIterator[gate_pb2.GateResponse]:
        urls = [SamplerClient.normal_url(request.sampler_url)] if request.sampler_url else list(self._samplers)
        if len(urls) != 1 or urls[0] not in self._samplers:
            known = ", ".join(sampler.public_url for sampler in self._samplers.values()) or "it has none"
            raise PreconditionError(f"sampler_url must be one of this server's --sampler URLs: {known}")
        own = self._samplers[urls[0]]
        client = SamplerClient(own.url, own.key, request.admin_key or own.admin_key)
        try:
            async with self._gating[own.url]:
                async for event in Gate(self._replayer.program, self._store.get, self._thread, request).run(client):
                    yield event
        finally:
            await client.close()


def run(
    program: Program,
    host: str,
    port: int,
    samplers: Sequence[SamplerClient],
    token_budget: int | None,
    keep_adapters: int,
) -> None:
    with tempfile.TemporaryDirectory(prefix="samebits-parity-") as folder:
        store = AdapterStore(Path(folder), program, keep_adapters)
        service: Any = ParityService(Replayer(program, store.get, token_budget), store, samplers)
        services = {
            "ParityService": lambda server: parity_pb2_grpc.add_ParityServiceServicer_to_server(service, server),
            "GateService": lambda server: gate_pb2_grpc.add_GateServiceServicer_to_server(service, server),
            "ModelService": ModelService(program, store).add_to,
        }
        asyncio.run(serve("parity service", host, port, services))
