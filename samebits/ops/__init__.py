"""The kernels under autograd.

Each operation calls the same forward kernels with gradients as without, which is why the trainer's logprobs equal the
sampler's. Only forward passes must be bitwise identical. Backward passes use ordinary numerics, but add no float
atomically, so that a training run repeats.
"""

from samebits.ops.copies import copy_rows, sum_copies
from samebits.ops.grouped_query import attention, gated_attention
from samebits.ops.matmul import (
    TrainableLoraTerm,
    affine,
    by_head,
    input_gradient,
    leaves,
    linear,
    lora_gradients,
    lora_hidden_gradient,
    project,
)
from samebits.ops.mlp import AdaptedMatmul, activate, adapted_mlp
from samebits.ops.norm import add_norm, rms_norm
from samebits.ops.trained import embedded, running_gradient, with_leaf

__all__ = [
    "AdaptedMatmul",
    "TrainableLoraTerm",
    "activate",
    "adapted_mlp",
    "add_norm",
    "affine",
    "attention",
    "by_head",
    "copy_rows",
    "embedded",
    "gated_attention",
    "input_gradient",
    "leaves",
    "linear",
    "lora_gradients",
    "lora_hidden_gradient",
    "project",
    "rms_norm",
    "running_gradient",
    "sum_copies",
    "with_leaf",
]
