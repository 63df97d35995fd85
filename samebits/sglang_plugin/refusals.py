"""The SGLang flags and request fields under which logprobs could not be replayed. Each is refused with its reason."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from samebits.errors import UnsupportedError
from samebits.head.sampling import UNMODELLED, refuse_unmodelled
from samebits.models.base import LanguageModel
from samebits.parallel.tensor import check_shares
from samebits.sglang_plugin import NAME
from samebits.sglang_plugin.speculation.flags import NGRAM
from samebits_client.sampling_params import GRAMMARS, NEUTRAL_EDITS

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.server_args import ServerArgs


@dataclass(frozen=True, kw_only=True)
class _Refusal:
    """Some of SGLang's flags, by their fields in `ServerArgs`, that must be unset or have an `allowed` value."""

    flags: tuple[str, ...]
    allowed: tuple[object, ...] = ()
    reason: str


_OTHER_ARITHMETIC = "it runs arithmetic other than the exact program's"
_OTHER_WEIGHTS = "the served weights would not be the checkpoint's"
_OTHER_LAYOUT = "the plugin shards a model only by --tp-size; for more throughput, start several samplers"
_OFF_DEVICE = "the plugin keeps its tensors on the device"
_EDITS_LOGITS = "it changes the logits in a way that replay cannot model"

_REFUSED_FLAGS = (
    _Refusal(
        flags=("speculative_algorithm",),
        allowed=(NGRAM,),  # `speculation.flags` turns each algorithm that is served into this one
        reason="its verify step does not draw tokens by the exact head's rule",
    ),
    _Refusal(flags=("grammar_backend",), allowed=("xgrammar", "none"), reason="the plugin reads only xgrammar's masks"),
    _Refusal(
        flags=("kv_cache_dtype",),
        allowed=("auto", "bf16", "bfloat16"),
        reason="a cache in another precision changes attention's bits",
    ),
    _Refusal(
        flags=("mamba_ssm_dtype",),
        allowed=("float32",),
        reason="a recurrent state in another precision changes its bits",
    ),
    _Refusal(flags=("dtype",), allowed=("auto", "bfloat16"), reason="the exact program is in bfloat16"),
    _Refusal(flags=("quantization", "modelopt_quant", "quantize_and_serve", "rl_quant_profile"), reason=_OTHER_WEIGHTS),
    _Refusal(flags=("load_format",), allowed=("auto", "safetensors"), reason=_OTHER_WEIGHTS),
    _Refusal(
        flags=("json_model_override_args",), allowed=("{}",), reason="the trainer reads config.json, so edit that"
    ),
    _Refusal(
        flags=("model_config_parser",), allowed=(NAME,), reason="SGLang would lay its caches out for its own kernels"
    ),
    _Refusal(flags=("model_impl",), allowed=("auto", "sglang"), reason=_OTHER_ARITHMETIC),
    _Refusal(
        flags=("attention_backend", "prefill_attention_backend", "decode_attention_backend"),
        allowed=(NAME,),
        reason=_OTHER_ARITHMETIC,
    ),
    _Refusal(
        flags=(
            "enable_torch_compile",
            "enable_deterministic_inference",
            "rl_on_policy_target",
            "dllm_algorithm",
            "is_embedding",
            "enable_mis",
            "training_free_loop",
            "forward_hooks",
            "enable_two_batch_overlap",
            "enable_nvidia_megakernel",
            "enable_hisparse",
            "enable_page_major_kv_layout",
            "enable_unified_memory",
            "enable_linear_replayssm",
            "enable_int8_mamba_checkpoint",
            "enable_multimodal",
        ),
        reason=_OTHER_ARITHMETIC,
    ),
    _Refusal(
        flags=("enable_watermark", "enable_custom_logit_processor", "enable_strict_thinking"), reason=_EDITS_LOGITS
    ),
    _Refusal(
        flags=(
            "pp_size",
            "dp_size",
            "attn_dp_size",
            "attn_cp_size",
            "dcp_size",
            "ep_size",
            "moe_dp_size",
            "dwdp_size",
            "dense_dwdp_size",
            "shared_experts_dwdp_size",
            "lm_head_vp_size",
        ),
        allowed=(1,),
        reason=_OTHER_LAYOUT,
    ),
    _Refusal(flags=("enable_prefill_cp", "enable_kv_cache_sharding"), reason=_OTHER_LAYOUT),
    _Refusal(
        flags=("disaggregation_mode",),
        allowed=("null",),
        reason="a rollout's prefill and decode must run in one sampler",
    ),
    _Refusal(flags=("cpu_offload_gb", "enable_lora_overlap_loading", "enable_paged_experts"), reason=_OFF_DEVICE),
    _Refusal(flags=("offload_group_size",), allowed=(-1,), reason=_OFF_DEVICE),
    _Refusal(flags=("weight_cache_mode",), allowed=("off",), reason=_OTHER_WEIGHTS),
    _Refusal(
        flags=("enable_return_indexer_topk", "enable_return_aux_hidden_states"),
        reason="the plugin does not fill that output",
    ),
    _Refusal(
        flags=("tokenizer_worker_num",), allowed=(1,), reason="SGLang loads adapters only with one tokenizer worker"
    ),
    _Refusal(flags=("allow_auto_truncate",), reason="the sampler would score another prompt than the one recorded"),
)
_REFUSED_REQUEST_FIELDS = (
    "image_data",
    "video_data",
    "audio_data",
    "input_embeds",
    "positional_embed_overrides",
    "custom_logit_processor",
    "bidir_prefix_len",
    "decision_layout",
    "multi_item_delimiter_indices",
    "token_indices_to_pool",
    "token_ids_logprob_rows",
    "max_thinking_tokens",
)
# SGLang fills these in itself, and trusts them if a request has them.
_INTERNAL_PARAMETERS = ("stop_strs", "stop_regex_strs", "stop_str_max_len", "stop_regex_max_len", "is_normalized")


