"""A CPU's gradient and optimizer step have the same bits for any number of threads."""

import contextlib
import threading

import pytest
import torch

from samebits.kernels import select
from samebits.kernels.cpu import blocks
from samebits.program import Program
from samebits.runtime.threads import fixed_blocks, map_blocks
from samebits.testing.synthetic import write_adapter, write_checkpoint
from samebits_client import AdamParams
from tests.support import tiny
from tests.support.assertions import assert_same_tensors
from tests.support.data import tokens
from tests.support.marks import full
from tests.support.references import backward_cross_entropy, trainable_lora
from tests.trainer_service.helpers import ONE_RANK
from trainer_service.parameters.optimizer import Optimizer


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("family", ["qwen3", *map(full, ("qwen3.5-moe", "glm", "deepseek"))])
def test_a_step_has_the_bits_of_one_thread(tmp_path, family):
    """torch shares an operation out from 32,768 values on, which the sequence and the LoRA rank are chosen to pass."""
    model = write_checkpoint(tmp_path / "model", tiny.EVERY_FAMILY[family])
    adapter = write_adapter(tmp_path / "adapter", model, rank=37)
    program = Program(str(model), select("cpu")).load()

    def state_after_a_step(thread_count):
        lora = trainable_lora(program, adapter)
        optimizer = Optimizer(lora, ONE_RANK)
        with threads(thread_count):
            with fixed_blocks():
                backward_cross_entropy(program, lora, tokens(0, 902, 301))
            optimizer.commit(list(lora.keys), divided=True, agree=lambda: None)
            optimizer.step(AdamParams(1e-2, weight_decay=0.1, grad_clip_norm=0.01), tokens=901, agree=lambda: None)
        return lora.masters | optimizer.state()

    expected = state_after_a_step(1)
    for thread_count in (2, 7):
        assert_same_tensors(state_after_a_step(thread_count), expected)


@pytest.mark.parametrize("native_bf16", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(801, 40, 403), (5, 2100, 900), (0, 3, 4), (3, 0, 4)])
def test_a_tiled_matmul_covers_its_result(monkeypatch, native_bf16, rows, depth, columns):
    monkeypatch.setattr(blocks, "_NATIVE_BF16", native_bf16)
    generator = torch.Generator().manual_seed(0)
    shapes = [(rows, depth), (depth, columns), (rows, columns)]
    a, b, addend = (torch.randint(-1, 2, shape, generator=generator).bfloat16() for shape in shapes)
    expected = a.float() @ b.float()  # These integers are small enough for bf16.
    with threads(3), fixed_blocks():
        assert torch.equal(blocks.tiled_matmul(a, b, torch.float32, into=None), expected)
        assert torch.equal(blocks.tiled_matmul(a, b, torch.bfloat16, into=None).float(), expected)
        assert torch.equal(blocks.tiled_matmul(a, b, torch.bfloat16, into=addend.clone()).float(), expected + addend)


def test_blocks_run_side_by_side_on_one_torch_thread_each_and_report_their_errors():
    all_running = threading.Barrier(3)

    def settings(block):
        all_running.wait(60)
        return block, torch.get_num_threads(), torch.is_grad_enabled()

    with threads(3):
        with fixed_blocks(), torch.no_grad():
            assert map_blocks(settings, "abc") == [(block, 1, False) for block in "abc"]
            with pytest.raises(ZeroDivisionError):
                map_blocks(lambda block: 1 / block, [1, 2, 0, 4])
        assert torch.get_num_threads() == 3
