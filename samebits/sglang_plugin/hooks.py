"""Every place where the plugin changes SGLang. A hook that cannot be applied stops the server, by name.

SGLang's hook registry patches a function or class by its dotted path, in one of four ways:

- REPLACE: the hook is called in the target's place.
- BEFORE: the hook is called first, with the target's arguments.
- AFTER: the hook is called last, with the target's result and then its arguments.
- AROUND: the hook is called with the target and then its arguments, and decides whether to call it.

Most targets are SGLang's internals. Each hook's docstring says what SGLang does there, and why that will not do.
"""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING, NamedTuple

from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_device
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs

from samebits.errors import UnsupportedError
from samebits.sampler.protocol import DIGESTS
from samebits.sglang_plugin import (
    NAME,
    TESTED_VERSION,
    admission,
    answers,
    edits,
    forking,
    grammar_errors,
    notes,
    openai_routes,
    stamp,
)
from samebits.sglang_plugin.adapters import AdapterSlots
from samebits.sglang_plugin.cache_backend import CacheBackend
from samebits.sglang_plugin.model import ExactModel
from samebits.sglang_plugin.refusals import check_refused_names_exist
from samebits.sglang_plugin.sampler import ExactSampler
from samebits.sglang_plugin.speculation import scheduling

if TYPE_CHECKING:
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
    from starlette.requests import Request

    from samebits.sglang_plugin.openai_routes import Answers

_log = logging.getLogger(__name__)


class Hook(NamedTuple):
    """One change to SGLang."""

    kind: HookType
    target: str  # a dotted path below `sglang.srt`
    function: Callable[..., object]


def _create_exact_sampler(backend: str | None = None) -> ExactSampler:
    """Give the model runner our sampling step.

    SGLang picks its sampler by `--sampling-backend`. But `--device cpu` resets that flag, so registering a backend by
    name is not enough.
    """
    return ExactSampler()


def _leave_backend_unwrapped(runner: ModelRunner, backend: AttentionBackend) -> AttentionBackend:
    """For Gated DeltaNet, SGLang would wrap our backend together with its own recurrent one, which has other bits."""
    return backend


def _require_exact_model(found: tuple[type, str], *args: object, **kwargs: object) -> None:
    """Check the class that SGLang found for the architecture. If our module fails to import, it picks its own."""
    model_class, _architecture = found
    if not issubclass(model_class, ExactModel):
        raise UnsupportedError(f"SGLang chose {model_class.__module__}.{model_class.__name__}, not the samebits model")


