"""The benchmark problems' data and reference posteriors. Needs only NumPy, as peers use it too."""

import json
import os
from pathlib import Path

import numpy as np

POSTERIORS = Path(
    os.environ.get("MIZZLE_POSTERIORS", Path(__file__).parents[2] / "shared/data/posteriors")
)
# These two rise together along a ridge whose density falls as the inverse cube, so neither has a
# finite variance, and no run's deviation settles.
BY_QUANTILES = {("one_comp_mm_elim_abs", "K_m"), ("one_comp_mm_elim_abs", "V_m")}


def rk4(tendency, state, dt, steps):
    """The states at each of `steps` Runge-Kutta steps, after the initial one."""
    states = [state]
    for step in range(steps):
        time = step * dt
        k1 = tendency(state, time)
        k2 = tendency(state + dt / 2 * k1, time + dt / 2)
        k3 = tendency(state + dt / 2 * k2, time + dt / 2)
        k4 = tendency(state + dt * k3, time + dt)
        state = state + dt / 6 * (k1 + 2 * (k2 + k3) + k4)
        states.append(state)
    return states


def energy_balance_data():
    """150 years of a two-layer model after CO2 quadruples."""
    rng = np.random.default_rng(0)

    def tendency(state, _):
        uptake = 0.7 * (state[0] - state[1])
        return np.array([(7.2 - 1.1 * state[0] - 1.3 * uptake) / 8, uptake / 100])

    surface, ocean = np.array(rk4(tendency, np.zeros(2), 1.0, 150)[1:]).T
    flux = 7.2 - 1.1 * surface - 0.3 * 0.7 * (surface - ocean)
    medians = {
        "feedback": 1.2,
        "exchange": 0.7,
        "efficacy": 1.2,
        "upper": 8,
        "deep": 100,
        "forcing": 7,
    }
    return {"tas": rng.normal(surface, 0.1), "rndt": rng.normal(flux, 0.3), "prior_median": medians}


def lorenz96_data():
    """Forty variables, all seen five times in half a time unit."""
    rng = np.random.default_rng(0)

    def tendency(x, _):
        return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + 8

    start = rk4(tendency, 8 + rng.normal(size=40), 0.025, 200)[-1]
    seen = np.array(rk4(tendency, start, 0.025, 20)[4::4])
    return {"background": rng.normal(start, 1.0), "x": rng.normal(seen, 0.5)}


def load(name):
    """A problem's data, and its reference posterior or None."""
    made = {"energy_balance": energy_balance_data, "lorenz96": lorenz96_data}
    if name in made:
        return made[name](), None
    problem = json.loads((POSTERIORS / f"{name}.json").read_text())
    data = {k: np.array(v, float) if isinstance(v, list) else v for k, v in problem["data"].items()}
    return data, problem["reference"]["parameters"]


def moments(draws):
    """What `errors` compares, for each scalar in arrays with axes chain and draw first."""
    table = {}
    for name, values in draws.items():
        columns = np.asarray(values).reshape(values.shape[0] * values.shape[1], -1).T
        for index, column in enumerate(columns):
            quartiles = dict(
                zip(("q25", "q50", "q75"), np.quantile(column, [0.25, 0.5, 0.75]), strict=True)
            )
            label = f"{name}[{index + 1}]" if values.ndim > 2 else name
            table[label] = {"mean": column.mean(), "sd": column.std(), **quartiles}
    return table


def errors(name, found, reference):
    """The worst error in a mean, in reference deviations, and the worst share in a deviation."""
    worst_centre = worst_spread = 0.0
    for label, theirs in reference.items():
        ours = found[label]
        pairs = [(entry["mean"], entry["sd"]) for entry in (ours, theirs)]
        if (name, label) in BY_QUANTILES:
            pairs = [(e["q50"], (e["q75"] - e["q25"]) / 1.349) for e in (ours, theirs)]
        (centre, spread), (true_centre, true_spread) = pairs
        worst_centre = max(worst_centre, abs(centre - true_centre) / true_spread)
        worst_spread = max(worst_spread, abs(spread / true_spread - 1))
    return worst_centre, worst_spread
