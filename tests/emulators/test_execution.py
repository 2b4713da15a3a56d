"""Workers, checkpoints, and torch's default device."""

import contextlib

import numpy as np
import pytest
import torch

import mizzle as mz
from mizzle.emulators import (
    Calibration,
    Error,
    GaussianProcess,
    HistoryMatch,
    sobol_indices,
    validate,
)
from mizzle.execution.checkpoints import Journal


def test_any_number_of_workers_gives_the_same_emulator_and_match(toy, on_each_cluster):
    design, new = toy.design(260), toy.design(100, 1)

    def job(client):
        gp = GaussianProcess().fit(design, toy.numbers(design), client=client)
        match = HistoryMatch({"albedo": 1.0}, error=0.1).wave(gp)
        return np.c_[gp.predict(new), match.implausibility(new, client=client)]

    for found in on_each_cluster(job):
        np.testing.assert_array_equal(found, job(None))


def test_a_calibration_runs_on_workers(toy, of_field, clusters):
    truth = toy.design(1, 3)
    model = Calibration(of_field, toy.field(truth)[0], error=0.5)
    fit = model.infer("map", seed=0, progress=False, client=clusters[2])
    assert fit["posterior"]["mixing"].item() == pytest.approx(truth["mixing"].item(), abs=0.02)


def test_a_stopped_fit_resumes_and_another_fit_is_refused(toy, of_numbers, tmp_path, monkeypatch):
    design, path, note, steps = toy.design(60), tmp_path / "checkpoint.nc", Journal.note, []

    def stop_after_each_step(journal, state, count):
        note(journal, state, count)
        if count:
            steps.append(state.stage)
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "note", stop_after_each_step)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            GaussianProcess().fit(design, toy.numbers(design), checkpoint=path)
    gp = GaussianProcess().fit(design, toy.numbers(design), checkpoint=path)
    assert steps == ["shared fit", "shared fit", "outputs"]
    np.testing.assert_array_equal(gp.predict(design), of_numbers.predict(design))
    with pytest.raises(mz.SettingsError, match="other data"):
        GaussianProcess().fit(design, 2 * toy.numbers(design), checkpoint=path)


def test_history_matching_resumes_only_its_own_work(toy, of_numbers, tmp_path):
    points, path = toy.design(50), tmp_path / "checkpoint.nc"
    first, other = (HistoryMatch({"albedo": v}, error=0.1).wave(of_numbers) for v in (1.0, 1.1))
    for _ in range(2):
        np.testing.assert_array_equal(
            first.plausible(points, checkpoint=path), first.plausible(points)
        )
    with pytest.raises(mz.SettingsError, match="other waves"):
        other.plausible(points, checkpoint=path)


def test_waves_go_on_from_saved_emulators_as_if_never_stopped(toy, of_field, tmp_path):
    of_field.save(tmp_path / "wave.nc")
    match = HistoryMatch(toy.field(toy.design(1, 3))[0], error=8.0)
    designs = (
        match.wave(gp).design(5, seed=1)
        for gp in (of_field, GaussianProcess.load(tmp_path / "wave.nc"))
    )
    np.testing.assert_array_equal(*designs)


@pytest.mark.filterwarnings("ignore::mizzle.errors.ConvergenceWarning")
def test_no_tensor_is_made_on_the_default_device(toy, tmp_path):
    design = toy.design(30)
    field = toy.field(design)
    field[-5:] = np.nan

    def work():
        GaussianProcess(inducing=20).fit(design, field).save(tmp_path / "gp.nc")
        gp = GaussianProcess.load(tmp_path / "gp.nc")
        model = Calibration(gp, field[0], error=Error(1.0, length=2000))
        fit = model.infer("laplace", seed=0, progress=False)
        return [
            gp.sample(design[:2], seed=0),
            validate(gp).scores,
            sobol_indices(gp, draws=16)["tas"],
            model.next_runs(fit, 2),
            HistoryMatch(field[0], error=3.0).wave(gp).design(3, seed=0),
        ]

    with torch.device("meta"):
        found = work()
    for ours, theirs in zip(found, work(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_stopped_folds_resume_and_other_folds_are_refused(toy, tmp_path, monkeypatch):
    design, path, note, stops = toy.design(20), tmp_path / "checkpoint.nc", Journal.note, []
    gp = GaussianProcess().fit(design, toy.numbers(design))

    def stop_after_each_step(journal, state, count):
        note(journal, state, count)
        if count:
            stops.append(state.stage)
            raise KeyboardInterrupt

    whole, resumed = validate(gp, folds=2), None
    monkeypatch.setattr(Journal, "note", stop_after_each_step)
    while resumed is None and len(stops) < 20:
        with contextlib.suppress(KeyboardInterrupt):
            resumed = validate(gp, folds=2, checkpoint=path)
    assert stops.count("outputs") >= 2 and resumed.mean.identical(whole.mean)
    assert resumed.scores.equals(whole.scores)
    with pytest.raises(mz.SettingsError, match="other folds"):
        validate(gp, folds=3, checkpoint=path)
