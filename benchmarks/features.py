"""Time every feature, through Python and the command line, at a usual size and at ten times it.

It prints the tables of docs/benchmarks/features.md, which says how to read them.
"""

import os

from harness import ONE_THREAD

os.environ.update(ONE_THREAD | os.environ)

import argparse
import contextlib
import cProfile
import gc
import importlib
import io
import itertools
import logging
import multiprocessing
import pstats
import re
import shlex
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import cases
from harness import (
    MIZZLE,
    NotInstalledError,
    figure,
    print_header,
    print_row,
    process,
    timed,
)

PAGE, HEADING = Path(__file__).parents[1] / "docs/benchmarks/features.md", "\n## Figures\n"
WAYS = ("python", "command", "peers")
COLUMNS = (
    *("Case", "Usual size", "Python, s", "Growth (needs)", "Added MB"),
    *("Command, s", "Its MB", "Peer", "Ratio", "Flags"),
)
# Growth is flagged past this many times the need, unless the figure is too small to measure well.
SLACK, LEAST_SECONDS, LEAST_MEGABYTES = 1.5, 0.05, 30.0


def measure(case, scale, options):
    """The costs of one case at one size, by way or peer, and its `flags`. It writes files here."""
    found = {"flags": [], "peers": {}}

    @contextlib.contextmanager
    def attempt(what):
        signal.alarm(2 * cases.LIMIT)
        try:
            yield
        except NotInstalledError:
            found["peers"][what] = None
        except Exception as error:
            found["flags"].append(
                f"{what} {'wrong' if type(error) is AssertionError else 'failed'}"
            )
            print(f"{case.name}, {scale} times:\n{traceback.format_exc(-3)}", file=sys.stderr)
        finally:
            signal.alarm(0)

    job = result = None
    with attempt("inputs"):
        job = case.job(scale, options.seed)
    if job and job.python and "python" in options.ways:
        with attempt("Python"):
            result, found["python"] = timed(job.python, **({} if options.check else cases.REPEATS))
            job.check(result)
        if options.profile and "python" in found:
            with cProfile.Profile() as profile:
                job.python()
            pstats.Stats(profile, stream=sys.stderr).sort_stats("cumulative").print_stats(60)
    if job and job.command and "command" in options.ways:
        with attempt("command"):
            words = shlex.split(job.command)
            printed, found["command"] = process(MIZZLE, *words, limit=cases.LIMIT)
            job.check_command(printed)
    if result is not None and "peers" in options.ways:
        for name, peer in job.peers.items():
            with attempt(name):
                found["peers"][name] = peer(result)
    return found


def in_fork(case, scale, options):
    """`measure`, in a process and a folder of its own, which starts with the imports done."""

    def work(folder):
        def late(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, late)
        os.chdir(folder)
        sender.send(measure(case, scale, options))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = multiprocessing.get_context("fork").Process(target=work, args=(folder,))
        child.start()
        sender.close()
        try:
            if not receiver.poll(10 * cases.LIMIT):
                raise EOFError
            return receiver.recv()
        except EOFError:
            return {"flags": ["crashed"], "peers": {}}
        finally:
            child.join(1)
            child.kill()
            child.join()


