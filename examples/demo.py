"""Make cloud images with a known wind, calibrate on them, and compare with the truth."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

import mizzle as mz
from mizzle.cli.report import write_report
from mizzle.models import cloud_advection, make_cloud_sequence

TRUTH = {"u": 12.0, "v": -7.0, "growth": -1e-4, "diffusivity": 300.0}


def draw(frames, fit):
    figure = Figure((11, 5.9), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(3, 2))
    cloud = frames["cloud"].assign_coords(x=frames["x"] / 1e3, y=frames["y"] / 1e3)
    u, v = (float(fit["posterior"][name].mean()) for name in "uv")
    for axes, index in zip(top.subplots(1, 4, sharey=True), (0, 3, 6, 9), strict=True):
        seconds = float((cloud["time"][index] - cloud["time"][0]).dt.total_seconds())
        axes.pcolormesh(cloud["x"], cloud["y"], cloud[index], cmap="Blues_r", vmin=0, vmax=4)
        ring = 56 + u * seconds / 1e3, 72 + v * seconds / 1e3
        axes.plot(*ring, "o", ms=44, mfc="none", mec="orange", mew=2)
        axes.set(
            title=f"after {seconds / 60:.0f} min", xlabel="east (km)", ylabel="north (km)", aspect=1
        )
        axes.label_outer()
    top.suptitle("Made cloud images. The ring moves with the wind that was inferred from them.")
    mz.plots.marginals(fit, truth=TRUTH, figure=bottom)
    return figure


def main(folder):
    mz.save(make_cloud_sequence(**TRUTH, seed=1), folder / "clouds.nc")

    frames = mz.open_observations(folder / "clouds.nc")
    fit = mz.infer(cloud_advection(frames), seed=0)

    table = mz.summary(fit)
    table.insert(0, "truth", table.index.map(TRUTH))
    print(table.to_string(float_format="{:.4g}".format))
    mz.save(fit, folder / "wind.nc")
    draw(frames, fit).savefig(folder / "wind.png", dpi=80)
    write_report(folder / "wind.nc", folder / "report.html")
    print(f"Wrote clouds.nc, wind.nc, wind.png and report.html in {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo_output"))
