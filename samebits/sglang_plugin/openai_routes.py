"""Hooks that put each choice's rollout into the responses of `/v1/chat/completions` and `/v1/completions`.

What SGLang returns there is not enough to train on. Only an unstreamed chat response can name the settings and the
adapter, a chat stream has no token ids, and it leaves out the logprob of a token that adds no text, such as the last.

So if a request has `return_token_ids`, `record_answers` notes what the engine answers, and `add_rollouts` adds that to
SGLang's response, as a line of a rollouts file for each choice.
"""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
from sglang.srt.utils.json_response import model_json_response
from starlette.responses import Response, StreamingResponse

from samebits.sampler.generate import parse_answer
from samebits.sampler.protocol import ALLOWED_TOKENS, KEPT_SETS, LARGE_KEPT_SETS, STAMP
from samebits_client import Rollout
from samebits_client.chat_completions import ROLLOUT_FIELD

if TYPE_CHECKING:
    from sglang.srt.entrypoints.openai.serving_base import OpenAIServingBase
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from starlette.requests import Request

Answer = dict[str, Any]  # what `/generate` would send
Answers = AsyncGenerator[Answer | list[Answer], None]
Lines = dict[int, dict[str, Any]]  # each finished choice's line of a rollouts file, by the choice's index

_LINES_KEY = "samebits.lines"  # in the HTTP request's scope, where both hooks can reach them
_EVENT_PREFIX = "data: "
# Under `--incremental-streaming-output`, each answer of a stream has only the new entries of these lists.
_GROWING_LISTS = ("output_token_logprobs", "output_top_logprobs", STAMP, KEPT_SETS, LARGE_KEPT_SETS, ALLOWED_TOKENS)


async def add_rollouts(
    original: Callable[..., Awaitable[object]], route: OpenAIServingBase, request: object, raw_request: Request
) -> object:
    """Answer as SGLang does, and add the rollouts if the request asks for token ids.

    Wraps `OpenAIServingBase.handle_request`, which answers all of the OpenAI routes.
    """
    if not isinstance(request, ChatCompletionRequest | CompletionRequest) or not request.return_token_ids:
        return await original(route, request, raw_request)
    if isinstance(request, ChatCompletionRequest) and request.stream:
        request.return_token_ids = False  # SGLang would refuse it
    lines: Lines = {}
    raw_request.scope[_LINES_KEY] = lines

    response = model_json_response(await original(route, request, raw_request))
    if response.status_code != HTTPStatus.OK:
        return response
    if isinstance(response, StreamingResponse):
        response.body_iterator = _events_with_rollouts(response.body_iterator, lines)
        return response
    headers = {name: value for name, value in response.headers.items() if name != "content-length"}
    return Response(_with_rollouts(response.body, lines), headers=headers)


async def _events_with_rollouts(events: Any, lines: Lines) -> AsyncGenerator[str, None]:
    """Pass a stream's server-sent events on. None is parsed until a choice has finished."""
    async with aclosing(events):
        async for event in events:
            if lines and event.startswith(_EVENT_PREFIX + "{"):
                chunk = _with_rollouts(event.removeprefix(_EVENT_PREFIX), lines)
                yield f"{_EVENT_PREFIX}{chunk}\n\n"
            else:
                yield event


def _with_rollouts(body: str | bytes, lines: Lines) -> str:
    """Move the line of each choice that finishes in this response, or in this chunk, into the choice."""
    response = json.loads(body)
    for choice in response.get("choices", ()):
        if choice.get("finish_reason") and choice["index"] in lines:
            # A client that joins a chat stream's chunks into one response keeps only what is in their deltas.
            holder = choice.get("delta", choice)
            holder[ROLLOUT_FIELD] = lines.pop(choice["index"])
    return json.dumps(response, separators=(",", ":"))


def record_answers(
    original: Callable[..., Answers],
    manager: TokenizerManager,
    request: GenerateReqInput,
    http_request: Request | None = None,
) -> Answers:
    """Have the engine return all that a rollout needs, and note it, if `add_rollouts` waits for that.

    Wraps `TokenizerManager.generate_request`, whose answers the OpenAI routes turn into their responses.
    """
    lines = getattr(http_request, "scope", {}).get(_LINES_KEY)
    if lines is None:
        return original(manager, request, http_request)
    if not request.return_logprob:
        request.return_logprob = True
        request.return_text_in_logprobs = False
    request.return_prompt_token_ids = True
    recorder = _Recorder(lines, request, incremental=request.stream and manager.incremental_streaming_output)
    return recorder.passing(original(manager, request, http_request))


class _Recorder:
    """Watches the engine's answers to one request, and fills in `lines` as its choices finish."""

    def __init__(self, lines: Lines, request: GenerateReqInput, *, incremental: bool) -> None:
        self._lines = lines
        self._incremental = incremental
        # SGLang turns a request's fields into lists when it begins to serve it, so they are read now.
        self._top_logprobs: int = request.top_logprobs_num
        self._has_all_experts = not request.routed_experts_start_len
        self._grown_lists: dict[int, dict[str, list[Any]]] = {}  # by the choice's index

    async def passing(self, answers: Answers) -> Answers:
        """Yield the answers unchanged. Several choices come as a list, or in a stream each with its index."""
        async with aclosing(answers):
            async for item in answers:
                if isinstance(item, list):
                    for index, answer in enumerate(item):
                        self._record(index, answer)
                else:
                    self._record(item.get("index", 0), item)
                yield item

    def _record(self, index: int, answer: Answer) -> None:
        meta = answer["meta_info"]
        if self._incremental:
            grown_lists = self._grown_lists.setdefault(index, {})
            for key in meta.keys() & _GROWING_LISTS:
                grown_lists.setdefault(key, []).extend(meta[key])
            meta = meta | grown_lists
        finish_reason = meta.get("finish_reason")
        if finish_reason and finish_reason["type"] != "abort":
            self._lines[index] = self._rollout(answer["prompt_token_ids"], meta).to_json()

    def _rollout(self, prompt: list[int], meta: dict[str, Any]) -> Rollout:
        if not meta["completion_tokens"]:  # the stamp comes with the first token
            return Rollout(prompt_ids=prompt, tokens=[], logprobs=[], stop_reason="length")
        left_out = {"hidden_states"}  # they are large, and the response has them already
        if not self._has_all_experts:
            left_out.add("routed_experts")
        if None in meta.get(KEPT_SETS, ()):  # a stream gets nulls when another request of its batch asks for them
            left_out.add(KEPT_SETS)
        kept_meta = {key: value for key, value in meta.items() if key not in left_out}
        generated = parse_answer(prompt, {"meta_info": kept_meta})
        if not self._top_logprobs:
            return generated.rollout
        return replace(generated.rollout, top_logprobs=generated.top_sample_logprobs(self._top_logprobs))
