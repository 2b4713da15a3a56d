"""You pick one of three doors, and the host opens another that hides no car. Should you switch?"""

import torch

import mizzle as mz
from mizzle import dist


def game():
    doors = torch.arange(3)
    car = mz.sample("car", dist.Categorical([1, 1, 1]))
    pick = mz.sample("pick", dist.Categorical([1, 1, 1]))
    opened = mz.sample("opened", dist.Categorical((doors != car) & (doors != pick)))
    mz.deterministic("switching_wins", 3 - pick - opened == car)


def chance_that_switching_wins():
    fit = mz.infer(mz.condition(game, {"pick": 0, "opened": 2}), seed=0, progress=False)
    return float(fit["posterior"]["switching_wins"].mean())


if __name__ == "__main__":
    print(f"Switching wins with probability {chance_that_switching_wins():.4f}")
