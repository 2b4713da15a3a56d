"""Frames whose values, rather than their pattern, could mislead the tracking."""

import numpy as np
import pytest

import mizzle as mz
from mizzle.models import cloud_advection, make_cloud_sequence, wind_field

WIND = (12.0, -7.0)
MODELS = [cloud_advection, lambda frames: wind_field(frames, nodes=4)]


def tracked(model, change):
    cloud = make_cloud_sequence(*WIND, frames=7, size=64, variability=0.0, seed=1)["cloud"]
    frames = cloud.copy(data=change(cloud.to_numpy()))
    return mz.trace(model(frames))["tracked_wind"].value.reshape(2, -1).nanmean(1)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dry", [slice(4), slice(2, 5), slice(3, None)])
def test_dry_frames_are_no_calm(model, dry):
    def showers(cloud):
        rain = np.maximum(cloud - 1, 0)
        rain[dry] = 0
        return rain

    np.testing.assert_allclose(tracked(model, showers), WIND, atol=0.5)


def test_a_scene_that_warms_everywhere_is_no_running_total():
    hours = np.arange(7)[:, None, None]
    wind = tracked(cloud_advection, lambda cloud: 280 + 0.1 * cloud + hours)
    np.testing.assert_allclose(wind, WIND, atol=0.5)


@pytest.mark.parametrize(("offset", "scale"), [(280, 0.01), (0, 1e-30)])
def test_float32_loses_nothing_to_the_units(offset, scale):
    wind = tracked(cloud_advection, lambda cloud: offset + scale * cloud)
    np.testing.assert_allclose(wind, tracked(cloud_advection, lambda cloud: cloud), rtol=1e-5)
