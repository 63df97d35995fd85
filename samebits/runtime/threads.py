"""Uses a CPU's threads in such a way that their number changes no bit.

torch cuts an operation into one piece for each thread, and the cuts decide how sums are ordered and which values miss
the vector loop. So inside `fixed_blocks` torch has one thread. The work is cut into blocks by its shape alone, and
`map_blocks` shares those out.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

import torch

Block = TypeVar("Block")
Result = TypeVar("Result")

_HELPERS: ContextVar[int] = ContextVar("helpers", default=0)  # how many more threads the present one may use


def _use_one_thread() -> None:
    torch.get_num_threads()  # A thread's first use of torch sets its count, which would undo the next line.
    torch.set_num_threads(1)


@cache
def _pool(size: int) -> ThreadPoolExecutor:
    """Start all the threads now, and not in a pass that may be short of memory."""
    pool = ThreadPoolExecutor(size, thread_name_prefix="blocks", initializer=_use_one_thread)
    all_started = threading.Barrier(size)
    wait([pool.submit(all_started.wait) for _ in range(size)])
    return pool


@contextlib.contextmanager
def _helpers(count: int) -> Iterator[None]:
    token = _HELPERS.set(count)
    try:
        yield
    finally:
        _HELPERS.reset(token)


@contextlib.contextmanager
def fixed_blocks() -> Iterator[None]:
    """Take this thread's share of the cores away from torch, and give it to `map_blocks`."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        _pool(threads - 1)
        with _helpers(threads - 1):
            yield
    finally:
        torch.set_num_threads(threads)


def map_blocks(function: Callable[[Block], Result], blocks: Sequence[Block]) -> list[Result]:
    """Return `function(block)` for each block. Inside `fixed_blocks` they run side by side, and else in turn."""
    helpers = _HELPERS.get()
    if not helpers or len(blocks) == 1:
        return [function(block) for block in blocks]

    results: dict[int, Result] = {}
    unclaimed = iter(range(len(blocks)))
    has_gradients = torch.is_grad_enabled()  # Each thread has its own mode.

    def work() -> None:
        with torch.set_grad_enabled(has_gradients), _helpers(0):
            for index in unclaimed:
                results[index] = function(blocks[index])

    futures = [_pool(helpers).submit(work) for _ in range(min(helpers, len(blocks) - 1))]
    try:
        work()
    finally:
        wait(futures)
    for future in futures:
        future.result()
    return [results[index] for index in range(len(blocks))]
