"""Sampling and scoring with one fixed version of a policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from samebits_client import features
from samebits_client.chat_completions import OpenAIEndpoint, endpoint_at
from samebits_client.connection import Connection
from samebits_client.data import ModelInput, hidden_states_from_proto
from samebits_client.futures import APIFuture, awaited, threaded
from samebits_client.rollouts import Rollout, remember
from samebits_client.sampling_params import SamplingParams
from samebits_client.top_logprobs import TopLogprobs
from samebits_client.v1 import sampling_pb2, sampling_pb2_grpc

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class SampleResponse:
    """The continuations of one prompt.

    Attributes:
        sequences: One rollout for each sample.
        prompt_logprobs: With `include_prompt_logprobs`, each prompt token's logprob at temperature 1, unfiltered.
            The first token has None.
        prompt_cache_hit_tokens: How many prompt tokens came from the sampler's prefix cache, over all samples.
        topk_prompt_logprobs: With `topk_prompt_logprobs`, the likeliest tokens in the place of each prompt token after
            the first, at temperature 1, unfiltered. Its rows line up with those of a datum of the prompt.
    """

    sequences: Sequence[Rollout]
    prompt_logprobs: Sequence[float | None] | None
    prompt_cache_hit_tokens: int
    topk_prompt_logprobs: TopLogprobs | None = None


class SamplingClient:
    """Samples and scores with one adapter. That adapter never changes: later training does not reach it.

    Get one from `TrainingClient.save_weights_and_get_sampling_client` or `ServiceClient.create_sampling_client`. Its
    calls run concurrently, so make many before you wait for the first.

    Args:
        connection: The connection to the trainer, which forwards requests to its samplers.
        adapter_digest: The adapter, or empty for the base model.

    Attributes:
        adapter_digest: The adapter, or empty for the base model.
    """

    def __init__(self, connection: Connection, adapter_digest: str) -> None:
        self.adapter_digest: str = adapter_digest
        self._connection = connection
        self._stub = sampling_pb2_grpc.SamplingServiceStub(connection.channel)

    def sample(
        self,
        prompt: ModelInput,
        num_samples: int = 1,
        sampling_params: SamplingParams | None = None,
        include_prompt_logprobs: bool = False,  # noqa: FBT001, FBT002
        topk_prompt_logprobs: int = 0,
        topk_sample_logprobs: int = 0,
    ) -> APIFuture[SampleResponse]:
        """Sample continuations of a prompt.

        Args:
            prompt: At least one token.
            num_samples: How many continuations, from 1 to 1,024. In GRPO this is the group's size.
            sampling_params: How to draw and when to stop. The default is temperature 1, with no filter.
            include_prompt_logprobs: Also returns the sampler's logprobs of the prompt.
            topk_prompt_logprobs: Also returns this many likeliest tokens at each prompt position, up to 256.
            topk_sample_logprobs: Also gives each rollout this many likeliest tokens at each position, up to 256.

        Returns:
            A future of the rollouts.

        Raises:
            ServiceError: From the future. `INVALID_ARGUMENT` for a bad prompt or setting, `NOT_FOUND` if the trainer
                no longer holds the adapter, and `UNAVAILABLE` if no sampler can be reached.
        """
        params = sampling_params or SamplingParams()
        grammars = params.grammars
        request = sampling_pb2.SampleRequest(
            adapter_digest=self.adapter_digest,
            prompt_ids=_tokens_of(prompt),
            num_samples=num_samples,
            sampling=params.to_proto(),
            max_tokens=params.max_tokens,
            seed=params.seed,
            stop_token_ids=params.stop_token_ids,
            stop_strings=params.stop_strings,
            ignore_eos=params.ignore_eos,
            include_prompt_logprobs=include_prompt_logprobs,
            record_kept_sets=params.record_kept_sets,
            return_routed_experts=params.return_routed_experts,
            topk_prompt_logprobs=topk_prompt_logprobs,
            topk_sample_logprobs=topk_sample_logprobs,
            json_schema=grammars.get("json_schema", ""),
            regex=grammars.get("regex", ""),
            ebnf=grammars.get("ebnf", ""),
            structural_tag=grammars.get("structural_tag", ""),
        )
        may_be_large = params.return_routed_experts or topk_sample_logprobs > 0 or params.record_kept_sets or grammars
        rpc = self._sample_as_stream if may_be_large else self._stub.Sample

        def job() -> SampleResponse:
            self._connection.require_features(features.needed_by_request(request))
            reply = self._connection.call(rpc, request)
            rollouts = [Rollout.from_proto(message) for message in reply.rollouts]
            for rollout in rollouts:
                remember(rollout)
            return SampleResponse(
                sequences=rollouts,
                prompt_logprobs=[None, *reply.prompt_logprobs] if include_prompt_logprobs else None,
                prompt_cache_hit_tokens=reply.cached_tokens,
                topk_prompt_logprobs=TopLogprobs.from_proto(reply.topk_prompt_logprobs)
                if topk_prompt_logprobs
                else None,
            )

        return self._connection.submit_retriable(job)

    def _sample_as_stream(self, request: sampling_pb2.SampleRequest) -> sampling_pb2.SampleResponse:
        response = sampling_pb2.SampleResponse()
        for message in self._stub.StreamSample(sampling_pb2.StreamSampleRequest(request=request)):
            response.MergeFrom(message.part)
        return response

    def get_openai_endpoint(
        self, *, record_kept_sets: bool = False, return_routed_experts: bool = False
    ) -> OpenAIEndpoint:
        """Load this client's adapter into the samplers, and say how an OpenAI client can sample with it.

        Those requests go straight to a sampler, so this process must reach it, and have its API key if it has one. If
        the sampler restarts or evicts the adapter, it refuses them until this is called again.

        Args:
            record_kept_sets: As in `SamplingParams`.
            return_routed_experts: As in `SamplingParams`.

        Returns:
            The base URL, the model name and the extra body. `Rollout.from_chat_completion` reads the responses.

        Raises:
            ServiceError: `NOT_FOUND` if the trainer no longer holds the adapter, and `UNAVAILABLE` if no sampler can be
                reached.
        """
        request = sampling_pb2.GetSamplersRequest(adapter_digest=self.adapter_digest)
        reply = self._connection.call(self._stub.GetSamplers, request)
        return endpoint_at(
            reply.urls,
            self.adapter_digest,
            record_kept_sets=record_kept_sets,
            return_routed_experts=return_routed_experts,
        )

    def compute_logprobs(self, prompt: ModelInput) -> APIFuture[list[float | None]]:
        """Score a sequence at temperature 1, unfiltered. This runs on the trainer, and needs no sampler.

        Without its first entry, the result lines up with a datum, as its `ref_logprobs` or `teacher_logprobs`.

        Args:
            prompt: The whole sequence, of at least two tokens.

        Returns:
            A future of each token's logprob, with None for the first token.

        Raises:
            ServiceError: From the future. `INVALID_ARGUMENT` for a bad sequence, and `NOT_FOUND` if the trainer no
                longer holds the adapter.
        """

        def job() -> list[float | None]:
            reply = self._score(prompt, include_hidden_states=False)
            return [None, *reply.logprobs]

        return self._connection.submit_retriable(job)

    def compute_hidden_states(self, prompt: ModelInput) -> APIFuture[NDArray[np.float32]]:
        """Compute the final hidden states of a sequence, as a datum's `teacher_hidden_states` for distillation.

        Args:
            prompt: The whole sequence, of at least two tokens.

        Returns:
            A future of the state that scores each token after the first, `[tokens - 1, hidden size]`.

        Raises:
            ServiceError: From the future, as for `compute_logprobs`.
        """

        def job() -> NDArray[np.float32]:
            reply = self._score(prompt, include_hidden_states=True)
            return hidden_states_from_proto(reply.hidden_states)

        return self._connection.submit_retriable(job)

    def _score(self, prompt: ModelInput, *, include_hidden_states: bool) -> sampling_pb2.ComputeLogprobsResponse:
        request = sampling_pb2.ComputeLogprobsRequest(
            adapter_digest=self.adapter_digest, tokens=_tokens_of(prompt), include_hidden_states=include_hidden_states
        )
        return self._connection.call(self._stub.ComputeLogprobs, request)

    def download(self, folder: str | Path) -> Path:
        """Write this client's adapter as a PEFT folder.

        Args:
            folder: Where to write its two files. The folder is made if need be.

        Returns:
            The folder.

        Raises:
            ServiceError: `NOT_FOUND` if the trainer no longer holds the adapter.
        """
        return self._connection.download_adapter(self.adapter_digest, folder)

    def download_model(self, folder: str | Path, *, max_shard_bytes: int | None = None) -> Path:
        """Write this client's policy as a Hugging Face checkpoint in bf16, with its config and tokenizer.

        Full weights keep their logprobs' bits. A LoRA adapter is merged into the base weights, which rounds.

        Args:
            folder: A new or empty folder.
            max_shard_bytes: The size of a weights file, unless one tensor is larger. The default is 5 GB.

        Returns:
            The folder.

        Raises:
            FileExistsError: If the folder is not empty.
            ServiceError: `NOT_FOUND` if the trainer no longer holds the adapter.
        """
        return self._connection.download_model(self.adapter_digest, folder, max_shard_bytes=max_shard_bytes)

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Fetch the base model's tokenizer from the trainer, once. This needs transformers, but not torch.

        Returns:
            The tokenizer, with its chat template.

        Raises:
            ServiceError: `NOT_FOUND` if the model has no tokenizer.
        """
        return self._connection.get_tokenizer()

    sample_async = awaited(sample)
    """`sample` as a coroutine, with the same arguments. Awaiting it gives the `SampleResponse` itself."""

    compute_logprobs_async = awaited(compute_logprobs)
    """`compute_logprobs` as a coroutine, with the same arguments. Awaiting it gives the logprobs themselves."""

    compute_hidden_states_async = awaited(compute_hidden_states)
    """`compute_hidden_states` as a coroutine, with the same arguments. Awaiting it gives the states themselves."""

    get_openai_endpoint_async = threaded(get_openai_endpoint)
    """`get_openai_endpoint` as a coroutine, with the same arguments and result."""

    download_async = threaded(download)
    """`download` as a coroutine, with the same arguments and result."""

    download_model_async = threaded(download_model)
    """`download_model` as a coroutine, with the same arguments and result."""


def _tokens_of(prompt: ModelInput) -> Sequence[int]:
    if isinstance(prompt, str | list | tuple | np.ndarray):
        raise TypeError(f"a prompt is ModelInput.from_ints(token_ids), not a {type(prompt).__name__}")
    return prompt.tokens
