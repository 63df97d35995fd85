"""The probe of speculative decoding. Replay checks each draw, so a pass means the tokens of plain decoding."""

from collections import Counter
from collections.abc import Sequence

from parity_service.gate.probes.probe import Evidence, Probe, RequestMaker, traced_steps
from parity_service.gate.server_info import ServerInfo
from parity_service.gate.target import Trial
from samebits.sampler.generate import Generated

_OUTPUT = 32
# The bias leaves so few tokens that an n-gram lookup always has a draft, which is often right and often wrong.
_FAVOURED_TOKENS = 3
_BIAS = 60.1


def _drafts_taken_and_left(answers: Sequence[Generated], width: int) -> Evidence:
    """Count the tokens of each verify pass. A request's last pass is left out, since its end may have cut it short."""
    yields: list[int] = []
    for answer in answers:
        tokens_by_pass = Counter(step.forward_passes for step in traced_steps(answer)[1:])
        yields += list(tokens_by_pass.values())[:-1]
    accepted_drafts = sum(count - 1 for count in yields)
    cut_passes = sum(1 for count in yields if count < width)
    return Evidence(
        happened=accepted_drafts > 0 and cut_passes > 0,
        seen=f"{accepted_drafts} drafts accepted, and {cut_passes} of {len(yields)} verify passes cut short",
    )


def probe(make: RequestMaker, info: ServerInfo) -> Probe:
    """Return the probe of a batch, and of that batch after itself, from which an n-gram lookup then drafts."""
    bias = dict.fromkeys(sorted(make.tokens(_FAVOURED_TOKENS)), _BIAS)
    requests = [
        make.request(output=_OUTPUT),
        make.request(output=_OUTPUT, temperature=0.7, top_k=20, top_p=0.9, min_p=0.05),
        make.request(output=_OUTPUT, logit_bias=bias),
        make.request(output=_OUTPUT, logit_bias=bias, frequency_penalty=0.2, repetition_penalty=1.01),
    ]
    return Probe(
        name="speculation",
        description="drafts that are accepted and drafts that are rejected, with filters and logit edits",
        trials=[Trial(requests), Trial(requests, before=requests)],
        evidence=lambda answers: _drafts_taken_and_left(answers, info.verify_width),
        applies=bool(info.drafter),
        obstacle="" if info.drafter else "the sampler does not speculate with the plugin",
    )
