"""The model as SGLang calls it: from its forward batch to our batch record, and from hidden states to its outputs.

SGLang runs three kinds of step. In a prefill (its word is "extend"), each request has a run of new rows. In a decode
step, each has one. Under speculation a verify pass takes that step's place: each request has the same number of rows,
and every one of them runs as a decode row.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput, extend_reads_input_logprobs
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_device, get_model, get_parallel, get_server_args
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer
from torch import Tensor, nn

from samebits import ops
from samebits.batch import Batch, Lora, MixedLora
from samebits.distributed.group import Group, sizes
from samebits.errors import UnsupportedError
from samebits.kernels import select
from samebits.kernels.records import Sequences
from samebits.parallel import tensor
from samebits.program import Program
from samebits.sampler.digests import Digests, row_digests
from samebits.sampler.protocol import DIGESTS
from samebits.sglang_plugin import LEGACY_WEIGHTS, notes, relay
from samebits.sglang_plugin.adapters import AdapterSlots
from samebits.sglang_plugin.prompt_logprobs import PromptScorer
from samebits.sglang_plugin.refusals import check_flags

if TYPE_CHECKING:
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers.quantization.base_config import QuantizationConfig
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from transformers import PretrainedConfig

    from samebits.sglang_plugin.cache_backend import CacheBackend


class _TensorParallelGroup(Group):
    """SGLang's tensor-parallel ranks. On a GPU they gather through its communicator, which works inside CUDA graphs."""

    def __init__(self, coordinator: GroupCoordinator) -> None:
        super().__init__(coordinator.device_group if coordinator.world_size > 1 else None)
        self._coordinator = coordinator

    def _all_gather(self, out: Tensor, x: Tensor) -> None:
        if x.is_cuda:
            self._coordinator.all_gather_into_tensor(out, x)
        else:
            super()._all_gather(out, x)


class ExactModel(nn.Module):
    """Takes the place of SGLang's own model classes, and runs the same `Program` as the trainer."""

    def __init__(
        self, config: PretrainedConfig, quant_config: QuantizationConfig | None = None, prefix: str = ""
    ) -> None:
        super().__init__()
        check_flags(get_server_args())
        relay.check_machines_agree()
        self.config = config  # SGLang reads it
        with torch.device("cpu"):  # SGLang builds a model with its own device as torch's default
            self.program = Program(
                get_model().model_path, select(get_device().device), legacy_weights=bool(os.environ.get(LEGACY_WEIGHTS))
            )
        self.model = self.program.model
        self._group = _TensorParallelGroup(get_parallel().tp_group)
        tensor.shard(self.model, self._group, flag="--tp-size")
        self.adapters: AdapterSlots | None = None  # they enter themselves here, once SGLang has made them
        self._has_weights = False
        self._speculates = bool(get_server_args().speculative_algorithm)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Ignore SGLang's tensors, and read the folder as the trainer does, so the fingerprint names what serves."""
        if self._has_weights:
            raise UnsupportedError("the base weights cannot be replaced in a running samebits sampler")
        self.fingerprint = self.program.load(self._group).fingerprint
        self.program.kernels.warm_up()
        self._has_weights = True

    @torch.no_grad()
    def forward(
        self, input_ids: Tensor, positions: Tensor, forward_batch: ForwardBatch, **_: object
    ) -> LogitsProcessorOutput:
        """Run one step over `input_ids` at `positions`, both `[rows]`.

        The output has the float32 logits of each request's last row, `[requests, vocabulary]`, or in a verify pass
        those of all rows. It also has whatever else the requests asked for.
        """
        backend: CacheBackend = get_attn_backend()
        is_prefill = _is_prefill(forward_batch)
        sequences = _sequences(positions, forward_batch, backend)
        lora_by_request = self.adapters.lora_by_request(forward_batch) if self.adapters else {}
        lora_by_row = lora_by_request
        if isinstance(lora_by_request, MixedLora):
            lora_by_row = MixedLora(lora_by_request.adapters, _by_row(lora_by_request.slots, forward_batch))
        cache = backend.cache(forward_batch, recurrent=self.model.recurrent)
        batch = Batch(self.program.kernels, tokens=input_ids, sequences=sequences, lora=lora_by_row, cache=cache)
        digests = Digests() if notes.rows_asking_for(forward_batch.sampling_info, DIGESTS) else None
        batch.tracer = digests

        hidden = self.model(batch)
        self._record_experts(batch)
        last_hidden = hidden if sequences.starts is None else hidden[sequences.starts[1:] - 1]
        logits = self._logits(last_hidden, lora_by_request if is_prefill else lora_by_row)
        output = LogitsProcessorOutput(next_token_logits=logits)
        if self._speculates:
            output.last_hidden_states = hidden  # for the drafter. SGLang means the last layer's by this name.

        if digests:
            _record_digests(digests, forward_batch, positions=positions, logits=output.next_token_logits)
        hidden_mode = forward_batch.capture_hidden_mode
        if hidden_mode is not None and hidden_mode.need_capture():
            output.hidden_states = hidden if hidden_mode.is_full() else last_hidden
        if is_prefill and extend_reads_input_logprobs(forward_batch):
            scorer = PromptScorer(self.program, self._logits, hidden=hidden, lora=lora_by_row)
            scorer.write_logprobs(output, forward_batch)
        return output

    def base_logits(self, hidden: Tensor) -> Tensor:
        """Return the logits that a drafter's `hidden` states give, with no adapter."""
        return self._logits(hidden, lora={})

    def _logits(self, hidden: Tensor, lora: Lora) -> Tensor:
        """Return float32 logits `[rows, vocabulary]` for `hidden` `[rows, hidden size]`, on every rank."""
        lm_head = self.model.lm_head
        own_logits = ops.project(
            self.program.kernels,
            lora,
            name=lm_head.name,
            x=hidden,
            weight=lm_head.weight,
            bias=None,
            dtype=self.model.contract.logits,
        )
        vocabulary_shares = sizes(self.model.vocabulary, self._group.size)
        return self._group.gather(own_logits, vocabulary_shares, dim=1).float()

    def _record_experts(self, batch: Batch) -> None:
        """Hand the chosen experts to SGLang, which returns them to requests with `return_routed_experts`."""
        routing = self.model.routing
        if not routing:
            return
        capturer = get_global_experts_capturer()
        if capturer and capturer.device_cache:
            all_layers = slice(None)
            capturer.device_cache.capture(all_layers, routing.table(batch.chosen_experts))


