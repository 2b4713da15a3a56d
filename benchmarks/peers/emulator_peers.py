"""GPyTorch and scikit-learn on an ensemble scaled by hand, with a Matern 5/2 kernel an output.

    python emulator_peers.py LIBRARY ARRAYS.npz POINTS

It prints one line of JSON: CPU seconds to fit and to score POINTS points, and held-out predictions.
"""

import json
import sys
import time
import warnings

import numpy as np


def fit_gpytorch(x, y, device="cpu", steps=100):
    """Returns a function from points to means and deviations. `y` has a row for each output."""
    import gpytorch
    import torch

    x, y = (torch.as_tensor(array, device=device) for array in (x, y))
    batch = y.shape[:-1]

    class Model(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch))
            matern = gpytorch.kernels.MaternKernel(ard_num_dims=x.shape[1], batch_shape=batch)
            self.constant = gpytorch.means.ConstantMean(batch_shape=batch)
            self.kernel = gpytorch.kernels.ScaleKernel(matern, batch_shape=batch)

        def forward(self, points):
            prior = self.constant(points), self.kernel(points)
            return gpytorch.distributions.MultivariateNormal(*prior)

    model = Model().double().to(device)
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimiser.zero_grad()
        (-likelihood(model(x), y).sum()).backward()
        optimiser.step()
    model.eval()

    def predict(points):
        # Of the settings tried, these are the quickest for a variance.
        with torch.no_grad(), gpytorch.settings.fast_pred_var(), gpytorch.settings.debug(False):
            blocks = torch.as_tensor(points, device=device).split(1024)
            found = map(model, blocks)
            pairs = [(each.mean, each.variance) for each in found]
            mean, variance = (torch.cat(part, -1) for part in zip(*pairs, strict=True))
            return mean.cpu().numpy(), (variance + model.likelihood.noise).sqrt().cpu().numpy()

    return predict


def fit_scikit_learn(x, y):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    matern = kernels.Matern(np.ones(x.shape[1]), nu=2.5)
    model = GaussianProcessRegressor(kernels.ConstantKernel() * matern + kernels.WhiteKernel(0.1))
    model.fit(x, y)
    return lambda points: model.predict(points, return_std=True)


def main():
    library, path, count = sys.argv[1:]
    warnings.simplefilter("ignore")
    arrays, fit = (
        np.load(path),
        {"gpytorch": fit_gpytorch, "scikit-learn": fit_scikit_learn}[library],
    )
    x, y = arrays["x"], arrays["y"]
    low, span, centre, spread = x.min(0), np.ptp(x, axis=0), y.mean(0), y.std(0)
    x, y = (x - low) / span, (y - centre) / spread
    fit(x[:10], y[:10, 0].copy())(x[:3])  # Imports are not timed.
    start = time.process_time()
    models = [fit(x, column.copy()) for column in y.T]
    fitting = time.process_time() - start
    mean, deviation = np.array(
        [model((arrays["held"] - low) / span) for model in models]
    ).transpose(1, 2, 0)

    points, worst = np.random.default_rng(0).random((int(count), x.shape[1])), 0
    start = time.process_time()
    for model in models if len(points) else ():
        expected, width = model(points)
        worst = np.maximum(worst, abs(expected) / width)
    scoring = time.process_time() - start
    result = {"mean": (centre + spread * mean).tolist(), "deviation": (spread * deviation).tolist()}
    print(json.dumps({"fit": fitting, "score": scoring, **result}))


if __name__ == "__main__":
    main()
