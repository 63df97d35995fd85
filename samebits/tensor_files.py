"""A checkpoint's safetensors files, under the text model's names, however the published layout spells them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from samebits.errors import InvalidInputError, UnsupportedError

_FLOATS = ("BF16", "F16", "F32")
_OTHER_MODELS = ("model.visual.", "mtp.")  # the vision tower, and the draft layers for speculative decoding
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def text_name(name: str) -> str:
    """A multimodal checkpoint nests its text model."""
    return name.replace("model.language_model.", "model.", 1)


class TensorFiles:
    """Experts that are stored one by one appear stacked, as `gate_up_proj` and `down_proj`."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, list[int]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        self._stacks: dict[str, list[list[str]]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for key in (key for key in file.offset_keys() if not key.startswith(_OTHER_MODELS)):
                        if (view := file.get_slice(key)).get_dtype() not in _FLOATS:
                            raise UnsupportedError(f"{path}: {key} is {view.get_dtype()}, not {'/'.join(_FLOATS)}")
                        self._places[text_name(key)], self.shapes[text_name(key)] = (path, key), view.get_shape()
            except (SafetensorError, OSError) as error:
                raise InvalidInputError(f"cannot read {path}: {error}") from error
        counts: dict[str, int] = defaultdict(int)
        for match in filter(None, map(_EXPERT.fullmatch, self.shapes)):
            counts[match[1]] = max(counts[match[1]], int(match[2]) + 1)
        for experts, count in counts.items():
            for kinds in (("gate", "up"), ("down",)):
                self._stack(f"{experts}.{'_'.join(kinds)}_proj", experts, count, kinds)

    def _stack(self, name: str, experts: str, count: int, kinds: tuple[str, ...]) -> None:
        self._stacks[name], shape = [], self.shapes.get(f"{experts}.0.{kinds[0]}_proj.weight", [])
        for expert in range(count):
            self._stacks[name].append(parts := [f"{experts}.{expert}.{kind}_proj.weight" for kind in kinds])
            for part in parts:
                if self.shapes.pop(part, None) != shape or len(shape) != 2:
                    raise InvalidInputError(f"{part} is missing, or has another shape than the other experts'")
        self.shapes[name] = [count, len(kinds) * shape[0], shape[1]]

    def _stored(self, name: str, rows: slice = slice(None), within: slice | None = None) -> Tensor:
        path, key = self._places[name]
        with safe_open(path, "pt") as file:
            return file.get_slice(key)[rows] if within is None else file.get_slice(key)[rows, within]

    def read(self, name: str, rows: slice = slice(None), within: slice | None = None) -> Tensor:
        """Some of its first dimension, and perhaps of its second."""
        if name not in self._stacks:
            return self._stored(name, rows, within)
        experts = [torch.cat(list(map(self._stored, parts))) for parts in self._stacks[name][rows]]
        return torch.stack([expert[within or slice(None)] for expert in experts])
