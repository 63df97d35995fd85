"""The component "all", in one process: the gradient of every weight, in every family."""

import pytest
import torch

from samebits import adapters
from samebits.adapters.full_weights import FullWeights
from samebits.batch import Batch
from samebits.errors import InvalidInputError
from samebits.kernels import select
from samebits.kernels.records import DeltaNetWeights
from samebits.ops.deltanet_weights import decay_gradients
from samebits.prefix_tree import PrefixTree
from samebits.program import Program
from samebits.testing.synthetic import write_checkpoint
from tests.support import tiny
from tests.support.checkpoints import checkpoint, edited, in_float32
from tests.support.marks import full
from tests.support.references import (
    SEQUENCE,
    backward_cross_entropy,
    follow_selections,
    gradients_of,
    peer_with_routes,
    record_selections,
    routed_experts,
    session_config,
    theirs,
)
from trainer_service.parameters.full_weights import SessionWeights

QUICK = ("qwen3", "qwen3.5-moe", "glm", "deepseek")


def all_weights(program):
    return SessionWeights(session_config(alpha=32, components=["all"]), program, {})


def relative_errors(found, expected):
    return {key: ((x.cpu() - expected[key].cpu()).norm() / expected[key].norm()).item() for key, x in found.items()}


def by_kind(gradients):
    """Join all layers' tensors of a kind that has only a few values. Each is a sum that may nearly cancel by chance."""
    kinds = {}
    for key in sorted(gradients):
        ending = key.rpartition(".")[2]
        kind = ending if ending in ("A_log", "dt_bias", "base", "scale") else key
        kinds.setdefault(kind, []).append(gradients[key].flatten())
    return {kind: torch.cat(tensors) for kind, tensors in kinds.items()}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_kernels(request):
    return select(request.param)


@pytest.mark.parametrize("name", [name if name in QUICK else full(name) for name in tiny.EVERY_FAMILY])
def test_every_gradient_agrees_with_transformers_in_float32(tmp_path, name, device_kernels, monkeypatch):
    if name == "deepseek":  # A value beside SwiGLU's clamp could fall on either side, so none is near it.
        folder = write_checkpoint(tmp_path, tiny.DEEPSEEK | {"swiglu_limit": 10.0})
    else:
        folder = checkpoint(tmp_path, name)
    sequence = SEQUENCE[:70]  # too short for GLM's indexer to choose
    model, chosen = peer_with_routes(folder / "plain" if (folder / "plain").exists() else folder, adapter=None)
    if name == "deepseek":
        follow_selections(monkeypatch, record_selections(model))
    (-theirs(model, sequence)).sum().backward()
    expected = {key: weight.grad for key, weight in model.named_parameters() if weight.grad is not None}

    program = Program(str(folder), device_kernels).load()
    weights = all_weights(program)
    routing = program.model.routing
    fields = {"routed_experts": routed_experts(chosen, routing.layers)} if routing else {}
    backward_cross_entropy(program, weights, sequence, **fields)
    gradients = gradients_of(weights)
    assert gradients.keys() == expected.keys()
    errors = relative_errors(by_kind(gradients), by_kind(expected))
    # transformers' own bf16 errs by up to 0.12 in the decays' gradients. A test below checks their formula closely.
    limits = {key: 0.16 if key in ("A_log", "dt_bias") else 0.08 for key in errors}
    assert {key: error for key, error in errors.items() if not error < limits[key]} == {}
    assert all(weight.grad is None for weight in program.model.parameters())


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5-moe", "glm"])
def test_a_second_micro_batch_adds_its_gradient_to_the_firsts(tmp_path, name, device_kernels):
    program = Program(str(checkpoint(tmp_path, name)), device_kernels).load()

    def gradients(*micro_batches):
        weights = all_weights(program)
        for sequence in micro_batches:
            backward_cross_entropy(program, weights, sequence)
        return gradients_of(weights)

    first, second = gradients(SEQUENCE[:30]), gradients(SEQUENCE[30:50])
    expected = {key: first[key] + second[key] for key in first}
    assert max(relative_errors(gradients(SEQUENCE[:30], SEQUENCE[30:50]), expected).values()) < 1e-5


