"""DeepSeek-V4's compressed KV cache, on SGLang's two pools for models with sliding-window attention (SWA).

SGLang gives each token a slot in its full pool, and one in its small SWA pool, which it takes back once the token has
left the window. Its prefix cache knows both. But attention reads recent keys and entries from one matrix, which cannot
lie in two pools. So the buffers are ours, and SGLang only hands out their slots and sets their memory aside.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from samebits.errors import UnsupportedError
from samebits.layers.compressed_cache import PAGE_SIZE, WINDOW_SHARE, CacheShape, LayerCache

if TYPE_CHECKING:
    from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
    from sglang.srt.server_args import ServerArgs

_MIN_WINDOW_SLOTS = 8192  # so that a small cache still has room for a batch
_UNCHUNKED = -1  # as a --chunked-prefill-size
_UNUSED_WIDTH = 8  # of the keys and values that SGLang allocates
# These would move or resize SGLang's buffers, and leave ours as they are. The launcher drops them from a command.
_REFUSED_FLAGS = (
    "disable_hybrid_swa_memory",
    "enable_hierarchical_cache",
    "enable_unified_cache_external_linker",
    "enable_lmcache",
    "enable_flexkv",
)
_REFUSED_VARIABLE = "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING"


def config_fields(shapes: Sequence[CacheShape]) -> dict[str, object]:
    """Return the fields of a config under which SGLang sets aside the memory of these layers' caches.

    Its first layer stands for all entries, and the others share out the window slots' values. SGLang counts a token
    as `head_dim + v_head_dim` values, but for an architecture that it does not know it allocates `head_dim` twice.
    """
    window_layers = len(shapes) - 1
    if not window_layers:
        raise UnsupportedError("a sampler needs at least two layers of DeepSeek-V4, one for each of SGLang's pools")
    window_values = sum(shape.values_per_window_slot for shape in shapes)
    return {
        "is_hybrid_swa": True,
        "hybrid_layer_pattern": [0] + [1] * window_layers,
        "sliding_window": max(shape.reach for shape in shapes),
        "head_dim": _UNUSED_WIDTH,
        "v_head_dim": _UNUSED_WIDTH + sum(shape.values_per_slot for shape in shapes),
        "swa_head_dim": _UNUSED_WIDTH,
        "swa_v_head_dim": _UNUSED_WIDTH + math.ceil(window_values / window_layers),
    }


def default_flags(cache_tokens: int | None) -> list[str]:
    """Return SGLang's flags for a cache of so many tokens, or with None for one that fills a GPU."""
    share = min(1.0, max(WINDOW_SHARE, _MIN_WINDOW_SLOTS / cache_tokens)) if cache_tokens else WINDOW_SHARE
    return [f"--page-size={PAGE_SIZE}", f"--swa-full-tokens-ratio={share}"]


def fitted_flags(*, page_size: int, chunk_size: int | None) -> list[str]:
    """Return flags that override the given sizes with the nearest that this cache can take. They change no bit."""
    fitted_page_size = math.lcm(page_size, PAGE_SIZE)
    flags = [] if fitted_page_size == page_size else [f"--page-size={fitted_page_size}"]
    if chunk_size == _UNCHUNKED:  # A whole prompt must then fit the window pool.
        flags.append("--swa-full-tokens-ratio=1")
    elif chunk_size and chunk_size % fitted_page_size:
        flags.append(f"--chunked-prefill-size={math.ceil(chunk_size / fitted_page_size) * fitted_page_size}")
    return flags


def unusable_switches(arguments: Sequence[str]) -> list[str]:
    """Return those of a command's flags that this cache must do without. They change only speed and memory."""
    return [_spelt(name) for name in _REFUSED_FLAGS if _spelt(name) in arguments]


def _spelt(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_flags(server_args: ServerArgs) -> None:
    """Refuse the flags and variables under which SGLang's slots would not describe our buffers."""
    if server_args.page_size % PAGE_SIZE:
        raise UnsupportedError(f"DeepSeek-V4's cache needs a --page-size that is a multiple of {PAGE_SIZE}")
    if server_args.chunked_prefill_size == _UNCHUNKED and server_args.swa_full_tokens_ratio < 1:
        raise UnsupportedError(
            "--chunked-prefill-size -1 needs --swa-full-tokens-ratio 1: a whole prompt must then fit the window pool"
        )
    given = [_spelt(name) for name in _REFUSED_FLAGS if getattr(server_args, name)]
    if os.environ.get(_REFUSED_VARIABLE, "").lower() in ("1", "true", "yes", "y"):
        given.append(_REFUSED_VARIABLE)
    if given:
        raise UnsupportedError(f"SGLang's {given[0]} is refused: DeepSeek-V4's cache is not in SGLang's own buffers")


def allocate(shapes: Sequence[CacheShape], pool: SWAKVPool, device: torch.device) -> list[LayerCache]:
    """Return each layer's buffers. SGLang's sizes leave out the first page, which it gives to no token."""
    slots = pool.size + pool.page_size
    window_slots = pool.size_swa + pool.page_size
    return [LayerCache(shape, slots=slots, window_slots=window_slots, device=device) for shape in shapes]
