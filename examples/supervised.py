"""Supervised fine-tuning: teach the model to answer in capitals. It needs a trainer, and no sampler.

python examples/supervised.py [TRAINER_ADDRESS] [STEPS]
"""

import sys

from samebits_client import AdamParams, Datum, ModelInput, ServiceClient

PAIRS = {
    "What is the capital of France?": "THE CAPITAL OF FRANCE IS PARIS.",
    "What colour is the sky?": "THE SKY IS BLUE.",
    "How many legs has a spider?": "A SPIDER HAS EIGHT LEGS.",
    "Which planet is the largest?": "JUPITER IS THE LARGEST PLANET.",
}

service = ServiceClient(sys.argv[1] if len(sys.argv) > 1 else "localhost:50051")
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 10
model = service.create_lora_training_client(rank=8, seed=0)
tokenizer = model.get_tokenizer()


def to_datum(question: str, answer: str) -> Datum:
    prompt = tokenizer.encode(f"Question: {question}\nAnswer:")
    tokens = [*prompt, *tokenizer.encode(f" {answer}", add_special_tokens=False), tokenizer.eos_token_id]
    targets = [-100] * (len(prompt) - 1) + tokens[len(prompt) :]  # the prompt is not scored
    return Datum(ModelInput.from_ints(tokens[:-1]), {"target_tokens": targets})


data = [to_datum(question, answer) for question, answer in PAIRS.items()]
for step in range(steps):
    output = model.forward_backward(data, "cross_entropy")
    model.optim_step(AdamParams(learning_rate=5e-4)).result()
    print(f"step {step} loss {output.result().metrics['loss:mean']:.4f}")

print("saved", model.save_state("capitals").result().path)
