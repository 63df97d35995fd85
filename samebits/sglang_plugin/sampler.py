"""The exact head in SGLang's sampling step: from logits to a drawn token and its logprob.

SGLang's own sampler filters and normalises with kernels whose sums depend on the batch. This one runs the kernels with
which the trainer will score the same token.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.layers.logits_processor import LogitsProcessorOutput, SamplingMaskOutput
from sglang.srt.layers.sampler import Sampler
from sglang.srt.runtime_context import get_device, get_model
from torch import Tensor
from typing_extensions import override

from samebits import head
from samebits.kernels import select
from samebits.kernels.records import Distribution, RowSampling
from samebits.loading.checkpoint import read_config
from samebits.models import FAMILIES
from samebits.sampler.protocol import ALLOWED_TOKENS, KEPT_SETS, LARGE_KEPT_SETS, MAX_KEPT_SET
from samebits.sglang_plugin import edits, grammars, notes
from samebits.sglang_plugin.drafts import Drafts

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class _Step:
    """The rows to draw for: one for each request, or in a verify pass several."""

    info: SamplingBatchInfo
    positions: Tensor  # [rows]: of each row's input token
    drafts: Drafts | None = None
    return_logprob: bool = False
    top_logprobs_nums: list[int]  # for each request, how many likeliest tokens it wants the logprobs of
    token_ids_logprobs: list[list[int] | None]  # and which named tokens

    @property
    def width(self) -> int:
        return self.drafts.width if self.drafts else 1

    def by_row(self, values: Tensor) -> Tensor:
        """Give each row its request's entry of `values`."""
        values = values.reshape(-1)
        return values.repeat_interleave(self.width) if self.drafts else values.contiguous()

    def listed_by_row(self, values: list[T]) -> list[T]:
        """Do the same for a list."""
        return [value for value in values for _ in range(self.width)]

    def sampling(self) -> RowSampling:
        """Return SGLang's settings as the head takes them."""
        info = self.info
        return RowSampling(
            temperature=self.by_row(info.temperatures),
            top_k=self.by_row(info.top_ks),
            top_p=self.by_row(info.top_ps),
            min_p=self.by_row(info.min_ps),
            ranked=info.facts.need_top_k or info.facts.need_top_p,
        )


