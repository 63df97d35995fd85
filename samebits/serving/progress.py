"""Shows how far a long transfer has come, in the log and to Prometheus."""

import logging
import time

from prometheus_client import Counter

_log = logging.getLogger(__name__)
_BYTES = Counter("samebits_transferred_bytes", "Bytes of state that were moved so far.", ["work"])
_LOG_SECONDS = 5
_MIB = 2**20


class Progress:
    """Counts the bytes of one transfer. One that ends within a few seconds logs nothing."""

    def __init__(self, work: str, subject: str, total_bytes: int | None) -> None:
        """`work` is a verb such as "save", and `subject` is what it is done to. The total may be unknown."""
        self._work = work
        self._subject = subject
        self._total_bytes = total_bytes
        self._done_bytes = 0
        self._last_logged = time.monotonic()

    def add(self, count: int) -> None:
        """Count bytes that were moved just now."""
        self._done_bytes += count
        _BYTES.labels(self._work).inc(count)
        if time.monotonic() - self._last_logged >= _LOG_SECONDS:
            self._last_logged = time.monotonic()
            done = self._done_bytes // _MIB
            of_total = "" if self._total_bytes is None else f" of {self._total_bytes // _MIB}"
            _log.info("%s %s: %d%s MiB", self._work, self._subject, done, of_total)
