"""Which probes a run has, and in which order.

The plainest come first, so that the first probe to fail is the one that says most about the fault.
"""

from collections.abc import Sequence
from dataclasses import replace

from parity_service.gate.probes import edits, grammars, limits, lora, sampling, scale, scheduling, speculation
from parity_service.gate.probes.lora import ProbeAdapters
from parity_service.gate.probes.probe import Probe, RequestMaker
from parity_service.gate.server_info import ServerInfo
from samebits.errors import InvalidInputError
from samebits.program import Program
from samebits_client.v1 import gate_pb2 as pb


def _longest_sequence(probe: Probe) -> int:
    longest = 0
    for trial in probe.trials:
        for request in trial.requests:
            longest = max(longest, len(request.prompt) + (request.params.max_tokens or 0))
    return longest


def _obstacle(probe: Probe, max_tokens: int, *, head_only: bool) -> str:
    """Say why a probe cannot run, if it cannot."""
    if head_only and probe.needs_layers:
        return "it tells nothing about the head alone"
    if probe.obstacle:
        return probe.obstacle
    longest = _longest_sequence(probe)
    if longest > max_tokens:
        return f"it needs {longest} tokens in a sequence, and the sampler takes {max_tokens}"
    return ""


def _select(probes: list[Probe], names: Sequence[str]) -> list[Probe]:
    """Return the probes with these names, or all that apply if no name is given."""
    if not names:
        return [probe for probe in probes if probe.applies]
    valid_names = [probe.name for probe in probes]
    unknown = set(names) - set(valid_names)
    if unknown:
        raise InvalidInputError(f"unknown probe '{min(unknown)}'; the valid ones are {', '.join(valid_names)}")
    return [probe for probe in probes if probe.name in names]


def plan(
    request: pb.GateRequest,
    *,
    info: ServerInfo,
    program: Program,
    adapters: ProbeAdapters,
    prompts: Sequence[Sequence[int]],
    head_only: bool,
    has_admin_key: bool,
) -> list[Probe]:
    """Return the probes that the request asks for, in order. One that cannot run has an obstacle."""
    # All probes are made, even if only one is asked for, so that it has the same requests as in a whole run.
    make = RequestMaker(request.seed, program.model.vocabulary)
    probes = [
        *sampling.probes(make),
        *scheduling.probes(make, info),
        *lora.probes(make, info, adapters),
        # These leave `make`'s stream alone.
        edits.probe(RequestMaker(request.seed, program.model.vocabulary), info),
        grammars.probe(RequestMaker(request.seed, program.model.vocabulary), info),
        speculation.probe(RequestMaker(request.seed, program.model.vocabulary), info),
        *scale.probes(request, info=info, program=program, adapters=adapters),
        scheduling.retraction(make, info, read_only=request.read_only, has_admin_key=has_admin_key),
    ]
    if prompts:
        probes.append(sampling.own_prompts(make, prompts))

    max_tokens = limits.sequence_limit(info, program).value
    return [
        replace(probe, obstacle=_obstacle(probe, max_tokens, head_only=head_only))
        for probe in _select(probes, request.probes)
    ]
