"""Radar frames, assimilated into an advection model whose winds are learned from them alone.

python examples/radar_filter.py FOLDER   # one netCDF file a frame, such as pysteps' Melbourne set
"""

import sys

import numpy as np

import mizzle as mz
from mizzle import assimilation as da
from mizzle.models import WindFieldAdvection


def main(folder):
    rain = mz.open_observations(f"{folder}/*.nc", "precipitation")["precipitation"]
    # Neighbouring pixels share their errors, so 4 by 4 of them make one observation. Square roots
    # bring the errors of light and heavy rain closer together.
    frames = np.sqrt(rain.coarsen(x=4, y=4).mean()).drop_attrs(deep=False).rename("cloud")
    model = WindFieldAdvection(observations=frames, inflow=float("nan"))
    size = float(frames.std())
    lengths = {"cloud": "4 km", "u": "60 km", "v": "60 km"}
    result = da.assimilate(
        model,
        da.Observed(frames[1:], error=0.25 * size, withhold=0.2),
        da.LETKF(members=32, half_width="12 km"),
        initial={"cloud": frames[0], "u": 0.0, "v": 0.0},
        start=frames["time"][0],
        spread=da.Noise(deviation={"cloud": 0.1 * size, "u": 8, "v": 8}, length=lengths),
        model_error=da.Noise(deviation={"cloud": 0.25 * size, "u": 0.5, "v": 0.5}, length=lengths),
        # New cells of rain are no gross errors.
        background_check=None,
        leads=5,
        seed=0,
    )
    print(da.summary(result, skip=3).to_string(float_format="{:.4g}".format, na_rep=""))
    last = result["analysis"].to_dataset().isel(time=-1)
    u, v = (float(last[name].weighted(frames[-1].fillna(0) ** 2).mean()) for name in "uv")
    print(f"The rain moves at {u:.1f} m/s to the east and {v:.1f} m/s to the north.")
    return result


if __name__ == "__main__":
    main(sys.argv[1])
