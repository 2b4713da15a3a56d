"""Results as Markdown tables. A ratio above 1 means that mizzle is faster."""

from math import inf
from statistics import geometric_mean

from harness import figure, print_header, print_row
from measures import LONG_ESS, QUICK_ESS, SVI_SLACK, time_to_match

PHYSICS = ("energy_balance", "lorenz96")
WRONG = "Wrong: a mean is off by over 0.15 reference deviations, or a deviation by over 15%."
SKIPPED = "Skipped: known to be far slower than the fastest peer. `--hopeless` runs these too."


def _cell(result):
    if "missing" in result:
        return result["missing"]
    mark = "*" if result.get("extrapolated") else ""
    return figure(result["value"]) + mark + ("" if result["right"] else " (wrong)")


def _print(title, header, rows, ratios, notes):
    print(f"## {title}\n")
    print_header(*header)
    for row in rows:
        print_row(*row)
    groups = {"posteriordb": [p for p in ratios if p not in PHYSICS], "all": list(ratios)}
    if groups["posteriordb"] == groups["all"]:
        del groups["posteriordb"]
    means = []
    for label, problems in groups.items():
        if known := [ratios[problem] for problem in problems if ratios[problem]]:
            count = f"{len(known)} of {len(problems)} problems"
            means.append(f"- Geometric mean ratio, {label} ({count}): {geometric_mean(known):.2f}")
    print("", *means, *(f"- {note}" for note in notes), "", sep="\n", flush=True)


def _race(title, results, ratio_to, notes):
    rows, ratios = [], {}
    for problem, found in results.items():
        ours, peers = found["mizzle"], {k: v for k, v in found.items() if k != "mizzle"}
        against = {
            peer: ratio_to(ours["value"], result["value"])
            for peer, result in peers.items()
            if ours.get("right") and result.get("right")
        }
        fastest = min(against, key=against.get, default=None)
        ratios[problem] = against.get(fastest)
        used = f"{ours['method']}, {ours['ess']:,.0f}" if "ess" in ours else "-"
        verdict = [fastest, f"{ratios[problem]:.2f}"] if fastest else ["-", "-"]
        rows.append([problem, _cell(ours), used, *map(_cell, peers.values()), *verdict])
    header = ["Problem", "mizzle", "Its method, ESS", *peers, "Fastest peer", "Ratio"]
    _print(title, header, rows, ratios, [WRONG, SKIPPED, *notes])


def whole_process(results):
    title = f"Seconds for the whole process, to ESS {QUICK_ESS:,}"
    notes = ["Ratio: the seconds of the fastest right peer over mizzle's."]
    if short := [p for p, found in results.items() if found["mizzle"].get("ess", inf) < QUICK_ESS]:
        notes.append(
            f"mizzle's measured ESS fell short, which flatters it, on: {', '.join(short)}."
        )
    _race(title, results, lambda ours, theirs: theirs / ours, notes)


def throughput(results):
    title = f"ESS a second to ESS {LONG_ESS:,}, without start-up and compiling"
    notes = [
        "Ratio: mizzle's rate over that of the fastest right peer. Warm-up counts for all.",
        "A star marks a shorter run, whose rate after warm-up was extrapolated.",
    ]
    _race(title, results, lambda ours, theirs: ours / theirs, notes)


def variational(results):
    rows, ratios = [], {}
    for problem, found in results.items():
        ours, theirs = found["mizzle"], found["pyro"]
        ratios[problem] = None
        if "missing" in ours or "missing" in theirs:
            cells = [_cell(ours), "-", theirs.get("missing", "-"), "-", "-"]
        else:
            theirs = time_to_match(theirs["curve"], ours["errors"])
            bound = "" if theirs["matched"] else "over "
            ratio = theirs["value"] / ours["value"]
            ratios[problem] = ratio if ours["right"] else None
            errors = ["{:.3f}, {:.1%}".format(*result["errors"]) for result in (ours, theirs)]
            seconds = bound + figure(theirs["value"])
            cells = [_cell(ours), errors[0], seconds, errors[1], f"{bound}{ratio:.1f}"]
        rows.append([problem, *cells])
    header = ["Problem", "mizzle", "Its errors", "Pyro", "Its errors", "Ratio"]
    notes = [
        WRONG,
        f"Errors are the worst in a mean and in a deviation. Pyro's may be {SVI_SLACK} larger.",
        "Over: Pyro had not reached that accuracy, so the ratio and its mean are lower bounds.",
    ]
    _print("Seconds for full-rank SVI of equal accuracy", header, rows, ratios, notes)
