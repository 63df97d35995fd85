"""The files of a Hugging Face checkpoint that holds one version of a policy, as a stream of bytes."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor

from samebits.adapters.adapter import Version
from samebits.adapters.merging import LM_HEAD_WEIGHT, LazyTensor, merged_tensors
from samebits.errors import PreconditionError, UnsupportedError
from samebits.loading.safetensors_parts import TYPE_NAMES, TensorSpec, header, raw_bytes
from samebits.loading.tensor_files import FLOATS
from samebits.models import FAMILIES
from samebits.program import Program
from samebits.runtime.hub import INDEX_FILE, TOKENIZER_FILES, read_json, weight_files

DEFAULT_SHARD_BYTES = 5 * 10**9

_COPIED_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    *TOKENIZER_FILES,
)
_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
_VISION = re.compile(r"(^|\.)visual\.")
_DRAFT = re.compile(r"^mtp\.")


class FilePart(NamedTuple):
    """The next bytes of a file."""

    name: str
    data: bytes | memoryview


def model_files(program: Program, version: Version | None, *, shard_bytes: int) -> Iterator[FilePart]:
    """Yield the checkpoint, file after file. Only a few rows of one tensor are in memory at a time."""
    checkpoint = program.checkpoint
    if checkpoint.head_only:
        raise PreconditionError("this server has only the LM head (--head-only), so it cannot give the whole model")
    base_config = read_json(checkpoint.folder / "config.json")
    tensors = merged_tensors(checkpoint, version)
    config = _config(base_config, tied=LM_HEAD_WEIGHT not in tensors)
    if "text_config" in base_config:
        tensors = {re.sub(r"^model\.", "model.language_model.", name): tensor for name, tensor in tensors.items()}
    tensors |= _other_tensors(program, with_draft=not checkpoint.files.encodings)

    yield FilePart("config.json", _json(config))
    for name in _COPIED_FILES:
        if (checkpoint.folder / name).exists():
            yield FilePart(name, (checkpoint.folder / name).read_bytes())

    shards = _shards(tensors, shard_bytes)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        weight_map |= dict.fromkeys(shard, file)
        for data in _safetensors(shard):
            yield FilePart(file, data)
    total_size = sum(map(_size, tensors.values()))
    yield FilePart(INDEX_FILE, _json({"metadata": {"total_size": total_size}, "weight_map": weight_map}))


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode()


def _config(base: Mapping[str, Any], *, tied: bool) -> dict[str, Any]:
    """Return the base model's config.json, changed to describe plain bf16 weights."""

    def changed(settings: Mapping[str, Any]) -> dict[str, Any]:
        outdated = ("quantization_config", "expert_dtype", "transformers_weights", "torch_dtype")
        kept = {name: value for name, value in settings.items() if name not in outdated}
        return kept | {"dtype": "bfloat16", "tie_word_embeddings": tied}

    config = changed(base)
    if "text_config" in base:
        config["text_config"] = changed(base["text_config"])
    model_type = base["model_type"]
    config["architectures"] = [FAMILIES[model_type].architectures[model_type]]
    return config


def _other_tensors(program: Program, *, with_draft: bool) -> dict[str, LazyTensor]:
    """Return the base model's vision tower, and perhaps its draft layer. No session trains these."""
    files = weight_files(program.name)
    tensors = {}
    for path in files.paths:
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                is_wanted = _VISION.search(key) or (with_draft and _DRAFT.search(key))
                if not is_wanted or files.index.get(key, path) != path:
                    continue
                stored = file.get_slice(key)
                if stored.get_dtype() not in FLOATS:
                    raise UnsupportedError(f"{key} is {stored.get_dtype()}; only the text model may be quantised")
                read = partial(_stored_rows, path, key)
                tensors[key] = LazyTensor(stored.get_shape(), _TYPES[stored.get_dtype()], read)
    return tensors


def _stored_rows(path: Path, key: str, rows: slice) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_slice(key)[rows]


def _size(tensor: LazyTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _shards(tensors: Mapping[str, LazyTensor], shard_bytes: int) -> list[dict[str, LazyTensor]]:
    """Group the tensors, in order, into files of at most so many bytes. A larger tensor gets a file to itself."""
    shards: list[dict[str, LazyTensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or _size(tensor) > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = tensor
        room -= _size(tensor)
    return shards


def _safetensors(tensors: Mapping[str, LazyTensor]) -> Iterator[bytes | memoryview]:
    """Yield one safetensors file in parts."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # so that each is aligned
    yield header([TensorSpec(name, tensors[name].dtype, tensors[name].shape) for name in names], metadata={})
    for name in names:
        yield from map(raw_bytes, tensors[name].pieces())
