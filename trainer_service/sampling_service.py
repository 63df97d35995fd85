"""SamplingService."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from samebits.errors import InvalidInputError
from samebits.hub import has_tokenizer
from samebits.kernels.rules import HASH_STEP
from samebits.serving import checks, telemetry
from samebits.serving.adapter_store import AdapterStore
from samebits.serving.sampler_client import Request
from samebits_client import SamplingParams
from samebits_client.v1 import sampling_pb2 as pb
from samebits_client.v1 import sampling_pb2_grpc
from trainer_service.ranks import Message, Ranks
from trainer_service.samplers import Samplers

MAX_SAMPLES = 1024


def _seed_of(sample: int, seed: int | None) -> int | None:
    """Far from the small seeds that users count up by hand. The first sample keeps the given one."""
    return None if seed is None else (seed + sample * HASH_STEP + 2**63) % 2**64 - 2**63


class SamplingService:
    def __init__(
        self, ranks: Ranks, samplers: Samplers, store: Callable[[], AdapterStore], longest: int | None
    ) -> None:
        """`store` gives the caller's. `longest` is a limit on sequences that the samplers do not know."""
        self._ranks, self._samplers, self._store, self._program = ranks, samplers, store, ranks.engine.program
        self._adapter, self._capped = lru_cache(2)(AdapterStore.get), longest is not None
        self._throughput = telemetry.Throughput("sample")

    def add_to(self: Any, server: Any) -> None:
        sampling_pb2_grpc.add_SamplingServiceServicer_to_server(self, server)

    def _parameters(self, request: pb.SampleRequest) -> SamplingParams:
        model, given = self._program.model, len(request.prompt_ids)
        checks.length("prompt_ids", given, 1, model.context_length - 1)
        for field in ("prompt_ids", "stop_token_ids"):
            checks.token_ids(field, getattr(request, field), model.vocabulary)
        if not 0 < request.num_samples <= MAX_SAMPLES:
            raise InvalidInputError(f"num_samples must be from 1 to {MAX_SAMPLES}, not {request.num_samples}")
        limit = request.max_tokens if request.HasField("max_tokens") else None
        if limit is not None and not 0 < limit <= model.context_length - given:
            raise InvalidInputError(
                f"max_tokens must be from 1 to the {model.context_length - given} left in the context, not {limit}"
            )
        if "" in request.stop_strings:
            raise InvalidInputError("stop_strings holds an empty string")
        if request.stop_strings and not has_tokenizer(self._program.checkpoint.folder):
            raise InvalidInputError("stop_strings need a tokenizer, and this model has none")
        params = SamplingParams.from_proto(request.sampling, request.seed if request.HasField("seed") else None)
        checks.sampling(params)
        stop: list[str | int] = [*request.stop_strings, *request.stop_token_ids]
        return replace(
            params,
            max_tokens=limit or (model.context_length - given if self._capped else None),
            stop=stop,
            ignore_eos=request.ignore_eos,
            record_kept_sets=request.record_kept_sets,
        )

    async def Sample(self, request: pb.SampleRequest, context: object) -> pb.SampleResponse:
        params = self._parameters(request)
        store, adapter = self._store(), request.adapter_digest
        if adapter:
            store.use(adapter)
        requests = [
            Request(
                request.prompt_ids,
                replace(params, seed=_seed_of(i, params.seed)),
                adapter,
                request.include_prompt_logprobs and i == 0,
            )
            for i in range(request.num_samples)
        ]
        results = await self._samplers.generate(requests, store.read, self._program.fingerprint)
        self._throughput.add(sum(len(result.rollout.tokens) for result in results))
        return pb.SampleResponse(
            rollouts=[result.rollout.to_proto() for result in results],
            prompt_logprobs=results[0].prompt_logprobs,
            cached_tokens=sum(result.meta["cached_tokens"] for result in results),
        )

    async def ComputeLogprobs(self, request: pb.ComputeLogprobsRequest, context: object) -> pb.ComputeLogprobsResponse:
        model, adapter = self._program.model, None
        checks.length("tokens", len(request.tokens), 2, model.context_length + 1)
        tokens = torch.from_numpy(checks.token_ids("tokens", request.tokens, model.vocabulary))
        if request.adapter_digest:
            self._store().use(request.adapter_digest)
            adapter = await asyncio.to_thread(self._adapter, self._store(), request.adapter_digest)
        # Rank 0 scores; the others only lend their shards of the weights.
        others = [Message({"tokens": tokens[:2]})] * (self._ranks.count - 1)
        reply = (await self._ranks.each("score", [Message({"tokens": tokens}, {"adapter": adapter}), *others]))[0]
        response = pb.ComputeLogprobsResponse(logprobs=reply["logprobs"].tolist())
        if request.include_hidden_states:
            response.hidden_states.width = model.hidden_size
            response.hidden_states.bfloat16 = reply["hidden"].view(torch.int16).numpy().tobytes()
        return response
