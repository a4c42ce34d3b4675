"""`lightkiln demo`"""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from lightkiln.cli.common import AsJson, Device, print_json, print_table
from lightkiln.demo import scales
from lightkiln.demo.page import duration
from lightkiln.demo.story import tell
from lightkiln.devices import CPU, device_number


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")] = Path(
        "lightkiln-demo"
    ),
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Run all five families on a generated scene, and write a page of pictures and timings."""
    number = device_number(device)
    scale = scales.ON_CPU if number == CPU else scales.ON_GPU
    summary = tell(output, number, scale, partial(print, file=sys.stderr))
    if as_json:
        print_json(summary)
        return
    rows = [
        (each["family"], each["step"], str(each["calls"]), duration(each["median_seconds"]))
        for each in summary["timings"]
    ]
    print_table(("family", "step", "calls", "median"), rows)
    print(f"{duration(summary['seconds'])} on {summary['hardware']}. Open {summary['page']}")
