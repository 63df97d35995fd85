"""What a device must provide, and the records that its kernels take.

Forward kernels follow docs/arithmetic.md to the bit. Backward kernels use ordinary numerics, but repeat exactly.
Tensors are contiguous and bf16 unless a docstring says otherwise.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal, Protocol

import torch
from torch import Tensor

from samebits.kernels import rules
from samebits.kernels.quantised import Matrix

RANK_STEP = 16  # factors are zero-padded to a multiple of this rank, which moves no bit
NO_CUT = -(2**63)
FunctionName = Literal["exp", "sigmoid", "softplus", "sqrt"]


def sent(x: Tensor, device: torch.device) -> Tensor:
    """From the host, without waiting for the work that the device still has."""
    return x.pin_memory().to(device, non_blocking=True) if x.is_cpu and device.type == "cuda" else x


@dataclass(frozen=True)
class Factors:
    """One LoRA term of a product: `scale * x @ a.T @ b.T`."""

    a: Tensor  # [rank, inputs], or one such for each expert
    b: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Sequences:
    """Which rows of a flat batch form a sequence, and where each sequence's keys are.

    Rows of one sequence have consecutive positions. Without a table, the keys are the batch's own rows.
    """

    positions: Tensor  # int64 [rows]
    starts: Tensor | None  # int64 [sequences + 1]; None when each row is a sequence of its own, as in decode
    longest: int  # the most rows in one sequence
    table: Tensor | None = None  # int32 [entries, context]: the cache slot of each position
    entries: Tensor | None = None  # int64 [sequences]: each sequence's row of the table

    @cached_property
    def reach(self) -> int:
        """Above every position. A CUDA graph's shapes may not depend on the positions."""
        if self.table is None:
            return self.longest
        return self.table.shape[1] if self.starts is None and self.table.is_cuda else int(self.positions.max()) + 1

    @staticmethod
    def packed(lengths: Sequence[int], device: torch.device) -> "Sequences":
        """Whole sequences, laid end to end."""
        positions = torch.cat([torch.arange(length) for length in lengths])
        starts = torch.tensor([0, *accumulate(lengths)])
        return Sequences(sent(positions, device), sent(starts, device), max(lengths))


@dataclass(frozen=True)
class Places:
    """Where each row finds the earlier positions of its sequence."""

    positions: Tensor  # int64 [rows]
    origins: Tensor  # int64 [rows]: its row of the table, or without one the slot of position 0
    table: Tensor | None
    reach: int  # above every position

    def slots(self, wanted: Tensor) -> Tensor:
        """Of these positions for each row. -1 stays."""
        origins = self.origins[:, None]
        found = origins + wanted if self.table is None else self.table[origins, wanted.clamp(min=0)]
        return found.masked_fill(wanted < 0, -1).int()


@dataclass(frozen=True)
class Listed:
    """The keys that all heads of a row attend to. A key's first values are also its value."""

    slots: Tensor  # int32 [rows, most]: at least one, and after the last only negative numbers
    value_size: int
    scale: float  # as from `score_scale`
    sinks: Tensor | None = None  # float32 [heads]: a base-2 score that only the denominator gets

    @property
    def counts(self) -> Tensor:
        return (self.slots >= 0).sum(1)


@dataclass(frozen=True)
class Heads:
    """How a row of the joint query, key and value product becomes attention's inputs."""

    query_heads: int
    kv_heads: int
    size: int
    rope: Tensor  # float32 [positions, rotated size]: the cosines, then the sines
    query_norm: Tensor | None
    key_norm: Tensor | None
    eps: float
    gain_offset: float = 0.0  # added to the norms' weights


@dataclass(frozen=True)
class Delta:
    """Gated DeltaNet's heads and small weights."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution: Tensor  # [channels, 1, taps]
    a_log: Tensor
    dt_bias: Tensor

    @property
    def widths(self) -> list[int]:
        """Of a row's queries, keys, values, output gates, b and a."""
        keys, values = self.key_heads * self.key_size, self.value_heads * self.value_size
        return [keys, keys, values, values, self.value_heads, self.value_heads]

    @property
    def channels(self) -> int:
        return sum(self.widths[:3])


@dataclass(frozen=True)
class States:
    """A sampler's store of one Gated DeltaNet layer's states. The kernels choose the layout within a slot."""

    window: Tensor  # [slots, ...]: the convolution's last inputs
    matrix: Tensor  # float32 [slots, ...]
    slots: Tensor  # int64 [sequences]
    copy_slots: Tensor  # int64 [sequences]: where the prefix cache wants a copy
    copy_after: Tensor  # int64 [sequences]: after how many of the sequence's rows; 0 for no copy


@dataclass(frozen=True)
class Choice:
    """How a router's scores become experts and weights."""

    experts: int
    count: int  # for each row
    normalised: bool  # whether the softmax is over the chosen ones, or over all


@dataclass(frozen=True)
class Assignment:
    """Pairs of a row and one of its experts, sorted by expert."""

    order: Tensor  # [pairs]
    starts: Tensor  # [experts + 1]


