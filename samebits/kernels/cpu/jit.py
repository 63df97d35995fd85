"""numba's decorators, with a disk cache that cannot go stale."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

Array = Any  # a numpy array, inside compiled code


def _cache_folder() -> str:
    # numba checks only the file that defines a function, not those of its callees and constants.
    here = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in sorted([*here.glob("*.py"), *here.parent.glob("*.py")]))
    home = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.join(os.path.expanduser(home), "samebits", hashlib.sha256(sources).hexdigest()[:16])


_CACHE = _cache_folder()


def _compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE
        try:
            return numba.njit(function, nogil=True, error_model="numpy", **options)
        finally:
            numba.config.CACHE_DIR = previous

    return decorate


# No fastmath: LLVM may then neither reorder nor fuse a float operation.
helper = _compiler(no_cpython_wrapper=True)
inline = _compiler(no_cpython_wrapper=True, forceinline=True)
serial = _compiler(cache=True)
kernel = _compiler(cache=True, parallel={"prange": True, "numpy": False, "setitem": False, "fusion": False})
