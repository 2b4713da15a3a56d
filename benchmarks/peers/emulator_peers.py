"""GPyTorch and scikit-learn on an ensemble scaled by hand, with a Matern 5/2 kernel an output.

`fitting` and `predicting` are jobs for `harness.peer`.
"""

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


def _fit(library, x, y):
    """The same for raw outputs in columns, with a model for each."""
    low, span, centre, spread = x.min(0), np.ptp(x, axis=0), y.mean(0), y.std(0)
    fit = {"GPyTorch": fit_gpytorch, "scikit-learn": fit_scikit_learn}[library]
    models = [fit((x - low) / span, column.copy()) for column in ((y - centre) / spread).T]

    def predict(points):
        scaled = (points - low) / span
        mean, deviation = np.array([model(scaled) for model in models]).transpose(1, 2, 0)
        return centre + spread * mean, spread * deviation

    return predict


def fitting(library, x, y, points):
    """A fit, and its predictions at a few `points` to judge it by."""
    _fit(library, x[:10], y[:10, :1])(x[:3])  # Imports are not timed.
    return lambda: _fit(library, x, y)(points)


def predicting(library, x, y, points):
    predict = _fit(library, x, y)
    return lambda: predict(points)
