"""A figure as an image for each panel, so that a narrow page can rearrange them.

Each panel is drawn alone and then trimmed. That also spares matplotlib's slow layout.
"""

import base64
import io
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.image import imsave
from numpy.typing import NDArray

from mizzle.plots.layout import MARGINS

_DOTS_AN_INCH, _CSS_PIXELS_AN_INCH = 130, 96
# In inches: what an axis's name, its ticks and a colour bar take, and the most that labels may.
_NAME, _TICKS, _BAR, _ROOM = 0.3, 0.45, 0.5, 3.0


class Tile(NamedTuple):
    png: str
    # In the page's pixels.
    width: int
    is_legend: bool


def tiles(figure: Figure, *, whole: bool = False) -> list[Tile]:
    """Any legend, and then each panel; or the `whole`, where panels share their labels."""
    figure.set_dpi(_DOTS_AN_INCH)
    with warnings.catch_warnings():
        # The tables have the same names, in the browser's fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if whole:
            return [_tile(pixels, is_legend=False) for pixels in _drawn(figure, [figure])]
        _stack_panels(figure)
        keys = [_tile(pixels, is_legend=True) for pixels in _drawn(figure, figure.legends)]
        return keys + [_tile(pixels, is_legend=False) for pixels in _drawn(figure, figure.axes)]


def _stack_panels(figure: Figure) -> None:
    """All in one place, with room around it."""
    grid = figure.axes[0].get_gridspec()
    assert grid is not None
    has_ticks, has_bar = bool(len(figure.axes[0].get_yticks())), bool(figure.findobj(QuadMesh))
    labels = (_NAME + _TICKS * has_ticks + _BAR * has_bar, _NAME + _TICKS)
    size = (figure.get_size_inches() - MARGINS) / (grid.ncols, grid.nrows) - labels
    figure.set_layout_engine("none")
    figure.set_size_inches(*(canvas := size + 2 * _ROOM))
    for axes in figure.axes:
        axes.set_position((*_ROOM / canvas, *size / canvas))


def _drawn(figure: Figure, artists: list[Any]) -> Iterator[NDArray[np.uint8]]:
    """Each by itself, on nothing. All are trimmed alike, so that they line up on the page."""
    width, height = map(int, figure.bbox.size)
    renderer, parts = RendererAgg(width, height, _DOTS_AN_INCH), []  # type: ignore[no-untyped-call]
    for artist in artists:
        renderer.clear()  # type: ignore[no-untyped-call]
        artist.draw(renderer)
        pixels = np.asarray(renderer.buffer_rgba())  # type: ignore[no-untyped-call]
        rows, columns = (np.flatnonzero(pixels[..., 3].any(axis))[[0, -1]] for axis in (1, 0))
        ink = pixels[rows[0] : rows[1] + 1, columns[0] : columns[1] + 1].copy()
        parts.append((ink, np.array([rows, columns])))
    for ink, ends in parts:
        before = ends[:, 0] - np.min([other[:, 0] for _, other in parts], 0)
        after = np.max([other[:, 1] for _, other in parts], 0) - ends[:, 1]
        yield np.pad(ink, [*zip(before, after, strict=True), (0, 0)])


def _tile(pixels: NDArray[np.uint8], *, is_legend: bool) -> Tile:
    png = io.BytesIO()
    imsave(png, pixels, format="png")
    width = pixels.shape[1] * _CSS_PIXELS_AN_INCH // _DOTS_AN_INCH
    return Tile(base64.b64encode(png.getbuffer()).decode(), width, is_legend)
