import numpy as np
import pytest
import xarray as xr
from typer.testing import CliRunner

from mizzle.cli import inspection
from mizzle.cli.main import app
from mizzle.cli.observations import ObservationsTable


def inspect(*arguments):
    result = CliRunner().invoke(app, ["inspect", *map(str, arguments)])
    return result.exit_code, " ".join(result.output.split())


@pytest.fixture
def path(tmp_path):
    attrs = {"units": "farenheit", "valid_max": 200.0}
    values = [[1.0, 2], [np.nan, 300], [3, 6]]
    coords = {"step": [0, 6, 12], "lat": [10.0, 7.5]}
    xr.Dataset({"t": (list(coords), values, attrs)}, coords).to_netcdf(tmp_path / "a.nc")
    return tmp_path / "a.nc"


@pytest.mark.parametrize("lazy", ["true", "false"])
def test_axes_units_and_what_was_masked_are_shown(path, lazy, monkeypatch):
    monkeypatch.setattr(inspection, "BLOCK_VALUES", 4)
    status, text = inspect(path, "--set", f"lazy={lazy}")
    assert status == 0
    assert "lat latitude lat degrees_north 7.5 to 10, in steps of 2.5" in text
    assert "farenheit 1 3 6 2 of 6 (in the files: 1 marked as missing, 1 outside the valid" in text
    assert "'farenheit', the units of 't', is not a known unit" in text and "No dates" in text


def test_what_the_user_states_is_applied(path):
    _, text = inspect(path, "--set", "units.step=hours since 1996-01-05", "--set", "units.t=degF")
    assert "1996-01-05 to 1996-01-05 12:00, in steps of 6 h" in text and "Note" not in text
    status, text = inspect(path, "--set", "unit.t=degF")
    assert status == 1 and "Did you mean 'units'" in text


def test_files_that_do_not_join_are_shown_apart_with_the_reason(path, tmp_path):
    (tmp_path / "b.csv").write_text("lat,rain\x1b[2J\n1,2\n2,3\n3,4\n")
    status, text = inspect(path, tmp_path / "b.csv")
    assert status == 1 and "b.csv is on another grid" in text
    assert "farenheit" in text and r"rain\x1b[2J" in text


def test_a_run_file_has_every_argument_of_the_reader(path):
    table = ObservationsTable(files=str(path), select={"step": {"to": 6}}, ignore="valid_range")
    assert table.open()["t"].max() == 300 and table.open(lazy=True).sizes["step"] == 2
