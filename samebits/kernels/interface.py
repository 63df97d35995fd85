"""The kernels that a device must provide, with the shapes and the meaning of each.

Forward kernels are batch-invariant: the bits of a row's result do not depend on the other rows, on how its sequence
is split into prefill and decode, or on the thread count. docs/arithmetic.md gives the rule of each, to the bit.
Backward kernels use ordinary numerics, but they add no float atomically, so a run repeats exactly.

A batch is flat: a *row* is one token of one of its sequences. Tensors are contiguous and bf16 unless a docstring
says otherwise. Methods that are not abstract are written in terms of the others, and a device may fuse them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

from samebits.kernels.quantised import Matrix
from samebits.kernels.records import (
    DeltaNetWeights,
    Distribution,
    ExpertAssignment,
    ExpertChoice,
    KeyLocations,
    LoraTerm,
    QkvLayout,
    RecurrentStates,
    RowSampling,
    SelectedKeys,
    Sequences,
)

FunctionName = Literal["exp", "sigmoid", "softplus", "sqrt"]


class LoraSlots(Protocol):
    """The adapters that a sampler has loaded, in numbered slots, for batches whose rows use different adapters."""

    def assign(self, slot: int, terms: Mapping[str, LoraTerm]) -> None:
        """Put an adapter's LoRA weights, by the name of their matmul, in a slot. The caller keeps them alive."""

    def matmul(
        self,
        name: str,
        x: Tensor,
        slots: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        dtype: torch.dtype,
        assignment: ExpertAssignment | None = None,
    ) -> Tensor:
        """Return the named matmul of x [rows, inputs], with each row's own LoRA term, as [rows, outputs].

        `slots` is int32 [rows]. A row gets the bits of `Kernels.matmul` followed by `Kernels.add_lora` with the
        adapter in its slot. With an `assignment`, the weight and the shapes are those of `Kernels.by_expert`.
        """


