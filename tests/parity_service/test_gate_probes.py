"""On a sound build every probe passes, and each is seen to put the sampler in its condition."""

from dataclasses import asdict

import pytest

from parity_service.gate.probes import edits, scale, scheduling
from parity_service.gate.probes.lora import ProbeAdapters
from parity_service.gate.server_info import ServerInfo
from parity_service.reports.conclusion import exit_code
from samebits.errors import InvalidInputError
from samebits.kernels import select
from samebits.program import Program
from samebits.testing.stack import Stack, wait_for
from samebits_client import Fingerprint
from samebits_client.v1 import gate_pb2 as pb
from tests.parity_service.gating import ADMIN_KEY, details, run_gate, statuses
from tests.support.processes import loaded_adapters, samebits


def test_a_good_build_passes_with_every_condition_confirmed(sampler, model):
    loaded_before = loaded_adapters(sampler)
    report = run_gate(sampler, model, strict=True, prompts=[{"text": "<5> <6>"}, {"token_ids": [7]}])
    seen = details(report)
    assert set(statuses(report).values()) == {"passed"}, str(seen)
    assert report.result == pb.GATE_RESULT_PARITY
    assert report.verdict.tokens_differing == 0
    assert report.verdict.draws_checked > 0
    assert loaded_adapters(sampler) == loaded_before

    assert seen["alone"] == "0 cached tokens"
    assert seen["warm-cache"] == "up to 64 cached tokens"
    assert seen["chunk-edges"] == "up to 3 prefill passes"
    assert seen["logit-edits"] == "5 of 5 edits changed the logprobs"
    assert seen["grammar"].endswith("different masks in a rollout")
    assert "speculation" not in seen
    assert seen["batch-sizes"] == "12 of 12 sizes, up to 48 requests in a decode batch"
    assert seen["batch-sizes-adapters"] == "3 of 3 sizes, up to 48 requests in a decode batch"

    probes = {probe.name: probe for probe in report.probes}
    assert "filling the cache" in probes["retraction"].description
    assert probes["prefill-against-decode"].verdict.tokens_compared == 2 * (24 + 35 + 1)
    assert probes["long-output"].verdict.tokens_compared == 272
    assert probes["own-prompts"].verdict.tokens_compared == 64
    assert list(report.not_covered) == [
        "batch-sizes stops at 48 requests: the sampler runs at most 48 at once (--max-running-requests)",
        "long-context stops at 1010 tokens: the sampler's KV cache holds 1024 tokens (--max-total-tokens)",
    ]


@pytest.mark.full
def test_a_good_build_passes_twenty_times_in_a_row(sampler, model):
    for seed in range(20):
        report = run_gate(sampler, model, seed=seed, strict=True)
        assert report.result == pb.GATE_RESULT_PARITY, f"seed {seed}: {report.summary} {details(report)}"


def test_an_edit_that_changes_no_logprob_is_no_evidence(sampler, model, monkeypatch):
    monkeypatch.setitem(edits._PENALTIES, "presence_penalty", 1e-30)
    report = run_gate(sampler, model, probes=["logit-edits"])
    assert statuses(report) == {"logit-edits": "skipped"}
    assert "4 of 5 edits changed the logprobs" in details(report)["logit-edits"]


def test_retraction_by_pausing_needs_the_admin_key(sampler, model, monkeypatch):
    monkeypatch.setattr(scheduling, "SMALL_KV_CACHE", 0)
    assert statuses(run_gate(sampler, model, probes=["retraction"])) == {"retraction": "passed"}
    for admin_key in (None, "wrong"):
        report = run_gate(sampler, model, admin_key=admin_key, probes=["alone", "adapter", "retraction"], strict=True)
        assert statuses(report) == {"alone": "passed", "adapter": "skipped", "retraction": "skipped"}
        assert "admin key" in details(report)["adapter"]
        assert "admin key" in details(report)["retraction"]
        assert report.result == pb.GATE_RESULT_INCONCLUSIVE
        assert exit_code(report) == 2


def test_a_read_only_run_probes_the_loaded_adapters_and_changes_nothing(sampler, model, adapters):
    log_start = len(sampler.log.read_text())
    expected = {"adapter": "passed", "mixed-adapters": "passed", "adapter-swap": "skipped", "retraction": "skipped"}
    report = run_gate(sampler, model, adapter_folders=[adapters["mlp"]], read_only=True, probes=list(expected))
    assert statuses(report) == expected
    assert exit_code(report) == 0
    log = sampler.log.read_text()[log_start:]
    assert "/generate" in log
    assert "/samebits/adapters" not in log
    assert "/pause_generation" not in log


def test_the_probes_of_scale_go_as_far_as_they_are_asked(sampler, model):
    report = run_gate(sampler, model, probes=["batch-sizes", "long-context"], largest_batch=20, long_context=512)
    assert details(report) == {
        "batch-sizes": "10 of 10 sizes, up to 20 requests in a decode batch",
        "long-context": "582 tokens in a sequence, in decode batches of up to 19",
    }
    assert "batch-sizes stops at 20 requests: --largest-batch goes further" in report.not_covered
    with pytest.raises(InvalidInputError, match="largest_batch must be at most 4096"):
        run_gate(sampler, model, largest_batch=5000)


def test_a_gpu_sampler_is_probed_at_each_graph_and_past_the_last(model):
    graphs = [1, 2, 4, 8, 12, *range(16, 257, 8), *range(272, 513, 16), 544]
    scheduler = {
        "decode_cuda_graph_bs": graphs,
        "effective_max_running_requests_per_dp": 4096,
        "samebits": {"fingerprint": asdict(Fingerprint(1, "hopper", "dense", "")), "adapters": {}},
    }
    base_probe, adapter_probe, _ = scale.probes(
        pb.GateRequest(),
        info=ServerInfo.from_json({"device": "cuda", "max_total_num_tokens": 10**6, "internal_states": [scheduler]}),
        program=Program(str(model), select("cpu")),
        adapters=ProbeAdapters(on_all_modules=["a", "b"]),
    )
    for probe in (base_probe, adapter_probe):
        assert {len(trial.requests) for trial in probe.trials} >= {*graphs[1:], 17, 65, 257, 513, 545}
        distinct = {id(request): request for trial in probe.trials for request in trial.requests}
        tokens_to_replay = sum(len(request.prompt) + request.params.max_tokens for request in distinct.values())
        assert tokens_to_replay < 200


@pytest.mark.full
def test_the_default_gate_passes_on_a_published_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with Stack() as stack:
        server = stack.start("sampler", name, "--", "--admin-api-key", ADMIN_KEY)
        wait_for(server)
        result = samebits("gate", "--sampler", server.url, "--model", name, "--admin-key", ADMIN_KEY, "--strict")
    print(result.stdout)
    assert result.returncode == 0, result.stderr
