"""The most memory that a call holds."""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lightkiln import _native
from lightkiln.devices import CPU, device_number

_POLL_SECONDS = 2e-4


def _in_use(device: int) -> int:
    if device != CPU:
        return _native.gpu_memory_in_use(device)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def peak_bytes(call: Callable[[], object], device: str) -> int:
    """The rise in what a GPU has in use, or in the process's resident memory. A thread watches,
    which slows the call, so time it apart."""
    number, done = device_number(device), threading.Event()

    def watch() -> int:
        most = 0
        while not done.wait(_POLL_SECONDS):
            most = max(most, _in_use(number))
        return max(most, _in_use(number))

    if number == CPU:
        ctypes.CDLL(None).malloc_trim(0)  # or the call reuses what was freed, unseen
    idle = _in_use(number)
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(watch)
        try:
            call()
        finally:
            done.set()
    return peak.result() - idle
