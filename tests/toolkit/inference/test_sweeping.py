import numpy as np
import pytest
import xarray as xr

import mizzle as mz
from mizzle import dist

RNG = np.random.default_rng(0)
STATIONS = xr.Dataset(
    {"tas": (("time", "station"), RNG.normal(size=(9, 4)) + np.array([0.0, 2, 4, 6]))},
    {"station": list("abcd"), "height": ("station", [5.0, 10, 20, 40])},
)


def level():
    mz.sample("tas", dist.Normal(mz.sample("level", dist.Normal(0, 10), units="K"), 1), dims="time")


def calibration(item):
    if item["station"] == "b":
        raise KeyError("no record")
    return mz.condition(level, item)


def sweep(job=calibration, data=STATIONS, dim="station", **options):
    return mz.sweep(job, data, dim, **{"seed": 0, "progress": False, **options})


def test_each_item_has_its_posterior_and_a_failure_is_recorded(tmp_path):
    data = STATIONS.where(STATIONS["station"] != "d")
    with pytest.warns(mz.ConvergenceWarning, match="1 of 4 items failed.*station = b: KeyError"):
        result = sweep(data=data)
    mz.save(result, tmp_path / "sweep.nc")
    result = mz.load(tmp_path / "sweep.nc")
    draws, record = result["posterior"]["level"], result["sweep"]
    assert draws.sizes == {"chain": 1, "draw": 1000, "station": 4} and draws.units == "K"
    assert record["status"].values.tolist() == ["done", "failed", "done", "no data"]
    exact = data["tas"].sum("time") / 9.01
    np.testing.assert_allclose(draws.mean(("chain", "draw"))[::2], exact[::2], atol=0.04)
    np.testing.assert_allclose(draws[..., ::2].std(("chain", "draw")), 9.01**-0.5, rtol=0.1)
    assert draws[..., 1::2].isnull().all() and draws["height"][2] == 20

    alone = mz.infer(calibration(data.isel(station=2)), seed=int(record["seed"][2]), progress=False)
    assert np.isin(draws[..., 2], alone["posterior"]["level"]).all()


def statistics(cell, seed):
    noise = np.random.default_rng(seed).random()
    return xr.Dataset({"mean": cell.mean(), "noise": noise, "range": cell.quantile([0, 1])})


@pytest.fixture
def field(tmp_path):
    values = xr.DataArray(RNG.normal(size=(5, 3, 4)), dims=("time", "lat", "lon"), name="tas")
    values.assign_coords(lat=[10, 20, 30]).to_netcdf(tmp_path / "field.nc")
    return tmp_path / "field.nc"


@pytest.mark.parametrize("chunks", [None, {"lat": 1}])
def test_lazy_grid_cells_give_one_result_on_any_number_of_workers(field, chunks, on_each_cluster):
    with xr.open_dataarray(field, chunks=chunks) as lazy:
        found = on_each_cluster(
            lambda client: sweep(statistics, lazy, ["lat", "lon"], client=client)
        )
        found.append(sweep(statistics, lazy, ["lat", "lon"]))
        np.testing.assert_allclose(found[0]["mean"], lazy.mean("time"))
    assert (
        all(other.equals(found[0]) for other in found) and len(np.unique(found[0]["noise"])) == 12
    )
    assert found[0]["range"].dims == ("lat", "lon", "quantile")


@pytest.mark.filterwarnings("ignore::mizzle.errors.ConvergenceWarning")
def test_calibrations_give_one_result_on_any_number_of_workers(on_each_cluster):
    first, *others = on_each_cluster(lambda client: sweep(method="laplace", client=client))
    assert all(other.equals(first) for other in others)
    assert first["sweep"]["problems"][1] == "KeyError: 'no record'"


def test_a_stopped_sweep_resumes_where_it_was_and_tries_failures_again(tmp_path):
    data, seen = xr.concat([STATIONS["tas"]] * 2, "station").drop_vars("station").to_dataset(), []
    data = data.assign_coords(station=range(8))
    faults = {1: OSError, 6: KeyboardInterrupt}

    def job(item):
        seen.append(item["station"].item())
        if seen[-1] in faults:
            raise faults.pop(seen[-1])
        return item.mean()

    with pytest.raises(KeyboardInterrupt):
        sweep(job, data, checkpoint=(path := tmp_path / "c.nc"))
    for other, cause in (((job, data + 1), "data"), ((lambda item: item.max(), data), "results")):
        with pytest.raises(mz.SettingsError, match=f"other {cause}"):
            sweep(*other, checkpoint=path)
    resumed = sweep(job, data, checkpoint=path, seed=None)
    assert seen.count(3) == 1 and resumed.equals(sweep(job, data))


@pytest.mark.parametrize("fits_itself", [False, True])
def test_a_checkpoint_from_another_prior_is_refused(fits_itself, tmp_path):
    def run(width):
        def job(item):
            model = mz.with_priors(mz.condition(level, item), {"level": dist.Normal(0, width)})
            return mz.infer(model, "laplace", progress=False) if fits_itself else model

        return sweep(
            job, STATIONS.isel(station=[1, 2]), method="laplace", checkpoint=tmp_path / "c"
        )

    assert run(10).equals(run(10))
    with pytest.raises(mz.SettingsError, match="is from a run with other"):
        run(0.3)


def test_each_item_keeps_its_own_coordinates_and_names_may_clash():
    data = STATIONS.assign_coords(time=xr.date_range("2000", periods=9), source=7)

    def job(item):
        return item.isel(time=item["tas"].argmax("time")).drop_vars("height").assign(height=1)

    result = sweep(job, data)
    assert (result["time"] == data["tas"].idxmax("time")).all() and not result["source"].dims
    assert (result["height"] == 1).all() and result["height_of_item"][3] == 40


def test_an_item_has_no_data_only_if_what_its_model_observes_is_missing():
    data = STATIONS.assign(
        wind=STATIONS["tas"].expand_dims(z=3) * np.nan,
        tas=STATIONS["tas"].where(STATIONS["height"] > 5),
    )
    result = sweep(
        lambda item: mz.condition(level, {"tas": item["tas"]}),
        data.assign(depth=data["height"]),
        method="laplace",
    )
    assert result["sweep"]["status"].values.tolist() == ["no data", "done", "done", "done"]


def test_an_item_with_other_labels_is_never_joined_by_position():
    def job(item):
        return item.assign_coords(time=np.arange(9) + int(item["height"] > 20))

    with pytest.warns(mz.ConvergenceWarning, match="other labels along 'time'"):
        assert sweep(job)["tas"].sel(station="d").isnull().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": "stations"}, "Did you mean 'station'"),
        ({"job": lambda item: 1 / 0}, "all 4 items tried. At station = a: ZeroDivisionError"),
        ({"job": lambda item: 1}, "must return a model"),
        ({"data": STATIONS * np.nan}, "only missing data"),
        ({"chains": 4}, "has no setting 'chains'"),
    ],
)
def test_bad_sweeps_are_refused(options, message):
    with pytest.raises(mz.MizzleError, match=message):
        sweep(**options)
