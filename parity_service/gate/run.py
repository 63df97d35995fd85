"""One gate run, as the stream of events that both the RPC and the command show."""

import json
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from parity_service import documents
from parity_service.gate import probes
from parity_service.gate.adapters import GateAdapters
from parity_service.gate.bench import Bench, Case
from parity_service.gate.conclusion import conclude
from parity_service.gate.diagnosis import diagnose
from parity_service.gate.probes import Probe
from parity_service.gate.target import Target
from parity_service.replay import Replayer
from parity_service.report import HEAD_ONLY_GAPS
from parity_service.scorer import Scorer
from samebits.adapters import Version
from samebits.errors import InvalidInputError, KeyRefusedError, PreconditionError
from samebits.hub import has_tokenizer
from samebits.serving import checks
from samebits.serving.sampler_client import SamplerClient
from samebits_client import Outcome, Verdict
from samebits_client.adapter_files import CONFIG_FILE, WEIGHTS_FILE, to_chunks
from samebits_client.v1 import gate_pb2 as pb

_ATTEMPTS = 3  # at making a probe's condition happen
_SHOWN_PROMPT = 16
_STOCK_GAPS = ("bit parity", "the drawn tokens", "the sampler's weights, except through the size of the gap")


class Gate:
    """`find_adapter` gives the adapters that the caller supplied. `thread` is where the model may run."""

    def __init__(
        self, scorer: Scorer, find_adapter: Callable[[str], Version], thread: Executor, request: pb.GateRequest
    ):
        self._program = program = scorer.program
        self._scorer, self._thread, self._request = scorer, thread, request
        self._adapters = GateAdapters(program, find_adapter)
        self._head_only = request.head_only or program.checkpoint.head_only
        for field, value in request.thresholds.ListFields():
            if not 0 <= value <= (1 if field.name == "min_equal" else math.inf):
                raise InvalidInputError(
                    f"{field.name} must be {'from 0 to 1' if field.name == 'min_equal' else 'at least 0'}, not {value}"
                )

    @cached_property
    def _tokenizer(self) -> Any:
        if not has_tokenizer(self._program.checkpoint.folder):
            return None
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._program.checkpoint.folder)

    def _prompts(self) -> list[list[int]]:
        model, prompts = self._program.model, []
        for index, prompt in enumerate(self._request.prompts):
            with checks.naming(f"prompt {index}"):
                if prompt.text and (prompt.token_ids or self._tokenizer is None):
                    raise InvalidInputError("give text or token ids, and text only if the model has a tokenizer")
                prompts.append(self._tokenizer.encode(prompt.text) if prompt.text else list(prompt.token_ids))
                checks.length("it", len(prompts[-1]), 1, model.context_length - 40)
                checks.token_ids("token_ids", prompts[-1], model.vocabulary)
        return prompts

    def _plan(self, target: Target) -> list[Probe]:
        request, model = self._request, self._program.model
        adapters = self._adapters.choose(target, request.adapter_digests, request.seed, request.read_only)
        limits = (model.vocabulary, model.context_length)
        planned = probes.plan(
            target, request.seed, *limits, adapters, self._prompts(), request.read_only, bool(target.client.admin_key)
        )
        if unknown := set(request.probes) - {probe.name for probe in planned}:
            raise InvalidInputError(
                f"unknown probe '{min(unknown)}'; the valid ones are {', '.join(p.name for p in planned)}"
            )
        return [
            replace(probe, obstacle="it tells nothing about the head alone")
            if self._head_only and probe.needs_trunk
            else probe
            for probe in planned
            if not request.probes or probe.name in request.probes
        ]

    def _excerpt(self, case: Case) -> pb.Excerpt:
        rollout, first = case.rollout, case.replayed.verdict.first_difference
        prompt = rollout.prompt_ids[-_SHOWN_PROMPT:]
        tokens = [pb.ShownToken(id=token) for token in prompt]
        pairs = np.array([rollout.logprobs, case.replayed.logprobs], np.float32).T
        for i, (token, pair) in enumerate(zip(rollout.tokens, pairs, strict=True)):
            differs = pair[0].tobytes() != pair[1].tobytes() or (first is not None and i == first.index)
            tokens.append(pb.ShownToken(id=token, recorded=pair[0], replayed=pair[1], differs=differs))
        for shown in tokens if self._tokenizer else ():
            shown.text = self._tokenizer.decode([shown.id])
        return pb.Excerpt(first_position=len(rollout.prompt_ids) - len(prompt), tokens=tokens)

    async def _try(self, bench: Bench, probe: Probe) -> tuple[pb.ProbeResult, list[Case]]:
        result = pb.ProbeResult(
            name=probe.name, description=probe.description, status=pb.PROBE_STATUS_SKIPPED, detail=probe.obstacle
        )
        stock, cases, happened = bench.target.fingerprint is None, [], False
        for _ in range(0 if probe.obstacle else 1 if stock else _ATTEMPTS):
            result.description = probe.description
            try:
                cases = [case for trial in probe.trials for case in await bench.run(trial)]
            except KeyRefusedError as error:
                result.detail = str(error)
                break
            happened, result.detail = probe.evidence([case.answer for case in cases]) if probe.evidence else (True, "")
            if happened or any(case.failed for case in cases):
                break
            probe = probe.fallback or probe
        verdict = _total(cases)
        result.verdict.CopyFrom(verdict.to_proto())
        if stock and cases:
            result.status, result.detail = (
                pb.PROBE_STATUS_MEASURED,
                result.detail if happened else "its condition is not confirmed",
            )
        elif failed := [case for case in cases if case.failed]:
            result.status = pb.PROBE_STATUS_FAILED
            result.excerpts.extend(await bench.compute(lambda: [self._excerpt(case) for case in failed]))
        elif verdict.outcome is Outcome.CANNOT_REPLAY:
            result.detail = verdict.reason
        elif happened:
            result.status, result.detail = pb.PROBE_STATUS_PASSED, result.detail or verdict.reason
        elif cases:
            result.detail = f"its condition did not happen: {result.detail}"
        return result, cases

    def _reproduction(self, case: Case) -> dict[str, bytes]:
        digest = case.request.adapter
        files = {documents.REPRODUCTION: json.dumps(case.rollout.to_json()).encode() + b"\n"}
        if digest:
            files |= {
                CONFIG_FILE: self._adapters.get(digest).config(self._program.name).encode(),
                WEIGHTS_FILE: self._adapters.to_bytes(digest),
            }
        return files

    async def run(self, client: SamplerClient) -> AsyncIterator[pb.GateResponse]:
        started, target = time.monotonic(), await Target.connect(client, self._adapters.to_bytes)
        if self._head_only and not (
            target.info.get("enable_return_hidden_states") or target.info.get("return_hidden_states_mode") == "full"
        ):
            raise PreconditionError("head-only replay needs a sampler started with --enable-return-hidden-states")
        conventions = None if target.fingerprint else await target.conventions([1, 2, 3])
        replayer = Replayer(self._program, self._adapters.get, scorer=self._scorer)
        bench = Bench(target, replayer, self._thread, self._head_only, conventions)
        report = pb.GateReport(
            version=documents.FORMAT_VERSION,
            sampler=client.public_url,
            sglang_version=str(target.info.get("version", "")),
            fingerprint=target.fingerprint.to_proto() if target.fingerprint else None,
            model=self._program.name,
            seed=self._request.seed,
            not_covered=[*HEAD_ONLY_GAPS * self._head_only, *_STOCK_GAPS * bool(conventions)],
        )
        planned, total, files = await bench.compute(self._plan, target), Verdict(), {}
        failure: tuple[str, Case] | None = None
        for number, probe in enumerate(planned, 1):
            yield pb.GateResponse(progress=f"probe {number} of {len(planned)}: {probe.name}")
            hopeless = total.outcome in (Outcome.PROGRAM_MISMATCH, Outcome.CANNOT_REPLAY)
            result, cases = await self._try(
                bench, replace(probe, obstacle="the sampler runs another program") if hopeless else probe
            )
            report.probes.append(result)
            total += _total(cases)
            if result.status == pb.PROBE_STATUS_FAILED:
                failure = failure or (probe.name, next(case for case in cases if case.failed))
        if failure:
            yield pb.GateResponse(progress=f"diagnosing the probe {failure[0]}")
            diagnosis, smallest = await diagnose(bench, *failure, self._adapters.alternatives)
            report.diagnosis.CopyFrom(diagnosis)
            files = await bench.compute(self._reproduction, smallest)
        report.verdict.CopyFrom(total.to_proto())
        report.result, report.summary = conclude(report, total, self._request, self._head_only)
        report.summary += f" Its logprobs are taken {conventions}." if conventions else ""
        report.seconds = round(time.monotonic() - started, 2)
        yield pb.GateResponse(report=report)
        for chunk in to_chunks(documents.render(report) | files):
            yield pb.GateResponse(file=chunk)


def _total(cases: Sequence[Case]) -> Verdict:
    return sum((case.replayed.verdict for case in cases), Verdict())
