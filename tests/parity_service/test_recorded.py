"""Rollouts that SGLang sampled on a Hopper GPU verify on a CPU. So these tests guard the GPU's arithmetic."""

import json
from dataclasses import replace

import numpy as np
import pytest

from parity_service.replay import judge
from parity_service.replay.replayer import Replayer
from parity_service.rollouts import files
from samebits import adapters
from samebits.kernels import select
from samebits.program import Program
from samebits_client import Outcome, ReplayResult
from tests.support.processes import samebits
from tests.support.record import FEATURES, FOLDER, MODELS, ROUTED, VERIFY_PASSES, requests, write_model


def recorded(name):
    path = FOLDER / f"{name}.hopper.v1.jsonl"
    chunks = files.read(str(path), with_logprobs=True, vocabulary=5000, context=999)
    return [record.rollout for chunk in chunks for record in chunk]


@pytest.mark.parametrize("name", MODELS)
def test_gpu_rollouts_verify_on_a_cpu(name, tmp_path):
    model, folder = write_model(name, tmp_path)
    program = Program(str(model), select("cpu")).load()
    rollouts = recorded(name)
    replayer = Replayer(program, lambda _: adapters.read(folder, program))
    verdict = ReplayResult(replayer.replay(rollouts)).verdict
    assert verdict.outcome == Outcome.PARITY
    assert verdict.tokens_compared == 192
    assert verdict.draws_checked == 192
    assert (verdict.routes_compared > 2000) == (name in ROUTED)
    assert len({(rollout.adapter_digest, rollout.sampling.top_p < 1) for rollout in rollouts}) == 4
    native = replayer.replay([replace(rollout, fingerprint=None) for rollout in rollouts[1:6]])
    assert ReplayResult(native).verdict.tokens_differing > 20  # the emulation is what makes them equal


@pytest.mark.parametrize("name", FEATURES)
def test_gpu_rollouts_with_edits_grammars_and_speculation_verify_on_a_cpu(name, tmp_path):
    model, folder = write_model(name, tmp_path)
    program = Program(str(model), select("cpu")).load()
    rollouts = recorded(name)
    verdict = ReplayResult(Replayer(program, lambda _: adapters.read(folder, program)).replay(rollouts)).verdict
    assert verdict.outcome == Outcome.PARITY
    assert verdict.draws_checked == 16 * len(rollouts)
    assert bool(verdict.routes_compared) == (FEATURES[name].model in ROUTED)
    for rollout, request in zip(rollouts, requests(name), strict=True):
        assert rollout.fingerprint.accumulator == "hopper"
        assert rollout.sampling.edits == request.params.edits
        assert bool(rollout.allowed_tokens) == bool(request.params.grammars)
    if FEATURES[name].drafter:
        lines = (FOLDER / f"{name}.hopper.v1.jsonl").read_text().splitlines()
        assert min(json.loads(line)[VERIFY_PASSES] for line in lines) < 8  # plain decoding takes 15 steps


def test_the_accumulator_can_be_named_for_rollouts_without_a_fingerprint(tmp_path):
    lines = "\n".join(json.dumps(replace(rollout, fingerprint=None).to_json()) for rollout in recorded("llama3")[:6])
    model, _ = write_model("llama3", tmp_path)
    flags = ["--model", model, "--device", "cpu", "--accumulator", "hopper"]
    assert samebits("verify", "-", *flags, stdin=lines).returncode == 0


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (lambda x: round(x, 4), "4 decimals"),
        (lambda x: float(f"{x:.6g}"), "rounded to"),
        (lambda x: float(np.float16(x)), "float16"),
    ],
)
def test_logprobs_that_were_rounded_on_saving_are_told_apart(saved, words):
    rollout = recorded("llama3")[1]
    rounded = replace(rollout, logprobs=[saved(value) for value in rollout.logprobs])
    verdict = judge.compare(rounded, rollout.logprobs, drawn=None, greedy=False)
    assert verdict.outcome == Outcome.ROUNDED_LOGPROBS
    assert verdict.outcome.exit_code == 2
    assert words in verdict.reason
    wrong = [rollout.logprobs[0] - 0.5, *rollout.logprobs[1:]]
    assert judge.compare(rounded, wrong, drawn=None, greedy=False).outcome is Outcome.NUMERICAL_MISMATCH
    shortest = replace(rollout, logprobs=[float(str(np.float32(value))) for value in rollout.logprobs])
    assert judge.compare(shortest, rollout.logprobs, drawn=None, greedy=False).passed
