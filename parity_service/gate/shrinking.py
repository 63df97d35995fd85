"""Cutting a failed case down to the conditions that its fault needs, by running it again without each of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from parity_service.gate.bench import Bench, Case
from parity_service.gate.target import Trial
from samebits.sampler.generate import Request
from samebits.sampler.protocol import NO_DRAFTS
from samebits_client.sampling_params import GRAMMARS, NEUTRAL_EDITS

# The conditions that point to a cause, as a report names them.
RETRACTION = "a retraction"
SHARED_BATCH = "other requests in the batch"
WARM_CACHE = "an earlier request with the same start"
DRAFTS = "speculative drafts"

DEFAULT_SETTINGS: Mapping[str, Any] = {
    "temperature": 1.0,
    "top_k": -1,
    "top_p": 1.0,
    "min_p": 0.0,
    **NEUTRAL_EDITS,
    **dict.fromkeys(GRAMMARS),
}

_SHORT_PROMPT = 12
_SHORT_OUTPUT = 16
_SMALL_BATCH = 6  # a fault that needs no more requests than this is not about the batch's size
_ATTEMPTS_TO_REPEAT = 2


def with_request(case: Case, request: Request) -> Trial:
    """Return the case's trial with this request in the failed one's place."""
    requests = list(case.trial.requests)
    requests[case.index] = request
    return replace(case.trial, requests=requests, rescore=False)


def _tokens_until_fault(case: Case) -> int:
    """Return how many tokens the request had to generate before the fault showed."""
    verdict = case.verdict
    if verdict.first_difference:
        position = len(case.rollout.prompt_ids) + verdict.first_difference.index
    elif verdict.first_route:
        position = verdict.first_route.position + 1  # the token that was drawn after the route was chosen
    else:
        return len(case.answer.rollout.tokens)
    return position + 1 - len(case.request.prompt)


def _trial_conditions(case: Case) -> dict[str, Trial]:
    """Name what happened around the failed request, each with the trial in which it does not."""
    trial = case.trial
    conditions = {}
    if trial.retract:
        conditions[RETRACTION] = replace(trial, retract=False)
    if len(trial.requests) > 1:
        name = RETRACTION if case.answer.meta.get("num_retractions") else SHARED_BATCH
        conditions[name] = replace(trial, requests=[case.request])
    if any(other.adapter for index, other in enumerate(trial.requests) if index != case.index):
        requests = [replace(other, adapter="") for other in trial.requests]
        requests[case.index] = case.request
        conditions["adapters on other requests"] = replace(trial, requests=requests)
    if trial.before:
        conditions[WARM_CACHE] = replace(trial, before=())
    return conditions


def _request_conditions(case: Case) -> dict[str, Request]:
    """Name what sets the failed request apart from a plain one, each with the request that lacks it."""
    request = case.request
    conditions = {}
    if request.adapter:
        conditions["an adapter"] = replace(request, adapter="")
    for setting, default in DEFAULT_SETTINGS.items():
        value = getattr(request.params, setting)
        if value != default:
            params = replace(request.params, **{setting: default})
            conditions[f"{setting} {value}"] = replace(request, params=params)
    if case.answer.meta.get("spec_verify_ct") and NO_DRAFTS not in request.notes:
        conditions[DRAFTS] = replace(request, notes=(*request.notes, NO_DRAFTS))
    if request.score_prompt:
        conditions["prompt logprobs"] = replace(request, score_prompt=False)
    if len(request.prompt) > _SHORT_PROMPT:
        short_prompt = request.prompt[:_SHORT_PROMPT]
        conditions[f"a prompt of {len(request.prompt)} tokens"] = replace(request, prompt=short_prompt)
    generated = _tokens_until_fault(case)
    if generated > _SHORT_OUTPUT:
        params = replace(request.params, max_tokens=_SHORT_OUTPUT)
        conditions[f"{generated} generated tokens"] = replace(request, params=params)
    return conditions


def _conditions(case: Case) -> dict[str, Trial]:
    """Name each thing that sets the case apart from one plain request, with the trial that lacks it."""
    conditions = _trial_conditions(case)
    for name, request in _request_conditions(case).items():
        conditions[name] = with_request(case, request)
    return conditions


def condition_names(case: Case) -> list[str]:
    """Name the case's conditions, with the size of its batch if that is large."""
    names = list(_conditions(case))
    batch_size = len(case.trial.requests)
    if SHARED_BATCH in names and batch_size > _SMALL_BATCH:
        names.insert(names.index(SHARED_BATCH) + 1, f"a batch of {batch_size} requests")
    return names


async def failed_case(bench: Bench, trial: Trial, index: int) -> Case | None:
    """Run the trial, and return the case of the request at `index` if that fails.

    In a batch that has become too small for that index, the request is the last one.
    """
    index = min(index, len(trial.requests) - 1)
    failed = []
    async for cases in bench.run(replace(trial, rescore=False), only_index=index):
        failed += [case for case in cases if case.failed]
    return failed[0] if failed else None


async def fails_again(bench: Bench, case: Case) -> bool:
    """Say whether the fault shows when the case's trial is sent again."""
    for _ in range(_ATTEMPTS_TO_REPEAT):
        if await failed_case(bench, case.trial, case.index):
            return True
    return False


async def _fewest_conditions(bench: Bench, case: Case) -> Case:
    """Drop each condition in turn, and leave it out for good if the fault still shows."""
    needed: set[str] = set()
    while True:
        conditions = _conditions(case)
        untried = [name for name in conditions if name not in needed]
        if not untried:
            return case
        name = untried[0]
        simpler = await failed_case(bench, conditions[name], case.index)
        if simpler:
            case = simpler
        else:
            needed.add(name)


async def _smallest_batch(bench: Bench, case: Case) -> Case:
    """Bisect for the batch size at which the fault begins. The failed request keeps its row while that exists."""
    others = [request for index, request in enumerate(case.trial.requests) if index != case.index]
    row = case.index
    passing_size = 1
    while len(case.trial.requests) > max(passing_size + 1, _SMALL_BATCH):
        size = (passing_size + len(case.trial.requests)) // 2
        requests = others[: size - 1]
        requests.insert(row, case.request)
        smaller = await failed_case(bench, replace(case.trial, requests=requests), row)
        if smaller:
            case = smaller
        else:
            passing_size = size
    return case


async def shrink(bench: Bench, case: Case) -> Case:
    """Return the simplest case that still shows this one's fault."""
    case = await _fewest_conditions(bench, case)
    if SHARED_BATCH in _conditions(case):
        case = await _smallest_batch(bench, case)
    return case
