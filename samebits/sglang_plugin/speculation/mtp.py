"""Drafts from the MTP layer in a Qwen3.5 checkpoint.

The layer has a KV cache of its own, which uses the model's page table and slots. So a prefix that the model finds in
the prefix cache is there for the layer too. Only that prefix's last entry may have been made for another next token,
which can cost a draft. Every rank holds the whole layer, and no adapter applies to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from sglang.srt.runtime_context import get_schedule
from torch import Tensor
from torch.nn import functional
from typing_extensions import override

from samebits.batch import Batch, KVCache
from samebits.kernels.records import Sequences, to_device
from samebits.loading import mtp
from samebits.sglang_plugin.speculation.drafter import Drafter, Pass, Progress

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

    from samebits.sglang_plugin.model import ExactModel

_DRAWN = -1  # stands for a token that is not on the host yet


class MtpDrafter(Drafter):
    """After each pass, the layer runs over the same rows. Its last prediction for a request starts the next drafts."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._served: ExactModel = runner.model
        self._kernels = self._served.program.kernels
        with torch.device("cpu"):
            self._layer = mtp.load(self._served.program.checkpoint, self._kernels.device)
        self._reserved = self._reserve_memory()

    def _reserve_memory(self) -> Tensor | None:
        """Hold this layer's share of a GPU's free memory until `allocate`, or SGLang's KV cache would take it."""
        device = self._kernels.device
        if device.type != "cuda":
            return None
        shape = self._layer.attention_shape
        own_bytes = 2 * shape.kv_heads * shape.head_size * torch.bfloat16.itemsize  # for one token
        share = own_bytes / (own_bytes + self._served.model.cache_bytes_per_token)
        free_bytes, _ = torch.cuda.mem_get_info(device)
        most_tokens = get_schedule().max_total_tokens
        reserved_bytes = int(share * free_bytes)
        if most_tokens:
            reserved_bytes = min(reserved_bytes, own_bytes * most_tokens)
        return torch.empty(reserved_bytes, dtype=torch.uint8, device=device)

    @override
    def allocate(self) -> None:
        self._reserved = None
        runner = self._runner
        shape = self._layer.attention_shape
        slots = runner.token_to_kv_pool.size + runner.token_to_kv_pool.page_size
        self._page_table = runner.req_to_token_pool.req_to_token
        self._keys = torch.zeros(
            slots, shape.kv_heads, shape.head_size, dtype=torch.bfloat16, device=self._kernels.device
        )
        self._values = torch.zeros_like(self._keys)
        # By row of the page table: the predicted hidden state of the request's last token.
        self._predicted = self._keys.new_zeros(len(self._page_table), self._served.model.hidden_size)

    @override
    def after_prefill(self, batch: ScheduleBatch, launched: Pass) -> None:
        device = self._kernels.device
        next_tokens: list[int] = []
        positions: list[int] = []
        for req, start, length in zip(batch.reqs, batch.prefix_lens, batch.extend_lens, strict=True):
            known = (req.origin_input_ids + req.output_ids)[start + 1 : start + length + 1]
            next_tokens += [*known, _DRAWN][:length]  # after a prompt's last chunk comes the token that it drew
            positions += range(start, start + length)
        lengths = to_device(torch.tensor(batch.extend_lens, device="cpu"), device)
        starts = functional.pad(lengths.cumsum(0), (1, 0))
        tokens, row_positions = to_device(torch.tensor([next_tokens, positions], device="cpu"), device)
        drawn_by_row = launched.drawn.repeat_interleave(lengths, output_size=len(tokens))
        sequences = Sequences(
            positions=row_positions,
            starts=starts,
            max_length=max(batch.extend_lens),
            page_table=self._page_table,
            table_rows=batch.req_pool_indices.long(),
        )
        tokens = tokens.where(tokens != _DRAWN, drawn_by_row)
        predicted = self._predict(launched.hidden, tokens, sequences, slots=batch.out_cache_loc.long())
        self._predicted[batch.req_pool_indices] = predicted[starts[1:] - 1]

    @override
    def after_verify(self, batch: ScheduleBatch, launched: Pass) -> None:
        assert launched.accepted is not None
        requests, width = launched.drawn.shape
        sequences = self._decode_rows(batch.spec_info.positions, batch.req_pool_indices.repeat_interleave(width))
        predicted = self._predict(launched.hidden, launched.drawn.flatten(), sequences, slots=batch.out_cache_loc)
        first_rows = torch.arange(requests, device=predicted.device) * width
        self._predicted[batch.req_pool_indices] = predicted[first_rows + launched.accepted - 1]

    @override
    def propose(self, batch: ScheduleBatch, requests: Sequence[Progress], count: int) -> list[list[int]]:
        """Draw each draft with the request's own settings and seed, so that close distributions give the same token."""
        sampler = self._runner.sampling_pipeline.sampler
        table_rows = batch.req_pool_indices
        hidden = self._predicted[table_rows]
        drafts: list[Tensor] = []
        for step in range(count):
            positions = batch.seq_lens + step  # of the token whose hidden state is predicted
            if drafts:
                earlier = positions - 1
                slots = self._page_table[table_rows, earlier].long()
                sequences = self._decode_rows(earlier.clamp(max=self._runner.model_config.context_len), table_rows)
                hidden = self._predict(hidden, drafts[-1], sequences, slots=slots)
            drafts.append(sampler.guess(self._served.base_logits(hidden), batch.sampling_info, positions))
        return torch.stack(drafts, dim=1).tolist()

    def _decode_rows(self, positions: Tensor, table_rows: Tensor) -> Sequences:
        return Sequences(
            positions=positions, starts=None, max_length=1, page_table=self._page_table, table_rows=table_rows.long()
        )

    def _predict(self, hidden: Tensor, next_tokens: Tensor, sequences: Sequences, *, slots: Tensor) -> Tensor:
        cache = KVCache(layer=lambda _: (self._keys, self._values), slots=slots)
        batch = Batch(self._kernels, tokens=next_tokens, sequences=sequences, lora={}, cache=cache)
        return self._layer(hidden, self._served.model.look_up(next_tokens), batch)
