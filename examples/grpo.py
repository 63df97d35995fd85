"""GRPO with a KL term to the base model: teach the model to use commas. It needs a trainer with a sampler.

python examples/grpo.py [TRAINER_ADDRESS] [STEPS]
"""

import sys

import numpy as np

from samebits_client import AdamParams, ModelInput, SamplingParams, ServiceClient

TOPICS = ["fruit", "animals", "cities"]
GROUP = 6

service = ServiceClient(sys.argv[1] if len(sys.argv) > 1 else "localhost:50051")
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 10
policy = service.create_lora_training_client(rank=8, seed=0)
reference = service.create_sampling_client()
tokenizer = policy.get_tokenizer()
prompts = [ModelInput.from_ints(tokenizer.encode(f"Something about {topic}:")) for topic in TOPICS]

for step in range(steps):
    sampler = policy.save_weights_and_get_sampling_client()
    params = SamplingParams(max_tokens=12, temperature=0.9, top_p=0.95, seed=step)
    groups = [sampler.sample(prompt, GROUP, params) for prompt in prompts]

    data, rewards = [], []
    for group in groups:
        rollouts = group.result().sequences
        scores = np.array([tokenizer.decode(rollout.tokens).count(",") for rollout in rollouts])
        for rollout, advantage in zip(rollouts, scores - scores.mean(), strict=True):
            base = reference.compute_logprobs(ModelInput.from_ints([*rollout.prompt_ids, *rollout.tokens])).result()
            data.append(rollout.to_datum(advantage, ref_logprobs=base[1:]))
        rewards.extend(scores)

    output = policy.forward_backward(data, "drgrpo", {"beta": 0.02})
    policy.optim_step(AdamParams(learning_rate=1e-3)).result()
    metrics = output.result().metrics
    kl, differing = metrics["kl:mean"], metrics["differing_tokens:sum"]
    print(f"step {step} reward {np.mean(rewards):.2f} kl {kl:.4f} differing {differing:.0f}")
