"""What the parts of throughput.py share."""

import random
import subprocess
from pathlib import Path

import torch

GPU = torch.cuda.is_available()
NOISE = random.Random(0)


def random_tokens(count: int) -> list[int]:
    return [NOISE.randrange(10, 49000) for _ in range(count)]


def report(work: str, ours: float, peer: str, theirs: float, unit: str = "tokens/s") -> None:
    digits = 0 if ours > 100 else 1
    print(f"| {work} | {ours:,.{digits}f} {unit} | {peer}: {theirs:,.{digits}f} | {ours / theirs:.2f} |", flush=True)


def peak_gib(pid: int) -> float:
    """On a GPU, all that the process holds, as torch's allocator keeps its peak. On a CPU, the peak resident size."""
    if not GPU:
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return int(used[str(pid)]) / 1024 if str(pid) in used else float("nan")
