"""SGLang for an environment that lacks it: a second environment on top of this one, which stays as it is."""

import hashlib
import importlib.util
import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from samebits.errors import PreconditionError

_LISTS = [Path(__file__).with_name(name) for name in ("requirements.txt", "requirements-no-deps.txt")]


def _folder() -> Path:
    digest = hashlib.sha256(repr([sys.prefix, sys.version, *map(Path.read_bytes, _LISTS)]).encode()).hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "samebits", f"sglang-{digest[:16]}").expanduser()


def python(*packages: str) -> str | None:
    """The interpreter that has SGLang and these packages, if there is one yet."""
    if all(importlib.util.find_spec(name) for name in ("sglang", *packages)):
        return sys.executable
    return str(_folder() / "bin" / "python") if (_folder() / "installed").exists() else None


def install(*packages: str) -> str:
    """Returns that interpreter."""
    if found := python(*packages):
        return found
    folder = _folder()
    print(f"Fetching SGLang's Python parts with pip, into {folder}. It takes a few minutes, once.", flush=True)
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    below = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    lines = "".join(f"import site; site.addsitedir({path!r})\n" for path in below)
    Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}), "below.pth").write_text(lines)
    interpreter = str(folder / "bin" / "python")
    for flags in (["--requirement", _LISTS[0]], ["--no-deps", "--requirement", _LISTS[1]]):
        command = [interpreter, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *map(str, flags)]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise PreconditionError(f"pip could not fetch SGLang's parts:\n{result.stderr.strip()[-2000:]}")
    (folder / "installed").touch()
    return interpreter
