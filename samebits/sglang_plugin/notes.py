"""Notes: what a request can ask to be told about each of its tokens, through flags in its `custom_params`.

`samebits.sampler.protocol` names the flags. A request with a grammar gets its allowed tokens in the same way, unasked.
A note passes through these functions, in this order:

1. `begin_pass`, when the scheduler launches a batch;
2. `keep_digests`, in the model's forward pass;
3. `attach_step_notes`, in the sampling step;
4. `take_token_notes`, when the token is committed to its response.

`custom_params` lives as long as its request, so it also carries the notes from one of these stages to the next.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from samebits.sampler.digests import Digests
from samebits.sampler.protocol import ALLOWED_TOKENS, DIGESTS, KEPT_SETS, LARGE_KEPT_SETS, TRACE
from samebits_client.token_masks import NO_MASK, compress_bitmask

if TYPE_CHECKING:
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.req import Req
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo

STATE_KEY = "_samebits"  # in `custom_params`: the request's latest trace, and its digests that are not yet reported
_OUTPUT_ATTRIBUTE = "samebits_notes"  # of a step's output

TokenNotes = dict[str, Any]  # one token's notes, by their keys in the response

# For each request and key, the index of every distinct mask that it has been sent, by the mask's hash.
_sent_masks: WeakKeyDictionary[Req, dict[str, dict[bytes, int]]] = WeakKeyDictionary()


class _Trace(NamedTuple):
    """The note `TRACE`, which travels as a list."""

    batch_requests: int = 0
    batch_adapters: int = 0
    passes: int = 0  # of this request, with the present one


class _StepNotes(NamedTuple):
    by_row: dict[int, TokenNotes]
    width: int  # the rows of one request


def begin_pass(_result: None, info: SamplingBatchInfo, reqs: Sequence[Req], *args: object, **kwargs: object) -> None:
    """Show the model and the sampler each request's `custom_params`, and note the batch that it is in.

    Runs after `SamplingBatchInfo.set_launch_state`. SGLang passes `custom_params` on only to custom logit processors,
    which the plugin refuses.
    """
    params_by_row = [req.sampling_params.custom_params for req in reqs]
    info.custom_params = params_by_row
    if not any(params_by_row):
        return
    batch_adapters = len({req.lora_id for req in reqs})
    for params in params_by_row:
        if not params:
            continue
        state = params.setdefault(STATE_KEY, {TRACE: list(_Trace()), DIGESTS: []})
        passes = _Trace._make(state[TRACE]).passes + 1
        state[TRACE] = list(_Trace(batch_requests=len(reqs), batch_adapters=batch_adapters, passes=passes))


def rows_asking_for(info: SamplingBatchInfo | None, *flags: str) -> list[int]:
    """Return the indices of the batch's requests that ask for any of these notes."""
    params_by_row = getattr(info, "custom_params", None) or ()  # a batch that is being captured has none
    return [row for row, params in enumerate(params_by_row) if params and any(params.get(flag) for flag in flags)]


def keep_digests(info: SamplingBatchInfo, digests: Digests, *, positions: Sequence[int], ends: Sequence[int]) -> None:
    """Keep each asking request's rows of a pass's digests. `ends` has the row after each request's last."""
    table = digests.table()
    starts = [0, *ends]
    for request in rows_asking_for(info, DIGESTS):
        state = info.custom_params[request][STATE_KEY]
        rows = slice(starts[request], ends[request])
        is_first_pass = _Trace._make(state[TRACE]).passes == 1
        state[DIGESTS].append(
            {
                "operations": digests.operations if is_first_pass else None,
                "positions": positions[rows],
                "rows": table[rows].tolist(),
            }
        )


def attach_step_notes(output: LogitsProcessorOutput, info: SamplingBatchInfo, *, width: int) -> dict[int, TokenNotes]:
    """Put this step's notes on its output, by row, and return them so that the sampler can add its own.

    Each request has `width` rows.
    """
    notes_by_row: dict[int, TokenNotes] = {}
    for request in rows_asking_for(info, KEPT_SETS, TRACE, DIGESTS):
        params = info.custom_params[request]
        shared = {flag: params[STATE_KEY][flag] for flag in (TRACE, DIGESTS) if params.get(flag)}
        verify_pass = shared[DIGESTS].pop() if DIGESTS in shared and width > 1 else None
        for column in range(width):
            row_notes = dict(shared)
            if verify_pass:  # each token takes only its own row, so those of rejected drafts are never reported
                own = slice(column, column + 1)
                own_part = {"positions": verify_pass["positions"][own], "rows": verify_pass["rows"][own]}
                row_notes[DIGESTS] = [verify_pass | own_part]
            notes_by_row[request * width + column] = row_notes
    setattr(output, _OUTPUT_ATTRIBUTE, _StepNotes(notes_by_row, width))
    return notes_by_row


def take_token_notes(output: LogitsProcessorOutput, req: Req, *, request: int, column: int) -> TokenNotes:
    """Return the notes of a token of the batch's request of that index. Only a verify pass has columns above 0."""
    step = getattr(output, _OUTPUT_ATTRIBUTE, None)
    if step is None:
        return {}
    token_notes = dict(step.by_row.get(request * step.width + column, {}))
    if DIGESTS in token_notes:
        # A prompt's earlier chunks draw no token, so their digests have waited, and join this one's.
        waiting_passes = token_notes[DIGESTS]
        token_notes[DIGESTS] = list(waiting_passes)
        waiting_passes.clear()
    for key in (ALLOWED_TOKENS, LARGE_KEPT_SETS):
        if key in token_notes:
            token_notes[key] = _mask_entry(token_notes[key], sent=_sent_masks.setdefault(req, {}).setdefault(key, {}))
    return token_notes


def _mask_entry(bitmask: NDArray[np.uint8] | None, sent: dict[bytes, int]) -> str | int:
    """Return a mask in base64 the first time, and afterwards its index among the distinct ones."""
    if bitmask is None:
        return NO_MASK
    key = xxh3_128_digest(bitmask.data)
    if key in sent:
        return sent[key]
    sent[key] = len(sent)
    return base64.b64encode(compress_bitmask(bitmask.tobytes())).decode()
