"""Import-only stand-ins for compiled packages that SGLang imports at start-up and the exact program never calls."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_PACKAGES = ("sgl_kernel", "torchvision")
_PROBES = ("_do_native_uint8_resize_on_cpu",)  # called on import, to ask whether a feature exists


class _Absent(type):
    """Any name in an absent package. It can be subclassed and looked into, and a call raises."""

    def __getattr__(cls, name: str) -> "_Absent":
        return _member(cls.__name__, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> bool:
        if cls.__name__.endswith(_PROBES):
            return False
        raise ImportError(f"SGLang called {cls.__name__}, but that package is not installed")


def _member(owner: str, name: str) -> _Absent:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(f"{owner}.{name}", (), {})


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages: Sequence[str]) -> None:
        self._packages = packages

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        absent = name.partition(".")[0] in self._packages
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if absent else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__version__="0.0.0", __getattr__=lambda name: _member(module.__name__, name))


def install() -> list[str]:
    """Stand in for those of the packages that are missing, and return their names."""
    missing = [name for name in _PACKAGES if importlib.util.find_spec(name) is None]
    sys.meta_path.append(_Finder(missing))
    return missing
