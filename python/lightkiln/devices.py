"""What this build can run on, and how devices are named."""

import os
import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

from lightkiln import _native

CPU = -1  # as a device number; GPUs count from 0
CPU_LEVELS = ("baseline", "x86-64-v3", "x86-64-v4")

CudaStatus = Literal[
    "ready",
    "built without CUDA",
    "no driver",
    "old driver",
    "no GPU",
    "no code for this card",
    "failed",
]

# cudaError_t values
_STUB_DRIVER, _INSUFFICIENT_DRIVER, _NO_DEVICE = 34, 35, 100
_NO_CODE = (98, 200, 209)
_PTX_TOO_NEW = 222


@dataclass(frozen=True)
class Gpu:
    device: str  # "cuda:N"
    name: str
    capability: tuple[int, int]
    memory_bytes: int
    status: CudaStatus
    detail: str  # what to do about it, unless ready


@dataclass(frozen=True)
class Backends:
    cpu_level: str
    cpu_threads: int
    cuda: CudaStatus  # "ready" if any GPU is
    cuda_detail: str
    cuda_archs: tuple[str, ...]  # what the extension was compiled for
    cuda_runtime: str | None
    cuda_driver: str | None  # the newest CUDA version that the driver supports
    gpus: tuple[Gpu, ...]


def backends() -> Backends:
    """Report the CPU's instruction set and threads, and each GPU or why there is none."""
    runtime, driver, count, _, _ = _native.cuda_state()
    gpus = tuple(_gpu(number) for number in range(count))
    status, detail = _driver_status()
    if gpus and all(gpu.status != "ready" for gpu in gpus):
        status, detail = gpus[0].status, gpus[0].detail
    level, _, threads = _native.cpu_state()
    return Backends(
        cpu_level=CPU_LEVELS[level],
        cpu_threads=threads,
        cuda=status,
        cuda_detail=detail,
        cuda_archs=tuple(_native.CUDA_ARCHS.split()),
        cuda_runtime=_version(runtime),
        cuda_driver=_version(driver),
        gpus=gpus,
    )


def device_number(device: object) -> int:
    """Resolve "cpu", "cuda", "cuda:N" or a `torch.device`. None is the GPU if one is usable."""
    if device is None:
        usable = _driver_status()[0] == "ready" and _gpu(_native.current_gpu()).status == "ready"
        return _native.current_gpu() if usable else CPU
    match = re.fullmatch(r"cpu(?::0)?|cuda(?::([0-9]+))?", str(device).lower())
    if not match:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    if match[0].startswith("cpu"):
        return CPU
    status, detail = _driver_status()
    if status == "ready":
        number = int(match[1]) if match[1] else _native.current_gpu()
        if number >= (count := _native.cuda_state()[2]):
            raise ValueError(f"device {device} does not exist: the last GPU is cuda:{count - 1}")
        gpu = _gpu(number)
        if gpu.status == "ready":
            return number
        status, detail = gpu.status, gpu.detail
    raise RuntimeError(f"device {device} cannot be used: {status}; {detail}")


def device_name(number: int) -> str:
    return "cpu" if number == CPU else f"cuda:{number}"


def _version(number: int) -> str | None:
    return f"{number // 1000}.{number % 1000 // 10}" if number else None


def _driver_status() -> tuple[CudaStatus, str]:
    runtime, driver, count, error, text = _native.cuda_state()
    if not runtime:
        return "built without CUDA", "install again with nvcc on PATH"
    if not driver or error == _STUB_DRIVER:
        return "no driver", "NVIDIA's driver (libcuda.so.1) was not found"
    if error == _INSUFFICIENT_DRIVER:
        return "old driver", (
            f"it supports CUDA {_version(driver)} and this build needs {runtime // 1000}.0: "
            "update it, or install again with an older nvcc"
        )
    if error == _NO_DEVICE or (not error and not count):
        return "no GPU", "the driver shows none; check CUDA_VISIBLE_DEVICES"
    return ("failed", text) if error else ("ready", "")


_describe_gpu = cache(_native.describe_gpu)


def _gpu(number: int) -> Gpu:
    name, (major, minor), memory, error, text = _describe_gpu(number)
    status: CudaStatus = "ready"
    detail = ""
    if error in _NO_CODE:
        status = "no code for this card"
        arch = "90a" if (major, minor) == (9, 0) else f"{major}{minor}"
        cure = (
            f"install again with LIGHTKILN_CUDA_ARCHS={arch}"
            if major >= 8
            else "sm_80 is the least"
        )
        detail = f"{name} is sm_{major}{minor} and this build has {_native.CUDA_ARCHS}: {cure}"
    elif error == _PTX_TOO_NEW:
        status, detail = "old driver", f"it cannot compile this build's PTX for {name}: update it"
    elif error:
        status, detail = "failed", text
        _describe_gpu.cache_clear()  # a card that is full or busy may recover
    return Gpu(device_name(number), name, (major, minor), memory, status, detail)


def _configure_cpu() -> None:
    best = _native.cpu_state()[1]
    offered = CPU_LEVELS[: best + 1]
    level = os.environ.get("LIGHTKILN_CPU", "").strip().lower() or offered[-1]
    level = f"x86-64-{level}" if level in ("v3", "v4") else level
    if level not in offered:
        raise ValueError(f"LIGHTKILN_CPU must be one of {offered} on this CPU, got {level!r}")
    threads = os.environ.get("LIGHTKILN_NUM_THREADS", "").strip() or str(
        len(os.sched_getaffinity(0))
    )
    if not threads.isdecimal() or int(threads) < 1:
        raise ValueError(f"LIGHTKILN_NUM_THREADS must be a positive integer, got {threads!r}")
    _native.configure_cpu(offered.index(level), min(int(threads), _native.MAX_THREADS))


_configure_cpu()
