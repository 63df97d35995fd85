"""The worker that SGLang's scheduler hands each batch to when it speculates."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_spec, mamba_track_grid
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from sglang.srt.speculative.spec_utils import prepare_mamba_track_for_verify, record_stream_for_v2_verify
from torch import Tensor
from torch.nn import functional

from samebits.errors import UnsupportedError
from samebits.kernels.records import to_device
from samebits.sampler.protocol import NO_DRAFTS
from samebits.sglang_plugin.cache_backend import StateSlots
from samebits.sglang_plugin.drafts import NO_DRAFT, Drafts
from samebits.sglang_plugin.speculation import flags
from samebits.sglang_plugin.speculation.drafter import Drafter, Pass, Progress
from samebits.sglang_plugin.speculation.mtp import MtpDrafter
from samebits.sglang_plugin.speculation.ngram import NgramDrafter

if TYPE_CHECKING:
    from collections.abc import Callable

    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.managers.utils import GenerationBatchResult


def _usable(guesses: list[int], request: Progress) -> list[int]:
    """Cut off the guesses whose rows would lie beyond the request's end."""
    req = request.req
    params = req.sampling_params
    if params.custom_params and params.custom_params.get(NO_DRAFTS):
        return []
    room = max(0, params.max_new_tokens - request.output_length - 1)
    if params.ignore_eos:
        return guesses[:room]
    stop_tokens = {*(params.stop_token_ids or ()), *(req.eos_token_ids or ())}
    return list(takewhile(lambda token: token not in stop_tokens, guesses[:room]))


