"""A long transfer shows how far it has come."""

import logging
from types import SimpleNamespace

from prometheus_client import REGISTRY

from samebits.serving import progress

MIB = 2**20


def test_every_buffer_is_counted_and_a_line_is_logged_every_five_seconds(monkeypatch, caplog):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    caplog.set_level(logging.INFO, logger=progress.__name__)
    transfer = progress.Progress("move", "a checkpoint", total_bytes=70 * MIB)
    for buffers in range(1, 8):
        clock.now += 2
        transfer.add(10 * MIB)
        assert REGISTRY.get_sample_value("samebits_transferred_bytes_total", {"work": "move"}) == buffers * 10 * MIB
    assert caplog.messages == ["move a checkpoint: 30 of 70 MiB", "move a checkpoint: 60 of 70 MiB"]
