"""A sampler that could not be exact does not start, and says why."""

import dataclasses
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from samebits.errors import InvalidInputError, SamebitsError, UnavailableError, UnsupportedError
from samebits.kernels import select
from samebits.program import Program
from samebits.runtime.processes import free_port
from samebits.sglang_plugin import SWITCH, server
from samebits.sglang_plugin.refusals import check_flags, check_refused_names_exist, check_tensor_parallelism
from samebits.sglang_plugin.speculation import flags as speculation_flags
from samebits.testing.stack import wait_for
from tests.support.processes import samebits


@pytest.mark.parametrize(("count", "words"), [(7, "has only 6 parts"), (3, "do not share out evenly")])
def test_a_sampler_refuses_heads_that_do_not_share_out(model, count, words):
    program = Program(str(model), select("cpu"))
    with pytest.raises(InvalidInputError, match=f"--tp-size {count} is impossible.*{words}"):
        check_tensor_parallelism(program.model, count)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("kv_cache_dtype", "fp8_e4m3"),
        ("quantization", "fp8"),
        ("dtype", "float16"),
        ("load_format", "dummy"),
        ("attention_backend", "triton"),
        ("attn_dp_size", 2),
        ("disaggregation_mode", "decode"),
    ],
)
def test_flags_that_break_exactness_are_refused_by_name(flag, value):
    with pytest.raises(UnsupportedError, match=f"--{flag.replace('_', '-')} {value} is refused"):
        check_flags(SimpleNamespace(**{flag: value}))


def test_a_refused_name_that_sglang_no_longer_has_stops_the_start():
    renamed = dataclasses.make_dataclass("ServerArgs", ["speculation"])
    with pytest.raises(UnsupportedError, match="ServerArgs has no field speculative_algorithm"):
        check_refused_names_exist(flags=renamed, request=object, parameters=object)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--speculative-algorithm EAGLE3", "--speculative-algorithm EAGLE3 is refused"),
        ("--speculative-algorithm=standalone", "--speculative-algorithm STANDALONE is refused"),
        ("--speculative-algorithm NEXTN --speculative-eagle-topk 4", "--speculative-eagle-topk 4 is refused"),
        ("--speculative-algorithm NGRAM --speculative-ngram-max-bfs-breadth 2", "max-bfs-breadth 2 is refused"),
        ("--speculative-algorithm NEXTN --speculative-draft-model-path M", "--speculative-draft-model-path is refused"),
        ("--speculative-algorithm NGRAM --speculative-num-draft-tokens 1", "must be from 2 to 32, not 1"),
        ("--speculative-algorithm NEXTN --speculative-num-steps 2 --speculative-num-draft-tokens 5", "one more than"),
    ],
)
def test_other_kinds_of_speculation_are_refused_by_name(flags, message, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(SamebitsError, match=message):
        speculation_flags.set_up(flags.split())


@pytest.mark.full
def test_the_command_refuses_to_draft_from_a_layer_that_the_model_lacks(model):
    flags = ["--speculative-algorithm", "NEXTN"]
    result = samebits("sampler", "serve", "--model", model, "--port", free_port(), "--", *flags)
    assert result.returncode == 2
    assert "only Qwen3.5's MTP layer can draft" in result.stderr


ANOTHER_SGLANG = """
import importlib.metadata, samebits.sglang_plugin.server
real = importlib.metadata.version
importlib.metadata.version = lambda name: "1.1.0" if name == "sglang" else real(name)
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.plugins import load_plugins
del Scheduler.get_internal_state
load_plugins()
"""


@pytest.mark.full
def test_another_sglang_gets_a_warning_and_a_missing_hook_is_named(monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    result = subprocess.run([sys.executable, "-c", ANOTHER_SGLANG], capture_output=True, text=True)
    assert result.returncode == 1
    assert "tested with SGLang 1.0.1, not 1.1.0" in result.stderr
    assert "lacks the hook target sglang.srt.managers.scheduler.Scheduler.get_internal_state" in result.stderr


@pytest.mark.full
def test_the_stock_model_cannot_serve_under_our_fingerprint(stack, model, tmp_path):
    """If our model module fails to import, SGLang only warns, and loads its own."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules['samebits.sglang_plugin.models.exact'] = None\n"
    )
    server = stack.start("sampler", model, env={"PYTHONPATH": ":".join([str(tmp_path), *sys.path[1:]])})
    with pytest.raises(UnavailableError, match="ended with code"):
        wait_for(server)
    assert "not the samebits model" in server.log.read_text()


@pytest.mark.parametrize(
    ("given", "defaults"),
    [
        ([], ["--max-host-loras=16"]),
        (["--max-host-loras", "2"], ["--max-host-loras=16", "--max-device-loras=2"]),
        (["--max-device-loras=40"], ["--max-host-loras=40"]),
    ],
)
def test_the_default_numbers_of_adapters_make_way_for_the_given_one(given, defaults):
    """The given flag comes later on the command line, and so overrides its own default."""
    assert server._adapter_limits(given) == defaults


def test_fewer_loaded_adapters_than_a_batch_has_are_refused():
    with pytest.raises(InvalidInputError, match="--max-host-loras 2 must be at least --max-device-loras 3"):
        server._adapter_limits(["--max-host-loras=2", "--max-device-loras=3"])
