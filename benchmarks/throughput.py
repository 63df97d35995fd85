"""Training and sampling throughput through the real services, beside the peers in the same run, with parity asserted.

On a GPU the model has a published geometry and random weights. On a CPU it is SmolLM2-135M.
"""

import argparse
import importlib.util
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import geometries
import peer_jobs
import rl_step
import sampling
import torch
import training
from common import HAS_GPU, TOKEN_BUDGET
from peer_jobs import Comparison

from samebits.runtime.hub import model_folder
from samebits.sglang_plugin.launcher import environment
from samebits.testing.stack import Server, Stack, wait_for
from samebits.testing.synthetic import meta_model
from samebits_client import ServiceClient

PARTS_APART = ["long-training", "growth"]
PARTS = ["start", "gate", "training", "publish", "replay", *rl_step.SHAPES, *sampling.PARTS, *PARTS_APART]
PARTS_WITHOUT_A_SAMPLER = {"start", "training"}
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sglang_flags() -> list[object]:
    """Return the flags that our sampler and the stock one both get."""
    flags = ["--skip-tokenizer-init", "--max-total-tokens", 140_000 if HAS_GPU else 8192]
    if HAS_GPU:
        flags += ["--mem-fraction-static", 0.95, "--max-running-requests", 256, "--max-mamba-cache-size", 1300]
        flags += ["--cuda-graph-bs-decode", *sorted({*sampling.BATCHES, *sampling.LONG_CONTEXTS.values()})]
    return flags


def start_trainer(stack: Stack, model: Path, sampler: Server | None, *, cold: bool = False) -> Server:
    """A `cold` trainer finds none of Triton's kernels on disk, as on a new machine."""
    sampler_flags = ["--sampler", sampler.url] if sampler else []
    env = {"TRITON_CACHE_DIR": str(stack.folder / "triton")} if cold else None
    return stack.start("trainer", model, *sampler_flags, "--token-budget", TOKEN_BUDGET, env=env)


def start_stock_sglang(stack: Stack, model: Path) -> Server | None:
    """Start the sampler's peer and wait for it. Return None for a model that it cannot run."""
    if meta_model(model).cache_widths:  # for MLA and compressed attention, SGLang needs its compiled kernels
        return None
    command = [str(Path(__file__).with_name("stock_sglang.py"))]
    stock = stack.start("sampler", model, "--", *sglang_flags(), env=environment(str(stack.folder)), command=command)
    wait_for(stock)
    notes = [line for line in stock.log.read_text().splitlines() if line.startswith("This stock SGLang")]
    print(*notes, sep="\n")
    return stock


def time_gate(sampler: Server, model: Path) -> None:
    """Time the default gate twice. On a GPU, the first run compiles kernels on both sides."""
    command = [sys.executable, "-m", "samebits.cli", "gate", "--sampler", sampler.url, "--model", model]
    for run in ("first", "second"):
        start = time.perf_counter()
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        seconds = time.perf_counter() - start
        verdict = output.splitlines()[-1]
        print(f"the default gate, {run} run, with loading the model: {seconds:.0f} s; {verdict}")


def measure_sampling(
    parts: Sequence[str], *, stack: Stack, model: Path, trainer: Server, sampler: Server, stock: Server | None
) -> None:
    """Run the chosen sampling parts, and then check our rollouts with the trainer."""
    service = ServiceClient(trainer.address)
    adapter_count = sampling.ADAPTERS if "adapters" in parts else 1
    digests = sampling.load_adapters(adapter_count, stack=stack, model=model, service=service, sampler=sampler)
    ours = sampling.Sampler(sampler, digests[:1])
    mixed = sampling.Sampler(sampler, digests)
    peer = sampling.Sampler(stock) if stock else sampling.BandwidthLimit(model)
    if "decode" in parts:
        sampling.compare_decode(ours, peer)
    if "adapters" in parts:
        sampling.compare_adapters(mixed, single=ours)
    if "long" in parts:
        sampling.compare_long_contexts(ours, peer)
    sampling.assert_parity(service, [*ours.rollouts, *mixed.rollouts])


