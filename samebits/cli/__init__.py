"""The `samebits` command.

The library may not import the services, so each adds its own commands through the entry-point group
`samebits.commands`. A command imports what it needs only when it runs, which keeps `--help` quick.
"""

import os
import sys
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Annotated

import typer

from samebits.errors import InvalidInputError, reported
from samebits.runtime.logs import log_to_stderr
from samebits.runtime.options import (
    AllowUnauthenticated,
    Host,
    LegacyWeights,
    Model,
    Port,
    SamplerAdminKey,
    SamplerKey,
    add_serve,
)
from samebits_client import ServiceClient, ServiceError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
sampler = typer.Typer(no_args_is_help=True, help="SGLang, running the exact program.")
app.add_typer(sampler, name="sampler")


def _print_version(*, asked: bool) -> None:
    if asked:
        print(version("samebits"))
        raise typer.Exit


_VersionFlag = Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")]
_Adapters = Annotated[list[str] | None, typer.Option(metavar="NAME=DIR", help="A PEFT adapter to load.")]
_SglangFlags = Annotated[list[str] | None, typer.Argument(metavar="[-- SGLANG_FLAGS]", help="SGLang's own flags.")]


@app.callback()
def _root(*, _version: _VersionFlag = False) -> None:
    """A LoRA trainer and a parity service whose logprobs equal SGLang's bit for bit."""


def serve_sampler(
    model: Model,
    port: Port = 30000,
    host: Host = "127.0.0.1",
    adapter: _Adapters = None,
    flags: _SglangFlags = None,
    api_key: SamplerKey = None,
    admin_key: SamplerAdminKey = None,
    *,
    allow_unauthenticated: AllowUnauthenticated = False,
    legacy_weights: LegacyWeights = False,
) -> None:
    """Start SGLang with the plugin."""
    from samebits.sglang_plugin.launcher import serve

    exit_code = serve(
        model=model,
        host=host,
        port=port,
        adapters=adapter or (),
        flags=flags or (),
        keys=(api_key, admin_key),
        allow_unauthenticated=allow_unauthenticated,
        legacy_weights=legacy_weights,
    )
    raise typer.Exit(exit_code)


add_serve(sampler, serve_sampler)


@app.command("setup")
def run_setup() -> None:
    """Fetch the parts of SGLang that the plugin needs, beside this environment."""
    from samebits.sglang_plugin.setup import install

    print(f"SGLang is ready, in {install()}")


@app.command("doctor")
def run_doctor() -> None:
    """Report versions, devices and what is missing. Exits 1 if something is."""
    from samebits.cli.doctor import run

    raise typer.Exit(run())


@app.command("demo")
def run_demo(
    model: Model = "HuggingFaceTB/SmolLM2-135M-Instruct",
    steps: Annotated[int, typer.Option(min=1, help="How many RL steps to take.")] = 8,
) -> None:
    """Start all three services, and run a short RL loop that compares every logprob."""
    from samebits.sglang_plugin.setup import install

    python = install("peft")
    if python != sys.executable:
        # PEFT is in the second environment, with SGLang, so the demo starts again there.
        os.execv(python, [python, "-P", "-m", "samebits.cli", "demo", f"--model={model}", f"--steps={steps}"])

    from samebits.cli.demo import run

    raise typer.Exit(run(model, steps))


@app.command("download-model")
def run_download_model(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    trainer: Annotated[str, typer.Option(metavar="HOST:PORT", help="The trainer.")] = "127.0.0.1:50051",
    export: Annotated[str | None, typer.Option(metavar="PATH", help="A named export's samebits:// path.")] = None,
    adapter_digest: Annotated[str | None, typer.Option(help="An adapter's digest, or that of full weights.")] = None,
    max_shard_bytes: Annotated[int | None, typer.Option(min=1, help="The size of a file; by default 5 GB.")] = None,
) -> None:
    """Write a trained policy as a Hugging Face checkpoint. LoRA is merged in, which rounds."""
    if bool(export) == bool(adapter_digest):
        raise InvalidInputError("give either --export or --adapter-digest")
    try:
        service = ServiceClient(trainer, retry_seconds=5)
    except ValueError as error:
        raise InvalidInputError(f"the SAMEBITS_CLIENT_ variables: {error}") from error
    with service:
        policy = service.create_sampling_client(model_path=export or None, adapter_digest=adapter_digest or "")
        print(f"The model is in {policy.download_model(folder, max_shard_bytes=max_shard_bytes)}")


def main() -> None:
    """Run the command line. An error that the user can mend is printed without a traceback."""
    log_to_stderr()
    for entry_point in entry_points(group="samebits.commands"):
        register_commands = entry_point.load()
        register_commands(app)
    with reported(ServiceError):
        app(prog_name="samebits")
