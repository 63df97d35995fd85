"""Helpers that many tests share."""

import contextlib
import subprocess
import sys
import time
import uuid

import grpc
import httpx
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from samebits_client import AdamParams, Datum, ModelInput


def full(*values):
    """Parameters of a test that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def normal(rng, kernels, *shape, scale=1.0, spread=0.0):
    """Random bf16 values on the kernels' device. `spread` widens their range of exponents."""
    values = rng.normal(size=shape) * scale * np.exp(spread * rng.normal(size=shape))
    return torch.tensor(values).bfloat16().to(kernels.device)


def numpy(x):
    if x is None or not isinstance(x, torch.Tensor):
        return None if x is None else np.asarray(x, np.float32)
    return x.detach().float().cpu().numpy()


def assert_same_bits(actual, expected, signed_zeros=False):
    """Inside the model the sign of a zero is free, as it cannot reach a logprob."""
    actual, expected = numpy(actual), numpy(expected)
    assert actual.shape == expected.shape
    assert not np.isnan(actual).any()
    if not signed_zeros:
        actual, expected = actual + np.float32(0), expected + np.float32(0)
    differing = actual.view(np.int32) != expected.view(np.int32)
    assert not differing.any(), (
        f"{differing.sum()} of {differing.size} differ: {actual[differing]}, {expected[differing]}"
    )


def assert_close(actual, expected, relative):
    """For gradients, which are not bound to the bit: the error's norm against the reference's."""
    actual, expected = (torch.as_tensor(x).detach().double().cpu() for x in (actual, expected))
    assert actual.shape == expected.shape
    assert expected.norm() > 0
    assert (actual - expected).norm() <= relative * expected.norm()


def assert_same_logprobs(actual, expected):
    assert_same_bits(np.asarray(actual), np.asarray(expected), signed_zeros=True)


@contextlib.contextmanager
def refused(code, *phrases):
    """The call fails with this gRPC status, and a message that has each phrase."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value
    for phrase in phrases:
        assert phrase in caught.value.details()


def until(condition, seconds=90, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(pause)


def requests_in(sampler, state):
    """How many are "running" or "waiting"."""
    return sum(load[f"num_{state}_reqs"] for load in httpx.get(f"{sampler.url}/v1/loads").json()["loads"])


def tokens(seed, count, vocabulary=250):
    return np.random.default_rng(seed).integers(3, vocabulary, count).tolist()


def supervised(seed, length, **fields):
    sequence = tokens(seed, length + 1)
    return Datum(ModelInput.from_ints(sequence[:-1]), {"target_tokens": sequence[1:], **fields})


def logprobs_of(output):
    return [entry["logprobs"].to_numpy() for entry in output.loss_fn_outputs]


def checkpoint_folder(trainer, path):
    return trainer.log.parent / "state" / "checkpoints" / path.removeprefix("samebits://")


def saved_tensors(trainer, session):
    """The session's factors and moments, read from a checkpoint's file."""
    (file,) = checkpoint_folder(trainer, session.save_state(uuid.uuid4().hex).result().path).glob("*.safetensors")
    return load_file(file)


def gradients(trainer, session):
    """The pending gradient. With beta1 = 0, a step leaves it in Adam's first moment."""
    session.optim_step(AdamParams(learning_rate=0, beta1=0)).result()
    saved = saved_tensors(trainer, session)
    return {key.removesuffix(".exp_avg"): x for key, x in saved.items() if key.endswith(".exp_avg")}


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    assert [key for key in expected if not torch.equal(actual[key], expected[key])] == []


def samebits(*arguments, stdin=None):
    command = [sys.executable, "-m", "samebits.cli", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600)
