"""SGLang's counts of a request's output tokens stay those of replay, whatever its scheduler does to the request."""

import asyncio
import json
import shutil
from dataclasses import replace

import httpx
import pytest

from parity_service.gate.probes import scheduling
from parity_service.gate.probes.probe import RequestMaker
from parity_service.gate.target import Target, Trial
from parity_service.replay.replayer import Replayer
from samebits.kernels import select
from samebits.program import Program
from samebits.sampler.client import SamplerClient
from samebits.sampler.generate import Request, parse_answer
from samebits.testing.stack import Stack, wait_for
from samebits_client import Outcome, ReplayResult, Rollout, SamplingParams
from tests.parity_service.gating import ADMIN_KEY, SMALL_SAMPLER_FLAGS
from tests.support.data import tokens
from tests.support.paths import SUPPORT

ATTEMPTS = 10
PLAIN = SamplingParams(seed=1, ignore_eos=True)
EDITED = replace(
    PLAIN, frequency_penalty=0.1, repetition_penalty=1.2, logit_bias={5: 7, 6: 7, 7: 7}, min_new_tokens=20, stop=[7]
)
CONSTRAINED = replace(PLAIN, presence_penalty=1.5, regex="(<[12][0-9]5><[0-9]>){50}")


def assert_replays(model, rollouts):
    verdict = ReplayResult(Replayer(Program(str(model), select("cpu")).load(), None).replay(rollouts)).verdict
    assert verdict.outcome is Outcome.PARITY
    assert verdict.draws_checked == sum(len(rollout.tokens) for rollout in rollouts)


def paused_trial():
    """Requests of several lengths, run while the sampler is paused. One has a grammar, and one a cached prompt."""
    requests = [
        Request(tokens(0, 150 - 30 * index), replace(params, max_tokens=60 - 9 * index))
        for index, params in enumerate([EDITED, PLAIN, EDITED, CONSTRAINED, EDITED])
    ]
    return Trial(requests, before=[requests[2]], retract=True)


def cache_filling_trial():
    """The gate's requests that outgrow the KV cache, with penalties."""
    trial = scheduling._cache_filling_trial(RequestMaker(seed=0, vocabulary=250), kv_cache_tokens=1024)
    penalties = {"frequency_penalty": 0.1, "repetition_penalty": 1.2, "min_new_tokens": 2}
    return Trial([replace(each, params=replace(each.params, **penalties)) for each in trial.requests])


def assert_exact_with_a_retraction(url, model, trial):
    """Run the trial until a request with edits is retracted, which depends on timing. Returns those answers."""

    async def run():
        target = await Target.connect(SamplerClient(url, admin_key=ADMIN_KEY), read_adapter=None)
        return await target.run(trial)

    for _ in range(ATTEMPTS):
        pairs = zip(trial.requests, asyncio.run(run()), strict=True)
        answers = [parse_answer(request.prompt, answer) for request, answer in pairs]
        assert_replays(model, [answer.rollout for answer in answers])
        if any(answer.meta["num_retractions"] for answer in answers if answer.rollout.sampling.edits):
            return answers
    pytest.fail("no request with edits was retracted")


@pytest.mark.full
def test_edits_survive_chunked_prefill_the_prefix_cache_and_retraction(sampler, model):
    answers = assert_exact_with_a_retraction(sampler.url, model, paused_trial())
    assert answers[0].meta["cached_tokens"] > 0


@pytest.mark.full
@pytest.mark.parametrize(
    "batching",
    [[], ["--enable-mixed-chunk"], ["--speculative-algorithm", "NGRAM"]],
    ids=["separate prefill", "mixed prefill", "speculation"],
)
def test_edits_survive_the_overlap_scheduler(model, batching):
    with Stack() as stack:
        flags = [*SMALL_SAMPLER_FLAGS, "--admin-api-key", ADMIN_KEY, "--max-running-requests", 48, *batching]
        server = stack.start("sampler", model, "--", *flags, command=[str(SUPPORT / "overlapped_sampler.py")])
        wait_for(server)
        assert not httpx.get(f"{server.url}/server_info").json()["disable_overlap_schedule"]
        for trial in (paused_trial(), cache_filling_trial()):
            assert_exact_with_a_retraction(server.url, model, trial)


@pytest.mark.full
def test_edits_that_the_server_chooses_are_reported_and_never_reach_the_sdk(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.05}))
    flags = ["--sampling-defaults", "model", "--preferred-sampling-params", '{"presence_penalty": 1.5}']
    chat = {"model": "any", "messages": [{"role": "user", "content": "<5>"}], "input_ids": [5, 6], "max_tokens": 8}
    generate = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 8}, "return_logprob": True}
    with Stack() as stack:
        server = stack.start("sampler", folder, "--", *SMALL_SAMPLER_FLAGS, *flags)
        wait_for(server)
        response = httpx.post(f"{server.url}/v1/chat/completions", json=chat | {"return_token_ids": True}, timeout=60)
        answer = httpx.post(f"{server.url}/generate", json=generate, timeout=60)
        (through_client,) = asyncio.run(
            SamplerClient(server.url).generate([Request([5, 6], replace(PLAIN, max_tokens=8))])
        )

    rollouts = [
        Rollout.from_chat_completion(response.json()),
        parse_answer([5, 6], answer.json()).rollout,
        through_client.rollout,
    ]
    assert [each.sampling.edits for each in rollouts] == [{"repetition_penalty": 1.05}, {"presence_penalty": 1.5}, {}]
    assert_replays(folder, rollouts)
