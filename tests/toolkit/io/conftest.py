import netCDF4
import numpy as np
import pytest


@pytest.fixture
def raw_file(tmp_path):
    """Writes variables exactly as given, each as (dims, values, attrs), and returns the path."""

    def write(name="file.nc", attrs=None, kind="NETCDF4", **variables):
        with netCDF4.Dataset(tmp_path / name, "w", format=kind) as file:
            file.setncatts(attrs or {})
            for key, (dims, values, *rest) in variables.items():
                dims, values, own = dims.split(), np.asarray(values), dict(*rest)
                if values.dtype.kind == "U":
                    values = values.astype("S")[..., None].view("S1")
                    dims.append(f"{key}_length")
                for dim, size in zip(dims, values.shape, strict=True):
                    if dim not in file.dimensions:
                        file.createDimension(dim, size)
                fill = own.pop("_FillValue", None)
                variable = file.createVariable(key, values.dtype, dims, fill_value=fill)
                variable[...] = values
                variable.setncatts(own)
        return tmp_path / name

    return write


@pytest.fixture
def text_file(tmp_path):
    def write(text, name="table.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write