@dataclass(frozen=True)
class RowSampling:
    """The sampling settings of each row."""

    temperature: Tensor  # float32
    top_k: Tensor  # int32; the vocabulary's size or more for none
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    ranked: bool  # whether any row may have a top-k or a top-p; False saves the threshold search

    def __getitem__(self, rows: slice) -> "RowSampling":
        return RowSampling(self.temperature[rows], self.top_k[rows], self.top_p[rows], self.min_p[rows], self.ranked)


@dataclass(frozen=True)
class Distribution:
    """What turns a row of logits into probabilities: a few numbers a row, and no mask."""

    sampling: RowSampling
    top: Tensor  # float32: the largest logit
    cut: Tensor  # int64: the order (logit, then lower id) of the last token that top-k and top-p keep
    masses: Tensor  # int64 [rows, pieces]: the kept mass of consecutive pieces of the vocabulary


class Router(Protocol):
    """The LoRA terms of a batch whose rows use different adapters, held in numbered slots."""

    def assign(self, slot: int, factors: Mapping[str, Factors]) -> None:
        """Put an adapter, by product name, in a slot. The caller keeps the tensors alive."""

    def product(
        self,
        name: str,
        x: Tensor,
        slots: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        dtype: torch.dtype,
        assignment: Assignment | None = None,
    ) -> Tensor:
        """`Kernels.product`, and then `Kernels.add_lora` for each row from the slot that `slots` (int32) gives it."""


def score_scale(head_size: int) -> float:
    """The factor from a query-key product to a base-2 score. Kernels round it to float32."""
    return (rules.LOG2_E[0] + rules.LOG2_E[1]) / math.sqrt(head_size)


