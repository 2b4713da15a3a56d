"""What both spectral atmospheres must do."""

import copy
import functools
import re

import numpy as np
import pytest
import torch

import mizzle as mz
from mizzle.errors import ModelError, SettingsError
from mizzle.execution.tensors import Placement
from mizzle.models import BarotropicVorticity, QuasiGeostrophic
from mizzle.models.barotropic import sphere
from mizzle.models.quasi_geostrophic import plane

DAY = 86400.0
# Each with values of every parameter that are not its defaults.
CASES = {
    "two layers": (
        functools.partial(QuasiGeostrophic, 16, 7e6, cloud=True),
        {
            "beta": 1.4e-11,
            "deformation_radius": 7.5e5,
            "thickness_ratio": 0.8,
            "upper_wind": 14.0,
            "lower_wind": 1.5,
            "drag": 4e-6,
            "filter_rate": 0.004,
            "condensation": 7e-4,
            "rain_rate": 1.5e-5,
        },
    ),
    "barotropic": (
        functools.partial(BarotropicVorticity, 11),
        {"rotation": 8e-5, "stretching": 6.0, "drag": 3e-6, "jet_speed": 26.0, "diffusion": 1e-5},
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    build, params = CASES[request.param]
    model = build()
    start = model.initial_state(model.complete({}), torch.Generator().manual_seed(0))
    return model, params, model.advance(start, {}, 0, DAY)


def with_step(model, dt):
    changed = copy.copy(model)
    changed.dt = dt
    return changed


def assert_fields_close(found, expected, tolerance):
    for name, field in expected.items():
        assert (found[name].cpu() - field).abs().max() <= tolerance * field.abs().max(), name


def test_the_order_of_convergence_is_three(case):
    model, params, start = case
    name = next(iter(model.variables))
    # A gentle filter: the order shows once a step is shorter than the time that damping takes.
    params = params | ({"filter_rate": 1e-5} if name == "q" else {})
    ends = [
        with_step(model, DAY / n).advance(start, params, 0, DAY / 2) for n in (60, 120, 240, 480)
    ]
    changes = torch.stack([end[name] for end in ends]).diff(dim=0).flatten(1).norm(dim=1)
    np.testing.assert_allclose(-changes.log2().diff(), 3, atol=0.1)


@pytest.mark.parametrize("steps", [5, 40], ids=["kept", "recomputed"])
def test_gradients_match_finite_differences(case, steps):
    model, params, start = case
    generator = torch.Generator().manual_seed(1)

    def random(like):
        return torch.randn(like.shape, generator=generator, dtype=like.dtype)

    fields = model.observe(start, model.complete(params), 0.0)
    weights = {name: random(field) / field.std() for name, field in fields.items()}
    directions = {name: random(field) * field for name, field in start.items()}

    def score(changes):
        state = {n: start[n] + changes[i] * directions[n] for i, n in enumerate(start)}
        values = {n: v * (1 + changes[-1 - i]) for i, (n, v) in enumerate(params.items())}
        run = model.rollout(state, values, [0, steps * model.dt], names=model.fields)
        return sum((weights[name] * run[name][-1]).sum() for name in run)

    zero = torch.zeros(len(start) + len(params), dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(score(zero), zero)
    with torch.no_grad():
        nudges = 1e-7 * torch.eye(len(zero), dtype=torch.float64)
        differences = torch.stack([score(nudge) - score(-nudge) for nudge in nudges]) / 2e-7
    assert (gradient.abs() > 1e-3).all()
    np.testing.assert_allclose(gradient, differences, rtol=1e-5, atol=1e-5)


def test_batches_and_vmap_match_single_runs(case, device):
    model, params, start = case
    scales = torch.tensor([0.9, 1.0, 1.1], dtype=torch.float64)

    def run(scale):
        values = {name: scale * value for name, value in params.items()}
        fields = model.rollout(start, values, [0, 6 * model.dt], names=model.fields)
        return {name: field[-1] for name, field in fields.items()}

    singles = [run(scale) for scale in scales]
    expected = {name: torch.stack([single[name] for single in singles]) for name in model.fields}
    with Placement.parse("float64", device).active():
        assert_fields_close(run(scales.to(device)), expected, 1e-11)
        assert_fields_close(torch.vmap(run)(scales.to(device)), expected, 1e-11)


@pytest.mark.parametrize("first", ["forward", "reverse", "inference"])
def test_every_mode_of_differentiation_agrees_whichever_builds_the_tables(case, first):
    model, _, start = case

    def score(scale):
        end = model.advance(start, {"drag": 1e-6 * scale}, 0, 4 * model.dt)
        return 1e10 * next(iter(end.values())).square().sum()

    def ordinary():
        leaves = scales.clone().requires_grad_()
        return torch.autograd.grad(torch.vmap(score)(leaves).sum(), leaves)[0]

    scales = torch.tensor([1.0, 2.0], dtype=torch.float64)
    modes = {
        "forward": lambda: torch.func.jacfwd(torch.vmap(score))(scales).diagonal(),
        "reverse": lambda: torch.vmap(torch.func.grad(score))(scales),
    }
    sphere._harmonics.cache_clear()
    plane._waves.cache_clear()
    modes.get(first, torch.inference_mode()(lambda: score(1.0)))()
    for mode in modes.values():
        torch.testing.assert_close(mode(), ordinary())


def test_float32_gives_the_same_run_and_gradients(case, device):
    model, params, start = case

    def run(placement):
        values = {
            n: torch.tensor(v, **placement.options).requires_grad_() for n, v in params.items()
        }
        with placement.active():
            end = model.advance(start, values, 0, DAY / 2)
        assert all(field.dtype == placement.dtype for field in end.values())
        sum((end[name] / start[name].std().item()).square().mean() for name in end).backward()
        return end, {name: value.grad for name, value in values.items()}

    (end, slopes), (exact, exact_slopes) = run(Placement.parse("float32", device)), run(Placement())
    assert_fields_close(end, exact, 1e-4)
    assert_fields_close(slopes, exact_slopes, 1e-2)


def test_simulate_labels_every_field(case, device):
    model, _, _ = case
    run = mz.simulate(model, [0, 7200], members=2, seed=0, device=device, dtype="float32")
    assert not run["failed"].any() and run["u"].attrs["standard_name"] == "eastward_wind"
    for name, variable in model.fields.items():
        assert run[name].dims == ("member", "time", *variable.dims)
        assert np.isfinite(run[name]).all() and (run[name][0, 1] != run[name][1, 1]).any()


def test_no_tensor_is_made_on_the_default_device(case):
    expected = mz.simulate(case[0], [0, 7200], seed=0)
    sphere._harmonics.cache_clear()
    plane._waves.cache_clear()
    with torch.device("meta"):
        assert mz.simulate(case[0], [0, 7200], seed=0).equals(expected)


def test_an_unstable_step_is_refused_with_one_that_works(case):
    model, _, _ = case
    with pytest.raises(ModelError, match=r"unstable .* (winds of|Rossby wave).* works") as refusal:
        mz.simulate(with_step(model, DAY / 2), [0, 10 * DAY], seed=0)
    dt = float(re.search(r"dt = (\S+) works", str(refusal.value))[1])
    assert abs(mz.simulate(with_step(model, dt), [0, 10 * DAY], seed=0)["u"]).max() < 100


def test_a_step_at_the_limit_is_stable_and_one_well_past_it_is_not(case):
    model, _, start = case
    limit, _ = model.stability_limit(start, model.complete({}), 0.0)
    name = next(iter(model.variables))
    inside, outside = (
        with_step(model, dt).advance(start, {}, 0, 300 * dt)[name] for dt in (limit, 4 * limit)
    )
    assert inside.abs().max() < 1e-3 and not outside.abs().max() < 1e-3


def test_a_parameter_outside_its_bounds_is_refused_with_one_that_works(case):
    with pytest.raises(ModelError, match=r"drag = -1e-06 s-1 is outside its bounds.* works"):
        mz.simulate(case[0], [0, DAY], params={"drag": -1e-6})


@pytest.mark.parametrize(
    ("build", "argument", "value"),
    [
        *((QuasiGeostrophic, "size", v) for v in (4, 10**6, 32.5, "64", (8, 8, 8), None)),
        *((QuasiGeostrophic, "length", v) for v in (0, -1e6, np.inf, np.nan, "far")),
        *((QuasiGeostrophic, "dt", v) for v in (0, -1, np.nan, "fast")),
        (QuasiGeostrophic, "cloud", "false"),
        *((BarotropicVorticity, "truncation", v) for v in (0, 10**4, 21.5, "T42")),
    ],
)
def test_bad_options_are_named(build, argument, value):
    with pytest.raises(SettingsError, match=f"{argument} must be"):
        build(**{argument: value})


def twin_experiment(case, method, unknown, seed):
    """Each posterior must hold the truth, and be far narrower than the prior."""
    model, params, start = case
    start = {name: field.numpy() for name, field in start.items()}
    truth = mz.simulate(model, np.arange(5) * DAY / 4, start, params, variables=model.variables)
    errors = {name: 0.03 * float(truth[name].std()) for name in model.variables}
    rng = np.random.default_rng(seed)
    for name, error in errors.items():
        truth[name].values += rng.normal(0, error, truth[name].shape)
    fixed = {name: value for name, value in params.items() if name not in unknown}
    program = mz.trajectory_model(model, truth, initial=start, params=fixed, error=errors)
    table = mz.summary(mz.infer(program, method, seed=seed, progress=False))
    prior = mz.predict(lambda: model.sample_parameters(*unknown), draws=500, seed=0)["prior"]
    for name in unknown:
        mean, sd = table.loc[name, ["mean", "sd"]]
        assert abs(mean - params[name]) < 3.5 * sd, name
        assert sd < 0.3 * float(prior[name].std()), name


def test_a_twin_experiment_recovers_the_drag(case):
    twin_experiment(case, "laplace", ["drag"], seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_a_twin_experiment_recovers_every_parameter(case, seed):
    twin_experiment(case, "auto", list(case[1]), seed)
