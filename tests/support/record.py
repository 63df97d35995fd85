"""`python -m tests.support.record [FOLDER [NAME...]]` records rollouts from SGLang, for the tests to verify.

A name is one of `MODELS`, for plain sampling, or one of `FEATURES`.

The committed ones are from a Hopper GPU. Record again only for a new arithmetic version, and keep the old files.
"""

import asyncio
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from samebits.kernels import rules
from samebits.sampler.client import SamplerClient
from samebits.sampler.generate import Request
from samebits.testing.stack import Stack, wait_for
from samebits.testing.synthetic import write_adapter, write_checkpoint
from samebits_client import SamplingParams
from tests.support import tiny
from tests.support.mtp import write_checkpoint_with_mtp
from tests.support.paths import ROOT
from tests.support.quantising import write_published
from tests.support.scenario import SETTINGS

FOLDER = ROOT / "tests" / "recorded"
WIDE = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8, "head_dim": 128, "vocab_size": 5000}
MODELS = {
    "qwen3-wide": {**tiny.QWEN3, **WIDE, "attention_bias": False},  # wide enough for cuBLAS
    "qwen2-yarn": tiny.CONFIGS["qwen2-yarn"],
    "llama3": tiny.CONFIGS["llama3"],
    **tiny.SPARSE,
    **tiny.FRONTIER,
}
ROUTED = {"qwen3-moe", "qwen3.5-moe", *tiny.FRONTIER}


@dataclass(frozen=True)
class Feature:
    """A recording of one of `MODELS`, with a request for each of these settings."""

    model: str
    settings: list
    drafter: str = ""


_FEW_TOKENS = {40: 9.1, 150: 9.3, 300: 8.7}
_EDITS = [
    {"frequency_penalty": -0.7, "temperature": 0.7, "top_p": 0.8},
    {"presence_penalty": 1.5, "repetition_penalty": 1.3, "logit_bias": _FEW_TOKENS},
    {"repetition_penalty": 0.6, "logit_bias": _FEW_TOKENS, "min_new_tokens": 9, "stop": [150], "min_p": 0.01},
]
_GRAMMARS = [
    {"regex": "([ab]{3}-[0-9]{2} ){9}"},
    {"json_schema": {"type": "string", "minLength": 60}, "temperature": 1.3, "top_p": 0.9},
    {"json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 9}, "presence_penalty": 0.5},
]
_EVERYTHING = [{}, {"temperature": 0.7, "top_k": 20, "min_p": 0.05}, *_EDITS[1:], *_GRAMMARS[::2]]
FEATURES = {
    "edits": Feature("qwen3-wide", _EDITS),
    "edits-deepseek": Feature("deepseek", _EDITS),  # its head rounds the edited logits
    "grammars": Feature("qwen3-wide", _GRAMMARS),
    "ngram": Feature("qwen3.5-moe", _EVERYTHING, drafter="NGRAM"),
    "mtp": Feature("qwen3.5", _EVERYTHING, drafter="NEXTN"),
}
VERIFY_PASSES = "verify_passes"  # a field of each line that was sampled with a drafter

_ADAPTER_NAME = "recorded"
_PROMPT_LENGTHS = [505, 1, 9, 60, 20, 33]  # the first rollout crosses the place where attention splits its keys
_SGLANG_FLAGS = "--max-total-tokens 4096 --cuda-graph-bs-decode 16 --max-mamba-cache-size 99 --mem-fraction-static 0.99"


def write_model(name, folder):
    """Return the folders of the checkpoint and the adapter that this model's rollouts were sampled with."""
    feature = FEATURES.get(name)
    family = feature.model if feature else name
    write = write_published if family in tiny.FRONTIER else write_checkpoint
    if feature and feature.drafter == "NEXTN":
        write = write_checkpoint_with_mtp
    model = write(folder / name, MODELS[family])
    if feature:
        tiny.write_byte_tokenizer(model, MODELS[family].get("text_config", MODELS[family])["vocab_size"])
    return model, write_adapter(folder / f"{name} adapter", model, rank=20)


def requests(name):
    """Return one batch, in which the base model and the adapter each have every setting of this recording."""
    feature = FEATURES.get(name, Feature(name, SETTINGS))
    batch = []
    for adapter in ("", _ADAPTER_NAME):
        for seed, settings in enumerate(feature.settings):
            prompt = [(37 * position + 11 * seed) % 300 for position in range(_PROMPT_LENGTHS[seed])]
            routed = feature.model in ROUTED
            params = SamplingParams(max_tokens=16, seed=seed, ignore_eos=True, return_routed_experts=routed, **settings)
            batch.append(Request(prompt, params, adapter))
    return batch


def _drafter(name):
    return FEATURES[name].drafter if name in FEATURES else ""


def _lines(name, sampler):
    """An n-gram lookup is given the batch twice, so that it has drafts the second time."""
    for _ in range(2 if _drafter(name) == "NGRAM" else 1):
        answers = asyncio.run(SamplerClient(sampler.url).generate(requests(name)))
    lines = [answer.rollout.to_json() for answer in answers]
    if _drafter(name):
        for line, answer in zip(lines, answers, strict=True):
            line[VERIFY_PASSES] = answer.meta["spec_verify_ct"]
    return lines


def record(folder, names):
    with Stack() as stack:
        samplers = {}
        for name in names:
            model, adapter = write_model(name, stack.folder)
            flags = ["--adapter", f"{_ADAPTER_NAME}={adapter}", "--", *_SGLANG_FLAGS.split()]
            if _drafter(name):
                flags += ["--speculative-algorithm", _drafter(name)]
            samplers[name] = stack.start("sampler", model, *flags)
        wait_for(*samplers.values())
        for name, sampler in samplers.items():
            lines = _lines(name, sampler)
            accumulator = lines[0]["fingerprint"]["accumulator"]
            text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
            (folder / f"{name}.{accumulator}.v{rules.VERSION}.jsonl").write_text(text)


if __name__ == "__main__":
    record(folder=Path(sys.argv[1]) if sys.argv[1:] else FOLDER, names=sys.argv[2:] or [*MODELS, *FEATURES])