class Matmuls(ABC):
    """Matmuls, forward and backward. The shapes below are those of a dense layer.

    The grouped matmuls from `Kernels.by_expert` differ in two ways. Each weight has a leading dimension of experts,
    and may be a view if it is bf16. And the result has a row for each token-expert assignment; x has one for each
    assignment too, or else one for each token.
    """

    @abstractmethod
    def matmul(
        self,
        x: Tensor,
        weight: Matrix,
        addend: Tensor | None = None,
        scale: float = 1.0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        """Return `x @ weight.T * scale + addend` as [rows, outputs], rounded once to `dtype` (bf16 or float32).

        x is [rows, inputs] and `weight` is [outputs, inputs]. The float32 accumulator takes the inputs in order,
        with no split-K. The addend is a bias [outputs], or else a matrix of `dtype` that the result overwrites.
        """

    def add_lora(self, x: Tensor, lora: LoraTerm, out: Tensor) -> Tensor:
        """Add the LoRA term of x [rows, inputs] in place to `out` [rows, outputs], the finished base matmul.

        Returns the LoRA hidden activations [rows, rank], which the backward pass needs.
        """
        lora_hidden = self.matmul(x, lora.lora_a, scale=lora.scale)
        self.matmul(lora_hidden, lora.lora_b, addend=out, dtype=out.dtype)
        return lora_hidden

    @abstractmethod
    def backward_matmul(self, a: Tensor, b: Matrix, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
        """Return `a @ b` as [M, N], from [M, K] and [K, N] of any strides. It is added to `into` in place, if given.

        This one is not batch-invariant, so only backward passes may use it.
        """

    def weight_gradient(self, grad: Tensor, x: Tensor, into: Tensor | None = None) -> Tensor:
        """Return `grad.T @ x` as float32 [outputs, inputs]. It is added to `into` in place, if given.

        `grad` is the gradient of a matmul's result [rows, outputs], and `x` is that matmul's input [rows, inputs].
        """
        return self.backward_matmul(grad.T, x, torch.float32, into=into)


class Kernels(Matmuls):
    """The kernels of one device."""

    device: torch.device
    accumulator: str  # how a matmul adds its terms, such as "fma" or "hopper": all that differs between devices

    def warm_up(self) -> None:
        """Compile what does not depend on the model, so that no first request waits for it."""

    # Weights

    @abstractmethod
    def dequantise(self, matrix: Matrix) -> Tensor:
        """Return a matrix's values in bf16. One that is not quantised is returned as it is."""

    @abstractmethod
    def lora_slots(self, names: Sequence[str], slots: int, max_rank: int) -> LoraSlots:
        """Return that many empty slots, for adapters of the named matmuls."""

    # The dense transformer

    @abstractmethod
    def add_norm(
        self, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, gain_offset: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Return the residual sum `x + branch` and its RMSNorm. All four are [rows, size].

        The norm reads the rounded sum, and its gain is `weight + gain_offset`. Without a branch, the sum is x.
        """

    @abstractmethod
    def swiglu(self, gate_up: Tensor) -> Tensor:
        """Return `silu(gate) * up` as [rows, size], from [rows, 2 * size] that holds the gate and then up."""

    def adapted_swiglu(self, base: Tensor, lora_hidden: Tensor, lora_b: Tensor) -> Tensor:
        """Return the SwiGLU of `base + lora_hidden @ lora_b.T` as [rows, size], and leave `base` as it is.

        `base` is the base matmul [rows, 2 * size], `lora_hidden` is [rows, rank], and `lora_b` is [2 * size, rank].
        """
        gate_up = self.matmul(lora_hidden, lora_b, addend=base.clone())
        return self.swiglu(gate_up)

    @abstractmethod
    def qkv_rope(
        self, qkv: Tensor, layout: QkvLayout, positions: Tensor, keys: Tensor, values: Tensor, slots: Tensor
    ) -> Tensor:
        """Apply QK-norm and RoPE, write the KV cache, and return the queries [rows, query heads, size].

        `qkv` is [rows, (query heads + 2 * KV heads) * size]. `keys` and `values` are the cache, [cache slots, KV heads,
        size]. `positions` and `slots` are int64 [rows]: each row's place in its sequence, and in the cache.
        """

    @abstractmethod
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        """Return causal grouped-query attention, and its base-2 log-sum-exp.

        The queries and the output are [rows, query heads, size]. The keys and values are [cache slots, KV heads, size].
        The log-sum-exp is float32 [rows, query heads]. Its bits are not specified: it is for the backward pass only.
        """

    # MLA and sparse attention (DSA)

    @abstractmethod
    def attend_sparse(self, queries: Tensor, keys: Tensor, selected: SelectedKeys) -> tuple[Tensor, Tensor]:
        """Return attention over each row's selected keys [rows, heads, value size], and a log-sum-exp as `attend` does.

        The queries are [rows, heads, size]. All heads share the keys [cache slots, size], which may be some columns
        of a wider matrix.
        """

    @abstractmethod
    def indexer_scores(
        self, queries: Tensor, weights: Tensor, keys: Tensor, locations: KeyLocations, step: int
    ) -> Tensor:
        """Return the indexer's scores, by which a row selects its keys, as float32 [rows, position bound // step].

        A key stands at the end of every `step` positions. Its score is the sum over heads of `relu(q . key) * weight`,
        from queries [rows, heads, size], float32 weights [rows, heads] and keys [cache slots, size]. The scores of
        keys past a row's own position are undefined.
        """

    @abstractmethod
    def interleaved_rope(self, x: Tensor, angles: Tensor, first_rotated: int, *, inverse: bool) -> Tensor:
        """Return x [rows, ..., size] with RoPE on adjacent values, from index `first_rotated` of each head on.

        `angles` is float32 [rows, rotated size]: the cosines, then the sines. `inverse` rotates the other way.
        """

    # Small float32 functions

    @abstractmethod
    def unary(self, x: Tensor, name: FunctionName) -> Tensor:
        """Return the named function of each value of a float32 tensor. torch's own differ between devices."""

    @abstractmethod
    def sinkhorn(self, x: Tensor, rounds: int, floor: float) -> tuple[Tensor, Tensor]:
        """Return the nearly doubly stochastic matrices that mix hyper-connections' streams, and each step's divisors.

        x and the result are float32 [rows, size, size]. After a softmax, columns and rows are normalised in turn, with
        `floor` added to each divisor. The divisors, for the backward pass, are float32 [rows, 2 * rounds - 1, size].
        """

    # Gated DeltaNet

    @abstractmethod
    def output_gate(self, x: Tensor, z: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        """Return `x * sigmoid(z)` or, with a norm's weight [size], `RMSNorm(x) * silu(z)`.

        x, z and the result are [rows, heads, size], and z may be a view.
        """

    @abstractmethod
    def delta_rule(
        self, x: Tensor, layer: DeltaNetWeights, sequences: Sequences, states: RecurrentStates | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Run Gated DeltaNet's convolution and recurrence on x [rows, sum(layer.widths)], token by token.

        A sequence continues from its entry in `states`, which is updated in place. Returns the output before the gated
        norm, [rows, value heads, value size], and the tensors that this device's `delta_rule_backward` wants saved.
        """

    # Mixtures of experts

    @abstractmethod
    def route(self, scores: Tensor, choice: ExpertChoice, recorded: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's best experts, the experts that it uses, and the weights of those it uses.

        `scores` is float32 [rows, experts]. Ids are int32 [rows, count], in rising order, and the weights are float32
        of the same shape. A row uses its `recorded` experts (routing replay), or its best ones where those are -1.
        One more column of scores, a shared expert's gate, gives one more column of weights.
        """

    @abstractmethod
    def sort_by_expert(self, ids: Tensor, experts: int) -> ExpertAssignment:
        """Sort the token-expert assignments by expert, from each row's experts (int32 [rows, count])."""

    @abstractmethod
    def by_expert(self, assignment: ExpertAssignment) -> Matmuls:
        """Return the grouped matmuls that multiply each assignment's row by its own expert's weight."""

    @abstractmethod
    def weighted_sum(self, vectors: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
        """Return weighted pairwise sums of each row's vectors, as [rows, sums, size] in their dtype.

        The vectors are `vectors` (bf16 or float16 [rows, count, size]) and then, if given, `shared` [rows, size].
        `weights` is float32 [rows, sums, vectors]. This combines the outputs of experts, and mixes residual streams.
        """

    # The head

    @abstractmethod
    def distribution(self, logits: Tensor, sampling: RowSampling, known: Sequence[Tensor] = ()) -> Distribution:
        """Find each row's sampling support and its total mass, from float32 logits [rows, vocabulary].

        `known` is the distribution's `top` and `cut` if they were found elsewhere, as with a sharded vocabulary.
        """

    @abstractmethod
    def logprobs(self, logits: Tensor, distribution: Distribution, tokens: Tensor | None) -> Tensor:
        """Return the float32 logprobs of `tokens` (int64 [rows]) or, without them, all of them as [rows, vocabulary].

        A token outside the sampling support has -inf.
        """

    @abstractmethod
    def draw(self, logits: Tensor, distribution: Distribution, seeds: Tensor, positions: Tensor) -> Tensor:
        """Return the token that each row's seed draws for its position. All three are int64 [rows]."""

    # Backward passes. `grad` is the gradient of the forward kernel's result, and has its shape.

    @abstractmethod
    def norm_backward(
        self, grad: Tensor, grad_sum: Tensor | None, x: Tensor, weight: Tensor, eps: float, gain_offset: float
    ) -> Tensor:
        """Return the gradient of `add_norm`'s sum x [rows, size], from those of the norm and of the sum's other use."""

    @abstractmethod
    def gain_gradient(self, grad: Tensor, x: Tensor, eps: float) -> Tensor:
        """Return the float32 gradient [size] of the weight of an RMSNorm that norms each head of x [rows, heads, size].

        `grad` may be float32, and either tensor may be some heads of a wider one.
        """

    @abstractmethod
    def swiglu_backward(self, grad: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient of `gate_up`, and SwiGLU's output recomputed to bf16 accuracy."""

    def adapted_swiglu_backward(
        self,
        grad: Tensor,
        base: Tensor,
        lora_hidden: Tensor,
        lora_b: Tensor,
        grad_down_hidden: Tensor,
        down_lora_a: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Go back through `adapted_swiglu`, and through LoRA's A of the down projection that follows it.

        `down_lora_a` is that A [rank, size], and `grad_down_hidden` the gradient of its result [rows, rank]. `grad`
        still lacks their share, `grad_down_hidden @ down_lora_a`, and may be overwritten. Returns the gradients of
        `base` and, in float32, of `lora_b` and `down_lora_a`.
        """
        gate_up = self.backward_matmul(lora_hidden, lora_b.T, base.dtype, into=base.clone())
        grad = self.backward_matmul(grad_down_hidden, down_lora_a, grad.dtype, into=grad)
        grad_base, activations = self.swiglu_backward(grad, gate_up)
        grad_lora_b = self.weight_gradient(grad_base, lora_hidden)
        grad_down_lora_a = self.weight_gradient(grad_down_hidden, activations)
        return grad_base, grad_lora_b, grad_down_lora_a

    @abstractmethod
    def qkv_rope_backward(self, grads: Sequence[Tensor], qkv: Tensor, layout: QkvLayout, positions: Tensor) -> Tensor:
        """Return the gradient of `qkv`, from those of the queries, keys and values, each [rows, its heads, size]."""

    @abstractmethod
    def attend_backward(
        self,
        grad: Tensor,
        inputs: Sequence[Tensor],
        out: Tensor,
        log_sum_exp: Tensor,
        sequences: Sequences,
        reader_ends: Tensor | None = None,
    ) -> Sequence[Tensor]:
        """Return the gradients of `inputs`, the queries, keys and values of packed sequences, in bf16 or float32.

        `out` and `log_sum_exp` are what `attend` returned. With `reader_ends` (int32 [rows]), each sequence is a prefix
        tree: a row's key is seen from that row on, and only by the rows before its entry.
        """

    @abstractmethod
    def sparse_attention_gradients(
        self,
        grad: Tensor,
        queries: Tensor,
        keys: Tensor,
        masked_out: Tensor,
        log_sum_exp: Tensor,
        output_dot_grad: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        """Return attention's probabilities, and the gradient of `queries @ keys.T`. Both are [rows * heads, keys].

        `grad` and `queries` have a row for each row and head, as do the float32 vectors `log_sum_exp` and
        `output_dot_grad`, each output's dot product with its gradient. Both results are 0 where the mask `masked_out`
        [rows, keys] is set.
        """

    @abstractmethod
    def output_gate_backward(
        self, grad: Tensor, x: Tensor, z: Tensor, weight: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of `output_gate`'s x and z."""

    @abstractmethod
    def delta_rule_backward(
        self, grad: Tensor, x: Tensor, saved: Sequence[Tensor], layer: DeltaNetWeights, sequences: Sequences
    ) -> Tensor:
        """Return the gradient of `delta_rule`'s x. `saved` is what it wanted saved.

        The columns of the output gates are left for the caller to fill.
        """

    @abstractmethod
    def weighted_sum_backward(self, grad: Tensor, vectors: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of `vectors` and of their weights, which may be some columns of a wider tensor."""

    @abstractmethod
    def sinkhorn_backward(self, grad: Tensor, out: Tensor, divisors: Tensor, floor: float) -> Tensor:
        """Return the gradient of `sinkhorn`'s x, from the two tensors that it returned."""

    @abstractmethod
    def logprobs_backward(self, grad: Tensor, logits: Tensor, distribution: Distribution, tokens: Tensor) -> Tensor:
        """Return the gradient of the logits in bf16, from that of one token's logprob a row (float32 [rows]).

        The token is in the sampling support, which counts as a constant. Its id may lie outside these logits, on
        another shard of the vocabulary.
        """

    # The optimizer

    @abstractmethod
    def integer_squares(self, x: Tensor, unit: Tensor) -> Tensor:
        """Round each `(x / unit)^2` to the nearest integer, and return int64 [parts] that add up to their total.

        x is float32 [values]. `unit` is a float32 scalar, and no value is more than 2^19 times as large.
        """
