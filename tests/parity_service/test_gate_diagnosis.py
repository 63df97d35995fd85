"""The gate fails each broken build of real SGLang, and says what is wrong with it."""

import json
from dataclasses import dataclass

import pytest

from parity_service.reports import documents
from parity_service.reports.conclusion import exit_code
from parity_service.reports.json_report import as_dict
from parity_service.reports.text import diagnosis_lines
from samebits.testing.stack import Stack
from samebits.testing.synthetic import write_checkpoint
from samebits_client import Outcome
from samebits_client.v1 import gate_pb2 as pb
from tests.parity_service.gating import run_gate, start_breakable_sampler, statuses
from tests.support import tiny
from tests.support.marks import full
from tests.support.processes import loaded_adapters

SHARED_BATCH = "other requests in the batch"
ATTENTION = "model.layers.0.self_attn.attention"
SWIGLU = "model.layers.0.mlp.swiglu"


@dataclass(frozen=True, kw_only=True)
class Expected:
    cause: str
    probe: str  # the first to fail
    conditions: tuple[str, ...] = ()
    operation: str = ""
    in_summary: str = ""
    position: int | None = None  # of the first differing token, where the fault decides it


DIAGNOSES = {
    "batch-dependent product": Expected(
        cause="batch_dependence", probe="burst", conditions=(SHARED_BATCH,), operation="model.layers.0.mlp.down_proj"
    ),
    "SwiGLU rounded twice": Expected(cause="arithmetic", probe="alone", operation=SWIGLU, in_summary="at position 0"),
    "bf16 head": Expected(cause="arithmetic", probe="alone", operation="lm_head", in_summary="at position 11"),
    "temperature applied twice": Expected(
        cause="wrong_sampling_metadata",
        probe="temperature",
        conditions=("temperature 0.7",),
        in_summary="applied twice",
    ),
    "top-p off by one token": Expected(
        cause="head", probe="top-p", conditions=("top_p 0.8",), in_summary="the logits are equal, but the sampler keeps"
    ),
    "stale adapter": Expected(
        cause="wrong_adapter", probe="adapter", conditions=("an adapter",), in_summary="those of another adapter"
    ),
    "stale cache": Expected(
        cause="stale_cache",
        probe="adapter-swap",
        conditions=("an earlier request with the same start",),
        operation=ATTENTION,
    ),
    "dropped head adapter": Expected(
        cause="wrong_adapter",
        probe="adapter",
        conditions=("an adapter",),
        in_summary="without its lm_head LoRA weights",
    ),
    "biased draw": Expected(cause="biased_draw", probe="alone", in_summary="the logprobs are equal"),
    "one ulp at a late position": Expected(
        cause="head",
        probe="long-output",
        conditions=("239 generated tokens",),
        in_summary="every operation is equal",
        position=250,
    ),
    "decode leaves prefill": Expected(
        cause="arithmetic",
        probe="long-output",
        conditions=("86 generated tokens",),
        operation=ATTENTION,
        in_summary="at position 96",
        position=97,
    ),
    "chunks forget their past": Expected(
        cause="arithmetic",
        probe="page-and-block-edges",
        conditions=("a prompt of 505 tokens",),
        operation=ATTENTION,
        in_summary="at position 191",
    ),
    "another kernel from 24 requests on": Expected(
        cause="batch_dependence",
        probe="batch-sizes",
        conditions=(SHARED_BATCH, "a batch of 24 requests"),
        operation=ATTENTION,
    ),
    "attention drifts from position 768": Expected(
        cause="arithmetic",
        probe="long-context",
        conditions=("a prompt of 998 tokens",),
        operation=ATTENTION,
        in_summary="768",
    ),
    "presence penalty dropped": Expected(
        cause="wrong_sampling_metadata",
        probe="logit-edits",
        conditions=("presence_penalty 1.5",),
        in_summary="presence_penalty left out",
    ),
    "penalties count the prompt": Expected(
        cause="head", probe="logit-edits", conditions=("frequency_penalty 0.7",), in_summary="every operation is equal"
    ),
    "stop tokens not held back": Expected(
        cause="wrong_sampling_metadata",
        probe="logit-edits",
        conditions=("min_new_tokens 5",),
        in_summary="min_new_tokens left out",
    ),
    "grammar leaks probability": Expected(
        cause="head", probe="grammar", conditions=("regex [<>0-4]{8}[^1]*",), in_summary="the sampler keeps"
    ),
    "NaN in a layer": Expected(cause="arithmetic", probe="alone", operation=SWIGLU, in_summary="NaN or infinite"),
}

ONE_FAULT_FOR_EACH_CAUSE = [
    "batch-dependent product",
    "SwiGLU rounded twice",
    "temperature applied twice",
    "top-p off by one token",
    "dropped head adapter",
    "stale cache",
    "biased draw",
    "presence penalty dropped",
    "grammar leaks probability",
]


