"""Hopper's warp-specialised attention agrees with the plain Triton kernels, which a CPU can interpret."""

from dataclasses import replace

import pytest
import torch

from samebits.kernels import select
from samebits.kernels.records import Sequences
from samebits.prefix_tree import PrefixTree

pytestmark = pytest.mark.gpu

LENGTHS = [1, 150, 2700, 9, 64, 640, 129]
HEAD_SIZE = 128
SUPPORT = "samebits.kernels.gpu.warp_groups._IS_SUPPORTED"


@pytest.fixture
def gpu():
    from samebits.kernels.gpu import warp_groups

    if not warp_groups.supports(random_heads(rows=1, heads=1)):
        pytest.skip("needs a Hopper GPU and the tested Triton")
    return select("cuda")


def random_heads(rows, heads):
    return torch.randn(rows, heads, HEAD_SIZE, device="cuda").bfloat16()


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (3, 1)])
@pytest.mark.parametrize("cached_tokens", [None, 0, 37, 511, 1000])
def test_the_forward_pass_has_the_plain_kernels_bits(gpu, heads, kv_heads, cached_tokens, monkeypatch):
    sequences = Sequences.packed(LENGTHS, gpu.device)
    slots = sum(LENGTHS) + 1000
    if cached_tokens is not None:
        sequences = replace(
            sequences,
            positions=sequences.positions + cached_tokens,
            page_table=torch.stack([torch.randperm(slots, device="cuda") for _ in LENGTHS]).int(),
            table_rows=torch.randperm(len(LENGTHS), device="cuda"),
        )
    queries = random_heads(sum(LENGTHS), heads) * 4
    keys = random_heads(slots, kv_heads)
    values = random_heads(slots, kv_heads)

    runs = [gpu.attend(queries, keys, values, sequences) for _ in range(20)]
    monkeypatch.setattr(SUPPORT, False)
    expected_out, expected_log_sum = gpu.attend(queries, keys, values, sequences)
    for out, log_sum in runs:
        assert torch.equal(out, expected_out)
        assert torch.equal(log_sum, expected_log_sum)


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (3, 1)])
@pytest.mark.parametrize(("band_keys", "span_queries"), [(2048, 16384), (128, 256)])
@pytest.mark.parametrize("shared_lengths", [[0] * len(LENGTHS), [0, 0, 140, 9, 0, 30, 100]], ids=["plain", "trees"])
def test_the_gradients_repeat_and_agree_with_the_plain_kernels(
    gpu, heads, kv_heads, band_keys, span_queries, shared_lengths, monkeypatch
):
    monkeypatch.setattr("samebits.kernels.gpu.attention_backward._BAND_KEYS", band_keys)
    monkeypatch.setattr("samebits.kernels.gpu.attention_backward._SPAN_QUERIES", span_queries)
    tree = PrefixTree(LENGTHS, shared_lengths, gpu.device)
    queries = random_heads(tree.row_count, heads)
    keys = random_heads(tree.row_count, kv_heads)
    values = random_heads(tree.row_count, kv_heads)
    grad = torch.randn_like(queries)
    out, log_sum = gpu.attend(queries, keys, values, tree.sequences)
    reader_ends = tree.reader_ends if tree.forks else None

    def gradients():
        torch.full((1 << 28,), torch.nan, device="cuda")  # Later buffers get this memory, so a stray read shows.
        return gpu.attend_backward(grad, (queries, keys, values), out, log_sum, tree.whole_trees, reader_ends)

    first = gradients()
    for _ in range(20):
        assert all(map(torch.equal, gradients(), first))
    monkeypatch.setattr(SUPPORT, False)
    for ours, expected in zip(first, gradients(), strict=True):
        torch.testing.assert_close(ours, expected, rtol=0.02, atol=0.002)
