"""How every contender is timed, whatever its framework."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from benchmarks import data
from benchmarks.cases import Case, Encoder

# How often a program runs under the profiler.
PROFILED_RUNS = 3

_SAMPLES = 5
_SAMPLE_SECONDS = 0.04
# One call that takes so long is sample enough.
_SLOW_SECONDS = 0.3
# A GPU at its power limit slows as it heats, so every contender starts from rest.
_REST_SECONDS = 0.5


class Sample(NamedTuple):
    """What a contender's outputs are judged by.

    Attributes:
      arrays: Some rows of each output, the same ones for every contender.
      masks: Names the masks that its dropout drew. Only samples with the same have like values.
      inconsistency: By how much the outputs miss identities that hold under any mask.
    """

    arrays: dict[str, np.ndarray]
    masks: str | None = None
    inconsistency: float | None = None

    @classmethod
    def of(cls, outputs: Mapping[str, np.ndarray]) -> "Sample":
        rows = {name: x[data.spread(len(x))] if x.ndim > 1 else x for name, x in outputs.items()}
        return cls({name: x.astype(np.float32).ravel() for name, x in rows.items()})


@dataclass
class Result:
    """One contender's run of one case.

    Attributes:
      name: The contender.
      microseconds: The time of one call.
      sample: Part of its outputs.
      error: Why there is no time.
      details: Further figures, for the report.
      dtype: That of its operands, which bounds how well it can agree with others.
    """

    name: str
    microseconds: float | None = None
    sample: Sample | None = None
    error: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    dtype: str = "bfloat16"

    @classmethod
    def failure(cls, name: str, error: BaseException) -> "Result":
        return cls(name, error=f"{type(error).__name__}: {' '.join(str(error).split())}")


def distance(found: np.ndarray, wanted: np.ndarray) -> float:
    """The norm of the difference, relative to that of `wanted`."""
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def input_sets(case: Case) -> int:
    """An op's program calls it on this many copies of its inputs, so that it finds none in L2."""
    return 1 if isinstance(case, Encoder) else 8


def wall_microseconds(
    call: Callable[[], Any], wait: Callable[[Any], Any], patience: float = 1
) -> float:
    """The sustained time of `call`, which may return before `wait` finds its work done.

    `patience` scales the length of a sample, and its square that of the rest before.
    """

    def seconds_each(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) / calls

    time.sleep(patience**2 * _REST_SECONDS)
    if seconds_each(2) > patience * _SLOW_SECONDS:
        return 1e6 * seconds_each(1)
    calls = min(max(round(patience * _SAMPLE_SECONDS / seconds_each(2)), 3), 100)
    return 1e6 * statistics.median(seconds_each(calls) for _ in range(_SAMPLES))
