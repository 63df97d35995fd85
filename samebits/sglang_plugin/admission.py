"""Hooks on a request's way into the scheduler. Whatever raises a ValueError here is answered with status 400.

The scheduler trusts what reaches it, and one exception there ends the server for every caller.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from samebits.errors import InvalidInputError
from samebits.head.sampling import NO_TOP_K, Sampling, refuse_unmodelled
from samebits.sampler.protocol import FLAGS
from samebits.sglang_plugin import edits, grammars, notes
from samebits.sglang_plugin.refusals import check_request
from samebits_client.sampling_params import GRAMMARS, NEUTRAL_EDITS

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import GenerateReqInput, TokenizedGenerateReqInput
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from sglang.srt.sampling.sampling_params import SamplingParams
    from starlette.requests import Request

_MAX_BYTES_IN_A_CHARACTER = 4
_LIKE_A_DIGEST = re.compile(r"\s*[0-9a-fA-F]{8,}\s*")  # also one that was cut short or badly pasted
_SEED_BITS = 53  # any JSON reader keeps so many


class LengthLimits(NamedTuple):
    """The most tokens that the sampler takes."""

    request: int  # the prompt and the output together
    prompt: int


def choose_adapter(
    manager: TokenizerManager,
    request: GenerateReqInput,
    http_request: Request | None = None,
    *args: object,
    **kwargs: object,
) -> None:
    """Serve the adapter that the body's `model` names, on every route.

    Runs before `TokenizerManager.generate_request`, where all of SGLang's routes meet. Several of them ignore `model`,
    and would silently serve the base model.
    """
    if request.lora_id is not None:
        raise InvalidInputError("lora_id is the server's own; name an adapter in lora_path")
    body = getattr(http_request, "_json", None)  # as the route parsed it
    if not isinstance(body, dict) or not isinstance(body.get("model"), str):
        return
    adapter = _adapter_in_model_name(manager, body["model"])
    if not adapter:
        return
    if request.lora_path and request.lora_path != adapter:
        raise InvalidInputError(f"model names the adapter {adapter}, but lora_path names {request.lora_path}")
    if adapter not in manager.lora_ref_cache:
        raise InvalidInputError(
            f"model names the adapter {adapter}, which has never been loaded on this sampler, or was evicted. "
            "SamplingClient.get_openai_endpoint() loads an adapter and gives its name; /v1/models lists the loaded ones"
        )
    request.lora_path = adapter


def _adapter_in_model_name(manager: TokenizerManager, model: str) -> str | None:
    """Return the adapter in `ADAPTER` or `BASE:ADAPTER`. Any other name means the base model, as it does in SGLang."""
    if model == manager.served_model_name:
        return None
    if model in manager.lora_ref_cache:
        return model
    base, _, adapter = model.rpartition(":")
    if adapter in manager.lora_ref_cache or _LIKE_A_DIGEST.fullmatch(adapter) or base == manager.served_model_name:
        return adapter
    return None


def admit(
    original: Callable[..., TokenizedGenerateReqInput],
    manager: TokenizerManager,
    request: GenerateReqInput,
    *args: object,
    **kwargs: object,
) -> TokenizedGenerateReqInput:
    """Refuse what replay cannot model or the scheduler cannot take, and give the request a seed that is reported.

    Wraps `TokenizerManager._create_tokenized_object`, in which SGLang builds what it sends to the scheduler.
    """
    check_request(request)
    _check_parameter_types(request.sampling_params, manager.sampling_params_class)
    edits.check_given(request.sampling_params, manager.model_config.vocab_size)
    tokenized = original(manager, request, *args, **kwargs)
    _check_no_stray_lists(tokenized)
    _check_prompt(tokenized.input_ids, manager.model_config.vocab_size)

    parameters = tokenized.sampling_params
    _check_settings(parameters)
    edits.admit(parameters, manager)
    grammars.admit(parameters, manager)
    _widen_stop_windows(parameters)
    if parameters.max_new_tokens == 0:
        _score_unfiltered(parameters)
    if parameters.custom_params:
        _check_flags(parameters.custom_params)
        parameters.custom_params.pop(notes.STATE_KEY, None)  # only the scheduler may write it
    if parameters.sampling_seed is None:
        parameters.sampling_seed = secrets.randbits(_SEED_BITS)
    return tokenized


def _check_flags(custom_params: Mapping[str, object]) -> None:
    """Refuse a misspelt flag of ours, which would do nothing, and text for its value, since "false" would set it."""
    for name, value in custom_params.items():
        if name.startswith("samebits_") and name not in FLAGS:
            raise InvalidInputError(f"custom_params has the unknown flag {name}; the flags are {', '.join(FLAGS)}")
        if name in FLAGS and isinstance(value, str):
            raise InvalidInputError(f"custom_params.{name} must be true or false, and not text")


@cache
def _declared_types(struct_class: type) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(struct_class)}


def _as_declared_type(name: str, value: object, declared_type: Any) -> object:
    """Return the value as its declared type. 3.0 may stand for 3, but text never stands for a number."""
    try:
        return msgspec.convert(value, declared_type | None, strict=isinstance(value, str))
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"{name}: {error}") from error


def _check_parameter_types(given: dict[str, object], parameters_class: type) -> None:
    """Check `sampling_params`, and turn whole numbers into integers where SGLang declares those.

    SGLang takes them as a plain dictionary, and checks their types on some routes only.
    """
    declared_types = _declared_types(parameters_class)
    for name in given.keys() - {"use_remaining_context"}:  # that one never reaches the class
        if name not in declared_types:
            raise InvalidInputError(f"sampling_params has no field {name}")
        value = _as_declared_type(f"sampling_params.{name}", given[name], declared_types[name])
        if isinstance(value, int):
            given[name] = value


def _check_no_stray_lists(tokenized: TokenizedGenerateReqInput) -> None:
    """Many fields take a list with a value for each prompt, and SGLang passes one on even for a single prompt."""
    request_class: type = type(tokenized)
    for name, declared_type in _declared_types(request_class).items():
        value = getattr(tokenized, name)
        if isinstance(value, list):
            _as_declared_type(name, value, declared_type)


def _check_prompt(token_ids: Sequence[int], vocabulary: int) -> None:
    if not token_ids:
        raise InvalidInputError("the prompt is empty")
    if min(token_ids) >= 0 and max(token_ids) < vocabulary:  # far faster than the search below
        return
    for index, token in enumerate(token_ids):
        if not 0 <= token < vocabulary:
            raise InvalidInputError(f"input_ids[{index}] is {token}, but ids run from 0 to {vocabulary - 1}")


def _check_settings(parameters: SamplingParams) -> None:
    """Check the settings and their ranges, now that SGLang has merged in the server's preferred ones."""
    refuse_unmodelled(lambda name: getattr(parameters, name, None))
    Sampling.normalised(
        temperature=parameters.temperature, top_k=parameters.top_k, top_p=parameters.top_p, min_p=parameters.min_p
    )