def _is_prefill(forward_batch: ForwardBatch) -> bool:
    mode = forward_batch.forward_mode
    return not (mode.is_decode() or mode.is_target_verify())


def _decode_width(forward_batch: ForwardBatch) -> int:
    """Return how many rows each request has in a decode step or a verify pass."""
    return len(forward_batch.input_ids) // forward_batch.batch_size


def _by_row(values: Tensor, forward_batch: ForwardBatch) -> Tensor:
    """Give each row its request's entry of `values` `[requests]`."""
    if _is_prefill(forward_batch):
        return values.repeat_interleave(forward_batch.extend_seq_lens, output_size=len(forward_batch.input_ids))
    if forward_batch.forward_mode.is_decode():
        return values
    return values.repeat_interleave(_decode_width(forward_batch))


def _sequences(positions: Tensor, forward_batch: ForwardBatch, backend: CacheBackend) -> Sequences:
    """Describe which rows form each request, and where its past keys are in the KV cache."""
    table_rows = forward_batch.req_pool_indices.long()
    if _is_prefill(forward_batch):
        starts = nn.functional.pad(forward_batch.extend_seq_lens.cumsum(0), (1, 0))
        max_length = max(forward_batch.extend_seq_lens_cpu, default=1)
    else:
        starts = None
        max_length = 1
        table_rows = _by_row(table_rows, forward_batch)
    return Sequences(
        positions=positions.long(),
        starts=starts,
        max_length=max_length,
        page_table=backend.req_to_token_pool.req_to_token,
        table_rows=table_rows,
    )


def _record_digests(digests: Digests, forward_batch: ForwardBatch, *, positions: Tensor, logits: Tensor) -> None:
    """Complete a pass's digests with those of its logits, and keep them for the requests that asked."""
    if _is_prefill(forward_batch):
        ends = list(accumulate(forward_batch.extend_seq_lens_cpu))
        rows_with_logits = torch.tensor(ends, device=logits.device) - 1
    else:
        ends = list(accumulate([_decode_width(forward_batch)] * forward_batch.batch_size))
        rows_with_logits = torch.arange(len(positions), device=logits.device)
    digests.add_logits(rows_with_logits, row_digests(logits))
    notes.keep_digests(forward_batch.sampling_info, digests, positions=positions.tolist(), ends=ends)
