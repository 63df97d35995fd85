"""What only the CPU's kernels have to show: threads change no bit, and the warm-up leaves nothing to compile."""

import importlib
import pkgutil

import numba
import numpy as np
import pytest
from numba.core.dispatcher import Dispatcher

from samebits.batch import Batch
from samebits.head.sampling import Sampling
from samebits.head.scoring import repeated
from samebits.kernels import cpu, select
from samebits.ops.grouped_query import attention
from tests.support.assertions import assert_same_bits
from tests.support.data import normal
from tests.support.kernel_checks import random_qkv_layout


def logprobs_of_a_small_model(kernels):
    rng = np.random.default_rng(0)
    x = kernels.matmul(normal(rng, kernels, 800, 50), normal(rng, kernels, 240, 50, scale=0.2))
    _, normed = kernels.add_norm(x, x, normal(rng, kernels, 240), eps=1e-6)
    qkv = kernels.swiglu(normed)
    heads = random_qkv_layout(rng, kernels, query_heads=3, kv_heads=1, size=24, normed=True)
    batch = Batch.packed(kernels, tokens=[0] * 800, lengths=[600, 1, 199], lora={})
    logits = attention(batch, "attention", layer=0, qkv=qkv, heads=heads).float()
    sampling = repeated([Sampling(temperature=0.5, top_k=9, top_p=0.9)], [800], kernels.device)
    return kernels.logprobs(logits, kernels.distribution(logits, sampling), None)


@pytest.mark.parametrize("accumulator", ["fma", "hopper"])
def test_the_thread_count_changes_no_bit(accumulator):
    kernels = select("cpu", accumulator)
    kernels.threads = 1
    numba.set_num_threads(1)
    on_one_thread = logprobs_of_a_small_model(kernels)

    numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)
    for shares in (2, 7):
        kernels.threads = shares
        assert_same_bits(logprobs_of_a_small_model(kernels), on_one_thread)


def entry_points():
    """Return every numba function that Python may call, by its name."""
    found = {}
    for module_info in pkgutil.iter_modules(cpu.__path__):
        if module_info.name == "__main__":
            continue
        module = importlib.import_module(f"{cpu.__name__}.{module_info.name}")
        for name, function in vars(module).items():
            if isinstance(function, Dispatcher) and not function.targetoptions.get("no_cpython_wrapper"):
                found[f"{module_info.name}.{name}"] = function
    return found


def test_the_warm_up_compiles_every_kernel_for_the_types_that_a_model_uses(monkeypatch):
    kernels = select("cpu")
    called = set()
    functions = entry_points()
    assert "matmul.matmul" in functions

    # Earlier tests may have compiled a kernel, so it is the calls that are counted.
    def recording(name, function):
        def call(*arguments, **keywords):
            called.add(name)
            return function(*arguments, **keywords)

        return call

    for name, function in functions.items():
        monkeypatch.setattr(f"{cpu.__name__}.{name}", recording(name, function))
    kernels.warm_up()
    assert called == set(functions)

    logprobs_of_a_small_model(kernels)
    assert [name for name, function in functions.items() if len(function.signatures) != 1] == []
