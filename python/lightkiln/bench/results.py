"""What benchmarks and comparisons report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Figure:
    id: str  # "family.name_unit"
    value: float
    original: float | None = None  # the rival's on the same workload: recorded on an H100, or run
    floor: float | None = None  # the least that an H100 could take
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """How many times as fast as the original, for times."""
        timed = self.id.endswith(("_ms", "_s"))
        return self.original / self.value if timed and self.original else None


@dataclass(frozen=True)
class Deviation:
    kernel: str
    case: str
    error: float
    tolerance: float
    measure: str  # what `error` is

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # False for NaN


@dataclass(frozen=True)
class Family:
    figures: Callable[[str, Path], Iterator[Figure]]  # (device, data folder)
    deviations: Callable[[str], Iterator[Deviation]]  # (device)


def relative_error(result: NDArray[Any], expected: NDArray[Any]) -> float:
    """‖result − expected‖ / ‖expected‖, or the first alone where the second is 0."""
    difference = np.linalg.norm(result.astype(np.float64) - expected)
    return float(difference / (np.linalg.norm(expected.astype(np.float64)) or 1))
