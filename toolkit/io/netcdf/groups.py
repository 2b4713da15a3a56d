"""Choosing the group of a netCDF file that holds the data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mizzle.errors import DataError, choices, listing
from mizzle.io.options import Options
from mizzle.io.report import Report
from mizzle.io.roles import role_of


def groups_below(group: Any) -> Iterator[Any]:
    """The groups below `group` that hold data."""
    for child in group.groups.values():
        if _has_data(child):
            yield child
        yield from groups_below(child)


def _has_data(group: Any) -> bool:
    return any(v.dimensions not in ((name,), ()) for name, v in group.variables.items())


def find_group(root: Any, path: Path, options: Options, report: Report) -> Any:
    groups = {group.path[1:]: group for group in groups_below(root)}
    if (name := (options.group or "").strip("/")) in groups:
        return groups[name]
    if name:
        raise DataError(f"There is no group {name!r} with data in {path}. {choices(name, groups)}")
    if not groups or options.group is not None:
        return root
    if _has_data(root):
        report.note(f"The groups {listing(groups)} are not read. To read one, state `group`.")
        return root
    if len(groups) > 1:
        raise DataError(
            f"{path} keeps its data in groups: {listing(groups)}. State which to read, as in "
            f"group = {next(iter(groups))!r}."
        )
    return next(iter(groups.values()))


def visible_variables(group: Any) -> dict[str, Any]:
    """A group's variables, and the coordinates that it inherits."""
    variables = dict(group.variables)
    dims = {dim for variable in variables.values() for dim in variable.dimensions}
    hidden = set(group.dimensions)
    while (group := group.parent) is not None:
        for name, variable in group.variables.items():
            places = name in dims or role_of(name, variable.__dict__)
            if places and name not in variables and set(variable.dimensions) <= dims - hidden:
                variables[name] = variable
        hidden |= set(group.dimensions)
    return variables
