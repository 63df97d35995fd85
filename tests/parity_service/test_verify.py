"""`verify` and `score` on a whole run's log. They run in this process, which saves importing torch each time."""

import copy
import json
import os
import re
import signal
from dataclasses import replace
from types import SimpleNamespace

import grpc
import httpx
import openai
import pytest
import typer
from typer.testing import CliRunner

from parity_service import commands
from parity_service.replay.judge import compare
from parity_service.rollouts.files import read
from parity_service.verify import backends
from parity_service.verify.file_replay import Judged
from parity_service.verify.findings import Findings
from samebits.errors import InvalidInputError
from samebits_client import ModelInput, Outcome, Replayed, SamplingParams, ServiceError
from tests.support.data import tokens

PROMPT = tokens(0, 5)
PARAMS = SamplingParams(max_tokens=6, temperature=0.8, top_p=0.9, seed=1, ignore_eos=True)


@pytest.fixture(scope="module")
def log(service, adapters):
    """Two lines from each policy. The second has a derived seed, which is beyond 2^53."""
    digests = {"base": "", **{name: service.upload_adapter(adapters[name]) for name in ("all", "mlp")}}
    lines = {}
    for name, digest in digests.items():
        response = service.create_sampling_client(adapter_digest=digest).sample(ModelInput.from_ints(PROMPT), 2, PARAMS)
        lines[name] = [rollout.to_json() for rollout in response.result().sequences]
    return lines


