"""Hugging Face checkpoints: finding one, building its model, loading its weights, and naming them by a digest."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from samebits.errors import InvalidInputError, UnsupportedError
from samebits.hub import INDEX_FILE, model_folder, read_json
from samebits.kernels import rules
from samebits.kernels.quantised import Matrix, Quantised, mapped, widened
from samebits.layers import Product
from samebits.models import FAMILIES
from samebits.models.base import LanguageModel
from samebits.parallel.group import Group, cut, sizes
from samebits.stored import Stored, pieces
from samebits.tensor_files import FLOATS, INTEGERS, TensorFiles, text_name

T = TypeVar("T")


def values_digest(shape: Sequence[int], read: Callable[[slice], Matrix], dtype: torch.dtype = torch.bfloat16) -> str:
    """SHA-256 of a tensor's shape, and of its values' bytes in that type. `read` gives some of its rows."""
    digest = hashlib.sha256(repr(list(shape)).encode())
    for rows in pieces(shape, range(shape[0])):
        digest.update(widened(read(cut(rows))).detach().to("cpu", dtype).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def tensor_digest(tensor: Matrix) -> str:
    return values_digest(tensor.shape, tensor.__getitem__)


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


def tensor_dtypes(model: nn.Module) -> dict[str, torch.dtype]:
    """The types that the model rounds them to."""
    return {name: layer.dtype for layer in _stored(model) for name in layer.shapes}


def _fp8_block(settings: Any) -> list[int]:
    match settings:
        case None:
            return []
        case {"quant_method": "fp8", "weight_block_size": [int(height), 32 | 64 | 128 as width]} if height > 0:
            return [height, width]
    raise UnsupportedError(
        "this quantization_config is not supported; it needs the quant_method fp8, and a weight_block_size that is"
        " 32, 64 or 128 wide"
    )


class Checkpoint:
    """A model folder. `name` is a hub name or a path. With `head_only`, only the LM head's file is fetched and read."""

    def __init__(self, name: str, head_only: bool = False) -> None:
        self.folder, self.head_only = model_folder(name, ()) if head_only else model_folder(name), head_only
        self.config = read_config(self.folder)
        self.family: str = self.config.model_type.removesuffix("_text")
        self._kind = FAMILIES[self.config.model_type]
        self._rename = partial(self._kind.tensor_name, self.config)
        block = _fp8_block(read_json(self.folder / "config.json").get("quantization_config") or None)
        self.files = TensorFiles(self._weight_files(name), self._rename, block)
        self._shapes = self.files.shapes

    def tensor(self, name: str, *part: slice) -> Tensor:
        return widened(self.files.read(name, part))

    def _weight_files(self, name: str) -> list[Path]:
        single, index = "model.safetensors", self.folder / INDEX_FILE
        places = (
            read_json(index).get("weight_map", {}) if index.exists() and not (self.folder / single).exists() else {}
        )
        if self.head_only:
            head = self._kind(self.config, torch.device("meta")).lm_head.shapes
            places = {tensor: file for tensor, file in places.items() if self._rename(text_name(tensor)) in head}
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
        model = self._kind(self.config, device)
        wanted = tensor_shapes(self.part(model))
        for name, dtype in tensor_dtypes(self.part(model)).items():
            kinds = FLOATS if dtype.is_floating_point else INTEGERS
            if self.files.kinds.get(name, kinds[0]) not in kinds and name not in self.files.encodings:
                raise UnsupportedError(
                    f"{self.folder}: {name} is {self.files.kinds[name]}, not {'/'.join(kinds)},"
                    " and has no scales that quantization_config explains"
                )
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
        if not self.head_only:
            model.check(self.tensor)
        for layer in (each for each in model.layers.modules() if isinstance(each, Product)):
            encoding, *others = {self.files.encodings.get(name) for name in layer.tensors}
            if encoding and not others:  # a product of differently stored tensors is held in bf16, with the same bits
                layer.quantise(encoding)
        return model

    def load(self, model: nn.Module, device: torch.device) -> None:
        """Fill the weights that this rank holds."""
        model.to_empty(device=device)
        for layer in _stored(model):
            layer.load(self.files.read)

    def digests(self, dtypes: Mapping[str, torch.dtype], group: Group, device: torch.device) -> dict[str, str]:
        """File layout and stored precision do not change a tensor's digest. Each rank reads some of the tensors."""
        names, in_turn = list(dtypes), threading.Lock()

        def read(name: str, rows: slice) -> Matrix:
            found = self.files.read(name, (rows,))
            if isinstance(found, Quantised) and device.type != "cpu":
                with in_turn:  # a GPU widens far faster, but has no room for every thread's work
                    return widened(mapped(lambda x: x.to(device), found))
            return found

        own = in_threads(
            lambda name: values_digest(self._shapes[name], partial(read, name), dtypes[name]),
            names[cut(group.own(len(names)))],
        )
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
