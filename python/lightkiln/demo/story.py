"""The whole story, from an empty folder to its page."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lightkiln.demo import flight, folder, modelling
from lightkiln.demo.page import page
from lightkiln.demo.pictures import data_uri
from lightkiln.demo.record import Record
from lightkiln.demo.scales import Scale
from lightkiln.devices import CPU, backends, device_name

_SMALL_QUALITY, _LARGE_QUALITY = 94, 85  # small frames are magnified, and their ringing with them


def tell(output: Path, device: int, scale: Scale, say: Callable[[str], object]) -> dict[str, Any]:
    """Write the page and the models to `output`, and return the page's figures. `say` is told of
    each step as it starts."""
    folder.claim(output)
    record = Record(device)
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, name) for name in (folder.TEXTURE, folder.CLOUD, folder.GRID)]
        say("textures: compressing glazed tiles")
        texture = modelling.compress_tiles(scale, record, files[0])
        say("spheres: tiling a kiln, and rendering views of it")
        cloud = modelling.tile_spheres(texture, scale, record, files[1])
        scene = modelling.photograph(cloud, scale, record)
        say("voxels: fitting a grid to the views")
        grid = modelling.fit_grid(scene, scale, record, files[2])
        models = {file.name: file.read_bytes() for file in files}
    say("upscaler and pixels: flying through the grid")
    frames = flight.fly(grid, scale, record)
    with ThreadPoolExecutor(backends().cpu_threads) as pool:
        film = list(pool.map(_jpegs, frames))
    summary = {
        "page": str(output / folder.PAGE),
        "device": device_name(device),
        "hardware": _hardware(device),
        "seconds": record.elapsed(),
        **record.figures,
        "timings": [each._asdict() for each in record.timings()],
    }
    folder.publish(output, page(record, film, summary), models)
    return summary


def _jpegs(frame: flight.Frame) -> tuple[str, str]:
    return data_uri(frame.small, _SMALL_QUALITY), data_uri(frame.large, _LARGE_QUALITY)


def _hardware(device: int) -> str:
    found = backends()
    if device != CPU:
        return found.gpus[device].name
    return f"{found.cpu_threads} CPU thread{'s' * (found.cpu_threads > 1)} ({found.cpu_level})"
