"""Turning an exchange, which is a request to SGLang saved with its response, into lines of a rollouts file.

The lines are checked afterwards, like any others. So nothing here checks types: a value of the wrong shape raises one
of Python's own errors, which `unpack` reports.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from parity_service.rollouts.sampling_fields import SETTINGS
from parity_service.rollouts.validation import JsonObject, missing_field, without_nulls
from samebits.errors import InvalidInputError
from samebits.sampler.generate import returned_experts, returned_masks, scoring_states
from samebits.sampler.protocol import ALLOWED_TOKENS, STAMP
from samebits.serving import checks
from samebits_client.chat_completions import final_choices, rollout_line, why_no_rollout
from samebits_client.seeds import seed_fields

Line = dict[str, Any]

_DIGEST = re.compile("[0-9a-f]{32}")
_CHUNK_OBJECTS = ("chat.completion.chunk", "text_completion")  # a stream's last chunk may have no choices

# SGLang gives each token as [logprob, token id, text].
_LOGPROB = 0
_TOKEN_ID = 1

# The OpenAI routes take these beside the prompt, under the names that `/generate` has in its `sampling_params`.
_OPENAI_PARAMETERS = (
    *SETTINGS,
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "json_schema",
    "regex",
    "ebnf",
)


def _unanswered_line(prompt: list[int] | None = None) -> Line:
    """Return the line of a request that was refused, or aborted before its first token."""
    return {"prompt_ids": prompt or [], "output_ids": [], "logprobs": []}


def _output_fields(answer: JsonObject) -> Line:
    """Return an answer's `output_ids` and, if they were asked for, their `logprobs`."""
    meta = answer["meta_info"]
    output_ids = answer.get("output_ids")
    entries = meta.get("output_token_logprobs")
    if not entries:
        return {"output_ids": output_ids}
    tokens = [entry[_TOKEN_ID] for entry in entries]
    if len(tokens) < (meta.get("completion_tokens") or 0):
        raise InvalidInputError(
            f"the answer has {len(tokens)} logprobs for {meta['completion_tokens']} tokens, like a piece of a stream"
        )
    if output_ids and len(output_ids) == len(tokens) and output_ids != tokens:
        raise InvalidInputError("the answer's output_ids are not the tokens in its output_token_logprobs")
    return {"output_ids": tokens, "logprobs": [entry[_LOGPROB] for entry in entries]}


def _got_no_token(meta: JsonObject, output_ids: list[int] | None) -> bool:
    """Tell an answer without tokens from one that was saved without their ids."""
    finish_reason = meta.get("finish_reason") or {}
    aborted = finish_reason.get("type") == "abort"
    return not output_ids and (aborted or output_ids == [] or meta.get("completion_tokens") == 0)


def _add_stamp(line: Line, meta: JsonObject, prompt: list[int]) -> None:
    """Add what the plugin reports: the fingerprint, the adapter, the settings, the seed, the masks and the experts."""
    stamp = json.loads(meta[STAMP][0])
    asked = line["sampling_params"]
    used = stamp["sampling_params"]
    line.update(stamp)
    line["sampling_params"] = used | asked
    line.update(seed_fields(used.get("sampling_seed")))
    allowed_tokens = returned_masks(meta.get(ALLOWED_TOKENS))
    if allowed_tokens:
        line["allowed_tokens"] = allowed_tokens.to_json()
    if meta.get("routed_experts"):
        line["routed_experts"] = returned_experts(meta, stamp, len(prompt) + len(line["output_ids"]))


def _line(answer: JsonObject, *, prompt: list[int] | None, parameters: JsonObject | None, adapter: object) -> Line:
    """Return the line of one answer of `/generate`. The other arguments are what the request gave, if anything."""
    meta = answer["meta_info"]
    output = _output_fields(answer)
    if _got_no_token(meta, output["output_ids"]):
        return _unanswered_line(prompt)
    prompt = prompt or answer.get("prompt_token_ids")
    if not prompt:
        raise InvalidInputError("the request has no input_ids; text is not replayed, since tokenisers can differ")

    asked = without_nulls(parameters or {})
    asked.pop("sampling_seed", None)  # only the plugin draws by our rule, and says with which seed
    line = {"prompt_ids": prompt, **output, "sampling_params": asked}
    if meta.get("hidden_states"):
        line["hidden_states"] = scoring_states(meta["hidden_states"], len(line["output_ids"])).tolist()
    if meta.get(STAMP):
        _add_stamp(line, meta, prompt)
    elif isinstance(adapter, str) and _DIGEST.fullmatch(adapter):
        line["adapter_digest"] = adapter
    return line


