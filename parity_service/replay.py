"""Recomputing what a sampler did."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from parity_service.judge import compare
from samebits import head, ops
from samebits.adapters import Adapter
from samebits.batch import TOKEN_BUDGETS, Batch, pack
from samebits.digests import Digests, row_digests
from samebits.errors import UnsupportedError
from samebits.kernels import select
from samebits.kernels.interface import Factors, Kernels
from samebits.program import Program
from samebits.serving import checks
from samebits_client import Fingerprint, Outcome, Replayed, Rollout, Verdict


class Replayer:
    """`find_adapter` gives the adapter of a digest."""

    def __init__(
        self, program: Program, find_adapter: Callable[[str], Adapter], token_budget: int | None = None
    ) -> None:
        self.program, device = program, program.kernels.device
        self._token_budget = token_budget or TOKEN_BUDGETS[device.type]
        self._lora: Callable[[str], dict[str, Factors]] = lru_cache(4)(
            lambda digest: find_adapter(digest).products(program.sites, device) if digest else {}
        )

    def _kernels(self, accumulator: str) -> Kernels:
        own = self.program.kernels
        return own if accumulator in ("", own.accumulator) else select(own.device, accumulator)

    def _plan(
        self, rollout: Rollout, adapter: str, accumulator: str, head_only: bool
    ) -> tuple[Fingerprint, Verdict | None]:
        """The program to replay with, and the verdict if that is not the one that sampled."""
        ours, theirs, lacking = self.program.fingerprint, rollout.fingerprint, ""
        ours = replace(ours, weights_digest="") if head_only else ours
        if theirs and head_only:
            theirs = replace(theirs, weights_digest="")
        try:
            ours = replace(
                ours, accumulator=self._kernels(accumulator or (theirs.accumulator if theirs else "")).accumulator
            )
        except UnsupportedError as error:
            if accumulator:
                raise
            lacking = f"{error}; with --device cpu, both fma and hopper replay"
        if theirs and theirs.arithmetic_version != ours.arithmetic_version:
            lacking = (
                f"it has arithmetic version {theirs.arithmetic_version}, and this release has {ours.arithmetic_version}"
            )
        if theirs and theirs != ours and (not lacking or theirs.weights_digest != ours.weights_digest):
            return ours, Verdict(Outcome.PROGRAM_MISMATCH, f"the rollout's {theirs.differences(ours)}", rollouts=1)
        if lacking:
            return ours, Verdict(Outcome.CANNOT_REPLAY, f"the rollout cannot be replayed here: {lacking}", rollouts=1)
        if rollout.adapter_digest not in (None, adapter):
            sampled, replayed = (
                f"the adapter {d}" if d else "the base model" for d in (rollout.adapter_digest, adapter)
            )
            return ours, Verdict(
                Outcome.VERSION_MISMATCH, f"sampled with {sampled}, but replayed with {replayed}", rollouts=1
            )
        return ours, None

    def replay(
        self,
        rollouts: Sequence[Rollout],
        adapter: str | None = None,
        accumulator: str = "",
        head_only: bool = False,
        done: Callable[[int], object] = int,
    ) -> list[Replayed]:
        """With the given adapter and accumulator, or else each rollout's own. `done` hears of each batch's tokens."""
        head_only = head_only or self.program.checkpoint.head_only
        for index, rollout in enumerate(rollouts):
            with checks.naming(f"rollout {index}"):
                checks.rollout(rollout, self.program.model.vocabulary, self.program.model.context_length)
                if head_only:
                    checks.hidden_states(rollout, self.program.model.hidden_size)
        digests = [(rollout.adapter_digest or "") if adapter is None else adapter for rollout in rollouts]
        plans = [
            self._plan(rollout, digest, accumulator, head_only)
            for rollout, digest in zip(rollouts, digests, strict=True)
        ]
        alike: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, rollout in enumerate(rollouts):
            if rollout.tokens:
                alike[digests[index], plans[index][0].accumulator].append(index)
        scored: dict[int, tuple[list[float], list[int]]] = {}
        for (digest, name), members in alike.items():
            lengths = [len(rollouts[i].prompt_ids) + len(rollouts[i].tokens) - 1 for i in members]
            for group in pack(lengths, self._token_budget):
                indices = [members[i] for i in group]
                scored |= zip(
                    indices, self._score([rollouts[i] for i in indices], digest, name, head_only), strict=True
                )
                done(sum(lengths[i] for i in group))
        results = []
        for index, (rollout, (fingerprint, verdict)) in enumerate(zip(rollouts, plans, strict=True)):
            logprobs, drawn = scored.get(index, ([], []))
            greedy = checks.sampling(rollout.sampling).greedy
            verdict = verdict or compare(
                rollout, logprobs, drawn if greedy or rollout.sampling.seed is not None else None, greedy
            )
            results.append(Replayed(logprobs, verdict, fingerprint, digests[index], head_only))
        return results

    @torch.no_grad()
    def _score(
        self, rollouts: Sequence[Rollout], adapter: str, accumulator: str, head_only: bool
    ) -> list[tuple[list[float], list[int]]]:
        """Each rollout's logprobs, and the tokens that its seed draws."""
        kernels, lora, layer = self._kernels(accumulator), self._lora(adapter), self.program.model.lm_head
        inputs, counts = [[*r.prompt_ids, *r.tokens[:-1]] for r in rollouts], [len(r.tokens) for r in rollouts]
        batch = Batch.packed(kernels, np.concatenate(inputs).tolist(), list(map(len, inputs)), lora)

        def joined(parts: Sequence[Sequence[int]]) -> torch.Tensor:
            return torch.tensor([value for part in parts for value in part], device=kernels.device)

        ends = np.cumsum(list(map(len, inputs))).tolist()
        rows = joined([range(end - count, end) for end, count in zip(ends, counts, strict=True)])
        query = head.Query(
            joined([r.tokens for r in rollouts]),
            head.repeated([checks.sampling(r.sampling) for r in rollouts], counts, kernels.device),
            draws=(
                joined([[r.sampling.seed or 0] * len(r.tokens) for r in rollouts]),
                batch.sequences.positions[rows] + 1,
            ),
        )
        if head_only:
            hidden = torch.tensor(np.concatenate([r.hidden_states for r in rollouts])).to(
                kernels.device, torch.bfloat16
            )
        else:
            hidden = self.program.model(batch)[rows]
        scores = head.score(kernels, hidden, layer.weight, lora.get(layer.name), query)
        pairs = zip(scores.logprobs.cpu().split(counts), scores.drawn.cpu().split(counts), strict=True)
        return [(logprobs.tolist(), drawn.tolist()) for logprobs, drawn in pairs]

    @torch.no_grad()
    def inspect(self, rollout: Rollout) -> tuple[Digests, list[int]]:
        """Every operation's digest at each position, and the size of each output token's kept set."""
        kernels = self._kernels(rollout.fingerprint.accumulator if rollout.fingerprint else "")
        lora, layer, tokens = (
            self._lora(rollout.adapter_digest or ""),
            self.program.model.lm_head,
            [*rollout.prompt_ids, *rollout.tokens[:-1]],
        )
        batch = Batch.packed(kernels, tokens, [len(tokens)], lora)
        batch.tap = digests = Digests()
        rows = batch.sequences.positions[len(rollout.prompt_ids) - 1 :]
        hidden, of_logits, sizes = self.program.model(batch)[rows], [], []
        for chunk in head.chunks(len(rows), len(layer.weight), kernels.device):
            logits = ops.project(kernels, lora, layer.name, hidden[chunk], layer.weight, None, torch.float32)
            sampling = head.repeated([checks.sampling(rollout.sampling)], [len(logits)], kernels.device)
            of_logits.append(row_digests(logits))
            sizes += kernels.logprobs(logits, kernels.distribution(logits, sampling), None).isfinite().sum(1).tolist()
        digests.add_logits(rows, torch.cat(of_logits))
        return digests, sizes
