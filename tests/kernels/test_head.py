"""The head's sampling support, logprobs and draws follow the rule, and its gradients agree with float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits import head
from samebits.head import scoring
from samebits.head.sampling import NO_TOP_K, Sampling
from samebits.head.scoring import repeated
from tests.kernels.inputs import SEEDS, on_device
from tests.support import statement
from tests.support.assertions import assert_same_bits, numpy
from tests.support.data import normal
from tests.support.kernel_checks import check

SAMPLINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([1.0, 0.05, 0.7, 1.3, 50.0]),
    top_k=st.sampled_from([NO_TOP_K, 1, 2, 40, 3000]),
    top_p=st.sampled_from([1.0, 1e-12, 0.3, 0.9, 0.999999]),
    min_p=st.sampled_from([0.0, 1e-13, 0.05, 1.0]),
)


@pytest.mark.parametrize("vocabulary", [3, 4500])
@settings(max_examples=12)
@given(seed=SEEDS, samplings=st.lists(SAMPLINGS, min_size=1, max_size=4), levels=st.sampled_from([0, 0.5, 64]))
def test_logprobs_and_draws_follow_the_rule(kernels, vocabulary, seed, samplings, levels):
    rng = np.random.default_rng(seed)
    rows = len(samplings)
    values = (rng.normal(size=(rows, vocabulary)) * 4).astype(np.float32)
    if levels:  # many equal logits, and zeros of both signs
        values = np.round(values * np.float32(levels)) / np.float32(levels)
    seeds = rng.integers(-(2**63), 2**63, size=rows)
    positions = rng.integers(9999, size=rows)
    tokens = rng.integers(vocabulary, size=rows)

    logits = on_device(kernels, values)
    distribution = kernels.distribution(logits, repeated(samplings, [1] * rows, kernels.device))
    all_logprobs = kernels.logprobs(logits, distribution, None)
    token_logprobs = kernels.logprobs(logits, distribution, on_device(kernels, tokens))
    drawn = kernels.draw(logits, distribution, on_device(kernels, seeds), on_device(kernels, positions))

    for row, sampling in enumerate(samplings):
        expected, masses = statement.head(values[row], *sampling.row)
        assert_same_bits(all_logprobs[row], expected, signed_zeros=True)
        assert_same_bits(token_logprobs[row], expected[tokens[row]], signed_zeros=True)
        assert drawn[row] == statement.draw(masses, int(seeds[row]), int(positions[row]))


def test_nan_logits_give_nan_logprobs_and_a_token_in_range(native_kernels):
    kernels = native_kernels
    logits = torch.full((2, 3000), torch.nan, device=kernels.device)
    samplings = [Sampling(), Sampling(temperature=0.5, top_k=5, top_p=0.5)]
    distribution = kernels.distribution(logits, repeated(samplings, [1, 1], kernels.device))
    ones = on_device(kernels, [1, 1])

    tokens = kernels.draw(logits, distribution, seeds=ones, positions=ones)

    assert all(0 <= token < 3000 for token in tokens.tolist())
    assert kernels.logprobs(logits, distribution, tokens).isnan().all()


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_draws_are_independent_and_follow_the_reported_distribution(native_kernels, varied):
    kernels = native_kernels
    draws = 40_000
    logits = normal(np.random.default_rng(1), kernels, 1, 40, scale=1.5).float().repeat(draws, 1)
    sampling = Sampling(temperature=0.8, top_k=30, top_p=0.95)
    distribution = kernels.distribution(logits, repeated([sampling], [draws], kernels.device))
    probabilities = np.exp(np.float64(numpy(kernels.logprobs(logits, distribution, None)[0])))
    in_support = probabilities > 0
    support_size = in_support.sum()
    assert probabilities.sum() == pytest.approx(1, abs=1e-6)
    assert 5 < support_size < 30

    counter = torch.arange(draws, device=kernels.device)
    noise_inputs = {"seeds": torch.zeros_like(counter), "positions": torch.zeros_like(counter)} | {varied: counter}
    drawn = kernels.draw(logits, distribution, **noise_inputs)

    counts = np.bincount(drawn.tolist(), minlength=40)
    assert not counts[~in_support].any()
    expected_counts = draws * probabilities[in_support]
    chi_square = ((counts[in_support] - expected_counts) ** 2 / expected_counts).sum()
    assert chi_square < support_size + 5 * np.sqrt(2 * support_size)
    repeat_rate = (drawn[1:] == drawn[:-1]).float().mean().item()
    assert repeat_rate == pytest.approx((probabilities**2).sum(), abs=0.01)


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_heads_gradient_in_several_chunks_agrees_with_float64(native_kernels, monkeypatch, recomputes):
    kernels = native_kernels
    monkeypatch.setitem(scoring._CHUNK_LOGITS, kernels.device.type, 1)
    rng = np.random.default_rng(0)
    weight = normal(rng, kernels, 2500, 24, scale=0.3)
    hidden = normal(rng, kernels, 40, 24)
    third_best = (hidden.float() @ weight.float().T).topk(3).indices[:, 2].contiguous()
    sampling = repeated([Sampling(temperature=0.7, top_k=20)], [40], kernels.device)
    query = head.Query(third_best, sampling, plain=recomputes)

    def ours(x):
        return head.score(kernels, x, head.Head(weight), query).logprobs

    def reference(x):
        z = x @ weight.double().T / 0.7
        outside_top_k = z < z.topk(20).values[:, -1:]
        return z.masked_fill(outside_top_k, -torch.inf).log_softmax(-1)[range(40), third_best]

    check(ours, reference, [hidden], kernels)


def test_a_trained_heads_gradients_are_the_same_from_kept_logits_and_from_new_ones(native_kernels, monkeypatch):
    kernels = native_kernels
    monkeypatch.setitem(scoring._CHUNK_LOGITS, kernels.device.type, 1)
    rng = np.random.default_rng(0)
    weight = normal(rng, kernels, 2500, 24, scale=0.3)
    hidden = normal(rng, kernels, 40, 24).requires_grad_()
    leaf = weight.float().requires_grad_()
    query = head.Query(on_device(kernels, list(range(40))), repeated([Sampling(temperature=0.7)], [40], kernels.device))

    def gradients(kept_chunks):
        monkeypatch.setitem(scoring._KEPT_CHUNKS, kernels.device.type, kept_chunks)
        logprobs = head.score(kernels, hidden, head.Head(weight, leaf=leaf), query).logprobs
        return torch.autograd.grad(logprobs.sum(), [hidden, leaf])

    expected = gradients(kept_chunks=0)
    assert all(gradient.any() for gradient in expected)
    for kept_chunks in (2, 3):
        assert all(map(torch.equal, gradients(kept_chunks), expected))


def test_top_p_renormalises_and_dropped_logits_get_no_gradient(kernels):
    logits = on_device(kernels, [[0.5, 0.3, 0.15, 0.05]]).log()
    distribution = kernels.distribution(logits, repeated([Sampling(top_p=0.7)], [1], kernels.device))
    token = on_device(kernels, [0])

    logprob = kernels.logprobs(logits, distribution, token)
    gradient = kernels.logprobs_backward(torch.ones_like(logprob), logits, distribution, token)

    assert logprob.item() == pytest.approx(np.log(0.5 / (0.5 + 0.3)), abs=1e-6)
    assert gradient.tolist() == [[0.375, -0.375, 0, 0]]