def _for_prompt(field: Any, index: int) -> Any:
    """Return a field's value for one prompt. In a batch, it has one value for all, or a list with one for each."""
    return field[index] if isinstance(field, list) else field


def _prompts(request: JsonObject) -> list[Any]:
    """Return the token ids of each prompt of a request to `/generate`, with None for one that was sent as text."""
    input_ids = request.get("input_ids")
    if input_ids:
        return input_ids if isinstance(input_ids[0], list) else [input_ids]
    text = request.get("text")
    return [None] * len(text) if isinstance(text, list) else [None]


def _generate_lines(request: JsonObject, response: Any) -> list[Line]:
    """Return a line for each answer: a request may be a batch, and may ask for several samples of each prompt."""
    answers = response if isinstance(response, list) else [response]
    prompts = _prompts(request)
    if not answers or not prompts or len(answers) % len(prompts):
        raise InvalidInputError(f"the response has {len(answers)} answers for {len(prompts)} prompts")
    samples_per_prompt = len(answers) // len(prompts)
    lines = []
    for answer_index, answer in enumerate(answers):
        prompt_index = answer_index // samples_per_prompt
        line = _line(
            answer,
            prompt=prompts[prompt_index],
            parameters=_for_prompt(request.get("sampling_params"), prompt_index),
            adapter=_for_prompt(request.get("lora_path"), prompt_index),
        )
        lines.append(line)
    return lines


def _choice_logprobs(choice: JsonObject) -> list[float]:
    """Return a choice's logprobs, in the completions route's form or in the chat route's."""
    logprobs = choice.get("logprobs") or {}
    return logprobs.get("token_logprobs") or [entry["logprob"] for entry in logprobs.get("content") or ()]


def _choice_tokens(choice: JsonObject) -> list[int] | None:
    tokens = choice.get("token_ids")
    return choice.get("response_token_ids") if tokens is None else tokens


def _choice_as_answer(choice: JsonObject) -> JsonObject:
    """Put a choice of an OpenAI route into the form of an answer of `/generate`."""
    tokens = _choice_tokens(choice)
    if tokens is None or not choice.get("prompt_token_ids"):
        raise InvalidInputError('the answer has no token ids; ask the OpenAI routes with "return_token_ids": true')
    meta = choice.get("meta_info")
    if not meta:
        logprobs = _choice_logprobs(choice)
        if logprobs and len(logprobs) != len(tokens):
            raise InvalidInputError(f"the answer has {len(logprobs)} logprobs for {len(tokens)} tokens")
        meta = {"output_token_logprobs": list(zip(logprobs, tokens, strict=False))}
    return {"prompt_token_ids": choice["prompt_token_ids"], "output_ids": tokens, "meta_info": meta}


def _copies_of_rollout(choice: JsonObject, line: Line) -> list[Line]:
    """Return the plugin's line. If SGLang's own fields say something else, they are replayed too, as a second line."""
    tokens = _choice_tokens(choice)
    if not choice.get("prompt_token_ids") or tokens is None:
        return [line]
    copy = line | {"prompt_ids": choice["prompt_token_ids"], "output_ids": tokens}
    logprobs = _choice_logprobs(choice)
    if len(logprobs) == len(tokens):  # they may not have been asked for, or may echo the prompt's
        copy["logprobs"] = logprobs
    return [line] if copy == line else [line, copy]


def _choice_lines(choice: JsonObject, parameters: JsonObject, adapter: object) -> list[Line]:
    """Read a choice by the rollout that the plugin adds to it, or else by what any SGLang returns."""
    line = rollout_line(choice)
    if line is None and "delta" in choice:
        if choice.get("finish_reason") == "abort":
            return [_unanswered_line()]
        raise InvalidInputError(f"choice {choice.get('index')} has no rollout: {why_no_rollout(choice)}")
    if line is None or choice.get("meta_info"):
        return [_line(_choice_as_answer(choice), prompt=None, parameters=parameters, adapter=adapter)]
    asked = without_nulls(parameters)
    return _copies_of_rollout(choice, line | {"sampling_params": line["sampling_params"] | asked})


