"""Training and sampling throughput through the real services, beside the peers in the same run, with parity asserted.

On a GPU the model has Qwen3-8B's geometry and random weights. On a CPU it is SmolLM2-135M.
"""

import argparse
import asyncio
import importlib.util
import platform
import random
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import httpx
import torch
from peer_trainer import RANK, SEQUENCES, median_seconds

from samebits.hub import model_folder
from samebits.serving.sampler_client import SamplerClient, parse_answer
from samebits.sglang_plugin.launcher import environment
from samebits.stack import Server, Stack, wait_for
from samebits.synthetic import QWEN3_8B, write_adapter, write_checkpoint
from samebits_client import AdamParams, Datum, ModelInput, Rollout, ServiceClient

HERE = Path(__file__).parent
GPU = torch.cuda.is_available()
LENGTH, BATCHES, STEPS = (2048, (1, 64), 256) if GPU else (256, (1, 8), 48)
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


class Sampler:
    """Requests as any SGLang client makes them. The plugin's answers are kept, to be checked."""

    def __init__(self, server: Server) -> None:
        self.url, self.rollouts = server.url, []

    def seconds(
        self, prompts: Sequence[list[int]], steps: int, adapters: Sequence[str] = (), **settings: float
    ) -> float:
        body = {"input_ids": prompts, "return_logprob": True}
        body["sampling_params"] = {"max_new_tokens": steps, "ignore_eos": True, **settings}
        if adapters:
            body["lora_path"] = [adapters[i % len(adapters)] for i in range(len(prompts))]
        start = time.perf_counter()
        response = httpx.post(f"{self.url}/generate", json=body, timeout=600).raise_for_status()
        elapsed, answer = time.perf_counter() - start, response.json()[-1]
        if "samebits" in answer["meta_info"] and len(prompts[-1]) <= LENGTH:
            self.rollouts.append(parse_answer(prompts[-1], answer).rollout)
        return elapsed

    def decode(self, batch: int, context: int = 128, adapters: Sequence[str] = (), **settings: float) -> float:
        """A long run less a short one, on cached prompts, so that only decode steps are left."""
        prompts = [random_tokens(context) for _ in range(batch)]
        short = min(self.seconds(prompts, 8, adapters, **settings) for _ in range(3))
        return batch * STEPS / (self.seconds(prompts, 8 + STEPS, adapters, **settings) - short)

    def prefill(self, length: int) -> float:
        return length / min(self.seconds([random_tokens(length)], 1) for _ in range(4))


def assert_parity(service: ServiceClient, rollouts: Sequence[Rollout]) -> None:
    for digest in {rollout.adapter_digest for rollout in rollouts}:
        session = service.create_lora_training_client(adapter_digest=digest or None)
        data = [rollout.to_datum() for rollout in rollouts if rollout.adapter_digest == digest]
        metrics = session.forward(data, "cross_entropy").result().metrics
        assert metrics["sampled_tokens:sum"] > 0 and metrics["differing_tokens:sum"] == 0, metrics
        session.close()
    print(f"parity: all {sum(len(rollout.tokens) for rollout in rollouts)} checked logprobs were equal")


def training(trainer: Server) -> tuple[float, float]:
    session = ServiceClient(trainer.address).create_lora_training_client(rank=RANK, train_unembed=False)
    sequences = [random_tokens(LENGTH + 1) for _ in range(SEQUENCES)]
    data = [Datum(ModelInput.from_ints(tokens[:-1]), {"target_tokens": tokens[1:]}) for tokens in sequences]
    seconds = median_seconds(lambda: session.forward_backward(data, "cross_entropy").result())
    memory, publishing = peak_gib(trainer.child.process.pid), []
    for _ in range(3):
        session.forward_backward(data[:1], "cross_entropy")
        session.optim_step(AdamParams()).result()
        publishing.append(median_seconds(session.save_weights_and_get_sampling_client, 1, 0))
    print(f"publishing a rank-{RANK} adapter until it serves: {sorted(publishing)[1]:.2f} s")
    session.close()
    return seconds, memory


