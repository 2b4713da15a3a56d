"""What `mizzle init` writes for a model of the user's own."""

MODEL = '''"""A straight line through a series. Put your own model in its place."""

import mizzle as mz
from mizzle import dist


def {function}(observations, prior_width=10.0):
    """`observations` is what --obs names, as an xarray Dataset. This takes its first variable."""
    series = next(iter(observations.values()))
    time, units = series[series.dims[0]], series.attrs.get("units")
    position = ((time - time[0]) / (time[-1] - time[0]) - 0.5).broadcast_like(series)

    # These priors are merely wide. Replace them with what you know.
    width = prior_width * float(series.std())
    middle = mz.sample("middle", dist.Normal(float(series.mean()), width), units=units)
    change = mz.sample("change", dist.Normal(0.0, width), units=units)
    error = mz.sample("error", dist.HalfNormal(width), units=units)

    line = middle + change * mz.data(position)
    mz.sample(series.name, dist.Normal(line, error), obs=series, units=units)
'''
DYNAMICS = '''"""A quantity that relaxes to a level. Put your own equations in its place."""

import mizzle as mz
from mizzle import dist


class {function}(mz.ODE):
    dt, time_units = 0.1, "days"
    variables = {{"tas": mz.Variable("air temperature", "K", initial=280.0)}}
    parameters = {{
        "level": mz.Parameter("where it settles", "K", 288.0, dist.Normal(288.0, 10.0)),
        "memory": mz.Parameter("how slowly", "days", 3.0, dist.LogNormal(1.0, 0.5)),
    }}

    def tendency(self, state, params, time):
        return {{"tas": (params["level"] - state["tas"]) / params["memory"]}}
'''

# For each command, the end of the line that runs it.
ARGUMENTS = {
    "calibrate": "--obs observed.csv --out fit.nc",
    "simulate": "--out run.nc",
    "emulate": "--out emulator.nc",
    "assimilate": "--obs observed.csv --out analysis.nc",
}
OPENING = """# A run file for {function}. mizzle's docs/run-files.md has every key.
#
#     mizzle {command} {run} {arguments}
#
# Paths are relative to this file. Any key can be changed for one run with --set KEY=VALUE.

[model]
name = {name}

# The model's keyword arguments.
[model.options]
{options}
"""
_OBSERVATIONS = """
[observations]
# netCDF or CSV: a path, a pattern, or a list. `mizzle inspect FILES` shows what is understood.
# files = "data/*.nc"
# Which of their variables each of the model's is, where the names differ.
# sites = {{ ours = "theirs" }}
"""
_VALUES = """# Or observations written here.
# values = {{ site = 1.0 }}
"""
_PARAMETERS = """[parameters]
{parameters}
"""
_INFERENCE = """
# Replaces one prior.
# [priors.NAME]
# distribution = "Normal"
# loc = 0.0
# scale = 1.0

[inference]
# Or smc, hmc, nuts, mh, svi, laplace, map, enumerate, importance, rejection, eks or eki.
method = "auto"
seed = 0
"""
_TRAJECTORY = """
# The observations are one run of the model. Their error is fitted, unless it is given here.
[trajectory]
# error = 0.1

# The state at their first time. A variable that is not observed needs a value or a prior.
[trajectory.initial]
{initial}
"""
_INITIAL = """
# Without these, the model starts from its own state, or from the last time in --obs FILES.
[initial]
{initial}
"""
_SIMULATION = """
# In the model's units of time.
[simulation]
duration = {duration:g}
every = {every:g}
seed = 0
# spin_up = 0.0
"""
PRIOR = """
# Give the range over which to vary it.
[priors.{name}]
distribution = "Uniform"
low = 0.0
high = 1.0
"""
DESIGN = """
[design]
runs = 100

[validation]
# plot = "validation.png"
"""
_ASSIMILATION = """
[initial]
# The deviation of the first members about the model's own state. Give one that suits it.
spread = 1.0
# from_observations = true

[assimilation]
method = "letkf"
members = 20
# The observations' standard deviation, in their units. Give the true one.
error = 1.0
# Noise before each forecast, for what the model lacks.
# model_error = 0.1
# estimate = ["NAME"]
seed = 0
"""

_TO_FIX = "\n# Values to fix. The others have their declared priors.\n" + _PARAMETERS

FOR_A_FUNCTION = (_OBSERVATIONS + _VALUES + _INFERENCE).format()
FOR_DYNAMICS = {
    "calibrate": _OBSERVATIONS + _TO_FIX + _TRAJECTORY + _INFERENCE,
    "simulate": "\n# A list makes a run for each value.\n" + _PARAMETERS + _INITIAL + _SIMULATION,
    "emulate": _TO_FIX + _SIMULATION + DESIGN,
    "assimilate": _OBSERVATIONS + "\n" + _PARAMETERS + _ASSIMILATION,
}
