"""Options that `score`, `verify` and `gate` share."""

from typing import Annotated

import typer

from samebits.errors import InvalidInputError

OptionalModel = Annotated[str | None, typer.Option("--model", metavar="NAME|DIR", help="Replay here, with this model.")]
Parity = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Replay on this parity service.")]
HeadOnly = Annotated[bool, typer.Option("--head-only", help="Load only the LM head, and replay from hidden states.")]


def check_one_place(model: str | None, parity: str | None) -> None:
    if bool(model) == bool(parity):
        raise InvalidInputError("give either --model or --parity")
