"""`samebits parity serve`, `samebits score` and `samebits verify`."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from parity_service import report, rollout_files
from parity_service.rollout_files import Record
from samebits import options
from samebits.errors import InvalidInputError
from samebits.processes import exit_on_signals
from samebits_client import Outcome, ParityClient, Replayed, Rollout, Verdict
from samebits_client.rollouts import json_logprob

Rollouts = Annotated[str, typer.Argument(metavar="ROLLOUTS", help="A rollouts file, or - for standard input.")]
OptionalModel = Annotated[str | None, typer.Option("--model", metavar="NAME|DIR", help="Replay here, with this model.")]
Parity = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Replay on this parity service.")]
AdapterFolder = Annotated[Path | None, typer.Option(metavar="DIR", help="The PEFT adapter; by default the base model.")]

_Replay = tuple[Callable[[Sequence[Rollout]], Sequence[Replayed]], int, int]  # with the vocabulary and the context


def serve(
    model: options.Model,
    port: options.Port = 50052,
    host: options.Host = "127.0.0.1",
    samplers: options.Samplers = None,
    token_budget: options.TokenBudget = None,
    keep_adapters: options.KeepAdapters = 32,
    device: options.Device = "auto",
    accumulator: options.Accumulator = None,
) -> None:
    """Start the parity service."""
    from parity_service.service import run
    from samebits.kernels import select
    from samebits.program import Program
    from samebits.serving.server import check_port

    check_port(host, port)
    exit_on_signals()
    run(Program(model, select(device, accumulator)).load(), host, port, token_budget, keep_adapters)


def _local(model: str, folder: Path | None, device: str, accumulator: str) -> _Replay:
    from parity_service.replay import Replayer
    from samebits import adapters
    from samebits.kernels import select
    from samebits.program import Program

    program = Program(model, select(device, accumulator or None))
    given = [adapters.read(folder, program)] if folder else []
    replayer, digest = Replayer(program.load(), lambda _: given[0]), given[0].digest if given else ""
    return (
        lambda rollouts: replayer.replay(rollouts, digest, accumulator),
        program.model.vocabulary,
        program.model.context_length,
    )


def _remote(address: str, folder: Path | None, accumulator: str) -> _Replay:
    client = ParityClient(address, retry_seconds=5)
    info, digest = client.get_model_info(), client.upload_adapter(folder) if folder else ""
    return (
        lambda rollouts: client.replay(rollouts, digest, accumulator).result().rollouts,
        info.vocabulary_size,
        info.context_length,
    )


def _replayed(
    path: str,
    with_logprobs: bool,
    model: str | None,
    parity: str | None,
    adapter: Path | None,
    device: str,
    accumulator: str | None,
) -> Iterator[tuple[Record, Replayed]]:
    if (model is None) == (parity is None):
        raise InvalidInputError("give either --model or --parity")
    if path != "-" and not Path(path).exists():
        raise InvalidInputError(f"cannot read {path}: there is no such file")
    replay, *limits = (
        _remote(parity, adapter, accumulator or "")
        if parity
        else _local(model or "", adapter, device, accumulator or "")
    )
    for chunk in rollout_files.read(path, with_logprobs, *limits):
        yield from zip(chunk, replay([record.rollout for record in chunk]), strict=True)


def score(
    rollouts: Rollouts,
    model: OptionalModel = None,
    parity: Parity = None,
    adapter: AdapterFolder = None,
    device: options.Device = "auto",
    accumulator: options.Accumulator = None,
) -> None:
    """Write the rollouts again, with replayed logprobs and with the fingerprint and adapter that gave them."""
    for record, replayed in _replayed(rollouts, False, model, parity, adapter, device, accumulator):
        if replayed.verdict.outcome > Outcome.PARITY:
            print(f"samebits: note: {record.place}: {replayed.verdict.reason}", file=sys.stderr)
        ours = {"fingerprint": asdict(replayed.fingerprint), "adapter_digest": replayed.adapter_digest}
        print(json.dumps({**record.fields, "logprobs": list(map(json_logprob, replayed.logprobs)), **ours}))


def verify(
    rollouts: Rollouts,
    model: OptionalModel = None,
    parity: Parity = None,
    adapter: AdapterFolder = None,
    device: options.Device = "auto",
    accumulator: options.Accumulator = None,
) -> None:
    """Compare rollouts with their replay. Exits 0 for parity, 1 for a mismatch, and 2 if it could not judge."""
    verdict, place = Verdict(), ""
    for record, replayed in _replayed(rollouts, True, model, parity, adapter, device, accumulator):
        verdict += replayed.verdict
        place = place or (record.place if verdict.first_difference else "")
    print(report.describe(verdict if verdict.rollouts else replace(verdict, reason="the file holds no rollout"), place))
    raise typer.Exit(verdict.outcome.exit_code)


def register(app: typer.Typer) -> None:
    parity = typer.Typer(no_args_is_help=True, help="The parity service.")
    parity.command()(serve)
    app.add_typer(parity, name="parity")
    app.command()(score)
    app.command()(verify)
