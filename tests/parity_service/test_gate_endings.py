"""However a gate run ends, a mismatch stays exit 1, the reports hold what ran, and a part of a run is no pass."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import httpx
import pytest

from parity_service.reports.conclusion import exit_code
from parity_service.reports.text import diagnosis_lines
from samebits.runtime.processes import free_port
from samebits.sampler.protocol import ADAPTER_ROUTE
from samebits.testing.stack import wait_for
from samebits_client import ParityClient
from samebits_client.v1 import gate_pb2 as pb
from tests.parity_service.gating import final_report, run_gate, statuses
from tests.support.assertions import refused
from tests.support.marks import full
from tests.support.processes import loaded_adapters, samebits, until
from tests.support.relay import Relay, set_logprob

PROBES = ["alone", "top-k", "top-p", "min-p"]


@pytest.fixture(scope="module")
def relayed(stack, servers, model):
    """The shared sampler behind a relay, and a parity service that reaches it through the relay."""
    with Relay(servers.sampler.url) as relay:
        service = stack.start("parity", model, "--sampler", relay.url)
        wait_for(service)
        yield SimpleNamespace(relay=relay, service=service)
        service.child.stop()


@pytest.fixture
def relay(relayed):
    yield relayed.relay
    relayed.relay.reset()


@pytest.fixture
def own_relay(servers):
    """A relay for one test. At the shared one, a late call from an earlier test's cancelled gate may come first."""
    with Relay(servers.sampler.url) as relay:
        yield relay


@pytest.fixture
def command(relayed, model, tmp_path):
    """Makes the arguments of a run that writes every file."""

    def arguments(place="parity", probes=PROBES):
        where = ["--parity", relayed.service.address] if place == "parity" else ["--model", model]
        files = [f"--{kind}={tmp_path / kind}" for kind in ("json", "junit", "html", "reproduction")]
        return [
            "gate",
            "--sampler",
            relayed.relay.url,
            *map(str, where),
            *files,
            *(f"--probe={probe}" for probe in probes),
        ]

    return arguments


def script(*, mismatch, trouble):
    """The probe top-k gets a wrong logprob if `mismatch` is set, and the probe top-p meets `trouble`."""

    def handle(call):
        if call.settings["top_p"] < 1:
            trouble(call)
        elif call.settings["top_k"] > 0 and mismatch:
            call.forward(edit=set_logprob(-0.123))
        else:
            call.forward()

    return handle


def hang(call):
    call.hang()


def fail(call):
    call.fail()


def go_down(call):
    call.server.down = True
    call.fail()


def start(arguments, **pipes):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | pipes
    return subprocess.Popen([sys.executable, "-m", "samebits.cli", *arguments], text=True, **pipes)


def wait_for_third_probe(process):
    assert any("probe 3 of 4" in line for line in process.stderr)


def read_reports(folder, result):
    """Check that all three files have this result, and return the JSON one."""
    report = json.loads((folder / "json").read_text())
    assert report["result"] == result
    case = ElementTree.parse(folder / "junit").find(".//testcase")
    assert case[0].tag == {"mismatch": "failure", "inconclusive": "error", "parity": "system-out"}[result]
    assert f"<title>samebits gate: {result}</title>" in (folder / "html").read_text()
    return report


@pytest.mark.parametrize(
    ("place", "mismatch"), [("parity", True), ("parity", False), full("model", True), full("model", False)]
)
def test_a_sampler_that_goes_down_leaves_the_reports_of_what_ran(relay, command, tmp_path, place, mismatch):
    relay.script = script(mismatch=mismatch, trouble=go_down)
    result = samebits(*command(place))
    assert result.returncode == (1 if mismatch else 2), result.stderr
    report = read_reports(tmp_path, "mismatch" if mismatch else "inconclusive")
    assert [probe["status"] for probe in report["probes"]] == [
        "passed",
        "failed" if mismatch else "passed",
        "skipped",
        "skipped",
    ]
    assert report["incomplete"]
    assert "the disk is on fire" in report["error"] == report["probes"][2]["error"]
    assert "2 of 4 probes finished" in result.stdout
    assert "Traceback" not in result.stderr
    assert (tmp_path / "reproduction").exists() == mismatch


