"""SGLang's KV cache and recurrent states, in the form that the model's batch record takes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.mem_cache.kv.decl import STATE_PART
from sglang.srt.runtime_context import get_spec
from torch import Tensor

from samebits.batch import KVCache
from samebits.errors import UnsupportedError
from samebits.kernels.records import DeltaNetWeights, RecurrentStates
from samebits.layers.compressed_cache import CompressedCache, LayerCache
from samebits.models.deepseek_v4 import DeepseekV4
from samebits.sglang_plugin import window_pool
from samebits.sglang_plugin.speculation.recurrent import TentativeRecurrence

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.forward_mode import ForwardMode
    from sglang.srt.model_executor.model_runner import ModelRunner


class StateSlots(NamedTuple):
    """Where a batch's recurrent states live. Each field is int64 `[requests]`."""

    own: Tensor  # the request's own slot
    snapshot: Tensor  # where the prefix cache wants a copy of its state
    snapshot_after: Tensor  # after how many of the request's rows; 0 for no copy

    @staticmethod
    def without_snapshots(own: Tensor) -> StateSlots:
        return StateSlots(own=own, snapshot=own, snapshot_after=torch.zeros_like(own))


def _is_plain_cache(tensor: Tensor) -> bool:
    return tensor.dim() == 3 and tensor.dtype == torch.bfloat16 and tensor.is_contiguous()


class CacheBackend(AttentionBackend):
    """Stands in for an attention backend, through which SGLang gives a model its caches.

    It computes nothing. The model runs its own attention and recurrence, with the kernels that the trainer uses.
    """

    def __init__(self, runner: ModelRunner) -> None:
        # The base class finds each layer's cache through these three.
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids

        asked = runner.model_config.context_len
        supported = runner.model.program.model.context_length
        if asked > supported:
            raise UnsupportedError(f"SGLang's context length is {asked}; pass --context-length {supported} or less")

        program = runner.model.program
        self._compressed_layers: list[LayerCache] = []
        if isinstance(program.model, DeepseekV4):
            shapes = program.model.cache_shapes
            self._compressed_layers = window_pool.allocate(shapes, self.token_to_kv_pool, program.kernels.device)

        self.tentative: TentativeRecurrence | None = None
        if runner.model.model.recurrent and get_spec().speculative_algorithm:
            self.tentative = TentativeRecurrence(
                runner.model.program,
                max_requests=len(self.req_to_token_pool.req_to_token),
                width=get_spec().speculative_num_draft_tokens,
            )

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Allocate nothing: the kernels read only SGLang's own static buffers."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        """Return the sequence length of the rows that pad a CUDA graph's batch."""
        return 1

    def shared_read_ends(self, fm: ForwardMode) -> SharedReadEnds:
        """Have the overlap scheduler take back no window slot before the pass ends, since every layer looks them up.

        Other families let it go on early. It may then give a finished request's row to a new one while a pass still
        reads that row. That pass's result is dropped, and SGLang fills the new request's recurrent state after it.
        """
        return SharedReadEnds.UNKNOWN if self._compressed_layers else super().shared_read_ends(fm)

    def cache(self, forward_batch: ForwardBatch, *, recurrent: bool) -> KVCache:
        """Return the caches for one forward pass. Only a `recurrent` model, one with Gated DeltaNet, has states."""
        cache = KVCache(self._keys_and_values, slots=forward_batch.out_cache_loc.long())
        if self._compressed_layers:
            window_slot_of = self.token_to_kv_pool.full_to_swa_index_mapping
            return CompressedCache(
                cache.layer, slots=cache.slots, layers=self._compressed_layers, window_slot_of=window_slot_of
            )
        if not recurrent:
            return cache
        tentative = self.tentative
        if tentative is None or not forward_batch.forward_mode.is_target_verify():
            return replace(cache, recurrent=partial(self._recurrent_states, self._state_slots(forward_batch)))

        slots = StateSlots.without_snapshots(self.own_state_slots(forward_batch.req_pool_indices))
        positions = forward_batch.positions.long()

        def run_tentatively(layer_index: int, projected: Tensor, weights: DeltaNetWeights) -> Tensor:
            states = self._recurrent_states(slots, layer_index)
            return tentative.run(layer_index, projected, weights, states, positions=positions)

        return replace(cache, tentative_recurrence=run_tentatively)

    def own_state_slots(self, table_rows: Tensor) -> Tensor:
        """Return the slots, int64 `[requests]`, of the recurrent states of the requests in these rows of the pool."""
        return self.req_to_token_pool.get_mamba_indices(table_rows).long()

    def commit_recurrence(self, slots: StateSlots, *, positions: Tensor, accepted: Tensor) -> None:
        """After a verify pass, advance each request's recurrent states over its `accepted` rows."""
        assert self.tentative is not None
        self.tentative.commit(partial(self._recurrent_states, slots), positions=positions, accepted=accepted)

    def _keys_and_values(self, layer_index: int) -> tuple[Tensor, Tensor]:
        """Return a layer's whole KV cache: keys and values, each `[slots, kv_heads, head size]`."""
        stored = self.kv_layers.read(layer_index)
        keys = stored.key()
        values = stored.value()
        if not (_is_plain_cache(keys) and _is_plain_cache(values)):
            raise UnsupportedError("SGLang's cache must be bf16, laid out as [slots, heads, size]")
        return keys, values

    def _recurrent_states(self, slots: StateSlots, layer_index: int) -> RecurrentStates:
        """Return a Gated DeltaNet layer's states, which SGLang keeps in its pool for Mamba."""
        location = self.kv_layers.read(layer_index, STATE_PART)
        stored = location.view.mamba2_layer_cache(location.view_layer_id)
        window = stored.conv[0]
        matrix = stored.temporal
        if window.dtype != torch.bfloat16 or matrix.dtype != torch.float32:
            raise UnsupportedError("SGLang's recurrent state must be float32, and its convolution window bf16")
        if not (window[0].is_contiguous() and matrix[0].is_contiguous()):
            raise UnsupportedError("each slot of SGLang's recurrent state must be contiguous")
        return RecurrentStates(
            window=window, matrix=matrix, slots=slots.own, copy_slots=slots.snapshot, copy_after=slots.snapshot_after
        )

    def _state_slots(self, forward_batch: ForwardBatch) -> StateSlots:
        own = self.own_state_slots(forward_batch.req_pool_indices)
        is_decode = forward_batch.forward_mode.is_decode()
        if is_decode:
            # The rows that pad a CUDA graph's batch write to slot 0 of each pool, which no request has.
            is_real_row = forward_batch.out_cache_loc != 0
            own = own * is_real_row
        if forward_batch.mamba_track_mask is None:
            return StateSlots.without_snapshots(own)

        # A decode step's snapshot follows its one row, unless that is padding. A prefill's is at a chunk's boundary.
        rows_before_snapshot = (own != 0) if is_decode else forward_batch.mamba_track_aligned_lens()
        return StateSlots(
            own=own,
            snapshot=forward_batch.mamba_track_indices.long(),
            snapshot_after=forward_batch.mamba_track_mask.long() * rows_before_snapshot,
        )
