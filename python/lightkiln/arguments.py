"""Checks of the plain numbers that functions take."""

import math
from numbers import Integral
from typing import Any

LARGEST = 1e30  # leaves room below float32's largest value


def number(value: Any, name: str, least: float = -LARGEST, most: float = LARGEST) -> float:
    """`value` as a float, if it lies in that range."""
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not least <= float(value) <= most:
        raise ValueError(f"{name} must be from {least:g} to {most:g}, got {value}")
    return float(value)


def integer(value: Any, name: str, least: int, most: int = 2**63) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= int(value) <= most:
        limit = f"at least {least}" if most == 2**63 else f"from {least} to {most}"
        raise ValueError(f"{name} must be {limit}, got {value}")
    return int(value)


def numbers(
    values: Any, name: str, count: int, least: float = -LARGEST, most: float = LARGEST
) -> tuple[float, ...]:
    if not hasattr(values, "__len__") or len(values) != count:
        raise ValueError(f"{name} must be {count} numbers, got {values!r}")
    return tuple(number(value, name, least, most) for value in values)
