"""One rank's side of saving and loading a session. `sessions/transfers.py` decides what it moves, and when."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from trainer_service.parameters.masters import Shape
from trainer_service.parameters.shards import Checksum, Span


class HeldState:
    """The masters and the optimizer's state that this rank holds, addressed by spans of the whole tensors."""

    def __init__(
        self, tensors: Mapping[str, Tensor], shapes: Mapping[str, Shape], first_rows: Mapping[str, int]
    ) -> None:
        """`tensors` are this rank's own, from the `first_rows` on, and `shapes` are those of the whole model's."""
        self.checksum = Checksum()  # of the file that this rank is writing or checking for the session
        self._keys = list(shapes)
        self._values = {key: tensor.detach().view(-1) for key, tensor in tensors.items()}
        self._starts = {key: first_rows.get(key, 0) * math.prod(shapes[key][1:]) for key in tensors}

    def bounds(self) -> Tensor:
        """Return int64 [keys, 2]: the start and stop of what this rank holds of each tensor, in the shapes' order."""
        bounds = []
        for key in self._keys:
            start = self._starts.get(key, 0)
            size = len(self._values.get(key, ()))
            bounds.append([start, start + size])
        return torch.tensor(bounds)

    def copy_out(self, spans: Sequence[Span]) -> Tensor:
        """Return the spans' values end to end, on the host."""
        sizes = [span.size for span in spans]
        values = torch.empty(sum(sizes), dtype=torch.float32)
        for span, piece in zip(spans, values.split(sizes), strict=True):
            piece.copy_(self._view(span))
        return values

    def copy_in(self, spans: Sequence[Span], values: Tensor) -> None:
        """Overwrite the spans with values that lie end to end."""
        for span, piece in zip(spans, values.split([span.size for span in spans]), strict=True):
            self._view(span).copy_(piece)

    def _view(self, span: Span) -> Tensor:
        start = span.start - self._starts[span.key]
        return self._values[span.key][start : start + span.size]
