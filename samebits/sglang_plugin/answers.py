"""Hooks that correct SGLang's answers, so that a request's answer does not depend on the others in its batch.

Each runs after one of SGLang's methods, and is given that method's result and then its arguments.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from samebits.sampler.protocol import NOTES

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler_components.logprob_result_processor import SchedulerLogprobResultProcessor
    from sglang.srt.managers.tokenizer_manager import TokenizerManager


def drop_others_notes(
    _result: None, manager: TokenizerManager, meta_info: dict[str, Any], *args: object, **kwargs: object
) -> None:
    """Remove the notes that only other requests asked for.

    Runs after `update_request_meta_info` has filled a response. If one request of a batch asks for a note, SGLang gives
    the others a list of nulls under its key.
    """
    for key in NOTES:
        if key not in meta_info:
            continue
        entries = meta_info[key]
        if not entries or entries[0] is None:
            del meta_info[key]


def drop_unwanted_token(
    _result: int, processor: SchedulerLogprobResultProcessor, row: int, req: Req, *args: object, **kwargs: object
) -> None:
    """Remove the logprob of a token that the request did not ask for.

    Runs after `add_logprob_return_values` has recorded a prefill's logprobs. Beside requests that draw, SGLang draws
    for one with `max_new_tokens=0` too, and would return that logprob without its token.
    """
    if req.sampling_params.max_new_tokens == 0:
        req.logprob.output_token_logprobs_val.clear()
        req.logprob.output_token_logprobs_idx.clear()


def restore_prompt_ids(
    _result: None, processor: SchedulerLogprobResultProcessor, req: Req, *args: object, **kwargs: object
) -> None:
    """Report the prompt's own ids beside its logprobs.

    Runs after `_process_input_token_logprobs`, which takes the vocabulary's last id for an image's placeholder, and
    reports it as 0.
    """
    req.logprob.input_token_logprobs_idx = list(req.origin_input_ids[req.logprob_start_len :])
