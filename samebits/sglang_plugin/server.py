"""`python -m samebits.sglang_plugin.server FLAGS`: SGLang's own server, with the defaults that this machine needs.

Defaults go in front of the given flags, so that a given flag wins. Without the launcher's switch, this starts a stock
SGLang, as the benchmarks do.

SGLang's workers import this module too, before anything of SGLang's, and so get the stand-ins. SGLang itself is
imported late, since it reads the environment that is set here.
"""

from __future__ import annotations

import argparse
import os
import sys
from typing import TYPE_CHECKING

import psutil
import torch

from samebits.errors import InvalidInputError, reported
from samebits.runtime.devices import resolve_device
from samebits.runtime.network import require_loopback
from samebits.runtime.processes import share_cores
from samebits.sglang_plugin import (
    ADMIN_KEY,
    ALLOW_UNAUTHENTICATED,
    API_KEY,
    LEGACY_WEIGHTS,
    NAME,
    SWITCH,
    forking,
    stand_ins,
)
from samebits.sglang_plugin.machines import Machines
from samebits.sglang_plugin.speculation import flags as speculation_flags

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

    from samebits.models.base import LanguageModel

MISSING = stand_ins.install()  # the compiled packages that this environment lacks

_COMMON_FLAGS = ("--sleep-on-idle", "--disable-multimodal")
_CPU_FLAGS = ("--device=cpu", "--chunked-prefill-size=256", "--disable-overlap-schedule", "--disable-decode-cuda-graph")
_PLUGIN_FLAGS = (
    f"--attention-backend={NAME}",
    f"--model-config-parser={NAME}",
    "--dtype=bfloat16",
    "--disable-prefill-cuda-graph",
    "--sampling-defaults=openai",  # temperature 1, no filter and no penalty, whatever generation_config.json says
    "--disable-custom-all-reduce",
    "--enable-lora",
    "--lora-target-modules=all",
    "--max-lora-rank=1024",  # the trainer's default limit
)
_DEVICE_LORAS = 8  # SGLang's own default
_HOST_LORAS = 16
_MIN_CPU_CACHE_TOKENS = 16384
_CPU_CACHE_SHARE_OF_MEMORY = 0.25
_CACHE_MARGIN_TOKENS = 8  # slots of the KV cache that SGLang gives to no request


def _plugin_is_on() -> bool:
    return bool(os.environ.get(SWITCH))


def _flag_value(arguments: list[str], flag: str) -> str | None:
    """Return the value of one of SGLang's flags. Its own parser cannot be imported before the device is known."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value")
    known, _ = parser.parse_known_args(arguments)
    return known.value


def _runs_on_cpu(arguments: list[str]) -> bool:
    return resolve_device(_flag_value(arguments, "--device") or "auto") == "cpu"


def use_no_toolkit() -> None:
    """Have SGLang use torch for the small kernels that it would build with nvcc and ninja. The results are the same."""
    os.environ.setdefault("SGLANG_FORCE_FUSED_OP_BACKEND", "torch")


def _set_up_for_machine(arguments: list[str]) -> list[str]:
    """Set the variables, and return the flags, that any SGLang needs on this device and in this environment."""
    flags = list(_COMMON_FLAGS)
    if _runs_on_cpu(arguments):
        os.environ.setdefault("SGLANG_USE_CPU_ENGINE", "1")
        flags += _CPU_FLAGS
        if not _plugin_is_on():  # the plugin sizes the cache by its model
            flags.append(f"--max-total-tokens={_MIN_CPU_CACHE_TOKENS}")
    elif "sgl_kernel" in MISSING:
        os.environ.setdefault("SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK", "1")
        os.environ.setdefault("SGLANG_ENABLE_JIT_DEEPGEMM", "0")
        os.environ.setdefault("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", "python")
        flags.append("--sampling-backend=pytorch")
    return flags


def _set_up_for_plugin() -> list[str]:
    """Set the variables, and return the flags, under which SGLang runs the plugin's parts."""
    use_no_toolkit()
    os.environ.setdefault("SGLANG_ENABLE_LORA_DUAL_GRAPH", "1")
    os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = "samebits.sglang_plugin.models"
    flags = list(_PLUGIN_FLAGS)
    if os.environ.get(API_KEY):
        flags.append(f"--api-key={os.environ[API_KEY]}")
    if os.environ.get(ADMIN_KEY):
        flags.append(f"--admin-api-key={os.environ[ADMIN_KEY]}")
    return flags


def _cpu_cache_tokens(model: LanguageModel, arguments: list[str]) -> int:
    """Size the KV cache for the whole context, if that leaves the other servers on this machine most of its memory."""
    context = _whole_number(arguments, "--context-length") or model.context_length
    affordable_bytes = int(psutil.virtual_memory().total * _CPU_CACHE_SHARE_OF_MEMORY)
    affordable_tokens = affordable_bytes // max(1, model.cache_bytes_per_token)
    return max(_MIN_CPU_CACHE_TOKENS, min(context + _CACHE_MARGIN_TOKENS, affordable_tokens))


def _flags_for_model(model: LanguageModel, arguments: list[str]) -> list[str]:
    flags = []
    if model.routing:
        flags.append("--enable-return-routed-experts")
    if model.recurrent:
        flags.append("--mamba-ssm-dtype=float32")
    if _runs_on_cpu(arguments):
        flags.append(f"--max-total-tokens={_cpu_cache_tokens(model, arguments)}")
        if model.recurrent:
            flags.append("--max-mamba-cache-size=128")
    return flags


