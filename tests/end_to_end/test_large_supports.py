"""A sampling support of any size is recorded, and the trainer scores over it after an update."""

from dataclasses import replace

import pytest

from samebits.sampler.protocol import MAX_KEPT_SET
from samebits.testing.stack import Stack, wait_for
from samebits.testing.synthetic import write_checkpoint
from samebits_client import AdamParams, ModelInput, Rollout, SamplingParams, ServiceClient
from tests.support import tiny
from tests.support.assertions import assert_same_logprobs
from tests.support.sessions import logprobs_of

VOCABULARY = 9001


@pytest.mark.full
def test_a_large_support_takes_the_place_of_the_filters():
    with Stack() as stack:
        model = write_checkpoint(stack.folder / "model", tiny.QWEN3 | {"vocab_size": VOCABULARY})
        tiny.write_byte_tokenizer(model, VOCABULARY)
        sampler = stack.start("sampler", model, "--", *tiny.sampler_flags())
        trainer = stack.start("trainer", model, "--sampler", sampler.url)
        wait_for(sampler, trainer)
        session = ServiceClient(trainer.address).create_lora_training_client(rank=4, seed=0)
        client = session.save_weights_and_get_sampling_client()
        params = SamplingParams(max_tokens=40, temperature=9, top_k=5000, seed=0, record_kept_sets=True)
        prompt = ModelInput.from_ints([5, 6])
        (free,) = client.sample(prompt, 1, replace(params, ignore_eos=True)).result().sequences
        (mixed,) = client.sample(prompt, 1, replace(params, regex="([ab][0-9]{8,12}){20}")).result().sequences

        assert free.kept_sets == [[]] * 40
        assert {len(free.large_kept_sets.token_ids(position)) for position in range(40)} == {5000}
        assert 0 < sum(1 for support in mixed.kept_sets if 0 < len(support) <= MAX_KEPT_SET) < 40
        assert Rollout.from_json(mixed.to_json()) == mixed
        assert free.to_json()["version"] == 1

        data = [free.to_datum(-1.0), mixed.to_datum(-1.0)]
        output = session.forward_backward(data, "importance_sampling").result()
        for logprobs, rollout in zip(logprobs_of(output), (free, mixed), strict=True):
            assert_same_logprobs(logprobs[1:], rollout.logprobs)
        session.optim_step(AdamParams(learning_rate=0.05))
        unrecorded = replace(free, large_kept_sets=None).to_datum(-1.0)
        assert session.forward(data, "importance_sampling").result().metrics["outside_kept_set:sum"] == 0
        assert session.forward([unrecorded], "importance_sampling").result().metrics["outside_kept_set:sum"] > 0
