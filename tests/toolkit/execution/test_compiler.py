from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mizzle as mz
from mizzle import dist
from mizzle.execution import compiler as seam
from mizzle.execution.batching import Executor
from mizzle.execution.compiler import Compiler
from mizzle.execution.cost import Cost
from mizzle.execution.graphs import traced
from mizzle.execution.tensors import Placement

SEEN = np.array([0.9, np.nan, 0.35, 0.2])


def decay():
    rate = mz.sample("rate", dist.LogNormal(0.0, 1.0))
    start = mz.sample("start", dist.Normal(1.0, 1.0))
    mz.sample("y", dist.Normal(start * torch.exp(-rate * np.arange(4.0)), 0.05), obs=SEEN.copy())


def fit(method, **options):
    return mz.infer(decay, method, seed=0, progress=False, **options)


def assert_same_posterior(found, expected):
    assert found.attrs["compile_seconds"] > 0 == expected.attrs["compile_seconds"]
    columns = ["mean", "sd"]
    np.testing.assert_allclose(mz.summary(found)[columns], mz.summary(expected)[columns], rtol=1e-6)


@pytest.fixture
def without_a_compiler(monkeypatch):
    def missing(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(seam, "compiled", missing)


@pytest.mark.parametrize("method", ["hmc", "smc", "svi"])
def test_without_a_compiler_the_trace_gives_the_same_posterior(method, without_a_compiler, caplog):
    assert_same_posterior(fit(method, compile=True), fit(method, compile=False))
    assert "runs uncompiled: No working C++" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("method", ["hmc", "smc"])
def test_the_compiled_model_gives_the_same_posterior(method, device, caplog):
    caplog.set_level("INFO", seam.__name__)
    assert_same_posterior(*(fit(method, compile=asked, device=device) for asked in (True, False)))
    assert not [record for record in caplog.records if record.name == seam.__name__]


@pytest.mark.parametrize("method", ["hmc", "smc"])
def test_a_model_that_fills_a_buffer_is_traced_rightly(method, without_a_compiler, caplog):
    def model():
        x, total = mz.sample("x", dist.Normal(0, 1)), torch.zeros(3)
        total[1] += x
        total[2] = 2 * total[1] + x.sin()
        mz.sample("y", dist.Normal(total, 0.3), obs=[0.0, 0.5, 1.0])

    fits = (mz.infer(model, method, seed=0, compile=c, progress=False) for c in (True, False))
    assert_same_posterior(*fits)
    assert "other values" not in caplog.text


def test_fits_on_several_threads_may_each_trace(without_a_compiler):
    with ThreadPoolExecutor(3) as pool:
        *traced, plain = pool.map(lambda asked: fit("hmc", compile=asked), [True, True, False])
    for found in traced:
        assert_same_posterior(found, plain)


def test_a_short_run_is_not_traced_and_a_long_one_is():
    compiler, runs = Compiler(), []

    def double(rows, _):
        runs.append(1)
        return {"y": 2 * rows["x"]}

    for call in range(1500):
        x = torch.full((3,), float(call))
        assert compiler.call("double", double, Cost(1, 8), {"x": x}, 3)["y"].equal(2 * x)
    assert 900 < len(runs) < 1100


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.from_numpy(np.sin(x.numpy())),
        lambda x: x if x.sum() < 20 else -x,
    ],
    ids=["numpy", "branch"],
)
def test_what_a_trace_would_freeze_is_never_replayed(function, without_a_compiler):
    compiler = Compiler(at_once=True)
    for call in range(12):
        x = torch.full((3,), float(call))
        found = compiler.call(
            "f", lambda rows, _: {"y": function(rows["x"])}, Cost(1, 8), {"x": x}, 3
        )
        assert found["y"].equal(function(x))


def test_a_model_with_numpy_arrays_is_traced_on_another_device_than_the_host():
    def one_draw(row):
        return {"y": (row["x"].exp() * np.arange(3.0)).sum()}

    placement = Placement(torch.float64, torch.device("meta"))
    x = torch.ones(4, **placement.options)
    executor = Executor.plan(one_draw, {"x": x[:2]}, placement)
    (y,) = traced(lambda x: [executor.rows(one_draw, {"x": x}, 4)["y"]], [x])(x)
    assert (executor.mode, y.shape, y.device.type) == ("lenient", (4,), "meta")
