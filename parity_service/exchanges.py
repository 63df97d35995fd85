"""SGLang's own `/generate` request and response, saved together, as lines of a rollouts file."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from samebits.errors import InvalidInputError
from samebits.serving import checks
from samebits.serving.sampler_client import returned_experts, scoring_states
from samebits.serving.sampler_protocol import STAMP


def _line(prompt: Any, parameters: Any, answer: Mapping[str, Any]) -> dict[str, Any]:
    meta = answer["meta_info"]
    line = {"prompt_ids": prompt, "output_ids": answer.get("output_ids"), "sampling_params": dict(parameters or {})}
    if drawn := meta.get("output_token_logprobs"):
        line |= {"output_ids": [entry[1] for entry in drawn], "logprobs": [entry[0] for entry in drawn]}
    if meta.get("hidden_states"):
        line["hidden_states"] = scoring_states(meta["hidden_states"], len(line["output_ids"])).tolist()
    line["sampling_params"].pop("sampling_seed", None)  # only the plugin draws by our rule, and says with which seed
    if meta.get(STAMP):
        stamp = json.loads(meta[STAMP][0])
        line |= {**stamp, "sampling_params": stamp["sampling_params"] | line["sampling_params"]}
        if meta.get("routed_experts"):
            line["routed_experts"] = returned_experts(meta, stamp, len(prompt) + len(line["output_ids"]))
    return line


def _lines(request: Mapping[str, Any], response: Any) -> list[dict[str, Any]]:
    """One for each answer: a request may be a batch, and may ask for several samples of each prompt."""
    prompts, parameters = request.get("input_ids"), request.get("sampling_params")
    if not prompts:
        raise InvalidInputError("the request has no input_ids; text is not replayed, since tokenisers can differ")
    prompts = prompts if isinstance(prompts[0], list) else [prompts]
    answers = response if isinstance(response, list) else [response]
    if not answers or len(answers) % len(prompts):
        raise InvalidInputError(f"the response has {len(answers)} answers for {len(prompts)} prompts")
    owners = [i * len(prompts) // len(answers) for i in range(len(answers))]
    return [
        _line(prompts[i], parameters[i] if isinstance(parameters, list) else parameters, answer)
        for i, answer in zip(owners, answers, strict=True)
    ]


def unpack(values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Pass rollouts through, and turn `{"request": ..., "response": ...}`, or the two merged, into rollouts."""
    for place, value in values:
        if not isinstance(value, dict) or "prompt_ids" in value or not value.keys() & {"request", "meta_info"}:
            yield place, value
            continue
        with checks.naming(place):
            try:
                lines = _lines(value.get("request", value), value.get("response", value))
            except InvalidInputError:
                raise
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise InvalidInputError(f"this is no request and response of SGLang's /generate ({error!r})") from error
        yield from ((place, line) for line in lines)