def _widen_stop_windows(parameters: SamplingParams) -> None:
    """SGLang looks for a stop in as many tokens as it usually takes, but a policy may spell it byte by byte."""
    parameters.stop_str_max_len = max((len(stop.encode()) for stop in parameters.stop_strs), default=0)
    parameters.stop_regex_max_len *= _MAX_BYTES_IN_A_CHARACTER


def _score_unfiltered(parameters: SamplingParams) -> None:
    """A request that draws nothing gets plain logprobs, also in a batch whose other requests draw."""
    parameters.temperature = 1.0
    parameters.top_k = NO_TOP_K
    parameters.top_p = 1.0
    parameters.min_p = 0.0
    for name, neutral in NEUTRAL_EDITS.items():
        setattr(parameters, name, neutral)
    for name in GRAMMARS:
        setattr(parameters, name, None)


def length_limits(
    original: Callable[..., tuple[int, int]], context_len: int, kv_capacity: int, **options: object
) -> LengthLimits:
    """Let a request use the whole context, if the KV cache holds it.

    Wraps `get_request_length_limits`. SGLang's own limits refuse the context's last five prompt lengths, and admit
    requests that it then cuts short.
    """
    # With a context as long as the cache, SGLang gives the limit that the cache alone sets.
    _, longest_prompt_in_cache = original(kv_capacity, kv_capacity, **options)
    longest_request = min(context_len, longest_prompt_in_cache + 1)
    return LengthLimits(request=longest_request, prompt=longest_request - 1)
