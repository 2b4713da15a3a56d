"""Distributions of counts and categories, with torch's names and arguments."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint
from torch.nn.functional import logsigmoid

from mizzle.dist.base import Distribution, exactly_one
from mizzle.dist.noise import Noise
from mizzle.execution.tensors import Value


class _Trials(Distribution):
    """Built on trials that succeed with `probs`, or with log odds `logits`.

    torch clamps probabilities away from 0 and 1, which makes impossible events merely unlikely.
    Here they score minus infinity.
    """

    def __init__(self, probs: Value | None, logits: Value | None, **others: Value) -> None:
        exactly_one(type(self).__name__, probs=probs, logits=logits)
        super().__init__(probs=probs, logits=logits, **others)

    @property
    def probs(self) -> Tensor:
        given = self.parameters
        return given["probs"] if "probs" in given else given["logits"].sigmoid()  # type: ignore[no-any-return]

    def _log_sequence(self, successes: Tensor, failures: Tensor) -> Tensor:
        if "probs" in self.parameters:
            return torch.xlogy(successes, self.probs) + torch.special.xlog1py(failures, -self.probs)  # type: ignore[no-any-return]
        largest = torch.finfo(successes.dtype).max
        logits = self.logits.clamp(-largest, largest)
        return successes * logsigmoid(logits) + failures * logsigmoid(-logits)


class Bernoulli(_Trials):
    """1 with chance `probs`, or with log odds `logits`, and otherwise 0."""

    def __init__(self, probs: Value | None = None, logits: Value | None = None) -> None:
        super().__init__(probs, logits)

    def _draw(self, noise: Noise) -> Tensor:
        return (noise.uniform() < self.probs).to(self.probs.dtype)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._log_sequence(value, 1 - value)


class Binomial(_Trials):
    """The successes in `total_count` trials, each with chance `probs` or log odds `logits`."""

    def __init__(
        self, total_count: Value = 1, probs: Value | None = None, logits: Value | None = None
    ) -> None:
        super().__init__(probs, logits, total_count=total_count)

    def _draw(self, noise: Noise) -> Tensor:
        return noise.binomial(self.total_count, self.probs)

    def _log_prob(self, value: Tensor) -> Tensor:
        failures = self.total_count - value
        orders = torch.lgamma(self.total_count + 1) - (value + 1).lgamma() - (failures + 1).lgamma()
        return self._log_sequence(value, failures).add(orders)


class Geometric(_Trials):
    """The failures before the first success, which has chance `probs` or log odds `logits`."""

    def __init__(self, probs: Value | None = None, logits: Value | None = None) -> None:
        super().__init__(probs, logits)

    def _draw(self, noise: Noise) -> Tensor:
        return torch.floor(-noise.exponential() / torch.log1p(-self.probs)).detach()

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._log_sequence(torch.ones_like(value), value)


class NegativeBinomial(_Trials):
    """The successes, each with chance `probs` or log odds `logits`, before `total_count` failures.

    The mean is `total_count * exp(logits)`. SciPy's `nbinom` takes 1 - `probs`.
    """

    def __init__(
        self, total_count: Value, probs: Value | None = None, logits: Value | None = None
    ) -> None:
        super().__init__(probs, logits, total_count=total_count)

    def _draw(self, noise: Noise) -> Tensor:
        return noise.poisson(noise.gamma(self.total_count) * self.probs / (1 - self.probs))

    def _log_prob(self, value: Tensor) -> Tensor:
        failures = self.total_count
        orders = torch.lgamma(failures + value) - failures.lgamma() - (value + 1).lgamma()
        return self._log_sequence(value, failures).add(orders)


class Poisson(Distribution):
    """A count of independent events, with mean `rate`."""

    def __init__(self, rate: Value) -> None:
        super().__init__(rate=rate)

    def _draw(self, noise: Noise) -> Tensor:
        return noise.poisson(self.rate)


class _Categories(Distribution):
    """Built on a choice along the last axis of `probs` or `logits`, which need not sum to one."""

    def __init__(self, probs: Value | None, logits: Value | None) -> None:
        exactly_one(type(self).__name__, probs=probs, logits=logits)
        super().__init__(probs=probs, logits=logits)

    @cached_property
    def logits(self) -> Tensor:
        if "logits" in self.parameters:
            return torch.log_softmax(self.parameters["logits"], -1)
        probs = self.parameters["probs"]
        # The inner `where` keeps the gradient finite at a probability of zero.
        logs = torch.where(probs == 0, -math.inf, torch.where(probs == 0, 1.0, probs).log())
        return logs - torch.log(probs.sum(-1, keepdim=True))

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    def parameter_checks(self) -> Iterator[tuple[str, Tensor]]:
        yield next(iter(self.parameters)), ~self.logits.isnan().any(-1)


class Categorical(_Categories):
    """An index from 0, as an integer tensor, by the weights `probs` or their logs `logits`.

    The weights lie along the last axis, and need not sum to one.
    """

    def __init__(self, probs: Value | None = None, logits: Value | None = None) -> None:
        super().__init__(probs, logits)

    @property
    def support(self) -> Constraint:
        return constraints.integer_interval(0, self.logits.shape[-1] - 1)

    def _draw(self, noise: Noise) -> Tensor:
        waiting = Noise((*noise.shape, self.logits.shape[-1]), noise.generator).exponential()
        return (self.logits - waiting.log()).argmax(-1)

    def as_drawn(self, value: Tensor) -> Tensor:
        return value.long()

    def _log_prob(self, value: Tensor) -> Tensor:
        index = value.long().clamp(0, self.logits.shape[-1] - 1)
        index, logits = torch.broadcast_tensors(index[..., None], self.logits)
        return torch.gather(logits, -1, index[..., :1])[..., 0]


class Multinomial(_Categories):
    """How `total_count` choices fall among categories with weights `probs`, or their logs `logits`.

    It must be observed.
    """

    event_dim = 1

    def __init__(
        self, total_count: int = 1, probs: Value | None = None, logits: Value | None = None
    ) -> None:
        super().__init__(probs, logits)
        self.total_count = total_count

    @cached_property
    def _torch(self) -> torch.distributions.Multinomial:
        return torch.distributions.Multinomial(self.total_count, self.probs, validate_args=False)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return tuple(self.logits.shape[-1:])

    @property
    def support(self) -> Constraint:
        return constraints.independent(constraints.nonnegative_integer, 1)

    def _draw(self, noise: Noise) -> Tensor:
        each = Noise(noise.shape[:-1], noise.generator)
        shares = self.probs / self.probs.flip(-1).cumsum(-1).flip(-1)
        left = self.probs.new_full((), self.total_count)
        counts = []
        for share in shares.unbind(-1):
            counts.append(each.binomial(left, share))
            left = left - counts[-1]
        return torch.stack(counts, -1)

    def _log_prob(self, value: Tensor) -> Tensor:
        terms = value * torch.where(value == 0, 0.0, self.logits) - (value + 1).lgamma()
        log_prob = terms.sum(-1) + math.lgamma(self.total_count + 1)
        return torch.where(value.sum(-1) == self.total_count, log_prob, -math.inf)


class OneHotCategorical(Multinomial):
    """A Multinomial of one choice, by `probs` or `logits`. It must be observed."""

    def __init__(self, probs: Value | None = None, logits: Value | None = None) -> None:
        super().__init__(1, probs, logits)
