"""Sparse attention (DSA), its indexer, and DeepSeek's compressor of keys: their rules to the bit."""

import numpy as np
import pytest
import torch

from samebits.batch import Batch
from samebits.kernels.records import KeyLocations, SelectedKeys, score_scale
from samebits.layers import rope
from samebits.layers.compressed_attention import _Compressor
from samebits.layers.compressed_cache import Past
from samebits.ops import sparse_attention
from tests.kernels.inputs import on_device, randomise
from tests.support import statement
from tests.support.assertions import assert_same_bits, numpy
from tests.support.data import normal
from tests.support.kernel_checks import check

GEOMETRIES = [(3, 72, 40, True), (18, 24, 24, False)]
if torch.cuda.is_available():
    GEOMETRIES.append((64, 576, 512, True))


def random_key_lists(rng, kernels, counts, cache_slots):
    """Return `SelectedKeys.slots`, with these numbers of keys in the rows."""
    lists = np.full((len(counts), max(counts) + 1), -1, np.int32)
    for row, count in enumerate(counts):
        lists[row, :count] = rng.permutation(cache_slots)[:count]
    return on_device(kernels, lists)


@pytest.mark.parametrize(("heads", "size", "value_size", "with_sinks"), GEOMETRIES)
@pytest.mark.slow_to_interpret
def test_sparse_attention_follows_the_rule_in_any_batch(kernels, heads, size, value_size, with_sinks):
    rng = np.random.default_rng(0)
    counts = [1, 64, 65, 530]
    slots = random_key_lists(rng, kernels, counts, cache_slots=600)
    keys = normal(rng, kernels, 600, size + 8)[:, 8:]  # some columns of a wider matrix
    queries = normal(rng, kernels, 4, heads, size)
    sinks = normal(rng, kernels, heads, scale=4).float() if with_sinks else None

    out, _ = kernels.attend_sparse(queries, keys, SelectedKeys(slots, value_size, score_scale(size), sinks))

    for row, count in enumerate(counts):
        row_keys = numpy(keys[slots[row, :count]])
        row_values = row_keys[:, :value_size]
        expected = statement.attend(numpy(queries[row]), row_keys, row_values, kernels.accumulator, numpy(sinks))
        assert_same_bits(out[row], expected)

    # With more rows, a GPU takes another tile.
    larger_batch = SelectedKeys(slots[:3].repeat(6, 1), value_size, score_scale(size), sinks)
    larger_out, _ = kernels.attend_sparse(queries[:3].repeat(6, 1, 1), keys, larger_batch)
    assert_same_bits(larger_out[-3:], out[:3])


def test_sparse_attentions_gradients_in_several_chunks_agree_with_float64(kernels, monkeypatch):
    monkeypatch.setitem(sparse_attention._CHUNK_SCORE_GRADIENTS, kernels.device.type, 600)
    rng = np.random.default_rng(0)
    slots = random_key_lists(rng, kernels, counts=[1, 70, 9, 30, 2], cache_slots=90)
    sinks = normal(rng, kernels, 3).float()

    def ours(queries, keys):
        selected = SelectedKeys(slots, value_size=16, scale=score_scale(24), sinks=sinks)
        return sparse_attention.attend(kernels, queries, keys, selected)

    def reference(queries, keys):
        outputs = []
        for q, row_slots in zip(queries, slots, strict=True):
            k = keys[row_slots[row_slots >= 0]]
            scores = torch.cat([q @ k.T / 24**0.5, sinks[:, None] * np.log(2)], 1)
            outputs.append(scores.softmax(1)[:, :-1] @ k[:, :16])
        return torch.stack(outputs)

    check(ours, reference, [normal(rng, kernels, 5, 3, 24), normal(rng, kernels, 90, 24)], kernels)


@pytest.mark.parametrize(("step", "paged"), [(1, False), (4, True)])
def test_the_indexer_takes_the_best_keys_and_the_earlier_among_equals(kernels, step, paged):
    rng = np.random.default_rng(0)
    top_k = 7
    positions = [0, 2, 19, 20, 40, 559]
    origins = [2, 2, 0, 0, 1, 1]
    keys = normal(rng, kernels, 9, 24)[rng.integers(9, size=600)]  # so that the cut falls among equal scores
    queries = normal(rng, kernels, 6, 5, 24)
    weights = normal(rng, kernels, 6, 5).float() / 3
    weights[3] = -weights[3].abs()  # the best score is then a zero, of either sign
    page_table = on_device(kernels, np.array([rng.permutation(600) for _ in range(3)]), torch.int32)
    locations = KeyLocations(
        positions=on_device(kernels, positions),
        origins=on_device(kernels, origins),
        page_table=page_table if paged else None,
        position_bound=560,
    )

    scores = kernels.indexer_scores(queries, weights, keys, locations, step)
    selected = sparse_attention.select(kernels, queries, weights, keys, locations, step, top_k)

    for row, (position, origin) in enumerate(zip(positions, origins, strict=True)):
        key_positions = np.arange(step - 1, position + 1, step)
        key_slots = page_table[origin, key_positions] if paged else key_positions + origin
        expected = statement.index(
            numpy(queries[row]), numpy(weights[row]), numpy(keys[key_slots]), kernels.accumulator
        )
        assert_same_bits(scores[row, : len(key_positions)], expected)

        ranking = sorted(range(len(key_positions)), key=lambda key: (-expected[key], key))
        best = sorted(ranking[:top_k])
        padding = [-1] * (top_k - len(best))
        assert selected[row].tolist() == key_positions[best].tolist() + padding


@pytest.mark.parametrize("overlap", [False, True])
def test_the_compressor_follows_the_rule(kernels, overlap):
    rng = np.random.default_rng(0)
    size = 10
    rate = 5
    angles = rope.table({"rope_type": "default", "rope_theta": 100}, 6, 30)
    layer = randomise(_Compressor("c", 24, size, rate, overlap=overlap, eps=1e-6, adapted=False), rng, kernels)
    x = normal(rng, kernels, 20, 24)

    # The sequence of 17 tokens is packed behind another.
    batch = Batch.packed(kernels, [0] * 20, [3, 17], {})
    entries = layer(x, angles.to(kernels.device), batch, Past(), cached_as="attention")[3:]

    projected = statement.linear(numpy(x[3:]), numpy(layer.inputs.weight), kernels.accumulator)
    values, gates = np.split(projected, 2, axis=1)
    gates = gates + np.tile(numpy(layer.bias.weight), (4, 1))[:17]
    expected = np.zeros((17, size), np.float32)
    for start in (0, 5, 10):
        pooled_values = values[start : start + rate, -size:]
        pooled_gates = gates[start : start + rate, -size:]
        if overlap:
            earlier_values = values[start - rate : start, :size] if start else pooled_values * 0
            earlier_gates = gates[start - rate : start, :size] if start else pooled_gates - np.inf
            pooled_values = np.concatenate([earlier_values, pooled_values])
            pooled_gates = np.concatenate([earlier_gates, pooled_gates])
        expected[start + rate - 1] = statement.compress(
            pooled_values, pooled_gates, numpy(layer.norm.weight), 1e-6, numpy(angles[start])
        )
    assert_same_bits(entries, expected)
