"""`samebits gate`."""

import asyncio
import shlex
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from parity_service import documents, json_stream, terminal
from parity_service.gate.conclusion import exit_code
from parity_service.options import HeadOnly, OptionalModel, Parity, check_one_place, connect
from samebits import options
from samebits.errors import InvalidInputError, NotFoundError, UnavailableError
from samebits_client.adapter_files import CONFIG_FILE, WEIGHTS_FILE, from_chunks
from samebits_client.v1 import gate_pb2 as pb


def _prompt(place: str, value: Any) -> pb.Prompt:
    if isinstance(value, dict):
        value = next((value[key] for key in ("prompt_ids", "input_ids", "text", "prompt") if key in value), None)
    if isinstance(value, str) and value:
        return pb.Prompt(text=value)
    if isinstance(value, list) and all(type(token) is int and abs(token) < 2**31 for token in value):
        return pb.Prompt(token_ids=value)
    raise InvalidInputError(f'{place}: a prompt is {{"text": "..."}} or {{"prompt_ids": [...]}}')


def _here(
    request: pb.GateRequest,
    model: str,
    folders: list[Path],
    device: str,
    key: str | None,
    show: Callable[[pb.GateResponse], None],
) -> None:
    from parity_service.gate.run import Gate
    from parity_service.scorer import Scorer
    from samebits import adapters
    from samebits.kernels import select
    from samebits.program import Program
    from samebits.serving.sampler_client import SamplerClient

    client, program = (
        SamplerClient(request.sampler_url, key, request.admin_key),
        Program(model, select(device), request.head_only),
    )
    given = {adapter.digest: adapter for adapter in (adapters.read(folder, program) for folder in folders)}
    request.adapter_digests.extend(given)

    def find(digest: str) -> adapters.Version:
        if digest not in given:
            raise NotFoundError(f"the adapter {digest} was not given")
        return given[digest]

    async def run() -> None:
        # A cancelled CI job sends SIGTERM. Like Ctrl-C, it must let the gate unload its adapters.
        if task := asyncio.current_task():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        with ThreadPoolExecutor(1, "replay", select, (program.kernels.device,)) as thread:
            async for event in Gate(Scorer(program.load()), find, thread, request).run(client):
                show(event)

    try:
        asyncio.run(run())
    except asyncio.CancelledError:
        raise UnavailableError("the gate was stopped before it could judge") from None


def _file(help_text: str, *names: str) -> Any:
    return typer.Option(*names, metavar="FILE", dir_okay=False, help=help_text)


def gate(
    sampler: Annotated[str, typer.Option(metavar="URL", help="The SGLang server to judge.")],
    model: OptionalModel = None,
    parity: Parity = None,
    json: Annotated[Path | None, _file("Write the report as JSON.")] = None,
    junit: Annotated[Path | None, _file("Write the report as JUnit XML.")] = None,
    html: Annotated[Path | None, _file("Write the report as one HTML page.")] = None,
    reproduction: Annotated[Path, _file("After a mismatch, write a rollouts file that shows it.")] = Path(
        "samebits-reproduction.jsonl"
    ),
    prompts: Annotated[str | None, _file('Also probe these: JSON Lines with "text" or "prompt_ids".')] = None,
    adapter: Annotated[list[Path] | None, typer.Option(metavar="DIR", help="Also probe this PEFT adapter.")] = None,
    probe: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Run just this probe; may be repeated.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the prompts, draws and adapters.")] = 0,
    read_only: Annotated[bool, typer.Option("--read-only", help="For a live replica: only send requests.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 2 if a probe was skipped.")] = False,
    head_only: HeadOnly = False,
    min_equal: Annotated[
        float | None, typer.Option(help="For stock SGLang: the least share of equal logprobs.")
    ] = None,
    max_nats: Annotated[float | None, typer.Option(help="For stock SGLang: the largest difference.")] = None,
    max_k3: Annotated[float | None, typer.Option(help="For stock SGLang: the largest K3.")] = None,
    api_key: options.SamplerKey = None,
    admin_key: options.SamplerAdminKey = None,
    device: options.Device = "auto",
) -> None:
    """Judge a live sampler. Exits 0 for parity, 1 for a mismatch, and 2 if it could not judge."""
    check_one_place(model, parity)
    request = pb.GateRequest(
        sampler_url=sampler,
        admin_key=admin_key or "",
        seed=seed,
        read_only=read_only,
        prompts=[_prompt(*pair) for pair in json_stream.values(prompts)] if prompts else None,
        head_only=head_only,
        thresholds=pb.Thresholds(min_equal=min_equal, max_nats=max_nats, max_k3=max_k3),
        probes=probe,
        strict=strict,
    )
    outputs = {documents.JSON: json, documents.JUNIT: junit, documents.HTML: html}
    for path in filter(None, outputs.values()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # an earlier run's report must not pass for this one's
    events: list[pb.GateResponse] = []
    progress = Console(stderr=True, markup=False, highlight=False)
    with progress.status("starting") as status:

        def show(event: pb.GateResponse) -> None:
            events.append(event)
            if event.progress:
                (status.update if progress.is_terminal else progress.print)(event.progress)

        if parity:
            client = connect(parity)
            client.get_model_info()
            request.adapter_digests.extend(client.upload_adapter(folder) for folder in adapter or ())
            for event in client.gate(request):
                show(event)
        else:
            _here(request, model or "", adapter or [], device, api_key, show)

    (report,) = [event.report for event in events if event.HasField("report")]
    terminal.show(report)
    folder = reproduction.with_name(f"{reproduction.stem}-adapter")
    outputs |= {
        documents.REPRODUCTION: reproduction,
        CONFIG_FILE: folder / CONFIG_FILE,
        WEIGHTS_FILE: folder / WEIGHTS_FILE,
    }
    files = from_chunks(event.file for event in events if event.HasField("file"))
    for name, data in files.items():
        if target := outputs.get(name):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)
    if documents.REPRODUCTION in files:
        where = ["--parity", parity] if parity else ["--model", model or ""]
        flags = ["--adapter", str(folder)] * (WEIGHTS_FILE in files) + ["--head-only"] * head_only
        print("Reproduce it with:", shlex.join(["samebits", "verify", str(reproduction), *where, *flags]))
    raise typer.Exit(exit_code(report))
