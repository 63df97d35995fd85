"""SGLang's `/generate` route as records: from requests to its JSON body, and from its answers to rollouts."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.errors import InvalidInputError, PreconditionError, UnavailableError
from samebits.sampler.protocol import ALLOWED_TOKENS, KEPT_SETS, LARGE_KEPT_SETS, STAMP
from samebits_client import Fingerprint, Rollout, SamplingParams, TokenMasks, TopLogprobs
from samebits_client.experts import experts_from_json
from samebits_client.rollout_json import edits_from_json, edits_to_json
from samebits_client.rollouts import JSON_MINUS_INFINITY
from samebits_client.sampling_params import NEUTRAL_EDITS

_NO_PROMPT_LOGPROBS = -1  # as a `logprob_start_len`


@dataclass(frozen=True)
class Request:
    """One continuation to sample."""

    prompt: Sequence[int]
    params: SamplingParams
    adapter: str = ""  # its name on the sampler, which is its digest unless it was loaded by hand
    score_prompt: bool = False  # also return the prompt's logprobs
    unscored_prompt: int = 0  # but not those of so many tokens after the first, which may then come from the cache
    top_logprobs: int = 0  # also return so many likeliest tokens, wherever a logprob is returned
    salt: str | None = None  # only requests with the same salt share the prefix cache
    notes: Sequence[str] = ()  # flags for its `custom_params`: `TRACE`, `DIGESTS`, `NO_DRAFTS`
    hidden_states: bool = False  # also return the final hidden states, for head-only replay


@dataclass(frozen=True)
class Generated:
    """The sampler's answer to one request."""

    rollout: Rollout
    meta: Mapping[str, Any]  # SGLang's `meta_info`
    output_ids: Sequence[int] | None = None  # SGLang's second copy of the tokens, beside the one with their logprobs

    @property
    def prompt_logprobs(self) -> list[float]:
        """The logprob of each prompt token after the first, if they were asked for."""
        entries = self.meta.get("input_token_logprobs", [])
        return _logprobs(entries[1:])

    def top_prompt_logprobs(self, k: int) -> TopLogprobs:
        """Return the `k` likeliest tokens in the place of each of those prompt tokens."""
        return _top_logprobs(self.meta["input_top_logprobs"][1:], k)

    def top_sample_logprobs(self, k: int) -> TopLogprobs:
        """Return the `k` likeliest tokens at each sampled position."""
        return _top_logprobs(self.meta["output_top_logprobs"], k)


def request_body(requests: Sequence[Request]) -> dict[str, Any]:
    """Return the JSON body that asks for a batch of continuations."""
    body: dict[str, Any] = {
        "input_ids": [list(request.prompt) for request in requests],
        "sampling_params": [_sampling_params(request) for request in requests],
        "return_logprob": True,
        "logprob_start_len": [
            request.unscored_prompt if request.score_prompt else _NO_PROMPT_LOGPROBS for request in requests
        ],
    }
    if any(request.top_logprobs for request in requests):
        body["top_logprobs_num"] = [request.top_logprobs for request in requests]
    if any(request.adapter for request in requests):
        body["lora_path"] = [request.adapter or None for request in requests]
    if any(request.salt for request in requests):
        body["cache_salt"] = [request.salt or None for request in requests]
    if any(request.hidden_states for request in requests):
        body["return_hidden_states"] = True
    if any(request.params.return_routed_experts for request in requests):
        body["return_routed_experts"] = True
    return body


def _sampling_params(request: Request) -> dict[str, Any]:
    params = request.params
    notes = dict.fromkeys(request.notes, True)
    if params.record_kept_sets:
        notes[KEPT_SETS] = True
    # Every edit is named, so that none of the server's preferred ones applies.
    edits = edits_to_json(params)
    all_edits = {name: edits.get(name, neutral) for name, neutral in NEUTRAL_EDITS.items()}
    return {
        "max_new_tokens": params.max_tokens,
        "temperature": params.temperature,
        "top_k": params.top_k if params.top_k > 0 else -1,
        "top_p": params.top_p,
        "min_p": params.min_p,
        **all_edits,
        **params.grammars,
        "sampling_seed": params.seed,
        "stop": params.stop_strings,
        "stop_token_ids": params.stop_token_ids,
        "ignore_eos": params.ignore_eos,
        "custom_params": notes or None,
    }