@pytest.mark.parametrize(
    ("place", "stop_signal", "mismatch"),
    [
        ("parity", signal.SIGTERM, True),
        ("parity", signal.SIGINT, False),
        ("parity", signal.SIGKILL, True),
        ("parity", signal.SIGKILL, False),
        full("model", signal.SIGTERM, False),
        full("model", signal.SIGINT, True),
        full("model", signal.SIGHUP, True),
        full("model", signal.SIGKILL, True),
    ],
)
def test_a_signal_leaves_the_reports_of_what_ran(relay, command, tmp_path, place, stop_signal, mismatch):
    relay.script = script(mismatch=mismatch, trouble=hang)
    process = start(command(place))
    wait_for_third_probe(process)
    process.send_signal(stop_signal)
    stdout, stderr = process.communicate(timeout=60)
    report = read_reports(tmp_path, "mismatch" if mismatch else "inconclusive")
    assert report["incomplete"]
    assert report["verdict"]["tokens_compared"] == 16 + 8
    assert [probe["detail"] for probe in report["probes"][2:]] == ["it did not finish", "the run did not get to it"]
    assert (tmp_path / "reproduction").exists() == mismatch
    if stop_signal != signal.SIGKILL:
        assert process.returncode == (1 if mismatch else 2), stderr
        assert stop_signal.name in report["error"]
        assert report["result"].upper() in stdout


@pytest.mark.parametrize("place", ["model", "parity"])
def test_a_mismatch_counts_before_its_probe_ends_and_a_signal_unloads_the_adapters(
    relay, servers, command, tmp_path, place
):
    # The gate evicts nothing, and other tests may have filled the sampler. Their trainers upload again when they must.
    for name in set(loaded_adapters(servers.sampler)) - {"preloaded"}:
        httpx.delete(servers.sampler.url + ADAPTER_ROUTE.format(digest=name))
    before = set(loaded_adapters(servers.sampler))

    def handle(call):
        relay.script = hang
        call.forward(edit=set_logprob(None))

    relay.script = handle
    process = start(command(place, probes=["adapter"]))
    assert relay.hanging.wait(120)
    until(lambda: json.loads((tmp_path / "json").read_text())["result"] == "mismatch")
    assert set(loaded_adapters(servers.sampler)) > before
    process.terminate()
    stdout, _ = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "NaN or infinite" in stdout
    assert "Its diagnosis did not finish" in stdout
    (probe,) = read_reports(tmp_path, "mismatch")["probes"]
    assert probe["excerpts"][0]["tokens"][-1]["recorded"] == "NaN"
    until(lambda: set(loaded_adapters(servers.sampler)) == before)


def test_a_sampler_that_is_down_cannot_be_judged(model):
    result = samebits("gate", "--sampler", f"127.0.0.1:{free_port()}", "--model", model)
    assert result.returncode == 2
    assert "cannot be reached" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_run_that_cannot_start_replaces_an_earlier_pass(relay, command, tmp_path):
    assert samebits(*command(probes=["alone"])).returncode == 0
    assert not read_reports(tmp_path, "parity")["incomplete"]
    result = samebits(*command(), "--prompts", tmp_path / "absent")
    assert result.returncode == 2
    assert "absent" in read_reports(tmp_path, "inconclusive")["error"]


def test_a_file_that_cannot_be_written_does_not_hide_a_mismatch(relay, command, tmp_path):
    relay.script = script(mismatch=True, trouble=go_down)
    result = samebits(*command(probes=["top-k"]), "--reproduction", tmp_path / "json" / "below a file")
    assert result.returncode == 1
    assert "cannot write" in result.stderr
    assert "Reproduce" not in result.stdout


@pytest.mark.parametrize("mismatch", [True, False])
def test_a_closed_pipe_does_not_change_the_exit_code(relay, command, tmp_path, mismatch):
    relay.script = script(mismatch=mismatch, trouble=go_down)
    reading, writing = os.pipe()
    os.close(reading)
    process = start(command(probes=["top-k"]), stdout=writing, stderr=writing)
    os.close(writing)
    assert process.wait(120) == (1 if mismatch else 0)
    read_reports(tmp_path, "mismatch" if mismatch else "parity")


