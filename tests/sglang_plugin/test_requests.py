"""No request may end the sampler, harm another request, or get an answer that depends on its batch."""

import itertools
import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from samebits_client import ModelInput, SamplingParams
from tests.sglang_plugin.helpers import CONTEXT, VOCABULARY, write_scaled_adapter
from tests.support.assertions import refused
from tests.support.data import tokens
from tests.support.processes import requests_in, until

PROMPT = tokens(5, 12)


def body(parameters=None, **fields):
    """Return a seeded request for three tokens, with these changes."""
    parameters = {"max_new_tokens": 3, "ignore_eos": True, "sampling_seed": 1, **(parameters or {})}
    return {"input_ids": PROMPT, "return_logprob": True, "sampling_params": parameters, **fields}


def generate(served, request):
    return served.http.post("/generate", content=json.dumps(request), headers={"content-type": "application/json"})


@pytest.mark.parametrize(
    ("request_body", "named"),
    [
        (body(input_ids=[5, VOCABULARY]), "input_ids[1] is 301"),
        (body(input_ids=[-100, 5]), "input_ids[0] is -100"),
        (body(input_ids=[[5], [6, 2**40]]), "input_ids[1]"),
        (body(input_ids=None, text=[""]), "empty"),
        (body(lora_id="mine"), "lora_id"),
        (body(lora_path=["named"]), "lora_"),
        (body({"temperature": 1e39}), "temperature"),
        (body({"is_normalized": True}), "is_normalized"),
        (body({"temprature": 0.5}), "temprature"),
        (body({"custom_params": {"samebits_no_draft": True}}), "unknown flag samebits_no_draft"),
        (body({"custom_params": {"samebits_kept_sets": "false"}}), "samebits_kept_sets must be true or false"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name_and_the_sampler_lives(served, request_body, named):
    response = generate(served, request_body)
    assert response.status_code == 400
    assert named in response.text
    assert generate(served, body()).status_code == 200


@pytest.mark.parametrize("parameter", [{"top_k": 2.5}, {"stop": [7]}, {"is_normalized": True}], ids=str)
def test_a_mistyped_parameter_is_refused_on_a_route_that_sglang_does_not_check(served, parameter):
    request = {"instances": [{"input_ids": PROMPT}], "parameters": {"sampling_params": parameter}}
    response = served.http.post("/vertex_generate", json=request)
    assert response.status_code == 400
    assert f"sampling_params.{next(iter(parameter))}" in response.text


@pytest.mark.parametrize("route", ["/weights_checker", "/get_weights_by_name", "/start_expert_distribution_record"])
def test_routes_into_sglangs_own_models_are_shut(served, route):
    response = served.http.post(route, json={"action": "reset_tensors", "name": "lm_head.weight"})
    assert response.status_code == 400
    assert "is shut" in response.text


def note(name):
    """Return the parameters that ask for one of the plugin's notes."""
    return {"custom_params": {name: True}, "top_k": 9}


OPTIONS = {
    "plain": body(),
    "no logprobs": body(return_logprob=False),
    "greedy": body({"temperature": 0}),
    "filtered": body({"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.02}),
    "one token": body({"max_new_tokens": 1}),
    "no token": body({"max_new_tokens": 0}),
    "scores only": body(
        {"max_new_tokens": 0, "temperature": 0.5, "top_k": 2}, logprob_start_len=0, token_ids_logprob=[7, 9]
    ),
    "best only": body({"max_new_tokens": 0, "top_p": 0.2}, top_logprobs_num=2),
    "prompt logprobs": body(logprob_start_len=4),
    "top logprobs": body(logprob_start_len=0, top_logprobs_num=3),
    "top logprobs of the output": body(top_logprobs_num=2),
    "named logprobs": body(logprob_start_len=2, token_ids_logprob=[11]),
    "kept sets": body(note("samebits_kept_sets")),
    "digests": body(note("samebits_digests")),
    "sampling mask": body({"top_k": 5}, return_sampling_mask=True),
    "hidden states": body(return_hidden_states=True),
    "experts": body(return_routed_experts=True),
}
# These tell of the request's time and place.
CIRCUMSTANCES = ("id", "e2e_latency", "response_sent_to_client_ts")


def answers_in_one_batch(served, requests):
    """All wait for the one adapter slot, which another request holds until then. None shares the prefix cache."""
    holder = body({"max_new_tokens": CONTEXT - len(PROMPT)}, lora_path="holder", rid=uuid.uuid4().hex)
    with ThreadPoolExecutor(len(requests) + 1) as pool:
        served.http.post("/slow_down", json={"forward_sleep_time": 0.05}).raise_for_status()
        try:
            pool.submit(generate, served, holder)
            until(lambda: requests_in(served.sampler, "running"))
            own = [each | {"lora_path": "named", "cache_salt": uuid.uuid4().hex} for each in requests]
            futures = [pool.submit(generate, served, each) for each in own]
            until(lambda: requests_in(served.sampler, "waiting") == len(requests))
        finally:
            served.http.post("/abort_request", json={"rid": holder["rid"]})
            served.http.post("/slow_down", json={"forward_sleep_time": None})
    return without_circumstances([future.result().json() for future in futures])


def answer_alone(served, request):
    answer = generate(served, request | {"lora_path": "named", "cache_salt": uuid.uuid4().hex}).json()
    return without_circumstances([answer])[0]


def without_circumstances(answers):
    for answer in answers:
        for key in CIRCUMSTANCES:
            answer["meta_info"].pop(key, None)
    return answers


@pytest.fixture(scope="module")
def alone(served):
    return {name: answer_alone(served, request) for name, request in OPTIONS.items()}


def test_every_option_has_its_lone_answer_in_a_batch_of_all(served, alone):
    traced = body(note("samebits_trace"))
    *together, witness = answers_in_one_batch(served, [*OPTIONS.values(), traced])
    batch_requests, _, _ = witness["meta_info"]["samebits_trace"][0]
    assert batch_requests == len(OPTIONS) + 1
    for name, answer in zip(OPTIONS, together, strict=True):
        assert answer == alone[name], name


@pytest.mark.full
def test_every_option_has_its_lone_answer_beside_each_other_option(served, alone):
    for names in itertools.combinations(OPTIONS, 2):
        together = answers_in_one_batch(served, [OPTIONS[name] for name in names])
        assert together == [alone[name] for name in names], names


def test_a_sample_call_that_records_kept_sets_does_not_harm_another(served):
    sampler = served.service.create_sampling_client()
    asked = [True, False, True, False]
    futures = []
    for record in asked:
        params = SamplingParams(max_tokens=20, top_k=5, ignore_eos=True, record_kept_sets=record)
        futures.append(sampler.sample(ModelInput.from_ints(PROMPT), num_samples=2, sampling_params=params))
    recorded = [future.result().sequences[0].kept_sets is not None for future in futures]
    assert recorded == asked


@pytest.mark.parametrize("field", ["stop", "stop_regex"])
def test_a_stop_is_found_in_more_tokens_than_it_usually_takes(served, field):
    whole = generate(served, body({"max_new_tokens": 20})).json()["output_ids"]
    stop = "".join(f"<{token}>" for token in whole[3:12])
    assert generate(served, body({"max_new_tokens": 20, field: [stop]})).json()["output_ids"] == whole[:12]


def test_the_last_id_of_the_vocabulary_is_reported_as_itself(served):
    prompt = [5, VOCABULARY - 1, 6]
    meta = generate(served, body(input_ids=prompt, logprob_start_len=0)).json()["meta_info"]
    assert [token for _, token, _ in meta["input_token_logprobs"]] == prompt


def test_an_adapter_that_overflows_harms_no_other_request(served, alone, tmp_path):
    folder = write_scaled_adapter(tmp_path, served.model, factor=1e30)
    served.http.post("/load_lora_adapter", json={"lora_name": "overflows", "lora_path": str(folder)}).raise_for_status()
    base = generate(served, body()).json()["meta_info"]["output_token_logprobs"]
    _, beside = generate(served, body(input_ids=[PROMPT] * 2, lora_path=["overflows", None])).json()
    assert beside["meta_info"]["output_token_logprobs"] == base
    assert answer_alone(served, OPTIONS["plain"]) == alone["plain"]


def sample_once(sampler, prompt, **settings):
    response = sampler.sample(ModelInput.from_ints(prompt), sampling_params=SamplingParams(**settings)).result()
    (rollout,) = response.sequences
    return rollout


CHAT = {"messages": [{"role": "user", "content": "<5> <6>"}]}
GREEDY = {"max_tokens": 12, "temperature": 0}
# For each route, a request, and the keys that lead to the model's output in its answer.
ROUTES = {
    "/v1/chat/completions": (CHAT | GREEDY, ["choices", 0, "message"]),
    "/v1/completions": ({"prompt": "<5> <6>"} | GREEDY, ["choices", 0, "text"]),
    "/v1/messages": (CHAT | GREEDY, ["content"]),
    "/api/chat": (CHAT | {"stream": False, "options": {"num_predict": 12, "temperature": 0}}, ["message"]),
    "/v1/score": ({"query": "<5> <6>", "items": [" <7>"], "label_token_ids": [7, 9]}, ["scores"]),
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_name_that_the_model_list_gives_serves_that_model(served, route):
    request, keys_to_output = ROUTES[route]
    digest = served.service.upload_adapter(served.adapter)
    sample_once(served.service.create_sampling_client(adapter_digest=digest), PROMPT, max_tokens=1)  # which loads it
    base, *adapters = [card["id"] for card in served.http.get("/v1/models").json()["data"]]
    assert {"named", digest} <= set(adapters)

    def answer(model):
        output = served.http.post(route, json=request | {"model": model}).raise_for_status().json()
        for key in keys_to_output:
            output = output[key]
        return output

    assert answer(digest) == answer("named") == answer(f"{base}:{digest}") != answer(base)


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"model": "a" * 32}, "never been loaded"), ({"model": "named", "lora_path": "other"}, "lora_path names other")],
)
def test_a_model_that_cannot_be_served_is_not_replaced_by_the_base(served, fields, named):
    response = served.http.post("/v1/chat/completions", json=CHAT | {"max_tokens": 1} | fields)
    assert response.status_code == 400
    assert named in response.text


def test_every_length_that_the_trainer_reports_can_be_sampled_and_trained(served):
    assert served.service.get_model_info().context_length == CONTEXT
    sampler = served.service.create_sampling_client()
    session = served.service.create_lora_training_client(rank=2)
    for length, max_tokens in [(CONTEXT - 1, 1), (CONTEXT - 9, 9), (CONTEXT - 20, None)]:
        rollout = sample_once(sampler, tokens(1, length), max_tokens=max_tokens, ignore_eos=True)
        assert len(rollout.tokens) == CONTEXT - length
        metrics = session.forward([rollout.to_datum(1.0)], "importance_sampling").result().metrics
        assert metrics["sampled_tokens:sum"] == len(rollout.tokens)
        assert metrics["differing_tokens:sum"] == 0
    with refused("INVALID_ARGUMENT", "max_tokens"):
        sample_once(sampler, tokens(1, CONTEXT - 9), max_tokens=10)


def test_the_sampler_takes_the_largest_rank_that_the_trainer_does(served):
    with refused("RESOURCE_EXHAUSTED", "1024"):
        served.service.create_lora_training_client(rank=1025)
    sampler = served.service.create_lora_training_client(rank=1024).save_weights_and_get_sampling_client()
    assert sample_once(sampler, PROMPT, max_tokens=1).tokens