class Products(ABC):
    """Matrix products. Those from `Kernels.by_expert` take a matrix for each expert, and give a row for each pair.

    Their x has a row for each pair too, or else one for each row of the batch. Their bf16 weights may be views.
    """

    @abstractmethod
    def product(
        self,
        x: Tensor,
        weight: Matrix,
        addend: Tensor | None = None,
        scale: float = 1.0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        """`x @ weight.T * scale + addend`. An addend is a bias, or a matrix of `dtype` that is overwritten."""

    def add_lora(self, x: Tensor, factors: Factors, out: Tensor) -> Tensor:
        """Add the LoRA term to the finished base product `out`, and return the low-rank activations."""
        low = self.product(x, factors.a, scale=factors.scale)
        self.product(low, factors.b, out, dtype=out.dtype)
        return low

    @abstractmethod
    def matmul(self, a: Tensor, b: Matrix, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
        """An ordinary `a @ b` of any strides, added to `into` in place if given. For backward passes."""

    def outer(self, a: Tensor, b: Tensor) -> Tensor:
        """`a.T @ b` in float32. For backward passes."""
        return self.matmul(a.T, b, torch.float32)


class Kernels(Products):
    """The kernels of one device."""

    device: torch.device
    accumulator: str

    def warm_up(self) -> None:
        """Compile what does not depend on the model, so that no first request waits for it."""

    @abstractmethod
    def widened(self, matrix: Matrix) -> Tensor:
        """Its values in bf16."""

    @abstractmethod
    def router(self, names: Sequence[str], slots: int, max_rank: int) -> Router:
        """Empty slots for adapters of the named products."""

    @abstractmethod
    def add_norm(
        self, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, gain_offset: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """`x + branch`, and its RMSNorm."""

    @abstractmethod
    def swiglu(self, gate_up: Tensor) -> Tensor:
        """`silu(gate) * up`, from rows that hold the gate and then up."""

    def adapted_swiglu(self, base: Tensor, low: Tensor, b: Tensor) -> Tensor:
        """SwiGLU of a base product with its LoRA term added. `base` stays as it is."""
        return self.swiglu(self.product(low, b, base.clone()))

    @abstractmethod
    def rotate(
        self, qkv: Tensor, heads: Heads, positions: Tensor, keys: Tensor, values: Tensor, slots: Tensor
    ) -> Tensor:
        """Norm and rotate. Return the queries [rows, heads, size], and store keys and values at `slots`."""

    @abstractmethod
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        """Causal attention, and each row and head's base-2 log-sum-exp (float32, for the backward pass only)."""

    @abstractmethod
    def attend_listed(self, queries: Tensor, keys: Tensor, listed: Listed) -> tuple[Tensor, Tensor]:
        """As `attend`. The keys are [slots, size], and may be some columns of a matrix."""

    @abstractmethod
    def index(self, queries: Tensor, weights: Tensor, keys: Tensor, at: Places, step: int) -> Tensor:
        """The indexer's float32 scores of the keys at every `step`th position. Those past a row's own are undefined."""

    @abstractmethod
    def function(self, x: Tensor, name: FunctionName) -> Tensor:
        """Of each float32."""

    @abstractmethod
    def turn(self, x: Tensor, angles: Tensor, first: int, back: bool) -> Tensor:
        """RoPE on adjacent pairs, from the `first` value of each head. `angles` has a row for each of x."""

    @abstractmethod
    def balance(self, x: Tensor, rounds: int, floor: float) -> tuple[Tensor, Tensor]:
        """Sinkhorn's normalisation of the softmax of float32 [rows, size, size], and each step's divisors."""

    @abstractmethod
    def gate(self, x: Tensor, z: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        """`x * sigmoid(z)`, or with a weight `RMSNorm(x) * silu(z)`. Both are [rows, heads, size]; z may be a view."""

    @abstractmethod
    def delta(
        self, x: Tensor, d: Delta, sequences: Sequences, states: States | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Gated DeltaNet up to its norm, as [rows, heads, size]; and what `delta_backward` wants kept."""

    @abstractmethod
    def choose(self, scores: Tensor, choice: Choice, recorded: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's best experts, those that it uses, and their float32 weights. Ids are int32, in rising order.

        It uses the recorded ones, unless they are -1. One more score, a shared expert's gate, gives one more weight.
        """

    @abstractmethod
    def assign(self, ids: Tensor, experts: int) -> Assignment:
        """From each row's experts."""

    @abstractmethod
    def by_expert(self, assignment: Assignment) -> Products: ...

    @abstractmethod
    def fold(self, payloads: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
        """Sums of bf16 or float16 payloads [rows, count, size], and of one more, by weights [rows, sums, leaves]."""

    @abstractmethod
    def distribution(self, logits: Tensor, sampling: RowSampling, known: Sequence[Tensor] = ()) -> Distribution:
        """Temper and filter float32 logits. `known` has the top and the cut, if those were found elsewhere."""

    @abstractmethod
    def logprobs(self, logits: Tensor, distribution: Distribution, tokens: Tensor | None) -> Tensor:
        """The logprob of one token (int64) a row, or of all tokens; -inf outside the kept set."""

    @abstractmethod
    def draw(self, logits: Tensor, distribution: Distribution, seeds: Tensor, positions: Tensor) -> Tensor:
        """The token that each row's seed draws for the given position (all int64)."""

    @abstractmethod
    def norm_backward(
        self, grad: Tensor, grad_sum: Tensor | None, x: Tensor, weight: Tensor, eps: float, gain_offset: float
    ) -> Tensor:
        """The gradient of `add_norm`'s sum `x`, from those of the norm and of the sum itself."""

    @abstractmethod
    def swiglu_backward(self, grad: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of `gate_up`, and SwiGLU's output again, to bf16 accuracy."""

    def adapted_swiglu_backward(
        self, grad: Tensor, base: Tensor, low: Tensor, b: Tensor, grad_low: Tensor, a: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `base`, and in float32 of `b` and of the next product's `a`. `grad` lacks `grad_low @ a`."""
        gate_up = self.matmul(low, b.T, base.dtype, base.clone())
        grad_base, again = self.swiglu_backward(self.matmul(grad_low, a, grad.dtype, grad), gate_up)
        return grad_base, self.outer(grad_base, low), self.outer(grad_low, again)

    @abstractmethod
    def rotate_backward(self, grads: Sequence[Tensor], qkv: Tensor, heads: Heads, positions: Tensor) -> Tensor:
        """The gradient of `qkv`, from those of the queries, keys and values."""

    @abstractmethod
    def attend_backward(
        self, grad: Tensor, inputs: Sequence[Tensor], out: Tensor, log_sum: Tensor, sequences: Sequences
    ) -> Sequence[Tensor]:
        """The gradients of `inputs`: the queries, keys and values of packed sequences."""

    @abstractmethod
    def listed_slopes(
        self, grad: Tensor, queries: Tensor, keys: Tensor, hidden: Tensor, log_sum: Tensor, mean: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Attention's weights and the gradients of its products, as [rows x heads, keys], and 0 where `hidden`.

        `hidden` is [rows, keys]. `mean` is each output's product with its gradient.
        """

    @abstractmethod
    def gate_backward(
        self, grad: Tensor, x: Tensor, z: Tensor, weight: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The gradients of x and z."""

    @abstractmethod
    def delta_backward(self, grad: Tensor, x: Tensor, kept: Sequence[Tensor], d: Delta, sequences: Sequences) -> Tensor:
        """The gradient of x, but for its output gates."""

    @abstractmethod
    def fold_backward(self, grad: Tensor, payloads: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the payloads and of their weights, which may be some columns of a matrix."""

    @abstractmethod
    def balance_backward(self, grad: Tensor, out: Tensor, divisors: Tensor, floor: float) -> Tensor:
        """The gradient of x, from what `balance` gave."""

    @abstractmethod
    def logprobs_backward(self, grad: Tensor, logits: Tensor, distribution: Distribution, tokens: Tensor) -> Tensor:
        """The gradient of the logits, in bf16, from that of one kept token's logprob a row, which may lie elsewhere."""
