"""What the story leaves for its page."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln.tensors import BYTE, upload


class Timing(NamedTuple):
    family: str
    step: str
    calls: int
    seconds: float  # of all the calls
    median_seconds: float


class Record:
    """Figures by family, ready for JSON; pictures by name, uint8 or from 0 to 1; and times."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.figures: dict[str, dict[str, Any]] = {}
        self.pictures: dict[str, NDArray[Any]] = {}
        self._start = time.perf_counter()
        self._laps: dict[tuple[str, str], list[float]] = {}
        self._fence = upload(np.zeros(1, BYTE), device)

    @contextmanager
    def timing(self, family: str, step: str) -> Iterator[None]:
        """Time the block, from an idle device until it is idle again."""
        start = self.elapsed()
        yield
        self._laps.setdefault((family, step), []).append(self.elapsed() - start)

    def elapsed(self) -> float:
        """Seconds since the start, once the device has done all that it was given."""
        self._fence.numpy()  # reading any array waits for its whole GPU
        return time.perf_counter() - self._start

    def timings(self) -> list[Timing]:
        return [
            Timing(*name, len(laps), sum(laps), statistics.median(laps))
            for name, laps in self._laps.items()
        ]
