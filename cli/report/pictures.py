"""A figure as an image for each panel, so that a narrow page can rearrange them."""

import base64
import io
import math
import warnings
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.transforms import Bbox

_DOTS_AN_INCH, _CSS_PIXELS_AN_INCH, _MARGIN = 130, 96, 4


class Tile(NamedTuple):
    png: str
    # In the page's pixels.
    width: int
    is_legend: bool


def tiles(figure: Figure, *, whole: bool = False) -> list[Tile]:
    """Any legend, and then each panel; or the `whole`, where panels share their labels."""
    figure.set_dpi(_DOTS_AN_INCH)
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        # The tables have the same names, in the browser's fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas.draw()  # type: ignore[no-untyped-call]
        keys = [] if whole else [legend.get_window_extent() for legend in figure.legends]
        cells = [figure.bbox] if whole else _cells(figure)
    pixels = np.asarray(canvas.buffer_rgba())[::-1]  # type: ignore[no-untyped-call]
    found = []
    for index, box in enumerate([*keys, *cells]):
        left, bottom, right, top = (max(math.ceil(x), 0) for x in box.padded(_MARGIN).extents)
        part, png = pixels[bottom:top, left:right][::-1], io.BytesIO()
        imsave(png, np.ascontiguousarray(part), format="png")
        width = part.shape[1] * _CSS_PIXELS_AN_INCH // _DOTS_AN_INCH
        found.append(Tile(base64.b64encode(png.getbuffer()).decode(), width, index < len(keys)))
    return found


def _cells(figure: Figure) -> list[Bbox]:
    """Each as wide as the widest in its column, and as high as the highest in its row."""
    rows, columns, places = defaultdict(list), defaultdict(list), []
    for axes in figure.axes:
        place, box = axes.get_subplotspec(), axes.get_tightbbox()
        assert place is not None and box is not None
        places.append((place.rowspan.start, place.colspan.start))
        rows[place.rowspan.start].append(box)
        columns[place.colspan.start].append(box)
    spans = [(Bbox.union(rows[row]), Bbox.union(columns[column])) for row, column in places]
    return [Bbox.from_extents(wide.x0, high.y0, wide.x1, high.y1) for high, wide in spans]
