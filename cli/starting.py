"""What `mizzle init` does: write a run file to start from, or list those that ship."""

import inspect
import json
import os
import re
import shlex
import textwrap
from pathlib import Path

from mizzle.cli.runfile import shipped_run_files
from mizzle.errors import SettingsError, choices

_MODEL = '''"""A straight line through a series. Put your own model in its place."""

import mizzle as mz
from mizzle import dist


def {function}(observations, prior_width=10.0):
    """`observations` is what --obs names, as an xarray Dataset. This takes its first variable."""
    series = next(iter(observations.values()))
    time, units = series[series.dims[0]], series.attrs.get("units")
    position = ((time - time[0]) / (time[-1] - time[0]) - 0.5).broadcast_like(series)

    # These priors are merely wide. Replace them with what you know.
    width = prior_width * float(series.std())
    middle = mz.sample("middle", dist.Normal(float(series.mean()), width), units=units)
    change = mz.sample("change", dist.Normal(0.0, width), units=units)
    error = mz.sample("error", dist.HalfNormal(width), units=units)

    line = middle + change * mz.data(position)
    mz.sample(series.name, dist.Normal(line, error), obs=series, units=units)
'''
_OPENING = """# {summary}
#
#     mizzle {command} {run} {rest}
#
# Paths are relative to this file. Any key can be changed for one run with --set KEY=VALUE.

[model]
name = {name}

# The model's keyword arguments.
[model.options]
{options}
"""
_CALIBRATE = """
[observations]
# netCDF or CSV: a path, a pattern, or a list. `mizzle inspect FILES` shows what is understood.
# files = "data/*.nc"
# Which variable each site observes, where their names differ.
# sites = { site = "variable" }
# Or observations written here.
# values = { site = 1.0 }

# Replaces the prior of one site.
# [priors.site]
# distribution = "Normal"
# loc = 0.0
# scale = 1.0

[inference]
# Or smc, hmc, nuts, mh, svi, laplace, map, enumerate, importance, rejection, eks or eki.
method = "auto"
seed = 0
"""
_SIMULATE = """
# A list makes a run for each value.
[parameters]
{parameters}

# Without these, the model starts from its own state, or from the last time in --obs FILES.
[initial]
{initial}

# In the model's units of time.
[simulation]
duration = {duration:g}
every = {every:g}
seed = 0
# spin_up = 0.0
# members = 10
"""


def list_shipped() -> None:
    by_command: dict[str, list[str]] = {}
    for name, file in shipped_run_files().items():
        text = file.read_text(encoding="utf-8")
        opening = " ".join(line[1:].strip() for line in text.partition("\n#\n")[0].splitlines())
        summary = re.split(r"(?<=\.) ", opening)[0]
        entry = textwrap.fill(
            summary, 100, initial_indent=f"  {name:25} ", subsequent_indent=28 * " "
        )
        by_command.setdefault(_usage(text, name).split()[1], []).append(entry)
    for command, entries in sorted(by_command.items()):
        print(f"For mizzle {command}:", *entries, "", sep="\n")
    print("Copy one with `mizzle init NAME`, or start on your own with `mizzle init FILE.py:NAME`.")


def start(name: str, out: str | None) -> None:
    """`name` is a shipped run file or `file.py:name`. A file.py that is absent is started too."""
    own, shipped = re.fullmatch(r"(.+)\.py(?::(.*))?", name), shipped_run_files()
    file = own[1] if own else name.removesuffix(".toml")
    if not own and file not in shipped:
        raise SettingsError(
            f"No run file called {name!r} ships. {choices(name, shipped)} For a model of your "
            "own, give 'file.py:function'."
        )
    run = Path(out or f"{Path(file).name}.toml").expanduser()
    if run.exists() or run.is_symlink():
        raise SettingsError(f"{run} already exists, and was left alone. Name another with --out.")
    if own:
        text = _for_own_model(Path(f"{file}.py").expanduser(), own[2] or "model", run)
    else:
        text = shipped[file].read_text(encoding="utf-8")
        text = re.sub(
            rf"(mizzle \w+) ({file}\b|\w+\.toml)", lambda found: f"{found[1]} {_typed(run)}", text
        )
    _create(run, text)
    print(f"Edit it, and then run:\n\n    {_usage(text, _typed(run))}")


def _for_own_model(code: Path, function: str, run: Path) -> str:
    from mizzle.cli.user_code import find_function
    from mizzle.dynamics.base import Dynamics

    if not function.isidentifier():
        raise SettingsError(f"{function!r} is not the name of a function or a class.")
    if code.resolve() == run.resolve():
        raise SettingsError(f"{run} cannot be both the model and its run file.")
    if not code.exists():
        _create(code, _MODEL.format(function=function))
    model = find_function(f"{code}:{function}")
    steps = isinstance(model, type) and issubclass(model, Dynamics)
    arguments = inspect.signature(model).parameters
    options = [
        _setting(name, argument.default, "required" * (argument.default is argument.empty))
        for name, argument in arguments.items()
        if name not in ("observations", "priors") and "VAR" not in argument.kind.name
    ]
    text = _OPENING.format(
        summary=f"{'Runs' if steps else 'Calibrates'} {function}.",
        command="simulate" if steps else "calibrate",
        run=_typed(run),
        rest="--out run.nc" if steps else "--obs observed.csv --out fit.nc",
        name=json.dumps(f"{os.path.relpath(code, run.parent)}:{function}", ensure_ascii=False),
        options="\n".join(options),
    )
    if not steps:
        return text + _CALIBRATE
    # A class may declare these only once it is built.
    parameters, variables, dt = (
        getattr(model, key, None) for key in ("parameters", "variables", "dt")
    )
    parameters, variables = (d if isinstance(d, dict) else {} for d in (parameters, variables))
    every = dt if isinstance(dt, int | float) else 1.0
    return text + _SIMULATE.format(
        parameters="\n".join(
            _setting(n, p.default, f"{p.meaning} ({p.units})") for n, p in parameters.items()
        ),
        initial="\n".join(
            _setting(n, v.initial, f"{v.meaning} ({v.units})") for n, v in variables.items()
        ),
        duration=100 * every,
        every=every,
    )


def _setting(name: str, default: object, note: str) -> str:
    """A line that is commented out, and that changes nothing if it is put back as it is."""
    is_plain = isinstance(default, str | bool | int | float)
    value = json.dumps(default, ensure_ascii=False) if is_plain else "..."
    return f"# {name} = {value}" + f"  # {' '.join(note.split())}" * bool(note)


def _typed(run: Path) -> str:
    return shlex.quote(" ".join(str(run).splitlines()))


def _usage(text: str, run: str) -> str:
    """The first command in a run file's comments that names `run`, or else the first of all."""
    commands: list[str] = re.findall(r"^#\s+(mizzle \w+ .*)", text, re.MULTILINE)
    return next((command for command in commands if f" {run} " in f"{command} "), commands[0])


def _create(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Wrote {path}.")
