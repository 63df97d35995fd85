"""Command-line options that several commands share."""

from typing import Annotated

import typer

Model = Annotated[str, typer.Option(metavar="NAME|DIR", help="A Hugging Face hub name, or a checkpoint folder.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
Accumulator = Annotated[str | None, typer.Option(help="fma or hopper; by default the device's own.")]
TokenBudget = Annotated[
    int | None,
    typer.Option(min=1, help="The most tokens in a micro-batch: by default 4096 on a GPU and 1024 on a CPU."),
]
KeepAdapters = Annotated[int, typer.Option(min=1, help="How many unnamed adapters to keep, by most recent use.")]
Samplers = Annotated[list[str] | None, typer.Option("--sampler", metavar="URL", help="A sampler; may be repeated.")]
SamplerKey = Annotated[str | None, typer.Option(envvar="SAMEBITS_SAMPLER_KEY", help="SGLang's --api-key.")]
SamplerAdminKey = Annotated[
    str | None, typer.Option(envvar="SAMEBITS_SAMPLER_ADMIN_KEY", help="SGLang's --admin-api-key.")
]
