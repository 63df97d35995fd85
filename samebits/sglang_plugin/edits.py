"""Hooks for the logit edits: the penalties, `min_new_tokens` and `logit_bias`.

SGLang keeps the state. Its tables on the device count each request's output tokens, through chunked prefill, retraction
and overlapped steps. The arithmetic is the head's own, since SGLang's runs under `torch.compile`, whose bits the
trainer could not rely on.
"""

from __future__ import annotations

from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.sampling.penalties import _stop_token_ids
from torch import Tensor

from samebits.errors import InvalidInputError
from samebits.head.edits import Bias, Edits, Forbidden, Penalties
from samebits.head.sampling import check_edits, check_recorded_edits
from samebits_client import SamplingParams
from samebits_client.rollout_json import edits_from_json, edits_to_json
from samebits_client.sampling_params import NEUTRAL_EDITS

if TYPE_CHECKING:
    from collections.abc import Mapping

    from sglang.srt.managers.req import Req
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from sglang.srt.sampling.penalties import PenaltyRows, PenaltyStatePool, PenaltyTables
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
    from sglang.srt.sampling.sampling_params import SamplingParams as SglangParams

    from samebits.sglang_plugin.drafts import Drafts
    from samebits.sglang_plugin.grammars import StepMasks


def _read(given: Mapping[str, Any]) -> SamplingParams:
    try:
        return SamplingParams(**edits_from_json(given))
    except ValueError as error:
        raise InvalidInputError(str(error)) from None


def _used_by(req: Req | SimpleNamespace, vocabulary: int) -> SamplingParams:
    """Return a request's edits, with the very tokens that SGLang's table will hold back for `min_new_tokens`."""
    params = _read({name: getattr(req.sampling_params, name) for name in NEUTRAL_EDITS})
    if not params.min_new_tokens:
        return params
    return replace(params, suppressed_token_ids=sorted(_stop_token_ids(req, vocabulary)))


def check_given(given: Mapping[str, Any], vocabulary: int) -> None:
    """Check the edits in a request's `sampling_params` before SGLang does, since not all its errors name the field."""
    check_edits(_read(given), vocabulary)


def admit(parameters: SglangParams, manager: TokenizerManager) -> None:
    """Check the edits again, now that SGLang has merged in the server's preferred ones, and normalise the bias."""
    config = manager.model_config
    req = SimpleNamespace(sampling_params=parameters, eos_token_ids=config.hf_eos_token_id, tokenizer=manager.tokenizer)
    params = _used_by(req, config.vocab_size)
    if params.min_new_tokens and not params.suppressed_token_ids:
        raise InvalidInputError("min_new_tokens has no token to hold back: this model has no end token")
    check_recorded_edits(params, config.vocab_size)
    # A huge integer would not fit into the scheduler's message, and an empty bias would still cost each step time.
    parameters.logit_bias = edits_to_json(params).get("logit_bias")


def stamp_fields(req: Req, vocabulary: int) -> dict[str, Any]:
    """Return a request's edits as a rollouts file has them, or nothing if it has none."""
    return edits_to_json(_used_by(req, vocabulary))


def leave_logits_alone(*args: object, **kwargs: object) -> None:
    """Replaces `_adjust_before_watermark`, the stage of SGLang's sampling step that applies its own edits."""


def count_tokens(
    pool: PenaltyStatePool, requests: Tensor, table_rows: Tensor, tokens: Tensor, accept_mask: Tensor | None
) -> None:
    """Add a step's `tokens` `[batch, width]` of these `requests` to their `table_rows`, where `accept_mask` is set.

    Replaces `PenaltyStatePool.accumulate`, which on a GPU builds a kernel with nvcc.
    """
    tables = pool.live_tables()
    if tables is None:
        return
    tokens = tokens[requests].long()
    is_counted = (tokens >= 0) & (tokens < pool.vocab_size)  # logits that are NaN may give any id
    if accept_mask is not None:
        is_counted &= accept_mask[requests]
    increments = is_counted.int()
    cells = table_rows[:, None] * pool.vocab_size + tokens.clamp(0, pool.vocab_size - 1)
    tables.counts.view(-1).index_add_(0, cells.flatten(), increments.flatten())
    tables.lens.index_add_(0, table_rows, increments.sum(dim=1, dtype=torch.int32))


