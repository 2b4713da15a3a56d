"""A fitted emulator: labelled parameters in, labelled outputs out."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.emulators.ensemble import Container
from mizzle.emulators.failures import Failures
from mizzle.emulators.inputs import Inputs
from mizzle.emulators.options import MIN_RUNS, Options
from mizzle.emulators.outputs import Output
from mizzle.emulators.regression import Regression, moved
from mizzle.emulators.tables import Table, frame_of
from mizzle.errors import DataError, ModelError, SettingsError, choices, listing
from mizzle.execution.random import Key
from mizzle.program.tracing import MAX_RESULT_BYTES

_MOST_JOINT_POINTS = 10_000


class ExtrapolationWarning(UserWarning):
    """A prediction for parameters outside the range of the runs."""


@dataclass(frozen=True, eq=False)
class Emulator:
    """What `GaussianProcess.fit` makes. It does not need scikit-learn, which is slow to import."""

    options: Options
    inputs: Inputs
    outputs: tuple[Output, ...]
    container: Container
    # For each run: its label, whether it failed, and whether it is neither that nor a repeat.
    labels: NDArray[Any]
    failed: Tensor
    used: Tensor
    # By used run and column: what the Gaussian processes were fitted to, and its given noise.
    values: Tensor
    deviations: Tensor | None
    # None if every output is constant.
    regression: Regression | None
    failures: Failures | None

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """For work that a model would otherwise repeat on every run."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "cache"}

    @property
    def device(self) -> torch.device:
        return self.inputs.design.device

    def on(self, device: torch.device) -> "Emulator":
        if device == self.device:
            return self
        if device not in self.cache:
            options = self.options.model_copy(update={"device": device})
            self.cache[device] = replace(moved(self, device), options=options)
        return self.cache[device]  # type: ignore[no-any-return]

    @property
    def skipped(self) -> dict[str, str]:
        """The outputs that are not emulated, and why."""
        reasons = {}
        for output in self.outputs:
            if output.offset.isnan().all():
                reasons[output.name] = f"has a number in fewer than {MIN_RUNS} runs"
            elif not len(output.columns):
                reasons[output.name] = "is the same in every run"
        return reasons

    @property
    def notes(self) -> list[str]:
        """What a user should know about the ensemble."""
        inputs, failed = self.inputs, self.labels[self.failed.cpu().numpy()]
        notes = [f"Output {name} {reason}." for name, reason in self.skipped.items()]
        for output in self.outputs:
            lost = int(output.offset.isnan().sum())
            if output.separate and 0 < lost < len(output.offset):
                notes.append(f"{lost} entries of {output.name} are in too few runs, and are NaN.")
        for output in (output for output in self.outputs if len(output.columns)):
            if (row := self._stray_run(output)) is not None:
                notes.append(
                    f"Run {self.labels[row]} is far from all the others in {output.name}, which "
                    "spoils the fit. Set runs that blew up or hold a fill value to NaN."
                )
        if self.options.optimize and (regression := self.regression) and len(self.values) >= 15:
            truth = self.values[regression.checked]
            missed = (truth - regression.left_out_mean).square().nanmean(0)
            if (missed > 0.9 * (truth - truth.nanmean(0)).square().nanmean(0)).all():
                notes.append(
                    "The parameters predict next to nothing of any output. Are the runs in the "
                    "same order in both?"
                )
        if len(failed):
            advice = "The parameters do not predict which, so calibration avoids only those."
            if self.failures and self.failures.predictable:
                advice = "Calibration keeps out of the region where they lie."
            notes.append(
                f"{len(failed)} of {len(self.labels)} runs failed: {listing(failed, 8)}. {advice}"
            )
        if repeats := int((~self.used & ~self.failed).sum()):
            notes.append(f"{repeats} runs repeat an earlier one exactly, and count once.")
        if inputs.constant:
            notes.append(f"These parameters are constant: {listing(inputs.constant)}.")
        if ties := [f"{name} follows {source}" for name, source in inputs.tied.items()]:
            notes.append(f"The runs cannot tell tied parameters apart: {listing(ties)}.")
        if self.options.optimize and len(self.values) < 2 * len(inputs.free):
            notes.append(
                f"{len(self.values)} runs are few for {len(inputs.free)} parameters. Expect wide "
                "error bars."
            )
        return notes

    def _stray_run(self, output: Output) -> int | None:
        """A run that lies a hundred times as far from the median as nearly all others do."""
        values = self.values[:, output.columns if output.separate else output.columns[:1]]
        distance = (values - values.nanmedian(0).values).abs()
        usual = distance.nanquantile(0.9, dim=0, interpolation="lower")
        ratio = (distance / usual).nan_to_num(0.0, 0.0)
        if self.regression is not None:
            # An output that spans decades has such runs, and is predicted well all the same.
            own = output.columns[: values.shape[1]]
            error = (values[self.regression.checked] - self.regression.left_out_mean[:, own]).abs()
            ratio = ratio * (error.nan_to_num(0.0).amax(0) > 0.5 * distance.nan_to_num(0.0).amax(0))
        return int(torch.nonzero(self.used)[ratio.amax(1).argmax()]) if ratio.amax() > 100 else None

    def output(self, name: str) -> Output:
        known = {output.name: output for output in self.outputs}
        if str(name) not in known:
            raise DataError(f"The emulator has no output {name!r}. {choices(str(name), known)}")
        return known[str(name)]

    def choose(self, names: str | Sequence[str] | None) -> list[Output]:
        if names is None:
            return list(self.outputs)
        return [self.output(name) for name in ([names] if isinstance(names, str) else names)]

    def columns(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """The means and standard deviations of all the Gaussian processes."""
        return self.regression.predictor(unit) if self.regression else (unit[:, :0], unit[:, :0])

    def error_root(self, columns: Tensor) -> Tensor:
        """A factor of the correlation between the errors of `columns`."""
        if self.regression is None:
            return self.values.new_zeros(0, 0)
        return torch.linalg.cholesky(self.regression.correlation[columns][:, columns])  # type: ignore[no-any-return]

    def blocks(self, table: Table) -> list[Tensor]:
        """The table's rows as tensors, which share its memory on the CPU."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            # pandas hands out arrays that are read-only, and nothing here writes to them.
            values = torch.from_numpy(table.values)
        return list(values.split(2**15 if self.device.type == "cpu" else 2**19))

    def outside(self, table: Table) -> Tensor:
        """By point and parameter."""
        return torch.cat([self.inputs.outside(rows.to(self.device)) for rows in self.blocks(table)])

    def warn_if_outside(self, table: Table) -> None:
        outside = self.outside(table)
        if count := int(outside.any(1).sum()):
            names = [self.inputs.names[i] for i in torch.nonzero(outside.any(0))[:, 0].tolist()]
            warnings.warn(
                f"{count:,} of {len(outside):,} points lie outside the design, in "
                f"{listing(names, 8)}. No run supports those predictions; `outside` says which.",
                ExtrapolationWarning,
                stacklevel=5,
            )

    @torch.no_grad()
    def predict(self, parameters: Any, *, spread: bool) -> list[Any]:
        """The mean, and with `spread` the standard deviation too."""
        table = self.inputs.read(parameters)
        sizes = [len(output.offset) for output in self.outputs]
        self._require_room(len(table.values) * (1 + spread))
        self.warn_if_outside(table)
        results = torch.empty(
            1 + spread, len(table.values), sum(sizes), dtype=torch.float64, device="cpu"
        )
        roots, start = [self.error_root(output.columns) for output in self.outputs], 0
        for rows in self.blocks(table):
            mean, deviation = self.columns(self.inputs.unit(rows.to(self.device)))
            places = results[:, start : start + len(rows)].split(sizes, -1)
            for output, root, place in zip(self.outputs, roots, places, strict=True):
                place[0] = output.values(mean[:, output.columns])
                if spread:
                    place[1] = output.variance(deviation[:, output.columns], root).sqrt()
            start += len(rows)
        return [self._label(result, table, table.frame) for result in results]

    @torch.no_grad()
    def sample(self, parameters: Any, draws: int, seed: int | None) -> Any:
        table = self.inputs.read(parameters)
        count = len(table.values)
        if count > _MOST_JOINT_POINTS or not isinstance(draws, int | np.integer) or draws < 1:
            raise SettingsError(
                f"Joint samples need 1, 2 or more draws, and at most {_MOST_JOINT_POINTS:,} points."
            )
        self._require_room(draws * count)
        self.warn_if_outside(table)
        generator = Key.from_seed(seed).generator(self.device)

        def normal(size: int) -> Tensor:
            options: dict[str, Any] = {"dtype": torch.float64, "device": self.device}
            return torch.randn(draws, count, size, generator=generator, **options)

        columns = normal(self.values.shape[1])
        if self.regression is not None:
            unit = self.inputs.unit(torch.cat(self.blocks(table)).to(self.device))
            root = torch.linalg.cholesky(self.regression.correlation)
            columns = self.regression.predictor.sample(unit, columns @ root.T)
        samples = [output.draw(columns[..., output.columns], normal) for output in self.outputs]
        frame = frame_of({"sample": draws, **table.frame.sizes}, table.frame.coords)
        return self._label(torch.cat(samples, -1).cpu(), table, frame)

    def _label(self, cells: Tensor, table: Table, frame: xr.DataArray) -> Any:
        """`cells` has all the outputs' end to end on its last axis."""
        parts = cells.split([len(output.offset) for output in self.outputs], -1)
        arrays = {o.name: o.label(part, frame) for o, part in zip(self.outputs, parts, strict=True)}
        return self.container.wrap(arrays, cells.numpy(), table)

    def _require_room(self, rows: int) -> None:
        needed = 8 * rows * sum(len(output.offset) for output in self.outputs)
        if needed > MAX_RESULT_BYTES:
            raise DataError(
                f"The result would take {needed / 2**30:.0f} GiB, and the limit is "
                f"{MAX_RESULT_BYTES // 2**30}. Ask for fewer points at a time."
            )

    def observed_by(self, operators: Mapping[str, Callable[..., Any]]) -> "Emulator":
        if not operators:
            return self
        changed = {name: self.output(name).through(op) for name, op in operators.items()}
        outputs = tuple(changed.get(output.name, output) for output in self.outputs)
        keeps_kind = self.container.kind in ("Dataset", "DataArray")
        return replace(
            self, outputs=outputs, container=self.container if keeps_kind else Container("Dataset")
        )


def fitted(emulator: Any) -> Emulator:
    """The emulator inside a `GaussianProcess`, or `emulator` itself."""
    inner = getattr(emulator, "emulator_", emulator)
    if not isinstance(inner, Emulator):
        raise ModelError(f"This needs a fitted GaussianProcess, not {emulator!r}. Call fit first.")
    return inner
