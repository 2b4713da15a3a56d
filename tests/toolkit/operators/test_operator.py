import pickle

import numpy as np
import pytest
import torch
import xarray as xr

import mizzle as mz
from mizzle import dist
from mizzle.operators import anomalies, area_mean, interpolate, regrid, time_mean

STATIONS = {
    "station": ["a", "b", "c"],
    "lat": ("station", [5, -20, 80]),
    "lon": ("station", [-9, 100, 0]),
}


@pytest.fixture(scope="module")
def field():
    coords = {
        "time": xr.date_range("2000", periods=24, freq="MS"),
        "lat": [-30.0, 0, 30],
        "lon": [0.0, 120, 240],
    }
    values = np.random.default_rng(0).normal(size=(24, 3, 3))
    values[:, 0, 0] = values[3, 1, 1] = np.nan
    return xr.DataArray(values, coords, name="tas", attrs={"units": "K"})


@pytest.fixture(scope="module")
def chain(field):
    return interpolate(field, STATIONS).then(anomalies, (2000, 2000)).then(time_mean, "year")


def test_a_chain_is_its_parts_in_turn(field, chain):
    result = field
    for build, argument in (
        (interpolate, STATIONS),
        (anomalies, (2000, 2000)),
        (time_mean, "year"),
    ):
        result = build(result, argument)(result)
    xr.testing.assert_allclose(chain(field), result)
    assert (chain.valid == result.notnull()).all() and result.name == "tas"
    first = regrid(field, field[:, :2])
    masked = area_mean(first.target, mask=field.lon > 0)
    xr.testing.assert_allclose(first.then(masked)(field), masked(first(field)))
    with pytest.raises(mz.DataError, match="first's `target`"):
        first.then(first)


def test_a_dataarray_is_matched_by_label_and_keeps_other_dimensions(field, chain):
    other = field.assign_coords(lon=[0, 120, -120]).sortby("lon").rename(lat="latitude")
    result = chain(other[:, ::-1].expand_dims(member=[4, 5], axis=2).astype("float32"))
    assert result.dims == ("member", "time", "station") and result.dtype == np.float32
    np.testing.assert_allclose(result.sel(member=5), chain(field), atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_tensors_in_batches_and_under_vmap(field, chain, device, dtype):
    scales = torch.arange(1.0, 7, dtype=dtype, device=device).reshape(2, 3, 1, 1, 1)
    batch = scales * torch.tensor(field.values, dtype=dtype, device=device)
    expected = scales[..., 0].cpu().numpy() * chain(field).values
    nested = torch.vmap(torch.vmap(chain), in_dims=4, out_dims=1)(batch.movedim(1, 4))
    for result in (chain(batch), nested, pickle.loads(pickle.dumps(chain))(batch)):
        assert (result.dtype, result.device) == (dtype, batch.device)
        np.testing.assert_allclose(result.cpu(), expected, atol=1e-5)


def test_gradients_of_every_order_and_mode(field, device):
    small = field[:6]
    operator = regrid(small, small[:, :2]).then(anomalies).then(interpolate, STATIONS)
    start = torch.tensor(small.fillna(0).values, device=device, requires_grad=True)

    def function(values):
        return operator(values).nan_to_num().sin()

    options = {"fast_mode": True}
    assert torch.autograd.gradcheck(function, start, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, start, **options)
    jacobians = [way(function)(start) for way in (torch.func.jacrev, torch.func.jacfwd)]
    torch.testing.assert_close(*jacobians)


def test_a_failed_run_stays_missing_and_spoils_no_other(field):
    operator = area_mean(field.fillna(0))
    batch = torch.ones(2, 24, 3, 3, dtype=torch.float64)
    batch[0, 5, 1, 1] = torch.nan
    assert operator(batch).isnan().nonzero().tolist() == [[0, 5]]


@pytest.mark.parametrize("method", ["laplace", "smc"])
def test_a_fit_through_an_operator_with_a_station_outside(field, chain, method):
    pattern = chain(field)

    def model():
        gain = mz.sample("gain", dist.Normal(0.0, 10.0))
        noise = mz.sample("noise", dist.LogNormal(np.log(0.1), 1e-3))
        expected = chain(gain * mz.data(field.fillna(0)))
        mz.sample("seen", dist.Normal(expected, noise), obs=3 * pattern, dims=chain.dims)

    assert list(chain.dims) == ["observed_time", "station"]
    gain = mz.infer(model, method, seed=0, progress=False).posterior["gain"]
    precision = float((pattern**2).sum()) / 0.01 + 0.01
    assert float(gain.mean()) == pytest.approx(3, abs=0.3 * precision**-0.5)
    assert float(gain.std()) == pytest.approx(precision**-0.5, rel=0.15)


def test_no_tensor_is_made_on_the_default_device(field):
    values = torch.tensor(field.values, requires_grad=True)
    with torch.device("meta"):
        operator = interpolate(field, STATIONS).then(anomalies).then(time_mean, "year")
        result, labelled = operator(values), operator(field)
        result.nansum().backward()
    np.testing.assert_allclose(result.detach(), labelled)
    assert values.grad.isfinite().all()
