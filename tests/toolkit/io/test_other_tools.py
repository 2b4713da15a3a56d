"""What we write, as the IOOS compliance checker and ncdump see it. Each must be on the PATH."""

import json
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mizzle as mz
from mizzle import dist, models
from mizzle.assimilation import assimilate
from mizzle.emulators import GaussianProcess

pytestmark = pytest.mark.slow


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("written"), np.random.default_rng(0)
    coords = {"time": pd.date_range("2000", periods=2), "lat": [0.0, 5], "lon": [0.0, 5, 10]}
    field = xr.DataArray(random.normal(size=(2, 2, 3)), coords, name="t", attrs={"units": "C"})

    def model():
        mz.sample("offset", dist.Normal(0.0, 1.0), dims={"site": ["a", "b"]}, units="m")
        mz.sample("t", dist.Normal(mz.sample("mean", dist.Normal(273, 5)), 1), obs=field, units="K")

    sphere = models.BarotropicVorticity(truncation=10)
    results = {
        "fit": mz.predict(model, mz.infer(model, "laplace", seed=0, progress=False), seed=0),
        "sphere": mz.simulate(sphere, pd.date_range("2000", periods=3, freq="h"), seed=0),
        "plane": mz.simulate(models.QuasiGeostrophic(size=16), [0, 3600.0], members=2, seed=0),
        "years": mz.simulate(models.EnergyBalance(), np.arange(5.0), seed=0),
        "table": xr.Dataset({"flux W/m2": ("% cover", [1.0, 2], {"units": "W m-2"})}),
    }
    for name, result in results.items():
        mz.save(result, folder / f"{name}.nc")
    design = pd.DataFrame(random.uniform(size=(12, 2)), columns=["a", "b"])
    runs = (xr.DataArray(design.a.values, dims="run") * field[0]).rename("t")
    GaussianProcess().fit(design, runs).save(folder / "emulator.nc")
    winds = results["sphere"][["u"]].isel(time=[1, 2], lat=[3, 9], lon=[0, 7])
    start = mz.simulate(sphere, results["sphere"].time[:1], members=4, seed=1)
    assimilate(
        sphere,
        winds,
        initial=start,
        method="etkf",
        error=5.0,
        seed=0,
        output=folder / "analysis.nc",
    )
    return sorted(folder.glob("*.nc"))


def test_ncdump_and_plain_xarray_read_everything(files):
    for file in files:
        assert "mizzle_version" in subprocess.check_output([tool("ncdump"), file], text=True)
        assert xr.load_datatree(file).attrs["Conventions"] == "CF-1.11"


def test_each_group_passes_the_compliance_checker(files, tmp_path):
    """The checker reads only a file's root, so each group is copied to a file of its own."""
    checker, copies = tool("compliance-checker"), []
    for file in files:
        tree = xr.load_datatree(file, decode_cf=False)
        for node in filter(lambda node: node.data_vars, tree.subtree):
            copy = node.to_dataset().assign_attrs(tree.attrs)
            copies.append(tmp_path / f"{file.stem}{node.path.replace('/', '_')}.nc")
            bare = [name for name, v in copy.variables.items() if "_FillValue" not in v.attrs]
            for name, variable in copy.variables.items():
                variable.encoding = {"_FillValue": None} if name in bare else {}
                if variable.dtype.kind == "S":
                    copy[name] = xr.decode_cf(copy[[name]])[name].variable
            copy.to_netcdf(copies[-1])
    options = ["--test=cf:1.11", "--format=json_new", f"--output={tmp_path / 'report.json'}"]
    subprocess.run([checker, *options, *copies], capture_output=True)
    report = json.loads((tmp_path / "report.json").read_text())
    faults = {
        (path.rpartition("/")[2], message)
        for path, tests in report.items()
        for check in tests["cf:1.11"]["all_priorities"]
        for message in check["msgs"]
    }
    assert len(report) == len(copies) and not faults, "\n".join(map(str, sorted(faults)))
