"""Under a grammar, real SGLang, the trainers and replay have the same bits, and the last two need no grammar engine."""

import json
import re
import zlib
from dataclasses import replace
from types import SimpleNamespace

import httpx
import jsonschema
import openai
import pytest

from parity_service.rollouts import files
from samebits.errors import UnsupportedError
from samebits.sglang_plugin import grammar_errors
from samebits_client import (
    AdamParams,
    ModelInput,
    Outcome,
    Rollout,
    SamplingParams,
    ServiceClient,
    TokenMasks,
    episode_to_datum,
)
from samebits_client.v1 import model_pb2
from tests.support import scenario
from tests.support.assertions import assert_same_logprobs, refused
from tests.support.data import tokens
from tests.support.sessions import logprobs_of, session_from

PROMPT = tokens(7, 70)
END_TOKEN = 2
# The shared model's token n is the text "<n>". This forces a token, allows tokens of both head shards, and then ends.
REGEX = "<7>(<[12][0-9]5>){6}<300>"
SETTINGS = [
    {"regex": REGEX},
    {"regex": REGEX, "temperature": 0.7, "top_k": 3, "record_kept_sets": True},
    {"regex": "[^1]{70}", "top_p": 0.9, "presence_penalty": 1.5, "logit_bias": {11: 50, 22: 2}},
    {"ebnf": 'root ::= ("<5>" | "<200>"){9}'},
    {},
]


def request(sampler, prompt=PROMPT, **settings):
    params = SamplingParams(**{"max_tokens": 12, "seed": 1, **settings})
    return sampler.sample(ModelInput.from_ints(prompt), 1, params)


def sample(sampler, prompt=PROMPT, **settings):
    return request(sampler, prompt, **settings).result().sequences[0]


@pytest.fixture(scope="module")
def base(service):
    return service.create_sampling_client()


@pytest.fixture(scope="module")
def rollout(base):
    return sample(base, regex=REGEX)


@pytest.fixture(scope="module")
def fresh(service):
    """A session whose weights are still the base model's."""
    return service.create_lora_training_client(rank=2, seed=0)


def test_a_mixed_batch_trains_and_replays_bit_for_bit(sampling_trainer, parity, adapters):
    session = session_from(ServiceClient(sampling_trainer.address), adapters["all"])
    sampler = scenario.publish(session, parity)
    futures = [request(sampler, **settings) for settings in SETTINGS]
    rollouts = [future.result().sequences[0] for future in futures]
    scenario.assert_parity(session, parity, rollouts)

    unmasked = [replace(rollout, allowed_tokens=None) for rollout in rollouts]
    outcomes = [replayed.verdict.outcome for replayed in parity.replay(unmasked).result().rollouts]
    assert outcomes == [Outcome.NUMERICAL_MISMATCH] * (len(SETTINGS) - 1) + [Outcome.PARITY]
    session.close()


def test_the_record_has_what_the_grammar_allowed(rollout):
    assert re.fullmatch(REGEX, "".join(f"<{token}>" for token in rollout.tokens[:-1]))
    assert rollout.stop_reason == "stop"
    free = list(range(105, 300, 10))
    allowed = [rollout.allowed_tokens.token_ids(position) for position in range(len(rollout.tokens))]
    assert allowed == [[7], *[free] * 6, [300], [END_TOKEN]]
    assert len(rollout.allowed_tokens.masks) == 4


def test_a_forced_token_has_logprob_0_and_no_gradient(service, rollout):
    is_forced = [1.0, *[0.0] * 6, 1.0, 1.0]
    assert [logprob == 0 for logprob in rollout.logprobs] == [bool(forced) for forced in is_forced]
    session = service.create_lora_training_client(rank=2, seed=0)
    norms = []
    for advantages in (is_forced, [1 - forced for forced in is_forced]):
        session.forward_backward([rollout.to_datum(advantages)], "importance_sampling")
        norms.append(session.optim_step(AdamParams(learning_rate=0)).result().metrics["grad_norm"])
    assert norms[0] == 0 < norms[1]
    session.close()


def test_each_turn_of_an_episode_has_its_own_masks(base, fresh, rollout):
    second = sample(base, [*rollout.prompt_ids, *rollout.tokens, 9], ignore_eos=True)
    third = sample(base, [*second.prompt_ids, *second.tokens], **SETTINGS[2])
    datum = episode_to_datum([rollout, second, third], 1.0)
    metrics = fresh.forward([datum], "importance_sampling").result().metrics
    assert metrics["sampled_tokens:sum"] == 9 + 12 + 12
    assert metrics["differing_tokens:sum"] == 0