def row(case, sizes, clock):
    """The cells for what `measure` found at each size."""
    flags = [flag for found in sizes for flag in found["flags"]]

    def each(way, part):
        return [getattr(found[way], part) if way in found else None for found in sizes]

    def cell(values, write=figure):
        words = ["-" if value is None else write(value) for value in values]
        return " / ".join(words) if any(value is not None for value in values) else ""

    for way in WAYS[:2]:
        for part, name, need, least in (
            (clock, "time", case.growth, LEAST_SECONDS),
            ("megabytes", "memory", case.memory, LEAST_MEGABYTES),
        ):
            usual, large = (*each(way, part), None)[:2]
            if None not in (usual, large) and large > SLACK * max(need * usual, least):
                flags.append(f"{name} grows")
    seconds = each("python", clock)
    growth = ""
    if len(seconds) > 1 and all(seconds):
        growth = f"{seconds[1] / seconds[0]:,.1f} ({case.growth:,})"

    names, ratios = [], []
    for name in dict.fromkeys(name for found in sizes for name in found["peers"]):
        times = [found["peers"].get(name) for found in sizes]
        names.append(name if any(times) else f"{name} is not installed")
        for part, label in enumerate(("", "with its compiling ")):
            own = [
                getattr(theirs[part], clock) / ours if theirs and theirs[part:] else None
                for theirs, ours in zip(times, seconds, strict=True)
            ]
            ratios += [label + cell(own, lambda x: figure(x, 2))] * any(own)
            if not part and any(ratio and ratio < 1 for ratio in own):
                flags.append(f"behind {name}")
    return (
        f"`{case.name}`",
        case.unit.format(f"{case.size:,}"),
        cell(seconds),
        growth,
        cell(each("python", "megabytes"), "{:,.0f}".format),
        cell(each("command", clock), "{:.2f}".format),
        cell(each("command", "megabytes"), "{:,.0f}".format),
        "; ".join(names),
        "; ".join(ratios),
        ", ".join(dict.fromkeys(flags)),
    )


def import_everything():
    """So that no fork spends its time on imports."""
    for part in ("", ".models", ".emulators", ".assimilation"):
        package = importlib.import_module(f"mizzle{part}")
        for name in dir(package):
            # What cannot be imported fails only the cases that use it.
            with contextlib.suppress(ImportError):
                getattr(package, name)
    # Or a fork's first collection would copy all its parent's memory.
    gc.freeze()


def print_tables(chosen, options):
    """Whether every case ran and was right."""
    began, sound = time.perf_counter(), True
    for area, members in itertools.groupby(chosen, lambda case: case.area):
        print(f"\n### {area}\n")
        print_header(*COLUMNS)
        for case in members:
            scales = (1, 10) if case.size and not options.check else (1,)
            sizes = [in_fork(case, scale, options) for scale in scales]
            sound &= not any(found["flags"] for found in sizes)
            print_row(*row(case, sizes, "cpu" if options.cpu else "wall"))
    print(
        f"\n{len(chosen)} cases in {(time.perf_counter() - began) / 60:.1f} minutes, with seed "
        f"{options.seed} and `OMP_NUM_THREADS={os.environ['OMP_NUM_THREADS']}`. "
        f"Seconds are {'CPU' if options.cpu else 'wall'} time."
    )
    return sound


class Tee(io.StringIO):
    def write(self, text):
        print(text, end="", file=sys.__stdout__, flush=True)
        return super().write(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", metavar="PATTERN", help="a regular expression for 'area: case', as in 'letkf'")
    add("--ways", nargs="+", choices=WAYS, default=WAYS, help="peers also need python")
    add("--seed", type=int, default=0, help="makes the inputs")
    add("--cpu", action="store_true", help="CPU time in place of wall time, for a busy machine")
    add("--check", action="store_true", help="run each case once, and only at its usual size")
    add("--profile", action="store_true", help="show where each Python call spends its time")
    add("--write", action="store_true", help=f"also put the tables into {PAGE.name}")
    options = parser.parse_args()
    chosen = [
        case
        for case in cases.collect()
        if re.search(options.only or "", f"{case.area}: {case.name}", re.IGNORECASE)
    ]
    if not chosen:
        parser.error(f"no case matches {options.only!r}")
    if options.write and (options.only or options.check or options.ways != WAYS):
        parser.error("--write needs the whole run")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    import_everything()
    with contextlib.redirect_stdout(Tee()) as tables:
        sound = print_tables(chosen, options)
    if options.write:
        PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + HEADING + tables.getvalue())
    sys.exit(not sound)


if __name__ == "__main__":
    main()
