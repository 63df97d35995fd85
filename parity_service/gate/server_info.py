"""What a sampler says about itself at `/server_info`: its limits, its flags, and what the plugin has loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from samebits.sampler.protocol import STAMP
from samebits_client import Fingerprint

_DEFAULT_DEVICE_ADAPTERS = 8


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    """The part of `/server_info` that the gate uses. A limit is None if the sampler has or reports none."""

    sglang_version: str
    on_gpu: bool
    returns_hidden_states: bool
    has_tokenizer: bool

    kv_cache_tokens: int
    page_size: int
    has_prefix_cache: bool
    prefill_chunk_size: int  # 0 if chunked prefill is off
    max_prompt_tokens: int | None
    max_running_requests: int | None
    max_queued_requests: int | None
    graph_batch_sizes: Sequence[int]  # the batch sizes for which it has captured a decode CUDA graph

    max_lora_rank: int
    adapters_per_batch: int  # beside the base model
    max_loaded_adapters: int | None

    fingerprint: Fingerprint | None  # None without the plugin
    has_logit_edits: bool  # whether the plugin serves them
    has_grammars: bool
    drafter: str | None  # with speculative decoding: the algorithm's name
    verify_width: int  # and a request's rows in a verify pass
    loaded_adapters: Mapping[str, str]  # their digests, by the names that requests use

    @staticmethod
    def from_json(info: Mapping[str, Any]) -> "ServerInfo":
        """Read SGLang's answer, which has its flags at the top and its scheduler's state in `internal_states`."""
        schedulers = info.get("internal_states") or [{}]
        scheduler = schedulers[0]
        plugin = scheduler.get(STAMP) or {}
        returns_hidden_states = (
            info.get("enable_return_hidden_states") or info.get("return_hidden_states_mode") == "full"
        )
        max_running = scheduler.get("effective_max_running_requests_per_dp") or info.get("max_running_requests")
        return ServerInfo(
            sglang_version=str(info.get("version", "")),
            on_gpu=info.get("device") != "cpu",
            returns_hidden_states=bool(returns_hidden_states),
            has_tokenizer=not info.get("skip_tokenizer_init"),
            kv_cache_tokens=info["max_total_num_tokens"],
            page_size=info.get("page_size") or 1,
            has_prefix_cache=not info.get("disable_radix_cache"),
            prefill_chunk_size=max(info.get("chunked_prefill_size") or 0, 0),
            max_prompt_tokens=info.get("max_req_input_len"),
            max_running_requests=max_running,
            max_queued_requests=info.get("max_queued_requests"),
            graph_batch_sizes=scheduler.get("decode_cuda_graph_bs") or [],
            max_lora_rank=info.get("max_lora_rank") or 1,
            adapters_per_batch=max((info.get("max_device_loras") or _DEFAULT_DEVICE_ADAPTERS) - 1, 1),
            max_loaded_adapters=info.get("max_host_loras"),
            fingerprint=Fingerprint(**plugin["fingerprint"]) if plugin else None,
            has_logit_edits=bool(plugin.get("logit_edits")),
            has_grammars=bool(plugin.get("grammars")),
            drafter=plugin.get("drafter"),
            verify_width=info.get("speculative_num_draft_tokens") or 1,
            loaded_adapters=plugin.get("adapters", {}),
        )

    @property
    def is_stock(self) -> bool:
        """Whether the sampler runs without the plugin."""
        return self.fingerprint is None

    @property
    def loaded_digests(self) -> list[str]:
        """The distinct digests of the adapters that the sampler had loaded."""
        return list(dict.fromkeys(self.loaded_adapters.values()))
