"""The probe of grammars, whose masks replay takes from the sampler's record."""

from collections.abc import Sequence
from dataclasses import replace

from parity_service.gate.probes.probe import Evidence, Probe, RequestMaker
from parity_service.gate.server_info import ServerInfo
from parity_service.gate.target import Trial
from samebits.sampler.generate import Generated

# Any tokenizer can spell this. It allows a few tokens at first, and then most of the vocabulary.
_REGEX = "[<>0-4]{8}[^1]*"
_OUTPUT = 16


def _masks_mattered(answers: Sequence[Generated]) -> Evidence:
    """The first answer has no grammar, and the second differs from it only in having one."""
    plain, constrained, *_ = (answer.rollout for answer in answers)
    records = [answer.rollout.allowed_tokens for answer in answers]
    most_masks = max((len(record.masks) for record in records if record), default=0)
    if plain.logprobs == constrained.logprobs:
        return Evidence(happened=False, seen="the grammar changed no logprob")
    return Evidence(happened=most_masks > 1, seen=f"up to {most_masks} different masks in a rollout")


def probe(make: RequestMaker, info: ServerInfo) -> Probe:
    """Return the probe of one prompt and seed without a grammar, and with one under several settings, in one batch."""
    plain = make.request(output=_OUTPUT)
    constrained = replace(plain.params, regex=_REGEX)
    variants = [
        constrained,
        replace(constrained, temperature=1.3, top_k=20, top_p=0.95),
        replace(constrained, presence_penalty=1.5),
    ]
    return Probe(
        name="grammar",
        description="a regex, alone, with filters and with a penalty",
        trials=[Trial([plain, *(replace(plain, params=params) for params in variants)])],
        evidence=_masks_mattered,
        applies=info.has_grammars,
        obstacle="" if info.has_grammars else "the sampler records no grammars, or its model has no tokenizer",
    )
