"""`lightkiln bench` and `lightkiln compare`"""

import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from lightkiln import backends
from lightkiln.bench import FAMILIES, originals
from lightkiln.bench.results import Family, Figure
from lightkiln.cli.common import AsJson, Device, print_json, print_table, resolve

FamilyName = Annotated[
    str | None, typer.Argument(help=f"One of {', '.join(FAMILIES)}; by default all.")
]
Originals = Annotated[
    bool,
    typer.Option("--originals", help="Run svox2 and PyTorch3D's Pulsar beside ours, if installed."),
]
Growth = Annotated[
    bool, typer.Option("--growth", help="Measure time and memory at ten times the usual size.")
]


def _growth(family: str | None, device: str) -> Iterator[Figure]:
    if not find_spec("torch"):
        raise RuntimeError("--growth needs PyTorch: pip install 'lightkiln[torch]'")
    from lightkiln.bench import growth

    return growth.figures(family, device)


def _families(name: str | None, beside: bool, device: str) -> list[Family]:
    if name is not None and name not in FAMILIES:
        raise ValueError(f"there is no family {name!r}; the families are {', '.join(FAMILIES)}")
    if beside:
        return originals.installed(name, device)
    return list(FAMILIES.values()) if name is None else [FAMILIES[name]]


def _describe(device: str) -> str:
    if device == "cpu":
        return device
    return next(gpu.name for gpu in backends().gpus if gpu.device == device)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def bench(
    family: FamilyName = None,
    device: Device = None,
    beside: Originals = False,
    as_json: AsJson = False,
    growth: Growth = False,
) -> None:
    """Measure speed and quality beside the original's figure and the hardware's floor.

    Real workloads are read from the folder that LIGHTKILN_DATA names.
    """
    device, data = resolve(device), Path(os.environ.get("LIGHTKILN_DATA", "../shared"))
    if growth and beside:
        raise ValueError("--growth measures lightkiln alone; leave out --originals")
    sources = [chosen.figures(device, data) for chosen in _families(family, beside, device)]
    figures = []
    for figure in _growth(family, device) if growth else chain(*sources):
        print(f"measured {figure.id}", file=sys.stderr)
        figures.append(figure)
    if as_json:
        result = {"device": _describe(device), "figures": {row.id: row.value for row in figures}}
        if beside:
            result["originals"] = {row.id: row.original for row in figures}
        print_json(result)
        return
    recorded = "The originals ran here. Any floors" if beside else "Originals and floors"
    print(f"On {_describe(device)}. {recorded} are those of an H100 80GB HBM3.")
    print_table(
        ("figure", "value", "original", "ratio", "floor", ""),
        (
            (
                row.id,
                _number(row.value),
                _number(row.original),
                f"{row.ratio:.1f}x" if row.ratio else "",
                _number(row.floor),
                row.note,
            )
            for row in figures
        ),
    )


def compare(
    family: FamilyName = None,
    device: Device = None,
    beside: Originals = False,
    as_json: AsJson = False,
) -> None:
    """Measure each kernel's error against its reference, or its original. Fails if too large."""
    device = resolve(device)
    found = [
        row for chosen in _families(family, beside, device) for row in chosen.deviations(device)
    ]
    found.sort(key=lambda row: row.kernel)
    if as_json:
        rows = [asdict(row) | {"passed": row.passed} for row in found]
        print_json({"device": _describe(device), "deviations": rows})
    else:
        print_table(
            ("kernel", "case", "error", "tolerance", "measure", ""),
            (
                (
                    row.kernel,
                    row.case,
                    f"{row.error:.1e}",
                    f"{row.tolerance:.1e}",
                    row.measure,
                    "ok" if row.passed else "FAILED",
                )
                for row in found
            ),
        )
    if failed := sum(not row.passed for row in found):
        raise RuntimeError(f"{failed} of {len(found)} comparisons failed on {device}")