class SpeculativeWorker(BaseSpecWorker):
    """Takes the place of SGLang's `NGRAMWorker`. A prefill runs as usual, and a decode step becomes a verify pass."""

    def __init__(self, target_worker: TpModelWorker, **_: object) -> None:
        super().__init__()
        self._target_worker = target_worker
        self._draft_worker = None  # SGLang manages no draft model
        self.model_runner = target_worker.model_runner
        self._device = self.model_runner.model.program.kernels.device
        self._width: int = get_spec().speculative_num_draft_tokens
        self._columns = torch.arange(self._width, device=self._device)
        self._drafter: Drafter = MtpDrafter(self.model_runner) if flags.drafter_name() == flags.MTP else NgramDrafter()

    def alloc_memory_pool(self, **pools: object) -> None:
        """SGLang calls this once the model's pools exist."""
        super().alloc_memory_pool(**pools)
        self._drafter.allocate()

    def clear_cache_pool(self) -> None:
        """SGLang calls this for `/flush_cache`."""
        self._drafter.forget()

    def _refuse_corpus(self, *args: object) -> NoReturn:
        raise UnsupportedError("the samebits sampler drafts only from its own requests, and takes no external corpus")

    add_external_corpus = _refuse_corpus
    remove_external_corpus = _refuse_corpus
    list_external_corpora = _refuse_corpus

    @torch.no_grad()
    def forward_batch_generation(
        self, batch: ScheduleBatch, on_publish: Callable[[Tensor], None] | None = None, **_: object
    ) -> GenerationBatchResult:
        """Launch a batch's pass. The overlap scheduler wants each request's new length through `on_publish`."""
        record_stream_for_v2_verify(batch, None, torch.get_device_module(self._device).current_stream())
        if batch.forward_mode.is_decode():
            result = self._verify(batch)
            tokens = result.next_token_ids
            new_lengths = batch.seq_lens + result.accept_lens
        else:
            result = self._prefill(batch)
            tokens = functional.pad(result.next_token_ids.int()[:, None], (0, self._width - 1)).flatten()
            new_lengths = batch.seq_lens.clone()
        if on_publish:
            on_publish(new_lengths)
        # SGLang hands this back with the next batch, for the requests that are still in it.
        carried = NgramVerifyInput(
            draft_token_num=self._width, new_seq_lens=new_lengths, accept_tokens=tokens, accept_lens=result.accept_lens
        )
        return replace(
            result, new_seq_lens=new_lengths, next_draft_input=carried, speculative_num_draft_tokens=self._width
        )

    def _prefill(self, batch: ScheduleBatch) -> GenerationBatchResult:
        result = self._target_worker.forward_batch_generation(batch)
        hidden = result.logits_output.last_hidden_states
        result.logits_output.last_hidden_states = None  # the scheduler holds a result for two more steps
        self._drafter.after_prefill(batch, Pass(hidden=hidden, drawn=result.next_token_ids))
        result.accept_lens = torch.ones(len(batch.reqs), dtype=torch.int32, device=self._device)
        return result

    def _verify(self, batch: ScheduleBatch) -> GenerationBatchResult:
        # Drafting waits for the last pass, and leaves the device idle. So all that needs no drafts comes before it.
        carried: NgramVerifyInput = batch.spec_info
        positions = batch.seq_lens[:, None] + self._columns
        forward_batch = self._plan_verify_pass(batch, positions)
        backend = self.model_runner.attn_backend
        # Once the pass has begun, the scheduler may give a finished request's row of the pool to another.
        own_slots = backend.own_state_slots(batch.req_pool_indices) if backend.tentative else None
        drafts, forward_batch.input_ids = self._draft(batch, self._progress(batch, carried), positions)

        result = self._target_worker.forward_batch_generation(batch=None, forward_batch=forward_batch, is_verify=True)
        output = result.logits_output
        drawn = self.model_runner.sampling_pipeline.sampler.verify(output, batch, drafts)
        accepted = drafts.accepted(drawn)
        penalties = batch.sampling_info.penalties
        if penalties is not None:
            penalties.commit(drawn, accept_mask=drafts.columns < accepted[:, None])
        if own_slots is not None:
            slots = _with_snapshots(own_slots, batch, accepted)
            backend.commit_recurrence(slots, positions=drafts.positions.flatten(), accepted=accepted)
        self._drafter.after_verify(batch, Pass(hidden=output.last_hidden_states, drawn=drawn, accepted=accepted))

        batch.forward_mode = ForwardMode.DECODE
        result.next_token_ids = drawn.flatten().int()
        result.accept_lens = accepted.int()
        return result

    def _plan_verify_pass(self, batch: ScheduleBatch, positions: Tensor) -> ForwardBatch:
        """Prepare the pass over `positions` `[requests, width]`, all but its input tokens.

        The scheduler has allocated cache slots for those positions, and restores the batch afterwards.
        """
        page_table = batch.req_to_token_pool.req_to_token
        batch.forward_mode = ForwardMode.TARGET_VERIFY
        batch.input_ids = positions.new_zeros(positions.numel())
        batch.out_cache_loc = page_table[batch.req_pool_indices[:, None], positions].flatten().long()
        prepare_mamba_track_for_verify(batch)
        batch.spec_info = NgramVerifyInput(
            # Rows beyond the context never count, but must stay within the RoPE table.
            positions=positions.clamp(max=self.model_runner.model_config.context_len).flatten(),
            draft_token_num=self._width,
            custom_mask=positions.new_empty(0, dtype=torch.bool),  # a chain needs no mask
        )
        forward_batch = ForwardBatch.init_new(batch, self.model_runner, return_hidden_states_before_norm=False)
        graphs = self.model_runner.decode_cuda_graph_runner
        if self._device.type == "cuda" and graphs and graphs.can_run_graph(forward_batch):
            graphs.load_batch(forward_batch)
            forward_batch.mark_forward_metadata_ready()  # the launch then copies only the tokens and the positions
        return forward_batch

    def _progress(self, batch: ScheduleBatch, carried: NgramVerifyInput) -> list[Progress]:
        """Return how far each request has come. That waits for the last pass, if it has not been recorded."""
        is_unrecorded = [req.inflight_steps > 1 for req in batch.reqs]  # the present pass is counted too
        if not any(is_unrecorded):
            return [Progress(req, unrecorded=[]) for req in batch.reqs]
        table = torch.cat([carried.accept_lens[:, None], carried.accept_tokens.view(-1, self._width)], dim=1)
        return [
            Progress(req, unrecorded=tokens[:count] if unrecorded else [])
            for req, unrecorded, (count, *tokens) in zip(batch.reqs, is_unrecorded, table.tolist(), strict=True)
        ]

    def _draft(self, batch: ScheduleBatch, requests: list[Progress], positions: Tensor) -> tuple[Drafts, Tensor]:
        """Return the drafts, and the pass's input tokens `[rows]`. A row without a draft is given token 0."""
        guesses = self._drafter.propose(batch, requests, count=self._width - 1)
        proposed = [_usable(guessed, request) for guessed, request in zip(guesses, requests, strict=True)]
        on_host = np.full((len(requests), self._width), NO_DRAFT)
        for row, request, drafted in zip(on_host, requests, proposed, strict=True):
            row[: 1 + len(drafted)] = request.last_tokens(1) + drafted
        tokens, input_ids = to_device(torch.from_numpy(np.stack([on_host, on_host.clip(min=0)])), self._device)
        return Drafts(proposed=proposed, tokens=tokens, positions=positions, columns=self._columns), input_ids.flatten()


def _with_snapshots(own: Tensor, batch: ScheduleBatch, accepted: Tensor) -> StateSlots:
    """The prefix cache wants a copy of a recurrent state whenever its length passes a multiple of some interval."""
    if batch.mamba_track_indices is None:
        return StateSlots.without_snapshots(own)
    interval = mamba_track_grid(batch.tree_cache.page_size)
    last_multiple = (batch.seq_lens + accepted) // interval * interval
    rows_before_snapshot = (last_multiple - batch.seq_lens).clamp(min=0)
    snapshot = batch.mamba_track_indices.long()  # negative for a request that has no slot for one
    return StateSlots(own=own, snapshot=snapshot.clamp(min=0), snapshot_after=rows_before_snapshot * (snapshot >= 0))
