"""The three measurements. Each returns a dict that JSON can hold, with `value` and `right`."""

import json
import math

import numpy as np
from launcher import NoAnswerError
from reference import load, moments
from scoring import accuracy, compared, ess, is_right

QUICK_ESS = 1_000
LONG_ESS = 100_000
# Enough for 32 runs of SMC on two cores, whose spread then gives a steady ESS.
PILOT_BATCHES = 16
LONG_RUN_OPTIONS = {"blackjax-chees": {"width": 16, "batch": 50}}
# About the sampling error in 4,000 draws from a guide, conceded to Pyro.
SVI_SLACK = 0.02


def reference_for(launcher, problem):
    """The stored reference posterior, or that of one long NumPyro run."""
    if stored := load(problem)[1]:
        return stored
    path = launcher.cache / f"reference-{problem}.json"
    if not path.exists():
        run = launcher.run("numpyro", problem, limit=600, batches=300, seed=2**20)
        path.write_text(json.dumps(moments(run.draws)))
    return json.loads(path.read_text())


def _judge(problem, run, reference):
    draws = compared(run.draws, reference)
    found = {"right": is_right(problem, draws, reference), "method": run.notes.get("method")}
    return found | {"errors": accuracy(problem, draws, reference)}, draws


def _just_enough(problem, pilot, reference):
    """The fewest of the pilot's batches that reach the ESS and are right, with their ESS."""
    draws, total = compared(pilot.draws, reference), pilot.notes["batches"]
    particles = pilot.notes.get("particles")
    # A few runs have too noisy a spread, so particles get their share of the whole pilot's ESS.
    whole = ess(draws, particles) if particles else None
    batches = 1
    while batches <= total:
        first = {
            name: values[: len(values) * batches // total]
            if particles
            else values[:, : values.shape[1] * batches // total]
            for name, values in draws.items()
        }
        size = whole * batches / total if particles else ess(first, particles)
        if size >= QUICK_ESS and is_right(problem, first, reference):
            return batches, size
        batches = math.ceil(1.1 * batches)
    return None


def whole_process(launcher, library, problem, reference):
    """Seconds from the interpreter's start to draws on disk, after an untimed run."""
    if library == "mizzle":
        launcher.run(library, problem)
        run = launcher.run(library, problem)
        result, draws = _judge(problem, run, reference)
        return result | {"value": run.seconds, "ess": ess(draws, run.notes["particles"])}
    for sizing in ({"fill": 0.3}, {"fill": 5}):
        pilot = launcher.run(library, problem, batches=PILOT_BATCHES, **sizing)
        if enough := _just_enough(problem, pilot, reference):
            run = launcher.run(library, problem, batches=enough[0])
            return _judge(problem, run, reference)[0] | {"value": run.seconds, "ess": enough[1]}
    if not is_right(problem, compared(pilot.draws, reference), reference):
        raise NoAnswerError("wrong")
    raise NoAnswerError("too slow")


def throughput(launcher, library, problem, reference):
    """ESS a second over a fit to `LONG_ESS`: warm-up counts, start-up and compiling do not."""
    if library == "mizzle":
        options = {"ess": LONG_ESS, "compile": True}
        run = launcher.run(library, problem, 15 * launcher.limit, rehearse=True, options=options)
    else:
        options = LONG_RUN_OPTIONS.get(library)
        run = launcher.run(library, problem, batches=PILOT_BATCHES, fill=2, options=options)
    result, draws = _judge(problem, run, reference)
    size = ess(draws, run.notes.get("particles"))
    if not size:
        raise NoAnswerError("wrong")
    sampling = run.notes.get("sampling", run.notes["fit"])
    seconds = run.notes["fit"] - sampling + sampling * LONG_ESS / size
    extrapolated = library != "mizzle" and size < LONG_ESS
    return result | {"value": LONG_ESS / seconds, "ess": size, "extrapolated": extrapolated}


def variational(launcher, library, problem, reference):
    """mizzle's seconds and errors; for Pyro, those of every snapshot."""
    if library == "mizzle":
        options = {"method": "svi", "guide": "full_rank"}
        run = launcher.run(library, problem, rehearse=True, options=options)
        return _judge(problem, run, reference)[0] | {"value": run.notes["fit"]}
    run = launcher.run(library, problem, options={"seconds": launcher.limit / 6})
    draws = compared(run.draws, reference)
    curve = [
        (seconds, *accuracy(problem, {k: v[index, None] for k, v in draws.items()}, reference))
        for index, seconds in enumerate(run.notes["clock"])
    ]
    return {"curve": curve}


def time_to_match(curve, errors):
    """The quickest snapshot as accurate as `errors`; failing that, the last, as a lower bound."""
    matches = [point for point in curve if np.all(np.array(point[1:]) <= np.add(errors, SVI_SLACK))]
    seconds, *reached = min(matches) if matches else curve[-1]
    return {"value": seconds, "errors": reached, "matched": bool(matches)}
