"""A loaded session knows the digest of its export, although it has not made one."""

import math

import pytest

from samebits import adapters
from samebits.adapters.full_weights import FullWeights
from samebits.kernels import select
from samebits.program import Program
from samebits_client import Rollout, ServiceClient
from tests.support import tiny
from tests.support.foreign_adapters import write_varied_adapter
from tests.support.quantising import write_published
from tests.support.references import session_config, trainable_lora
from tests.trainer_service.helpers import ONE_RANK, trained_critic
from trainer_service.parameters.exports import BUFFER_VALUES, export_digest, hashing_buffers, own_digests
from trainer_service.parameters.full_weights import SessionWeights
from trainer_service.parameters.masters import unwatched


def digest_of(masters, program):
    return export_digest(masters.config, program, own_digests(masters, program, ONE_RANK, tick=unwatched))


def test_an_adapter_with_ranks_and_scales_of_its_own_keeps_its_digest(model, tmp_path):
    program = Program(str(model), select("cpu"))
    folder = write_varied_adapter(tmp_path / "varied", model)
    assert digest_of(trainable_lora(program, folder), program) == adapters.read(folder, program).digest


@pytest.mark.parametrize("components", [["experts", "mlp"], ["router"]])
def test_full_weights_in_fp8_and_in_bf16_have_their_exports_digest(tmp_path, components):
    program = Program(str(write_published(tmp_path, tiny.GLM)), select("cpu"))
    weights = SessionWeights(session_config(alpha=32, components=components), program, {})
    assert digest_of(weights, program) == FullWeights.from_tensors(weights.copies, components, program).digest


def test_a_buffer_for_hashing_has_the_next_rows_of_many_large_tensors():
    shapes = {f"experts {index}": (256, 32, 2048) for index in range(32)} | {"norm": (2048,)}
    buffers = list(hashing_buffers(shapes))

    next_rows = dict.fromkeys(shapes, 0)
    for buffer in buffers:
        assert len({piece.key for piece in buffer}) == len(buffer)
        assert sum((stop - start) * math.prod(shapes[key][1:]) for key, start, stop in buffer) <= BUFFER_VALUES
        for key, start, stop in buffer:
            assert start == next_rows[key]
            next_rows[key] = stop
    assert next_rows == {key: shape[0] for key, shape in shapes.items()}
    assert min(map(len, buffers[:-1])) == 16


def test_what_was_sampled_before_a_save_is_fresh_after_the_load(trainer):
    critic = trained_critic(trainer, steps=1)
    digest = critic.save_weights_for_sampler("sampled").result().adapter_digest
    path = critic.save_state("sampled").result().path
    loaded = ServiceClient(trainer.address).create_training_client_from_state(path)
    data = [Rollout([4], [5, 6], [-1.0] * 2, adapter_digest=each).to_datum() for each in (digest, digest, "0" * 32)]
    metrics = loaded.forward(data, "cross_entropy").result().metrics
    assert (metrics["fresh_tokens:sum"], metrics["stale_tokens:sum"]) == (4, 2)