def test_the_decays_gradients_are_autograds():
    generator = torch.Generator().manual_seed(0)
    a, grad_log_decay = torch.randn(2, 50, 4, generator=generator) * 3
    a[0] = torch.tensor([-200.0, -30, 25, 100])
    a_log, dt_bias = torch.randn(2, 4, generator=generator)
    inputs = [x.clone().requires_grad_() for x in (a, a_log, dt_bias)]
    log_decay = -inputs[1].exp() * torch.nn.functional.softplus(inputs[0] + inputs[2])
    grad_a, *expected = torch.autograd.grad(log_decay, inputs, grad_log_decay)
    weights = DeltaNetWeights(1, 4, key_size=1, value_size=1, convolution=torch.empty(0), a_log=a_log, dt_bias=dt_bias)
    torch.testing.assert_close(list(decay_gradients(grad_a, a, weights)), expected, rtol=1e-4, atol=1e-4)


def test_four_bit_experts_stay_frozen(tmp_path):
    quantised = Program(str(checkpoint(tmp_path, "deepseek")), select("cpu"))
    plain = Program(str(tmp_path / "plain"), select("cpu"))
    session_config(alpha=32, components=["all"]).check(quantised)
    assert plain.components["all"].keys() - quantised.components["all"].keys() == plain.components["experts"].keys()


def test_packing_and_shared_prefixes_leave_gated_deltanets_gradients_as_they_are(tmp_path, device_kernels):
    program = Program(str(checkpoint(tmp_path, "qwen3.5")), device_kernels).load()
    sequences = [SEQUENCE[:30], SEQUENCE[:20] + SEQUENCE[40:45], SEQUENCE[50:52]]
    lengths = [len(sequence) for sequence in sequences]
    tokens = torch.tensor([token for sequence in sequences for token in sequence])
    direction = torch.linspace(-1, 1, program.model.hidden_size, device=device_kernels.device)

    def gradients(layout):
        weights = all_weights(program)
        if layout == "apart":
            outputs = [program.model(Batch.packed(device_kernels, x, [len(x)], weights.lora)) for x in sequences]
            hidden = torch.cat(outputs)
        elif layout == "packed":
            hidden = program.model(Batch.packed(device_kernels, tokens, lengths, weights.lora))
        else:
            tree = PrefixTree(lengths, [0, 20, 0], device_kernels.device)
            hidden = program.model(Batch.sharing_prefixes(device_kernels, tokens, tree, weights.lora))[tree.token_rows]
        (hidden * direction).sum().backward()
        return gradients_of(weights)

    expected = gradients("apart")
    for layout in ("packed", "tree"):
        errors = relative_errors(gradients(layout), expected)
        assert {key: error for key, error in errors.items() if not error < 0.05} == {}, layout


def test_a_float32_tensor_is_published_unrounded_and_its_last_bit_changes_the_digest(tmp_path):
    source = checkpoint(tmp_path / "source", "qwen3.5")
    base = in_float32(source, factor=1.001)
    program = Program(str(edited(source, tmp_path / "model", tensors=base)), select("cpu"))
    version = FullWeights.from_tensors(all_weights(program).copies, ["all"], program)
    for name, tensor in base.items():
        assert torch.equal(version.matrices[name], tensor)
    (tmp_path / "whole").write_bytes(version.to_bytes(""))
    assert adapters.read(tmp_path / "whole", program).digest == version.digest

    version.matrices[name].view(torch.int32)[0] ^= 1
    (tmp_path / "flipped").write_bytes(version.to_bytes(""))
    with pytest.raises(InvalidInputError, match="fail their checksum"):
        adapters.read(tmp_path / "flipped", program)
