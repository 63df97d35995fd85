"""The sampler as a plain SGLang server: what it serves, and what it refuses."""

import itertools
import json
import uuid

import httpx
import numpy as np
import psutil
import pytest

from parity_service.replay.replayer import Replayer
from samebits.kernels import select
from samebits.program import Program
from samebits.sampler.generate import parse_answer
from samebits_client import ModelInput, Rollout
from tests.support.assertions import assert_same_logprobs
from tests.support.data import tokens

PROMPT = tokens(3, 150)


def generate(servers, parameters=None, **fields):
    parameters = {"max_new_tokens": 6, "ignore_eos": True, **(parameters or {})}
    body = {"input_ids": PROMPT, "sampling_params": parameters, "return_logprob": True, **fields}
    return httpx.post(f"{servers.sampler.url}/generate", json=body, timeout=120)


def test_a_preloaded_adapter_serves_by_name_and_reports_its_digest(servers, adapters, parity):
    server_info = httpx.get(f"{servers.sampler.url}/server_info").json()
    fingerprint = server_info["internal_states"][0]["samebits"]["fingerprint"]
    rollout = parse_answer(PROMPT, generate(servers, lora_path="preloaded").json()).rollout
    assert rollout.adapter_digest == parity.upload_adapter(adapters["all"])
    assert fingerprint["weights_digest"] == parity.get_model_info().fingerprint.weights_digest
    assert parity.replay([rollout]).result().verdict.passed


def test_parallel_samples_and_streams_are_exact(servers, parity):
    answers = generate(servers, {"n": 3, "top_p": 0.9}).json()
    events = generate(servers, {"temperature": 0.7}, stream=True).text.split("data: ")
    streamed_answer = json.loads(events[-2])  # the last event only says that the stream is done
    rollouts = [parse_answer(PROMPT, answer).rollout for answer in (*answers, streamed_answer)]
    assert len({rollout.sampling.seed for rollout in rollouts}) == 4
    verdict = parity.replay(rollouts).result().verdict
    assert verdict.passed
    assert verdict.draws_checked == 24


@pytest.mark.parametrize("start", [0, 100])
def test_prompt_logprobs_and_their_alternatives_are_exact(servers, service, parity, start):
    fields = {"logprob_start_len": start, "top_logprobs_num": 2, "token_ids_logprob": [7, 9]}
    meta = generate(servers, {"temperature": 0.7, "top_k": 5}, **fields).json()["meta_info"]
    expected = service.create_sampling_client().compute_logprobs(ModelInput.from_ints(PROMPT)).result()
    assert_same_logprobs([entry[0] for entry in meta["input_token_logprobs"][1:]], expected[start + 1 :])
    for position in (start + 1, 127, 128, 149):
        others = meta["input_top_logprobs"][position - start] + meta["input_token_ids_logprobs"][position - start]
        rollouts = [Rollout(PROMPT[:position], [token], [logprob]) for logprob, token, _ in others]
        verdict = parity.replay(rollouts).result().verdict
        assert verdict.tokens_compared == 4
        assert verdict.tokens_differing == 0
    assert len(meta["output_token_logprobs"]) == 6
    for (logprob, token, _), top in zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True):
        best_logprob, best_token, _ = top[0]
        assert logprob <= best_logprob
        assert (logprob == best_logprob) == (token == best_token)


def test_a_request_that_only_scores_is_exact(servers, parity):
    meta = generate(servers, {"max_new_tokens": 0}, token_ids_logprob=[7, 9]).json()["meta_info"]
    rollouts = [Rollout(PROMPT, [token], [logprob]) for logprob, token, _ in meta["output_token_ids_logprobs"][0]]
    assert parity.replay(rollouts).result().verdict.passed


def test_sglangs_own_sampling_mask_is_the_recorded_support(servers):
    parameters = {"top_k": 30, "top_p": 0.7, "custom_params": {"samebits_kept_sets": True}}
    meta = generate(servers, parameters, return_sampling_mask=True).json()["meta_info"]
    supports = meta["samebits_kept_sets"]
    assert [sorted(mask) for mask in meta["output_token_sampling_mask"]] == supports
    assert len({len(support) for support in supports}) > 1


def test_what_replay_cannot_model_is_refused_by_name(servers):
    response = generate(servers, {"beam_width": 2})
    assert response.status_code == 400
    assert "beam_width" in response.text
    assert "replay cannot model" in response.text


def test_neutral_values_are_served_and_reported_as_no_edit(servers):
    neutral = {"repetition_penalty": 1.0, "frequency_penalty": 0, "logit_bias": {}, "beam_width": 1}
    rollout = parse_answer(PROMPT, generate(servers, neutral).json()).rollout
    assert rollout.sampling.edits == {}
    assert rollout.to_json()["version"] == 1


def test_an_adapter_must_match_its_digest(servers, adapters):
    route = f"{servers.sampler.url}/samebits/adapters/{'a' * 32}"
    wrong = httpx.put(route, content=(adapters["mlp"] / "adapter_model.safetensors").read_bytes())
    assert wrong.status_code == 400
    assert "has the digest" in wrong.text

    junk = httpx.put(route, content=b"not an adapter")
    assert junk.status_code == 400
    assert "not a safetensors file" in junk.text

    assert httpx.head(route).status_code == 404
    assert "never been loaded" in generate(servers, lora_path="a" * 32).text


def listening_addresses(server):
    root = psutil.Process(server.child.process.pid)
    addresses = set()
    for process in (root, *root.children(recursive=True)):
        for connection in process.net_connections():
            if connection.status == "LISTEN":
                addresses.add(connection.laddr.ip.removeprefix("::ffff:"))
    return addresses


def test_the_servers_listen_on_loopback_alone(servers):
    for server in (servers.sampler, servers.one, servers.two, servers.parity):
        addresses = listening_addresses(server)
        assert addresses
        assert addresses <= {"127.0.0.1", "::1"}


def test_debug_digests_cover_every_operation_and_equal_replays(servers, model):
    """On a GPU, asking for them takes the request out of the CUDA graphs."""
    answer = generate(servers, {"custom_params": {"samebits_digests": True}}, cache_salt=uuid.uuid4().hex).json()
    passes = list(itertools.chain.from_iterable(answer["meta_info"]["samebits_digests"]))
    replayer = Replayer(Program(str(model), select()).load(), None)
    digests_by_operation, _ = replayer.inspect(parse_answer(PROMPT, answer).rollout)

    assert passes[0]["operations"] == list(digests_by_operation)
    assert len(digests_by_operation) == 1 + 2 * 9 + 2  # the embedding, two layers, the final norm and the LM head
    assert np.concatenate([each["positions"] for each in passes]).tolist() == list(range(155))

    # Both are [positions, operations]. The last operation is the LM head, which runs only where a token is drawn.
    sampled = np.concatenate([each["rows"] for each in passes])
    replayed = np.transpose(list(digests_by_operation.values()))
    drawing = slice(len(PROMPT) - 1, None)
    assert np.array_equal(sampled[:, :-1], replayed[:, :-1])
    assert np.array_equal(sampled[drawing], replayed[drawing])
    assert replayed[drawing].all()
