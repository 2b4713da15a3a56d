"""Emulators on disk: the runs and what was learned. Loading conditions on the runs again."""

import json
from dataclasses import fields
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle.emulators import kernels
from mizzle.emulators.covariance import Covariance
from mizzle.emulators.emulator import Emulator
from mizzle.emulators.ensemble import Container
from mizzle.emulators.failures import Failures, failure_options, failure_process
from mizzle.emulators.inputs import Inputs
from mizzle.emulators.learning import Hyperparameters
from mizzle.emulators.noise import given_noise
from mizzle.emulators.options import Options
from mizzle.emulators.output_warp import OutputWarp
from mizzle.emulators.outputs import Output, cell_weights
from mizzle.emulators.regression import Regression, regress
from mizzle.errors import DataError
from mizzle.execution.simulators import RUN
from mizzle.execution.tensors import Placement
from mizzle.io.storage import PathLike, load

FORMAT = 1
_PLAIN_OPTIONS = ("mean", "warp", "optimize", "rank", "inducing")


def _variables(**arrays: tuple[str, Tensor | None]) -> dict[str, Any]:
    """Each array with its dimensions, which are given with spaces between."""
    return {
        name: (dims.split(), tensor.cpu().numpy())
        for name, (dims, tensor) in arrays.items()
        if tensor is not None
    }


def _process_group(regression: Regression) -> xr.Dataset:
    chosen = regression.hyperparameters
    warp = {f"warp_{f.name}": ("column", getattr(chosen.warp, f.name)) for f in fields(chosen.warp)}
    return xr.Dataset(
        _variables(
            input_bends=("input", chosen.input_bends),
            rates=("column leaf input", chosen.covariance.rates),
            variances=("column term", chosen.covariance.variances),
            noise=("column", chosen.noise),
            optimism=("column", chosen.optimism),
            alone=("column", regression.alone),
            **warp,
        )
    )


def _output_group(output: Output, emulator: Emulator) -> xr.Dataset:
    options, has_eofs = emulator.options, len(output.leftovers) > 0
    arrays = _variables(
        columns=("own_column", output.columns if len(output.columns) else None),
        offset=("flat_cell", output.offset),
        basis=("flat_cell own_column", output.basis if len(output.columns) else None),
        leftovers=("left_out_run flat_cell", output.leftovers if has_eofs else None),
    )
    # Kept so that a loaded emulator can be fitted again in folds.
    if options.noise is not None:
        runs = xr.Dataset({each.name: each.runs for each in emulator.outputs})
        noise = given_noise(options, runs, output.name)
        assert noise is not None
        arrays["given_noise"] = output.runs.dims, noise.cpu().numpy().reshape(output.runs.shape)
    if options.weights is not None and has_eofs:
        weights = cell_weights(output.runs, options, output.offset).cpu().numpy()
        arrays["given_weights"] = output.frame.dims, weights.reshape(output.frame.shape)
    attrs = {"name": output.name, "separate": int(output.separate)}
    plain = {
        k: v if np.asarray(v).dtype.kind in "fiu" else str(v) for k, v in output.runs.attrs.items()
    }
    return xr.Dataset({"runs": output.runs.assign_attrs(plain), **arrays}, attrs=attrs)


def to_tree(emulator: Emulator) -> xr.DataTree:
    inputs, options = emulator.inputs, emulator.options
    settings = {name: getattr(options, name) for name in _PLAIN_OPTIONS}
    layout = {
        "parameters": inputs.names,
        "labelled": inputs.labelled,
        "units": dict(inputs.units),
        "container": emulator.container.kind,
        "labels": emulator.container.labels,
    }

    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    attrs = {
        "mizzle_emulator_format": FORMAT,
        "settings": json.dumps(
            {**settings, "kernel": kernels.to_record(options.kernel)}, default=plain
        ),
        "layout": json.dumps(layout, default=plain),
        "notes": "\n".join(emulator.notes),
    }
    labels, fitted = emulator.labels, emulator.regression is not None
    design = _variables(
        parameters=(f"{RUN} parameter", inputs.design),
        source=("parameter", inputs.source),
        failed=(RUN, emulator.failed),
        used=(RUN, emulator.used),
        values=("used_run column", emulator.values if fitted else None),
        deviations=("used_run column", emulator.deviations if fitted else None),
    )
    labels = np.array(list(map(str, labels))) if labels.dtype.kind == "O" else labels
    groups = {
        "/": xr.Dataset(attrs=attrs),
        "design": xr.Dataset(design, {RUN: labels, "parameter": list(inputs.names)}),
        **{f"output_{i}": _output_group(o, emulator) for i, o in enumerate(emulator.outputs)},
    }
    if emulator.regression is not None:
        groups["processes"] = _process_group(emulator.regression)
    if emulator.failures is not None:
        failures = emulator.failures
        link = _variables(link=("link_term", failures.link))
        groups["failures"] = _process_group(failures.regression).assign(link)
        groups["failures"].attrs["predictable"] = int(failures.predictable)
    return xr.DataTree.from_dict(groups)


