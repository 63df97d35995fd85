"""The settings that both servers have. Each field is a flag, which typer checks against its annotation."""

from dataclasses import dataclass
from typing import Annotated, Literal

import typer
from typer.models import OptionInfo

from samebits.runtime import options


def _file(help_text: str) -> OptionInfo:
    """Return a flag whose value is the path of a file."""
    return typer.Option(metavar="FILE", help=help_text)


def limit(help_text: str, most: int | None = None) -> OptionInfo:
    """Return a flag whose value is a whole number from 1 to `most`."""
    return typer.Option(min=1, max=most, help=help_text)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The trainer and the parity service each extend this with flags of their own."""

    # What is served
    model: options.Model
    port: options.Port
    host: options.Host = "127.0.0.1"
    device: options.Device = "auto"
    accumulator: options.Accumulator = None
    legacy_weights: options.LegacyWeights = False
    sampler: Annotated[list[str] | None, typer.Option(metavar="URL", help="A sampler; may be repeated.")] = None
    sampler_key: options.SamplerKey = None
    sampler_admin_key: options.SamplerAdminKey = None
    token_budget: Annotated[int | None, limit("Tokens in a micro-batch: 4096 on a GPU, 1024 on a CPU.")] = None
    keep_adapters: Annotated[int, limit("An owner's unnamed adapters to keep, by most recent use.")] = 32

    # The ranks and their supervisor
    ranks: Annotated[int | None, limit("How many ranks to start here. Under torchrun, leave it out.")] = None
    hang_seconds: Annotated[int, typer.Option(min=5, help="Restart when the ranks stand still for this long.")] = 120
    max_restarts: Annotated[int, typer.Option(min=0, help="Give up after more restarts than this in an hour.")] = 10

    # Access
    tls_cert: Annotated[str | None, _file("Serve TLS with this PEM certificate chain.")] = None
    tls_key: Annotated[str | None, _file("Its private key.")] = None
    tls_client_ca: Annotated[str | None, _file("Require a client certificate from this authority.")] = None
    tokens: Annotated[str | None, _file("Require a bearer token. Each line is an owner's name and a token.")] = None
    allow_unauthenticated: options.AllowUnauthenticated = False

    # Limits on calls
    max_message_mib: Annotated[int, limit("The largest request.", most=2047)] = 256
    max_adapter_mib: Annotated[int, limit("The largest upload of an adapter, or of full weights.")] = 8192
    max_sequence_length: Annotated[int | None, limit("The longest sequence; by default the model's context.")] = None
    max_queue: Annotated[int, limit("An owner's calls that may be waiting or running.")] = 1024

    # Monitoring and stopping
    health_port: Annotated[int | None, limit("Also answer health checks here, without TLS.", most=65535)] = None
    metrics_port: Annotated[int | None, limit("Serve Prometheus metrics here.", most=65535)] = None
    log_format: Annotated[Literal["text", "json"], typer.Option(help="The form of log lines.")] = "text"
    drain_seconds: Annotated[int, typer.Option(min=0, help="How long calls may go on after SIGTERM.")] = 20
