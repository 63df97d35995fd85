"""RMSNorm and SwiGLU: their rules to the bit, and their gradients against float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from samebits import ops
from tests.kernels.inputs import SEEDS, few_examples
from tests.support import statement
from tests.support.assertions import assert_close, assert_same_bits, numpy
from tests.support.data import normal
from tests.support.kernel_checks import check, rms


@pytest.mark.parametrize("size", [1, 75, 576, 4096])
@few_examples
@given(seed=SEEDS, rows=st.integers(1, 5), with_branch=st.booleans(), gain_offset=st.sampled_from([0.0, 1.0]))
def test_add_norm_follows_the_rule(kernels, size, seed, rows, with_branch, gain_offset):
    rng = np.random.default_rng(seed)
    x = normal(rng, kernels, rows, size, spread=2)
    weight = normal(rng, kernels, size)
    branch = normal(rng, kernels, rows, size) if with_branch else None

    total, normed = kernels.add_norm(x, branch, weight, eps=1e-5, gain_offset=gain_offset)

    expected_total = statement.bf16(numpy(x) + numpy(branch)) if with_branch else numpy(x)
    gain = numpy(weight) + np.float32(gain_offset)
    assert_same_bits(total, expected_total)
    assert_same_bits(normed, statement.bf16(statement.norm(expected_total, gain, 1e-5)))


def test_add_norms_gradients_agree_with_float64(kernels):
    rng = np.random.default_rng(0)
    weight = normal(rng, kernels, 75)

    def ours(x, branch):
        return torch.stack(ops.add_norm(kernels, x, branch, weight, 1e-5))

    def reference(x, branch):
        return torch.stack([x + branch, rms(x + branch, weight, 1e-5)])

    check(ours, reference, [normal(rng, kernels, 5, 75), normal(rng, kernels, 5, 75)], kernels)


@pytest.mark.parametrize(("rows", "heads", "size"), [(0, 1, 64), (1, 1, 1), (19, 1, 5000), (150, 3, 75)])
@pytest.mark.parametrize("grad_dtype", [torch.bfloat16, torch.float32])
def test_the_gains_gradient_agrees_with_float64_on_some_heads_of_a_wider_tensor(kernels, rows, heads, size, grad_dtype):
    rng = np.random.default_rng(0)
    x = normal(rng, kernels, rows, heads + 2, size)[:, 1:-1]
    grad = normal(rng, kernels, rows, heads + 1, size).to(grad_dtype)[:, 1:]

    expected = (rms(x.double(), 1.0, 1e-5) * grad).sum(dim=(0, 1))
    torch.testing.assert_close(kernels.gain_gradient(grad, x, 1e-5), expected.float(), rtol=1e-4, atol=1e-4)


def test_swiglu_follows_the_rule_for_every_finite_gate(kernels):
    every_bf16 = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(torch.bfloat16)
    gate = every_bf16[every_bf16.isfinite()].view(5, -1).to(kernels.device)
    up = normal(np.random.default_rng(0), kernels, *gate.shape, scale=0.1)

    assert_same_bits(kernels.swiglu(torch.cat([gate, up], 1)), statement.swiglu(numpy(gate), numpy(up)))


@pytest.mark.parametrize("rank", [16, 48, 64, 80])
def test_swiglu_with_a_lora_term_follows_the_rule(kernels, rank):
    rng = np.random.default_rng(0)
    base = normal(rng, kernels, 300, 384)
    lora_hidden = normal(rng, kernels, 300, rank)
    lora_b = normal(rng, kernels, 384, rank)

    result = kernels.adapted_swiglu(base, lora_hidden, lora_b)

    lora_term = statement.accumulate(numpy(lora_hidden), numpy(lora_b), kernels.accumulator)
    gate, up = np.split(statement.bf16(lora_term + numpy(base)), 2, axis=1)
    assert_same_bits(result, statement.swiglu(gate, up))


def test_swiglus_gradient_agrees_with_float64(kernels):
    rng = np.random.default_rng(0)
    gate_up = normal(rng, kernels, 3, 2200, scale=3)
    grad = normal(rng, kernels, 3, 1100)
    exact_gate_up = gate_up.double().requires_grad_()
    gate, up = exact_gate_up.chunk(2, 1)
    exact_out = functional.silu(gate) * up
    exact_out.backward(grad.double())

    grad_gate_up, recomputed = kernels.swiglu_backward(grad, gate_up)

    assert_close(grad_gate_up, exact_gate_up.grad, 0.004)
    assert_close(recomputed, exact_out, 0.004)


@pytest.mark.parametrize(("rank", "down_rank"), [(64, 32), (48, 16), (80, 16)])
def test_the_gradients_of_swiglu_between_two_lora_terms_agree_with_float64(kernels, rank, down_rank):
    rng = np.random.default_rng(0)
    base = normal(rng, kernels, 150, 256)
    lora_hidden = normal(rng, kernels, 150, rank)
    grad = normal(rng, kernels, 150, 128)
    grad_down_hidden = normal(rng, kernels, 150, down_rank)
    lora_b = normal(rng, kernels, 256, rank, scale=0.1)
    down_a = normal(rng, kernels, down_rank, 128, scale=0.1)

    leaves = [x.double().requires_grad_() for x in (base, lora_b, down_a)]
    exact_base, exact_b, exact_a = leaves
    gate, up = (exact_base + lora_hidden.double() @ exact_b.T).chunk(2, 1)
    out = functional.silu(gate) * up
    loss = (out * grad).sum() + (out @ exact_a.T * grad_down_hidden).sum()
    expected_grads = torch.autograd.grad(loss, leaves)

    grads = kernels.adapted_swiglu_backward(grad, base, lora_hidden, lora_b, grad_down_hidden, down_a)

    for found, expected in zip(grads, expected_grads, strict=True):
        assert_close(found, expected, 0.008)
