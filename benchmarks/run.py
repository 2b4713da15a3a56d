"""Time mizzle beside its peers, check every answer, and print Markdown tables.

Run it in mizzle's environment, on an idle machine, after benchmarks/environments.py.
"""

import argparse
import json
import sys

import measures
import tables
from launcher import MODULES, Launcher, NoAnswerError
from problems import MODELS

SAMPLERS = [library for library in MODULES if library not in ("mizzle", "pyro")]
NEAR_GAUSSIAN = ["arma-arma11", "gp_pois_regr-gp_regr", "low_dim_gauss_mix"]
STEPPED = [
    "arma-arma11",
    "hudson_lynx_hare-lotka_volterra",
    "one_comp_mm_elim_abs",
    *tables.PHYSICS,
]
# These sample over ten times more slowly than the fastest peer, and would take most of the run.
HOPELESS = {
    "nutpie-numba": STEPPED,
    "blackjax-smc": ["gp_pois_regr-gp_pois_regr", "low_dim_gauss_mix", "lorenz96"],
    "nutpie-jax": ["gp_pois_regr-gp_pois_regr"],
}
TABLES = {
    "process": (measures.whole_process, tables.whole_process, list(MODELS)),
    "throughput": (measures.throughput, tables.throughput, list(MODELS)),
    "svi": (measures.variational, tables.variational, NEAR_GAUSSIAN),
}


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    add("--problems", nargs="+", default=[""], metavar="PART", help="parts of problems' names")
    add("--peers", nargs="+", choices=SAMPLERS, default=SAMPLERS, help="svi always uses Pyro")
    add("--limit", type=float, default=60, help="seconds allowed a process (default 60)")
    add("--hopeless", action="store_true", help="also run peers where they are far the slowest")
    add("--seed", type=int, default=0)
    add("--reuse", action="store_true", help="reuse saved peer results, and time only the rest")
    options = parser.parse_args()
    for part in options.problems:
        if not any(part in name for name in MODELS):
            parser.error(f"no problem's name contains {part!r}; they are {', '.join(MODELS)}")
    if options.limit <= 0 or options.seed < 0:
        parser.error("--limit must be positive, and --seed cannot be negative")
    return options


def measure(launcher, table, library, problem, options):
    """One result. Those of peers are saved for `--reuse`, unless the run crashed."""
    if problem in HOPELESS.get(library, ()) and not options.hopeless:
        return {"missing": "skipped"}
    path = launcher.cache / "results.json"
    saved = json.loads(path.read_text()) if path.exists() else {}
    key = f"{table} {problem} {library} {launcher.seed}"
    if options.reuse and key in saved:
        return saved[key]
    reference = measures.reference_for(launcher, problem)
    try:
        result = TABLES[table][0](launcher, library, problem, reference)
    except NoAnswerError as error:
        result = {"missing": str(error)}
    print(key, {k: v for k, v in result.items() if k != "curve"}, file=sys.stderr)
    if library != "mizzle" and result.get("missing") != "failed":
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(saved | {key: result}))
        draft.replace(path)
    return result


def main():
    options = parse()
    launcher = Launcher(options.seed, options.limit)
    for table in options.tables:
        _, render, problems = TABLES[table]
        libraries = ["mizzle", *(["pyro"] if table == "svi" else options.peers)]
        results = {
            problem: {
                library: measure(launcher, table, library, problem, options)
                for library in libraries
            }
            for problem in problems
            if any(part in problem for part in options.problems)
        }
        if results:
            render(results)


if __name__ == "__main__":
    main()