def test_a_line_and_a_saved_request_verify(servers, parity, rollout, tmp_path):
    line = rollout.to_json()
    assert line["version"] == 2
    assert Rollout.from_json(json.dumps(line)) == rollout
    body = {"input_ids": PROMPT, "sampling_params": {"regex": REGEX}, "return_logprob": True}
    answer = httpx.post(f"{servers.sampler.url}/generate", json=body, timeout=60).json()

    def read(*lines):
        (tmp_path / "lines").write_text("\n".join(json.dumps(each) for each in lines))
        chunks = files.read(str(tmp_path / "lines"), with_logprobs=True, vocabulary=301, context=999)
        return [record.rollout for chunk in chunks for record in chunk]

    verdict = parity.replay(read(line, {"request": body, "response": answer})).result().verdict
    assert (verdict.outcome, verdict.draws_checked) == (Outcome.PARITY, 18)
    del answer["meta_info"]["samebits_allowed_tokens"]
    with pytest.raises(UnsupportedError, match="regex can be replayed only with allowed_tokens"):
        read({"request": body, "response": answer})


def masks(*streams, indices=(0,) * 9):
    return TokenMasks(masks=list(streams), indices=list(indices))


BAD_RECORDS = {
    "has 2 indices, for 9 sampled tokens": masks(zlib.compress(b"\1"), indices=[0, 0]),
    "indices[0] is 0, but there are 0 masks": masks(),
    "masks[0] has no token": masks(zlib.compress(b"")),
    "it is not a zlib stream": masks(b"text"),
    "it is not one whole zlib stream": masks(zlib.compress(b"\1")[:-2]),
    "beyond the vocabulary of 301 tokens": TokenMasks.from_token_ids([[7, 301]] * 9),
    "it reaches beyond": masks(zlib.compress(bytes(10**7))),
}


@pytest.mark.parametrize("problem", BAD_RECORDS)
def test_a_bad_record_is_refused(fresh, parity, rollout, problem):
    record = BAD_RECORDS[problem]
    with refused("INVALID_ARGUMENT", "allowed_tokens", problem):
        parity.replay([replace(rollout, allowed_tokens=record)]).result()
    for field in ("allowed_tokens", "large_kept_sets"):
        with refused("INVALID_ARGUMENT", f"sampled_spans[0]: {field}", problem):
            fresh.forward([replace(rollout, **{field: record}).to_datum(1.0)], "importance_sampling").result()


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"regex": "(a"}, "regex gives a grammar that does not compile"),
        ({"json_schema": "{"}, "json_schema gives a grammar that does not compile"),
        ({"json_schema": {"type": "colour"}}, "json_schema gives a grammar that does not compile"),
        ({"ebnf": "root ::= missing"}, "ebnf gives a grammar that does not compile"),
        ({"structural_tag": {"type": "other"}}, "structural_tag gives a grammar that does not compile"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "has regex and ebnf"),
        ({"regex": REGEX, "min_new_tokens": 2}, "regex cannot be combined with min_new_tokens"),
        ({"regex": "<7>no token spells this"}, "regex allows no token"),
    ],
)
def test_a_bad_grammar_is_refused_by_name(base, settings, phrase):
    with refused("INVALID_ARGUMENT", phrase):
        sample(base, **settings)


def test_a_span_with_penalties_must_begin_where_its_rollout_does(base, fresh):
    penalised = sample(base, presence_penalty=1.5, ignore_eos=True)
    datum = penalised.to_datum(1.0)
    (span,) = datum.sampled_spans
    for later_start in (span.start + 1, span.end - 1):
        with refused("INVALID_ARGUMENT", "sampled_spans[0] begins with the tokens", "keep the span whole"):
            fresh.forward([replace(datum, sampled_spans=[replace(span, start=later_start)])], "cross_entropy").result()
    cut_short = replace(datum, sampled_spans=[replace(span, end=span.start + 5)])
    (logprobs,) = logprobs_of(fresh.forward([cut_short], "cross_entropy").result())
    assert_same_logprobs(logprobs[span.start : span.start + 5], penalised.logprobs[:5])