def _pin_memory_only_for_gpu(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    """SGLang pins the host buffer for routed experts through CUDA, which fails where there is no GPU."""
    if get_device().device != "cpu":
        original(*args, **kwargs)


def _schedule_versions_in_turn(
    original: Callable[..., bool], scheduler: Scheduler, req: Req, running_lora_ids: set[str | None]
) -> bool:
    """Let the first waiting request say which full weights run next.

    SGLang admits any request whose adapter fits the running batch, so a busy version would starve the others.
    """
    slots: AdapterSlots = scheduler.tp_worker.model_runner.lora_manager
    first_waiting = next(iter(scheduler.waiting_queue), req)
    is_its_turn = slots.version(req.lora_id) == slots.version(first_waiting.lora_id)
    return is_its_turn and original(scheduler, req, running_lora_ids)


def _watch_answers(
    original: Callable[..., Answers],
    manager: TokenizerManager,
    request: GenerateReqInput,
    http_request: Request | None = None,
) -> Answers:
    """Join the two hooks around `generate_request`, since SGLang warns if a target has several."""
    answers = openai_routes.record_answers(original, manager, request, http_request)
    return grammar_errors.with_fields_named(answers, request, http_request)


def _leave_graph_for_digests(
    original: Callable[..., bool], runner: DecodeCudaGraphRunner, forward_batch: ForwardBatch
) -> bool:
    """Run a decode step eagerly if a request asks for digests. SGLang's CUDA graph cannot show operations' outputs."""
    if notes.rows_asking_for(forward_batch.sampling_info, DIGESTS):
        return False
    return original(runner, forward_batch)


_OPENAI_ROUTE = "entrypoints.openai.serving_base.OpenAIServingBase"
_TOKENIZER_MANAGER = "managers.tokenizer_manager.TokenizerManager"
_SCHEDULER = "managers.scheduler.Scheduler"
_GRAPH_RUNNER = "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner"
_KV_POOL = "mem_cache.memory_pool.MHATokenToKVPool"
_POOL_SIZES = "mem_cache.kv_cache_configurator"
_SAMPLING_INFO = "sampling.sampling_batch_info.SamplingBatchInfo"
_RESULT_PROCESSOR = "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
_LOGPROB_PROCESSOR = "managers.scheduler_components.logprob_result_processor.SchedulerLogprobResultProcessor"

HOOKS = (
    # The server starts.
    Hook(HookType.AFTER, "entrypoints.engine._set_envs_and_config", forking.fork_if_safe),
    Hook(HookType.REPLACE, "layers.sampler.create_sampler", _create_exact_sampler),
    Hook(HookType.REPLACE, "layers.attention.attention_registry.attn_backend_wrapper", _leave_backend_unwrapped),
    Hook(HookType.REPLACE, "lora.lora_manager.LoRAManager", AdapterSlots),
    Hook(HookType.AFTER, "model_loader.utils.get_model_architecture", _require_exact_model),
    Hook(HookType.AROUND, "mem_cache.pool_host.common._cuda_host_register", _pin_memory_only_for_gpu),
    Hook(HookType.AROUND, "managers.utils.get_request_length_limits", admission.length_limits),
    # A request arrives.
    Hook(HookType.AROUND, f"{_OPENAI_ROUTE}.handle_request", openai_routes.add_rollouts),
    Hook(HookType.AROUND, f"{_TOKENIZER_MANAGER}.generate_request", _watch_answers),
    Hook(HookType.BEFORE, f"{_TOKENIZER_MANAGER}.generate_request", admission.choose_adapter),
    Hook(HookType.AROUND, f"{_TOKENIZER_MANAGER}._create_tokenized_object", admission.admit),
    # The scheduler runs a batch.
    Hook(HookType.AROUND, f"{_SCHEDULER}.can_schedule_lora_req", _schedule_versions_in_turn),
    Hook(HookType.AFTER, f"{_SAMPLING_INFO}.set_launch_state", notes.begin_pass),
    Hook(HookType.AROUND, f"{_GRAPH_RUNNER}.can_run_graph", _leave_graph_for_digests),
    Hook(HookType.REPLACE, "sampling.sampling_pipeline._adjust_before_watermark", edits.leave_logits_alone),
    Hook(HookType.REPLACE, "sampling.penalties.PenaltyStatePool.accumulate", edits.count_tokens),
    # It speculates.
    Hook(HookType.REPLACE, "speculative.spec_info.SpeculativeAlgorithm.create_worker", scheduling.worker_class),
    Hook(HookType.REPLACE, "sampling.sampling_params_pool._any_row_with_seed", scheduling.any_row_draws),
    Hook(HookType.AROUND, f"{_SCHEDULER}._handle_generate_request", scheduling.allow_min_p),
    Hook(HookType.AROUND, "mem_cache.allocation.assign_req_to_token_pool_func", scheduling.extend_page_table),
    Hook(HookType.AROUND, "managers.overlap_utils.decide_needs_cpu_seq_lens", scheduling.needs_lengths_on_host),
    Hook(HookType.REPLACE, f"{_KV_POOL}._init_kv_copy_and_warmup", scheduling.skip_kv_mover),
    Hook(HookType.REPLACE, f"{_POOL_SIZES}._pd_prefill_skips_mamba_spec_state", scheduling.skip_states_of_drafts),
    # An answer leaves.
    Hook(HookType.AFTER, f"{_RESULT_PROCESSOR}._maybe_collect_customized_info", stamp.stamp_response),
    Hook(HookType.AFTER, f"{_LOGPROB_PROCESSOR}.add_logprob_return_values", answers.drop_unwanted_token),
    Hook(HookType.AFTER, f"{_LOGPROB_PROCESSOR}._process_input_token_logprobs", answers.restore_prompt_ids),
    Hook(HookType.AFTER, f"{_TOKENIZER_MANAGER}.update_request_meta_info", answers.drop_others_notes),
    Hook(HookType.AFTER, f"{_SCHEDULER}.get_internal_state", stamp.describe_server),
)


def install() -> None:
    """Register our attention backend with SGLang, and apply every hook."""
    sglang_version = version("sglang")
    if sglang_version != TESTED_VERSION:
        _log.warning(
            "samebits is tested with SGLang %s, not %s: verify rollouts before you rely on it",
            TESTED_VERSION,
            sglang_version,
        )
    check_refused_names_exist(flags=ServerArgs, request=GenerateReqInput, parameters=SamplingParams)
    add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(CacheBackend)
    _apply_hooks(sglang_version)


def _apply_hooks(sglang_version: str) -> None:
    """Check each target before and after, since SGLang only logs a hook that it could not apply."""
    originals = {}
    for hook in HOOKS:
        target = f"sglang.srt.{hook.target}"
        try:
            originals[target] = pkgutil.resolve_name(target)
        except (ImportError, AttributeError) as error:
            raise UnsupportedError(f"SGLang {sglang_version} lacks the hook target {target} ({error})") from error
        HookRegistry.register(target, hook.function, hook.kind)
    HookRegistry.apply_hooks()
    for target, original in originals.items():
        if pkgutil.resolve_name(target) is original:
            raise UnsupportedError(f"SGLang {sglang_version} did not apply the hook on {target}")
