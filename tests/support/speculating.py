"""Samplers that speculate, for a tiny model whose tokenizer can spell anything, each with a replayer beside it."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from parity_service.replay.replayer import Replayer
from samebits import adapters
from samebits.kernels import select
from samebits.program import Program
from samebits.sampler.client import SamplerClient
from samebits.sampler.protocol import TRACE
from samebits.testing.synthetic import write_adapter, write_checkpoint
from samebits_client import Outcome, ReplayResult
from tests.parity_service.gating import ADMIN_KEY, start_breakable_sampler
from tests.support import tiny
from tests.support.mtp import write_checkpoint_with_mtp

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONTEXT = 700
TRACK_INTERVAL = 64  # the prefix cache keeps a recurrent state at each multiple of this
NGRAM = ["--speculative-algorithm", "NGRAM"]
MTP = ["--speculative-algorithm", "NEXTN"]


@dataclass(frozen=True)
class Served:
    sampler: object
    model: Path
    replayer: Replayer

    def generate(self, requests):
        routed = bool(self.replayer.program.model.routing)
        requests = [
            replace(each, params=replace(each.params, return_routed_experts=routed), notes=[*each.notes, TRACE])
            for each in requests
        ]
        return asyncio.run(SamplerClient(self.sampler.url).generate(requests))

    def assert_exact(self, answers):
        rollouts = [answer.rollout for answer in answers]
        verdict = ReplayResult(self.replayer.replay(rollouts)).verdict
        assert verdict.outcome is Outcome.PARITY, verdict
        assert verdict.draws_checked == sum(len(rollout.tokens) for rollout in rollouts)
        assert bool(verdict.routes_compared) == bool(self.replayer.program.model.routing)
        assert [answer.output_ids for answer in answers] == [rollout.tokens for rollout in rollouts]


def serve(stack, family, *flags, **options):
    write = write_checkpoint_with_mtp if MTP[1] in flags else write_checkpoint
    model = write(stack.folder / "model", tiny.EVERY_FAMILY[family])
    tiny.write_byte_tokenizer(model, tiny.BASE["vocab_size"])
    folders = [write_adapter(stack.folder / f"rank{rank}", model, rank=rank, seed=rank) for rank in (4, 20)]
    named = [word for folder in folders for word in ("--adapter", f"{folder.name}={folder}")]
    sglang_flags = [*tiny.sampler_flags(), "--context-length", CONTEXT, "--mamba-track-interval", TRACK_INTERVAL]
    sglang_flags += ["--enable-return-hidden-states", "--tool-call-parser", "qwen", *flags]
    sampler = start_breakable_sampler(stack, model, "--admin-key", ADMIN_KEY, *named, "--", *sglang_flags, **options)
    program = Program(str(model), select(DEVICE)).load()
    by_digest = {adapter.digest: adapter for adapter in (adapters.read(folder, program) for folder in folders)}
    return Served(sampler, model, Replayer(program, by_digest.__getitem__))
