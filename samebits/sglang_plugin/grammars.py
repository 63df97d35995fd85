"""Grammars: JSON schemas, regexes, EBNF and structural tags, which the OpenAI routes also make of tools.

SGLang compiles a request's grammar with xgrammar, and advances it over the drawn tokens. Here each step asks it which
tokens it allows. The head masks the others, and the answer records the masks, so replay needs no grammar engine.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from samebits.errors import InvalidInputError
from samebits.head.edits import Forbidden
from samebits.kernels.records import to_device
from samebits.sglang_plugin.drafts import Drafts
from samebits_client.sampling_params import GRAMMARS

if TYPE_CHECKING:
    from sglang.srt.constrained.base_grammar_backend import BaseGrammarObject
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
    from sglang.srt.sampling.sampling_params import SamplingParams

_WORD_BITS = 32  # xgrammar's masks are int32, with a token's bit counted from the lowest


def admit(parameters: SamplingParams, manager: TokenizerManager) -> None:
    """Refuse a grammar that this server cannot follow."""
    for name in GRAMMARS:
        if getattr(parameters, name) is None:
            continue
        if manager.tokenizer is None:
            raise InvalidInputError(f"{name} needs a tokenizer, and this model has none")
        if parameters.min_new_tokens:
            raise InvalidInputError(
                f"{name} cannot be combined with min_new_tokens (min_tokens), which may hold back the only token"
                " that it allows"
            )


@dataclass(frozen=True)
class StepMasks:
    """The tokens that the grammars allow, in those of a step's rows that have one."""

    rows: list[int]
    bitmasks: Tensor  # uint8 [those rows, bytes], on the host: bit i of byte j stands for token 8 j + i

    def forbidden(self, logits: Tensor) -> Forbidden:
        """Return the edit that masks the step's `logits` `[rows, vocabulary]`."""
        rows = to_device(torch.tensor(self.rows, device="cpu"), logits.device)
        return Forbidden.outside(to_device(self.bitmasks, logits.device), rows=rows, token_ids=range(logits.shape[1]))


def step_masks(info: SamplingBatchInfo, drafts: Drafts | None) -> StepMasks | None:
    """Ask the grammars of a batch what they allow in each row that could count. Return None if there is no such row."""
    if not info.grammars:
        return None
    width = drafts.width if drafts else 1
    rows: list[int] = []
    bitmasks = []
    for request, grammar in enumerate(info.grammars):
        if grammar is None or grammar.finished:
            continue
        found = _along_drafts(grammar, drafts.proposed[request] if drafts else (), info.vocab_size)
        rows += range(request * width, request * width + len(found))
        bitmasks += found
    if not rows:
        return None
    return StepMasks(rows, torch.stack(bitmasks).view(torch.uint8))


def _along_drafts(grammar: BaseGrammarObject, drafts: Sequence[int], vocabulary: int) -> list[Tensor]:
    """Return the grammar's mask now, and after each draft for as long as it allows them. Its state stays as it was."""
    masks: list[Tensor] = []
    steps_taken = 0
    for draft in (*drafts, None):
        if grammar.is_terminated():
            break
        mask = _next_mask(grammar, vocabulary)
        # At a dead end there is no distribution. The row goes unmasked, and SGLang aborts the request at its token.
        if not mask.numpy().any():
            break
        masks.append(mask)
        if draft is None or not int(mask[draft // _WORD_BITS]) >> (draft % _WORD_BITS) & 1:
            break
        try:
            grammar.accept_token(draft)
        except ValueError:  # xgrammar disagrees with its own mask. If this token is drawn, SGLang aborts the request.
            break
        steps_taken += 1
    if steps_taken:
        grammar.rollback(steps_taken)
    return masks


def _next_mask(grammar: BaseGrammarObject, vocabulary: int) -> Tensor:
    """Return int32 `[words]`, on the host. A grammar that waits for the end of some reasoning leaves every bit set."""
    words = (vocabulary + _WORD_BITS - 1) // _WORD_BITS
    masks = torch.full((1, words), -1, dtype=torch.int32, device="cpu")
    grammar.fill_vocab_mask(masks, 0)
    bits_in_last_word = vocabulary % _WORD_BITS
    if bits_in_last_word:
        masks[0, -1] &= (1 << bits_in_last_word) - 1
    return masks[0]
