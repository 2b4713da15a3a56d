"""What a report holds, in plain text and pictures of bounded size."""

import re
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure, FigureBase

from mizzle.cli.report.pictures import Tile, tiles
from mizzle.plots.arrays import MOST_VARIABLES, drawable, fields

MOST_ROWS = 120
MOST_COLUMNS = 16
_NUMBER = re.compile(r"[-\N{EN DASH}]?(inf|[\d.,]*(e[-+]\d+)?%?)")


class Table(NamedTuple):
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    # For each column.
    is_text: list[bool]


class Picture(NamedTuple):
    title: str
    caption: str
    tiles: list[Tile]


@dataclass
class Report:
    kind: str
    # The verdict if nothing is amiss, and what that rests on. None where nothing was checked.
    passed: str | None
    basis: str
    # Reasons not to trust the result, and lesser ones to take care.
    problems: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)

    @property
    def verdict(self) -> tuple[str, str]:
        """Its grade, and its words."""
        if self.problems:
            return "bad", "Do not trust this result"
        if self.cautions:
            return "care", "Use this result with care"
        return ("good", self.passed) if self.passed else ("none", "This result is unchecked")

    def table(self, title: str, frame: pd.DataFrame, caption: str = "", rows: int = 0) -> None:
        """`rows` is how many there would be, if `frame` is only the first of them."""
        shown = frame.iloc[:MOST_ROWS, :MOST_COLUMNS]
        wholes = {"rows": max(rows, len(frame)), "columns": frame.shape[1]}
        for count, (what, whole) in zip(shown.shape, wholes.items(), strict=True):
            caption += f" Showing {count:,} of {whole:,} {what}." * (count < whole)
        if cells := [list(map(as_text, line)) for line in shown.itertuples(name=None)]:
            header = [", ".join(map(str, filter(None, shown.index.names))), *shown]
            is_text = [not all(map(_NUMBER.fullmatch, own)) for own in zip(*cells, strict=True)]
            self.tables.append(
                Table(title, caption.strip(), list(map(str, header)), cells, is_text)
            )

    def picture(self, title: str, figure: FigureBase, caption: str, *, whole: bool = False) -> None:
        assert isinstance(figure, Figure)
        self.pictures.append(Picture(title, caption, tiles(figure, whole=whole)))

    def arrays(self, title: str, data: xr.Dataset) -> None:
        if names := drawable(data):
            figure = fields(data)
            has_image = bool(figure.findobj(QuadMesh))
            caption = "Grey is missing. " * has_image + "Large arrays are thinned."
            self.picture(title, figure, caption + first_of(len(names), MOST_VARIABLES, "variables"))


def first_of(count: int, most: int, what: str) -> str:
    return f" These are the first {most} of {count:,} {what}." * (count > most)


def as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(as_text, value))
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    if pd.isna(float(value)):
        return "\N{EN DASH}"
    number = float(value) + 0.0  # Never -0.
    is_count = isinstance(value, Integral) or (number.is_integer() and abs(number) < 1e9)
    return f"{number:.0f}" if is_count else f"{number:.5g}"