class ExactSampler(Sampler):
    """Takes the place of SGLang's sampler, and of the stage before it that edits the logits."""

    def __init__(self) -> None:
        super().__init__()
        self._kernels = select(get_device().device)
        model_type = read_config(Path(get_model().model_path)).model_type
        self._contract = FAMILIES[model_type].contract

    @override
    def forward(
        self,
        output: LogitsProcessorOutput,
        info: SamplingBatchInfo,
        return_logprob: bool,
        top_logprobs_nums: list[int],
        token_ids_logprobs: list[list[int] | None],
        positions: Tensor,
        **_: object,
    ) -> Tensor:
        """Draw each request's next token, `[requests]`, and write the logprobs that were asked for into `output`.

        `output` has the model's logits, `[requests, vocabulary]`, of the rows at `positions`.
        """
        step = _Step(
            info=info,
            positions=positions,
            return_logprob=return_logprob,
            top_logprobs_nums=top_logprobs_nums,
            token_ids_logprobs=token_ids_logprobs,
        )
        return self._draw(output, step)

    def verify(self, output: LogitsProcessorOutput, batch: ScheduleBatch, drafts: Drafts) -> Tensor:
        """Do the same for every row of a verify pass, and return the tokens as `[requests, width]`."""
        step = _Step(
            info=batch.sampling_info,
            positions=drafts.positions.flatten(),
            drafts=drafts,
            return_logprob=batch.return_logprob,
            top_logprobs_nums=batch.top_logprobs_nums,
            token_ids_logprobs=batch.token_ids_logprobs,
        )
        tokens = self._draw(output, step)
        if batch.return_logprob:
            output.next_token_logprobs = output.next_token_logprobs.view(-1, drafts.width)
        return tokens.view(-1, drafts.width)

    def guess(self, logits: Tensor, info: SamplingBatchInfo, positions: Tensor) -> Tensor:
        """Return the tokens `[requests]` that the requests would draw from a drafter's logits, without their edits."""
        step = _Step(info=info, positions=positions, top_logprobs_nums=[], token_ids_logprobs=[])
        logits, sampling = self._contract.temper(logits, step.sampling())
        return self._tokens(logits, self._kernels.distribution(logits, sampling), step)

    def _draw(self, output: LogitsProcessorOutput, step: _Step) -> Tensor:
        info = step.info
        if info.facts.watermark or info.facts.custom_logit_processor or info.facts.sanitize:
            raise RuntimeError("samebits: this step needs a change to the logits that replay could not repeat")
        kernels = self._kernels
        masks = grammars.step_masks(info, step.drafts)
        edits.edit_logits(output.next_token_logits, info, drafts=step.drafts, masks=masks)
        logits, sampling = self._contract.temper(output.next_token_logits, step.sampling())
        distribution = kernels.distribution(logits, sampling)
        tokens = self._tokens(logits, distribution, step)

        notes_by_row = notes.attach_step_notes(output, info, width=step.width)
        if masks:
            for row, bitmask in zip(masks.rows, masks.bitmasks.numpy(), strict=True):
                notes_by_row.setdefault(row, {})[ALLOWED_TOKENS] = bitmask
        requests_recording_support = notes.rows_asking_for(info, KEPT_SETS)
        wants_masks = info.sampling_mask_batch_indices is not None
        wants_alternatives = step.return_logprob and (
            any(step.top_logprobs_nums) or any(ids is not None for ids in step.token_ids_logprobs)
        )
        if not (wants_alternatives or requests_recording_support or wants_masks):
            if step.return_logprob:
                output.next_token_logprobs = kernels.logprobs(logits, distribution, tokens)
            return tokens

        all_logprobs = kernels.logprobs(logits, distribution, tokens=None)  # -inf outside the sampling support
        for request in requests_recording_support:
            rows = range(request * step.width, (request + 1) * step.width)
            supports = all_logprobs[rows.start : rows.stop].isfinite().cpu().numpy()
            for row, is_kept in zip(rows, supports, strict=True):
                notes_by_row[row] |= _support_notes(is_kept)
        if wants_masks:
            output.sampling_mask_output = self._sampling_masks(all_logprobs, tokens, info)
        if step.return_logprob:
            top_counts = step.listed_by_row(step.top_logprobs_nums)
            named_tokens = step.listed_by_row(step.token_ids_logprobs)
            result = self.output_logprob_processor.compute_logprobs(all_logprobs, top_counts, named_tokens, tokens)
            result.write_output_to(output)
        return tokens

    def _tokens(self, logits: Tensor, distribution: Distribution, step: _Step) -> Tensor:
        info = step.info
        # Every request is given a seed on arrival. SGLang leaves them out only when all rows are greedy.
        seeds = torch.zeros_like(distribution.cut) if info.facts.all_greedy else step.by_row(info.sampling_seeds)
        # A draw depends only on the seed and on the new token's position, so replay can repeat it.
        new_positions = step.positions.long() + 1
        return self._kernels.draw(logits, distribution, seeds, new_positions)

    @override
    def compute_logprobs_only(
        self,
        output: LogitsProcessorOutput,
        top_logprobs_nums: list[int],
        token_ids_logprobs: list[list[int] | None],
        **_: object,
    ) -> None:
        """Write the logprobs for a batch whose requests only score, and so have no distribution to draw from."""
        all_logprobs = head.plain_logprobs(self._kernels, output.next_token_logits, tokens=None)
        unused_tokens = torch.zeros(len(all_logprobs), dtype=torch.int64, device=all_logprobs.device)
        result = self.output_logprob_processor.compute_logprobs(
            all_logprobs, top_logprobs_nums, token_ids_logprobs, unused_tokens
        )
        result.token_logprobs = None
        result.write_output_to(output)

    def _sampling_masks(self, all_logprobs: Tensor, tokens: Tensor, info: SamplingBatchInfo) -> SamplingMaskOutput:
        """Answer SGLang's own `return_sampling_mask`, from `all_logprobs` `[requests, vocabulary]`."""
        rows = info.sampling_mask_batch_indices
        rows_with_logprobs = info.sampling_support_logprobs_capture_indices
        logprobs = all_logprobs[rows]
        width = min(self.sampling_mask_max_tokens, logprobs.shape[1])
        support_sizes = logprobs.isfinite().sum(dim=-1).int()
        likeliest = logprobs.topk(width)
        is_truncated = support_sizes > width
        return SamplingMaskOutput(
            token_ids=likeliest.indices.int(),
            lengths=support_sizes.clamp(max=width),
            selected_logprobs=all_logprobs[rows, tokens[rows]],
            support_logprobs=None if rows_with_logprobs is None else likeliest.values[rows_with_logprobs],
            statuses=is_truncated.int(),
        )


def _support_notes(is_kept: NDArray[np.bool_]) -> notes.TokenNotes:
    """Describe one row's sampling support, `[vocabulary]`: by its tokens if they are few, and else by a bitmask."""
    if np.count_nonzero(is_kept) <= MAX_KEPT_SET:
        return {KEPT_SETS: np.flatnonzero(is_kept).tolist(), LARGE_KEPT_SETS: None}
    return {KEPT_SETS: [], LARGE_KEPT_SETS: np.packbits(is_kept, bitorder="little")}
