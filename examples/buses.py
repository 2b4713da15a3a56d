"""Is it the weekend? Buses come 2 an hour at weekends and 10 on weekdays, and 4 came this hour."""

import mizzle as mz
from mizzle import dist


def buses():
    weekend = mz.sample("weekend", dist.Bernoulli(2 / 7))
    rate = 2.0 if weekend else 10.0
    mz.sample("seen", dist.Poisson(rate), obs=4)


def buses_with_uncertain_rates():
    weekend = mz.sample("weekend", dist.Bernoulli(2 / 7))
    rate = mz.sample("rate", dist.Gamma(2.0 if weekend else 10.0, 1.0))
    mz.sample("seen", dist.Poisson(rate), obs=4)


METHODS = [mz.Enumerate(), mz.Rejection(draws=3000), mz.Importance(draws=3000), mz.MH(ess=3000)]


def chance_of_weekend(model, method, seed=0):
    fit = mz.infer(model, method, seed=seed, progress=False)
    return float(fit["posterior"]["weekend"].mean())


if __name__ == "__main__":
    for model in (buses, buses_with_uncertain_rates):
        for method in METHODS:
            print(f"{model.__name__:28}{method.name:12}{chance_of_weekend(model, method):.4f}")
