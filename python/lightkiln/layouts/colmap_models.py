"""COLMAP's models, read from files or found from photos by colmap_worker.py."""

import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from lightkiln import _native
from lightkiln.camera import Camera
from lightkiln.layouts.calibration import lens_of
from lightkiln.layouts.capture import Shot, blaming
from lightkiln.layouts.finder import Finder
from lightkiln.scene import Points

_COUNT_BYTES = 8  # a binary file starts with its number of records


class Model(NamedTuple):
    source: Path
    images: list[dict[str, Any]]  # as the worker exports them, by name
    points: Points | None

    def shots(self, folder: Path, masks: Path, finder: Finder) -> list[Shot]:
        """With the images in `folder`, and any masks in `masks`."""
        shots = []
        for image in self.images:
            origin = f"{self.source}: image {image['name']!r}"
            with blaming(origin):
                file, mask = finder.image(folder, image["name"]), finder.mask(masks, image["name"])
                shots.append(Shot(file, _camera(image), origin, False, mask, finder.copies(file)))
        return shots


def read_model(folder: Path, files: dict[str, Path], suffix: str) -> Model:
    """`files` are by the names that COLMAP expects. The points may be absent."""
    _require_pycolmap(f"cannot load {folder}: reading a COLMAP model")
    with TemporaryDirectory(prefix="lightkiln-") as scratch, blaming(folder):
        (staged := Path(scratch, "model")).mkdir()
        for name, file in files.items():
            if not file.is_file():
                raise ValueError(f"{file.name} is not a file")
            if suffix == ".txt":
                # COLMAP drops a last image whose empty line of points was trimmed away.
                (staged / name).write_text(file.read_text("utf-8-sig") + "\n\n", "utf-8")
            elif file.stat().st_size < _COUNT_BYTES:
                raise ValueError(f"the COLMAP model is truncated or damaged ({name} ends early)")
            else:
                (staged / name).symlink_to(file.absolute())
        if (name := f"points3D{suffix}") not in files:
            (staged / name).write_bytes(bytes(_COUNT_BYTES if suffix == ".bin" else 0))
        return _run(folder, Path(scratch), "the COLMAP model is truncated or damaged", task="read")


def find_model(folder: Path, photos: Sequence[Path]) -> Model:
    """The largest that structure from motion finds, which may be empty. `folder` is only read."""
    _require_pycolmap(f"cannot load {folder}: finding the poses of photos")
    with TemporaryDirectory(prefix="lightkiln-") as scratch, blaming(folder):
        return _run(
            folder,
            Path(scratch),
            "COLMAP failed",
            task="pose",
            folder=str(folder.absolute()),
            names=[photo.name for photo in photos],
            threads=_native.cpu_state()[2],
        )


def _require_pycolmap(purpose: str) -> None:
    if find_spec("pycolmap") is None:
        raise ModuleNotFoundError(
            f"{purpose} needs pycolmap; pip install 'lightkiln[colmap]'", name="pycolmap"
        )


def _run(source: Path, scratch: Path, failure: str, **job: object) -> Model:
    (scratch / "job.json").write_text(json.dumps(job))
    worker = Path(__file__).with_name("colmap_worker.py")
    # -P keeps this folder's modules from hiding others of their names.
    command = [sys.executable, "-P", str(worker), str(scratch)]
    quiet = subprocess.DEVNULL
    if status := subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet).returncode:
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        if (report := scratch / "error.txt").exists():
            cause = " ".join(report.read_text("utf-8").split())[:300]
        raise ValueError(f"{failure} ({cause})")
    images = json.loads((scratch / "model.json").read_text())
    with np.load(scratch / "points.npz") as cloud:
        positions, colors = cloud["positions"], cloud["colors"]
    kept = np.isfinite(positions).all(axis=1)
    points = Points(positions[kept], colors[kept]) if kept.any() else None
    return Model(source, sorted(images, key=lambda image: image["name"]), points)


def _camera(image: dict[str, Any]) -> Camera:
    given = image["parameters"]
    lens = lens_of(image["model"], {"k1": given.get("k", 0)} | given)
    fx, fy = (given.get(name, given.get("f")) for name in ("fx", "fy"))
    width, height = image["size"]
    return Camera(image["pose"], fx, fy, given["cx"], given["cy"], width, height, distortion=lens)
