"""A researcher's own models, in a file with the name of one of mizzle's folders."""

import mizzle as mz
from mizzle import dist


class Slab(mz.ODE):
    dt, time_units = 0.5, "year"
    variables = {"tas": mz.Variable("surface warming", "K", initial=0.0)}
    parameters = {
        "feedback": mz.Parameter("feedback", "W m-2 K-1", 1.2, dist.Uniform(0.6, 2.0)),
        "capacity": mz.Parameter("heat capacity", "W year m-2 K-1", 8.0, dist.Uniform(5.0, 12.0)),
    }

    def tendency(self, state, params, time):
        return {"tas": (3.7 - params["feedback"] * state["tas"]) / params["capacity"]}
