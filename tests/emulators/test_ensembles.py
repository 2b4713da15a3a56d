"""Ensembles as users have them: labelled, gappy, repetitive, and saved."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mizzle as mz
from mizzle.emulators import ExtrapolationWarning, GaussianProcess, Matern, validate
from mizzle.operators import area_mean


def test_a_table_comes_back_as_a_table_from_any_form_of_parameters(toy, of_numbers):
    new = toy.design(5, 1).set_axis([*"vwxyz"])
    mean = of_numbers.predict(new)
    pd.testing.assert_frame_equal(mean, toy.numbers(new), rtol=0.01, atol=0)
    array = xr.DataArray(new.to_numpy().T, {"parameter": list(new)}, ("parameter", "point"))
    forms = new.iloc[:, ::-1].assign(other="x"), new.to_numpy(), new.to_xarray(), array
    for form in (*forms, new.to_dict("list")):
        np.testing.assert_allclose(of_numbers.predict(form), mean)
    for point in (new.iloc[0], new.iloc[0].to_dict()):
        np.testing.assert_allclose(of_numbers.predict(point), mean[:1])
    assert of_numbers.score(new, toy.numbers(new).to_numpy()) > 0.999
    assert of_numbers.predict(new[:0]).shape == (0, 2)
    with pytest.raises(mz.DataError, match=r"'height'\. Did you mean 'hieght'"):
        of_numbers.predict(new.rename(columns={"height": "hieght"}))


def test_a_field_keeps_its_coordinates_units_and_mask(toy, of_field):
    new = toy.design(30, 1)
    mean, deviation = of_field.predict(new, return_std=True)
    xr.testing.assert_allclose(mean, toy.field(new).rename(member="run"), atol=0.02)
    assert mean.attrs == {"units": "K"} and mean.name == "tas" and of_field.rank_ == {"tas": 4}
    xr.testing.assert_equal(deviation.isnull(), mean.isnull())
    draws = of_field.sample(new[:2], 3000, seed=0)
    np.testing.assert_allclose(draws.std("sample"), deviation[:2], rtol=0.1)


def test_truncation_error_is_in_the_deviation(toy):
    design, new = toy.design(60), toy.design(200, 1)
    gp = GaussianProcess(rank=2).fit(design, toy.field(design))
    scores = validate(gp, new, toy.field(new)).scores.loc["tas"]
    assert scores["rmse"] > 0.1 and 0.92 < scores["coverage"] < 0.99


def test_eofs_weigh_cells_by_area():
    x = np.random.default_rng(0).random((30, 2))
    lat = np.repeat([0.0, 89.0], 5) + np.arange(10) / 10
    field = xr.DataArray(np.where(lat < 45, x[:, :1], 3 * x[:, 1:]), {"lat": lat}, ("run", "lat"))
    for weights, kept in ((None, 0), (np.ones(10), 9)):
        mean = GaussianProcess(rank=1, weights=weights).fit(x, field).predict(x)
        assert abs(mean - field)[:, kept].max() < 0.2 < abs(mean - field)[:, 9 - kept].max()


def test_gaps_in_a_field_lose_no_cell(toy):
    design, new = toy.design(50), toy.design(20, 1)
    field = toy.field(design)
    field = field.where(np.random.default_rng(0).random(field.shape) > 0.02)
    field[7, 3:] = np.nan
    gp = GaussianProcess().fit(design, field)
    assert list(gp.failed_) == [7]
    np.testing.assert_allclose(gp.predict(new), toy.field(new), atol=0.3)


def test_an_operator_carries_the_mean_and_the_error(toy, of_field):
    new = toy.design(3, 1)
    operator = area_mean(of_field.predict(new)[0].drop_vars("run", errors="ignore"))
    mean, deviation = of_field.observed_by({"tas": operator}).predict(new, return_std=True)
    np.testing.assert_allclose(mean, operator(of_field.predict(new)))
    draws = operator(of_field.sample(new, 2000, seed=0))
    np.testing.assert_allclose(deviation, draws.std("sample"), rtol=0.3)
    with pytest.raises(mz.ModelError, match="not linear"):
        of_field.observed_by({"tas": np.sqrt})


def test_a_prediction_outside_the_design_says_so(toy, of_numbers):
    new = toy.design(200, 1)
    assert not of_numbers.outside(new).any()
    new.loc[3, "height"] = 400
    with pytest.warns(ExtrapolationWarning, match="1 of 200 points .* height"):
        deviation = of_numbers.predict(new, return_std=True)[1]["albedo"]
    assert deviation.idxmax() == 3 and list(np.flatnonzero(of_numbers.outside(new))) == [3]


def test_constant_and_tied_parameters_and_repeated_runs_change_nothing(toy, of_numbers):
    design, new = pd.concat([toy.design(60), toy.design(10)], ignore_index=True), toy.design(9, 1)

    def padded(table):
        return table.assign(fixed=3.0, twin=1 - 2 * table["mixing"])

    gp = GaussianProcess().fit(padded(design), toy.numbers(design))
    np.testing.assert_allclose(gp.predict(padded(new), True), of_numbers.predict(new, True), 1e-3)
    assert all(text in " ".join(gp.notes_) for text in ("10 runs repeat", "fixed", "twin follows"))
    assert gp.outside(padded(new).assign(fixed=4.0)).all()
    assert gp.outside(padded(new).assign(twin=0.999)).all()


def test_bad_outputs_do_not_lose_the_good_ones(toy):
    design, new = toy.design(60), toy.design(20, 1)
    outputs = toy.numbers(design).assign(empty=np.nan, year=2003, note="text", huge=1e300)
    outputs.loc[:19, "rain"], outputs.loc[30, "albedo"] = np.nan, np.inf
    outputs.loc[50, ["albedo", "rain"]] = np.nan
    gp = GaussianProcess().fit(design, outputs)
    mean, deviation = gp.predict(new, return_std=True)
    assert gp.skipped_.keys() == {"empty", "year", "note", "huge"} and list(gp.failed_) == [50]
    np.testing.assert_allclose(mean[["albedo", "rain"]], toy.numbers(new), rtol=0.03)
    assert (mean["year"] == 2003).all() and (deviation["year"] == 0).all()
    assert mean["empty"].isna().all() and list(validate(gp).scores["runs"]) == [58, 39]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x[:3], y[:3]), "Too few runs"),
        (lambda x, y: (x.iloc[[0] * 9], y.iloc[[0] * 9]), "8 are repeats"),
        (lambda x, y: (x, y * np.nan), "20 failed"),
        (lambda x, y: (x, y[:-1]), "differ in length: the parameters have 20 runs"),
        (lambda x, y: (x.to_numpy(), y.to_numpy().T), "differ in length"),
        (lambda x, y: (x * 0, y), "Every parameter is the same"),
        (lambda x, y: (x.assign(rate=np.nan), y), "'rate' is NaN"),
        (lambda x, y: (x.assign(scheme="a"), y), "'scheme' must hold numbers"),
        (lambda x, y: (x.set_axis([*"aab"], axis=1), y), "same name: a"),
        (lambda x, y: (x.set_axis(x.index + 1), y.set_axis(y.index + 2)), "other labels"),
    ],
)
def test_unusable_ensembles_name_the_cause(toy, change, message):
    design = toy.design(20)
    with pytest.raises(mz.DataError, match=message):
        GaussianProcess().fit(*change(design, toy.numbers(design)))


def test_a_fill_value_among_the_runs_is_pointed_out(toy):
    design = toy.design(30)
    outputs = toy.numbers(design).assign(wide=10 ** (25 * design["mixing"]))
    outputs.loc[4, "albedo"] = -9999
    (note,) = GaussianProcess().fit(design, outputs).notes_
    assert note.startswith("Run 4 is far from all the others in albedo")


def test_runs_are_matched_by_label(toy, of_numbers):
    design = toy.design(60)
    gp = GaussianProcess().fit(design, toy.numbers(design).sample(frac=1, random_state=0))
    np.testing.assert_allclose(gp.predict(design), of_numbers.predict(design))


@pytest.mark.parametrize("kind", ["table", "mixed", "array", "constant"])
def test_saving_keeps_everything(toy, tmp_path, kind, device):
    design, new = toy.design(30), toy.design(4, 1)
    outputs, gp = toy.numbers(design).rename(columns={"rain": "kg/m2"}), GaussianProcess()
    outputs.loc[design["mixing"] > 0.8] = np.nan
    if kind == "mixed":
        outputs = xr.Dataset({"tas": toy.field(design), "a": ("member", outputs["albedo"])})
        gp = GaussianProcess(Matern() + Matern(inputs=["rate"]), noise=0.01, weights=2.0)
    elif kind != "table":
        design, new = design.to_numpy(), new.to_numpy()
        outputs = outputs.to_numpy() if kind == "array" else np.ones(30)
    gp.fit(design, outputs).save(tmp_path / "gp.nc")
    for copy in (GaussianProcess.load(tmp_path / "gp.nc", device), pickle.loads(pickle.dumps(gp))):
        for ours, theirs in zip(copy.predict(new, True), gp.predict(new, True), strict=True):
            assert type(ours) is type(theirs)
            arrays = (x.to_dataarray() if kind == "mixed" else x for x in (ours, theirs))
            np.testing.assert_allclose(*arrays, rtol=1e-3)
        np.testing.assert_allclose(copy.failure_probability(new), gp.failure_probability(new), 1e-4)
        assert copy.notes_ == gp.notes_
    if kind == "mixed":
        assert (
            validate(GaussianProcess.load(tmp_path / "gp.nc"), folds=2).scores["r2"] > 0.8
        ).all()


def test_other_files_are_refused(of_numbers, tmp_path):
    of_numbers.save(path := tmp_path / "gp.nc")
    tree = mz.load(path)
    for change, message in ((2, "Upgrade mizzle"), (None, "not a saved emulator")):
        tree.attrs = {"mizzle_emulator_format": change} if change else {}
        mz.save(tree, path)
        with pytest.raises(mz.DataError, match=message):
            GaussianProcess.load(path)


def test_jules_fits_with_its_failed_runs_reported(shared_data):
    x, y = (pd.read_csv(shared_data / f"ensembles/jules_{n}.csv") for n in ("params", "outputs"))
    gp = GaussianProcess().fit(x, y[["year", "rh_lnd_sum", "npp_nlim_lnd_sum"]])
    assert len(gp.failed_) == 24 and "year" in gp.skipped_
    assert (gp.failure_probability(x.iloc[gp.failed_]) > 0.9).all()
    assert (validate(gp).scores["r2"] > 0.7).all()
