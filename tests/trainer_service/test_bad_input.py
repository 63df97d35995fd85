"""Bad data, options and settings are refused by name, and change nothing."""

import numpy as np
import pytest
import torch

from samebits_client import AdamParams, Datum, ModelInput, SampledSpan, SamplingParams
from tests.support.assertions import refused
from tests.support.data import supervised
from tests.trainer_service.helpers import LONG, SHORT, gradient_of


def with_span(start, end, kept_sets=None, **sampling):
    span = SampledSpan(start, end, SamplingParams(**sampling), kept_sets=kept_sets)
    return Datum(SHORT.model_input, SHORT.loss_fn_inputs, [span])


BAD_DATA = {
    "input_tokens[1] is 301": Datum(ModelInput.from_ints([5, 301]), {"target_tokens": [1, 2]}),
    "input_tokens[0] is -100": Datum(ModelInput.from_ints([-100]), {"target_tokens": [1]}),
    "target_tokens[6] is -1": SHORT.with_inputs(target_tokens=[1, 2, 3, 4, 5, 6, -1]),
    "target_tokens has 6 values, but input_tokens has 7": SHORT.with_inputs(target_tokens=[1] * 6),
    "target_tokens has 0 values": Datum(ModelInput.from_ints([5]), {}),
    "weights has 8 values": SHORT.with_inputs(weights=[1] * 8),
    "weights[2] is nan": SHORT.with_inputs(weights=[1, 1, np.nan, 1, 1, 1, 1]),
    "advantages[0] is inf": SHORT.with_inputs(advantages=[np.inf] * 7),
    "input_tokens has 2305 tokens, more than the context length of 2304": supervised(0, 2305),
    "input_tokens has 0 tokens": Datum(ModelInput.from_ints([]), {}),
    "sampled_spans[0]: [3, 8)": with_span(3, 8),
    "sampled_spans[0]: top_p": with_span(0, 7, top_p=0),
    "sampled_spans[0]: temperature": with_span(0, 7, temperature=np.nan),
    "sampled_spans[0]: kept_sets": with_span(0, 2, kept_sets=[[1]]),
}
BAD_CALLS = [  # the data, the loss and its options, and what the refusal says
    ([SHORT], "importance_sampling", {}, ["datum 0: logprobs is missing"]),
    ([], "cross_entropy", {}, ["data is empty"]),
    ([SHORT], "dpo", {}, ["unknown loss_fn 'dpo'", "cross_entropy, importance_sampling"]),
    ([SHORT], "ppo", {"clip": 0.2}, ["unknown option 'clip'", "clip_low_threshold"]),
    ([SHORT], "ppo", {"clip_high_threshold": 0.2}, ["bounds on the ratio"]),
    ([SHORT], "drgrpo", {"kl": "k4"}, ["one of k3, k1, k2"]),
    ([SHORT], "opd", {"teacher": "large"}, ["unknown teacher 'large'", "small"]),
]
BAD_ADAM_SETTINGS = {"learning_rate": np.nan, "beta2": 1.0, "eps": 0.0, "weight_decay": -1.0}


def test_bad_input_is_named_and_leaves_the_gradient_as_it_was(trainer, start):
    session = start(trainer)
    session.forward_backward([LONG], "cross_entropy")

    for message, datum in BAD_DATA.items():
        with refused("INVALID_ARGUMENT", f"datum 1: {message}"):
            session.forward_backward([SHORT, datum], "cross_entropy").result()
    for data, loss, options, phrases in BAD_CALLS:
        with refused("INVALID_ARGUMENT", *phrases):
            session.forward_backward(data, loss, options).result()
    for name, value in BAD_ADAM_SETTINGS.items():
        with refused("INVALID_ARGUMENT", name):
            session.optim_step(AdamParams(**{name: value})).result()

    assert torch.equal(gradient_of(trainer, session), gradient_of(trainer, start(trainer), [LONG]))


def test_a_misspelt_field_is_refused_before_it_is_sent():
    with pytest.raises(ValueError, match="unknown datum field 'advantage'; the valid ones are target_tokens"):
        SHORT.with_inputs(advantage=[1] * 7)


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        ({"rank": 0}, ["rank must be at least 1"]),
        ({"alpha": float("nan")}, ["alpha must be positive and finite, not nan"]),
        ({"dropout": 0.05}, ["dropout must be 0", "differ from the sampler's"]),
        ({"target_modules": ["q_proj", "proj"]}, ["'proj' matches no target module", "q_proj, k_proj"]),
        ({"frozen_module_patterns": ["attention"]}, ["'attention' matches no target module"]),
        ({"frozen_module_patterns": ["proj", "head"]}, ["nothing to train"]),
        ({"adapter_digest": "../lock"}, ["32 hexadecimal digits"]),
    ],
)
def test_bad_session_settings_are_refused(service, settings, phrases):
    with refused("INVALID_ARGUMENT", *phrases):
        service.create_lora_training_client(**settings)


@pytest.mark.parametrize(
    ("prompt", "num_samples", "settings", "phrase"),
    [
        ([], 1, {}, "prompt_ids has 0 tokens"),
        ([4, 301], 1, {}, "prompt_ids[1] is 301"),
        ([4] * 2304, 1, {}, "fills the context length of 2304"),
        ([4] * 2305, 1, {}, "more than the context length of 2304"),
        ([4] * 2300, 1, {"max_tokens": 5}, "max_tokens must be from 1 to the 4"),
        ([4], 0, {}, "num_samples"),
        ([4], 1, {"top_p": 1.5}, "top_p"),
        ([4], 1, {"temperature": -1}, "temperature"),
        ([4], 1, {"stop": [999]}, "stop_token_ids[0] is 999"),
    ],
)
def test_bad_sampling_requests_are_refused(service, prompt, num_samples, settings, phrase):
    sampler = service.create_sampling_client()
    with refused("INVALID_ARGUMENT", phrase):
        sampler.sample(ModelInput.from_ints(prompt), num_samples, SamplingParams(**settings)).result()
