"""From files to an `Adapter` or to `FullWeights`."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from samebits.adapters import full_weights
from samebits.adapters.adapter import Adapter, Version
from samebits.adapters.file import mapped_file
from samebits.adapters.peft_format.options import Options
from samebits.adapters.peft_format.reading import read_weights
from samebits.adapters.peft_format.writing import BaseClass
from samebits.errors import InvalidInputError, UnsupportedError
from samebits.program import Program
from samebits.runtime.hub import parse_json, read_bytes
from samebits_client.adapter_files import CONFIG_FILE, PICKLED_WEIGHTS_FILE, WEIGHTS_FILE, only_a_pickle


def read(path: Path, program: Program, *, copy: bool = True) -> Version:
    """Read a PEFT folder, or one file from `to_bytes`, and check it against the program's model.

    A training run may save into the folder again, so its weights are first copied to a temporary file. A caller that
    keeps none of the tensors needs no such `copy`.
    """
    if path.is_file():
        return parse(path, config=None, program=program)
    if (path / PICKLED_WEIGHTS_FILE).exists() and not (path / WEIGHTS_FILE).exists():
        raise UnsupportedError(only_a_pickle(path))
    weights = path / WEIGHTS_FILE
    try:
        weights.open("rb").close()
    except OSError as error:
        raise InvalidInputError(f"cannot read {weights}: {error.strerror}") from error
    config = read_bytes(path / CONFIG_FILE)
    if not copy:
        return parse(weights, config=config, program=program)
    with tempfile.NamedTemporaryFile() as own:
        return parse(Path(shutil.copyfile(weights, own.name)), config=config, program=program)


def parse(weights: Path, config: str | bytes | None, program: Program, *, trusted: bool = False) -> Version:
    """Check a PEFT adapter against the program's model. Without `config`, the weights must be from `to_bytes`.

    The result maps the file, which may then be deleted, but not written to.
    The values of `trusted` full weights, which another rank has just checked, are not read.
    """
    file = mapped_file(weights)
    stamp = None if config else file.stamp
    settings = parse_json(config or file.config, CONFIG_FILE)
    if settings.get("peft_type") == full_weights.PEFT_TYPE:
        version = replace(full_weights.from_file(file.tensors, settings, program), file=stamp)
        if not trusted:
            full_weights.check_values(version, stated_digest=settings.get("digest"))
        return version

    options = Options(settings)
    by_module = read_weights(file.tensors, options, program)
    return Adapter(
        rank=options.rank,
        alpha=options.alpha,
        lora_weights={module: (own.lora_a, own.lora_b) for module, own in by_module.items()},
        rank_stabilised=options.rank_stabilised,
        module_alphas={module: own.alpha for module, own in by_module.items() if own.alpha != options.alpha},
        base_class=BaseClass.of(program.checkpoint.folder),
        file=stamp,
    )
