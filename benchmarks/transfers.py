"""The time and the extra host memory of moving a version between the servers, at one size and at ten times that.

It runs on CPUs, with random weights. A process's extra memory is its peak of anonymous memory during a call, less what
it had before. The pages of memory-mapped files do not count, since the machine takes them back when it needs room.
"""

import os
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import psutil
from common import elapsed_seconds, status_kib
from layouts import ENVIRONMENT, MODEL

from samebits.testing.stack import Server, Stack, wait_for
from samebits.testing.synthetic import write_checkpoint
from samebits_client import ParityClient, ServiceClient, TrainingClient

LAYERS = (2, 20)
LORA_RANK = 1024
_POLL_SECONDS = 0.005


def pids_of(server: Server) -> list[int]:
    top = psutil.Process(server.child.process.pid)
    return [process.pid for process in (top, *top.children(recursive=True))]


def cost_of(call: Callable[[], object], pids: Mapping[str, Sequence[int]]) -> str:
    """Make a call. Return the table's cells: its seconds, and the most extra MiB in any process of each server."""
    before = {pid: status_kib(pid, "RssAnon") for own in pids.values() for pid in own}
    peaks = dict(before)
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_POLL_SECONDS):
            for pid in peaks:
                peaks[pid] = max(peaks[pid], status_kib(pid, "RssAnon"))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        seconds = elapsed_seconds(call)
    finally:
        ended.set()
        watcher.join()
    extras = [max(peaks[pid] - before[pid] for pid in own) // 1024 for own in pids.values()]
    return " | ".join([f"{seconds:.1f}", *(f"{mib:,}" for mib in extras)])


def measure(
    kind: str, session: TrainingClient, *, parity: ParityClient, pids: Mapping[str, Sequence[int]], folder: Path
) -> None:
    """Publish a session's weights, download them and upload them. Print a row for each."""
    published = []
    uploaded = []
    costs = {
        "Publish": cost_of(lambda: published.append(session.save_weights_and_get_sampling_client()), pids),
        "Download": cost_of(partial(published[0].download, folder), pids),
        "Upload": cost_of(lambda: uploaded.append(parity.upload_adapter(folder)), pids),
    }
    assert uploaded == [published[0].adapter_digest]
    mib = sum(file.stat().st_size for file in folder.iterdir()) // 2**20
    for call, cost in costs.items():
        print(f"| {kind} | {mib:,} | {call} | {cost} |", flush=True)
    session.close()
    shutil.rmtree(folder)


def measure_model(layers: int) -> None:
    with Stack() as stack:
        model = write_checkpoint(stack.folder / "model", {**MODEL, "num_hidden_layers": layers, "vocab_size": 1000})
        sglang_flags = ["--device", "cpu", "--tp-size", 2, "--skip-tokenizer-init", "--max-total-tokens", 2048]
        sglang_flags += ["--max-lora-rank", LORA_RANK]
        sampler = stack.start("sampler", model, "--", *sglang_flags, env=ENVIRONMENT)
        trainer = stack.start("trainer", model, "--device", "cpu", "--pp", 2, "--sampler", sampler.url, env=ENVIRONMENT)
        parity = stack.start("parity", model, "--device", "cpu", env=ENVIRONMENT)
        wait_for(sampler, trainer, parity)

        pids = {server.name: pids_of(server) for server in (trainer, sampler, parity)} | {"client": [os.getpid()]}
        service = ServiceClient(trainer.address)
        others = {"parity": ParityClient(parity.address), "pids": pids, "folder": stack.folder / "download"}
        measure("LoRA", service.create_lora_training_client(rank=LORA_RANK), **others)
        measure("Full weights", service.create_full_training_client(components=["all"]), **others)


def main() -> None:
    print("| Version | MiB | Call | Seconds | Trainer, extra MiB | Sampler | Parity service | Client |")
    print("|---|---|---|---|---|---|---|---|")
    for layers in LAYERS:
        measure_model(layers)


if __name__ == "__main__":
    main()