def sampling(stack: Stack, model: Path, service: ServiceClient, ours: Sampler, stock: Sampler) -> None:
    for batch in BATCHES:
        plain = ours.decode(batch)
        report(f"Decode with logprobs, batch {batch}", plain, "stock SGLang", stock.decode(batch))
    digests = [
        service.upload_adapter(write_adapter(stack.folder / f"adapter {i}", model, RANK, i, ["layers"]))
        for i in range(8)
    ]
    client = SamplerClient(ours.url)

    async def send() -> None:
        for i, digest in enumerate(digests):
            await client.upload(digest, (stack.folder / f"adapter {i}" / "adapter_model.safetensors").read_bytes())

    asyncio.run(send())
    report(
        f"The same with 8 adapters and top-p, batch {batch}",
        ours.decode(batch, 128, digests, top_p=0.9),
        "ours without",
        plain,
    )
    if GPU:
        report("Prefill of 8,192 tokens", ours.prefill(8192), "stock SGLang", stock.prefill(8192))
        report("Decode at a context of 16,384", ours.decode(1, 16384), "stock SGLang", stock.decode(1, 16384))
    assert_parity(service, ours.rollouts)


def gate(sampler: Server, model: Path, which: str) -> None:
    start = time.perf_counter()
    command = [sys.executable, "-m", "samebits.cli", "gate", "--sampler", sampler.url, "--model", model]
    verdict = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
    print(f"the default gate, {which} run, with loading the model: {time.perf_counter() - start:.0f} s; {verdict}")


def peer_training(model: Path, variant: str) -> tuple[float, float]:
    command = [sys.executable, HERE / "peer_trainer.py", model, variant, str(LENGTH)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as peer:
        return float(peer.stdout.readline()), peak_gib(peer.pid)


def main() -> None:
    variants = ["plain", "liger", "compile"] if GPU and importlib.util.find_spec("liger_kernel") else ["plain"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", default=variants, help="the trainer's peers: plain, liger, compile")
    arguments = parser.parse_args()
    print(
        torch.cuda.get_device_name() if GPU else f"{torch.get_num_threads()} {platform.machine()} cores",
        "torch",
        torch.__version__,
    )
    with Stack() as outer:
        model = (
            write_checkpoint(outer.folder / "model", QWEN3_8B)
            if GPU
            else model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
        )
        with Stack() as stack:
            flags = ["--skip-tokenizer-init", "--max-total-tokens", 32768 if GPU else 8192]
            flags += [
                "--mem-fraction-static",
                0.95,
                "--max-running-requests",
                64,
                "--cuda-graph-bs-decode",
                *BATCHES,
            ] * GPU
            sampler = stack.start("sampler", model, "--", *flags)
            peer = stack.start(
                "sampler",
                model,
                "--",
                *flags,
                env=environment(str(stack.folder)),
                command=[str(HERE / "stock_sglang.py")],
            )
            trainer = stack.start("trainer", model, "--sampler", sampler.url)
            wait_for(sampler, peer, trainer)
            if "lacks its compiled kernels" in peer.log.read_text():
                print("This stock SGLang lacks FlashAttention-3, FlashInfer and its compiled kernels.")
            for which in ("first", "second"):  # on a GPU, the first compiles kernels on both sides
                gate(sampler, model, which)
            seconds, memory = training(trainer)
            print("| Work | samebits | Peer | Ratio |\n|---|---|---|---|")
            sampling(stack, model, ServiceClient(trainer.address), Sampler(sampler), Sampler(peer))
        names = {
            "plain": "transformers + PEFT",
            "liger": "with Liger",
            "compile": "with torch.compile and Liger's loss",
        }
        for variant in arguments.peers:
            theirs, their_memory = peer_training(model, variant)
            tokens = SEQUENCES * LENGTH
            report(
                f"Forward and backward, {SEQUENCES} x {LENGTH} tokens",
                tokens / seconds,
                names[variant],
                tokens / theirs,
            )
            report("Its peak memory", memory, names[variant], their_memory, "GiB")


if __name__ == "__main__":
    main()