def test_a_server_that_lists_no_features_is_sent_no_edits_and_no_masks(servers, rollout, monkeypatch):
    """Release 0.1 describes its model in the same message, without that field."""
    service = ServiceClient(servers.one.address)
    session = service.create_lora_training_client(rank=2)
    sampler = service.create_sampling_client()
    monkeypatch.setattr(service, "get_model_info", model_pb2.GetModelResponse)
    penalised = replace(rollout, allowed_tokens=None, sampling=SamplingParams(presence_penalty=1))
    calls = {
        "penalties": lambda: request(sampler, presence_penalty=1),
        "regex": lambda: request(sampler, regex=REGEX),
        "logit_bias": lambda: session.forward_backward([penalised.to_datum(1.0)], "importance_sampling"),
        "allowed_tokens": lambda: session.forward([rollout.to_datum(1.0)], "importance_sampling"),
    }
    for phrase, call in calls.items():
        with refused("UNIMPLEMENTED", "older release", phrase):
            call().result()
    session.forward([sample(sampler).to_datum(1.0)], "importance_sampling").result()
    session.close()


SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["small", "large"]}, "note": {"type": "string", "maxLength": 5}},
    "required": ["size", "note"],
    "additionalProperties": False,
}
BAD_SCHEMA = {"type": "object", "properties": {"code": {"$ref": "#/nowhere"}}}
# So that the random model gets on: it ends when it may, and avoids the tokens of blanks and control characters.
BRIEF = {"logit_bias": {str(END_TOKEN): 100} | {str(token): -100 for token in range(191, 224)}}


def tool(name, schema=SCHEMA, **fields):
    return {"type": "function", "function": {"name": name, "parameters": schema, **fields}}


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "order", "schema": schema}}


@pytest.fixture(scope="module")
def chat(speculating):
    """It calls the chat route of a sampler that speculates, with the real `openai` client."""
    with openai.OpenAI(base_url=f"{speculating.sampler.url}/v1", api_key="unused", max_retries=0) as client:

        def create(**fields):
            messages = [{"role": "user", "content": "Order one."}]
            common = {"model": "rank4", "max_tokens": 150, "seed": 2, "extra_body": {"return_token_ids": True}}
            return client.chat.completions.create(messages=messages, **(common | fields))

        yield create


def assert_replays(speculating, response):
    rollout = Rollout.from_chat_completion(response)
    (replayed,) = speculating.replayer.replay([rollout])
    assert replayed.verdict.outcome is Outcome.PARITY
    assert len(rollout.allowed_tokens) == len(rollout.tokens)
    return rollout


def test_response_format_gives_json_whole_and_streamed(speculating, chat):
    response = chat(response_format=response_format(SCHEMA), **BRIEF)
    jsonschema.validate(json.loads(response.choices[0].message.content), SCHEMA)
    rollout = assert_replays(speculating, response)
    assert Rollout.from_chat_completion(chat(response_format=response_format(SCHEMA), stream=True, **BRIEF)) == rollout


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "order"}}])
def test_a_forced_tool_is_called(speculating, chat, tool_choice):
    response = chat(tools=[tool("order", strict=True)], tool_choice=tool_choice, parallel_tool_calls=False, **BRIEF)
    call = response.choices[0].message.tool_calls[0].function
    assert call.name == "order"
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    assert_replays(speculating, response)


def test_a_strict_tool_that_may_be_called_gives_a_record_too(speculating, chat):
    assert_replays(speculating, chat(tools=[tool("order", strict=True)], max_tokens=12))


def test_a_strict_tool_that_gave_no_grammar_is_warned_of_once(caplog):
    unconstrained = SimpleNamespace(sampling_params={})
    for strict, warnings in [(False, 0), (True, 1), (True, 1)]:
        http_request = SimpleNamespace(_json={"tools": [tool("order", strict=strict)]})
        grammar_errors.with_fields_named(iter([]), unconstrained, http_request)
        assert caplog.text.count("not held to the schema") == warnings


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"response_format": response_format(BAD_SCHEMA)}, "response_format gives a grammar that does not compile"),
        ({"tools": [tool("order", BAD_SCHEMA, strict=True)], "tool_choice": "required"}, "tool_choice gives a grammar"),
        ({"response_format": {"type": "json_object"}, "extra_body": {"min_tokens": 2}}, "response_format cannot be"),
        ({"response_format": {"type": "json_object"}, "extra_body": {"regex": "a"}}, "several: see response_format"),
    ],
)
def test_an_error_names_what_the_caller_sent(chat, fields, message, stream):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(stream=stream, **fields)
