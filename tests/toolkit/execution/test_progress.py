import io
import re
import sys
from types import SimpleNamespace

import pytest

from mizzle.execution import progress
from mizzle.execution.progress import Progress, Status


@pytest.fixture
def play(monkeypatch):
    """Shows each status at its time, in seconds."""

    def run(events):
        with Progress(True).meter() as show:
            for now, *status in events:
                monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda t=now: t))
                show(Status(*status))

    return run


def test_lines_give_the_time_left_at_the_pace_of_this_run(play, capsys):
    play(
        [
            (0, "search", None, "a"),
            (10, "search", None, "b"),
            (20, "hmc", 0.5, "resumed"),
            (21, "hmc", 0.51, "too soon"),
            (30, "hmc", 0.625, "c"),
            (40, "hmc", 0.25, "planned again"),
            (100, "hmc", 0.5, "d"),
            (200, "hmc", 1.0, "e"),
        ]
    )
    assert capsys.readouterr().err.splitlines() == [
        "search: a",
        "search: b",
        "hmc 50%: resumed",
        "hmc 62%, about 0:00:30 left: c",
        "hmc 25%: planned again",
        "hmc 50%, about 0:02:00 left: d",
        "hmc 100%: e",
    ]


def test_a_day_long_job_keeps_a_short_log(play, capsys):
    play((now, "run", now / 86400, "") for now in range(0, 86400, 10))
    assert 288 < len(capsys.readouterr().err.splitlines()) < 400


def test_a_terminal_gets_a_bar_with_the_time_left(play, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setenv("TERM", "xterm")
    play([(0, "[b]run", 0.0, ""), (30, "[b]run", 0.25, "[/x]")])
    assert re.search(r"\[b\]run.*━.*about 0:01:30 left, \[/x\]", sys.stderr.getvalue())
