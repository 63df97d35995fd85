"""The `samebits` command. Each service adds its own commands through the entry-point group `samebits.commands`."""

import sys
from importlib.metadata import entry_points, version
from typing import Annotated

import typer

from samebits.errors import SamebitsError
from samebits.options import Host, Model, Port
from samebits.processes import log_to_stderr
from samebits_client import ServiceError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
sampler = typer.Typer(no_args_is_help=True, help="SGLang, running the exact program.")
app.add_typer(sampler, name="sampler")


def _print_version(asked: bool) -> None:
    if asked:
        print(version("samebits"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A LoRA trainer and a parity service whose logprobs equal SGLang's bit for bit."""


@sampler.command("serve")
def serve_sampler(
    model: Model,
    port: Port = 30000,
    host: Host = "127.0.0.1",
    adapter: Annotated[list[str] | None, typer.Option(metavar="NAME=DIR", help="A PEFT adapter to load.")] = None,
    flags: Annotated[list[str] | None, typer.Argument(metavar="[-- SGLANG_FLAGS]", help="SGLang's own flags.")] = None,
) -> None:
    """Start SGLang with the plugin."""
    from samebits.sglang_plugin.launcher import serve

    raise typer.Exit(serve(model, host, port, adapter or (), flags or ()))


@app.command()
def demo(
    model: Model = "HuggingFaceTB/SmolLM2-135M-Instruct",
    steps: Annotated[int, typer.Option(min=1, help="How many RL steps to take.")] = 8,
) -> None:
    """Start all three services, and run a short RL loop that compares every logprob."""
    from samebits.cli.demo import run

    raise typer.Exit(run(model, steps))


def main() -> None:
    """Exits 2 on any error, since 1 means a mismatch."""
    log_to_stderr()
    for entry in entry_points(group="samebits.commands"):
        entry.load()(app)
    try:
        app(prog_name="samebits")
    except (SamebitsError, ServiceError, OSError) as error:
        print(f"samebits: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(2)
