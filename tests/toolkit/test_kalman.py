import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

from mizzle import kalman


@given(
    problems=st.sampled_from([1, 3, 150]),
    observations=st.integers(1, 40),
    members=st.integers(2, 24),
    variables=st.integers(1, 5),
    size=st.sampled_from([0.0, 1e-3, 0.2, 3.0, 1e3]),
    shrink=st.booleans(),
)
def test_every_route_gives_the_kalman_update(
    problems, observations, members, variables, size, shrink
):
    rng = np.random.default_rng(0)
    spread = size * rng.normal(size=(problems, observations, members))
    innovations = rng.normal(size=(problems, observations, 2))
    anomalies = rng.normal(size=(problems, variables, members))
    table = torch.tensor(np.concatenate([spread, innovations], 2))
    shift, shrunk = kalman.kalman_update(table, torch.tensor(anomalies), shrink=shrink)
    precision = np.eye(members) + spread[-1].T @ spread[-1]
    weights = np.linalg.solve(precision, spread[-1].T @ innovations[-1])
    np.testing.assert_allclose(shift[-1], anomalies[-1] @ weights, atol=1e-7)
    if shrink:
        expected = anomalies[-1] @ np.linalg.inv(linalg.sqrtm(precision))
        np.testing.assert_allclose(shrunk[-1], expected, atol=1e-7)


@pytest.mark.parametrize("bound", [0.01, 5.0, 300.0])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-4)])
def test_the_iterations_for_a_gpu_find_the_inverse_root(device, bound, dtype, tolerance):
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(40, 40))).Q
    values = np.linspace(0, bound, 40)
    gram = torch.tensor(basis * values @ basis.T, dtype=dtype, device=device)[None]
    expected = basis * (1 + values) ** -0.5 @ basis.T
    identity = torch.eye(40, dtype=dtype, device=device)[None]
    inverse, root = kalman.by_chebyshev_series(gram, identity, bound)
    for found in (root, kalman.by_newton_schulz(gram, bound)):
        np.testing.assert_allclose(found[0].cpu(), expected, atol=tolerance)
    np.testing.assert_allclose(inverse[0].cpu(), expected @ expected, atol=tolerance)


def test_rotations_keep_the_moments_and_favour_no_member():
    anomalies = torch.tensor(np.random.default_rng(0).normal(size=(6, 3)))
    anomalies -= anomalies.mean(0)
    rotations = kalman.random_rotations(4000, torch.Generator().manual_seed(0), anomalies)
    turned = rotations[0] @ anomalies
    np.testing.assert_allclose(turned.sum(0), 0, atol=1e-12)
    np.testing.assert_allclose(turned.T @ turned, anomalies.T @ anomalies, atol=1e-12)
    assert rotations.mean(0).abs().max() < 0.03
