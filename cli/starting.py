"""What `mizzle init` does: write a run file to start from, or list those that ship."""

import inspect
import json
import keyword
import os
import re
import shlex
import textwrap
from pathlib import Path

from mizzle.cli import templates
from mizzle.cli.runfile import shipped_run_files
from mizzle.errors import SettingsError, choices


def list_shipped() -> None:
    by_command: dict[str, list[str]] = {}
    for name, file in shipped_run_files().items():
        text = file.read_text(encoding="utf-8")
        opening = " ".join(line[1:].strip() for line in text.partition("\n#\n")[0].splitlines())
        summary = re.split(r"(?<=\.) ", opening)[0]
        entry = textwrap.fill(
            summary, 100, initial_indent=f"  {name:25} ", subsequent_indent=28 * " "
        )
        by_command.setdefault(_usage(text, name)[-1].split()[1], []).append(entry)
    for command, entries in sorted(by_command.items()):
        print(f"For mizzle {command}:", *entries, "", sep="\n")
    print("Copy one with `mizzle init NAME`, or start on your own with `mizzle init FILE.py:NAME`.")


def start(name: str, out: str | None, command: str | None) -> None:
    """`name` is a shipped run file or `file.py:name`. A file.py that is absent is started too."""
    own, shipped = re.fullmatch(r"(.+)\.py(?::(.*))?", name), shipped_run_files()
    file = own[1] if own else name.removesuffix(".toml")
    if not own and file not in shipped:
        raise SettingsError(
            f"No run file called {name!r} ships. {choices(name, shipped)} For a model of your "
            "own, give 'file.py:function'."
        )
    if command and not own:
        raise SettingsError(f"--for goes with a model of your own, and {file} is a run file.")
    if command and command not in templates.ARGUMENTS:
        known = choices(command, templates.ARGUMENTS)
        raise SettingsError(f"No command called {command!r} takes a run file. {known}")
    run = Path(out or f"{Path(file).name}.toml").expanduser()
    if run.exists() or run.is_symlink():
        raise SettingsError(f"{run} already exists, and was left alone. Name another with --out.")
    if own:
        text = _for_own_model(Path(f"{file}.py").expanduser(), own[2] or "model", run, command)
    else:
        text = shipped[file].read_text(encoding="utf-8")
        text = re.sub(
            rf"(mizzle \w+) ({file}\b|\w+\.toml)", lambda found: f"{found[1]} {_typed(run)}", text
        )
    _create(run, text)
    print("Edit it, and then run:\n\n    " + "\n    ".join(_usage(text, _typed(run))))


def _for_own_model(code: Path, function: str, run: Path, command: str | None) -> str:
    from mizzle.cli.user_code import find_function
    from mizzle.dynamics.base import Dynamics

    if not function.isidentifier() or keyword.iskeyword(function):
        raise SettingsError(f"{function!r} is not the name of a function or a class.")
    if code.resolve() == run.resolve():
        raise SettingsError(f"{run} cannot be both the model and its run file.")
    if not code.exists():
        starter = templates.MODEL if command in (None, "calibrate") else templates.DYNAMICS
        _create(code, starter.format(function=function))
    model = find_function(f"{code}:{function}")
    steps = isinstance(model, type) and issubclass(model, Dynamics)
    command = command or ("simulate" if steps else "calibrate")
    defaults = {
        name: argument.default
        for name, argument in inspect.signature(model).parameters.items()
        if name not in ("observations", "priors") and "VAR" not in argument.kind.name
    }
    priors = ""
    if command == "emulate" and not steps:
        varied = [name for name, default in defaults.items() if default is inspect.Parameter.empty]
        priors = "".join(templates.PRIOR.format(name=name) for name in varied)
        defaults = {name: default for name, default in defaults.items() if name not in varied}
    opening = templates.OPENING.format(
        function=function,
        command=command,
        run=_typed(run),
        arguments=templates.ARGUMENTS[command],
        name=_as_toml(f"{os.path.relpath(code, run.parent)}:{function}"),
        options="\n".join(
            _setting(name, default, "required" * (default is inspect.Parameter.empty))
            for name, default in defaults.items()
        ),
    )
    return opening + priors + _tables(command, model, steps=steps)


def _tables(command: str, model: object, *, steps: bool) -> str:
    if not steps and command == "calibrate":
        return templates.FOR_A_FUNCTION
    if not steps and command == "emulate":
        return templates.DESIGN
    # A class may declare these only once it is built, and a function may build one.
    parameters, variables, dt = (getattr(model, n, None) for n in ("parameters", "variables", "dt"))
    parameters, variables = (d if isinstance(d, dict) else {} for d in (parameters, variables))
    every = dt if isinstance(dt, int | float) else 1.0
    return templates.FOR_DYNAMICS[command].format(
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
    return f"# {name} = {_as_toml(default)}" + f"  # {' '.join(note.split())}" * bool(note)


def _as_toml(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_toml, value))}]"
    if isinstance(value, float):
        return repr(float(value))  # TOML spells inf and nan as Python does.
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | int) else "..."


def _typed(run: Path) -> str:
    return shlex.quote(" ".join(str(run).splitlines()))


def _usage(text: str, run: str) -> list[str]:
    """The commands in a run file's comments, up to the first that names `run`."""
    commands: list[str] = re.findall(r"^#\s+(mizzle \w+ .*)", text, re.MULTILINE)
    own = next((index for index, line in enumerate(commands) if f" {run} " in f"{line} "), 0)
    return commands[: own + 1]


def _create(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Wrote {path}.")
