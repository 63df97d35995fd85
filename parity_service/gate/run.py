"""One gate run, as the stream of events that both the RPC and the command show.

A verdict is never lost. Every progress event carries the report so far, and no error takes a mismatch back.
"""

import json
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Executor
from contextlib import aclosing

from parity_service.gate import diagnosis
from parity_service.gate.adapters import GateAdapters
from parity_service.gate.bench import Bench, Case
from parity_service.gate.ledger import Entry, Ledger
from parity_service.gate.probes.limits import MAX_BATCH
from parity_service.gate.probes.plan import plan
from parity_service.gate.probes.probe import Evidence, Probe
from parity_service.gate.server_info import ServerInfo
from parity_service.gate.stock import find_conventions
from parity_service.gate.target import NoAnswerError, Target
from parity_service.gate.token_text import TokenText
from parity_service.replay.replayer import Replayer
from parity_service.replay.scorer import Scorer
from parity_service.reports import documents
from parity_service.reports.text import HEAD_ONLY_GAPS, describe_error
from samebits.adapters.adapter import Version
from samebits.errors import InvalidInputError, PreconditionError, SamebitsError
from samebits.sampler.client import AdminKeyRefusedError, SamplerClient
from samebits_client import Outcome
from samebits_client.adapter_files import CONFIG_FILE, WEIGHTS_FILE, to_chunks
from samebits_client.parity import failed
from samebits_client.v1 import gate_pb2 as pb

Events = AsyncGenerator[pb.GateResponse, None]
Files = dict[str, bytes]  # contents, by file name

_log = logging.getLogger(__name__)

_ATTEMPTS = 3  # at making a probe's condition happen
_STOCK_GAPS = ("bit parity", "the drawn tokens", "the sampler's weights, except through the size of the gap")


def _check_request(request: pb.GateRequest) -> None:
    for field, value in request.thresholds.ListFields():
        if field.name == "min_equal" and not 0 <= value <= 1:
            raise InvalidInputError(f"min_equal must be from 0 to 1, not {value}")
        if value < 0 or math.isnan(value):
            raise InvalidInputError(f"{field.name} must be at least 0, not {value}")
    if request.largest_batch > MAX_BATCH:
        raise InvalidInputError(f"largest_batch must be at most {MAX_BATCH}, not {request.largest_batch}")


def _progress(ledger: Ledger, words: str) -> pb.GateResponse:
    return pb.GateResponse(progress=words, report_so_far=ledger.report())


def _log_if_unexpected(error: Exception) -> None:
    if not isinstance(error, SamebitsError):
        _log.error("the gate met an error", exc_info=error)


def _end_entry(entry: Entry, evidence: Evidence, *, is_stock: bool) -> None:
    """Give a probe that has run its status. It passes only if its condition was seen to happen."""
    if is_stock:
        entry.end(pb.PROBE_STATUS_MEASURED, evidence.seen if evidence.happened else "its condition is not confirmed")
    elif entry.first_failure:
        entry.end(pb.PROBE_STATUS_FAILED, evidence.seen)
    elif entry.verdict.outcome is Outcome.CANNOT_REPLAY:
        entry.end(pb.PROBE_STATUS_SKIPPED, entry.verdict.reason)
    elif evidence.happened:
        entry.end(pb.PROBE_STATUS_PASSED, evidence.seen or entry.verdict.reason)
    else:
        entry.end(pb.PROBE_STATUS_SKIPPED, f"its condition did not happen: {evidence.seen}")


async def _run_trials(bench: Bench, entry: Entry) -> AsyncGenerator[None, None]:
    """Run a probe until its condition happens, and end its entry. It yields whenever the entry has new cases."""
    attempts = 1 if bench.is_stock else _ATTEMPTS
    for attempt in range(attempts):
        if attempt > 0 and entry.probe.fallback:
            entry.probe = entry.probe.fallback
        probe = entry.probe
        answers = []
        async with bench.target.holding(probe.held_adapters):
            for trial in probe.trials:
                async for cases in bench.run(trial):
                    entry.add(cases)
                    answers += [case.answer for case in cases]
                    yield
        evidence = probe.evidence(answers) if probe.evidence else Evidence(happened=True, seen="")
        if evidence.happened or entry.first_failure:
            break
    _end_entry(entry, evidence, is_stock=bench.is_stock)


