"""95% intervals on a speed and on a ratio of speeds. docs/reference/compare.md explains the method.

Errors are relative, so that they are errors of the logarithm and add in a ratio. Token counts are
fixed by the workload: only the times are noisy.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from corecli.results.curve import Curve, Floats, Mask, Steps

ERROR_RATE = 0.05
MIN_STEPS = 8
"""The fewest measured steps from which a single process gives an interval."""
MIN_SEQUENTIAL_REPEATS = 3
"""The first repeat after which a study that may stop at any time gives an interval."""

ASSUMED_DRIFT = 0.10
"""A single repeat cannot show how the machine and the process vary, so this much is allowed."""
ASSUMED_PROCESS_SPREAD = 0.02
"""The same, where taking turns by step has cancelled the machine's part."""

_DRIFT_BLOCKS = 5
_MAX_CORRELATION = 0.9
_MAX_FREEDOM = 1000.0
_SEQUENTIAL_SPENDING = 0.03
_NEIGHBOURS_INFLATION = 1.21
"""In A B B A, a repeat runs next to the same run's last one. Under AR(1) drift that raises the
variance of the mean difference by 1 + r(1 − r) / (1 + r²), which is at most this."""


@dataclass(frozen=True)
class Timings:
    """A run's measured steps, as columns."""

    repeat: Floats
    step: Floats
    seconds: Floats
    tokens: Floats
    span: Floats

    @classmethod
    def of(cls, steps: Steps) -> Self:
        curve = Curve.of(steps)
        usable = curve.measured & curve.flag("tokens")
        return cls(
            repeat=np.nan_to_num(curve["repeat"][usable], nan=1),
            step=curve["step"][usable],
            seconds=curve["seconds"][usable],
            tokens=curve["tokens"][usable],
            span=curve.spans[usable],
        )

    def __len__(self) -> int:
        return len(self.step)

    def only(self, chosen: Mask) -> Self:
        return type(self)(*(column[chosen] for column in vars(self).values()))

    def step_by_step(self) -> Self:
        """With a log's line, which holds the means of several steps, as one row for each."""
        counts = self.span.astype(np.int64)
        rows = np.repeat(np.arange(len(self)), counts)
        steps_back = np.cumsum(counts)[rows] - 1 - np.arange(len(rows))
        return type(self)(
            repeat=self.repeat[rows],
            step=self.step[rows] - steps_back,
            seconds=self.seconds[rows],
            tokens=self.tokens[rows],
            span=np.ones(len(rows)),
        )

    @property
    def speed(self) -> float:
        return float(self.tokens @ self.span / (self.seconds @ self.span))

    def repeat_errors(self) -> Floats:
        """By what share each repeat took longer than its tokens would at the run's speed."""
        if len(self) and self.repeat.min() == self.repeat.max():
            return np.zeros(1)  # Sorting a long log's steps would raise the peak memory.
        _, which = np.unique(self.repeat, return_inverse=True)
        seconds, tokens = (np.bincount(which, values) for values in (self.seconds, self.tokens))
        return _errors(np.asarray(seconds, np.float64), np.asarray(tokens, np.float64))

    def step_errors(self) -> Floats:
        return _errors(self.seconds, self.tokens)


@dataclass(frozen=True)
class Uncertainty:
    """The relative variance of a speed or a ratio, and how well that variance is itself known."""

    variance: float
    degrees_of_freedom: float
    processes: int


def speed_uncertainty(steps: Steps) -> Uncertainty | None:
    """From the spread between repeats, or within the only one. None with too few steps."""
    timings = Timings.of(steps)
    if len(timings) and len(errors := timings.repeat_errors()) > 1:
        return _between_processes(errors)
    return _within_process(timings.step_errors()) if len(timings) >= MIN_STEPS else None


def unpaired_uncertainty(timings: Timings) -> Uncertainty | None:
    """Of one run's speed, for a ratio with a run that was measured at another time.

    The machine may have drifted between the runs as far as it did within them. So a whole run
    counts as no surer than one of five consecutive blocks of its repeats: more repeats average
    the processes' own noise away, but not the drift.
    """
    if len(timings) and len(errors := timings.repeat_errors()) > 1:
        blocks = np.array_split(errors, min(len(errors), _DRIFT_BLOCKS))
        spread = float(np.var([block.mean() for block in blocks], ddof=1))
        return Uncertainty(spread, len(blocks) - 1, len(errors))
    if len(timings) < MIN_STEPS:
        return None
    return _with_assumed(_within_process(timings.step_errors()), ASSUMED_DRIFT**2)


