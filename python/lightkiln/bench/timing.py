"""Stopwatches, and the ceilings behind the hardware floors."""

import statistics
import time
from collections.abc import Callable

from lightkiln import _native
from lightkiln.devices import CPU, device_number

# Measured on an H100 80GB HBM3 with a large float16 matrix product and a large copy.
H100_FLOPS, H100_BYTES_PER_SECOND = 798e12, 3.0e12


def floor_seconds(flops: float, bytes_moved: float) -> float:
    return max(flops / H100_FLOPS, bytes_moved / H100_BYTES_PER_SECOND)


def median_milliseconds(call: Callable[[], object], device: str) -> float:
    """On a GPU, between CUDA events around each of 51 calls, after 20 to warm up.
    On the CPU, by the clock over 5 calls, after one."""
    number = device_number(device)
    if number != CPU:
        return float(statistics.median(_native.time_on_gpu(call, 71, number)[20:]))
    times = []
    for _ in range(6):
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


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