def _whole_number(arguments: list[str], flag: str) -> int | None:
    """Return a flag's value if it is a plain integer. Anything else is left to SGLang's parser."""
    value = _flag_value(arguments, flag) or ""
    return int(value) if value.removeprefix("-").isdecimal() else None


def _adapter_limits(arguments: list[str]) -> list[str]:
    """Return the defaults for the numbers of adapters. Each makes way for the other, if only that one is given."""
    in_a_batch = _whole_number(arguments, "--max-device-loras")
    loaded = _whole_number(arguments, "--max-host-loras")
    if in_a_batch and loaded and loaded < in_a_batch:
        raise InvalidInputError(f"--max-host-loras {loaded} must be at least --max-device-loras {in_a_batch}")
    flags = [f"--max-host-loras={max(_HOST_LORAS, in_a_batch or 0)}"]
    if loaded and loaded < _DEVICE_LORAS:
        flags.append(f"--max-device-loras={loaded}")
    return flags


def _with_window_pool(arguments: list[str]) -> list[str]:
    """Add the flags of DeepSeek-V4's cache: its defaults before the user's, and sizes that it needs after them."""
    from samebits.sglang_plugin import window_pool

    unusable = window_pool.unusable_switches(arguments)
    if unusable:
        print(f"samebits: DeepSeek-V4's cache runs without {' and '.join(unusable)}", file=sys.stderr)
    arguments = [argument for argument in arguments if argument not in unusable]
    arguments = window_pool.default_flags(_whole_number(arguments, "--max-total-tokens")) + arguments
    fitted = window_pool.fitted_flags(
        page_size=_whole_number(arguments, "--page-size") or 1,
        chunk_size=_whole_number(arguments, "--chunked-prefill-size"),
    )
    if fitted:
        print(f"samebits: DeepSeek-V4's cache runs with {' '.join(fitted)}", file=sys.stderr)
    return arguments + fitted


def _bind_ranks_to_cores(ranks: int) -> None:
    """Deal this machine's cores out to the tensor-parallel ranks. SGLang would want a NUMA node for each."""
    cores = sorted(os.sched_getaffinity(0))
    core_lists = []
    for rank in range(ranks):
        first_core = rank % len(cores)  # with more ranks than cores, ranks share one
        core_lists.append(",".join(str(core) for core in cores[first_core::ranks]))
    os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(core_lists))
    share_cores(ranks)


def _checked_server_args(arguments: list[str]) -> ServerArgs:
    """Parse the flags with the model's defaults. An unsupported model or flag is refused before any worker starts."""
    from sglang.srt.server_args import prepare_server_args

    from samebits.loading import mtp
    from samebits.loading.checkpoint import Checkpoint
    from samebits.models.deepseek_v4 import DeepseekV4
    from samebits.sglang_plugin import window_pool
    from samebits.sglang_plugin.refusals import check_flags, check_tensor_parallelism

    folder = arguments[arguments.index("--model-path") + 1]
    checkpoint = Checkpoint(folder, legacy=bool(os.environ.get(LEGACY_WEIGHTS)))
    model = checkpoint.build(torch.device("meta"))
    if speculation_flags.drafter_name() == speculation_flags.MTP:
        mtp.checked_files(checkpoint)
    arguments = _flags_for_model(model, arguments) + _adapter_limits(arguments) + arguments
    if isinstance(model, DeepseekV4):
        arguments = _with_window_pool(arguments)
    server_args = prepare_server_args(arguments)
    check_flags(server_args)
    if isinstance(model, DeepseekV4):
        window_pool.check_flags(server_args)
    if server_args.nnodes != Machines.from_flags(arguments).count:  # then the launcher has set up another network
        raise InvalidInputError("write --nnodes in full, and on the command line")
    if server_args.tp_size % server_args.nnodes:
        raise InvalidInputError(
            f"--tp-size counts all machines' ranks, so --nnodes {server_args.nnodes} must divide it"
        )
    if not server_args.api_key and not os.environ.get(ALLOW_UNAUTHENTICATED):
        require_loopback(server_args.host, remedy="--api-key")
    check_tensor_parallelism(model, server_args.tp_size)
    return server_args


def _run_stock(arguments: list[str]) -> None:
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    run_server(prepare_server_args(arguments))


def _run_with_plugin(arguments: list[str]) -> None:
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins

    load_plugins()
    if "samebits.sglang_plugin.hooks" not in sys.modules:
        raise SystemExit(
            "samebits: SGLang did not load the plugin; is samebits installed, and allowed by SGLANG_PLUGINS?"
        )
    from samebits.sglang_plugin.routes import add_routes

    with forking.without_thread_pool():  # building the model may read tensors
        server_args = _checked_server_args(arguments)
    if server_args.device == "cpu" and server_args.tp_size > 1:
        _bind_ranks_to_cores(server_args.tp_size // server_args.nnodes)
    add_routes()
    run_server(server_args)


def main(arguments: list[str]) -> None:
    """Run SGLang's HTTP server with these flags, until it is stopped."""
    machine_flags = _set_up_for_machine(arguments)
    if _plugin_is_on():
        _run_with_plugin(machine_flags + _set_up_for_plugin() + speculation_flags.set_up(arguments))
    else:
        _run_stock([*machine_flags, "--grammar-backend=none", *arguments])


if __name__ == "__main__":
    with reported():
        main(sys.argv[1:])