def measure_together(model: Path, parts: Sequence[str]) -> list[Comparison]:
    """Run the parts that share one set of servers. Return what remains to be compared with the trainer's peer."""
    comparisons = []
    with Stack() as stack:
        needs_sampler = not PARTS_WITHOUT_A_SAMPLER.issuperset(parts)
        has_sampling_part = any(part in sampling.PARTS for part in parts)
        step_shapes = [shape for part, shape in rl_step.SHAPES.items() if part in parts]
        sampler = stack.start("sampler", model, "--", *sglang_flags()) if needs_sampler else None
        trainer = start_trainer(stack, model, sampler, cold="start" in parts)
        stock = start_stock_sglang(stack, model) if has_sampling_part or step_shapes else None
        our_servers = [sampler, trainer] if sampler else [trainer]
        wait_for(*our_servers)

        if "start" in parts:
            training.measure_first_call(trainer)
        if "gate" in parts:
            time_gate(sampler, model)
        if "training" in parts:
            comparisons.append(training.measure_call(trainer))
        if "publish" in parts:
            training.measure_publishing(trainer)
        if "replay" in parts:
            training.measure_routing_replay(trainer)
        if stock:
            comparisons += [rl_step.measure(trainer, sampling.Sampler(stock), shape) for shape in step_shapes]
        if has_sampling_part:
            measure_sampling(parts, stack=stack, model=model, trainer=trainer, sampler=sampler, stock=stock)
    return comparisons


def measure_apart(model: Path, parts: Sequence[str]) -> list[Comparison]:
    """Run the parts that measure a peak of memory. A peak never falls, so each gets a trainer of its own."""
    with Stack() as stack:
        trainers = {part: start_trainer(stack, model, sampler=None) for part in parts}
        wait_for(*trainers.values())
        comparisons = []
        if "long-training" in parts:
            trainer = trainers["long-training"]
            comparisons = [training.measure_long_sequence(trainer, length) for length in training.LONG_LENGTHS]
            trainer.child.stop()  # which frees its memory
        if "growth" in parts:
            training.measure_growth(trainers["growth"])
        return comparisons


def measure(model: Path, parts: Sequence[str]) -> list[Comparison]:
    """Run the chosen parts. Return what remains to be compared with the trainer's peer."""
    shared_parts = [part for part in parts if part not in PARTS_APART]
    comparisons = measure_together(model, shared_parts) if shared_parts else []
    return comparisons + measure_apart(model, [part for part in parts if part in PARTS_APART])


def parse_arguments() -> argparse.Namespace:
    has_liger = HAS_GPU and importlib.util.find_spec("liger_kernel") is not None
    default_peers = list(peer_jobs.PEERS) if has_liger else ["plain"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--peers", nargs="*", choices=peer_jobs.PEERS, default=default_peers, help="the trainer's peers"
    )
    parser.add_argument("--model", help="a model's name or folder, in place of the default one")
    parser.add_argument("--geometry", choices=geometries.GEOMETRIES, default="qwen3-8b", help="on a GPU")
    parser.add_argument("--layers", type=int, help="fewer than the geometry's, so that three servers fit one GPU")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = torch.cuda.get_device_name() if HAS_GPU else f"{torch.get_num_threads()} {platform.machine()} cores"
    print(device, "torch", torch.__version__)
    with Stack() as stack:
        if HAS_GPU and not arguments.model:
            model = geometries.write(stack.folder / "model", arguments.geometry, layers=arguments.layers)
        else:
            model = model_folder(arguments.model or CPU_MODEL)
        torch.cuda.empty_cache()
        print("| Work | samebits | Peer | Ratio |\n|---|---|---|---|")
        comparisons = measure(model, arguments.parts)
        peer_jobs.compare(model, arguments.peers, comparisons)


if __name__ == "__main__":
    main()
