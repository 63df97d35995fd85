"""The kernels of a GPU: Triton, with cuBLAS for large matmuls.

The forward kernels follow docs/arithmetic.md to the bit, and are batch-invariant. Each is launched with `EXACT`, takes
its sums in an order that no tile shape changes, and uses the functions of `scalar` in place of the GPU's own. The
backward kernels use ordinary numerics, but add no float atomically, so that a run repeats.

To start reading, try `norm` for a small kernel, `matmul`, and then `online_softmax` with `attention`.

In a kernel, `x_ptr` is one address and `x_ptrs` a tile of them. Capitals are compile-time constants, apart from a
matmul's M, N and K. A `BLOCK_` size is a power of two, so it may be padded, and a mask then says what is real. A
pointer that is None switches a feature off when the kernel is compiled.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.errors import UnsupportedError
from samebits.kernels.gpu import (
    attention,
    attention_backward,
    gated_deltanet,
    gated_deltanet_backward,
    head,
    hyper_connections,
    indexer,
    integer_squares,
    lora_swiglu,
    moe_routing,
    norm,
    output_gate,
    quantised,
    rope,
    sparse_attention,
    sparse_attention_backward,
    swiglu,
    unary,
    weighted_sum,
)
from samebits.kernels.gpu.cublas import MatmulDispatcher, ordinary_matmul
from samebits.kernels.gpu.grouped_matmul import GroupedMatmuls
from samebits.kernels.gpu.matmul import FEW_ROWS
from samebits.kernels.gpu.mixed_lora import GpuLoraSlots
from samebits.kernels.interface import Kernels, LoraSlots, Matmuls
from samebits.kernels.quantised import Matrix, Quantised
from samebits.kernels.records import ExpertAssignment


class GpuKernels(Kernels):
    """`Kernels` on one NVIDIA GPU. That class documents each method."""

    def __init__(self, device: torch.device, accumulator: str) -> None:
        self.device = device
        self.accumulator = accumulator
        self.matmuls = MatmulDispatcher()

    @staticmethod
    def for_device(device: torch.device) -> "GpuKernels":
        """Return the kernels of a GPU, and make it the current device, since Triton launches there."""
        index = torch.cuda.current_device() if device.index is None else device.index
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            raise UnsupportedError(f"{torch.cuda.get_device_name(device)} has no bf16 tensor cores")
        return GpuKernels(device, accumulator="hopper" if major == 9 else f"sm_{major}{minor}")

    def matmul(
        self,
        x: Tensor,
        weight: Matrix,
        addend: Tensor | None = None,
        scale: float = 1.0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        # For few rows, reading the weight is most of the work. For many, it pays to dequantise it once, for cuBLAS.
        if isinstance(weight, Quantised) and len(x) <= FEW_ROWS:
            return quantised.quantised_matmul(x, weight, dtype=dtype, bias=addend)
        return self.matmuls(x, self.dequantise(weight), addend=addend, scale=scale, dtype=dtype)

    def backward_matmul(self, a: Tensor, b: Matrix, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
        return ordinary_matmul(a, self.dequantise(b), dtype, into=into)

    def lora_slots(self, names: Sequence[str], slots: int, max_rank: int) -> LoraSlots:
        return GpuLoraSlots(self, names, slots=slots, max_rank=max_rank)

    def by_expert(self, assignment: ExpertAssignment) -> Matmuls:
        return GroupedMatmuls(assignment)

    def adapted_swiglu(self, base: Tensor, lora_hidden: Tensor, lora_b: Tensor) -> Tensor:
        if lora_swiglu.can_fuse(size=len(lora_b) // 2, rank=lora_hidden.shape[1]):
            return lora_swiglu.lora_swiglu(base, lora_hidden=lora_hidden, lora_b=lora_b)
        return super().adapted_swiglu(base, lora_hidden, lora_b)

    def adapted_swiglu_backward(
        self,
        grad: Tensor,
        base: Tensor,
        lora_hidden: Tensor,
        lora_b: Tensor,
        grad_down_hidden: Tensor,
        down_lora_a: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if lora_swiglu.can_fuse(size=len(lora_b) // 2, rank=max(lora_hidden.shape[1], len(down_lora_a))):
            return lora_swiglu.lora_swiglu_backward(
                grad,
                base,
                lora_hidden=lora_hidden,
                lora_b=lora_b,
                grad_down_hidden=grad_down_hidden,
                down_lora_a=down_lora_a,
            )
        return super().adapted_swiglu_backward(
            grad,
            base,
            lora_hidden=lora_hidden,
            lora_b=lora_b,
            grad_down_hidden=grad_down_hidden,
            down_lora_a=down_lora_a,
        )

    # The backward passes come first, since some forward ones then take their module's name in this class.
    norm_backward = staticmethod(norm.norm_backward)
    gain_gradient = staticmethod(norm.gain_gradient)
    swiglu_backward = staticmethod(swiglu.swiglu_backward)
    qkv_rope_backward = staticmethod(rope.qkv_rope_backward)
    attend_backward = staticmethod(attention_backward.attend_backward)
    sparse_attention_gradients = staticmethod(sparse_attention_backward.sparse_attention_gradients)
    delta_rule_backward = staticmethod(gated_deltanet_backward.delta_rule_backward)
    weighted_sum_backward = staticmethod(weighted_sum.weighted_sum_backward)
    sinkhorn_backward = staticmethod(hyper_connections.sinkhorn_backward)
    output_gate_backward = staticmethod(output_gate.output_gate_backward)
    logprobs_backward = staticmethod(head.logprobs_backward)

    dequantise = staticmethod(quantised.dequantise)
    add_norm = staticmethod(norm.add_norm)
    swiglu = staticmethod(swiglu.swiglu)
    qkv_rope = staticmethod(rope.qkv_rope)
    interleaved_rope = staticmethod(rope.interleaved_rope)
    output_gate = staticmethod(output_gate.output_gate)
    attend = staticmethod(attention.attend)
    attend_sparse = staticmethod(sparse_attention.attend_sparse)
    indexer_scores = staticmethod(indexer.indexer_scores)
    unary = staticmethod(unary.unary)
    sinkhorn = staticmethod(hyper_connections.sinkhorn)
    delta_rule = staticmethod(gated_deltanet.delta_rule)
    route = staticmethod(moe_routing.route)
    sort_by_expert = staticmethod(moe_routing.sort_by_expert)
    weighted_sum = staticmethod(weighted_sum.weighted_sum)
    distribution = staticmethod(head.distribution)
    logprobs = staticmethod(head.logprobs)
    draw = staticmethod(head.draw)
    integer_squares = staticmethod(integer_squares.integer_squares)
