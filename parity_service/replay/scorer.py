"""The model's forward passes in a replay, on one device or on each rank of a tensor-parallel model.

`load`, `score` and `inspect` are a `Worker`'s operations, so they take and return named tensors, which can travel
between ranks. The last two take a packed batch of rollouts:

    inputs    [tokens]      each rollout's prompt and all but its last output token, end to end
    lengths   [rollouts]    how many of `inputs` each rollout has
    rows      [outputs]     the indices in `inputs` whose hidden states predict an output token
    targets   [outputs]     those output tokens
    seeds     [outputs]     the seed of each one's rollout
    sampling  [outputs, 4]  its temperature, top-k, top-p and min-p, in float64
    edit_...                its logit edits, as `head.edited_outputs` describes them, if any rollout has some
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch
from torch import Tensor

from samebits import head
from samebits.adapters import Version
from samebits.batch import Batch, ReplacedWeights
from samebits.distributed.group import ALONE, Group, sizes
from samebits.head.edited_outputs import EditedOutputs
from samebits.head.shards import Rows, Shards
from samebits.kernels import select
from samebits.kernels.interface import Kernels
from samebits.kernels.records import LoraTerm
from samebits.program import Program
from samebits.sampler.digests import Digests, row_digests
from samebits.serving.ranks import Tensors
from samebits.serving.shared_versions import VersionWorker

SUPPORT_SIZES = "support_sizes"  # the one tensor from `inspect` that holds no operation's digests

_MAX_ADAPTERS_ON_DEVICE = 4


def replay_thread(program: Program) -> ThreadPoolExecutor:
    """Return the one thread on which the model runs, so that an event loop stays free. It selects the device first."""
    return ThreadPoolExecutor(
        max_workers=1, thread_name_prefix="replay", initializer=select, initargs=(program.kernels.device,)
    )


class Dispatch(Protocol):
    """Runs one of a scorer's operations, by its name, and returns its result."""

    def __call__(self, operation: str, tensors: Tensors, **arguments: Any) -> Tensors: ...


class Scorer(VersionWorker):
    """Holds the model and a few adapters.

    Callers go through `dispatch`, which runs an operation here, and `share`, which hands over the version to `load`.
    A server with several ranks replaces them by functions that reach all ranks.
    """

    def __init__(self, program: Program, group: Group = ALONE) -> None:
        super().__init__()
        self.program = program
        self.adapters: dict[str, dict[str, LoraTerm]] = {}  # by digest, the oldest first
        self.dispatch: Dispatch = self._run_here
        self.share: Callable[[Version], None] = self.keep
        self._shards = Shards(group, program.model.vocabulary, Rows.REPLICATED)

    def _run_here(self, operation: str, tensors: Tensors, **arguments: Any) -> Tensors:
        return getattr(self, operation)(tensors, **arguments)

    def kernels(self, accumulator: str) -> Kernels:
        """Return this device's kernels with the given accumulator, or with the program's own if that is empty."""
        own = self.program.kernels
        if accumulator in ("", own.accumulator):
            return own
        return select(own.device, accumulator)

    def load(self, tensors: Tensors, digest: str) -> None:
        """Put a shared adapter on the device, in place of the oldest if there are too many."""
        # Full weights are large, so only the latest stay.
        self.adapters = {key: lora for key, lora in self.adapters.items() if not isinstance(lora, ReplacedWeights)}
        lora = self.version(digest).matmuls(self.program.model, self.program.kernels.device)
        self._shards.group.numbers(0)  # a barrier: no rank keeps the adapter unless every rank had room for it
        self.adapters[digest] = lora
        if len(self.adapters) > _MAX_ADAPTERS_ON_DEVICE:
            oldest = next(iter(self.adapters))
            del self.adapters[oldest]

    def _lora(self, adapter: str) -> dict[str, LoraTerm]:
        return self.adapters[adapter] if adapter else {}

    def _batch(self, tensors: Tensors, adapter: str, accumulator: str) -> Batch:
        lengths = tensors["lengths"].tolist()
        return Batch.packed(self.kernels(accumulator), tensors["inputs"], lengths, self._lora(adapter))

    @torch.no_grad()
    def score(self, tensors: Tensors, *, adapter: str, accumulator: str, with_experts: bool) -> Tensors:
        """Return the targets' `logprobs` [outputs], and the tokens `drawn` [outputs] with the seeds.

        If `tensors` has `hidden` [outputs, hidden size], only the LM head runs. With `with_experts`, a mixture of
        experts also returns its routers' choices as `experts` [tokens, layers, experts per token].
        """
        model = self.program.model
        device = self.program.kernels.device
        batch = self._batch(tensors, adapter, accumulator)
        lm_head = model.head(self._lora(adapter))
        rows = tensors["rows"].to(device)
        target_positions = batch.sequences.positions[rows] + 1
        query = head.Query(
            tensors["targets"].to(device),
            head.row_sampling(tensors["sampling"].numpy(), device),
            draws=(tensors["seeds"].to(device), target_positions),
            edits=EditedOutputs.from_tensors(tensors, device),
        )
        hidden = tensors["hidden"].to(device, torch.bfloat16) if "hidden" in tensors else model(batch)[rows]
        scores = head.score(batch.kernels, hidden, lm_head, query, self._shards)

        results = {"logprobs": scores.logprobs, "drawn": scores.drawn}
        if with_experts and model.routing:
            results["experts"] = model.routing.table(batch.chosen_experts).short()
        return {name: tensor.cpu() for name, tensor in results.items()}

    def _whole_logits(self, kernels: Kernels, lm_head: head.Head, hidden: Tensor) -> Tensor:
        """Return the logits [rows, vocabulary] of `hidden` [rows, hidden size], gathered from every rank's shard."""
        group = self._shards.group
        own_logits = lm_head.logits(kernels, hidden)[0]
        vocabulary_axis = 1
        return group.gather(own_logits, sizes(self._shards.vocabulary, group.size), vocabulary_axis)

    @torch.no_grad()
    def inspect(self, tensors: Tensors, *, adapter: str, accumulator: str) -> Tensors:
        """Return each operation's digests [tokens] under its name, and the sampling supports' sizes [outputs]."""
        batch = self._batch(tensors, adapter, accumulator)
        lm_head = self.program.model.head(self._lora(adapter))
        kernels = batch.kernels
        rows = tensors["rows"].to(kernels.device)
        digests = Digests()
        batch.tracer = digests
        hidden = self.program.model(batch)[rows]

        edited = EditedOutputs.from_tensors(tensors, kernels.device)
        vocabulary = self._shards.vocabulary
        logit_digests = []
        support_sizes = []
        for chunk in head.chunks(len(rows), vocabulary, kernels.device):
            logits = self._whole_logits(kernels, lm_head, hidden[chunk])
            logit_digests.append(row_digests(logits))
            edits = edited.edits(chunk, range(vocabulary), vocabulary) if edited else None
            if edits:
                edits.apply(logits)
            sampling = head.row_sampling(tensors["sampling"][chunk].numpy(), kernels.device)
            logits, sampling = lm_head.contract.temper(logits, sampling)
            distribution = kernels.distribution(logits, sampling)
            in_support = kernels.logprobs(logits, distribution, None).isfinite()
            support_sizes.append(in_support.sum(dim=1))
        digests.add_logits(rows, torch.cat(logit_digests))

        results = dict(zip(digests.operations, digests.table().T, strict=True))
        results[SUPPORT_SIZES] = torch.cat(support_sizes).cpu()
        return results
