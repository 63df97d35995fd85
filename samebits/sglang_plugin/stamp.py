"""Hooks that say what really served: the fingerprint and adapter in each response, and in `/server_info`.

SGLang falls back to its own parts in silence when one of ours fails to load. So the fingerprint is only ever read from
the live objects, after checking that each of them is ours.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from samebits.errors import UnsupportedError
from samebits.head.sampling import NO_TOP_K
from samebits.sampler.protocol import STAMP
from samebits.sglang_plugin import edits, notes
from samebits.sglang_plugin.cache_backend import CacheBackend
from samebits.sglang_plugin.model import ExactModel
from samebits.sglang_plugin.sampler import ExactSampler
from samebits.sglang_plugin.speculation import flags

if TYPE_CHECKING:
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.io_struct import GetInternalStateReqOutput
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.batch_result_processor import SchedulerBatchResultProcessor
    from sglang.srt.model_executor.model_runner import ModelRunner


def _live_model(runner: ModelRunner) -> ExactModel:
    """Return the model that serves, if it, the sampler and the attention backend are all ours."""
    live_parts = {
        ExactModel: runner.model,
        ExactSampler: runner.sampling_pipeline.sampler,
        CacheBackend: runner.attn_backend,
    }
    for our_class, part in live_parts.items():
        if not isinstance(part, our_class):
            raise UnsupportedError(
                f"SGLang runs its own {type(part).__name__} in place of samebits' {our_class.__name__}"
            )
    return runner.model


def _stamp_of(req: Req, model: ExactModel) -> dict[str, object]:
    """Return all that replay needs beside the tokens: the program, the adapter, and the settings really used."""
    parameters = req.sampling_params
    stamp: dict[str, object] = {
        "fingerprint": asdict(model.fingerprint),
        "adapter_digest": model.adapters.digests[req.lora_id] if model.adapters and req.lora_id else "",
        "sampling_params": {
            "temperature": parameters.temperature,
            "top_k": parameters.top_k if parameters.top_k < NO_TOP_K else -1,
            "top_p": parameters.top_p,
            "min_p": parameters.min_p,
            **edits.stamp_fields(req, model.model.vocabulary),
            "sampling_seed": parameters.sampling_seed,
        },
    }
    routing = model.model.routing
    if routing:
        stamp["routing"] = [routing.layers, routing.count]  # the shape of one position's routed experts
    return stamp


def stamp_response(
    _result: None,
    processor: SchedulerBatchResultProcessor,
    request: int,
    req: Req,
    output: LogitsProcessorOutput,
    num_new_tokens: int = 1,
) -> None:
    """Add the stamp to a response with its first token, and with each token the notes that it asked for.

    Runs after `_maybe_collect_customized_info`, which SGLang calls whenever a request commits tokens. What is in
    `req.customized_info` reaches the response's `meta_info`.
    """
    if req.customized_info is None or STAMP not in req.customized_info:
        model = _live_model(processor.model_worker.model_runner)
        stamp = json.dumps(_stamp_of(req, model))
        req.customized_info = {**(req.customized_info or {}), STAMP: [stamp]}
    for column in range(num_new_tokens):
        for key, note in notes.take_token_notes(output, req, request=request, column=column).items():
            req.customized_info.setdefault(key, []).append(note)


def describe_server(result: GetInternalStateReqOutput, scheduler: Scheduler, *args: object, **kwargs: object) -> None:
    """Add the fingerprint and each loaded adapter's digest to `/server_info`.

    Runs after `Scheduler.get_internal_state`, whose result that route shows.
    """
    model = _live_model(scheduler.tp_worker.model_runner)
    digests_by_name = {}
    if model.adapters:
        for lora_id, ref in model.adapters.lora_refs.items():
            digests_by_name[ref.lora_name] = model.adapters.digests[lora_id]
    result.internal_state[STAMP] = {
        "fingerprint": asdict(model.fingerprint),
        "adapters": digests_by_name,
        # Earlier releases refuse these three, so the gate has to know.
        "logit_edits": True,
        "grammars": scheduler.grammar_manager.grammar_backend is not None,
        "drafter": flags.drafter_name(),
    }
