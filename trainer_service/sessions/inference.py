"""Sampling and scoring under the base model or any stored adapter. Neither needs a session."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch

from samebits.adapters import Version
from samebits.errors import InvalidInputError
from samebits.head.sampling import check_edits
from samebits.kernels.rules import HASH_STEP
from samebits.runtime.hub import has_tokenizer
from samebits.sampler.generate import Generated, Request
from samebits.serving import checks, telemetry
from samebits.serving.adapter_store import AdapterStore
from samebits.serving.ranks import Ranks
from samebits_client import SamplingParams
from trainer_service.objectives.losses import Loss
from trainer_service.sessions import datums, dispatch
from trainer_service.sessions.records import (
    MAX_SAMPLES,
    MAX_TOKENS_PER_POSITION,
    Datum,
    HiddenStates,
    SampleRequest,
    Samples,
    ScoredSequence,
)
from trainer_service.sessions.samplers import Samplers
from trainer_service.worker.engine import Engine

_PARSED_ADAPTERS = 2  # A caller usually scores many sequences under a reference and a teacher.
_THROUGHPUT = telemetry.Throughput("sample")


def _seed_of(sample_index: int, seed: int | None) -> int | None:
    """Derive a sample's seed, far from the small ones that users count up by hand. The first keeps the given seed."""
    if seed is None:
        return None
    derived = seed + sample_index * HASH_STEP
    return (derived + 2**63) % 2**64 - 2**63  # wraps like an int64


def _scoring_the_prompt(sample: Request, request: SampleRequest) -> Request:
    """Make one sample also score the prompt. SGLang has one number of top logprobs for the prompt and the sample."""
    scorable = len(request.prompt_ids) - 1
    scored = scorable if request.scored_prompt_tokens is None else request.scored_prompt_tokens
    if not min(1, scorable) <= scored <= scorable:
        raise InvalidInputError(f"{scored} prompt tokens cannot be scored: it must be from 1 to {scorable}")
    return replace(
        sample,
        score_prompt=True,
        unscored_prompt=scorable - scored,
        top_logprobs=max(request.topk_sample_logprobs, request.topk_prompt_logprobs),
    )


def _samples(request: SampleRequest, results: Sequence[Generated], *, step: int | None) -> Samples:
    """Give the sampler's answers the form that the request asks for."""
    sample_k = request.topk_sample_logprobs
    prompt_k = request.topk_prompt_logprobs
    rollouts = [
        replace(result.rollout, step=step, top_logprobs=result.top_sample_logprobs(sample_k) if sample_k else None)
        for result in results
    ]
    return Samples(
        rollouts=rollouts,
        prompt_logprobs=results[0].prompt_logprobs if request.include_prompt_logprobs else [],
        topk_prompt_logprobs=results[0].top_prompt_logprobs(prompt_k) if prompt_k else None,
        cached_tokens=sum(result.meta["cached_tokens"] for result in results),
        least_cached_tokens=min(result.meta["cached_tokens"] for result in results),
    )


