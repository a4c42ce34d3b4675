"""Checks of the plain numbers that functions take."""

import math
from numbers import Integral
from typing import Any

LARGEST = 1e30  # leaves room below float32's largest value


def number(value: Any, name: str, least: float = -LARGEST, most: float = LARGEST) -> float:
    """`value` as a float, if it lies in that range."""
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"{name} must be a number, got {value!r}")
    value = value.item() if hasattr(value, "item") else value
    if not least <= float(value) <= most:
        unbounded = most == LARGEST and not math.isfinite(value)
        limit = "finite" if unbounded else f"from {least:g} to {most:g}"
        raise ValueError(f"{name} must be {limit}, got {value}")
    return float(value)


def integer(value: Any, name: str, least: int, most: int = 2**63) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= int(value) <= most:
        limit = (
            f"at least {least}"
            if int(value) < least and most == 2**63
            else f"from {least} to {most}"
        )
        raise ValueError(f"{name} must be {limit}, got {value}")
    return int(value)


def numbers(
    values: Any, name: str, count: int, least: float = -LARGEST, most: float = LARGEST
) -> tuple[float, ...]:
    if not _has_length(values, count):
        raise ValueError(f"{name} must be {count} numbers, got {values!r}")
    return tuple(number(value, name, least, most) for value in values)


def image_size(value: Any, name: str, least: int, most: int) -> tuple[int, int]:
    if not _has_length(value, 2):
        raise ValueError(f"{name} must be (width, height), got {value!r}")
    return integer(value[0], name, least, most), integer(value[1], name, least, most)


def _has_length(values: Any, count: int) -> bool:
    return hasattr(values, "__len__") and getattr(values, "ndim", 1) != 0 and len(values) == count
