"""Looking inside a model: one recorded run, and what follows from it for batched runs."""

import inspect
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mizzle.errors import ModelError, SettingsError, choices
from mizzle.execution.batching import Executor, OneDraw, Rows, is_blow_up
from mizzle.execution.guard import Guard, users_line
from mizzle.execution.random import Key
from mizzle.execution.tensors import Value, as_tensor
from mizzle.program.labels import Subset
from mizzle.program.run import ANY_SITE, Context, Model, Run, require_model
from mizzle.program.site import Site, Statement

MAX_RESULT_BYTES = 8 * 2**30
_TRIES = 50
# Prior draws that are traced to find the sites in all branches of a model.
BRANCH_TRACES = 200
_COSTLY_BRANCH_TRACES = 8

logger = logging.getLogger(__name__)


def trace(
    model: Model, values: Mapping[str, Value] | None = None, *, seed: int | None = None
) -> dict[str, Site]:
    """Run `model` once, and return its sites in order, each with its value and log density.

    Sites that `values` does not name are drawn from their priors, by `seed`. Each has a `kind`
    (latent, observed, param, factor or deterministic), a `value`, `dims`, `units` and `log_prob`.
    """
    context = Context()
    given = {name: as_tensor(value, context.placement) for name, value in (values or {}).items()}
    generator = Key.from_seed(seed).generator(context.placement.device)
    sites = run_once(model, Run(context, generator, values=given, score=True))
    settable = [name for name, site in sites.items() if site.kind in ("latent", "param")]
    for name in given.keys() - set(settable):
        raise ModelError(f"The model has no unobserved site {name!r}. {choices(name, settable)}")
    return sites


def unwrap_builder(function: Model) -> Any:
    """What `function` returns, if it builds something; or `function`, if it is a model."""
    run = Run(stop_after=ANY_SITE)
    built = run.execute(function)
    return function if run.sites or built is None else built


def run_once(model: Model, run: Run) -> dict[str, Site]:
    require_model(model)
    try:
        with Guard(run.context.placement, lenient=True):
            run.execute(model)
    except TypeError:
        _require_no_arguments(model)
        raise
    return {
        name: replace(
            site,
            value=site.value.as_subclass(Tensor),
            log_prob=None if site.log_prob is None else site.log_prob.as_subclass(Tensor),
        )
        for name, site in run.sites.items()
    }


def _require_no_arguments(model: Model) -> None:
    try:
        inspect.signature(model).bind()
    except TypeError as error:
        raise ModelError(
            f"The model is run with no arguments, and is {error}. Bind them first, as in "
            "functools.partial(model, x)."
        ) from None
    except ValueError:
        pass  # It has no signature, or has been given too much, which its own error says.


def total(terms: Iterable[Tensor | None]) -> Tensor:
    """The sum of every entry of every term."""
    sums = [term.sum() if term.ndim else term for term in terms if term is not None]
    if len(sums) > 2:
        return torch.stack(sums).sum()
    return sum(sums[1:], sums[0]) if sums else as_tensor(0.0)


