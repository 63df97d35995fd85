"""SGLang without the plugin is measured against thresholds, and never reads as parity."""

import asyncio

import pytest

from parity_service.reports.conclusion import exit_code
from samebits.errors import PreconditionError
from samebits.sampler.client import SamplerClient
from samebits.sampler.generate import Request
from samebits.sglang_plugin.launcher import environment
from samebits.testing.stack import Stack, wait_for
from samebits_client import SamplingParams
from samebits_client.v1 import gate_pb2 as pb
from tests.parity_service.gating import SMALL_SAMPLER_FLAGS, run_gate, statuses
from tests.support.paths import ROOT
from tests.support.relay import Relay, set_logprob

pytestmark = pytest.mark.full  # a stock SGLang is slow to start

PROBES = ["alone", "temperature", "top-p", "all-filters", "greedy", "prefill-against-decode", "adapter"]


@pytest.fixture(scope="module")
def stock(model):
    command = [str(ROOT / "benchmarks" / "stock_sglang.py")]
    with Stack() as stack:
        env = environment(str(stack.folder))
        server = stack.start("sampler", model, "--", *SMALL_SAMPLER_FLAGS, env=env, command=command)
        wait_for(server)
        yield server


def test_without_thresholds_the_gap_is_measured_and_nothing_is_concluded(stock, model):
    report = run_gate(stock, model, admin_key=None, probes=PROBES)
    assert report.result == pb.GATE_RESULT_INCONCLUSIVE
    assert exit_code(report) == 2
    assert list(statuses(report).values()) == ["measured"] * 6 + ["skipped"]
    assert "after temperature and before filters" in report.summary
    assert 0 < report.verdict.k3 < 1e-3
    assert report.verdict.max_nats < 0.2
    assert report.verdict.draws_checked == 0


def test_a_gap_within_the_thresholds_passes_without_claiming_parity(stock, model):
    report = run_gate(stock, model, admin_key=None, probes=PROBES, thresholds={"max_k3": 1e-2, "max_nats": 1})
    assert report.result == pb.GATE_RESULT_WITHIN_THRESHOLDS
    assert exit_code(report) == 0
    assert "bit parity" in report.not_covered


def test_a_gap_beyond_a_threshold_fails_and_names_it(stock, model):
    report = run_gate(stock, model, admin_key=None, probes=PROBES, thresholds={"max_k3": 1e-2, "min_equal": 0.9})
    assert report.result == pb.GATE_RESULT_BEYOND_THRESHOLDS
    assert exit_code(report) == 1
    assert "misses --min-equal 0.9." in report.summary


def test_a_nan_logprob_is_a_mismatch_under_any_threshold(stock, model):
    with Relay(stock.url) as relay:
        relay.script = lambda call: call.forward(edit=set_logprob(None))
        report = run_gate(relay, model, admin_key=None, probes=["alone"], thresholds={"min_equal": 0})
    assert report.result == pb.GATE_RESULT_MISMATCH
    assert "NaN or infinite" in report.summary


def test_the_samplers_client_refuses_it(stock):
    request = Request([4], SamplingParams(max_tokens=1))
    with pytest.raises(PreconditionError, match="does not run the samebits plugin"):
        asyncio.run(SamplerClient(stock.url).generate([request]))