def edit_logits(logits: Tensor, info: SamplingBatchInfo, *, drafts: Drafts | None, masks: StepMasks | None) -> None:
    """Edit a step's logits `[rows, vocabulary]` in place, by the head's rules. Only a verify pass has `drafts`."""
    if info.penalties is None and info.logit_bias is None and masks is None:
        return
    edits = Edits() if info.penalties is None else _from_tables(info.penalties, drafts)
    if masks is not None:
        edits = replace(edits, grammar=masks.forbidden(logits))
    if info.logit_bias is not None:
        entries = info.logit_bias
        index = (_rows(entries.rows, drafts), entries.token_ids[:, None])
        edits = replace(edits, bias=Bias(index=index, values=entries.values[:, None]))
    edits.apply(logits)


def _rows(requests: Tensor, drafts: Drafts | None) -> Tensor:
    """Return the rows `[count, width]` of these `requests` `[count]`. Without drafts the width is 1."""
    return drafts.rows_of(requests) if drafts else requests[:, None]


def _from_tables(batch: PenaltyRows, drafts: Drafts | None) -> Edits:
    """Return the edits that depend on the output so far, for those of a batch's requests that have any.

    In a verify pass, a row's output also has the drafts up to its own.
    """
    tables = batch.pool.live_tables()
    if tables is None:  # All of them have ended, and the overlap scheduler will drop this step's tokens.
        return Edits()
    in_use = batch._params(tables)  # None for each edit that no request of the batch has
    has_penalty = any(values is not None for values in (in_use.frequency, in_use.presence, in_use.repetition))
    return Edits(
        penalties=_penalties(batch, tables, drafts) if has_penalty else None,
        forbidden=None if in_use.min_new_tokens is None else _early_stop_tokens(batch, tables, drafts),
    )


def _penalties(batch: PenaltyRows, tables: PenaltyTables, drafts: Drafts | None) -> Penalties:
    table_rows = batch.penalty_indices
    counts = tables.counts[table_rows, None]  # [requests, 1, vocabulary]
    if drafts:
        inputs = drafts.tokens[batch.rows].clamp(min=0)
        is_input = counts.new_zeros(*inputs.shape, batch.pool.vocab_size).scatter_(2, inputs[:, :, None], 1)
        is_input[:, 0] = 0  # the table has the first row's input already
        counts = counts + is_input.cumsum(dim=1, dtype=counts.dtype)
    return Penalties(
        index=(_rows(batch.rows, drafts), slice(None)),
        counts=counts,
        frequency=tables.frequency[table_rows, None, None],
        presence=tables.presence[table_rows, None, None],
        repetition=tables.repetition[table_rows, None, None],
    )


def _early_stop_tokens(batch: PenaltyRows, tables: PenaltyTables, drafts: Drafts | None) -> Forbidden:
    table_rows = batch.penalty_indices
    stop_tokens = tables.stop_token_ids[table_rows]  # padded with the id after the vocabulary's last
    is_stop = torch.zeros(len(table_rows), batch.pool.vocab_size + 1, dtype=torch.bool, device=table_rows.device)
    is_stop.scatter_(1, stop_tokens, value=True)
    output_lengths = tables.lens[table_rows, None] + (drafts.columns if drafts else 0)  # [requests, width]
    is_too_short = output_lengths < tables.min_new_tokens[table_rows, None]
    mask = is_too_short[:, :, None] & is_stop[:, None, :-1]
    return Forbidden(index=(_rows(batch.rows, drafts), slice(None)), mask=mask)
