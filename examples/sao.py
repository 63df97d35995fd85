"""Actor-critic RL with one rollout a prompt (SAO), in a task of several turns. It needs a trainer with a sampler.

python examples/sao.py [TRAINER_ADDRESS] [STEPS]

In each turn the environment names a thing, and the model says a few tokens about it. A turn earns 1 if they have
the letter s in them. The policy and the critic are two LoRA sessions on one base model.
"""

import random
import sys

import numpy as np

from samebits_client import (
    AdamParams,
    ModelInput,
    SamplingParams,
    ServiceClient,
    compute_skip_observation_gae,
    episode_to_datum,
    explained_variance,
)

THINGS = ["cat", "river", "car", "teacher", "moon", "bread", "train", "garden"]
EPISODES, TURNS, TOKENS_A_TURN = 16, 3, 2

service = ServiceClient(sys.argv[1] if len(sys.argv) > 1 else "localhost:50051")
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 16
policy = service.create_lora_training_client(rank=8, seed=0)
critic = service.create_lora_training_client(rank=8, seed=1, value_head=True, frozen_module_patterns=["self_attn"])
tokenizer = policy.get_tokenizer()
noise = random.Random(0)


def play(sampler):
    """Each episode's rollouts, one a turn."""
    episodes = [[] for _ in range(EPISODES)]
    for _ in range(TURNS):
        futures = []
        for turns in episodes:
            history = [*turns[-1].prompt_ids, *turns[-1].tokens] if turns else []
            observation = tokenizer.encode(f"\nThe {noise.choice(THINGS)} is", add_special_tokens=False)
            params = SamplingParams(max_tokens=TOKENS_A_TURN, top_p=0.95, seed=noise.getrandbits(32))
            futures.append(sampler.sample(ModelInput.from_ints(history + observation), 1, params))
        for turns, future in zip(episodes, futures, strict=True):
            turns.append(future.result().sequences[0])
    return episodes


def rewards_of(turns, datum):
    """Each turn's reward lies on its last token."""
    rewards = np.zeros(datum.model_input.length)
    for turn, span in zip(turns, datum.sampled_spans, strict=True):
        rewards[span.end - 1] = "s" in tokenizer.decode(turn.tokens)
    return rewards


for step in range(steps):
    episodes = play(policy.save_weights_and_get_sampling_client())
    data = [episode_to_datum(turns) for turns in episodes]
    predictions = critic.forward(data, "value_prediction").result().loss_fn_outputs

    totals = []
    for i, (turns, datum, prediction) in enumerate(zip(episodes, data, predictions, strict=True)):
        rewards, values, actions = rewards_of(turns, datum), prediction["state_values"], datum.loss_fn_inputs["weights"]
        advantages, _ = compute_skip_observation_gae(rewards, values, actions, lam=1 - 1 / (1.5 * sum(actions.data)))
        _, returns = compute_skip_observation_gae(rewards, values, actions, lam=1)
        data[i] = datum.with_inputs(advantages=advantages, returns=returns)
        totals.append(rewards.sum() / TURNS)

    fits = []
    for _ in range(2):
        fits.append(critic.forward_backward(data, "value_loss"))
        critic.optim_step(AdamParams(learning_rate=5e-4))
    metrics = policy.forward_backward(data, "sao").result().metrics
    policy.optim_step(AdamParams(learning_rate=5e-4)).result()

    # The first fit sees these episodes for the first time.
    explained, differing = explained_variance(fits[0].result().metrics), metrics["differing_tokens:sum"]
    print(f"step {step} reward {np.mean(totals):.3f} explained_variance {explained:.3f} differing {differing:.0f}")