def check_refused_names_exist(*, flags: type, request: type, parameters: type) -> None:
    """Check SGLang's three classes for every name that is refused. A renamed one would pass unseen."""
    for refusal in _REFUSED_FLAGS:
        _require_fields(flags, refusal.flags)
    _require_fields(request, _REFUSED_REQUEST_FIELDS)
    _require_fields(parameters, [*UNMODELLED, *NEUTRAL_EDITS, *GRAMMARS, *_INTERNAL_PARAMETERS])


@cache
def _field_names(sglang_class: type) -> frozenset[str]:
    return frozenset(inspect.signature(sglang_class).parameters)


def _require_fields(sglang_class: type, names: Iterable[str]) -> None:
    for name in names:
        if name not in _field_names(sglang_class):
            raise UnsupportedError(f"SGLang's {sglang_class.__name__} has no field {name}, which the plugin must check")


def check_flags(server_args: ServerArgs) -> None:
    """Refuse the flags and variables under which the sampler would not be exact."""
    for refusal in _REFUSED_FLAGS:
        for name in refusal.flags:
            value = getattr(server_args, name, None)
            if value and value not in refusal.allowed:
                raise UnsupportedError(f"SGLang's {_as_typed(name, value)} is refused: {refusal.reason}")
    if os.environ.get("SGLANG_SANITIZE_NAN_LOGITS", "").lower() in ("1", "true", "yes", "y"):
        raise UnsupportedError(f"SGLANG_SANITIZE_NAN_LOGITS is refused: {_EDITS_LOGITS}")


def _as_typed(name: str, value: object) -> str:
    """Return a field of `ServerArgs` as it stands on a command line."""
    flag = "--" + name.replace("_", "-")
    return flag if value is True else f"{flag} {value}"


def check_tensor_parallelism(model: LanguageModel, count: int) -> None:
    """Refuse a `--tp-size` whose ranks would get unequal numbers of heads. SGLang gives each a cache of one shape."""
    check_shares(model, count, flag="--tp-size")
    for branch in model.branches:
        if not branch.mixes_rows:  # then it has no cache
            continue
        share_widths = set()
        for rank in range(count):
            output_ranges = branch.share(count, rank).in_proj
            share_widths.add(tuple(len(outputs) for outputs in output_ranges))
        if len(share_widths) > 1:
            raise UnsupportedError(
                f"--tp-size {count} is impossible: the heads of {branch.name} do not share out evenly"
            )


def check_request(request: GenerateReqInput) -> None:
    """Refuse a request that replay could not model. The error is a ValueError, which SGLang answers with status 400."""
    parameters = request.sampling_params or {}
    refuse_unmodelled(parameters.get)
    for name in _INTERNAL_PARAMETERS:
        if name in parameters:
            raise UnsupportedError(f"sampling_params.{name} is the server's own, and no request may set it")
    for name in _REFUSED_REQUEST_FIELDS:
        if getattr(request, name, None) not in (None, [], 0):
            raise UnsupportedError(f"{name} is not supported by the samebits sampler: replay cannot model it")
