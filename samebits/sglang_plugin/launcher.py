"""`samebits sampler serve`: starts SGLang as a child process, and stops all of it again.

This process imports neither torch nor SGLang, which may be installed in another environment.
"""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from samebits.errors import InvalidInputError, PreconditionError
from samebits.runtime.hub import has_tokenizer, model_folder
from samebits.runtime.network import check_port, require_loopback
from samebits.runtime.processes import Child, exit_on_signals
from samebits.sglang_plugin import ADMIN_KEY, ALLOW_UNAUTHENTICATED, API_KEY, LEGACY_WEIGHTS, SPOOL, SWITCH, setup
from samebits.sglang_plugin.machines import Machines, network_environment
from samebits_client.adapter_files import CONFIG_FILE, WEIGHTS_FILE

_CACHED_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}  # SGLang's start is several times slower without it


def _adapter_flags(adapters: Sequence[str]) -> list[str]:
    """Check the `NAME=DIR` values of `--adapter`, and return SGLang's flags for them."""
    folders_by_name: dict[str, Path] = {}
    for text in adapters:
        name, _, folder = text.partition("=")
        if not name or not folder or name.startswith("-") or name in folders_by_name:
            raise InvalidInputError(f"--adapter takes NAME=DIR, with a new name each time, not '{text}'")
        folder = os.path.expanduser(folder)
        for file in (CONFIG_FILE, WEIGHTS_FILE):
            if not Path(folder, file).is_file():
                raise InvalidInputError(f"--adapter {name}: {folder} has no {file}")
        folders_by_name[name] = Path(folder).resolve()
    if not folders_by_name:
        return []
    return ["--lora-paths", *(f"{name}={folder}" for name, folder in folders_by_name.items())]


def _model_flags(model: str) -> list[str]:
    """Download the model if need be, and return SGLang's flags for it."""
    folder = model_folder(model)
    served_name = model.replace(":", "_")  # in a request, a colon stands between the model and an adapter
    flags = ["--model-path", str(folder), "--served-model-name", served_name]
    if not has_tokenizer(folder):
        flags.append("--skip-tokenizer-init")
    return flags


def environment(scratch: str) -> dict[str, str]:
    """Return the variables for any SGLang server on one machine. `scratch` is a fresh folder."""
    return {
        # torch's default rendezvous listens on every interface, whatever the host is.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "SGLANG_HOST_IP": "127.0.0.1",
        **_CACHED_BYTECODE,
    }


def serve(
    model: str,
    host: str,
    port: int,
    adapters: Sequence[str],
    flags: Sequence[str],
    keys: Sequence[str | None],
    *,
    allow_unauthenticated: bool,
    legacy_weights: bool,
) -> int:
    """Run SGLang until it ends or a signal comes, and return its exit code.

    `adapters` are `NAME=DIR` values, `flags` are SGLang's own, and `keys` are its API key and its admin key.
    """
    api_key, admin_key = keys
    python = setup.python()
    if python is None:
        raise PreconditionError("SGLang is not installed; `samebits setup` fetches what the plugin needs of it")
    has_key = bool(api_key) or any(flag.startswith("--api-key") for flag in flags)
    if not has_key and not allow_unauthenticated:
        require_loopback(host, remedy="--api-key")
    check_port(host, port)
    # These are checked before the model's download. The first machine sends its adapters to the others.
    machines = Machines.from_flags(flags)
    adapter_flags = _adapter_flags(adapters) if machines.index == 0 else []
    network = network_environment(machines.rendezvous) if machines.count > 1 else None
    arguments = [*_model_flags(model), "--host", host, "--port", str(port), *adapter_flags, *flags]

    exit_on_signals()
    with tempfile.TemporaryDirectory(prefix="samebits-sampler-") as scratch:
        spool = Path(scratch, "adapters")
        spool.mkdir()
        env = {
            **(network | _CACHED_BYTECODE if network else environment(scratch)),
            SWITCH: "1",
            SPOOL: str(spool),
            API_KEY: api_key or "",
            ADMIN_KEY: admin_key or "",
            ALLOW_UNAUTHENTICATED: "1" if allow_unauthenticated else "",
            LEGACY_WEIGHTS: "1" if legacy_weights else "",
        }
        child = Child(["-m", "samebits.sglang_plugin.server", *arguments], env=env, python=python)
        try:
            exit_code = child.process.wait()
            return exit_code if exit_code >= 0 else 1  # a negative code means that a signal killed it
        finally:
            child.stop(grace_seconds=0)
