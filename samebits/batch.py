"""The batch record, which holds all that differs between the trainer, the sampler and replay.

A model is written once, over a flat batch of tokens: a *row* is one token, and sequences lie end to end without
padding. The `Batch` tells each layer which kernels to call, which rows form a sequence, which adapter a row uses, and
whether earlier tokens are in a KV cache.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samebits.kernels.interface import Kernels, LoraSlots
from samebits.kernels.quantised import Matrix
from samebits.kernels.records import DeltaNetWeights, LoraTerm, RecurrentStates, Sequences, to_device
from samebits.prefix_tree import PrefixTree

TOKEN_BUDGETS = {"cpu": 1024, "cuda": 4096}  # the default size of a micro-batch


@dataclass(frozen=True)
class MixedLora:
    """Multi-LoRA serving: each row names the slot that holds its adapter."""

    adapters: LoraSlots
    slots: Tensor  # int32 [rows]


class ReplacedWeights(dict[str, LoraTerm]):
    """Full-parameter training: no LoRA terms, but other values for some of the model's weights.

    Both arguments are keyed by the matmul's name, or for a bias or a `StoredTensor` by the tensor's. The `leaves`
    collect the float32 gradients of the `matrices`.
    """

    def __init__(self, matrices: Mapping[str, Matrix], leaves: Mapping[str, Tensor] | None = None) -> None:
        super().__init__()
        self.matrices = matrices
        self.leaves = leaves or {}


Lora = Mapping[str, LoraTerm] | MixedLora  # a mapping is one adapter for all rows, keyed by the matmul's name
Tracer = Callable[[str, Tensor], None]  # is given an operation's name and its output


@dataclass(frozen=True)
class KVCache:
    """A sampler's store of past keys and values, and of Gated DeltaNet's recurrent states."""

    layer: Callable[[int], tuple[Tensor, Tensor]]  # a layer's keys and values, each [slots, kv_heads, size]
    slots: Tensor  # int64 [rows]: where this batch's keys and values are written
    recurrent: Callable[[int], RecurrentStates] | None = None  # a layer's recurrent states
    # Under speculation, this runs a layer's recurrence on its input projection, and leaves the states as they are.
    tentative_recurrence: Callable[[int, Tensor, DeltaNetWeights], Tensor] | None = None


class Batch:
    """A flat batch of tokens, with all that a forward pass needs besides the base weights.

    It is not a dataclass, because FSDP2 copies and casts the contents of those.
    """

    def __init__(
        self, kernels: Kernels, tokens: Tensor, sequences: Sequences, lora: Lora, cache: KVCache | None = None
    ) -> None:
        self.kernels = kernels
        self.tokens = tokens  # int64 [rows]
        self.sequences = sequences
        self.lora = lora
        self.cache = cache

        # Under context parallelism, `sequences` describes every rank's rows, and `tokens` holds only these.
        self.rows = slice(None)
        # In the trainer, this is set if some sequences go on from a prefix in another's rows.
        self.tree: PrefixTree | None = None
        # This is set if layers are recomputed. It keeps attention's output and log-sum-exp, by layer, until then.
        self.kept_attention: dict[int, tuple[Tensor, Tensor]] | None = None
        # For diagnosis, a tracer sees each operation's output.
        self.tracer: Tracer | None = None
        # For routing replay: by layer, the int32 [rows, count] experts to use in place of the router's, or -1.
        self.recorded_experts: Sequence[Tensor] = ()

        # The forward pass fills these in, by layer.
        self.chosen_experts: dict[int, Tensor] = {}  # the router's own choice, whatever was recorded
        self.selections: dict[int, Tensor] = {}  # the positions that an indexer chose, which later layers may share

    @staticmethod
    def packed(kernels: Kernels, tokens: Tensor | Sequence[int], lengths: Sequence[int], lora: Lora) -> "Batch":
        """Return a batch of whole sequences of these lengths, laid end to end, with no KV cache."""
        token_ids = to_device(torch.as_tensor(tokens, dtype=torch.int64), kernels.device)
        sequences = Sequences.packed(lengths, kernels.device)
        return Batch(kernels=kernels, tokens=token_ids, sequences=sequences, lora=lora)

    @staticmethod
    def sharing_prefixes(kernels: Kernels, tokens: Tensor, tree: PrefixTree, lora: Lora) -> "Batch":
        """Return a batch of the tree's rows. `tokens` has all its sequences whole, end to end on the host."""
        own_tokens = torch.from_numpy(tokens.numpy()[tree.own_tokens])
        batch = Batch(
            kernels=kernels, tokens=to_device(own_tokens, kernels.device), sequences=tree.sequences, lora=lora
        )
        if tree.forks:
            batch.tree = tree
        return batch

    def traced(self, operation: str, output: Tensor) -> Tensor:
        """Show an operation's output to the tracer, if there is one, and return it."""
        if self.tracer:
            self.tracer(operation, output)
        return output


def pack(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Group sequences, by index, into few batches of at most `budget` tokens. A longer sequence goes alone.

    This is first-fit decreasing: from the longest down, each sequence joins the first batch that has room for it.
    """
    batches: list[list[int]] = []
    room: list[int] = []
    shortest = min(lengths, default=0)
    first_open = 0  # no sequence fits into a batch before this one, so the search skips them

    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        while first_open < len(batches) and room[first_open] < shortest:
            first_open += 1
        chosen = first_open
        while chosen < len(batches) and room[chosen] < lengths[index]:
            chosen += 1
        if chosen == len(batches):
            batches.append([])
            room.append(budget)
        batches[chosen].append(index)
        room[chosen] -= lengths[index]
    return batches
