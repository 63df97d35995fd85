"""What the speculative worker needs of a drafter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch


class Progress(NamedTuple):
    """How far a request has come. The overlap scheduler launches a pass before it has recorded the last one."""

    req: Req
    unrecorded: list[int]  # tokens that were drawn, and that `req.output_ids` does not have yet

    @property
    def output_length(self) -> int:
        return len(self.req.output_ids) + len(self.unrecorded)

    def last_tokens(self, count: int) -> list[int]:
        """Return so many tokens from the end of the prompt and the output together, or all if there are fewer."""
        tokens = [*self.req.origin_input_ids[-count:], *self.req.output_ids[-count:], *self.unrecorded]
        return tokens[-count:]


class Pass(NamedTuple):
    """A prefill or a verify pass that has been launched."""

    hidden: Tensor  # [rows, hidden size]: the model's final hidden states
    drawn: Tensor  # int64: [requests] in a prefill, and [requests, width] in a verify pass
    accepted: Tensor | None = None  # int64 [requests]: in a verify pass, how many of a request's rows count


class Drafter:
    """Guesses tokens. Every tensor-parallel rank has one, and all must guess alike."""

    def allocate(self) -> None:
        """Take any memory that depends on the size of SGLang's pools, now that they exist."""

    def after_prefill(self, batch: ScheduleBatch, launched: Pass) -> None:
        """Learn from a prefill."""

    def after_verify(self, batch: ScheduleBatch, launched: Pass) -> None:
        """Learn from a verify pass."""

    def propose(self, batch: ScheduleBatch, requests: Sequence[Progress], count: int) -> list[list[int]]:
        """Return for each request at most `count` guesses at its next tokens."""
        raise NotImplementedError

    def forget(self) -> None:
        """Drop what earlier requests taught, when the server's caches are flushed."""
