"""LLFF's poses_bounds.npy, whose rows belong to the images in order of name."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.arguments import number
from lightkiln.camera import Camera
from lightkiln.container import loading
from lightkiln.layouts.calibration import unscaled
from lightkiln.layouts.capture import Capture, Shot, blaming
from lightkiln.layouts.finder import Finder
from lightkiln.stored_arrays import map_npy

_NAME = "poses_bounds.npy"
LOOKED_FOR = f"{_NAME} (LLFF)"


def read(path: Path, finder: Finder) -> Capture | None:
    file = finder.path(path, _NAME) if path.is_dir() else path
    if file.name.lower() != _NAME or not file.exists():
        return None
    rows = _read_rows(file)
    folder = finder.path(file.parent, "images")
    # The reduced copies often have other names than their originals.
    listings = {by: finder.images(each) for by, each in finder.reduced_folders(folder).items()}
    reduced = {by: images for by, images in listings.items() if len(images) == len(rows)}
    images = finder.images(folder)
    if not images and reduced:
        images = [folder / copy.name for copy in reduced[min(reduced)]]
    if len(images) != len(rows):
        raise ValueError(
            f"cannot load {file}: it has {len(rows)} poses and {folder} has {len(images)} images; "
            "they are paired in order, so the numbers must agree"
        )
    shots = []
    for at, (row, image) in enumerate(zip(rows, images, strict=True)):
        with blaming(origin := f"{file}: row {at} ({image.name!r})"):
            copies = {by: files[at] for by, files in reduced.items()}
            shots.append(Shot(image, _camera(row), origin, copies=copies))
    near = float(rows[:, 15].min())
    return Capture(file.parent, shots, near=near if near > 0 else None)


def _read_rows(file: Path) -> NDArray[np.float64]:
    with loading(file):
        rows = map_npy(file)
        if rows.shape[1:] != (17,) or not rows.size or rows.dtype.kind not in "fiu":
            raise ValueError(f"it must be float [N, 17], got {rows.dtype} {list(rows.shape)}")
        return np.array(rows, np.float64)


def _camera(row: NDArray[Any]) -> Camera:
    down, right, back, position, (height, width, focal) = row[:15].reshape(3, 5).T
    pose = unscaled(np.column_stack([right, down, -back, position]), "the pose")
    size = round(number(width, "the width")), round(number(height, "the height"))
    return Camera(pose, focal, focal, width / 2, height / 2, *size)
