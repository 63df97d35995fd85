"""Running the gate in this process, on a sampler that can be broken at will, and reading its report."""

import asyncio
import sys
from dataclasses import dataclass
from pathlib import Path

from parity_service.gate.run import Gate
from parity_service.replay.scorer import Scorer, replay_thread
from parity_service.reports.json_report import as_dict
from samebits import adapters
from samebits.errors import NotFoundError
from samebits.kernels import select
from samebits.program import Program
from samebits.sampler.client import SamplerClient
from samebits.testing.stack import wait_for
from samebits_client.v1 import gate_pb2 as pb
from tests.support.paths import ROOT

ADMIN_KEY = "test-admin-key"
SMALL_SAMPLER_FLAGS = ["--device", "cpu", "--chunked-prefill-size", 64, "--max-total-tokens", 1024, "--page-size", 4]


@dataclass(frozen=True)
class BreakableSampler:
    """Real SGLang with the second plugin in tests/support/broken_builds.py, which reads its fault from a file."""

    url: str
    log: Path
    fault_file: Path

    def break_with(self, fault):
        self.fault_file.write_text(fault)

    def repair(self):
        self.fault_file.write_text("")


def start_breakable_sampler(stack, model, *flags, **options):
    distribution = stack.folder / "broken_builds-0.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: broken-builds\nVersion: 0\n")
    entry_point = "broken_builds = tests.support.broken_builds:register"
    (distribution / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entry_point}\n")
    fault_file = stack.folder / "fault"
    fault_file.write_text("")

    python_path = ":".join([str(stack.folder), str(ROOT), *sys.path[1:]])
    env = {"BROKEN_BUILD": str(fault_file), "PYTHONPATH": python_path}
    server = stack.start("sampler", model, *flags, env=env, **options)
    wait_for(server)
    return BreakableSampler(url=server.url, log=server.log, fault_file=fault_file)


def run_gate(server, model, *, admin_key=ADMIN_KEY, adapter_folders=(), device="cpu", **request_fields):
    """Return the report of a run with these fields of `GateRequest`."""
    request = pb.GateRequest(**request_fields)
    program = Program(str(model), select(device), head_only=request.head_only).load()
    given = [adapters.read(folder, program) for folder in adapter_folders]
    by_digest = {adapter.digest: adapter for adapter in given}

    def find_adapter(digest):
        if digest not in by_digest:
            raise NotFoundError(digest)
        return by_digest[digest]

    async def collect_events():
        with replay_thread(program) as model_thread:
            gate = Gate(request, Scorer(program), find_adapter=find_adapter, model_thread=model_thread)
            return [event async for event in gate.run(SamplerClient(server.url, admin_key=admin_key))]

    return final_report(asyncio.run(collect_events()))


def final_report(events):
    (report,) = [event.report for event in events if event.HasField("report")]
    return report


def statuses(report):
    return {probe["name"]: probe["status"] for probe in as_dict(report)["probes"]}


def details(report):
    return {probe.name: probe.detail for probe in report.probes}
