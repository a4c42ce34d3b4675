"""The transforms.json of instant-ngp and nerfstudio."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightkiln.arguments import number, numbers
from lightkiln.camera import Camera
from lightkiln.container import loading
from lightkiln.images import read_header
from lightkiln.layouts.calibration import (
    COEFFICIENTS,
    OPENGL_TO_OPENCV,
    check_centered,
    lens_of,
    unscaled,
)
from lightkiln.layouts.capture import Capture, Shot, blaming
from lightkiln.layouts.finder import Finder
from lightkiln.layouts.points import read_points
from lightkiln.lens import Distortion

NAME = "transforms.json"
LOOKED_FOR = f"{NAME} (instant-ngp, nerfstudio)"

_OTHER_LENSES = ("latlong", "equirectangular", "orthographic", "ftheta_p0", "ftheta_p1")
_Fields = dict[str, Any]


def read(path: Path, finder: Finder) -> Capture | None:
    file = finder.path(path, NAME) if path.is_dir() else path
    return read_file(file, finder) if file.exists() and file.suffix.lower() == ".json" else None


def read_file(file: Path, finder: Finder) -> Capture:
    with loading(file):
        try:
            document = json.loads(file.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON ({error})") from error
        if not isinstance(document, dict) or not isinstance(document.get("frames"), list):
            raise ValueError("it has no list of frames")
    document = _stated(document)
    shots = [_shot(file, document, at, finder) for at in range(len(document["frames"]))]
    with blaming(file):
        capture = _split(Capture(file.parent, shots), document, finder)
        cloud = _path(document, "ply_file_path", file.parent, finder)
        if "lightkiln_near" in document:
            capture = replace(capture, near=_positive(document, "lightkiln_near"))
        if "lightkiln_box" in document:
            capture = replace(capture, box=np.array(document["lightkiln_box"], np.float64))
    if cloud and not cloud.exists():
        return replace(capture, notices=[f"going on without points: there is no {cloud}"])
    return replace(capture, points=read_points(cloud) if cloud else None)


def _stated(fields: _Fields) -> _Fields:
    return {name: value for name, value in fields.items() if value is not None}


def _shot(file: Path, document: _Fields, index: int, finder: Finder) -> Shot:
    frame, origin = document["frames"][index], f"{file}: frame {index}"
    if not isinstance(frame, dict) or not isinstance(frame.get("file_path"), str):
        raise ValueError(f"cannot load {origin}: it has no file_path")
    frame, origin = _stated(frame), f"{origin} ({frame['file_path']!r})"
    with blaming(origin):
        image = finder.image(file.parent, frame["file_path"])
        copies = finder.copies(image)
        size = None
        if image.is_file():
            size = read_header(image).size
        elif copies:
            width, height = read_header(copies[min(copies)]).size
            size = width * min(copies), height * min(copies)
        camera = _camera(frame, document, size) if size else None
        mask = _path(frame, "mask_path", file.parent, finder)
    return Shot(image, camera, origin, mask=mask, copies=copies)


def _camera(frame: _Fields, document: _Fields, image_size: tuple[int, int]) -> Camera:
    fields = document | frame
    lens = _lens(fields)
    pose = unscaled(fields.get("transform_matrix", ()), "transform_matrix") * OPENGL_TO_OPENCV
    aspect = image_size[0] / image_size[1]
    width = _positive(fields, "w") if "w" in fields else None
    height = _positive(fields, "h") if "h" in fields else None
    is_sized = width or height
    width = width or (height * aspect if height else image_size[0])
    height = height or width / aspect
    fx = _focal(frame, "x", width) or _focal(document, "x", width)
    fy = _focal(frame, "y", height) or _focal(document, "y", height)
    if not (fx or fy):
        raise ValueError("it has no focal length: fl_x or camera_angle_x is missing")
    cx, cy = number(fields.get("cx", width / 2), "cx"), number(fields.get("cy", height / 2), "cy")
    size = round(width), round(height)
    camera = Camera(pose, fx or fy, fy or fx, cx, cy, *size, distortion=lens)
    if not is_sized:
        check_centered(camera)
    return camera


def _focal(fields: _Fields, axis: str, side: float) -> float | None:
    if f"fl_{axis}" in fields:
        return _positive(fields, f"fl_{axis}")
    if (name := f"camera_angle_{axis}") not in fields:
        return None
    if (angle := _positive(fields, name)) >= math.pi:
        raise ValueError(f"{name} must be in radians and below pi, got {angle}")
    return side / (2 * math.tan(angle / 2))


def _lens(fields: _Fields) -> Distortion:
    terms = {name: number(fields.get(name, 0), name) for name in (*COEFFICIENTS, "k5", "k6")}
    if "distortion_params" in fields:
        values = numbers(fields["distortion_params"], "distortion_params", len(COEFFICIENTS))
        terms.update(zip(COEFFICIENTS, values, strict=True))
    model = str(fields.get("camera_model", "OPENCV")).upper()
    model = next((name.removesuffix("_p0") for name in _OTHER_LENSES if fields.get(name)), model)
    if (is_fisheye := fields.get("is_fisheye", False)) not in (False, True):
        raise ValueError(f"is_fisheye must be true or false, got {is_fisheye!r}")
    lens = lens_of(model, terms)
    return replace(lens, fisheye=lens.fisheye or is_fisheye)


def _split(capture: Capture, document: _Fields, finder: Finder) -> Capture:
    """Validation views are held out if there are no test views, and otherwise skipped."""
    known = {shot.file for shot in capture.shots}

    def files(split: str) -> set[Path] | None:
        if (names := document.get(key := f"{split}_filenames")) is None:
            return None
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{key} must be a list of paths")
        found = {finder.image(capture.root, name): name for name in names}
        if strays := [name for file, name in found.items() if file not in known]:
            raise ValueError(f"{key} has {strays[0]!r}, which is no frame's file_path")
        return set(found)

    train, validation, test = files("train"), files("val"), files("test")
    if train is None and validation is None and test is None:
        return capture
    test = test or validation or set()
    train = known - test - (validation or set()) if train is None else train
    # A view that is listed for both is trained on, so it must not be scored.
    shots = [
        replace(shot, is_test=shot.file not in train)
        for shot in capture.shots
        if shot.file in train or shot.file in test
    ]
    return replace(capture, shots=shots, test_every=None)


def _path(fields: _Fields, name: str, folder: Path, finder: Finder) -> Path | None:
    if not isinstance(written := fields.get(name, ""), str):
        raise ValueError(f"{name} must be a path, got {written!r}")
    return finder.image(folder, written) if written else None


def _positive(fields: _Fields, name: str) -> float:
    value = fields[name]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}")
    return float(value)
