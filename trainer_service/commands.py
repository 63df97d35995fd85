"""`samebits trainer serve`."""

import os

import typer

from samebits import options
from samebits.logs import log_to_stderr
from trainer_service.settings import TrainerSettings
from trainer_service.supervisor import supervise


def serve(settings: TrainerSettings) -> None:
    """Start the trainer service."""
    log_to_stderr(settings.log_format)
    # Ranks on one machine share out its cores. Both libraries read this when they are imported.
    share = max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", settings.ranks)))
    for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ.setdefault(name, str(share))
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        raise typer.Exit(supervise(settings))
    from trainer_service.launch import run

    run(settings, "env://", None)


def register(app: typer.Typer) -> None:
    trainer = typer.Typer(no_args_is_help=True, help="The trainer service.")
    options.add_serve(trainer, serve, port=50051)
    app.add_typer(trainer, name="trainer")
