"""Model folders, local or from the Hugging Face hub."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samebits.errors import InvalidInputError, NotFoundError

INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)


def model_folder(name: str, weights: Sequence[str] = ("model*.safetensors",)) -> Path:
    """The folder of that name, or else the hub's model, downloaded if need be with these weight files."""
    if Path(name).is_dir():
        return Path(name).resolve()
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "generation_config.json", INDEX_FILE, *weights, *TOKENIZER_FILES]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises many kinds
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise NotFoundError(f"the model '{name}' is no folder, and the hub did not give it: {reason}") from error


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def parse_json(text: str | bytes, source: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{source} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise InvalidInputError(f"{source} must hold a JSON object")
    return value


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_bytes(path), path)
