import numpy as np
import pytest
import torch
from scipy import integrate, stats

from mizzle.scores import crps_ensemble, crps_normal, rank_of_truth


@pytest.mark.parametrize("fair", [False, True])
def test_ensemble_crps_is_the_sum_over_pairs(fair):
    rng = np.random.default_rng(0)
    members, truth = rng.normal(size=(3, 7, 4)), rng.normal(size=(3, 4))
    between = np.abs(members[:, :, None] - members[:, None]).sum((1, 2)) / (7 * (7 - fair))
    expected = np.abs(members - truth[:, None]).mean(1) - between / 2
    found = crps_ensemble(torch.tensor(members), torch.tensor(truth), 1, fair=fair)
    np.testing.assert_allclose(found, expected)


def test_normal_crps_is_its_defining_integral():
    normal = stats.norm(1.0, 2.0)
    below = integrate.quad(lambda x: normal.cdf(x) ** 2, -np.inf, -0.5)[0]
    above = integrate.quad(lambda x: normal.sf(x) ** 2, -0.5, np.inf)[0]
    found = crps_normal(*torch.tensor([[1.0, 1.0], [2.0, 0.0], [-0.5, -0.5]], dtype=torch.float64))
    np.testing.assert_allclose(found, [below + above, 1.5])


def test_ranks_stay_uniform_when_half_the_values_sit_at_a_bound():
    generator = torch.Generator().manual_seed(0)
    draws = torch.randn(6, 20_000, generator=generator).clamp(min=0)
    counts = rank_of_truth(draws[1:], draws[0], generator=generator).bincount()
    assert len(counts) == 6
    assert stats.chisquare(counts.numpy()).pvalue > 0.01
