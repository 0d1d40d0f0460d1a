"""Phases divide the time of a command without overlap."""

from types import SimpleNamespace

import pytest

from sparkred import phases
from sparkred.engine.local import ThreadEngine
from sparkred.log_context import get_log_context, use_log_context
from sparkred.phases import collect_phase_timings, measure_phase_seconds, track_phase


@pytest.fixture
def clock(monkeypatch):
    """A clock that the test advances by changing `now`, inside a running command."""
    clock = SimpleNamespace(now=100)
    monkeypatch.setattr(phases, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    with use_log_context("reduce", {}), collect_phase_timings():
        yield clock


def test_track_phase_excludes_nested_phases_and_sums_repeated_ones(clock):
    for _ in range(2):
        with track_phase("search"):
            clock.now += 1
            with track_phase("profile"), track_phase("profile"):
                clock.now += 10
        clock.now += 100
    with track_phase("commit"):
        clock.now += 5
        assert measure_phase_seconds() == {"search": 2, "profile": 20, "commit": 5}


def test_track_phase_restores_enclosing_phase_after_exception(clock):
    with track_phase("search"):
        with pytest.raises(ZeroDivisionError), track_phase("profile"):
            raise ZeroDivisionError
        assert get_log_context().phase == "search"


def test_track_phase_in_concurrent_tasks_keeps_phase_of_command(clock):
    @track_phase("profile")
    def get_phase(_):
        return get_log_context().phase

    with track_phase("search"), ThreadEngine(2) as engine:
        assert engine.map_tasks(get_phase, range(2)) == ["search", "search"]
    assert list(measure_phase_seconds()) == ["search"]
