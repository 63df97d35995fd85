"""A trained embedding's gradient."""

import numpy as np
import torch

from samebits import ops
from tests.kernels.inputs import on_device


def test_each_token_gets_the_sum_of_its_rows_over_all_micro_batches(native_kernels):
    rng = np.random.default_rng(0)
    leaf = torch.zeros(50, 8, device=native_kernels.device, requires_grad=True)
    expected = np.zeros((50, 8))
    for rows in (1, 300, 7):
        tokens = rng.integers(0, 20, rows) * 2
        grad = rng.integers(-9, 9, (rows, 8))  # whose sums are exact
        np.add.at(expected, tokens, grad)

        ids = on_device(native_kernels, tokens.tolist())
        embeddings = ops.embedded(leaf.detach()[ids].bfloat16(), ids, leaf)
        embeddings.backward(on_device(native_kernels, grad.tolist()).bfloat16())
        assert leaf.grad.tolist() == expected.tolist()
