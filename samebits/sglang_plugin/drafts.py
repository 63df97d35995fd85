"""The rows of a verify pass, as the sampling step sees them. The package `speculation` explains that pass."""

from dataclasses import dataclass

from torch import Tensor

NO_DRAFT = -1  # fills up a request's rows. No drawn token equals it, so such a row never counts.


@dataclass(frozen=True, kw_only=True)
class Drafts:
    """Each request has `width` rows: its last token, and then guesses at the next ones."""

    proposed: list[list[int]]  # each request's guesses, on the host
    tokens: Tensor  # int64 [requests, width]: each row's input
    positions: Tensor  # int64 [requests, width]
    columns: Tensor  # int64 [width]: 0, 1, 2 and so on

    @property
    def width(self) -> int:
        return len(self.columns)

    def rows_of(self, requests: Tensor) -> Tensor:
        """Return the pass's rows `[count, width]` that belong to these `requests` `[count]`."""
        return requests[:, None] * self.width + self.columns

    def accepted(self, drawn: Tensor) -> Tensor:
        """Count each request's tokens, of those `drawn` `[requests, width]`, that plain decoding would have drawn too.

        The first always is one. Each later row was given a draft as its input, and counts while those were right.
        """
        is_right = drawn[:, :-1] == self.tokens[:, 1:]
        return 1 + is_right.cumprod(dim=1).sum(dim=1)
