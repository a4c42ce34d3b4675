"""One frame's planes and numbers, checked and laid out for the kernels."""

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lightkiln import _native
from lightkiln.arguments import image_size, integer, number, numbers
from lightkiln.devices import CPU
from lightkiln.tensors import Tensor, device_of, require_tensor

Pair: TypeAlias = tuple[float, float]

PADDING, SLOTS, CHANNELS, NOISE_FRAMES = 32, 32, 64, 8
LARGEST_RATIO = 3
_LARGEST_OUTPUT = 2**20
_LARGEST_GAIN = 1000  # keeps the motion change within float16


class Settings(NamedTuple):
    """What stays the same from frame to frame."""

    output_size: tuple[int, int]
    motion_scale: tuple[float, ...]
    motion_offset: tuple[float, ...]
    change_scale: float
    change_gain: float
    reversed_depth: bool
    ldr: bool


class Scalars(NamedTuple):
    """What changes. Each is a value on the host, or a tensor on the GPU."""

    jitter: Any
    previous_jitter: Any
    exposure: Any
    previous_exposure: Any
    reset: Any
    frame: Any


def render_size(color: Tensor, operation: str) -> tuple[int, int]:
    """(width, height), or an empty size if the kernel will refuse `color` and say why."""
    require_tensor(color, f"{operation}: color")
    shape = tuple(color.shape)
    usable = len(shape) == 3 and shape[2] == 4
    if usable and max(shape) > _native.MAX_RENDER_SIDE:
        raise ValueError(
            f"{operation}: color must have sides of at most {_native.MAX_RENDER_SIDE}, "
            f"got {shape[1]} x {shape[0]}"
        )
    return (shape[1], shape[0]) if usable else (0, 0)


def ratio_fits(size: tuple[int, int], output_size: tuple[int, int]) -> bool:
    """A third may be rounded down, as engines do that."""
    pairs = zip(size, output_size, strict=True)
    return all(output // LARGEST_RATIO <= render <= output for render, output in pairs)


def check_ratio(size: tuple[int, int], output_size: tuple[int, int]) -> None:
    if not ratio_fits(size, output_size):
        raise ValueError(
            f"the output must be 1 to {LARGEST_RATIO} times the render size along each axis, "
            f"got {spelled(size)} to {spelled(output_size)}"
        )


def spelled(size: tuple[int, int]) -> str:
    return f"{size[0]}x{size[1]}"


def padded(side: int) -> int:
    return (side + PADDING - 1) // PADDING * PADDING


def checked_settings(
    size: tuple[int, int],
    output_size: tuple[int, int],
    motion_scale: Pair | float | None,
    motion_offset: Pair,
    change_scale: float,
    change_gain: float,
    reversed_depth: bool,
    ldr: bool,
) -> Settings:
    width, height = image_size(output_size, "output_size", 1, _LARGEST_OUTPUT)
    if motion_scale is None:
        motion_scale = width / max(size[0], 1), height / max(size[1], 1)
    return Settings(
        (width, height),
        _per_axis(motion_scale, "motion_scale"),
        _per_axis(motion_offset, "motion_offset"),
        number(change_scale, "change_scale"),
        number(change_gain, "change_gain", -_LARGEST_GAIN, _LARGEST_GAIN),
        bool(reversed_depth),
        bool(ldr),
    )


def split_scalars(scalars: Scalars) -> tuple[Scalars, Scalars]:
    """The tensors on a GPU, with None for the rest; and the rest, checked, with zeros for those."""
    if scalars.previous_exposure is None:
        scalars = scalars._replace(previous_exposure=scalars.exposure)
    tensors, values = [], []
    for name, given, (check, zero) in zip(Scalars._fields, scalars, _CHECKS, strict=True):
        on_gpu = hasattr(given, "__dlpack_device__") and device_of(given, name) != CPU
        tensors.append(given if on_gpu else None)
        values.append(zero if on_gpu else check(_plain(given), name))
    return Scalars(*tensors), Scalars(*values)


def _plain(value: Any) -> Any:
    """Python's own number or list for an array on the host."""
    if not hasattr(value, "shape"):
        return value
    flat = (value if hasattr(value, "tolist") else np.asarray(value)).reshape(-1).tolist()
    return flat[0] if len(flat) == 1 else flat


def _per_axis(value: Any, name: str) -> tuple[float, ...]:
    value = _plain(value)
    return numbers([value] * 2 if isinstance(value, Real) else value, name, 2)


def _jitter(value: Any, name: str) -> tuple[float, ...]:
    return numbers(value, name, 2)


def _exposure(value: Any, name: str) -> float:
    return number(value, name, 0)


def _reset(value: Any, name: str) -> bool:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _frame(value: Any, name: str) -> int:
    return integer(value, name, -(2**63)) % NOISE_FRAMES


_CHECKS: tuple[tuple[Callable[[Any, str], Any], Any], ...] = (
    (_jitter, (0, 0)),
    (_jitter, (0, 0)),
    (_exposure, 0),
    (_exposure, 0),
    (_reset, False),
    (_frame, 0),
)
