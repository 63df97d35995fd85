"""Attention over a prefix tree, with every set of kernels."""

import numpy as np
import pytest
import torch

from samebits import ops
from samebits.batch import Batch
from samebits.kernels.records import QkvLayout
from samebits.prefix_tree import Copies, PrefixTree
from tests.support.assertions import assert_close, assert_same_bits
from tests.support.data import normal

LENGTHS = [9, 140, 75, 75, 90]
SHARED_LENGTHS = [0, 0, 67, 75, 21]


def test_the_example_in_the_docstring():
    tree = PrefixTree(lengths=[5, 5, 3, 2], shared_lengths=[0, 3, 2, 2], device=torch.device("cpu"))
    assert tree.token_rows.tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 5, 6, 0, 1, 7, 0, 1]
    assert tree.sequences.positions.tolist() == [0, 1, 2, 3, 4, 3, 4, 2]
    assert tree.sequences.starts.tolist() == [0, 5, 7, 8]
    assert tree.whole_trees.starts.tolist() == [0, 8]
    assert tree.reader_ends.tolist() == [8, 8, 7, 5, 5, 7, 7, 8]


def test_a_rows_gradient_is_the_sum_of_its_copies(native_kernels):
    device = native_kernels.device
    copies = Copies.of(np.array([2, 0, 2, 2]), rows=4, device=device)
    x = torch.arange(4.0, device=device, requires_grad=True)
    copied = ops.copy_rows(x, copies)
    copied.backward(torch.tensor([1.0, 2.0, 4.0, 8.0], device=device))
    assert copied.tolist() == [2, 0, 2, 2]
    assert x.grad.tolist() == [2, 0, 13, 0]


@pytest.mark.slow_to_interpret
def test_attention_has_the_bits_and_the_gradient_of_whole_sequences(kernels):
    rng = np.random.default_rng(0)
    angles = torch.tensor(rng.uniform(0, 6, size=(max(LENGTHS), 12)), dtype=torch.float32, device=kernels.device)
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)
    layout = QkvLayout(query_heads=4, kv_heads=2, size=24, rope=rope, query_norm=None, key_norm=None, eps=1e-6)
    tree = PrefixTree(LENGTHS, SHARED_LENGTHS, kernels.device)
    to_tokens = Copies.of(tree.token_rows, rows=tree.row_count, device=kernels.device)
    tokens = torch.zeros(sum(LENGTHS), dtype=torch.int64)
    qkv = normal(rng, kernels, tree.row_count, 8 * 24).requires_grad_()
    grad = normal(rng, kernels, len(tokens), 4 * 24)

    shared_batch = Batch.sharing_prefixes(kernels, tokens, tree, lora={})
    shared = ops.copy_rows(ops.attention(shared_batch, "attention", layer=0, qkv=qkv, heads=layout), to_tokens)
    whole_batch = Batch.packed(kernels, tokens, LENGTHS, lora={})
    whole = ops.attention(whole_batch, "attention", layer=0, qkv=ops.copy_rows(qkv, to_tokens), heads=layout)

    assert_same_bits(shared, whole)
    (found,) = torch.autograd.grad(shared, qkv, grad)
    (expected,) = torch.autograd.grad(whole, qkv, grad)
    assert_close(found, expected, 0.01)
