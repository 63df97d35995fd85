"""Keeps the ranks together when one of them fails, and notices when they stand still."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

import torch
import torch.distributed as dist

_log = logging.getLogger(__name__)


class PeerFailedError(Exception):
    """Another rank has given up the present operation."""


def give_up(reason: str, with_traceback: bool = False) -> NoReturn:
    """End this rank at once. Callers see UNAVAILABLE, and whatever started the ranks starts them again."""
    _log.error("%s, so this rank ends", reason, exc_info=with_traceback)
    os._exit(1)


class Lockstep:
    """Every rank calls `agree` before each collective and at an operation's end, or once when it fails.

    So a rank that runs out of memory is never waited for, and all leave the operation at the same point.
    """

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo") if dist.get_world_size() > 1 else None
        self._moved: float | None = None  # None between operations

    def tick(self, *_: object) -> None:
        if self._moved is not None:
            self._moved = time.monotonic()

    def agree(self, failed: bool = False) -> None:
        if self._group is not None:
            failures = torch.tensor([int(failed)])
            dist.all_reduce(failures, group=self._group)
            self.tick()
            if failures.item() and not failed:
                raise PeerFailedError

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        self._moved = time.monotonic()
        try:
            yield
        finally:
            self._moved = None

    def start_watchdog(self, seconds: float) -> None:
        def watch() -> None:
            while (moved := self._moved) is None or time.monotonic() - moved < seconds:
                time.sleep(0.5)
            give_up(f"the ranks have made no progress for {seconds} seconds (--hang-seconds)")

        threading.Thread(target=watch, daemon=True).start()
