"""The logit edits follow the rule, mean what SGLang's own code means, and pass the gradient on."""

from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits import head
from samebits.head import edited_outputs, scoring
from samebits.head.edited_outputs import EditedOutputs, Output
from samebits.head.sampling import Sampling
from samebits_client import SamplingParams, TokenMasks
from tests.kernels.inputs import SEEDS
from tests.support import statement
from tests.support.assertions import assert_same_bits, numpy
from tests.support.data import normal
from tests.support.kernel_checks import check

VOCABULARY = 23  # so small that outputs repeat their tokens
TOKENS = st.integers(0, VOCABULARY - 1)
PARAMS = st.builds(
    SamplingParams,
    frequency_penalty=st.sampled_from([0.0, 0.1, -0.7, 2.0]),
    presence_penalty=st.sampled_from([0.0, 1.5, -0.3]),
    repetition_penalty=st.sampled_from([1.0, 1.05, 0.3, 1e-6]),
    logit_bias=st.dictionaries(TOKENS, st.sampled_from([0.1, -100.0, 1e30, 1e-40]), max_size=4),
    min_new_tokens=st.sampled_from([0, 1, 6, 99]),
    suppressed_token_ids=st.lists(TOKENS, min_size=1, max_size=3),
)
OUTPUTS = st.lists(
    st.builds(Output, PARAMS, st.lists(TOKENS, min_size=1, max_size=30), st.none()), min_size=1, max_size=4
)


def head_edits(outputs, device):
    """Describe the outputs' rows, end to end, as the trainer and replay do."""
    is_edited = np.concatenate([[bool(output.params.edits)] * len(output.tokens) for output in outputs])
    tensors = edited_outputs.to_tensors([output for output in outputs if output.params.edits], is_edited)
    return EditedOutputs.from_tensors(tensors, device)


def steps(outputs):
    """Return each row's settings, with the tokens that its output had before it."""
    return [(output.params, output.tokens[:index]) for output in outputs for index in range(len(output.tokens))]


def stated(logits, outputs):
    rows = zip(numpy(logits), steps(outputs), strict=True)
    return np.stack([statement.edit(row, earlier_tokens, params) for row, (params, earlier_tokens) in rows])


def random_logits(seed, outputs, device):
    logits = np.random.default_rng(seed).normal(scale=3, size=(len(steps(outputs)), VOCABULARY))
    return torch.tensor(logits, dtype=torch.float32, device=device)


@settings(max_examples=40)
@given(seed=SEEDS, outputs=OUTPUTS, chunk_rows=st.sampled_from([3, 16, 200]), shard_start=TOKENS)
def test_edits_follow_the_rule_in_any_chunks_and_shards(native_kernels, seed, outputs, chunk_rows, shard_start):
    logits = random_logits(seed, outputs, native_kernels.device)
    expected = stated(logits, outputs)
    edited = head_edits(outputs, native_kernels.device)
    for start in range(0, len(logits), chunk_rows):
        rows = slice(start, start + chunk_rows)
        for token_ids in (range(shard_start), range(shard_start, VOCABULARY)):
            edits = edited.edits(rows, token_ids, VOCABULARY)
            if edits:
                edits.apply(logits[rows, token_ids.start : token_ids.stop])
    assert_same_bits(logits, expected)


@settings(max_examples=20)
@given(seed=SEEDS, outputs=OUTPUTS, chunk_rows=st.sampled_from([3, 200]), shard_start=TOKENS)
def test_recorded_masks_follow_the_rule_in_any_chunks_and_shards(
    native_kernels, seed, outputs, chunk_rows, shard_start
):
    logits = random_logits(seed, outputs, native_kernels.device)
    generator = np.random.default_rng(seed)
    choices = [None, [VOCABULARY - 1], [0, 8], list(range(1, VOCABULARY))]
    sets = [[choices[generator.integers(4)] for _ in output.tokens] for output in outputs]
    expected = stated(logits, outputs)
    for row, allowed in enumerate(chain.from_iterable(sets)):
        if allowed is not None:
            expected[row, np.setdiff1d(range(VOCABULARY), allowed)] = -np.inf

    masked = [each._replace(masks=TokenMasks.from_token_ids(ids)) for each, ids in zip(outputs, sets, strict=True)]
    tensors = edited_outputs.to_tensors(masked, is_edited=np.ones(len(logits), dtype=bool))
    edited = EditedOutputs.from_tensors(tensors, native_kernels.device)
    for start in range(0, len(logits), chunk_rows):
        rows = slice(start, start + chunk_rows)
        for token_ids in (range(shard_start), range(shard_start, VOCABULARY)):
            edited.edits(rows, token_ids, VOCABULARY).apply(logits[rows, token_ids.start : token_ids.stop])
    assert_same_bits(logits, expected)


