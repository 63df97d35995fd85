"""The headline part of throughput.py: a whole RL step, as a user's loop runs it.

Our step publishes the adapter, samples each prompt's group with it, trains on the rollouts, and updates. The peer's is
stock SGLang's time to sample the same, without an adapter and as if merging one were free, plus the fastest PEFT
trainer's time for as many tokens.
"""

import sys
import time
from dataclasses import dataclass
from typing import NamedTuple

from common import HAS_GPU, random_tokens, report_seconds
from peer_jobs import Comparison, Cost, Job
from sampling import Sampler
from training import new_session

from samebits.testing.stack import Server
from samebits_client import AdamParams, ModelInput, SamplingParams, TrainingClient

GROUP_SIZE = 8


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The size of one step."""

    prompts: int
    prompt_length: int
    output_length: int

    def new_prompts(self) -> list[list[int]]:
        """Return prompts that no prefix cache has seen."""
        return [random_tokens(self.prompt_length) for _ in range(self.prompts)]

    def __str__(self) -> str:
        noun = "prompt" if self.prompts == 1 else "prompts"
        return f"{self.prompts} {noun} x {GROUP_SIZE}, of {self.prompt_length:,} + {self.output_length} tokens"


if HAS_GPU:
    SHAPES = {  # by the name of the part
        "step": Shape(prompts=32, prompt_length=256, output_length=256),
        "long-step": Shape(prompts=8, prompt_length=4096, output_length=512),
    }
else:
    SHAPES = {
        "step": Shape(prompts=1, prompt_length=32, output_length=32),
        "long-step": Shape(prompts=1, prompt_length=224, output_length=32),
    }


class Phases(NamedTuple):
    """The seconds of each part of a step."""

    publishing: float
    sampling: float
    training: float  # with the update


def _our_step(session: TrainingClient, shape: Shape) -> Phases:
    """Take one step, and check that every sampled token had the same bits in the trainer."""
    params = SamplingParams(max_tokens=shape.output_length, ignore_eos=True)
    prompts = [ModelInput.from_ints(prompt) for prompt in shape.new_prompts()]
    start = time.perf_counter()
    sampler = session.save_weights_and_get_sampling_client()
    published = time.perf_counter()

    groups = [sampler.sample(prompt, GROUP_SIZE, params) for prompt in prompts]
    rollouts = [rollout for group in groups for rollout in group.result().sequences]
    sampled = time.perf_counter()

    data = [rollout.to_datum(advantage=(-1.0) ** index) for index, rollout in enumerate(rollouts)]
    output = session.forward_backward(data, "importance_sampling")
    session.optim_step(AdamParams(learning_rate=1e-5)).result()
    end = time.perf_counter()

    metrics = output.result().metrics
    assert metrics["fresh_tokens:sum"] == len(rollouts) * shape.output_length, metrics
    assert metrics["differing_tokens:sum"] == 0, metrics
    return Phases(publishing=published - start, sampling=sampled - published, training=end - sampled)


def _stock_sampling_seconds(stock: Sampler, shape: Shape, *, cache_first: bool) -> float:
    """With `cache_first`, a batch that draws nothing first fills the prefix cache, as our trainer does."""
    prompts = shape.new_prompts()
    caching = stock.seconds([prompt[:-1] for prompt in prompts], steps=0) if cache_first else 0
    requests = [prompt for prompt in prompts for _ in range(GROUP_SIZE)]
    return caching + stock.seconds(requests, steps=shape.output_length)


def measure(trainer: Server, stock: Sampler, shape: Shape) -> Comparison:
    """Time the better of two steps, on both sides. One before them compiles kernels, and trains our adapter.

    Stock SGLang samples a group in another way in each of the two.
    """
    session = new_session(trainer)
    _, *our_steps = (_our_step(session, shape) for _ in range(3))
    ours = min(our_steps, key=sum)
    session.close()
    _, *their_times = (_stock_sampling_seconds(stock, shape, cache_first=first) for first in (True, True, False))
    their_sampling = min(their_times)
    # The table's rows wait for the trainer's peer, which may take long or fail.
    print(f"{shape}: ours took {our_steps}, and stock SGLang {their_times}", file=sys.stderr)

    def report_beside(peer: str, theirs: Cost) -> None:
        report_seconds(f"A step: {shape}", ours=sum(ours), peer="both peers", theirs=their_sampling + theirs.seconds)
        print(f"| Its publishing | {ours.publishing:.2f} s | | |")
        report_seconds("Its sampling", ours=ours.sampling, peer=stock.name, theirs=their_sampling)
        report_seconds("Its training and update", ours=ours.training, peer=peer, theirs=theirs.seconds)

    job = Job(
        sequences=shape.prompts * GROUP_SIZE,
        length=shape.prompt_length + shape.output_length,
        prompt_length=shape.prompt_length,
        with_optimizer=True,
    )
    return Comparison(job, report_beside)
