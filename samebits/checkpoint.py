"""Hugging Face checkpoints: finding one, building its model, loading its weights, and naming them by a digest."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from samebits.errors import InvalidInputError, UnsupportedError
from samebits.hub import INDEX_FILE, model_folder, read_json
from samebits.kernels import rules
from samebits.layers import Stored
from samebits.models import FAMILIES
from samebits.models.base import LanguageModel
from samebits.parallel.group import Group, cut, sizes
from samebits.tensor_files import TensorFiles, text_name

T = TypeVar("T")


def tensor_digest(tensor: Tensor) -> str:
    """SHA-256 of a tensor's shape and bf16 bytes."""
    digest = hashlib.sha256(repr(list(tensor.shape)).encode())
    digest.update(tensor.detach().to("cpu", torch.bfloat16).contiguous().view(torch.int16).numpy().data)
    return digest.hexdigest()


def in_threads(job: Callable[[str], T], names: Collection[str]) -> dict[str, T]:
    """For hashing, which lets go of the interpreter's lock."""
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        return dict(zip(names, pool.map(job, names), strict=True))


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _stored(model: nn.Module) -> list[Stored]:
    return [module for module in model.modules() if isinstance(module, Stored)]


def tensor_shapes(model: nn.Module) -> dict[str, list[int]]:
    """The tensors that a checkpoint of this model holds."""
    return {name: shape for layer in _stored(model) for name, shape in layer.shapes.items()}


class Checkpoint:
    """A model folder. `name` is a hub name or a path. With `head_only`, only the LM head's file is fetched and read."""

    def __init__(self, name: str, head_only: bool = False) -> None:
        self.folder, self.head_only = model_folder(name, ()) if head_only else model_folder(name), head_only
        self.config = read_config(self.folder)
        self.family: str = self.config.model_type.removesuffix("_text")
        files = TensorFiles(self._weight_files(name))
        self._shapes, self.tensor = files.shapes, files.read

    def _weight_files(self, name: str) -> list[Path]:
        single, index = "model.safetensors", self.folder / INDEX_FILE
        places = (
            read_json(index).get("weight_map", {}) if index.exists() and not (self.folder / single).exists() else {}
        )
        if self.head_only:
            head = FAMILIES[self.config.model_type](self.config, torch.device("cpu")).lm_head.shapes
            places = {tensor: file for tensor, file in places.items() if text_name(tensor) in head}
            model_folder(name, list(places.values()) or [single])
        if not places and not (self.folder / single).exists():
            raise UnsupportedError(f"{self.folder} has no {single} or {INDEX_FILE}; only safetensors are read")
        return [self.folder / file for file in sorted(set(places.values())) or [single]]

    def part(self, model: LanguageModel) -> nn.Module:
        """What is read of the model."""
        return model.lm_head if self.head_only else model

    def head_weight(self, model: LanguageModel, rows: slice = slice(None)) -> Tensor:
        (name,) = model.lm_head.shapes
        return self.tensor(name, rows)

    def build(self, device: torch.device) -> LanguageModel:
        """The model, without weights, after checking that the files hold just what it needs."""
        model = FAMILIES[self.config.model_type](self.config, device)
        wanted = tensor_shapes(self.part(model))
        for name, shape in wanted.items():
            if self._shapes.get(name) != shape:
                found = f"has shape {self._shapes[name]}" if name in self._shapes else "is missing"
                raise InvalidInputError(f"{self.folder}: {name} {found}, but config.json implies {shape}")
        for name in () if self.head_only else sorted(self._shapes.keys() - wanted.keys()):
            if name == "lm_head.weight":
                if not torch.equal(self.tensor(name), self.head_weight(model)):
                    raise InvalidInputError(
                        f"{self.folder}: tie_word_embeddings is set, but {name} is not the embedding"
                    )
            elif not name.endswith("rotary_emb.inv_freq"):
                raise UnsupportedError(f"{self.folder}: the tensor {name} has no place in a {self.family} model")
        return model

    def load(self, model: nn.Module, device: torch.device) -> None:
        """Fill the weights. Only the rows that this rank holds are read: a narrowed layer's, or a DTensor's."""
        model.to_empty(device=device)
        for layer, attribute in ((each, name) for each in _stored(model) for name in each.sources):
            weight = getattr(layer, attribute)
            local, start = weight, 0  # of each source, in local rows
            if mesh := getattr(weight, "device_mesh", None):
                local, start = weight.to_local(), -mesh.get_local_rank() * -(-len(weight) // mesh.size())
            for name, rows in layer.sources[attribute]:
                first, last = max(start, 0), min(start + len(rows), len(local))
                if first < last:
                    own = cut(rows[first - start : last - start])
                    parts = [self.tensor(name, own, cut(run)) for run in layer.within]
                    local.detach()[first:last].copy_(torch.cat(parts, 1) if parts else self.tensor(name, own))
                start += len(rows)

    def digests(self, names: Sequence[str], group: Group, device: torch.device) -> dict[str, str]:
        """File layout and stored precision do not change a tensor's digest. Each rank reads some of the tensors."""
        own = in_threads(lambda name: tensor_digest(self.tensor(name)), names[cut(group.own(len(names)))])
        if group.alone:
            return own
        rows = torch.tensor([list(bytes.fromhex(digest)) for digest in own.values()], dtype=torch.uint8, device=device)
        every = group.gather(rows.view(-1, 32), sizes(len(names), group.size)).tolist()
        return {name: bytes(row).hex() for name, row in zip(names, every, strict=True)}


def read_config(folder: Path) -> Any:
    """The text model's."""
    raw = read_json(folder / "config.json")
    kind, architectures = raw.get("model_type"), raw.get("architectures") or []
    supported = ", ".join(family.architectures[name] for name, family in FAMILIES.items())
    if not isinstance(kind, str) or kind not in FAMILIES or set(architectures) - {FAMILIES[kind].architectures[kind]}:
        named = f"{', '.join(map(str, architectures))} (model_type '{kind}')".lstrip()
        raise UnsupportedError(f"the architecture {named} is not supported; the supported ones are {supported}")
    if raw.get("quantization_config"):
        raise UnsupportedError("quantization_config is not supported; use the unquantised checkpoint")

    import transformers  # slow to import, and not needed to refuse

    try:
        # By name, since SGLang puts classes of its own in AutoConfig's place.
        whole = getattr(
            transformers, transformers.models.auto.configuration_auto.CONFIG_MAPPING_NAMES[kind]
        ).from_pretrained(folder)
        config = whole.get_text_config()
        config.tie_word_embeddings = whole.tie_word_embeddings or config.tie_word_embeddings
    except Exception as error:  # transformers raises many kinds
        raise InvalidInputError(f"{folder / 'config.json'}: {error}") from error
    if config.vocab_size > rules.MAX_VOCABULARY:
        raise UnsupportedError(f"vocab_size {config.vocab_size} is over the limit of {rules.MAX_VOCABULARY}")
    return config
