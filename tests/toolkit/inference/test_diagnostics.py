import numpy as np
import pytest
import torch
from arviz_stats.base import array_stats
from scipy import signal, stats

from mizzle.inference.diagnostics import chain_diagnostics, ess_between_runs, pareto_k


@pytest.mark.parametrize("correlation", [-0.3, 0.0, 0.8])
@pytest.mark.parametrize("seed", range(3))
def test_chain_diagnostics_match_arviz(correlation, seed):
    rng = np.random.default_rng(seed)
    draws = signal.lfilter([1], [1, -correlation], rng.standard_t(4, (6, 801)))
    draws = np.round(draws + 0.1 * rng.normal(size=(6, 1)), 1 + seed)
    found = chain_diagnostics(torch.from_numpy(draws)[..., None])
    assert float(found.r_hat) == pytest.approx(array_stats.rhat(draws), rel=1e-6)
    assert float(found.ess_bulk) == pytest.approx(array_stats.ess(draws), rel=0.03)
    assert float(found.ess_tail) == pytest.approx(
        array_stats.ess(draws, method="tail", prob=0.05), rel=0.05
    )


@pytest.mark.parametrize("shape", [0.2, 0.6, 1.0])
def test_pareto_k_recovers_the_tail_shape(shape):
    found = [
        pareto_k(torch.from_numpy(stats.genpareto(shape).rvs(20_000, random_state=s)).log())
        for s in range(5)
    ]
    assert np.mean(found) == pytest.approx(shape, abs=0.07)


def test_resampled_copies_do_not_count_as_draws():
    rng = np.random.default_rng(0)
    copies = np.stack([rng.choice(rng.normal(size=20), 2000) for _ in range(100)])
    assert float(ess_between_runs(torch.from_numpy(copies)[..., None])) == pytest.approx(
        2000, rel=0.3
    )
