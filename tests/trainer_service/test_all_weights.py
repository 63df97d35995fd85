"""The component "all", in one process: the gradient of every weight, in every family."""

import pytest
import torch

from samebits import adapters
from samebits.batch import Batch
from samebits.errors import InvalidInputError
from samebits.kernels import select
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
    reference,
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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_kernels(request):
    return select(request.param)


@pytest.mark.parametrize("name", [name if name in QUICK else full(name) for name in tiny.EVERY_FAMILY])
def test_every_gradient_agrees_with_transformers_in_float32(tmp_path, name, device_kernels, monkeypatch):
    folder = write_checkpoint(tmp_path, tiny.DEEPSEEK) if name == "deepseek" else checkpoint(tmp_path, name)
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
    errors = relative_errors(gradients, expected)
    limits = dict.fromkeys(errors, 0.08)
    if name == "qwen3.5":  # Each of these has four sums whose terms mostly cancel, so bf16 itself errs by more.
        in_bf16 = reference(folder, torch.bfloat16)
        (-theirs(in_bf16, sequence)).sum().backward()
        decays = {key: x.grad for key, x in in_bf16.named_parameters() if key.endswith(("A_log", "dt_bias"))}
        limits |= dict.fromkeys(decays, max(relative_errors(decays, expected).values()))
    print(sorted(errors.items(), key=lambda item: -item[1])[:6], max(limits.values()))
    assert {key: error for key, error in errors.items() if not error < limits[key]} == {}
    assert all(weight.grad is None for weight in program.model.parameters())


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
    version = adapters.from_message(all_weights(program).copies, {"components": ["all"]}, program)
    for name, tensor in base.items():
        assert torch.equal(version.matrices[name], tensor)
    assert adapters.parse(version.to_bytes(""), None, program).digest == version.digest

    version.matrices[name].view(torch.int32)[0] ^= 1
    with pytest.raises(InvalidInputError, match="fail their checksum"):
        adapters.parse(version.to_bytes(""), None, program)