class Inference:
    """Each method takes the caller's adapter store."""

    def __init__(self, ranks: Ranks[Engine], samplers: Samplers, *, context_is_capped: bool) -> None:
        """With `context_is_capped`, the trainer has a limit on sequences that the samplers do not know."""
        self._ranks = ranks
        self._samplers = samplers
        self._program = ranks.engine.program
        self._context_is_capped = context_is_capped
        self._parsed_adapter = lru_cache(maxsize=_PARSED_ADAPTERS)(AdapterStore.get)

    async def sample(self, request: SampleRequest, store: AdapterStore, *, step: int | None) -> Samples:
        """Sample on one of the samplers, after sending it the adapter if it lacks it. `step` is the adapter's."""
        params = self._checked_params(request)
        if request.adapter_digest:
            store.use(request.adapter_digest)
        requests = [
            Request(
                prompt=request.prompt_ids,
                params=replace(params, seed=_seed_of(index, params.seed)),
                adapter=request.adapter_digest,
                top_logprobs=request.topk_sample_logprobs,
            )
            for index in range(request.num_samples)
        ]
        if request.include_prompt_logprobs or request.topk_prompt_logprobs:
            requests[0] = _scoring_the_prompt(requests[0], request)
        results = await self._samplers.generate(requests, store.read, self._program)
        _THROUGHPUT.add(sum(len(result.rollout.tokens) for result in results))
        return await asyncio.to_thread(_samples, request, results, step=step)

    async def compute_logprobs(
        self, tokens: Sequence[int], store: AdapterStore, *, adapter_digest: str, include_hidden_states: bool
    ) -> ScoredSequence:
        """Score a sequence on the trainer's own ranks, at temperature 1 and unfiltered."""
        model = self._program.model
        if len(tokens) != model.context_length + 1:  # That many still fit, since the last token is only a target.
            checks.length("tokens", len(tokens), 2, model.context_length)
        checks.token_ids("tokens", tokens, model.vocabulary)
        datum = Datum(input_tokens=tokens[:-1], target_tokens=tokens[1:])
        return await self.score(
            datum, store, adapter_digest=adapter_digest, include_hidden_states=include_hidden_states
        )

    async def score(
        self, datum: Datum, store: AdapterStore, *, adapter_digest: str, include_hidden_states: bool
    ) -> ScoredSequence:
        """Score a datum's targets on the trainer's own ranks."""
        model = self._program.model
        limits = datums.Limits(vocabulary=model.vocabulary, context=model.context_length, teacher_width=0)
        tensors = await asyncio.to_thread(datums.to_tensors, datum, Loss.checked("cross_entropy", {}), limits)

        version = await asyncio.to_thread(self._version, store, adapter_digest) if adapter_digest else None
        arguments = {"adapter": adapter_digest, "include_hidden_states": include_hidden_states}
        results = dispatch.run(
            self._ranks, "score", datums=[tensors], has_gradient=[False], arguments=arguments, version=version
        )
        (outputs,) = [result.outputs[0] async for result in results]
        hidden_states = None
        if include_hidden_states:
            data = outputs["hidden"].view(torch.int16).numpy().tobytes()
            hidden_states = HiddenStates(width=model.hidden_size, bfloat16=data)
        return ScoredSequence(logprobs=datums.target_logprobs(tensors, outputs), hidden_states=hidden_states)

    def _version(self, store: AdapterStore, digest: str) -> Version:
        """Return a stored version. Its values are checked only once, unless its file changes."""
        store.use(digest)  # It counts as used, and is refused once evicted, even if it is still parsed.
        version = self._parsed_adapter(store, digest)
        if version.file and not version.file.is_current():
            self._parsed_adapter.cache_clear()
            return self._parsed_adapter(store, digest)
        return version

    def _checked_params(self, request: SampleRequest) -> SamplingParams:
        """Check a request, and return the parameters to send to the sampler."""
        model = self._program.model
        params = request.params
        checks.length("prompt_ids", len(request.prompt_ids), 1, model.context_length)
        if len(request.prompt_ids) == model.context_length:
            raise InvalidInputError(f"prompt_ids fills the context length of {model.context_length}, so no token fits")
        checks.token_ids("prompt_ids", request.prompt_ids, model.vocabulary)
        self._check_stops(params)
        if not 0 < request.num_samples <= MAX_SAMPLES:
            raise InvalidInputError(f"num_samples must be from 1 to {MAX_SAMPLES}, not {request.num_samples}")
        self._check_top_logprobs("topk_prompt_logprobs", request.topk_prompt_logprobs)
        self._check_top_logprobs("topk_sample_logprobs", request.topk_sample_logprobs)
        room = model.context_length - len(request.prompt_ids)
        if params.max_tokens is not None and not 0 < params.max_tokens <= room:
            raise InvalidInputError(
                f"max_tokens must be from 1 to the {room} left in the context, not {params.max_tokens}"
            )
        if params.return_routed_experts and not model.routing:
            raise InvalidInputError("return_routed_experts is set, but this model has no experts")
        checks.sampling(params)
        self._check_edits(params, most_tokens=params.max_tokens or room)
        self._check_grammar(params)
        if params.max_tokens is None and self._context_is_capped:
            return replace(params, max_tokens=room)
        return params

    def _check_edits(self, params: SamplingParams, *, most_tokens: int) -> None:
        check_edits(params, self._program.model.vocabulary)
        if params.min_new_tokens > most_tokens:
            raise InvalidInputError(
                f"min_new_tokens is {params.min_new_tokens}, but at most {most_tokens} tokens can be sampled"
            )
        if params.min_new_tokens and not has_tokenizer(self._program.checkpoint.folder):
            raise InvalidInputError("min_new_tokens needs a tokenizer, and this model has none")

    def _check_grammar(self, params: SamplingParams) -> None:
        """Only the sampler can tell whether the grammar itself is sound."""
        names = list(params.grammars)
        if len(names) > 1:
            raise InvalidInputError(f"a request may have one grammar, but this has {' and '.join(names)}")
        if names and not has_tokenizer(self._program.checkpoint.folder):
            raise InvalidInputError(f"{names[0]} needs a tokenizer, and this model has none")

    def _check_top_logprobs(self, name: str, k: int) -> None:
        most = min(MAX_TOKENS_PER_POSITION, self._program.model.vocabulary)
        if not 0 <= k <= most:
            raise InvalidInputError(f"{name} must be from 0 to {most}, not {k}")

    def _check_stops(self, params: SamplingParams) -> None:
        stops = [params.stop] if isinstance(params.stop, str) else params.stop or ()
        stop_strings = [stop for stop in stops if isinstance(stop, str)]
        stop_tokens = [stop for stop in stops if not isinstance(stop, str)]
        checks.token_ids("stop_token_ids", stop_tokens, self._program.model.vocabulary)
        if "" in stop_strings:
            raise InvalidInputError("stop_strings holds an empty string")
        if stop_strings and not has_tokenizer(self._program.checkpoint.folder):
            raise InvalidInputError("stop_strings need a tokenizer, and this model has none")
