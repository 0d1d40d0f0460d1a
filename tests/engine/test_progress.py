"""Check that progress is logged while long tasks run."""

import logging
import threading

from sparkred import progress
from sparkred.engine import local


def test_thread_engine_logs_progress_before_first_task_ends(monkeypatch, caplog):
    monkeypatch.setattr(progress, "PROGRESS_LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(local, "PROGRESS_POLL_SECONDS", 0.001)
    has_logged = threading.Event()
    monkeypatch.setattr(caplog.handler, "filters", [lambda _: has_logged.set() or True])

    with caplog.at_level(logging.INFO, "sparkred"), local.ThreadEngine(2) as engine:
        results = engine.map_tasks(has_logged.wait, [10, 10], "Counting")

    assert results == [True, True]
    assert caplog.messages[0].startswith("Counting: 0%, ")