def assert_diagnosed(sampler, model, fault, probes):
    expected = DIAGNOSES[fault]
    sampler.break_with(fault)
    loaded_before = loaded_adapters(sampler)
    report = run_gate(sampler, model, probes=probes)
    assert report.result == pb.GATE_RESULT_MISMATCH
    assert exit_code(report) == 1
    assert loaded_adapters(sampler) == loaded_before

    diagnosis = as_dict(report)["diagnosis"]
    assert diagnosis["cause"] == expected.cause
    assert diagnosis["probe"] == expected.probe
    assert tuple(diagnosis["conditions"]) == expected.conditions
    assert diagnosis["operation"] == expected.operation
    assert expected.in_summary in diagnosis["summary"]
    assert diagnosis["first_token"]
    if expected.position is not None:
        assert diagnosis["position"] == expected.position


@pytest.mark.parametrize("fault", ONE_FAULT_FOR_EACH_CAUSE)
def test_the_probe_that_meets_a_fault_names_its_cause(sampler, model, fault):
    assert_diagnosed(sampler, model, fault, probes=["alone", DIAGNOSES[fault].probe])


@pytest.mark.parametrize("fault", [fault if fault == "stale cache" else full(fault) for fault in DIAGNOSES])
def test_a_whole_run_diagnoses_a_fault_in_the_plainest_probe_that_shows_it(sampler, model, fault):
    assert_diagnosed(sampler, model, fault, probes=[])


@pytest.mark.parametrize(
    ("fault", "probe", "needs"),
    [
        ("another kernel from 24 requests on", "batch-sizes", f"{SHARED_BATCH}, a batch of 24 requests"),
        full("a broken graph for 32 requests", "batch-sizes", f"{SHARED_BATCH}, a batch of 32 requests"),
        ("no adapters past 16 requests", "batch-sizes-adapters", f"{SHARED_BATCH}, a batch of 17 requests, an adapter"),
        ("attention drifts from position 768", "long-context", "a prompt of 998 tokens"),
        ("one ulp at a late position", "long-output", "239 generated tokens"),
    ],
)
def test_a_fault_of_scale_passes_small_probes_and_is_said_to_need_its_scale(sampler, model, fault, probe, needs):
    sampler.break_with(fault)
    report = run_gate(sampler, model, probes=["burst", "mixed-adapters", probe])
    assert statuses(report) == {"burst": "passed", "mixed-adapters": "passed", probe: "failed"}
    assert exit_code(report) == 1
    assert diagnosis_lines(report)["Needs"] == needs


@pytest.fixture(scope="module")
def sampler_with_default_limits(model):
    with Stack() as stack:
        yield start_breakable_sampler(stack, model, "--", "--device", "cpu")


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "failing_probes", "conditions"),
    [
        (
            "another kernel from 257 requests on",
            ["batch-sizes", "batch-sizes-adapters"],
            [SHARED_BATCH, "a batch of 257 requests"],
        ),
        ("attention drifts from position 2048", ["long-context"], ["a prompt of 2106 tokens"]),
        (
            "long sequences drift in large batches",
            ["long-context"],
            [SHARED_BATCH, "a batch of 48 requests", "a prompt of 2106 tokens"],
        ),
    ],
)
def test_only_the_probes_of_scale_find_these_faults(
    sampler_with_default_limits, model, fault, failing_probes, conditions
):
    sampler_with_default_limits.break_with(fault)
    report = run_gate(sampler_with_default_limits, model)
    assert [name for name, status in statuses(report).items() if status == "failed"] == failing_probes
    assert list(report.diagnosis.conditions) == conditions


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("NaN logprobs", "the sampler gave a logprob that is NaN or infinite"),
        ("infinite logprobs", "the sampler gave a logprob that is NaN or infinite"),
        ("zero logprobs", ""),
        ("rounded logprobs", "the sampler rounds its logprobs"),
    ],
)
def test_a_samplers_logprobs_get_no_excuse(sampler, model, fault, reason):
    sampler.break_with(fault)
    report = run_gate(sampler, model, probes=["alone", "top-p"])
    assert exit_code(report) == 1
    assert not report.incomplete
    assert report.diagnosis.cause == pb.CAUSE_HEAD
    assert report.verdict.outcome == Outcome.NUMERICAL_MISMATCH
    assert report.verdict.reason == reason
    assert report.verdict.tokens_differing == 16 + 8
    strict_json = json.loads(documents.render(report)["report.json"], parse_constant=pytest.fail)
    assert strict_json["result"] == "mismatch"


def test_a_model_with_another_vocabulary_is_a_mismatch(sampler, tmp_path):
    """The sampler's answers hold tokens that the gate's model does not have."""
    report = run_gate(sampler, write_checkpoint(tmp_path, tiny.QWEN3 | {"vocab_size": 40}))
    assert report.diagnosis.cause == pb.CAUSE_WRONG_WEIGHTS
    assert exit_code(report) == 1


def test_other_weights_get_their_own_verdict(sampler, tmp_path):
    report = run_gate(sampler, write_checkpoint(tmp_path, tiny.QWEN3, seed=9))
    assert report.diagnosis.cause == pb.CAUSE_WRONG_WEIGHTS
    assert report.verdict.tokens_compared == 0
    assert exit_code(report) == 1
