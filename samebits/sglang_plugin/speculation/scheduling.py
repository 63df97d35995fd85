"""Hooks that lift what SGLang gives up, or needs compiled kernels for, when it speculates."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch import Tensor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.managers.scheduler import Scheduler


def worker_class(algorithm: SpeculativeAlgorithm, server_args: object) -> type:
    """Give the scheduler our worker. It is imported only now, which saves other servers SGLang's speculative parts."""
    from samebits.sglang_plugin.speculation.worker import SpeculativeWorker

    return SpeculativeWorker


def any_row_draws(has_seed: NDArray[np.bool_], top_ks: NDArray[np.int32]) -> bool:
    """Say whether a batch needs its seeds. Replaces `_any_row_with_seed`, which drops them under speculation."""
    return bool((has_seed & (top_ks > 1)).any())


def allow_min_p(
    original: Callable[..., None],
    scheduler: Scheduler,
    request: TokenizedGenerateReqInput,
    *args: object,
    **kwargs: object,
) -> None:
    """Queue a request with min-p as if the server did not speculate. SGLang's own verify step lacks that filter.

    Wraps `Scheduler._handle_generate_request`, which would refuse the request.
    """
    algorithm = scheduler.spec_algorithm
    if request.sampling_params.min_p > 0 and not request.return_sampling_mask:  # that stays refused
        scheduler.spec_algorithm = SpeculativeAlgorithm.NONE
    try:
        original(scheduler, request, *args, **kwargs)
    finally:
        scheduler.spec_algorithm = algorithm


def extend_page_table(
    original: Callable[..., None],
    table_rows: Tensor,
    page_table: Tensor,
    starts: Tensor,
    ends: Tensor,
    slots: Tensor,
    batch_size: int,
) -> None:
    """Enter new cache `slots` at each request's positions from `starts` to `ends`.

    Wraps `assign_req_to_token_pool_func`, which on a CPU is a part of `sgl_kernel`.
    """
    if page_table.is_cuda:
        original(table_rows, page_table, starts, ends, slots, batch_size)
        return
    counts = (ends - starts).long()
    requests = torch.repeat_interleave(counts)
    earlier_slots = counts.cumsum(0) - counts
    positions = torch.arange(len(requests)) + (starts - earlier_slots)[requests]
    page_table[table_rows[requests], positions] = slots[: len(requests)].to(page_table.dtype)


def needs_lengths_on_host(original: Callable[..., bool], *args: object, **kwargs: object) -> bool:
    """Spare the scheduler a wait for the last verify pass. Only SGLang's own NGRAM reads its lengths on the host.

    Wraps `decide_needs_cpu_seq_lens`.
    """
    return not get_spec().speculative_algorithm and original(*args, **kwargs)


def skip_kv_mover(*args: object) -> None:
    """Replaces the warm-up of the GPU kernel that moves a tree's accepted keys together. A chain's are in place."""


def skip_states_of_drafts() -> bool:
    """Have SGLang allocate no recurrent state for each draft. `TentativeRecurrence` needs none.

    Replaces `_pd_prefill_skips_mamba_spec_state`, by which a server that only prefills saves that memory.
    """
    return True
