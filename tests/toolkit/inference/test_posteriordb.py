"""`auto`, with no options, against long Stan runs."""

import functools
import importlib
from pathlib import Path

import pytest

import mizzle as mz

NAMES = [
    "arma-arma11",
    "eight_schools_noncentered",
    "gp_pois_regr-gp_pois_regr",
    "gp_pois_regr-gp_regr",
    "hudson_lynx_hare-lotka_volterra",
    "kilpisjarvi_mod-kilpisjarvi",
    "low_dim_gauss_mix",
    "one_comp_mm_elim_abs",
]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 5))]
)
@pytest.mark.parametrize("name", NAMES)
def test_auto_matches_the_reference(shared_data, monkeypatch, name, seed):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    problems, reference = map(importlib.import_module, ("problems", "reference"))
    data, expected = reference.load(name)
    fit = mz.infer(functools.partial(problems.MODELS[name], data), seed=seed, progress=False)
    found = reference.moments({key: array.values for key, array in fit["posterior"].items()})
    assert max(reference.errors(name, found, expected)) < 0.15
