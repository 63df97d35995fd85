"""The sampling parts of throughput.py: decode and prefill, beside stock SGLang."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path

import httpx
import torch
from common import HAS_GPU, LORA_RANK, random_tokens, report

from samebits.loading.checkpoint import Checkpoint
from samebits.sampler.client import SamplerClient, in_chunks
from samebits.sampler.generate import parse_answer
from samebits.testing.stack import Server, Stack
from samebits.testing.synthetic import write_adapter
from samebits_client import Rollout, ServiceClient

PARTS = ["decode", "adapters", "long"]
LARGE_BATCH = 64 if HAS_GPU else 8
BATCHES = (1, 64, 256) if HAS_GPU else (1, 8)
DECODE_STEPS = 256 if HAS_GPU else 48
SHORT_RUN_STEPS = 8
ADAPTERS = 8
LONG_PROMPTS = (8192, 32768) if HAS_GPU else (1024,)
LONG_CONTEXTS = {4000: 32, 16384: 8} if HAS_GPU else {1024: 2}  # each with its batch size


class Sampler:
    """Times requests as any SGLang client makes them. The plugin's rollouts are kept, to be checked for parity."""

    name = "stock SGLang"  # as the peer

    def __init__(self, server: Server, adapters: Sequence[str] = ()) -> None:
        """Prompts take the `adapters` in turn."""
        self.url = server.url
        self.adapters = adapters
        self.rollouts: list[Rollout] = []

    def seconds(self, prompts: Sequence[list[int]], *, steps: int, **settings: float) -> float:
        """Return how long one request takes to sample `steps` tokens for each prompt."""
        body = {
            "input_ids": prompts,
            "return_logprob": True,
            "sampling_params": {"max_new_tokens": steps, "ignore_eos": True, **settings},
        }
        if self.adapters:
            body["lora_path"] = [self.adapters[index % len(self.adapters)] for index in range(len(prompts))]
        start = time.perf_counter()
        response = httpx.post(f"{self.url}/generate", json=body, timeout=600).raise_for_status()
        elapsed = time.perf_counter() - start
        last_answer = response.json()[-1]
        if "samebits" in last_answer["meta_info"]:
            self.rollouts.append(parse_answer(prompts[-1], last_answer).rollout)
        return elapsed

    def decode_rate(self, batch: int, *, context: int = 128, **settings: float) -> float:
        """Return tokens a second. It takes a long run less a short one, on cached prompts, so only decode is left."""
        prompts = [random_tokens(context) for _ in range(batch)]

        def best_seconds(steps: int, runs: int) -> float:
            return min(self.seconds(prompts, steps=steps, **settings) for _ in range(runs))

        short_run = best_seconds(SHORT_RUN_STEPS, runs=3)
        long_run = best_seconds(SHORT_RUN_STEPS + DECODE_STEPS, runs=2)
        return batch * DECODE_STEPS / (long_run - short_run)

    def prefill_rate(self, length: int) -> float:
        """Return tokens a second, on new prompts, which the prefix cache cannot help with."""
        return length / min(self.seconds([random_tokens(length)], steps=1) for _ in range(4))


class BandwidthLimit:
    """Stands in for a peer: the speed if reading each weight once a step, at a plain copy's rate, were all the work."""

    name = "the limit of memory bandwidth"

    def __init__(self, model: Path) -> None:
        import triton

        self._model = Checkpoint(str(model)).build(torch.device("meta"))
        buffer = torch.rand(1 << 28, device="cuda")
        copy_seconds = triton.testing.do_bench(buffer.clone, return_mode="median") / 1000
        self._bytes_per_second = 2 * buffer.nbytes / copy_seconds  # a copy reads and writes

    def decode_rate(self, batch: int, *, context: int = 0) -> float:
        """Return tokens a second, if each row chooses its experts at random. The context counts for nothing."""
        routing = self._model.routing
        used_share_of_experts = 1 - (1 - routing.count / routing.experts) ** batch
        step_bytes = 0.0
        for weight in [*self._model.layers.parameters(), self._model.lm_head.weight]:
            is_expert_stack = weight.dim() == 3
            step_bytes += weight.nbytes * (used_share_of_experts if is_expert_stack else 1)
        return batch * self._bytes_per_second / step_bytes


def assert_parity(service: ServiceClient, rollouts: Sequence[Rollout]) -> None:
    """Check that the trainer gives every sampled token the sampler's logprob, bit for bit."""
    for digest in {rollout.adapter_digest for rollout in rollouts}:
        session = service.create_lora_training_client(adapter_digest=digest or None)
        data = [rollout.to_datum() for rollout in rollouts if rollout.adapter_digest == digest]
        metrics = session.forward(data, "cross_entropy").result().metrics
        assert metrics["sampled_tokens:sum"] > 0, metrics
        assert metrics["differing_tokens:sum"] == 0, metrics
        session.close()
    checked = sum(len(rollout.tokens) for rollout in rollouts)
    print(f"parity: all {checked} checked logprobs were equal")


def load_adapters(count: int, *, stack: Stack, model: Path, service: ServiceClient, sampler: Server) -> list[str]:
    """Give the trainer and the sampler so many random adapters, and return their digests."""
    folders = {}
    for seed in range(count):
        folder = write_adapter(stack.folder / f"adapter {seed}", model, rank=LORA_RANK, seed=seed, targets=["layers"])
        folders[service.upload_adapter(folder)] = folder
    client = SamplerClient(sampler.url)

    async def upload_to_sampler() -> None:
        for digest, folder in folders.items():
            await client.upload(digest, in_chunks([(folder / "adapter_model.safetensors").read_bytes()]))

    asyncio.run(upload_to_sampler())
    return list(folders)


def compare_decode(ours: Sampler, peer: Sampler | BandwidthLimit) -> None:
    """Report decode at each batch size."""
    for batch in BATCHES:
        work = f"Decode with an adapter, batch {batch}"
        report(work, ours=ours.decode_rate(batch), peer=peer.name, theirs=peer.decode_rate(batch))


def compare_adapters(mixed: Sampler, single: Sampler) -> None:
    """Report what mixed adapters and top-p cost our own decode."""
    report(
        f"Decode with {len(mixed.adapters)} adapters and top-p, batch {LARGE_BATCH}",
        ours=mixed.decode_rate(LARGE_BATCH, top_p=0.9),
        peer="ours with one",
        theirs=single.decode_rate(LARGE_BATCH),
    )


def compare_long_contexts(ours: Sampler, peer: Sampler | BandwidthLimit) -> None:
    """Report the prefill of long prompts, and decode at long contexts."""
    for length in LONG_PROMPTS:
        work = f"Prefill with an adapter, {length:,} tokens"
        prefill_rate = ours.prefill_rate(length)
        if isinstance(peer, Sampler):
            report(work, ours=prefill_rate, peer=peer.name, theirs=peer.prefill_rate(length))
        else:
            print(f"| {work} | {prefill_rate:,.0f} tokens/s | | |")
    for context, batch in LONG_CONTEXTS.items():
        report(
            f"Decode with an adapter, {batch} x {context:,} tokens of context",
            ours=ours.decode_rate(batch, context=context),
            peer=peer.name,
            theirs=peer.decode_rate(batch, context=context),
        )