def test_the_rpc_sends_its_report_before_an_error_and_no_error_after_a_mismatch(relay, relayed):
    client = ParityClient(relayed.service.address)
    relay.script = script(mismatch=True, trouble=fail)
    report = final_report(client.gate(pb.GateRequest(probes=PROBES)))
    assert report.result == pb.GATE_RESULT_MISMATCH
    assert list(statuses(report).values()) == ["passed", "failed", "skipped", "passed"]  # it goes on after the error

    relay.script = script(mismatch=False, trouble=fail)
    events = []
    with refused("UNAVAILABLE", "the disk is on fire"):
        events.extend(client.gate(pb.GateRequest(probes=PROBES)))
    report = final_report(events)
    assert report.result == pb.GATE_RESULT_INCONCLUSIVE
    assert report.incomplete
    assert {event.report_so_far.result for event in events if event.progress} == {pb.GATE_RESULT_INCONCLUSIVE}


@pytest.mark.parametrize("mismatch", [True, False])
def test_the_sdk_gives_a_report_when_its_call_breaks_off(relay, relayed, mismatch):
    relay.script = script(mismatch=mismatch, trouble=hang)
    client = ParityClient(relayed.service.address)
    events = client.gate(pb.GateRequest(probes=PROBES))
    next(event for event in events if "probe 3 of 4" in event.progress)
    client.close()
    report = next(events).report
    assert exit_code(report) == (1 if mismatch else 2)
    assert report.incomplete
    assert "CANCELLED" in report.error
    if mismatch:
        assert list(events) == []
    else:
        with refused("CANCELLED"):
            next(events)


@pytest.mark.full
def test_a_mismatch_outlives_the_parity_service(stack, relay, model, command, tmp_path):
    service = stack.start("parity", model, "--sampler", relay.url)
    wait_for(service)
    relay.script = script(mismatch=True, trouble=hang)
    process = start([*command(), "--parity", service.address])
    wait_for_third_probe(process)
    service.child.process.kill()
    process.communicate(timeout=60)
    assert process.returncode == 1
    assert "UNAVAILABLE" in read_reports(tmp_path, "mismatch")["error"]


def test_an_error_in_the_diagnosis_costs_only_the_cause(own_relay, model):
    def handle(call):
        own_relay.script = go_down
        call.forward(edit=set_logprob(-0.123))

    own_relay.script = handle
    report = run_gate(own_relay, model, probes=["long-output"])
    assert exit_code(report) == 1
    assert report.diagnosis.cause == pb.CAUSE_UNSPECIFIED
    assert "the disk is on fire" in report.summary
    assert diagnosis_lines(report)["Needs"] == "272 generated tokens"


def test_a_fault_that_shows_once_is_a_mismatch_without_an_invented_cause(own_relay, model):
    def handle(call):
        own_relay.reset()
        call.forward(edit=set_logprob(-0.123))

    own_relay.script = handle
    report = run_gate(own_relay, model, probes=["burst"])
    assert exit_code(report) == 1
    assert report.diagnosis.cause == pb.CAUSE_UNSPECIFIED
    assert report.diagnosis.conditions[-1] == "something that did not happen again"


def test_an_unreadable_answer_does_not_hide_a_mismatch_in_its_batch(own_relay, model):
    own_relay.script = lambda call: call.forward(edit=set_logprob(-0.123), edit_first=dict.clear)
    report = run_gate(own_relay, model, probes=["burst"])
    assert exit_code(report) == 1
    assert report.verdict.rollouts == 5
    assert report.incomplete


def misreport_temperature(answer):
    stamp = json.loads(answer["meta_info"]["samebits"][0])
    stamp["sampling_params"]["temperature"] = 0.5
    answer["meta_info"]["samebits"][0] = json.dumps(stamp)


def return_another_token(answer):
    answer["output_ids"][-1] ^= 1


def return_an_unknown_token(answer):
    answer["output_ids"][-1] = 10**6
    answer["meta_info"]["output_token_logprobs"][-1][1] = 10**6


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (misreport_temperature, "the sampler used temperature 0.5, and was asked for 1.0"),
        (return_another_token, "its output_ids are not the tokens that it gives logprobs for"),
        (return_an_unknown_token, "outside the vocabulary"),
    ],
)
def test_an_answer_that_would_mislead_a_trainer_is_a_mismatch(own_relay, model, edit, words):
    own_relay.script = lambda call: call.forward(edit=edit)
    report = run_gate(own_relay, model, probes=["alone"])
    assert exit_code(report) == 1
    assert words in report.summary


def test_other_weights_are_a_mismatch_even_if_the_sampler_refuses_the_probes(own_relay, teacher):
    own_relay.script = fail
    report = run_gate(own_relay, teacher)
    assert exit_code(report) == 1
    assert report.diagnosis.cause == pb.CAUSE_WRONG_WEIGHTS
