"""New models from old ones: with sites observed, or with other priors."""

import difflib
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pandas as pd
import xarray as xr
from torch import Tensor

from mizzle.dist.base import Distribution, require_distribution
from mizzle.errors import ModelError, choices, listing
from mizzle.execution.batching import is_blow_up
from mizzle.execution.guard import Guard
from mizzle.execution.random import Key
from mizzle.execution.tensors import Value, as_tensor
from mizzle.io.names import find_name
from mizzle.program.run import CURRENT_RUN, Context, Run, require_model
from mizzle.program.site import Statement
from mizzle.program.tracing import BRANCH_TRACES

logger = logging.getLogger(__name__)


class _Handled:
    """A model whose `sample` statements pass through `change` before they take effect."""

    def __init__(self, model: Any, replacements: Mapping[Any, Any]) -> None:
        # Under this name, `inspect` finds the model's arguments.
        self.__wrapped__ = model
        self.replacements = dict(replacements)
        self._checked = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = CURRENT_RUN.get()
        if run is None:
            return Run().execute(lambda: self(*args, **kwargs))
        seen: list[str] = []
        result = self._call(run, seen, args, kwargs)
        if twice := [n for n in self.replacements if not self._checked and seen.count(n) > 1]:
            raise ModelError(
                f"The data's {twice[0]!r} fits two sites whose names differ only in case. Give "
                "mz.condition a dictionary from each observed site to its variable."
            )
        if not self._checked and not self.replacements.keys() <= set(seen):
            self._check_names(run, seen, args, kwargs)
        return result

    def _call(self, run: Run, seen: list[str], args: Any, kwargs: Any) -> Any:
        def handler(statement: Statement) -> None:
            seen.append(statement.name)
            if statement.name in self.replacements:
                self.change(statement, self.replacements[statement.name])
            elif name := self.other_spelling(statement.name):
                self.change(statement, self.replacements[name])
                seen.append(name)

        run.handlers.append(handler)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            run.handlers.pop()

    def _check_names(self, run: Run, seen: list[str], args: Any, kwargs: Any) -> None:
        """A name that this run did not meet may belong to another branch of the model."""
        generator = Key(0).generator(run.context.placement.device)
        for _ in range(BRANCH_TRACES):
            other = Run(Context(run.context.placement), generator)
            try:
                with Guard(run.context.placement, lenient=True) as guard:
                    other.execute(partial(self._call, other, seen, args, kwargs))
            except Exception as error:
                if is_blow_up(error):
                    continue
                raise
            if not guard.branched or self.replacements.keys() <= set(seen):
                break
        if unused := [name for name in self.replacements if name not in seen]:
            self.report_unused(unused, list(dict.fromkeys(seen)))
        self._checked = True

    def other_spelling(self, site: str) -> str | None:
        return None

    def change(self, statement: Statement, replacement: Any) -> None:
        raise NotImplementedError

    def report_unused(self, unused: list[str], sites: list[str]) -> None:
        raise ModelError(f"The model samples no site {unused[0]!r}. {choices(unused[0], sites)}")


class _Conditioned(_Handled):
    def change(self, statement: Statement, replacement: Value) -> None:
        statement.obs = replacement


class _ConditionedOnDataset(_Conditioned):
    """A file holds more than a model needs, so only a likely misspelling is an error."""

    def other_spelling(self, site: str) -> str | None:
        """Tables often come in capitals. But T and t are seldom one quantity."""
        return find_name(site, self.replacements) if len(site) > 1 else None

    def report_unused(self, unused: list[str], sites: list[str]) -> None:
        if len(unused) == len(self.replacements):
            raise ModelError(
                f"None of the data's variables ({listing(unused)}) is a site of the model "
                f"({listing(sites)}). Rename the variable that was observed."
            )
        unmatched = {site.lower(): site for site in sites if site not in self.replacements}
        for name in unused:
            for near in difflib.get_close_matches(name.lower(), unmatched, n=1, cutoff=0.85):
                raise ModelError(
                    f"The data's variable {name!r} is not a site, but {unmatched[near]!r} is. "
                    "Rename it if they are the same, and drop it from the data if not."
                )
        logger.warning("The model has no site for these variables: %s.", listing(unused))


class _WithPriors(_Handled):
    def change(self, statement: Statement, replacement: Distribution) -> None:
        shape = statement.distribution.batch_shape if statement.dims is None else ()

        def repeat(parameter: Value, event_dim: int) -> Tensor:
            tensor = as_tensor(parameter)
            return tensor.expand(*shape, *tensor.shape) if tensor.ndim == event_dim else tensor

        statement.distribution = replacement.map_parameters(repeat) if shape else replacement


def condition(
    model: Callable[..., Any], data: Mapping[str, Value] | xr.Dataset | pd.DataFrame
) -> Callable[..., Any]:
    """`model` with the sites that `data` names observed at the values there.

    Each key of a mapping must be a site. A Dataset or a DataFrame may hold other variables too.
    The new model takes the same arguments as the old.
    """
    require_model(model)
    if isinstance(data, xr.Dataset | pd.DataFrame):
        return _ConditionedOnDataset(model, {str(name): data[name] for name in data})
    if not isinstance(data, Mapping):
        raise ModelError(
            "condition takes a Dataset or a mapping from site name to value, as in "
            f"{{'position': 30.0}}, not a {type(data).__name__}."
        )
    return _Conditioned(model, data)


def with_priors(
    model: Callable[..., Any], priors: Mapping[str, Distribution]
) -> Callable[..., Any]:
    """`model` with other distributions at the sites that `priors` names.

    A site keeps its shape, dims and units, so one scalar prior can serve a whole array.
    """
    require_model(model)
    for name, prior in priors.items():
        require_distribution(prior, f"The prior of {name!r}")
    return _WithPriors(model, priors)
