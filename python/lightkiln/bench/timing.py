"""Stopwatches, and the ceilings behind the hardware floors."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

from lightkiln import _native
from lightkiln.bench.results import Figure
from lightkiln.devices import CPU, device_number

# Measured on an H100 80GB HBM3 with a large float16 matrix product and a large copy.
H100_FLOPS, H100_BYTES_PER_SECOND = 798e12, 3.0e12


def floor_seconds(flops: float, bytes_moved: float) -> float:
    return max(flops / H100_FLOPS, bytes_moved / H100_BYTES_PER_SECOND)


def milliseconds_of(call: Callable[[], object], count: int, device: str) -> list[float]:
    """Of each of `count` calls: on a GPU between CUDA events, and on the CPU by the clock."""
    number = device_number(device)
    if number != CPU:
        return [float(each) for each in _native.time_on_gpu(call, count, number)]
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return times


def median_milliseconds(call: Callable[[], object], device: str) -> float:
    """On a GPU, of 51 calls after 20 to warm up. On the CPU, of 5 after one."""
    warm_ups, count = (1, 5) if device_number(device) == CPU else (20, 51)
    return statistics.median(milliseconds_of(call, warm_ups + count, device)[warm_ups:])


def thread_scaling(measure: Callable[[], float]) -> float:
    """How many times as long `measure` says the work takes on one thread as on two."""
    level, _, threads = _native.cpu_state()
    times = []
    try:
        for count in (1, 2):
            _native.configure_cpu(level, count)
            times.append(measure())
    finally:
        _native.configure_cpu(level, threads)
    return times[0] / times[1]


def cpu_figures(
    name: str, call: Callable[[], object], twin_milliseconds: float, note: str
) -> Iterator[Figure]:
    """A call's time on the CPU, its lead over its twin, and its gain from a second thread."""
    measure = partial(median_milliseconds, call, "cpu")
    milliseconds = measure()
    yield Figure(f"{name}_ms", milliseconds, note=note)
    yield Figure(f"{name}_ratio", twin_milliseconds / milliseconds, note="over NumPy")
    yield Figure(f"{name}_scaling", thread_scaling(measure), note="one thread to two")
