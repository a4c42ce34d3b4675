"""`lightkiln upscaler`"""

import json
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import typer
from numpy.typing import NDArray

from lightkiln import upscaler
from lightkiln.arguments import LARGEST
from lightkiln.cli import drawing
from lightkiln.cli.common import AsJson, Device, load_quietly, parse_numbers, print_json, resolve
from lightkiln.cli.fitting import print_summary
from lightkiln.cli.upscaler_training import train
from lightkiln.files import check_writable
from lightkiln.images import write_image
from lightkiln.metrics import psnr
from lightkiln.upscaler import FrameFolder
from lightkiln.upscaler.display import tone_map
from lightkiln.upscaler.frame import LARGEST_RATIO
from lightkiln.upscaler.listing import find_entry
from lightkiln.upscaler.manifest import NAME, fields_for
from lightkiln.upscaler.sequence import PLANES

app = typer.Typer(help="Temporal upscaling of rendered frames.")
app.command()(train)

Folder = Annotated[Path, typer.Argument(help=f"It holds color/, depth/, motion/ and {NAME}.")]
_Read = TypeVar("_Read")
_CHECKED_PAIRS = 8


@app.command()
def run(
    folder: Folder,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write frames to.")],
    scale: Annotated[
        float | None, typer.Option(help="From 1 to 3. By default the folder's output size, or 2.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="In place of --scale.")] = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="In place of the built-in weights.")
    ] = None,
    file_format: Annotated[
        Literal["exr", "png"] | None,
        typer.Option("--format", case_sensitive=False, help="By default exr, or png for LDR."),
    ] = None,
    exposure: Annotated[
        str | None, typer.Option(metavar="auto|N", help=f"For HDR, in place of that in {NAME}.")
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Upscale a folder of frames."""
    device, frames = resolve(device), load_quietly(FrameFolder, folder)
    output_size, chosen = _output_size(frames, scale, size), _parse_exposure(exposure, frames.ldr)
    file_format = file_format or ("png" if frames.ldr else "exr")
    files = [output / f"{number:04}.{file_format}" for number in frames.numbers]
    _check_output(output, files, frames)
    upscale = upscaler.Upscaler(
        frames.render_size, output_size, frames.ldr, frames.reversed_depth, device, weights=weights
    )
    for index in _counted(len(frames), "checking", logged=False):
        _quietly(frames.__getitem__, index)
    output.mkdir(parents=True, exist_ok=True)
    for file in files:
        check_writable(file)

    began, scores = time.perf_counter(), []
    integers = np.uint16 if frames.color_dtype == np.uint16 else np.uint8
    for index in _counted(len(frames), "upscaling"):
        frame = _quietly(frames.__getitem__, index)
        gain = None if frames.ldr else chosen or frame.exposure
        result = upscale(*frame[:3], jitter=frame.jitter, exposure=gain, reset=frame.reset)
        truth = frame.truth if frames.output_size == output_size else None
        if file_format == "png" or truth is not None:
            factor = upscaler.auto_exposure(frame.color)[0] if isinstance(gain, str) else gain
            shown = _displayed(result, factor)
        if file_format == "png":
            result = np.rint(shown * np.iinfo(integers).max).astype(integers)
        write_image(files[index], result)
        if truth is not None:
            error = np.square(shown[..., :3] - _displayed(truth, factor)).mean(dtype=np.float64)
            scores.append({"psnr": psnr(float(error))})

    summary = {
        "folder": str(output),
        "frames": len(files),
        "output_size": output_size,
        "device": device,
        "seconds": time.perf_counter() - began,
        "files": list(map(str, files)),
        **drawing.summarize_scores(scores),
    }
    line = "{folder}: {frames} frames of {output_size[0]}x{output_size[1]}, "
    line += "in {seconds:.1f} s on {device}" + ("; {psnr:.2f} dB" if scores else "")
    print_summary(summary, line, as_json)


@app.command()
def check(folder: Folder, as_json: AsJson = False) -> None:
    """Rank the signs and units that a folder's motion and jitter may have."""
    frames = load_quietly(FrameFolder, folder)
    followers = np.flatnonzero(~frames.manifest.reset[1:]) + 1
    if not len(followers):
        raise ValueError(f"cannot check {folder}: it takes two frames with no reset between them")
    spread = followers[:: math.ceil(len(followers) / _CHECKED_PAIRS)]
    indices = np.union1d(spread - 1, spread).tolist()
    ranking = upscaler.rank_conventions(
        [_quietly(frames.color, index) for index in indices],
        [_quietly(frames.stored_motion, index) for index in indices],
        frames.manifest.jitter[indices],
        resets=np.isin(indices, spread, invert=True),
    )
    declared = frames.manifest.convention
    agrees = declared in ranking.plausible and not ranking.misfit
    # What the frames leave open stays as it is declared.
    advised = min(ranking.plausible, key=declared.differences)
    if as_json:
        rows = [
            fields_for(each.convention) | {"error": each.error, "plausible": each.plausible}
            for each in ranking.candidates
        ]
        verdict = {"agrees": agrees, "write": None if ranking.misfit else fields_for(advised)}
        doubts = {"undecided": ranking.undecided, "misfit": ranking.misfit}
        print_json(verdict | doubts | {"ranking": rows})
    elif ranking.misfit:
        print(ranking, f'A factor can go in {NAME}, as "motion": {{"scale": ...}}.', sep="\n")
    elif agrees:
        print(ranking, f"Nothing in the frames contradicts {NAME}.", sep="\n")
    else:
        fields = json.dumps(fields_for(advised))[1:-1]
        print(ranking, f"The frames contradict {NAME}. Write in it:", fields, sep="\n")


def _output_size(frames: FrameFolder, scale: float | None, size: str | None) -> tuple[int, int]:
    if scale is None:
        width, height = frames.render_size
        return drawing.parse_size(size) or frames.output_size or (2 * width, 2 * height)
    if size is not None:
        raise ValueError("--scale and --size cannot go together")
    if not 1 <= scale <= LARGEST_RATIO:
        raise ValueError(f"--scale must be from 1 to {LARGEST_RATIO}, got {scale:g}")
    return round(scale * frames.render_size[0]), round(scale * frames.render_size[1])


def _parse_exposure(option: str | None, ldr: bool) -> float | Literal["auto"] | None:
    if option is None:
        return None
    if ldr:
        raise ValueError("--exposure is for HDR frames, and these are display-referred")
    if option.lower() == "auto":
        return "auto"
    values = parse_numbers(option)
    if len(values) != 1 or not 1 / LARGEST <= values[0] <= LARGEST:
        raise ValueError(f"--exposure must be auto or a positive number, got {option!r}")
    return values[0]


def _check_output(output: Path, files: list[Path], frames: FrameFolder) -> None:
    drawing.check_folder(output)
    place = output.resolve()
    inputs = [file for plane in frames.files.values() for file in plane]
    if (
        (place.parent == frames.path.resolve() and place.name.lower() in PLANES)
        or place in {file.parent.resolve() for file in inputs}
        or {file.resolve() for file in inputs} & {place / file.name for file in files}
    ):
        raise ValueError(f"cannot write to {output}: it is where the input is read from")
    if place.name.lower() in PLANES[:-1] and place.is_dir() and find_entry(place.parent, NAME):
        raise ValueError(f"cannot write to {output}: it holds the input of another sequence")


def _quietly(read: Callable[[int], _Read], index: int) -> _Read:
    return load_quietly(lambda _: read(index), Path())


def _counted(count: int, title: str, *, logged: bool = True) -> Iterator[int]:
    """range(count), with a bar on a terminal, or else a line for each tenth if `logged`."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    if console.is_terminal:
        yield from track(range(count), title, console=console, auto_refresh=False, transient=True)
        return
    for index in range(count):
        yield index
        if logged and 10 * index // count < 10 * (index + 1) // count:
            console.print(f"{title}: frame {index + 1} of {count}")


def _displayed(image: NDArray[Any], exposure: float | None) -> NDArray[np.float32]:
    """From 0 to 1. Without an exposure the image is display-referred already."""
    shown: NDArray[np.float32] = np.nan_to_num(image.astype(np.float32)).clip(0, 1)
    if exposure is not None:
        shown[..., :3] = tone_map(image[..., :3], exposure)
    return shown