@pytest.mark.full  # importing SGLang takes several seconds
def test_the_rule_gives_the_bits_of_sglangs_own_uncompiled_code():
    from tests.support.sglang_edits import edit_as_sglang

    @settings(max_examples=200)
    @given(seed=SEEDS, outputs=OUTPUTS)
    def compare(seed, outputs):
        device = torch.device("cpu")
        logits = random_logits(seed, outputs, device)
        expected = edit_as_sglang(logits, steps(outputs))
        edits = head_edits(outputs, device).edits(slice(None), range(VOCABULARY), VOCABULARY)
        if edits:
            edits.apply(logits)
        assert_same_bits(logits, expected)

    compare()


EVERY_EDIT = SamplingParams(
    frequency_penalty=0.3,
    presence_penalty=-0.6,
    repetition_penalty=1.9,
    logit_bias={3: 1.5, 20: -2.0},
    min_new_tokens=9,
    suppressed_token_ids=[21, 22],
)


def edited_in_float64(logits, outputs):
    rows = []
    for row, (params, earlier_tokens) in zip(logits, steps(outputs), strict=True):
        counts = row.new_tensor(np.bincount(earlier_tokens, minlength=VOCABULARY))
        lowered = row - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
        scaled = lowered * params.repetition_penalty ** -(lowered.detach().sign() * (counts > 0))
        added = torch.zeros_like(row)
        for token, bias in (params.logit_bias or {}).items():
            added[token] = bias
        if len(earlier_tokens) < params.min_new_tokens:
            added[list(params.suppressed_token_ids)] = -torch.inf
        rows.append(scaled + added)
    return torch.stack(rows)


@pytest.mark.parametrize("wanted", ["logprobs", "plain logprobs too", "alternatives too"])
def test_the_gradient_through_the_edits_agrees_with_float64(native_kernels, monkeypatch, wanted):
    kernels = native_kernels
    monkeypatch.setitem(scoring._CHUNK_LOGITS, kernels.device.type, 1)
    rng = np.random.default_rng(0)
    all_params = [EVERY_EDIT, SamplingParams(), SamplingParams(repetition_penalty=0.4)]
    outputs = [Output(params, rng.integers(21, size=20).tolist()) for params in all_params]
    tokens = torch.tensor(np.concatenate([output.tokens for output in outputs]), device=kernels.device)
    alternatives = torch.tensor(rng.integers(21, size=(len(tokens), 3)), device=kernels.device)
    weight = normal(rng, kernels, VOCABULARY, 24, scale=0.3)
    query = head.Query(
        tokens,
        head.repeated([Sampling(temperature=0.7)], [len(tokens)], kernels.device),
        plain=wanted == "plain logprobs too",
        alternatives=alternatives if wanted == "alternatives too" else None,
        edits=head_edits(outputs, kernels.device),
    )

    def ours(x):
        scores = head.score(kernels, x, head.Head(weight), query)
        return torch.cat([scores.logprobs, scores.plain_logprobs, scores.alternative_logprobs.flatten()])

    def reference(x):
        logits = x @ weight.double().T
        logprobs = (edited_in_float64(logits, outputs) / 0.7).log_softmax(-1)
        parts = [logprobs.gather(1, tokens[:, None])]
        if query.plain:
            parts.append(logits.log_softmax(-1).gather(1, tokens[:, None]))
        if query.alternatives is not None:
            parts.append(logprobs.gather(1, alternatives))
        return torch.cat([part.flatten() for part in parts])

    check(ours, reference, [normal(rng, kernels, len(tokens), 24)], kernels)


def test_a_token_that_is_held_back_has_no_probability_and_no_gradient(native_kernels):
    kernels = native_kernels
    rng = np.random.default_rng(0)
    output = Output(SamplingParams(min_new_tokens=2, suppressed_token_ids=[5]), [5, 5, 5])
    tokens = torch.tensor(output.tokens, device=kernels.device)
    query = head.Query(tokens, head.unfiltered(3, kernels.device), edits=head_edits([output], kernels.device))
    hidden = normal(rng, kernels, 3, 24).requires_grad_()

    logprobs = head.score(kernels, hidden, head.Head(normal(rng, kernels, VOCABULARY, 24, scale=0.3)), query).logprobs
    logprobs.backward(torch.ones_like(logprobs))

    assert (logprobs == -torch.inf).tolist() == [True, True, False]
    assert hidden.grad.any(dim=1).tolist() == [False, False, True]
