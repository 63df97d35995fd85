"""The commands `samebits score` and `samebits verify`."""

import json
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer

from parity_service.options import HeadOnly, OptionalModel, Parity, check_where_to_replay
from parity_service.reports.text import printable
from parity_service.rollouts.files import BadLine, Record
from parity_service.rollouts.json_files import STANDARD_INPUT
from parity_service.verify.adapter_sources import AdapterSources
from parity_service.verify.backends import Backend, LocalBackend, RemoteBackend
from parity_service.verify.file_replay import Judged, replay_file
from parity_service.verify.findings import Findings
from samebits.errors import ExhaustedError, InvalidInputError, exhaustion
from samebits.runtime import options
from samebits_client import Outcome
from samebits_client.rollout_json import EDITS_FORMAT_VERSION, STEP_FIELD, TOP_LOGPROBS_FIELD, json_logprob

Rollouts = Annotated[str, typer.Argument(metavar="ROLLOUTS", help="A rollouts file, or - for standard input.")]
Adapters = Annotated[
    list[Path] | None, typer.Option(metavar="DIR", help="A PEFT adapter that the rollouts name; may be repeated.")
]
StateFolders = Annotated[
    list[Path] | None,
    typer.Option(metavar="DIR", help="A trainer's state folder to find adapters in; may be repeated."),
]


@dataclass(frozen=True, kw_only=True)
class _Flags:
    """The flags that `score` and `verify` share."""

    rollouts: str
    model: str | None
    parity: str | None
    adapters: Sequence[Path]
    state_folders: Sequence[Path]
    device: str
    accumulator: str
    legacy_weights: bool
    head_only: bool = False


def _start(flags: _Flags) -> tuple[Backend, AdapterSources]:
    """Connect to the parity service or load the model, after all that can be checked sooner."""
    check_where_to_replay(flags.model, flags.parity, legacy_weights=flags.legacy_weights)
    if flags.rollouts != STANDARD_INPUT and not Path(flags.rollouts).exists():
        raise InvalidInputError(f"cannot read {flags.rollouts}: there is no such file")
    if flags.parity:
        remote = RemoteBackend(flags.parity, accumulator=flags.accumulator, head_only=flags.head_only)
        return remote, AdapterSources(remote, flags.adapters, flags.state_folders)
    local = LocalBackend(
        flags.model or "",
        device=flags.device,
        accumulator=flags.accumulator,
        head_only=flags.head_only,
        legacy_weights=flags.legacy_weights,
    )
    sources = AdapterSources(local, flags.adapters, flags.state_folders)
    local.load()
    return local, sources


@contextmanager
def _within_memory() -> Iterator[None]:
    """Turn Python's and torch's out-of-memory errors in the block into one for the user."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if exhaustion(error) is None:
            raise
        raise ExhaustedError("there is not enough memory to replay these rollouts") from error


def _note(record: Record, text: str) -> None:
    print(f"samebits: note: {record.place}: {printable(text)}", file=sys.stderr)


def _print_scored(judged: Judged) -> None:
    """Print a line again with replay's logprobs, after notes on whatever makes them doubtful."""
    record = judged.record
    replayed = judged.replayed
    if replayed.verdict.outcome > Outcome.PARITY:
        _note(record, replayed.verdict.reason)
    if record.settings.unread and not record.settings.given:
        _note(record, f"{record.settings.unread} was not read; settings belong in sampling_params")
    line = {
        **record.fields,
        "logprobs": [json_logprob(logprob) for logprob in replayed.logprobs],
        "fingerprint": asdict(replayed.fingerprint),
        "adapter_digest": replayed.adapter_digest,
    }
    if record.rollout.sampling.edits or record.rollout.allowed_tokens:
        line["version"] = EDITS_FORMAT_VERSION
    sampled_by = (record.rollout.fingerprint, record.rollout.adapter_digest)
    if sampled_by != (replayed.fingerprint, replayed.adapter_digest):  # then these describe other weights
        line.pop(STEP_FIELD, None)
        line.pop(TOP_LOGPROBS_FIELD, None)
    print(json.dumps(line))


def score(
    rollouts: Rollouts,
    *,
    model: OptionalModel = None,
    parity: Parity = None,
    adapter: Adapters = None,
    state_dir: StateFolders = None,
    device: options.Device = "auto",
    accumulator: options.Accumulator = None,
    legacy_weights: options.LegacyWeights = False,
) -> None:
    """Write the rollouts again, with replayed logprobs and with the fingerprint and adapter that gave them."""
    flags = _Flags(
        rollouts=rollouts,
        model=model,
        parity=parity,
        adapters=adapter or (),
        state_folders=state_dir or (),
        device=device,
        accumulator=accumulator or "",
        legacy_weights=legacy_weights,
    )
    with _within_memory():
        backend, sources = _start(flags)
        for result in replay_file(backend, rollouts, with_logprobs=False, choose_adapter=sources.choose_to_score):
            if isinstance(result, BadLine):
                raise result.error
            _print_scored(result)


def _verify_file(path: str, backend: Backend, sources: AdapterSources) -> Findings:
    """Judge a file's rollouts. Once one is judged, no error or signal loses what was found."""
    findings = Findings(only_adapter=sources.only_adapter)
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a CI job that is out of time gets its report too
        with _within_memory():
            for result in replay_file(backend, path, with_logprobs=True, choose_adapter=sources.choose_to_verify):
                findings.add(result)
    except KeyboardInterrupt:
        findings.stop("a signal ended the command")
    except Exception as error:
        if not findings.rollouts:
            raise
        findings.stop(str(error) or repr(error))
    return findings


def verify(
    rollouts: Rollouts,
    *,
    model: OptionalModel = None,
    parity: Parity = None,
    adapter: Adapters = None,
    state_dir: StateFolders = None,
    device: options.Device = "auto",
    accumulator: options.Accumulator = None,
    legacy_weights: options.LegacyWeights = False,
    head_only: HeadOnly = False,
) -> None:
    """Compare rollouts with their replay. Exits 0 for parity, 1 for a mismatch, and 2 if it could not judge."""
    flags = _Flags(
        rollouts=rollouts,
        model=model,
        parity=parity,
        adapters=adapter or (),
        state_folders=state_dir or (),
        device=device,
        accumulator=accumulator or "",
        legacy_weights=legacy_weights,
        head_only=head_only,
    )
    with _within_memory():
        backend, sources = _start(flags)
    findings = _verify_file(rollouts, backend, sources)
    for message in findings.errors():
        print(f"samebits: {message}", file=sys.stderr)
    print(findings.describe(), flush=True)
    raise typer.Exit(findings.verdict().outcome.exit_code)
