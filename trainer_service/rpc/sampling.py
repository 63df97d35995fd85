"""The gRPC service `SamplingService`. sampling.proto documents each call, and `Trainer` does the work."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import grpc

from samebits_client import SamplingParams
from samebits_client.v1 import sampling_pb2 as pb
from samebits_client.v1 import sampling_pb2_grpc
from trainer_service.sessions.records import SampleRequest
from trainer_service.sessions.trainer import Trainer


def _sample_request_from_proto(message: pb.SampleRequest) -> SampleRequest:
    stops: list[str | int] = [*message.stop_strings, *message.stop_token_ids]
    params = replace(
        SamplingParams.from_proto(message.sampling),
        seed=message.seed if message.HasField("seed") else None,
        max_tokens=message.max_tokens if message.HasField("max_tokens") else None,
        stop=stops,
        ignore_eos=message.ignore_eos,
        record_kept_sets=message.record_kept_sets,
        return_routed_experts=message.return_routed_experts,
        json_schema=message.json_schema or None,
        regex=message.regex or None,
        ebnf=message.ebnf or None,
        structural_tag=message.structural_tag or None,
    )
    return SampleRequest(
        prompt_ids=message.prompt_ids,
        num_samples=message.num_samples,
        params=params,
        adapter_digest=message.adapter_digest,
        include_prompt_logprobs=message.include_prompt_logprobs,
        topk_prompt_logprobs=message.topk_prompt_logprobs,
        topk_sample_logprobs=message.topk_sample_logprobs,
    )


class SamplingService:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def add_to(self: Any, server: grpc.aio.Server) -> None:
        sampling_pb2_grpc.add_SamplingServiceServicer_to_server(self, server)

    async def Sample(self, request: pb.SampleRequest, context: object) -> pb.SampleResponse:
        samples = await self._trainer.sample(_sample_request_from_proto(request))
        return pb.SampleResponse(
            rollouts=[rollout.to_proto() for rollout in samples.rollouts],
            prompt_logprobs=samples.prompt_logprobs,
            cached_tokens=samples.cached_tokens,
            topk_prompt_logprobs=samples.topk_prompt_logprobs.to_proto() if samples.topk_prompt_logprobs else None,
        )

    async def StreamSample(
        self, request: pb.StreamSampleRequest, context: object
    ) -> AsyncIterator[pb.StreamSampleResponse]:
        whole = await self.Sample(request.request, context)
        # The first part also has the fields that all rollouts share.
        part = pb.SampleResponse(prompt_logprobs=whole.prompt_logprobs, cached_tokens=whole.cached_tokens)
        if whole.HasField("topk_prompt_logprobs"):
            part.topk_prompt_logprobs.CopyFrom(whole.topk_prompt_logprobs)
        for rollout in whole.rollouts:
            part.rollouts.append(rollout)
            yield pb.StreamSampleResponse(part=part)
            part = pb.SampleResponse()

    async def ComputeLogprobs(self, request: pb.ComputeLogprobsRequest, context: object) -> pb.ComputeLogprobsResponse:
        scored = await self._trainer.compute_logprobs(
            request.tokens, adapter_digest=request.adapter_digest, include_hidden_states=request.include_hidden_states
        )
        response = pb.ComputeLogprobsResponse(logprobs=scored.logprobs.tolist())
        if scored.hidden_states is not None:
            response.hidden_states.width = scored.hidden_states.width
            response.hidden_states.bfloat16 = scored.hidden_states.bfloat16
        return response

    async def GetSamplers(self, request: pb.GetSamplersRequest, context: object) -> pb.GetSamplersResponse:
        return pb.GetSamplersResponse(urls=await self._trainer.sampler_urls(request.adapter_digest))
