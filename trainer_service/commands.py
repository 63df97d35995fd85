"""`samebits trainer serve`."""

import os
from typing import Annotated

import typer

from samebits import options
from samebits.errors import InvalidInputError
from trainer_service.settings import FrontSettings, RankSettings


def _teachers(flags: list[str]) -> dict[str, str]:
    pairs = [flag.partition("=") for flag in flags]
    if not all(name and model for name, _, model in pairs):
        raise InvalidInputError("--teacher takes NAME=MODEL")
    return {name: model for name, _, model in pairs}


def serve(
    model: options.Model,
    state_dir: Annotated[str, typer.Option(metavar="DIR", help="Where checkpoints and published adapters are kept.")],
    port: options.Port = 50051,
    host: options.Host = "127.0.0.1",
    samplers: options.Samplers = None,
    ranks: Annotated[int, typer.Option(min=1, help="How many ranks to start here. Under torchrun, leave it out.")] = 1,
    teacher: Annotated[
        list[str] | None, typer.Option(metavar="NAME=MODEL", help="A teacher whose LM head to load.")
    ] = None,
    token_budget: options.TokenBudget = None,
    keep_adapters: options.KeepAdapters = 32,
    device: options.Device = "auto",
    accumulator: options.Accumulator = None,
    sampler_key: options.SamplerKey = None,
    sampler_admin_key: options.SamplerAdminKey = None,
) -> None:
    """Start the trainer service."""
    # Ranks on one machine share out its cores. Both libraries read this when they are imported.
    share = max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
    for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ.setdefault(name, str(share))
    from trainer_service.launch import run

    front = FrontSettings(
        host, port, state_dir, samplers or [], sampler_key, sampler_admin_key, token_budget, keep_adapters
    )
    run(RankSettings(model, device, accumulator, _teachers(teacher or [])), front, ranks)


def register(app: typer.Typer) -> None:
    trainer = typer.Typer(no_args_is_help=True, help="The trainer service.")
    trainer.command()(serve)
    app.add_typer(trainer, name="trainer")
