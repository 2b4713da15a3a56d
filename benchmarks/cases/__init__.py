"""The cases of benchmarks/features.py, a file an area.

A case is a function of a size and a NumPy generator. It makes its inputs, writes any files into the
working folder, and returns a `Job`.
"""

import importlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import harness
import numpy as np

import mizzle as mz

AREAS = (
    *("inference", "results", "simulation", "calibration", "emulation"),
    *("filters", "reading", "operators", "execution", "reporting"),
)
# A quick call is repeated, so that its time is not that of its first use.
REPEATS = {"repeats": 3, "within": 0.7}
# Seconds for a command or a peer.
LIMIT = 90
USER_CODE = Path(__file__).with_name("user_code.py")


@dataclass
class Job:
    """`check` asserts that a result is right: that of `python`, and the command's out.nc.

    `read` takes what the command printed, if its result is elsewhere. Each of `peers` takes our
    result, and returns its own cost and then, if it compiles, the cost with that.
    """

    python: Callable | None
    check: Callable
    command: str | None = None
    read: Callable = lambda printed: mz.load("out.nc")
    peers: dict[str, Callable] = field(default_factory=dict)

    def check_command(self, printed):
        self.check(self.read(printed))


@dataclass
class Case:
    area: str
    name: str
    size: int
    unit: str
    growth: int
    memory: int
    make: Callable

    def job(self, scale, seed):
        return self.make(scale * self.size, np.random.default_rng(seed))


_CASES = []


def case(name, size=0, unit="", /, growth=10, memory=10, **arguments):
    """List a case, whose time and memory need grow by these factors for ten times the size."""

    def register(make):
        area = importlib.import_module(make.__module__).__doc__.splitlines()[0].rstrip(".")

        def bound(size, rng):
            return make(size, rng, **arguments)

        # Decorators apply from the bottom up, and the table follows the file.
        place = (AREAS.index(make.__module__.split(".")[-1]), make.__code__.co_firstlineno)
        _CASES.append(((*place, -len(_CASES)), Case(area, name, size, unit, growth, memory, bound)))
        return make

    return register


def collect():
    for area in AREAS:
        importlib.import_module(f"cases.{area}")
    return [entry for _, entry in sorted(_CASES)]


def seed_from(rng):
    return int(rng.integers(2**31))


def command(verb, observations=None, **tables):
    """Write a run file of these tables, and any observations. Returns the command that runs it."""

    def lines(prefix, value):
        if isinstance(value, dict):
            return [line for key, own in value.items() for line in lines([*prefix, key], own)]
        return [f"{'.'.join(prefix)} = {json.dumps(value)}\n"]

    if observations is not None:
        observations.to_netcdf("observed.nc")
        tables["observations"] = {"files": "observed.nc"}
    Path("run.toml").write_text("".join(lines([], tables)))
    return f"{verb} run.toml --out out.nc"


def beside(function, check):
    """A peer in mizzle's own environment. `check` takes our result and its."""

    def measure(ours):
        theirs, cost = harness.timed(function, **REPEATS)
        check(ours, theirs)
        return (cost,)

    return measure


def apart(environment, job, check, **inputs):
    """A peer in another environment, as for `harness.peer`. `check` takes our result and its."""

    def measure(ours):
        theirs, cost, _ = harness.peer(environment, job, limit=LIMIT, **REPEATS, **inputs)
        check(ours, theirs)
        return (cost,)

    return measure


def near(found, expected, tolerance):
    """Assert that no value is missing, or further than `tolerance` from the expected one."""
    error = np.abs(np.asarray(found, float) - np.asarray(expected, float))
    assert np.all(error <= tolerance), f"off by {np.max(error / tolerance):.3g} of the tolerance"


def rms(values):
    return float(np.sqrt(np.mean(np.square(np.asarray(values)))))


def recovers(fit, truth, *, narrower_than):
    """Assert that a fit converged, is within five deviations of the truth, and has learned it."""
    assert fit.attrs["converged"], fit.attrs["problems"]
    for name, value in truth.items():
        draws = fit["posterior"][name].to_numpy()
        near(draws.mean(), value, 5 * draws.std())
        assert draws.std() < narrower_than, f"{name} has a deviation of {draws.std():.3g}"
