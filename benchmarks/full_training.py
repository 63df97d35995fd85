"""Full-parameter training of the whole model: its speed beside transformers, and each rank's memory.

python benchmarks/full_training.py speed     on a GPU: as many layers of Qwen3-8B as fit, beside Liger
python benchmarks/full_training.py memory    on CPUs: by the number of ranks
"""

import argparse
import contextlib
import gc
from pathlib import Path
from typing import NamedTuple

import geometries
import torch
from common import HAS_GPU, TOKEN_BUDGET, median_seconds, peak_gib, random_tokens, report, status_kib
from layouts import ENVIRONMENT
from torch.nn.attention import sdpa_kernel

from samebits.testing.stack import Stack, wait_for
from samebits.testing.synthetic import QWEN3_8B, write_checkpoint
from samebits_client import AdamParams, Datum, ModelInput, ServiceClient, TrainingClient

CPU_MODEL = {
    **QWEN3_8B,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "vocab_size": 50000,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
LENGTH = 2048 if HAS_GPU else 256
LEARNING_RATE = 1e-6

# What decides how many layers of Qwen3-8B fit one GPU.
PEAK_BYTES_PER_PARAMETER = 24
VOCABULARY_PARAMETERS = 1.245e9
LAYER_PARAMETERS = 0.193e9
LAYER_ACTIVATION_BYTES = 0.7e9
SPARE_BYTES = 14e9


class Peer(NamedTuple):
    """A way to train with transformers and fused AdamW. On a GPU it has Liger's kernels, and multiplies in bf16."""

    name: str
    weights: torch.dtype
    whole_logits: bool = False  # for Liger's plain loss, where its fused one takes the LM head in small chunks


GPU_PEERS = [
    Peer("bf16 weights, no masters", torch.bfloat16),
    Peer("bf16 weights, no masters, whole logits", torch.bfloat16, whole_logits=True),
    Peer("float32 weights, whole logits", torch.float32, whole_logits=True),
]
CPU_PEERS = [Peer("float32 weights", torch.float32)]


def layers_that_fit() -> int:
    """Estimate how many layers our trainer has room for. It needs more memory than the peers do."""
    room = torch.cuda.mem_get_info()[1] - SPARE_BYTES - VOCABULARY_PARAMETERS * PEAK_BYTES_PER_PARAMETER
    layer_bytes = LAYER_PARAMETERS * PEAK_BYTES_PER_PARAMETER + LAYER_ACTIVATION_BYTES
    return min(int(room / layer_bytes), QWEN3_8B["num_hidden_layers"])


def train_step(session: TrainingClient, sequences: list[list[int]]) -> None:
    """Run forward_backward and the optimizer's step."""
    data = [Datum(ModelInput.from_ints(tokens[:-1]), {"target_tokens": tokens[1:]}) for tokens in sequences]
    gradient = session.forward_backward(data, "cross_entropy")
    step = session.optim_step(AdamParams(LEARNING_RATE))
    gradient.result()
    step.result()


def our_seconds(model: Path, sequences: list[list[int]]) -> float:
    """Return the time of one of our steps."""
    with Stack() as stack:
        trainer = stack.start("trainer", model, "--token-budget", TOKEN_BUDGET)
        wait_for(trainer)
        session = ServiceClient(trainer.address).create_full_training_client(components=["all"])
        seconds = median_seconds(lambda: train_step(session, sequences))
        print(f"Our trainer's memory peaked at {peak_gib(trainer.workers[0].pid):.1f} GiB.")
        return seconds


def peer_loss(model: torch.nn.Module, tokens: torch.Tensor, peer: Peer) -> torch.Tensor:
    """Run the forward pass of a micro-batch [sequences, length + 1]."""
    inputs = tokens[:, :-1].contiguous()
    if not peer.whole_logits:
        return model(input_ids=inputs, labels=inputs, use_cache=False).loss
    from liger_kernel.transformers import LigerCrossEntropyLoss

    logits = model(input_ids=inputs, use_cache=False).logits
    return LigerCrossEntropyLoss()(logits.flatten(0, 1), tokens[:, 1:].flatten())


def peer_seconds(folder: Path, sequences: list[list[int]], peer: Peer) -> float:
    """Return the time of one of a peer's steps."""
    from peer_trainer import ATTENTION_KERNELS, DEVICE
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE).to(peer.weights).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    micro_batches = torch.tensor(sequences, device=DEVICE).split(TOKEN_BUDGET // LENGTH)
    needs_autocast = HAS_GPU and peer.weights == torch.float32

    def step() -> None:
        for tokens in micro_batches:
            with torch.autocast(DEVICE, torch.bfloat16) if needs_autocast else contextlib.nullcontext():
                loss = peer_loss(model, tokens, peer)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for a GPU

    with sdpa_kernel(ATTENTION_KERNELS, set_priority=True):
        return median_seconds(step)


def measure_speed(folder: Path, *, layers: int | None, sequence_count: int) -> None:
    """Print our tokens a second over whole steps, beside each peer's."""
    from peer_trainer import use_liger

    if HAS_GPU:
        layers = layers or layers_that_fit()
        print(f"{torch.cuda.get_device_name()}, {layers} layers of Qwen3-8B")
        model = geometries.write(folder, "qwen3-8b", layers=layers)
        torch.cuda.empty_cache()
        use_liger("qwen3", "liger")
    else:
        model = write_checkpoint(folder, CPU_MODEL | {"num_hidden_layers": layers or CPU_MODEL["num_hidden_layers"]})

    sequences = [random_tokens(LENGTH + 1) for _ in range(sequence_count)]
    tokens = sequence_count * LENGTH
    ours = tokens / our_seconds(model, sequences)
    print("| Work | samebits | Peer | Ratio |\n|---|---|---|---|")
    work = f"A step of the whole model, {sequence_count} x {LENGTH:,} tokens"
    for peer in GPU_PEERS if HAS_GPU else CPU_PEERS:
        report(work, ours=ours, peer=peer.name, theirs=tokens / peer_seconds(model, sequences, peer))
        gc.collect()
        torch.cuda.empty_cache()


def measure_memory(folder: Path) -> None:
    """Print the most that any rank holds after a step, and at its peak, beyond what it held before the session."""
    model = write_checkpoint(folder, CPU_MODEL)
    parameters = sum(file.stat().st_size for file in model.glob("*.safetensors")) // 2
    print(f"The model has {parameters / 1e6:.0f}M parameters.")
    print("| `--ranks` | MiB between steps | MiB at the peak |\n|---|---|---|")
    for ranks in (1, 2, 4):
        with Stack() as stack:
            trainer = stack.start("trainer", model, "--device", "cpu", "--ranks", ranks, env=ENVIRONMENT)
            wait_for(trainer)
            idle = {rank.pid: status_kib(rank.pid, "VmRSS") for rank in trainer.workers}
            session = ServiceClient(trainer.address).create_full_training_client(components=["all"])
            train_step(session, [random_tokens(9) for _ in range(4)])
            held = max(status_kib(pid, "VmRSS") - before for pid, before in idle.items())
            peak = max(status_kib(pid, "VmHWM") - before for pid, before in idle.items())
            print(f"| {ranks} | {held // 1024:,} | {peak // 1024:,} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["speed", "memory"])
    parser.add_argument("--layers", type=int, help="for speed: in place of the most that fit")
    parser.add_argument("--sequences", type=int, default=16 if HAS_GPU else 2, help="for speed: in one step")
    arguments = parser.parse_args()
    with Stack() as stack:
        if arguments.part == "speed":
            measure_speed(stack.folder / "model", layers=arguments.layers, sequence_count=arguments.sequences)
        else:
            measure_memory(stack.folder / "model")


if __name__ == "__main__":
    main()
