"""The report on a saved emulator, which is validated afresh."""

import math
from pathlib import Path

import pandas as pd

from mizzle import plots
from mizzle.cli.report.contents import Report, first_of
from mizzle.emulators.sensitivity import main_effects, sobol_indices
from mizzle.emulators.storage import load_emulator
from mizzle.emulators.validation import validate
from mizzle.errors import listing

# Below this R2, an emulator misses much. Intervals fail if they cover less, beyond chance.
_GOOD_R2, _LEAST_COVERAGE = 0.8, 0.9
_MOST_OUTPUTS, _DRAWS = 9, 1024
# Sensitivity is left out where parameters, runs, and Gaussian processes multiply to more.
_MOST_WORK = 2e6


def of_emulator(path: Path) -> Report:
    emulator = load_emulator(path)
    inputs, runs = emulator.inputs, len(emulator.values)
    report = Report(
        f"An emulator of {runs:,} runs and {len(inputs.names):,} parameters",
        "This emulator predicts runs that were left out",
        "Each run was left out in turn, and predicted from the others. The error bars were scaled "
        "to these same runs, and say nothing of parameters beyond the design's range.",
        cautions=emulator.notes,
    )
    if emulator.regression is None:
        report.problems.append("Every output is constant, so nothing was emulated.")
        return report
    validation = validate(emulator)
    scores = validation.scores
    chance = 2 * (0.95 * 0.05 / scores["runs"]) ** 0.5
    if len(narrow := scores["coverage"][scores["coverage"] < _LEAST_COVERAGE - chance]):
        report.problems.append(
            "Its error bars are too narrow. The 95% intervals hold only these shares of the runs: "
            f"{listing((f'{name} {share:.0%}' for name, share in narrow.items()), 8)}. Add runs, "
            "or look for a jump or a failed run in those outputs."
        )
    if len(poor := scores["r2"][scores["r2"] < _GOOD_R2].sort_values()):
        names = listing((f"{name} ({r2:.2f})" for name, r2 in poor.items()), 8)
        report.cautions.append(
            f"R2 is under {_GOOD_R2} for {names}. Those outputs are noisy, or need more runs."
        )
    report.basis = (
        f"The lowest R2 is {scores['r2'].min():.3f}, and 95% intervals cover at least "
        f"{scores['coverage'].min():.1%}. {report.basis}"
    )
    caption = "The worst come first. Coverage is of 95% intervals, and 1 is a perfect R2."
    report.table("Validation", scores.sort_values("r2"), caption)
    design = pd.DataFrame(inputs.design.numpy(), columns=inputs.names).agg(["min", "median", "max"])
    units = [inputs.units.get(name, "") for name in inputs.names]
    report.table("Design", design.T.assign(units=units).rename_axis("parameter"))

    outputs = [str(name) for name in validation.mean]
    shown, more = outputs[:_MOST_OUTPUTS], first_of(len(outputs), _MOST_OUTPUTS, "outputs")
    caption = f"Runs that lie outside their 95% intervals are red.{more}"
    report.picture("Emulated against simulated", plots.validation(validation, shown), caption)
    if math.prod([len(inputs.free), *emulator.values.shape]) > _MOST_WORK:
        report.basis += " It is too large to show sensitivity here; use emulators.sobol_indices."
        return report
    figure = plots.sobol_indices(sobol_indices(emulator, draws=_DRAWS), shown)
    caption = "Over the design's range: each parameter's share alone, and with its interactions."
    report.picture("Sensitivity", figure, caption + more)
    caption = "Each output's mean as one parameter moves evenly through the design's range."
    figure = plots.main_effects(main_effects(emulator, draws=64), shown)
    report.picture("Main effects", figure, caption + more)
    return report