@torch.no_grad()
def load_emulator(path: PathLike, device: str | torch.device = "cpu") -> Emulator:
    tree = load(path)
    version = tree.attrs.get("mizzle_emulator_format")
    if version is None:
        raise DataError(f"{path} is not a saved emulator. `mizzle emulate` writes those.")
    if version > FORMAT:
        raise DataError(
            f"{path} has emulator format {version}, and this mizzle reads up to {FORMAT}. "
            "Upgrade mizzle."
        )
    try:
        return _from_tree(tree, Placement.parse("float64", device).device)
    except (KeyError, json.JSONDecodeError) as error:
        raise DataError(f"The emulator in {path} is damaged: it lacks {error}.") from None


def _from_tree(tree: xr.DataTree, device: torch.device) -> Emulator:
    def read(group: Any, name: str, *empty: int) -> Tensor:
        if empty and name not in group:
            return torch.zeros(empty, dtype=torch.float64, device=device)
        return torch.tensor(group[name].to_numpy(), device=device)

    def hyperparameters(group: Any, options: Options) -> Hyperparameters:
        scales = read(group, "rates"), read(group, "variances")
        warp = OutputWarp(*(read(group, f"warp_{f.name}") for f in fields(OutputWarp)))
        covariance = Covariance(options.kernel, options.mean, *scales)
        bends, noise, optimism = (read(group, n) for n in ("input_bends", "noise", "optimism"))
        return Hyperparameters(bends, covariance, noise, warp, optimism)

    settings, layout = json.loads(tree.attrs["settings"]), json.loads(tree.attrs["layout"])
    outputs, count = [], sum(name.startswith("output_") for name in tree.children)
    for group in (tree[f"output_{index}"] for index in range(count)):
        name, size = group.attrs["name"], group.sizes["flat_cell"]
        parts = (
            read(group, "offset"),
            read(group, "basis", size, 0),
            read(group, "leftovers", 0, size),
        )
        runs, columns = group["runs"].rename(name), read(group, "columns", 0).long()
        outputs.append(Output(name, runs, columns, *parts, bool(group.attrs["separate"])))
        for option in ("noise", "weights"):
            if f"given_{option}" in group:
                settings.setdefault(option, {})[name] = group[f"given_{option}"]
    options = Options(
        **{**settings, "kernel": kernels.from_record(settings["kernel"])}, device=device
    )

    design = tree["design"]
    names, table = tuple(layout["parameters"]), read(design, "parameters")
    inputs = Inputs(names, layout["labelled"], layout["units"], table, read(design, "source"))
    unit, failed, used = inputs.unit(table), read(design, "failed"), read(design, "used")
    values = read(design, "values", int(used.sum()), 0)
    deviations = read(design, "deviations") if "deviations" in design else None
    regression, failures = None, None
    if "processes" in tree:
        chosen = hyperparameters(tree["processes"], options)
        regression = regress(
            unit[used], values, deviations, chosen, options, read(tree["processes"], "alone")
        )
    if "failures" in tree:
        group, plain = tree["failures"], failure_options(options)
        process = failure_process(unit, failed, plain, hyperparameters(group, plain))
        failures = Failures(process, read(group, "link"), bool(group.attrs["predictable"]))
    labels = tuple(tuple(x) if isinstance(x, list) else x for x in layout["labels"])
    return Emulator(
        options,
        inputs,
        tuple(outputs),
        Container(layout["container"], labels),
        design[RUN].to_numpy(),
        failed,
        used,
        values,
        deviations,
        regression,
        failures,
    )
