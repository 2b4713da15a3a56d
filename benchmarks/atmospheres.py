"""The spectral atmospheres on one thread, beside pyqg. See docs/benchmarks/atmospheres.md."""

import argparse

import numpy as np
import torch
from harness import peer, print_header, print_row, timed

from mizzle.execution.tensors import Placement
from mizzle.models import BarotropicVorticity, QuasiGeostrophic

DTYPES = (torch.float64, torch.float32)
REPEATS = 5
STEPS_A_YEAR = 4380


def pyqg(model, members, steps, seed=0):
    """q after each number of steps, and the cost."""
    q = starts(model, members, seed)["q"].numpy()
    return peer("pyqg", "pyqg_runs:running", q=q, dt=model.dt, steps=steps)[:2]


def ocean(size):
    return QuasiGeostrophic(size, setting="pyqg")


def starts(model, members, seed=0):
    generator, params = torch.Generator().manual_seed(seed), model.complete({})
    states = [model.initial_state(params, generator) for _ in range(members)]
    return {name: torch.stack([state[name] for state in states]) for name in model.variables}


def milliseconds(model, members, steps, dtype, gradient=False):
    """CPU time for a member and step, with the run's start and end."""
    with Placement.parse(dtype, "cpu").active(), torch.set_grad_enabled(gradient):
        state = {n: v.requires_grad_(gradient) for n, v in starts(model, members).items()}

        def run():
            end = model.advance(state, {}, 0, steps * model.dt)
            total = sum(field.square().sum() for field in end.values())
            if gradient:
                total.backward()
            return total

        total, cost = timed(run)
    assert total.isfinite()
    return 1e3 * cost.cpu / steps / members


def timings():
    print_header("Grid", "Members", "pyqg, ms", "float64, ms", "Ratio", "float32, ms", "Ratio")
    for size, members, steps in (
        (64, 32, 150),
        (64, 1, 1000),
        (32, 32, 300),
        (96, 8, 150),
        (256, 2, 100),
    ):
        model, rounds = ocean(size), []
        for _ in range(REPEATS):
            count = 6_000_000 // size**2
            theirs = 1e3 * pyqg(model, 1, [count])[1].cpu / count
            rounds.append([theirs, *(milliseconds(model, members, steps, d) for d in DTYPES)])
        theirs, *ours = np.min(rounds, axis=0)
        cells = (cell for value in ours for cell in (value, f"{value / theirs:.2f}"))
        print_row(f"{size} by {size}", members, theirs, *cells)

    print()
    print_header("Model", "Members", "float64, ms", "float32, ms", "With the gradient, float64, ms")
    for name, model, members in (
        ("Two layers and cloud, 64 by 64", QuasiGeostrophic(cloud=True), 16),
        ("Barotropic, T42", BarotropicVorticity(), 1),
        ("Barotropic, T42", BarotropicVorticity(), 16),
        ("Barotropic, T85", BarotropicVorticity(85), 4),
    ):
        cases = [(dtype, False) for dtype in DTYPES] + [(torch.float64, True)]
        best = [min(milliseconds(model, members, 60, *c) for _ in range(3)) for c in cases]
        print_row(name, members, *best)


def climate(model, q):
    """Each member's statistics, from q over (member, time, layer, y, x)."""
    fields = model.diagnose({"q": q}, model.complete({}), 0.0)
    u, v, psi = fields["u"], fields["v"], fields["streamfunction"]
    u = u - u.mean(dim=(-2, -1), keepdim=True)
    energy, zonal = (u**2 + v**2) / 2, u.mean(-1, keepdim=True) ** 2 / 2
    waves = torch.fft.fftfreq(q.shape[-1], 1 / q.shape[-1])
    wavenumber = torch.hypot(waves[:, None], waves)
    power = sum(torch.fft.fft2(w[:, :, 0], norm="ortho").abs() ** 2 / 2 for w in (u, v))
    statistics = {
        "Upper kinetic energy, m2 s-2": energy[:, :, 0],
        "Lower kinetic energy, m2 s-2": energy[:, :, 1],
        "Upper energy of the zonal mean, m2 s-2": zonal[:, :, 0],
        "Upper potential enstrophy, s-2": q[:, :, 0] ** 2 / 2,
        "Lower potential enstrophy, s-2": q[:, :, 1] ** 2 / 2,
        "Upper flux of potential vorticity, m s-2": (v * q)[:, :, 0],
        "Variance of the baroclinic streamfunction, m4 s-2": psi.diff(dim=2)[:, :, 0] ** 2,
    }
    for low, high in (1, 4), (4, 8), (8, 16), (16, 24):
        band = (wavenumber >= low) & (wavenumber < high)
        statistics[f"Upper energy at {low} to under {high} waves, m2 s-2"] = power * band
    return {name: values.mean(dim=(1, 2, 3)).numpy() for name, values in statistics.items()}


def statistics(members):
    """Ten years after five of spin-up. The runs are independent, which gives the errors."""
    model = ocean(64)
    steps = np.arange(5 * STEPS_A_YEAR, 15 * STEPS_A_YEAR, 365)
    climates = [climate(model, torch.from_numpy(pyqg(model, members, steps, seed=1)[0]))]
    for seed, dtype in enumerate(DTYPES, 2):
        with Placement.parse(dtype, "cpu").active(), torch.no_grad():
            run = model.rollout(starts(model, members, seed), {}, [0, *steps * model.dt])
        climates.append(climate(model, run["q"][1:].transpose(0, 1).double()))
    print_header("Statistic", "pyqg", "Its error", "float64", "z", "float32", "z")
    for name in climates[0]:
        means = [c[name].mean() for c in climates]
        errors = [c[name].std(ddof=1) / np.sqrt(members) for c in climates]
        cells = [f"{means[0]:.4g}", f"{errors[0] / abs(means[0]):.1%}"]
        for mean, error in zip(means[1:], errors[1:], strict=True):
            z = (mean - means[0]) / np.hypot(error, errors[0])
            cells += [f"{mean / means[0] - 1:+.1%}", f"{z:+.1f}"]
        print_row(name, *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--statistics", type=int, metavar="RUNS", help="compare climates instead")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.statistics:
        statistics(arguments.statistics)
    else:
        timings()