def _reason_to_skip(ledger: Ledger, entry: Entry) -> str:
    other_program_outcomes = (Outcome.PROGRAM_MISMATCH, Outcome.CANNOT_REPLAY)
    runs_another_program = ledger.has_wrong_fingerprint or ledger.total.outcome in other_program_outcomes
    if runs_another_program and entry is not ledger.entries[0]:
        return "the sampler runs another program"
    return entry.probe.obstacle


async def _run_probe(bench: Bench, ledger: Ledger, entry: Entry) -> Events:
    """Run one probe. The moment that the build is found at fault, an event says so, as the run may be killed."""
    reason_to_skip = _reason_to_skip(ledger, entry)
    if reason_to_skip:
        entry.end(pb.PROBE_STATUS_SKIPPED, reason_to_skip)
        return
    fault_is_known = failed(ledger.report())
    try:
        async with aclosing(_run_trials(bench, entry)) as steps:
            async for _ in steps:
                if not fault_is_known and failed(ledger.report()):
                    fault_is_known = True
                    yield _progress(ledger, f"the probe {entry.probe.name} failed")
    except AdminKeyRefusedError as error:
        entry.end(pb.PROBE_STATUS_SKIPPED, str(error))


async def _sampler_is_lost(bench: Bench, error: Exception) -> bool:
    return isinstance(error, NoAnswerError) or not await bench.target.is_alive()


