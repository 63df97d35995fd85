"""A trainer's settings. Each field is a flag."""

from dataclasses import dataclass
from typing import Annotated

import typer

from samebits.errors import InvalidInputError
from samebits.serving.settings import ServerSettings, limit


@dataclass(frozen=True, kw_only=True)
class TrainerSettings(ServerSettings):
    state_dir: Annotated[str, typer.Option(metavar="DIR", help="Where checkpoints and published adapters are kept.")]
    ranks: Annotated[int, limit("How many ranks to start here. Under torchrun, leave it out.")] = 1
    teacher: Annotated[list[str] | None, typer.Option(metavar="NAME=MODEL", help="A teacher whose head to load.")] = (
        None
    )

    max_rank: Annotated[int, limit("The largest LoRA rank of a session.")] = 1024
    max_sessions: Annotated[int, limit("An owner's open sessions.")] = 256

    autosave_steps: Annotated[int, typer.Option(min=0, help="Save each session every so many steps; 0 for never.")] = 0
    hang_seconds: Annotated[int, typer.Option(min=5, help="Restart when the ranks take this long over one layer.")] = (
        120
    )
    max_restarts: Annotated[int, typer.Option(min=0, help="Give up after more restarts than this in an hour.")] = 10
    sampler_timeout: Annotated[int, limit("Move requests off a sampler that is silent for so many seconds.")] = 20

    @property
    def teachers(self) -> dict[str, str]:
        pairs = [flag.partition("=") for flag in self.teacher or ()]
        if not all(name and model for name, _, model in pairs):
            raise InvalidInputError("--teacher takes NAME=MODEL")
        return {name: model for name, _, model in pairs}
