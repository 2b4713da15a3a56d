"""Choosing the report that suits a file, and writing its page."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import xarray as xr

import mizzle
from mizzle.cli.report import runs
from mizzle.cli.report.contents import Report
from mizzle.errors import SettingsError
from mizzle.io.paths import PathLike, check_writable, require_file
from mizzle.io.storage import load, replacing

_IN_JSON = {"settings": "Method", "run_file": "Run file", "parameters": "Fixed parameters"}
_SHOWN_ELSEWHERE = ("problems", "notes", "layout")
_MOST_SETTINGS = 300


def write_report(result: PathLike, page: PathLike) -> str:
    """Write `page`, one HTML file that needs no other, on the netCDF file `result`.

    It returns the words of the verdict, such as "Do not trust this result".
    """
    source = require_file(result)
    if (
        Path(page).suffix.lower() not in (".html", ".htm")
        or check_writable(page) == source.resolve()
    ):
        raise SettingsError(f"A report is a new .html file, so it cannot be written to {page}.")
    # NaN, as from failed runs, is shown in the page, and numpy need not remark on it too.
    with (
        load(source, lazily=True) as saved,
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
    ):
        report = _report_on(saved if isinstance(saved, xr.DataTree) else xr.DataTree(saved), source)
    report.problems[:0] = filter(None, str(saved.attrs.get("problems", "")).splitlines())
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mizzle.cli.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    text = templates.get_template("page.html").render(
        report=report,
        name=source.name,
        settings=_settings(saved.attrs),
        most_settings=_MOST_SETTINGS,
        version=mizzle.__version__,
    )
    with replacing(page) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")
    return report.verdict[1]


def _report_on(tree: xr.DataTree, path: Path) -> Report:
    """Those that need torch are imported only if they are used."""
    if "mizzle_emulator_format" in tree.attrs:
        from mizzle.cli.report.emulators import of_emulator

        return of_emulator(path)
    if tree.children.keys() & {"sweep", "posterior", "prior"}:
        from mizzle.cli.report import fits

        if "sweep" in tree.children:
            return fits.of_sweep(tree)
        return fits.of_fit(tree) if "posterior" in tree.children else fits.of_prior(tree)
    if tree.children.keys() >= {"diagnostics", "observations"}:
        from mizzle.cli.report.analyses import of_assimilation

        return of_assimilation(tree)
    if "evolve" in tree.attrs:
        return runs.of_nowcast(tree.to_dataset())
    if tree.attrs.keys() >= {"model", "spin_up"}:
        return runs.of_simulation(tree.to_dataset())
    return runs.of_data(tree)


def _settings(attrs: dict[Any, Any]) -> dict[str, list[tuple[str, str]]]:
    """By heading: each attribute that holds JSON has its own, with dotted keys."""
    groups, rest = {}, {k: v for k, v in attrs.items() if k not in _SHOWN_ELSEWHERE}
    for name in filter(rest.__contains__, _IN_JSON):
        try:
            groups[_IN_JSON[name]] = list(_flat(json.loads(str(rest[name]))))
            del rest[name]
        except json.JSONDecodeError:
            pass  # Another program's attribute of the same name stays as text.
    return {**groups, "Record": list(_flat(rest))}


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}" if key else str(name))
    elif isinstance(value, float):
        yield key, f"{value:.8g}"
    elif isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        yield from _flat(", ".join(map(str, value)), key)
    elif value is not None and str(value) not in ("", "None"):
        yield key, str(value)
