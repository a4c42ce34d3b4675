"""NSVF's layout: rgb/, pose/, intrinsics.txt and perhaps bbox.txt."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.images import read_header
from lightkiln.layouts.calibration import check_centered, unscaled
from lightkiln.layouts.capture import Capture, Shot, blaming, listed
from lightkiln.layouts.decoding import same_shape
from lightkiln.layouts.finder import Finder

LOOKED_FOR = "pose/ with rgb/ or intrinsics.txt (NSVF)"

_TRAIN, _VALIDATION, _TEST = "0_", "1_", "2_"
_TEST_EVERY = 16
_LARGEST_SKEW = 1e-4  # in focal lengths
_Size = tuple[int, int]


def read(path: Path, finder: Finder) -> Capture | None:
    entries = finder.entries(path)
    if "pose" not in entries or not entries.keys() & {"rgb", "intrinsics.txt", "intrinsics"}:
        return None
    folder = entries.get("rgb") or finder.path(path, "images")
    poses = [
        file
        for name, file in finder.entries(entries["pose"]).items()
        if name.endswith(".txt") and not name.startswith(".")
    ]
    stems = {file.stem.lower() for file in poses}
    unposed = [file.name for file in finder.images(folder) if file.stem.lower() not in stems]
    notices = [f"skipped {len(unposed)} images without a pose: {listed(unposed)}"] * bool(unposed)
    prefixes = {file.name[:2] for file in poses}
    has_split = _TRAIN in prefixes and prefixes <= {_TRAIN, _VALIDATION, _TEST}
    held = _TEST if _TEST in prefixes else _VALIDATION
    shots = [
        _shot(path, file, finder.image(folder, file.stem), file.name.startswith(held), finder)
        for file in poses
        if not has_split or file.name.startswith((_TRAIN, held))
    ]
    box = _read_box(entries["bbox.txt"]) if "bbox.txt" in entries else None
    return Capture(path, shots, None if has_split else _TEST_EVERY, box=box, notices=notices)


def _shot(root: Path, pose_file: Path, image: Path, is_test: bool, finder: Finder) -> Shot:
    if not image.is_file():
        return Shot(image, None, str(pose_file))
    size = read_header(image).size
    file = finder.path(root, f"intrinsics/{pose_file.name}")
    file = file if file.exists() else finder.path(root, "intrinsics.txt")
    with blaming(file):
        rows = _read_rows(file)
        stated = _stated_size(rows, size)
        lens = Camera(np.eye(4), *_intrinsics(rows), *(stated or size))
        if not stated:
            check_centered(lens)
    with blaming(pose_file):
        pose = unscaled([value for row in _read_rows(pose_file) for value in row], "the pose")
        camera = Camera(pose, lens.fx, lens.fy, lens.cx, lens.cy, *lens.size)
    return Shot(image, camera, str(image), is_test)


def _intrinsics(rows: Sequence[Sequence[float]]) -> tuple[float, float, float, float]:
    """fx, fy, cx and cy, from a matrix or from a first line of "f cx cy"."""
    shape = [len(row) for row in rows]
    if shape in ([3] * 3, [4] * 3, [4] * 4, [9], [16]):
        matrix = np.reshape(rows, (-1, 3 if sum(shape) == 9 else 4))
        fx, skew, cx, below, fy, cy = matrix[:2, :3].ravel()
        if max(abs(skew), abs(below)) > _LARGEST_SKEW * abs(fx) or any(matrix[2, :3] != (0, 0, 1)):
            raise ValueError(
                "the matrix must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], with no skew"
            )
        return fx, fy, cx, cy
    if shape[:1] in ([3], [4]) and shape[1:2] != [4] and not any(rows[0][3:]):
        focal, cx, cy = rows[0][:3]
        return focal, focal, cx, cy
    raise ValueError('it must be a 3x3 or 4x4 matrix, or start with the line "f cx cy 0"')


def _stated_size(rows: Sequence[Sequence[float]], image: _Size) -> _Size | None:
    """The "f cx cy" form may end with a height and a width, which some write the other way."""
    if len(rows) < 2 or len(rows[-1]) != 2:
        return None
    height, width = map(round, rows[-1])
    return (height, width) if same_shape((height, width), image) else (width, height)


def _read_box(file: Path) -> NDArray[np.float64]:
    with blaming(file):
        values = [value for row in _read_rows(file) for value in row]
        # A seventh number is the size of NSVF's first voxels.
        if len(values) not in (6, 7):
            raise ValueError(f"it must have 6 or 7 numbers, got {len(values)}")
        return np.reshape(values[:6], (2, 3))


def _read_rows(file: Path) -> list[list[float]]:
    if not file.is_file():
        raise FileNotFoundError("no such file")
    lines = (line.partition("#")[0].split() for line in file.read_text("utf-8-sig").splitlines())
    return [[float(word) for word in words] for words in lines if words]