def parse_answer(prompt: Sequence[int], answer: dict[str, Any], *, stamped: bool = True) -> Generated:
    """Read the answer to one request. All of the rollout but its prompt is what the sampler says that it did.

    A stock SGLang's answers are not `stamped`: they name no program, adapter or settings.
    """
    meta = answer["meta_info"]
    finish_reason = meta.get("finish_reason") or {}
    if finish_reason.get("type") == "abort":
        is_bad_request = finish_reason.get("status_code") == HTTPStatus.BAD_REQUEST
        error_class = InvalidInputError if is_bad_request else UnavailableError
        raise error_class(f"the sampler aborted the request: {finish_reason.get('message')}")

    entries = meta["output_token_logprobs"]
    tokens = [entry[1] for entry in entries]
    if len(tokens) != meta["completion_tokens"]:
        raise PreconditionError(f"the sampler gave {len(tokens)} logprobs for {meta['completion_tokens']} tokens")
    rollout = Rollout(
        prompt_ids=list(prompt),
        tokens=tokens,
        logprobs=_logprobs(entries),
        stop_reason="length" if finish_reason.get("type") == "length" else "stop",
        kept_sets=meta.get(KEPT_SETS),
        allowed_tokens=returned_masks(meta.get(ALLOWED_TOKENS)),
        large_kept_sets=returned_masks(meta.get(LARGE_KEPT_SETS)),
        hidden_states=scoring_states(meta["hidden_states"], len(tokens)) if meta.get("hidden_states") else None,
    )
    if stamped:
        rollout = _with_stamp(rollout, meta)
    return Generated(rollout, meta, output_ids=answer.get("output_ids"))


def returned_masks(entries: Sequence[Any] | None) -> TokenMasks | None:
    """Read a set of tokens for each token, in the form that `protocol` describes. Return None if there is no set."""
    masks: list[bytes] = []
    indices = []
    for entry in entries or ():
        if isinstance(entry, str):
            indices.append(len(masks))
            masks.append(base64.b64decode(entry))
        else:
            indices.append(entry)
    return TokenMasks(masks=masks, indices=indices) if masks else None


def _logprobs(entries: Sequence[Sequence[Any]]) -> list[float]:
    """Read SGLang's `[logprob, token, text]` entries. JSON has no NaN and no infinity, so it writes null for both."""
    return [math.nan if entry[0] is None else float(entry[0]) for entry in entries]


def _top_logprobs(positions: Sequence[Sequence[Sequence[Any]]], k: int) -> TopLogprobs:
    """Read each position's entries. SGLang fills them up with tokens from outside the sampling support."""
    rows = []
    for entries in positions:
        rows.append([(token, logprob) for logprob, token, _ in entries if _is_in_support(logprob)])
    return TopLogprobs.from_lists(rows, k)


def _is_in_support(logprob: float | None) -> bool:
    return logprob is not None and logprob > JSON_MINUS_INFINITY


def _with_stamp(rollout: Rollout, meta: Mapping[str, Any]) -> Rollout:
    """Add what only the plugin tells: the program, the adapter, the settings really used, and the experts' shape."""
    if not meta.get(STAMP):
        raise PreconditionError("the sampler's answer has no fingerprint, so it does not run the samebits plugin")
    stamp = json.loads(meta[STAMP][0])
    settings = stamp["sampling_params"]
    seed = settings.pop("sampling_seed")
    settings |= edits_from_json(settings)

    routed_experts = None
    if meta.get("routed_experts"):
        sequence_length = len(rollout.prompt_ids) + len(rollout.tokens)
        try:
            routed_experts = experts_from_json(returned_experts(meta, stamp, sequence_length))
        except ValueError as error:
            raise PreconditionError(f"the sampler's answer is wrong: {error}") from error
    return replace(
        rollout,
        sampling=SamplingParams(seed=seed, **settings),
        fingerprint=Fingerprint(**stamp["fingerprint"]),
        adapter_digest=stamp["adapter_digest"],
        routed_experts=routed_experts,
    )


def scoring_states(returned: Sequence[Any], count: int) -> NDArray[np.float32]:
    """Return the hidden states that scored the `count` sampled tokens, as `[count, hidden size]`.

    SGLang's `hidden_states` are blocks of rows for the prompt, and then one row for each decode step. The prompt's last
    row scored the first sampled token.
    """
    prompt_blocks = sum(1 for entry in returned if entry and isinstance(entry[0], list))
    rows = []
    if prompt_blocks:
        last_block = returned[prompt_blocks - 1]
        rows.extend(last_block[-1:])
    rows.extend(returned[prompt_blocks:])
    return np.array(rows[:count], dtype=np.float32)


def returned_experts(meta: Mapping[str, Any], stamp: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """Return SGLang's `routed_experts` with their shape, as in a rollouts file. `tokens` counts the prompt too."""
    positions = tokens - 1  # the last token never ran through the model
    return {"shape": [positions, *stamp["routing"]], "base64": meta["routed_experts"]}