def paired_uncertainty(first: Timings, second: Timings, by_step: bool) -> Uncertainty | None:
    """Of the ratio of two runs that took turns, over the same repeats.

    The machine's drift falls on both, and cancels in each repeat's difference. None for a single
    repeat whose steps were not paired one to one.
    """
    differences = second.repeat_errors() - first.repeat_errors()
    if len(differences) > 1:
        return _between_processes(differences, 1.0 if by_step else _NEIGHBOURS_INFLATION)
    if not by_step or len(first) < MIN_STEPS or not np.array_equal(first.step, second.step):
        return None
    within = _within_process(second.step_errors() - first.step_errors())
    return _with_assumed(within, 2 * ASSUMED_PROCESS_SPREAD**2)


def sequential_error_rate(repeats: int) -> float:
    """The error rate to spend on the look after this repeat.

    The chance that any look, from the third repeat on and without end, misses the true ratio then
    stays under ERROR_RATE. Neighbouring looks mostly err together, which is why the rates may add
    up to more; the constant is set by simulation, which the tests repeat.
    """
    return _SEQUENTIAL_SPENDING / repeats


def critical_value(degrees_of_freedom: float, error_rate: float) -> float:
    """Student's t, for a two-sided interval."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 1 - error_rate / 2))


def interval(
    estimate: float, *parts: Uncertainty, error_rate: float = ERROR_RATE
) -> tuple[float, float]:
    """The interval of an estimate with these independent errors, by Welch's degrees of freedom."""
    variance = sum(part.variance for part in parts)
    if variance == 0:
        return estimate, estimate
    freedom = 1 / sum((part.variance / variance) ** 2 / part.degrees_of_freedom for part in parts)
    # Welch's count is too high just when the smaller sample's spread comes out low by chance.
    freedom = min(freedom, len(parts) * min(part.degrees_of_freedom for part in parts))
    factor = math.exp(critical_value(freedom, error_rate) * math.sqrt(variance))
    return estimate / factor, estimate * factor


def _errors(seconds: Floats, tokens: Floats) -> Floats:
    errors: Floats = seconds / seconds.mean() - tokens / tokens.mean()
    return errors


def _between_processes(errors: Floats, inflation: float = 1.0) -> Uncertainty:
    """Processes are independent, so their spread holds all the noise, however steps correlate."""
    count = len(errors)
    return Uncertainty(inflation * float(errors.var(ddof=1)) / count, count - 1, count)


def _with_assumed(measured: Uncertainty, assumed_variance: float) -> Uncertainty:
    variance = measured.variance + assumed_variance
    measured_share = measured.variance / variance
    freedom = 1 / max(measured_share**2 / measured.degrees_of_freedom, 1 / _MAX_FREEDOM)
    return Uncertainty(variance, freedom, measured.processes)


def _within_process(noise: Floats) -> Uncertainty:
    """The mean's variance, from the slowest cosine components of the series.

    Slow components vary as the mean does even where neighbouring steps correlate, and each gives
    one degree of freedom. In a short series they still fall short of it, by a factor that an
    AR(1) fit supplies.
    """
    count = len(noise)
    components = min(max(3, count // 12), 30)
    if not noise.any():
        return Uncertainty(0.0, components, 1)
    frequencies = np.pi * np.arange(1, components + 1) / count
    middles = np.arange(count) + 0.5
    power = 2 * np.array([np.cos(each * middles) @ noise / count for each in frequencies]) ** 2
    lag_one = float(noise[1:] @ noise[:-1] / (noise @ noise))
    rho = min(max(lag_one, 0.0), _MAX_CORRELATION)
    shortfall = (1 + rho**2 - 2 * rho * np.cos(frequencies)) / (1 - rho) ** 2
    return Uncertainty(float(np.mean(power * shortfall)), components, 1)
