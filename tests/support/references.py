"""Runs one checkpoint both here and in transformers, so that tests can compare the two."""

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM

from parity_service.replay.replayer import Replayer
from samebits import adapters
from samebits.kernels import select
from samebits.ops import sparse_attention
from samebits.program import Program
from samebits_client import Datum, ModelInput, Rollout
from tests.support.assertions import assert_close
from tests.support.data import tokens
from trainer_service.objectives.losses import Loss
from trainer_service.parameters.config import SessionConfig
from trainer_service.parameters.lora import SessionLora
from trainer_service.rpc.datums import datum_from_proto
from trainer_service.sessions.datums import Limits, to_tensors
from trainer_service.worker.micro_batch import MicroBatch, Task

SEQUENCE = tokens(0, 150)


def ours(folder, sequence, adapter=None, kernels=None):
    """Return our logprob for each token of `sequence` after the first. `adapter` is a PEFT folder."""
    program = Program(str(folder), kernels or select()).load()
    loaded = adapters.read(adapter, program) if adapter else None
    digest = loaded.digest if loaded else ""
    rollout = Rollout(sequence[:1], sequence[1:])
    (replayed,) = Replayer(program, lambda _: loaded).replay([rollout], digest)
    return np.array(replayed.logprobs)


def reference(folder, dtype, adapter=None):
    """Load the checkpoint in transformers, and the adapter in PEFT. Every stored tensor must find its place."""
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    if adapter is None:
        return model
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True, autocast_adapter_dtype=False).to(dtype)


def theirs(model, sequence):
    """Return a transformers model's logprob for each token of `sequence` after the first."""
    logits = model(torch.tensor([sequence[:-1]])).logits[0]
    return logits.double().log_softmax(-1)[range(len(logits)), sequence[1:]]


def assert_as_close_as_bf16(folder, sequence, adapter=None, kernels=None):
    """Our logprobs are no further from transformers' in float32 than its own in bf16 are."""
    with torch.no_grad():
        in_float32 = theirs(reference(folder, torch.float32, adapter), sequence).numpy()
        in_bf16 = theirs(reference(folder, torch.bfloat16, adapter), sequence).numpy()
    our_error = np.sqrt(np.mean((ours(folder, sequence, adapter, kernels) - in_float32) ** 2))
    their_error = np.sqrt(np.mean((in_bf16 - in_float32) ** 2))
    print(f"RMS error against float32: ours {our_error:.4f}, transformers in bf16 {their_error:.4f}")
    assert 0 < our_error <= their_error


def peer_with_routes(folder, adapter):
    """Return transformers' model in float32, and a dict that each pass fills with its experts, by layer."""
    model = reference(folder, torch.float32, adapter)
    chosen = {}

    def recorder(layer):
        def record(router, inputs, outputs):
            _logits, _weights, experts = outputs
            chosen[layer] = experts.numpy()

        return record

    for name, module in model.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(recorder(layer=int(name.split(".")[-3])))
    return model, chosen


def routed_experts(chosen, layers):
    """Lay out `peer_with_routes`' experts as [tokens, layers, experts a token]. A dense layer's entry is ignored."""
    ignored = np.zeros_like(next(iter(chosen.values())))
    return np.stack([chosen.get(layer, ignored) for layer in range(layers)], axis=1)


def record_selections(model):
    """Return a list that gets the keys, [tokens, top-k], which each indexer of a transformers model selects."""
    selections = []
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            module.register_forward_hook(lambda indexer, inputs, output: selections.append(output[0]))
    return selections


def follow_selections(monkeypatch, selections):
    """Make our indexers return transformers' `selections`, since a near tie can go either way in bf16.

    The returned list gets, for each indexer, the share of our own selected keys that transformers selected too.
    """
    agreements = []
    our_select = sparse_attention.select

    def their_select(kernels, queries, weights, keys, locations, tokens_per_key, top_k):
        our_positions = our_select(kernels, queries, weights, keys, locations, tokens_per_key, top_k)
        own = our_positions.cpu()

        # transformers numbers its keys. We name each by the position of its last token, in order, and pad with -1.
        followed = torch.full((len(own), top_k), -1)
        for row, key_numbers in enumerate(selections[len(agreements)].tolist()):
            positions = [(number + 1) * tokens_per_key - 1 for number in key_numbers]
            visible = sorted(position for position in positions if 0 <= position <= row)
            followed[row, : len(visible)] = torch.tensor(visible)

        first_choice = top_k * tokens_per_key  # earlier rows select every key that they can see
        assert torch.equal(own[:first_choice], followed[:first_choice])
        shared = (own[first_choice:, :, None] == followed[first_choice:, None]).any(dim=2)
        agreements.append(shared.float().mean().item())
        return followed.to(our_positions)

    monkeypatch.setattr(sparse_attention, "select", their_select)
    return agreements


