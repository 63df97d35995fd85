"""The network that the launcher gives SGLang's ranks, and the shard that each keeps of full weights."""

import pytest
import torch

from samebits.adapters.full_weights import FullWeights
from samebits.distributed.group import Group
from samebits.errors import InvalidInputError
from samebits.kernels import select
from samebits.kernels.quantised import mapped, parts
from samebits.models import components
from samebits.parallel import tensor
from samebits.program import Program
from samebits.sglang_plugin.launcher import environment
from samebits.sglang_plugin.machines import Machines, network_environment
from samebits.sglang_plugin.shards import own_shard
from samebits.sglang_plugin.versions import Versions
from tests.support.checkpoints import checkpoint


def test_one_machine_stays_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth7")
    variables = environment("/scratch")
    assert variables["GLOO_SOCKET_IFNAME"] == variables["NCCL_SOCKET_IFNAME"] == "lo"
    assert variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] == "file:///scratch/rendezvous"


def test_several_machines_take_the_route_to_the_first_and_keep_the_users_values(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.delenv("SGLANG_HOST_IP", raising=False)
    expected = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "ib0", "SGLANG_HOST_IP": "127.0.0.1"}
    assert network_environment("127.0.0.1:29500") == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nnodes 2", "--nnodes needs --dist-init-addr HOST:PORT"),
        ("--nnodes 2 --dist-init-addr 127.0.0.1", "needs --dist-init-addr HOST:PORT"),
        ("--nnodes 2 --dist-init-addr 127.0.0.1:port", "needs --dist-init-addr HOST:PORT"),
        ("--nnodes 2 --node-rank 2", "--node-rank 2 must be from 0 to below --nnodes 2"),
        ("--nnodes two", "--nnodes: invalid int value"),
    ],
)
def test_bad_flags_for_several_machines_are_refused_by_name(flags, message):
    with pytest.raises(InvalidInputError, match=message):
        network_environment(Machines.from_flags(flags.split()).rendezvous)


def second_of_two_ranks(folder):
    group = Group()
    group.process, group.size, group.rank = object(), 2, 1  # no collective runs here
    program = Program(str(folder), select("cpu"))
    tensor.shard(program.model, group, flag="--tp-size")
    return program


def bytes_in(weights):
    return sum(part.nbytes for matrix in weights.matrices.values() for part in parts(matrix))


def test_a_ranks_shard_serves_as_the_whole_weights_do_in_half_the_bytes(tmp_path):
    folder = checkpoint(tmp_path / "model", "glm")
    program = second_of_two_ranks(folder)
    chosen = ["experts", "mlp"]
    held_tensors = components.tensors(program.components, chosen)
    matrices = {name: program.checkpoint.files.read(name, (slice(None),)) for name in held_tensors}
    whole = FullWeights(components=chosen, matrices=matrices)
    shard = own_shard(whole, program.model, tmp_path)
    assert 0.45 < bytes_in(shard) / bytes_in(whole) < 0.6
    assert [path.name for path in tmp_path.iterdir()] == ["model"]

    program.load()
    layers = components.weights(program.model, chosen)
    expected = [mapped(torch.clone, layer.matrix) for layer in layers]
    for layer in layers:
        mapped(torch.Tensor.zero_, layer.matrix)
    versions = Versions(program.model)
    versions.add("version", shard)
    versions.serve("version")
    for layer, matrix in zip(layers, expected, strict=True):
        assert all(map(torch.equal, parts(layer.matrix), parts(matrix)))
