"""A sampler that speculates returns the tokens and logprobs of plain decoding.

Replay is plain decoding's witness here: it checks every logprob's bits, and every token against its seed's draw.
"""

from collections import Counter
from dataclasses import replace

import httpx
import pytest
from transformers import AutoTokenizer

from samebits.sampler.generate import Request, parse_answer
from samebits.sampler.protocol import NO_DRAFTS, TRACE
from samebits.serving import checks
from samebits.testing.stack import Stack
from samebits_client import Outcome, SamplingParams
from samebits_client.v1 import gate_pb2 as pb
from tests.parity_service.gating import details, run_gate, statuses
from tests.support import tiny
from tests.support.data import tokens
from tests.support.marks import full
from tests.support.speculating import CONTEXT, DEVICE, MTP, NGRAM, TRACK_INTERVAL, serve

FEW_TOKENS = {40: 30.1, 150: 30.3, 300: 29.7}  # under this bias, drafts are often right and often wrong
SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
    {"temperature": 1.2, "min_p": 0.1, "record_kept_sets": True},
    {"logit_bias": FEW_TOKENS},
    {"logit_bias": FEW_TOKENS, "frequency_penalty": 0.3, "presence_penalty": 0.7, "repetition_penalty": 1.02},
    {"logit_bias": FEW_TOKENS, "min_new_tokens": 11, "stop": [150]},
    {"regex": "([ab]{3}-[0-9]{2} ){9}"},
    {"json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 9}, "presence_penalty": 0.5},
]


@pytest.fixture
def served(speculating):
    return speculating


def request(seed, prompt=20, adapter="", **settings):
    params = SamplingParams(**{"max_tokens": 30, "seed": seed, "ignore_eos": True, **settings})
    return Request(tokens(seed, prompt) if isinstance(prompt, int) else prompt, params, adapter)


def mixed_batch():
    """Every setting, under the base model and two adapters. One prompt takes several chunks, and one crosses 512."""
    lengths = [20, 1, 150, 495, 33, 50, 7, 12, 60]
    return [
        request(seed, prompt=lengths[seed], adapter=["", "rank4", "rank20"][seed % 3], **settings)
        for seed, settings in enumerate(SETTINGS)
    ]


def pass_yields(answer):
    """Return how many tokens each of a request's verify passes gave."""
    return list(Counter(passes for _, _, passes in answer.meta[TRACE][1:]).values())


def assert_mixed_batch_is_exact(served):
    """An n-gram lookup drafts the second batch from the first. The third has no drafts."""
    batch = mixed_batch()
    first = served.generate(batch)
    served.assert_exact(first)
    for asked, answer in zip(batch, first, strict=True):
        assert checks.sampling(answer.rollout.sampling) == checks.sampling(asked.params)
        assert answer.rollout.sampling.edits == asked.params.edits
    second = served.generate(batch)
    served.assert_exact(second)
    undrafted = served.generate([replace(each, notes=[NO_DRAFTS]) for each in batch])
    for answers in (second, undrafted):
        assert [answer.rollout for answer in answers] == [answer.rollout for answer in first]

    assert {count for answer in undrafted for count in pass_yields(answer)} == {1}
    assert {1, 2, 3, 4} <= {count for answer in first + second for count in pass_yields(answer)}
    assert max(adapters for answer in second for _, adapters, _ in answer.meta[TRACE]) == 3
    if DEVICE == "cuda":
        assert "cuda graph: True" in served.sampler.log.read_text()
    return second


def assert_continuations_from_the_cache_are_exact(served):
    """The cached recurrent state is one from the middle of a verify pass, whatever the pass's offset from it."""
    for seed in range(100, 105):
        turn = request(seed, prompt=TRACK_INTERVAL - 20 + seed % 5, logit_bias=FEW_TOKENS, temperature=0.2)
        (answer,) = served.generate([turn])
        (continued,) = served.generate([request(seed, prompt=[*turn.prompt, *answer.rollout.tokens, 9], max_tokens=4)])
        served.assert_exact([answer, continued])
        assert continued.meta["cached_tokens"] >= TRACK_INTERVAL > len(turn.prompt)


def test_every_setting_and_adapter_in_one_batch(served):
    answers = assert_mixed_batch_is_exact(served)
    assert all(max(pass_yields(answer)) > 1 for answer in answers)


def test_a_turn_goes_on_from_the_prefix_cache(served):
    assert_continuations_from_the_cache_are_exact(served)


def test_a_request_ends_in_the_middle_of_its_drafts(served):
    (whole,) = served.generate([request(7, regex="[a-z]{30}")])
    text = httpx.post(f"{served.sampler.url}/detokenize", json={"tokens": whole.rollout.tokens}).json()["text"]
    for length in range(8, 14):
        stop_string = text[length - 3 : length]
        ends = [{"max_tokens": length}, {"stop": stop_string}]
        answers = served.generate([request(7, regex="[a-z]{30}", **end) for end in ends])
        served.assert_exact(answers)
        assert [len(answer.rollout.tokens) for answer in answers] == [length, text.index(stop_string) + 3]
        assert [len(answer.rollout.allowed_tokens) for answer in answers] == [length, text.index(stop_string) + 3]


def test_a_request_runs_to_the_end_of_the_context(served):
    answers = served.generate([request(8, prompt=CONTEXT - 23, max_tokens=None, logit_bias=FEW_TOKENS)])
    served.assert_exact(answers)
    assert len(answers[0].rollout.tokens) == 23