@pytest.fixture
def run(servers, model, tmp_path):
    """Gives a function that runs a command on some lines, by default on the parity service."""
    app = typer.Typer()
    commands.register(app)

    def run(command, lines, *flags, where="parity"):
        file = tmp_path / "log.jsonl"
        texts = [line if isinstance(line, str) else json.dumps(line) for line in lines]
        file.write_text("\n".join(texts) + "\n")
        place = ["--parity", servers.parity.address] if where == "parity" else ["--model", model]
        arguments = [str(argument) for argument in (command, file, *place, *flags)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def both_adapters(adapters):
    return ["--adapter", adapters["all"], "--adapter", adapters["mlp"]]


@pytest.fixture
def state(service, servers, adapters, log):
    for name in ("all", "mlp"):
        service.upload_adapter(adapters[name])  # other tests' adapters may have taken their place
    return servers.one.log.parent / "state"


def interleaved(log):
    return [line for group in zip(*log.values(), strict=True) for line in group]


def without(line, *names):
    return {name: value for name, value in line.items() if name not in names}


def changed(line, index, logprob):
    line = copy.deepcopy(line)
    line["logprobs"][index] = logprob
    return line


def reseeded(line, seed):
    return {**line, "sampling_params": {**line["sampling_params"], "sampling_seed": seed}}


def assert_ends(result, code, *patterns):
    assert result.exit_code == code, result.output
    for pattern in patterns:
        assert re.search(pattern, result.stdout, re.MULTILINE), result.output


@pytest.mark.parametrize("where", ["here", "parity"])
def test_each_rollout_is_replayed_with_the_adapter_that_it_names(run, log, both_adapters, state, where):
    lines = interleaved(log)
    for flags in (both_adapters, ["--state-dir", state], ["--adapter", state]):
        result = run("verify", lines, *flags, where=where)
        assert_ends(result, 0, "36 compared, 36 equal", "adapters: 2, and the base model")
    scored = run("score", [without(line, "logprobs") for line in lines], "--state-dir", state, where=where)
    assert list(map(json.loads, scored.stdout.splitlines())) == lines


def test_one_adapter_must_have_sampled_something_and_scores_everything(run, log, adapters, monkeypatch):
    monkeypatch.setenv("HOME", str(adapters["all"].parent))
    only = "--adapter=~/all"
    assert_ends(run("verify", [*log["base"], *log["all"]], only), 0)
    assert_ends(run("verify", log["base"], only), 1, "^VERSION MISMATCH: sampled with the base model")
    assert_ends(run("verify", [*log["base"], without(log["all"][0], "logprobs")], only), 2, "^bad line")
    assert_ends(run("verify", [*log["all"], *log["mlp"]], only), 1, "^version mismatch: 2 rollouts, .* line 3")
    scored = map(json.loads, run("score", interleaved(log), only).stdout.splitlines())
    assert {line["adapter_digest"] for line in scored} == {log["all"][0]["adapter_digest"]}


def test_an_adapter_that_is_gone_damaged_or_unnamed_is_no_mismatch_and_no_pass(
    run, log, both_adapters, state, tmp_path
):
    kept = log["all"][0]["adapter_digest"]
    other = log["mlp"][0]["adapter_digest"]
    folder = tmp_path / "state" / "owners" / "someone" / "adapters"
    folder.mkdir(parents=True)
    weights = (state / "adapters" / f"{kept}.safetensors").read_bytes()
    (folder / f"{kept}.safetensors").write_bytes(weights)
    flags = ["--state-dir", tmp_path / "state"]
    assert_ends(
        run("verify", interleaved(log), *flags), 2, "24 equal", "^missing adapter: 2 .* line 3.*--keep-adapters"
    )
    with pytest.raises(InvalidInputError, match=f"line 3.*{other} is not among"):
        run("score", interleaved(log), *flags)
    for content in (weights, weights[:100]):
        (folder / f"{other}.safetensors").write_bytes(content)
        assert_ends(run("verify", interleaved(log), *flags), 2, f"{other}.safetensors is damaged")
    assert_ends(
        run("verify", [without(log["all"][0], "adapter_digest")], *both_adapters), 2, "no adapter_digest to choose"
    )


def test_an_adapter_that_the_service_dropped_is_sent_again(run, log, both_adapters, monkeypatch):
    replay = backends.RemoteBackend._replay_once
    errors = [ServiceError(grpc.StatusCode.NOT_FOUND, "there is no adapter")]

    def dropping(self, rollouts, adapter):
        if errors:
            raise errors.pop()
        return replay(self, rollouts, adapter)

    monkeypatch.setattr(backends.RemoteBackend, "_replay_once", dropping)
    assert_ends(run("verify", log["all"], *both_adapters), 0, "12 equal")
    assert not errors


def test_each_kind_of_failure_is_reported_with_its_first_line(run, log, both_adapters):
    good = log["base"][0]
    lines = [
        good,
        {**good, "output_ids": [999] * 6},
        {**good, "routed_experts": {"shape": [1, 1, 1], "base64": "AA=="}},
        reseeded(good, 2),
        changed(good, 2, None),
        changed(good, 1, -30.0),
        {**good, "logprobs": [round(value, 3) for value in good["logprobs"]]},
        {**good, "adapter_digest": "f" * 32},
        {**good, "fingerprint": {**good["fingerprint"], "weights_digest": "0" * 32}},
        '{"prompt_ids": [1',
    ]
    assert_ends(
        run("verify", lines, *both_adapters),
        1,
        "^PROGRAM MISMATCH",
        r"^bad line: 2 rollouts, the first at .* line 2 \(rollout 1\): output_ids\[0\] is 999",
        "^draw mismatch: 1 rollout, at .* line 4",
        "^numerical mismatch: 2 rollouts, the first at .* line 5: output token 2: recorded nan",
        "^rounded logprobs: .* line 7: .* 3 decimals",
        "^version mismatch: .* line 8",
        "^program mismatch: .* line 9",
        "^stopped: .* line 10: this is not JSON",
    )
    assert_ends(
        run("verify", [good, lines[2], good]), 2, r"^CANNOT REPLAY", "12 equal", r"line 2 \(rollout 1\): routed"
    )
    assert_ends(run("verify", [good, lines[-1]]), 2, "^CANNOT REPLAY: the rest was not verified")


@pytest.mark.parametrize("end", ["the service goes away", "SIGTERM"])
def test_a_mismatch_outlasts_whatever_ends_the_command(run, log, both_adapters, monkeypatch, end):
    replay = backends.RemoteBackend.replay

    def failing(self, rollouts, adapter):
        if not adapter:
            return replay(self, rollouts, adapter)
        if end == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
        raise ServiceError(grpc.StatusCode.UNAVAILABLE, "gone")

    monkeypatch.setattr(backends.RemoteBackend, "replay", failing)
    cause = "^stopped: .*signal" if end == "SIGTERM" else "^stopped: .*UNAVAILABLE"
    assert_ends(run("verify", [changed(log["base"][0], 0, 0.0), *log["all"]], *both_adapters), 1, "^NUMERICAL", cause)
    assert_ends(run("verify", [log["base"][0], *log["all"]], *both_adapters), 2, "^CANNOT REPLAY", cause)


def test_a_mismatch_says_what_its_line_may_lack(run, log):
    line = log["base"][0]
    elsewhere = without(line, "sampling_params") | {"generation": line["sampling_params"]}
    assert_ends(run("verify", [elsewhere]), 1, "settings may be missing", "generation.temperature was not read")
    assert "generation.temperature was not read" in run("score", [elsewhere]).stderr
    assert_ends(run("verify", [without(log["all"][0], "adapter_digest")]), 1, "adapter may be missing")
    assert "may be" not in run("verify", [changed(line, 0, -9.0)]).stdout


def test_a_derived_seed_survives_rounding_and_is_named_where_it_does_not(run, log):
    line = log["base"][1]
    seed = line["sampling_params"]["sampling_seed"]
    rounded = reseeded(line, int(float(seed)))
    assert int(float(seed)) != seed
    assert_ends(run("verify", [rounded, without(line, "sampling_seed_hex")]), 0, "12 checked, 0 differ")
    old = without(rounded, "sampling_seed_hex")
    assert_ends(run("verify", [old]), 2, "6 equal", "^rounded seed: .* was rounded")
    assert_ends(run("verify", [changed(old, 0, -9.0)]), 1, "^NUMERICAL MISMATCH")
    assert_ends(run("verify", [reseeded(line, seed + 1)]), 1, "^DRAW MISMATCH")


def test_edits_verify_and_are_scored_into_a_line_that_an_older_reader_refuses(run, service):
    params = replace(PARAMS, presence_penalty=1.5, logit_bias={5: 4.0})
    (rollout,) = service.create_sampling_client().sample(ModelInput.from_ints(PROMPT), 1, params).result().sequences
    line = rollout.to_json()
    assert_ends(run("verify", [line]), 0, "6 compared, 6 equal")

    scored = json.loads(run("score", [without(without(line, "version"), "logprobs")]).stdout)
    assert scored == line
    assert scored["version"] == 2

    misplaced = line | {"sampling_params": without(line["sampling_params"], "logit_bias"), "logit_bias": {"5": 4.0}}
    assert_ends(run("verify", [misplaced]), 1, "Its field logit_bias was not read")


def test_saved_answers_of_sglangs_routes_verify(run, servers):
    settings = {"temperature": 0.7, "top_p": 0.9, "ignore_eos": True}
    common = {"model": "any", "max_tokens": 4, "return_token_ids": True, **settings}
    chat = {"messages": [{"role": "user", "content": "<5>"}], "input_ids": PROMPT, "logprobs": True, **common}
    generate = {"sampling_params": {"max_new_tokens": 4, **settings}, "return_logprob": True}
    requests = [
        ("/v1/completions", {"prompt": PROMPT, "logprobs": 1, "n": 2, **common}),
        ("/v1/chat/completions", chat),
        ("/v1/chat/completions", {**chat, "return_meta_info": True}),
        ("/generate", {"text": "<5> <9>", "return_prompt_token_ids": True, **generate}),
        ("/generate", {"input_ids": PROMPT, **generate, "sampling_params": {"beam_width": 2}}),
    ]
    lines = [
        {"request": request, "response": httpx.post(servers.sampler.url + route, json=request, timeout=60).json()}
        for route, request in requests
    ]
    assert_ends(run("verify", lines), 0, "20 compared, 20 equal", "20 checked", "^empty: +1 ")
    for line in lines:  # as release 0.1 answered
        for choice in line["response"].get("choices", ()):
            del choice["samebits"]
    assert_ends(run("verify", lines), 0, "20 compared, 20 equal", "8 checked", "^empty: +1 ")
    assert_ends(run("verify", lines[-1:]), 2, "^NO EVIDENCE")


@pytest.fixture(scope="module")
def chat(servers):
    """A chat request for two choices of four tokens, and what the `openai` client got for it, whole and streamed."""
    request = {"model": "preloaded", "messages": [{"role": "user", "content": "<5>"}], "n": 2, "max_tokens": 4}
    request |= {"temperature": 0.7, "top_p": 0.9, "logprobs": True}
    request["extra_body"] = {"return_token_ids": True, "input_ids": PROMPT, "ignore_eos": True}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    with openai.OpenAI(base_url=f"{servers.sampler.url}/v1", api_key="unused") as client:
        completions = client.chat.completions
        with completions.with_streaming_response.create(**request, **streaming) as raw:
            events = raw.read().decode()
        return SimpleNamespace(
            request=request,
            response=completions.create(**request),
            chunks=list(completions.create(**request, **streaming)),
            events=events,
        )


SAVED_CHATS = {
    "model_dump": lambda chat: [{"request": chat.request, "response": chat.response.model_dump()}],
    "to_json": lambda chat: [chat.response.to_json()],
    "to_json as a string": lambda chat: [{"request": json.dumps(chat.request), "response": chat.response.to_json()}],
    "no request": lambda chat: [{"step": 1, "response": chat.response.to_dict()}],
    "only a string": lambda chat: [json.dumps(chat.response.model_dump_json())],
    "list of chunks": lambda chat: [{"request": chat.request, "response": [each.to_dict() for each in chat.chunks]}],
    "chunks as strings": lambda chat: [{"request": chat.request, "chunks": [each.to_json() for each in chat.chunks]}],
    "a chunk a line": lambda chat: [each.model_dump(exclude_none=True) for each in chat.chunks],
    "array of streams": lambda chat: [[[each.model_dump() for each in chat.chunks]]],
    "events": lambda chat: [chat.events],
    "events as a string": lambda chat: [{"request": chat.request, "response": chat.events}],
}


@pytest.mark.parametrize("form", SAVED_CHATS)
def test_a_chat_verifies_however_it_was_saved(run, chat, adapters, form):
    result = run("verify", SAVED_CHATS[form](chat), "--adapter", adapters["all"])
    assert_ends(result, 0, "8 compared, 8 equal", "8 checked")


def test_a_saved_chat_fails_if_either_copy_of_a_logprob_or_the_request_is_wrong(run, chat, adapters):
    def verify(request, response):
        return run("verify", [{"request": request, "response": response}], "--adapter", adapters["all"])

    in_logprobs = chat.response.model_dump()
    in_logprobs["choices"][1]["logprobs"]["content"][2]["logprob"] = -9.0
    in_rollout = copy.deepcopy(chat.response.model_dump())
    in_rollout["choices"][1]["samebits"]["logprobs"][2] = -9.0
    assert_ends(verify(chat.request, in_logprobs), 1, "^NUMERICAL MISMATCH")
    assert_ends(verify(chat.request, in_rollout), 1, "^NUMERICAL MISMATCH")
    assert_ends(verify(chat.request | {"top_p": 0.5}, chat.response.model_dump()), 1, "^NUMERICAL MISMATCH")
    assert_ends(verify(chat.request, [chunk.model_dump() for chunk in chat.chunks[:3]]), 2, "has not finished")


def test_score_drops_the_step_only_under_other_weights(run, log, adapters):
    line = log["base"][0] | {"adapter_step": 0}
    assert "adapter_step" in json.loads(run("score", [line]).stdout)
    assert "adapter_step" not in json.loads(run("score", [line], "--adapter", adapters["all"]).stdout)


def outcome_of(tmp_path, saved, *replays):
    """Judge a file whose lines hold these float32 logprobs, each written by `saved`."""
    lines = []
    for logprobs in replays:
        written = [saved(logprob) for logprob in logprobs]
        lines.append({"prompt_ids": [1], "output_ids": [2] * len(logprobs), "logprobs": written})
    (tmp_path / "r").write_text("\n".join(map(json.dumps, lines)))
    (records,) = read(str(tmp_path / "r"), with_logprobs=True, vocabulary=10, context=10)
    findings = Findings(only_adapter="")
    for record, logprobs in zip(records, replays, strict=True):
        verdict = compare(record.rollout, logprobs, drawn=None, greedy=False)
        findings.add(Judged(record, Replayed(logprobs, verdict, fingerprint=None, adapter_digest="", head_only=False)))
    return findings.verdict().outcome


def as_pandas(logprob):
    return round(logprob, 10)


def test_a_short_rollout_is_rounded_if_its_file_or_its_digits_show_it(tmp_path):
    short = [-(2**-17)]
    long = [-1.2345677614212036, -0.23456789553165436, -3.456789016723633]
    assert outcome_of(tmp_path, lambda x: round(x, 4), short) is Outcome.NUMERICAL_MISMATCH
    assert outcome_of(tmp_path, lambda x: round(x, 4), short, long) is Outcome.ROUNDED_LOGPROBS
    assert outcome_of(tmp_path, as_pandas, [*long, -(2**-12) - 2**-34]) is Outcome.ROUNDED_LOGPROBS
    assert outcome_of(tmp_path, lambda x: as_pandas(x * (1 + 2**-23)), long) is Outcome.NUMERICAL_MISMATCH
