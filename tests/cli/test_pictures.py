import base64
import io

import numpy as np
from matplotlib.image import imread

from mizzle.cli.report.pictures import tiles
from mizzle.plots import layout


def test_each_panel_is_whole_and_alone_in_its_tile():
    figure, all_axes = layout.panels(3, None, (3.0, 2.0), columns=2)
    for axes, colour in zip(all_axes, np.eye(3), strict=True):
        axes.set_facecolor(colour)
        axes.plot([], [], color="k", label="line")
    all_axes[1].set_yticks([0], [layout.plain(30 * "long ")])
    layout.shared_legend(figure, all_axes)
    key, *panels = tiles(figure)
    images = [imread(io.BytesIO(base64.b64decode(tile.png))) for tile in panels]
    counts = np.array([[(i == [*own, 1]).all(-1).sum() for own in np.eye(3)] for i in images])
    assert key.is_legend and len({image.shape for image in images}) == 1
    np.testing.assert_array_equal(counts, counts[0, 0] * np.eye(3))
    assert counts[0, 0] > 40_000 and images[1][:, 0, 3].any() and not images[0][:, 0, 3].any()