def _openai_lines(request: JsonObject, choices: Iterable[JsonObject]) -> list[Line]:
    extra_body = request.get("extra_body") or {}  # where OpenAI's client is given SGLang's own fields
    request = {**request, **extra_body}
    parameters = {name: request.get(name) for name in _OPENAI_PARAMETERS}
    parameters["min_new_tokens"] = request.get("min_tokens")
    adapter_in_model_name = str(request.get("model")).rpartition(":")[-1]
    adapter = request.get("lora_path") or adapter_in_model_name
    lines = []
    for choice in choices:
        lines += _choice_lines(choice, parameters, adapter)
    return lines


def _is_unfinished(choice: JsonObject) -> bool:
    """Tell a choice in the middle of a stream. A whole response's may have been saved without its finish reason."""
    is_streamed = "delta" in choice or ("finish_reason" in choice and "text" in choice)
    return is_streamed and not choice.get("finish_reason")


def _decoded(value: Any) -> Any:
    """Read an object that was saved as JSON text, as the `openai` client's `to_json` gives it."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value)
        except json.JSONDecodeError as error:
            raise InvalidInputError(f"a request or response is saved as text that is not JSON ({error})") from None
    return value


def _is_stream(response: object) -> bool:
    """Tell a whole stream, as its events' text or as a list of its chunks, from a batch of answers of `/generate`."""
    if isinstance(response, list) and response:
        chunk = response[0]
        return isinstance(chunk, str) or (isinstance(chunk, dict) and "choices" in chunk)
    return isinstance(response, str)


def _stream_lines(request: JsonObject, stream: object) -> list[Line]:
    try:
        choices = final_choices(stream)
    except ValueError as error:
        raise InvalidInputError(str(error)) from None
    return _openai_lines(request, choices)


def _saved_response(exchange: JsonObject) -> Any:
    if exchange.get("response") is None and _is_openai_response(exchange.get("chunks")):
        return exchange["chunks"]
    return exchange.get("response", exchange)


def _lines(saved: Any) -> list[Line]:
    """Return the lines of `{"request": ..., "response": ...}`, of the two merged into one object, or of a stream."""
    exchange = _decoded(saved)
    if _is_stream(exchange):
        return _stream_lines({}, exchange)
    request = _decoded(exchange.get("request")) or exchange
    is_merged = exchange.get("meta_info") or exchange.get("choices")
    response = exchange if is_merged else _decoded(_saved_response(exchange))
    if response is None:
        return [_unanswered_line()]
    if _is_stream(response):
        return _stream_lines(request, response)
    if isinstance(response, dict) and not response.get("meta_info"):
        if response.get("choices") or response.get("object") in _CHUNK_OBJECTS:
            # Of a chunk that was saved by itself, only the choices that it finishes have rollouts.
            return _openai_lines(request, [choice for choice in response["choices"] if not _is_unfinished(choice)])
        if response.get("error") or response.get("object") == "error":
            return [_unanswered_line()]
        if response is exchange:
            raise missing_field("response", exchange)
    return _generate_lines(request, response)


def _is_openai_response(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and _is_openai_response(value[0])
    if isinstance(value, str):
        return '"choices"' in value
    return isinstance(value, dict) and value.get("choices") is not None


def _is_exchange(value: object) -> bool:
    if not isinstance(value, dict):
        return _is_openai_response(value)
    if value.get("prompt_ids") is not None:
        return False
    if value.get("error") and value.get("input_ids"):
        return True  # a request merged with its refusal
    if _is_openai_response(_saved_response(value)):
        return True  # its rollouts need no request
    return any(value.get(name) is not None for name in ("request", "meta_info", "choices"))


def unpack(values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Replace each exchange by its lines, and pass all else through. Each value comes after its place in words."""
    for place, value in values:
        if not _is_exchange(value):
            yield place, value
            continue
        with checks.naming(place):
            try:
                lines = _lines(value)
            except InvalidInputError:
                raise
            except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
                raise InvalidInputError(f"this is no request and response of SGLang ({error!r})") from error
        for line in lines:
            yield place, line
