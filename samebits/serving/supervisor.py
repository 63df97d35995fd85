"""Starts a server's ranks on one machine, and all of them again when one dies or hangs.

Under torchrun there is no supervisor, since torchrun does that job.
"""

import contextlib
import json
import logging
import os
import signal
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from samebits.runtime.processes import STOP_SIGNALS, Child, free_port
from samebits.serving.server import check
from samebits.serving.settings import ServerSettings

_log = logging.getLogger(__name__)
_HANDOVER_VARIABLE = "SAMEBITS_RANK_SETTINGS"
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_POLL_SECONDS = 0.1
_RESTART_WINDOW_SECONDS = 3600


@dataclass(frozen=True)
class Handover:
    """What the supervisor tells a rank. It goes in a variable: it holds keys, and anyone can read a command line."""

    settings: dict[str, Any]  # the fields of the server's settings
    rendezvous: str  # torch.distributed's `init_method`
    heartbeat: str  # the file that rank 0 keeps touching while it serves

    @staticmethod
    def take_from_environment() -> "Handover":
        """Read the handover in a rank, and remove it, so that the rank's own children do not inherit it."""
        return Handover(**json.loads(os.environ.pop(_HANDOVER_VARIABLE)))


class _Ending(NamedTuple):
    """How one run of the ranks ended."""

    exit_code: int
    reason: str
    has_served: bool


class _StopRequest:
    """Notes the first signal that tells the supervisor to stop, as the signal to pass on to rank 0."""

    def __init__(self) -> None:
        self.to_pass_on: signal.Signals | None = None
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)

    def _note(self, received: int, frame: FrameType | None) -> None:
        if self.to_pass_on is None:
            self.to_pass_on = signal.SIGINT if received == signal.SIGINT else signal.SIGTERM


class _Heartbeat:
    """Measures for how long rank 0 has not touched its file.

    It counts polls, and reads no clock, so that time for which the supervisor itself stood still does not count.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.quiet_seconds = 0.0
        self._last_beat = 0

    def poll(self) -> None:
        try:
            beat = self.path.stat().st_mtime_ns
        except FileNotFoundError:
            return  # it first beats when it serves, and loading a model may take any time
        if beat == self._last_beat:
            self.quiet_seconds += _POLL_SECONDS
        else:
            self.quiet_seconds = 0.0
        self._last_beat = beat


def under_torchrun() -> bool:
    """Say whether torchrun started this process as one of its ranks."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def _start_rank(module: str, handover: Handover, *, rank: int, count: int) -> Child:
    env = {
        _HANDOVER_VARIABLE: json.dumps(asdict(handover)),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        # Micro-batches differ in size, and fixed segments of GPU memory would be left in pieces that fit none.
        env["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return Child(["-m", module], env=env)


def _watch(ranks: list[Child], heartbeat: _Heartbeat, *, hang_seconds: float, stop: _StopRequest) -> tuple[int, str]:
    """Wait until the ranks cannot go on, and return an exit code and the reason."""
    has_passed_on_stop = False
    while True:
        time.sleep(_POLL_SECONDS)
        if stop.to_pass_on is not None and not has_passed_on_stop:
            ranks[0].process.send_signal(stop.to_pass_on)
            has_passed_on_stop = True
        for rank, child in enumerate(ranks):
            code = child.process.poll()
            was_dismissed = rank > 0 and code == 0  # rank 0 is about to end too
            if code is not None and not was_dismissed:
                exit_code = code if code >= 0 else 1  # a negative code means that a signal killed it
                return exit_code, f"rank {rank} ended with code {code}"
        heartbeat.poll()
        if heartbeat.quiet_seconds > hang_seconds:
            return 1, f"rank 0 has not answered for {hang_seconds} seconds"


def _run_ranks(module: str, settings: ServerSettings, stop: _StopRequest) -> _Ending:
    """Start all ranks, wait until they cannot go on, and kill what is left of them."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="samebits-")))
        heartbeat = _Heartbeat(folder / "heartbeat")
        handover = Handover(
            settings=asdict(settings),
            rendezvous=f"file://{folder}/rendezvous",  # torch's default rendezvous listens on every interface
            heartbeat=str(heartbeat.path),
        )
        count = settings.ranks or 1
        ranks = []
        for rank in range(count):
            child = _start_rank(module, handover, rank=rank, count=count)
            stack.callback(child.stop, grace_seconds=0)
            ranks.append(child)
        exit_code, reason = _watch(ranks, heartbeat, hang_seconds=settings.hang_seconds, stop=stop)
        return _Ending(exit_code, reason, has_served=heartbeat.path.exists())


def supervise(module: str, settings: ServerSettings) -> int:
    """Run `python -m module` as each rank until a signal comes or the restarts are used up; return the exit code."""
    check(settings)
    settings = replace(settings, port=settings.port or free_port())  # a restart must keep the port
    stop = _StopRequest()
    restart_times: list[float] = []
    while True:
        ending = _run_ranks(module, settings, stop)
        has_ever_served = ending.has_served or bool(restart_times)  # if not, a restart would fail in the same way
        if stop.to_pass_on is not None or not has_ever_served:
            return ending.exit_code
        now = time.monotonic()
        restart_times = [moment for moment in restart_times if moment > now - _RESTART_WINDOW_SECONDS]
        restart_times.append(now)
        if len(restart_times) > settings.max_restarts:
            _log.error("%s, and --max-restarts is used up", ending.reason)
            return 1
        _log.error("%s, so the ranks restart", ending.reason)
