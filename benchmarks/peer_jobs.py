"""What the trainer's peer is asked to time. It runs after our servers have stopped, alone on the device."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from common import peak_gib

PEERS = {  # the variants of peer_trainer.py, and their names in the table
    "compile": "with torch.compile and Liger's loss",
    "both": "with torch.compile and Liger's loss and MLPs",
    "liger": "with Liger",
    "plain": "transformers + PEFT",
}


@dataclass(frozen=True, kw_only=True)
class Job:
    """Forward and backward passes over so many sequences of one length."""

    sequences: int
    length: int
    prompt_length: int = 0  # Their first tokens get no loss, and so need no logits.
    with_optimizer: bool = False  # an AdamW step follows
    recomputes: bool = False  # with gradient checkpointing


class Cost(NamedTuple):
    seconds: float
    peak_gib: float


class Comparison(NamedTuple):
    """A job, and the function that prints our result beside the fastest peer's, given that peer's name and cost."""

    job: Job
    report: Callable[[str, Cost], None]


def run_peer(model: Path, variant: str, jobs: Sequence[Job]) -> list[Cost]:
    """Return the cost of each job, as far as the peer gets. It may run out of memory."""
    command = [sys.executable, Path(__file__).with_name("peer_trainer.py"), model, variant]
    costs = []
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", **os.environ}  # as our trainer's ranks have
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for job in jobs:
            print(json.dumps(asdict(job)), file=process.stdin, flush=True)
            printed_seconds = process.stdout.readline()
            if not printed_seconds:
                print(f"The peer '{variant}' failed at {job}.")
                break
            costs.append(Cost(float(printed_seconds), peak_gib(process.pid)))
    return costs


def compare(model: Path, variants: Sequence[str], comparisons: Sequence[Comparison]) -> None:
    """Run every variant on every job, and report each job against the variant that was fastest at it."""
    if not comparisons:
        return
    jobs = [comparison.job for comparison in comparisons]
    costs_by_peer = {PEERS[variant]: run_peer(model, variant, jobs) for variant in variants}
    for index, comparison in enumerate(comparisons):
        costs = {peer: costs[index] for peer, costs in costs_by_peer.items() if index < len(costs)}
        if costs:
            fastest = min(costs, key=lambda peer: costs[peer].seconds)
            comparison.report(fastest, costs[fastest])
