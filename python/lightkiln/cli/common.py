"""Options and output that all commands share."""

import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from lightkiln.devices import device_name, device_number

Device = Annotated[
    str | None,
    typer.Option("--device", help="cpu, cuda or cuda:N. By default the GPU if there is one."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_Loaded = TypeVar("_Loaded")


def resolve(device: str | None) -> str:
    return device_name(device_number(device))


def parse_numbers(option: str) -> list[float]:
    """Those between the commas, or none if any is not a number."""
    try:
        return [float(part) for part in option.split(",")]
    except ValueError:
        return []


def parse_integers(option: str, name: str, example: str) -> tuple[Any, ...]:
    """As many as `example` has."""
    values = parse_numbers(option)
    if len(values) != len(example.split(",")) or not all(value.is_integer() for value in values):
        raise ValueError(f"{name} must be like {example}, got {option!r}")
    return tuple(map(int, values))


def parse_color(option: str) -> list[float]:
    values = parse_numbers(option)
    if len(values) != 3 or not all(0 <= value <= 1 for value in values):
        raise ValueError(f"--background must be like 1,0.5,0, each from 0 to 1, got {option!r}")
    return values


def load_quietly(load: Callable[[Path], _Loaded], path: Path) -> _Loaded:
    """libpng prints its complaints, with no file name, besides the error that we raise."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as silence, warnings.catch_warnings(record=True) as notices:
            os.dup2(silence.fileno(), 2)
            loaded = load(path)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    for notice in notices:
        warnings.warn(notice.message, stacklevel=1)
    return loaded


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(_finite(result), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no infinity, which is the PSNR of an exact result; it becomes null."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns that are never wrapped or cut, so that logs can be searched."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
