"""A survey asks for a year's pay, and an unknown share of people give a month's."""

import functools

import numpy as np

import mizzle as mz
from mizzle import dist

TRUTH = {"share": 0.15, "mean": 48_000.0, "spread": 11_000.0}


def make_answers(people=200, seed=0):
    rng = np.random.default_rng(seed)
    pay = rng.normal(TRUTH["mean"], TRUTH["spread"], people)
    return np.where(rng.random(people) < TRUTH["share"], pay / 12, pay)


def survey(answers):
    share = mz.sample("share", dist.Beta(1, 1))
    mean = mz.sample("mean", dist.Uniform(10_000, 100_000))
    spread = mz.sample("spread", dist.Uniform(1_000, 40_000))
    mistaken = mz.sample("mistaken", dist.Bernoulli(share), dims={"person": len(answers)})
    months = 12 - 11 * mistaken
    mz.sample("answer", dist.Normal(mean * months / 12, spread * months / 12), obs=answers)


def fit_survey(method, seed=0):
    fit = mz.infer(functools.partial(survey, make_answers()), method, seed=seed, progress=False)
    return mz.summary(fit, list(TRUTH)).assign(truth=TRUTH)


if __name__ == "__main__":
    for method in ("enumerate", "nuts"):
        print(method, fit_survey(method).to_string(float_format="{:.5g}".format), sep="\n")