def test_top_logprobs_and_hidden_states_belong_to_their_tokens(served):
    asked = replace(request(9, logit_bias=FEW_TOKENS), top_logprobs=3, hidden_states=True, score_prompt=True)
    drafted, undrafted, _ = served.generate([asked, replace(asked, notes=[NO_DRAFTS]), request(10)])
    assert max(pass_yields(drafted)) > 1
    for key in ("output_top_logprobs", "input_token_logprobs"):
        assert drafted.meta[key] == undrafted.meta[key]
    (replayed,) = served.replayer.replay([drafted.rollout], head_only=True)
    assert replayed.verdict.outcome is Outcome.PARITY


def test_a_request_that_only_scores_gets_no_token(served):
    body = {"input_ids": tokens(1, 9), "return_logprob": True, "logprob_start_len": 0}
    answer = httpx.post(f"{served.sampler.url}/generate", json=body | {"sampling_params": {"max_new_tokens": 0}}).json()
    scored = parse_answer(body["input_ids"], answer, stamped=False)
    (drawn,) = served.generate([replace(request(1, prompt=9), score_prompt=True)])
    assert scored.rollout.tokens == []
    assert scored.prompt_logprobs == drawn.prompt_logprobs


class TestTheGate:
    @pytest.mark.full
    def test_it_sees_drafts_accepted_and_rejected(self, served):
        report = run_gate(served.sampler, served.model, device=DEVICE, probes=["speculation", "grammar"], strict=True)
        assert report.result == pb.GATE_RESULT_PARITY, details(report)
        assert "drafts accepted" in details(report)["speculation"]

    @pytest.mark.parametrize(
        ("fault", "in_summary"),
        [("a wrong draft accepted", "embed_tokens"), full("penalties do not count drafts", "every operation is equal")],
    )
    def test_it_blames_the_drafts_for_a_broken_verify_pass(self, served, fault, in_summary):
        served.sampler.break_with(fault)
        try:
            report = run_gate(served.sampler, served.model, device=DEVICE, probes=["speculation"], seed=len(fault))
        finally:
            served.sampler.repair()
        assert report.result == pb.GATE_RESULT_MISMATCH
        assert report.diagnosis.cause == pb.CAUSE_SPECULATION, report.diagnosis
        assert "speculative drafts" in report.diagnosis.conditions
        assert in_summary in report.diagnosis.summary

    @pytest.mark.full
    def test_every_probe_passes(self, served):
        report = run_gate(served.sampler, served.model, device=DEVICE, strict=True)
        assert set(statuses(report).values()) == {"passed"}, details(report)
        assert "speculation" in statuses(report)


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3", "llama3", "qwen3-moe", "qwen3.5", "glm", "deepseek"])
def test_the_other_families(family):
    with Stack() as stack:
        served = serve(stack, family, *NGRAM)
        assert_mixed_batch_is_exact(served)
        assert_continuations_from_the_cache_are_exact(served)


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_drafts_from_the_mtp_layer(family):
    with Stack() as stack:
        served = serve(stack, family, *MTP)
        unseen = served.generate([request(seed, prompt=70, temperature=0.7, top_k=5) for seed in range(50, 54)])
        served.assert_exact(unseen)
        assert sum(len(pass_yields(answer)) for answer in unseen) < 4 * 30 / 2  # over two tokens a pass
        assert_mixed_batch_is_exact(served)
        assert_continuations_from_the_cache_are_exact(served)


@pytest.mark.full
@pytest.mark.skipif(DEVICE == "cuda", reason="it would need two GPUs")
@pytest.mark.parametrize("speculation", [NGRAM, MTP], ids=["NGRAM", "MTP"])
def test_two_tensor_parallel_ranks(speculation):
    with Stack() as stack:
        assert_mixed_batch_is_exact(serve(stack, "qwen3.5-moe", *speculation, "--tp-size", 2))


@pytest.mark.full
@pytest.mark.skipif(DEVICE == "cuda", reason="it would need two GPUs")
def test_edits_and_grammars_on_two_tensor_parallel_ranks_without_speculation():
    with Stack() as stack:
        served = serve(stack, "qwen3", "--tp-size", 2)
        served.assert_exact(served.generate(mixed_batch()))


@pytest.mark.full
def test_a_grammar_that_waits_for_the_end_of_reasoning():
    """With a reasoning parser, SGLang lets the grammar begin only after the end of the thinking."""
    with Stack() as stack:
        served = serve(stack, "qwen3", *NGRAM, "--reasoning-parser", "qwen3")
        end_of_thinking = AutoTokenizer.from_pretrained(served.model).convert_tokens_to_ids("</think>")
        parameters = {"regex": "[ab]{12}", "sampling_seed": 1, "logit_bias": {str(end_of_thinking): 4}}
        body = {"input_ids": [5, 6], "sampling_params": parameters, "return_logprob": True, "require_reasoning": True}
        answers = [
            parse_answer([5, 6], httpx.post(f"{served.sampler.url}/generate", json=body, timeout=60).json())
            for _ in range(2)
        ]
        served.assert_exact(answers)
        rollout = answers[1].rollout
        assert rollout == answers[0].rollout
        assert answers[1].meta["spec_verify_ct"] < len(rollout.tokens) / 2
        thinking = rollout.tokens.index(end_of_thinking) + 1
        sizes = [len(rollout.allowed_tokens.token_ids(position)) for position in range(len(rollout.tokens))]
        assert thinking > 1
        assert sizes == [tiny.BASE["vocab_size"]] * thinking + [2] * 12 + [1]