class Gate:
    """One run of the gate.

    `find_adapter` returns the adapters that the caller supplied. The model may run only on `model_thread`.
    """

    def __init__(
        self,
        request: pb.GateRequest,
        scorer: Scorer,
        *,
        find_adapter: Callable[[str], Version],
        model_thread: Executor,
    ) -> None:
        _check_request(request)
        self._request = request
        self._scorer = scorer
        self._program = scorer.program
        self._model_thread = model_thread
        self._adapters = GateAdapters(self._program, find_adapter)
        self._token_text = TokenText(self._program)
        self._head_only = request.head_only or self._program.checkpoint.head_only

    async def run(self, client: SamplerClient) -> Events:
        """Probe the sampler, and yield the progress, the report and its files.

        If a probe met an error, that is raised after them, unless the build was found at fault.
        """
        bench, ledger = await self._prepare(client)
        errors = []
        reproduction: Files | None = None
        for number, entry in enumerate(ledger.entries, start=1):
            entry.detail = "it did not finish"
            yield _progress(ledger, f"probe {number} of {len(ledger.entries)}: {entry.probe.name}")
            try:
                async with aclosing(_run_probe(bench, ledger, entry)) as events:
                    async for event in events:
                        yield event
            except Exception as error:
                _log_if_unexpected(error)
                errors.append(error)
                entry.error = describe_error(error)
                entry.end(pb.PROBE_STATUS_SKIPPED, f"error: {entry.error}")

            if entry.first_failure:
                await self._add_token_text(bench, entry)
            # The first failure is diagnosed at once, while the sampler is still there to be asked.
            if entry.first_failure and reproduction is None:
                yield _progress(ledger, f"diagnosing the probe {entry.probe.name}")
                case = await self._diagnose(bench, ledger, entry.first_failure, probe=entry.probe.name)
                reproduction = await self._reproduction(bench, case)
                if self._request.early_reproduction:
                    for chunk in to_chunks(reproduction):
                        yield pb.GateResponse(file=chunk)

            # A later probe may still find a mismatch, so an error ends the run only if the sampler hangs or is gone.
            if entry.error and await _sampler_is_lost(bench, errors[-1]):
                break

        report = ledger.report(final=True)
        yield pb.GateResponse(report=report)
        files = documents.render(report)
        if reproduction and not self._request.early_reproduction:
            files |= reproduction
        for chunk in to_chunks(files):
            yield pb.GateResponse(file=chunk)
        if errors and not failed(report):
            raise errors[0]

    async def _prepare(self, client: SamplerClient) -> tuple[Bench, Ledger]:
        """Ask the sampler what it is, and plan the probes for it."""
        started = time.monotonic()
        target = await Target.connect(client, read_adapter=self._adapters.file_parts)
        info = target.info
        if self._head_only and not info.returns_hidden_states:
            raise PreconditionError("head-only replay needs a sampler started with --enable-return-hidden-states")
        conventions = await find_conventions(target) if info.is_stock else None
        replayer = Replayer(self._program, find_adapter=self._adapters.get, scorer=self._scorer)
        bench = Bench(
            target, replayer, model_thread=self._model_thread, head_only=self._head_only, conventions=conventions
        )

        probes = await bench.compute(self._plan, info, has_admin_key=bool(client.admin_key))
        header = pb.GateReport(
            version=documents.FORMAT_VERSION,
            sampler=client.public_url,
            sglang_version=info.sglang_version,
            fingerprint=info.fingerprint.to_proto() if info.fingerprint else None,
            model=self._program.name,
            seed=self._request.seed,
            not_covered=self._not_covered(info),
        )
        ledger = Ledger(
            probes,
            header=header,
            request=self._request,
            head_only=self._head_only,
            conventions=conventions,
            started=started,
        )

        # Another model may refuse the first probe's tokens, so its verdict must not depend on an answer.
        difference = await bench.program_difference()
        if difference:
            ledger.has_wrong_fingerprint = True
            ledger.diagnosis = diagnosis.wrong_weights(probes[0].name, difference)
        return bench, ledger

    def _plan(self, info: ServerInfo, *, has_admin_key: bool) -> list[Probe]:
        request = self._request
        adapters = self._adapters.choose(info, request.adapter_digests, seed=request.seed, read_only=request.read_only)
        return plan(
            request,
            info=info,
            program=self._program,
            adapters=adapters,
            prompts=self._token_text.encode_prompts(request.prompts),
            head_only=self._head_only,
            has_admin_key=has_admin_key,
        )

    def _not_covered(self, info: ServerInfo) -> list[str]:
        """List what this kind of run leaves unchecked, whatever its probes find."""
        gaps: list[str] = []
        if self._head_only:
            gaps += HEAD_ONLY_GAPS
        if info.is_stock:
            gaps += _STOCK_GAPS
        if self._request.probes:
            gaps.append("the probes that were not asked for")
        if self._request.read_only:
            absent = [digest for digest in self._request.adapter_digests if digest not in info.loaded_digests]
            gaps += [f"the adapter {digest}, which the sampler has not loaded" for digest in absent]
        return gaps

    async def _add_token_text(self, bench: Bench, entry: Entry) -> None:
        try:
            await bench.compute(self._token_text.add_text, entry.excerpts)
        except Exception:
            _log.exception("the gate could not turn tokens into text")

    async def _diagnose(self, bench: Bench, ledger: Ledger, case: Case, *, probe: str) -> Case:
        """Put a diagnosis in the ledger, and return the smallest case that fails. An error costs only detail."""
        if ledger.has_wrong_fingerprint:
            return case
        try:
            diagnosed = await diagnosis.diagnose(bench, case, probe=probe, alternatives=self._adapters.alternatives)
        except Exception as error:
            _log_if_unexpected(error)
            ledger.diagnosis = diagnosis.provisional(probe, case, error=describe_error(error))
            return case
        ledger.diagnosis = diagnosed.diagnosis
        return diagnosed.smallest_case

    def _reproduction_files(self, case: Case) -> Files:
        line = json.dumps(case.rollout.to_json()) + "\n"
        files = {documents.REPRODUCTION: line.encode()}
        digest = case.request.adapter
        if digest:
            files[CONFIG_FILE] = self._adapters.get(digest).config(self._program.name).encode()
            files[WEIGHTS_FILE] = self._adapters.get(digest).to_bytes(self._program.name)
        return files

    async def _reproduction(self, bench: Bench, case: Case) -> Files:
        """Return the rollouts file and the adapter with which `samebits verify` shows this failure, if that works."""
        try:
            return await bench.compute(self._reproduction_files, case)
        except Exception:
            _log.exception("the gate could not make a reproduction")
            return {}
