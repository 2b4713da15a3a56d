"""Time stepping for spectral models: Adams-Bashforth, with the damping integrated exactly."""

import abc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from mizzle.dynamics.base import Dynamics, NoiseSource, State
from mizzle.execution.tensors import Value

# What third-order Adams-Bashforth bears in a step: radians of oscillation, and e-foldings of decay.
_STABLE_PHASE, _STABLE_DECAY = 0.72, 6 / 11
_ADAMS_BASHFORTH = (23 / 12, -16 / 12, 5 / 12)
# Any more damping in one step only makes denormal numbers, which are slow.
_MOST_DAMPING = 15.0
# A thread's share of a block of states. Its work arrays are some 15 times larger.
_BLOCK_BYTES, _LEAST_BLOCK = 2**19, 8


class SpectralDynamics(Dynamics):
    """d(spectrum)/dt = tendency - damping * spectrum, for a spectrum of each variable.

    Third-order Adams-Bashforth takes one tendency a step. Runge-Kutta of the same order takes the
    first two steps of a run, which have no past. Both carry the damping as an integrating factor,
    so it never limits the step. Spectra are real tensors, with real and imaginary parts on an axis.
    """

    takes_batches = True
    # Whether to damp each step's result, as a filter does. That is only first order in the damping.
    damps_after_steps = False

    @abc.abstractmethod
    def analyse(self, state: State) -> State:
        """The spectrum of each variable."""

    @abc.abstractmethod
    def synthesise(self, spectra: State) -> State:
        """The variables on the grid."""

    @abc.abstractmethod
    def coefficients(self, params: State) -> State:
        """What `tendency` needs of the parameters, worked out once for a run."""

    @abc.abstractmethod
    def damping(self, params: State) -> State:
        """The rate at which each entry of each spectrum decays."""

    @abc.abstractmethod
    def tendency(self, spectra: State, coefficients: State) -> State:
        """The rate of change of each spectrum, apart from its damping."""

    def constrain(self, spectra: State) -> State:
        """The spectra after a step, put back within their bounds."""
        return spectra

    def states(
        self,
        state: Mapping[str, Value],
        params: Mapping[str, Value],
        times: Sequence[float],
        noise: NoiseSource = None,
    ) -> Iterator[State]:
        """On the CPU, a large batch goes from time to time in blocks that fit the cache."""
        start, values = self._tensors(state), self.complete(params)
        batch, first = self.batch_shape(start, values), next(iter(start.values()))
        state_bytes = first.itemsize * sum(math.prod(self.shape(name)) for name in start)
        rows = max(_LEAST_BLOCK, _BLOCK_BYTES * torch.get_num_threads() // state_bytes)
        count = round(math.prod(batch) / rows)
        if count < 2 or first.device.type != "cpu" or self.noisy:
            return super().states(start, values, times, noise)

        def blocks(tensor: Tensor, shape: tuple[int, ...] = ()) -> Sequence[Tensor]:
            if tensor.ndim == len(shape):
                return [tensor] * count
            return tensor.expand(*batch, *shape).reshape(-1, *shape).tensor_split(count)

        starts = {
            n: blocks(v.expand(*batch, *self.shape(n)), self.shape(n)) for n, v in start.items()
        }
        settings = {name: blocks(value) for name, value in values.items()}
        runs = [
            Dynamics.states(self, _entries(starts, index), _entries(settings, index), times)
            for index in range(count)
        ]
        return (
            {name: torch.cat([part[name] for part in parts]).unflatten(0, batch) for name in start}
            for parts in zip(*runs, strict=True)
        )

    def step(self, state: State, params: State, time: float, dt: float) -> State:
        return self.unpack(self.march(self.pack(state, params, dt), params, time, dt), params)

    def pack(self, state: State, params: State, dt: float) -> State:
        packed = _labelled("now", self.analyse(state))
        packed |= _labelled("coefficient", self.coefficients(params))
        for name, rate in self.damping(params).items():
            decay = torch.exp(-(rate * dt).clamp(max=_MOST_DAMPING))
            packed[f"decay:{name}"] = decay
            for age, weight in enumerate(_ADAMS_BASHFORTH):
                steps = 1 if self.damps_after_steps else age + 1
                packed[f"weight{age}:{name}"] = weight * dt * decay**steps
            packed[f"past1:{name}"] = packed[f"past2:{name}"] = decay.new_zeros(0)
        return packed

    def march(self, packed: State, params: State, time: float, dt: float) -> State:
        spectra: State = _part("now", packed)
        coefficients = _part("coefficient", packed)
        slopes = self.tendency(spectra, coefficients)
        if all(past.numel() for past in _part("past2", packed).values()):
            spectra = {name: _adams_bashforth(packed, name, slopes[name]) for name in spectra}
        else:
            spectra = _runge_kutta(
                spectra,
                slopes,
                lambda stage: self.tendency(stage, coefficients),
                _part("decay", packed),
                dt,
            )
        return {
            **packed,
            **_labelled("now", self.constrain(spectra)),
            **_labelled("past1", slopes),
            **_labelled("past2", _part("past1", packed)),
        }

    def unpack(self, packed: State, params: State) -> State:
        return self.synthesise(_part("now", packed))


def longest_step(
    frequencies: Mapping[str, float], decay_rates: Mapping[str, float]
) -> tuple[float, str] | None:
    """The longest stable step, and its main cause, for the named processes of a tendency."""
    demands = {cause: frequency / _STABLE_PHASE for cause, frequency in frequencies.items()}
    demands |= {cause: rate / _STABLE_DECAY for cause, rate in decay_rates.items()}
    total = sum(demands.values())
    return (1 / total, max(demands, key=demands.__getitem__)) if total > 0 else None


def _adams_bashforth(packed: State, name: str, slope: Tensor) -> Tensor:
    total = packed[f"decay:{name}"] * packed[f"now:{name}"]
    for age, past in enumerate((slope, packed[f"past1:{name}"], packed[f"past2:{name}"])):
        total = torch.addcmul(total, packed[f"weight{age}:{name}"], past)
    return total


def _runge_kutta(
    spectra: State, first: State, tendency: Callable[[State], State], decay: State, dt: float
) -> State:
    """Heun's third-order method. Its stages only go forward, so the damping is never undone."""
    third = {name: factor ** (1 / 3) for name, factor in decay.items()}
    second = tendency({n: third[n] * spectra[n].add(first[n], alpha=dt / 3) for n in spectra})
    last = tendency(
        {n: third[n] * (third[n] * spectra[n]).add(second[n], alpha=2 * dt / 3) for n in spectra}
    )
    return {
        n: torch.addcmul(
            decay[n] * spectra[n].add(first[n], alpha=dt / 4), 0.75 * dt * third[n], last[n]
        )
        for n in spectra
    }


def _entries(blocks: Mapping[str, Sequence[Tensor]], index: int) -> State:
    return {name: tensors[index] for name, tensors in blocks.items()}


def _labelled(label: str, tensors: State) -> dict[str, Tensor]:
    return {f"{label}:{name}": tensor for name, tensor in tensors.items()}


def _part(label: str, packed: State) -> dict[str, Tensor]:
    start = f"{label}:"
    return {key[len(start) :]: tensor for key, tensor in packed.items() if key.startswith(start)}
