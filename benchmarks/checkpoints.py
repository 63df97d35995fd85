"""The time and the extra host memory of saving and loading a checkpoint, at one size and at ten times that.

It runs on CPUs, with random weights. A rank's extra memory is its peak during the call, less what it holds afterwards.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from common import elapsed_seconds, status_kib
from layouts import ENVIRONMENT, MODEL

from samebits.testing.stack import Server, Stack, wait_for
from samebits.testing.synthetic import write_checkpoint
from samebits_client import ServiceClient

SHALLOW_MODEL = {**MODEL, "num_hidden_layers": 8, "vocab_size": 1000}
LORA_RANKS = (64, 640)
LAYOUTS = ("--ranks 1", "--ranks 2", "--pp 2")
_RESET_PEAK = "5"  # what /proc/PID/clear_refs takes to begin VmHWM anew


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # of all ranks together
    extra_mib: int  # the most of any rank

    def __str__(self) -> str:
        return f"{self.seconds:.1f} | {self.cpu_seconds:.1f} | {self.extra_mib:,}"


def cost_of(call: Callable[[], object], server: Server) -> Cost:
    """Make a call, and watch the server's ranks meanwhile."""
    ranks = server.workers

    def cpu_seconds() -> float:
        return sum(rank.cpu_times().user + rank.cpu_times().system for rank in ranks)

    for rank in ranks:
        Path(f"/proc/{rank.pid}/clear_refs").write_text(_RESET_PEAK)
    cpu_seconds_before = cpu_seconds()
    seconds = elapsed_seconds(call)
    extra_kib = max(status_kib(rank.pid, "VmHWM") - status_kib(rank.pid, "VmRSS") for rank in ranks)
    return Cost(seconds, cpu_seconds=cpu_seconds() - cpu_seconds_before, extra_mib=extra_kib // 1024)


def measure(server: Server, flags: str, lora_rank: int) -> None:
    """Save a new session, load it into another, and print the table's row."""
    service = ServiceClient(server.address)
    session = service.create_lora_training_client(rank=lora_rank)
    saving = cost_of(lambda: session.save_state("measured").result(), server)
    (checkpoint,) = service.list_checkpoints(session.session_id)
    session.close()

    loaded = []
    loading = cost_of(
        lambda: loaded.append(service.create_training_client_from_state_with_optimizer(checkpoint.path)), server
    )
    loaded[0].close()

    files = list(server.log.parent.glob("state/checkpoints/*/weights/*/*.safetensors"))
    state_mib = sum(file.stat().st_size for file in files) // 2**20
    service.delete_checkpoint(checkpoint.path)
    print(f"| `{flags}` | {state_mib:,} | {len(files)} | {saving} | {loading} |", flush=True)


def main() -> None:
    print("| Flags | State, MiB | Shards | Save, s | CPU s | Extra MiB | Load, s | CPU s | Extra MiB |")
    print("|---|---|---|---|---|---|---|---|---|")
    with Stack() as models:
        model = write_checkpoint(models.folder / "model", SHALLOW_MODEL)
        for flags in LAYOUTS:
            with Stack() as stack:
                server = stack.start("trainer", model, "--device", "cpu", *flags.split(), env=ENVIRONMENT)
                wait_for(server)
                for lora_rank in LORA_RANKS:
                    measure(server, flags, lora_rank)


if __name__ == "__main__":
    main()