def session_config(rank=0, alpha=0, components=()):
    """Return the settings of a session with no value head and nothing frozen."""
    return SessionConfig(
        rank=rank,
        alpha=alpha,
        target_modules=[],
        seed=0,
        value_head=False,
        frozen_module_patterns=[],
        token_mean=True,
        rank_stabilised=False,
        components=components,
    )


def trainable_lora(program, adapter_folder):
    """Return the LoRA weights of a session that starts from this PEFT folder."""
    adapter = adapters.read(adapter_folder, program)
    return SessionLora(session_config().starting_from(adapter), program, adapter.tensors)


def backward_cross_entropy(program, parameters, sequence, **fields):
    """Run the trainer's forward and backward pass on one sequence, in this process. Returns the micro-batch."""
    loss = Loss.checked("cross_entropy", {})
    datum = Datum(ModelInput.from_ints(sequence[:-1]), {"target_tokens": sequence[1:], **fields})
    limits = Limits(301, 999, 0, program.model.routing)
    tensors = to_tensors(datum_from_proto(datum.to_proto()), loss, limits)
    micro_batch = MicroBatch(program, Task(parameters.lora, loss), tensors)
    micro_batch.finish(program.model(micro_batch.batch), {}).backward()
    return micro_batch


def gradients_of(parameters):
    """Return the gradient of each of a session's trained tensors, by name."""
    leaf_gradients = {key: leaf.grad for key, leaf in parameters.leaves.items()}
    return parameters.views(parameters.gather(parameters.by_key(leaf_gradients)))


def with_pefts_gradient(model, key, gradient):
    """Return our gradient of the LoRA weight `key` in PEFT's layout, and PEFT's own gradient of it."""
    module, _, kind = key.rpartition(".")
    if gradient.dim() == 3:  # PEFT wraps the experts once for each parameter, and joins their LoRA weights
        module = module.replace("gate_up_proj", "base_layer").removesuffix(".down_proj")
        gradient = gradient.flatten(0, 1) if kind == "lora_A" else gradient.permute(1, 2, 0).flatten(1)
    return gradient, model.get_parameter(f"base_model.model.{module}.{kind}.default.weight").grad


def assert_gradients_agree(folder, adapter_folder, kernels, model, chosen, relative=0.08):
    """The whole model's logprobs and LoRA gradients are near transformers'. Returns its logprobs.

    `model` and `chosen` come from `peer_with_routes`. A near tie can go either way in bf16, so our pass replays
    transformers' experts.
    """
    weights = np.random.default_rng(0).normal(size=len(SEQUENCE) - 1).astype(np.float32)
    their_logprobs = theirs(model, SEQUENCE)
    (-their_logprobs * torch.tensor(weights)).sum().backward()

    program = Program(str(folder), kernels).load()
    routing = program.model.routing
    fields = {"weights": weights}
    if routing:
        fields["routed_experts"] = routed_experts(chosen, routing.layers)
    lora = trainable_lora(program, adapter_folder)
    micro_batch = backward_cross_entropy(program, lora, SEQUENCE, **fields)
    micro_batch.fetch()
    results = micro_batch.results()
    assert (results["logprobs"] - their_logprobs).abs().max() < 0.25
    if routing:
        assert results["differing_experts:sum"] < 0.02 * results["replayed_experts:sum"]

    gradients = gradients_of(lora)
    assert len(gradients) == sum(weight.requires_grad for weight in model.parameters())
    for key, gradient in gradients.items():
        assert_close(*with_pefts_gradient(model, key, gradient), relative)
    return their_logprobs.detach().numpy()