@dataclass(frozen=True)
class Program:
    """A model, its sites as one run saw them, and the executor that suits it."""

    model: Model
    context: Context
    sites: dict[str, Site]
    executor: Executor
    memory: int | None
    # Sites that only some branches of the model reach.
    optional: frozenset[str] = frozenset()
    jacobians: bool = True
    subset: Subset | None = None
    fill_gaps: bool = False

    @classmethod
    def inspect(cls, model: Model, context: Context, key: Key, memory: int | None) -> "Program":
        if memory is not None and not (isinstance(memory, int | float) and memory > 0):
            raise SettingsError(f"memory is a number of bytes, such as 2**30, not {memory!r}.")
        generator = key.child("inspect").generator(context.placement.device)
        sites = whole_run(model, context, generator)
        if not sites:
            raise ModelError("The model has no sites: it never calls mz.sample.")

        def replay(values: Rows) -> Rows:
            run = Run(context, generator, values=values, score=True)
            run.execute(model)
            return {"total": total(site.log_prob for site in run.sites.values())}

        example = {
            name: site.value.expand(2, *site.value.shape)
            for name, site in sites.items()
            if site.kind in ("latent", "param")
        }
        executor = Executor.plan(replay, example, context.placement, memory)
        if context.costly:
            # The simulator spreads the draws of a block over the workers itself.
            executor = replace(executor, cheap=False, block=max(executor.block, 256))
        else:
            executor = replace(executor, workers=context.workers)
        always, traces = set(sites), _COSTLY_BRANCH_TRACES if context.costly else BRANCH_TRACES
        for _ in range(traces if executor.mode == "single" else 0):
            seen = whole_run(model, context, generator)
            sites, always = (
                {**sites, **{n: s for n, s in seen.items() if n not in sites}},
                always & set(seen),
            )
        context.workers.share(model, context, sites)
        return cls(model, context, sites, executor, memory, frozenset(sites) - always)

    def plan(self, function: OneDraw, example: Rows) -> Executor:
        """An executor for another function of this model."""
        planned = Executor.plan(function, example, self.context.placement, self.memory)
        return replace(planned, workers=self.executor.workers)

    def names(self, *kinds: str) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind in kinds]

    @cached_property
    def _steady(self) -> bool:
        """Draws can leave torch only one at a time, or as the fixed values of a summed site."""
        latent = (self.sites[name].distribution for name in self.names("latent"))
        return self.executor.mode != "single" and not any(d and d.is_discrete for d in latent)

    def run(self, **options: Any) -> Run:
        """One run, with `options` as for `Run`. It has every latent site, whatever its branch."""
        if self.executor.mode == "single":
            # A model that branches may reach its sites in another order.
            options.pop("stop_after", None)
        options |= {"subset": self.subset, "fill_gaps": self.fill_gaps, "steady": self._steady}
        run = Run(self.context, **options)

        def complete() -> None:
            self.model()
            # A site that nothing reads follows the prior that it had elsewhere, which sums to one.
            for name in self.names("latent") if self.optional else ():
                site = self.sites[name]
                if name not in run.sites and site.distribution is not None:
                    run.sample(Statement(name, site.distribution, None, site.dims, site.units))
                    run.skipped.add(name)

        run.execute(complete)
        if not self.jacobians:
            run.log_jacobians.clear()
        return run

    def collect(
        self,
        names: list[str],
        run_row: Callable[[Rows], Run],
        inputs: Rows,
        count: int,
        field: str = "value",
    ) -> Rows:
        """A `field` of the sites `names`, from a run for each row; NaN where not reached."""
        self.require_room(names, count)

        def record(row: Rows) -> Rows:
            run = run_row(row)
            return {name: self.entry(run, name, field) for name in names}

        return self.executor.map(record, inputs, count) if names else {}

    def entry(self, run: Run, name: str, field: str = "value") -> Tensor:
        if name in run.sites and name not in run.skipped:
            value: Tensor = getattr(run.sites[name], field)
            return as_tensor(value, self.context.placement) if name in self.optional else value
        shape = getattr(self.sites[name], field).shape
        return torch.full(shape, math.nan, **self.context.placement.options)

    def warn_if_slow(self, executor: Executor | None = None) -> None:
        if obstacle := (executor or self.executor).obstacle:
            logger.warning("The model runs one draw at a time, which is slow: %s", obstacle)

    def room(self, names: Iterable[str]) -> int:
        """How many draws of the sites `names` a result can hold."""
        return MAX_RESULT_BYTES // max(sum(self.sites[name].value.nbytes for name in names), 1)

    def require_room(self, names: list[str], draws: int) -> None:
        if draws > self.room(names):
            largest = max(names, key=lambda name: self.sites[name].value.nbytes)
            raise SettingsError(
                f"{draws:,} draws would pass the limit of {MAX_RESULT_BYTES // 2**30} GiB for a "
                f"result: at most {self.room(names):,} fit. Ask for fewer, or record less of "
                f"{largest!r}, which has shape {tuple(self.sites[largest].value.shape)}."
            )


@torch.no_grad()
def whole_run(model: Model, context: Context, generator: torch.Generator) -> dict[str, Site]:
    """The sites of a run from the prior, passing over draws for which the model blows up."""
    for _ in range(_TRIES):
        try:
            return run_once(model, Run(context, generator, score=True))
        except Exception as error:
            if not is_blow_up(error):
                raise
            last = error
    raise ModelError(
        f"The model failed for all of {_TRIES} draws from its prior, last at "
        f"{users_line(last)}: {last}"
    ) from last
