"""`python benchmarks/speculation.py [--model M]` times speculative decoding beside our own plain decoding.

On a CPU, SmolLM2-135M-Instruct copies a text from its prompt, which is what n-gram drafts are good at. On a GPU the
weights are random, at Qwen3-8B's geometry. They say nothing about how many drafts are accepted, so there only the cost
of a verify pass is measured, in decode steps. In both cases the two samplers must return the same tokens and logprobs.
"""

import argparse
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx
from common import HAS_GPU, random_tokens, report
from transformers import AutoTokenizer

from samebits.sampler.generate import parse_answer
from samebits.testing.stack import Server, Stack, wait_for
from samebits.testing.synthetic import QWEN3_8B, write_checkpoint
from samebits_client import Rollout

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTS = 4
GPU_BATCHES = (1, 8)
GPU_FLAGS = ("--max-total-tokens", 16384, "--mem-fraction-static", 0.95, "--cuda-graph-bs-decode", *GPU_BATCHES)
SHORT_RUN_STEPS = 8
TIMED_STEPS = 128
RUNS = 3
TEXT = (
    "The night train left the coast at a quarter past nine, with eleven passengers and a crate of young pear trees. "
    "It climbed through the pine woods, crossed the iron bridge above the reservoir, and waited for twenty minutes at "
    "a junction where nobody got on. Towards morning the guard made tea on a small stove, and carried it down the "
    "corridor to a surveyor who had not slept. They spoke about the price of timber, the new tunnel, and whether the "
    "frost would come early. At six the valley opened, and the first roofs of the town stood in the mist below them."
)


@dataclass(frozen=True, kw_only=True)
class Run:
    """One timed request."""

    seconds: float
    rollouts: list[Rollout]
    passes: int  # the most decode steps or verify passes that one of its prompts took


def run(server: Server, prompts: Sequence[list[int]], **parameters: Any) -> Run:
    """Sample for each prompt. A new salt keeps the prefix cache and the drafter from knowing an earlier run."""
    body = {
        "input_ids": prompts,
        "return_logprob": True,
        "sampling_params": {"sampling_seed": 0, **parameters},
        "cache_salt": secrets.token_hex(8),
    }
    start = time.perf_counter()
    answers = httpx.post(f"{server.url}/generate", json=body, timeout=600).raise_for_status().json()
    seconds = time.perf_counter() - start
    metas = [answer["meta_info"] for answer in answers]
    return Run(
        seconds=seconds,
        rollouts=[parse_answer(prompt, answer).rollout for prompt, answer in zip(prompts, answers, strict=True)],
        passes=max(meta.get("spec_verify_ct") or meta["completion_tokens"] - 1 for meta in metas),
    )


def fastest(server: Server, prompts: Sequence[list[int]], **parameters: Any) -> Run:
    """Return the fastest of a few runs."""
    return min((run(server, prompts, **parameters) for _ in range(RUNS)), key=lambda each: each.seconds)


def compare_copying(speculative: Server, plain: Server, model: str) -> None:
    """Report whole requests, with their prefill: one that copies its prompt, and one that has nothing to copy."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    tasks = {
        "Copying a text": (f"Repeat this text exactly.\n\n{TEXT}", TEXT[:33]),
        "Writing a story": ("Write a story about a lighthouse.", ""),
    }
    for name, (question, start_of_answer) in tasks.items():
        messages = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompts = [tokenizer.encode(f"{text}{start_of_answer}".rstrip(" "))]
        ours = fastest(speculative, prompts, max_new_tokens=110, temperature=0.3)
        theirs = fastest(plain, prompts, max_new_tokens=110, temperature=0.3)
        assert ours.rollouts == theirs.rollouts
        count = len(ours.rollouts[0].tokens)
        work = f"{name}, batch 1: {count} tokens in {ours.passes} verify passes"
        report(work, ours=count / ours.seconds, peer="plain decoding", theirs=count / theirs.seconds)


def compare_pass_costs(speculative: Server, plain: Server) -> None:
    """Report the time of one pass: that of a long run less a short one's, over the passes between them.

    A verify pass has all its rows whether or not it has drafts, so runs that accept some would cost the same.
    """
    for batch in GPU_BATCHES:
        prompts = [random_tokens(128) for _ in range(batch)]
        milliseconds = {}
        rollouts = {}
        for server in (speculative, plain):
            short = fastest(server, prompts, max_new_tokens=SHORT_RUN_STEPS, ignore_eos=True)
            long = fastest(server, prompts, max_new_tokens=SHORT_RUN_STEPS + TIMED_STEPS, ignore_eos=True)
            milliseconds[server.url] = 1000 * (long.seconds - short.seconds) / (long.passes - short.passes)
            rollouts[server.url] = long.rollouts
        assert rollouts[speculative.url] == rollouts[plain.url]
        ours = milliseconds[speculative.url]
        theirs = milliseconds[plain.url]
        work = f"A verify pass of {DRAFTS} drafts, batch {batch}"
        print(f"| {work} | {ours:.2f} ms | a decode step: {theirs:.2f} | {ours / theirs:.2f} steps |", flush=True)


def main() -> None:
    """Start the two samplers, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub name or a folder, in place of the default")
    model = parser.parse_args().model
    with Stack() as stack:
        model = model or (write_checkpoint(stack.folder / "model", QWEN3_8B) if HAS_GPU else CPU_MODEL)
        flags = GPU_FLAGS if HAS_GPU else ()
        speculation = ("--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", DRAFTS + 1)
        speculative = stack.start("sampler", model, "--", *flags, *speculation)
        plain = stack.start("sampler", model, "--", *flags)
        wait_for(speculative, plain)
        print("| Work | With speculation | Without | Ratio |\n|---|---|---|---|")
        if HAS_GPU:
            compare_pass_costs(speculative, plain)
        else:
            compare_copying(speculative, plain, model)
        print("parity: both samplers returned the same tokens and logprobs")


if __name__ == "__main__":
    main()
