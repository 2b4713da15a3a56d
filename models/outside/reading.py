"""A program's output file as a Dataset."""

import re
from collections.abc import Sequence
from pathlib import Path

import xarray as xr

from mizzle.io.names import require_name
from mizzle.io.observations import open_observations
from mizzle.io.tables import read_table

# A first column with such a name says where each row is, and is no output.
_LABEL = re.compile(
    r"t|x|z|time|date|year|month|day|hour|step|index|level|depth|height|lat|lon|latitude|longitude",
    re.IGNORECASE,
)
_NETCDF_SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")


def read_output(path: Path, variables: Sequence[str] | None, index: str | None) -> xr.Dataset:
    """A table's columns lie along its labels, or else along "row"; those of one row are scalars."""
    with path.open("rb") as file:
        if file.read(4) in _NETCDF_SIGNATURES:
            return open_observations(path, variables)
    table = read_table(path)
    names, units = [str(name) for name in table], table.attrs["units"]
    dim = next((name for name in names if index and name.lower() == index.lower()), "row")
    first = table[names[0]]
    if dim == "row" and len(names) > 1 and (_LABEL.fullmatch(names[0]) or first.dtype.kind in "OM"):
        dim = names[0]
    wanted = {name: require_name(name, names, "column", path) for name in variables or names}
    label = index if index and index.lower() == dim.lower() else dim

    def column(name: str) -> xr.Variable:
        attrs = {"units": units[name]} if name in units else {}
        return xr.Variable(label, table[name].to_numpy(), attrs)

    columns = {name: column(own) for name, own in wanted.items() if own != dim}
    if dim in names:
        return xr.Dataset(columns, {label: column(dim)})
    return xr.Dataset(columns).squeeze()
