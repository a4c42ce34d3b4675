"""A scene's cameras as a transforms.json in nerfstudio's style."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightkiln.camera import Camera
from lightkiln.files import replacing
from lightkiln.images import read_header
from lightkiln.layouts.calibration import COEFFICIENTS, OPENGL_TO_OPENCV, turned
from lightkiln.layouts.decoding import same_shape
from lightkiln.layouts.finder import Finder
from lightkiln.layouts.points import write_points
from lightkiln.lens import Distortion
from lightkiln.scene import Scene


def save_cameras(
    scene: Scene, path: str | os.PathLike[str], cameras: Iterable[Camera] | None = None
) -> None:
    """Write a .json that `load_scene` reads back, and the scene's points, if any, beside it.

    It refers to the scene's own image and mask files, at their full size. `cameras`, one for each
    view, take the place of the scene's.
    """
    path = Path(path)
    cloud = points_file(path)
    if not isinstance(scene, Scene):
        raise TypeError(f"scene must be a Scene, got {type(scene).__name__}")
    cameras = scene.cameras if cameras is None else tuple(cameras)
    if len(cameras) != len(scene):
        raise ValueError(f"cameras must have one entry per view ({len(scene)}), got {len(cameras)}")
    with replacing(path) as temporary:
        try:
            document = _document(scene, cameras, path.parent)
        except ValueError as error:
            raise ValueError(f"cannot write {path}: {error}") from error
        if scene.points:
            document = {"ply_file_path": cloud.name} | document
        temporary.write_text(json.dumps(document, indent=2) + "\n")
        if scene.points:
            with replacing(cloud) as temporary_cloud:
                write_points(temporary_cloud, scene.points)


def points_file(path: Path) -> Path:
    """Where the points of the cameras at `path` go."""
    if path.suffix.lower() != ".json":
        raise ValueError(f"cannot write {path}: the name must end in .json")
    return path.with_name(f"{path.stem}_points.ply")


def _document(scene: Scene, cameras: tuple[Camera, ...], folder: Path) -> dict[str, Any]:
    finder = Finder()
    frames, lenses = [], []
    for at, (file, mask_file) in enumerate(zip(scene.files, scene.mask_files, strict=True)):
        if file is None:
            raise ValueError(f"view {at} has no file; give the Scene its files")
        if scene.masks[at] is not None and not (mask_file or finder.dynamic_mask(file)):
            raise ValueError(f"the mask of view {at} has no file; give the Scene its mask_files")
        camera = _as_stored(cameras[at], file, f"cameras[{at}]")
        frame: dict[str, Any] = {"file_path": _relative(file, folder)}
        if mask_file:
            frame["mask_path"] = _relative(mask_file, folder)
        frame["transform_matrix"] = (camera.camera_to_world * OPENGL_TO_OPENCV + 0.0).tolist()
        frames.append(frame)
        lenses.append(_intrinsics(camera))
    document = {
        name: value
        for name, value in (lenses[0] if lenses else {}).items()
        if all(lens[name] == value for lens in lenses)
    }
    for frame, lens in zip(frames, lenses, strict=True):
        frame.update({name: value for name, value in lens.items() if name not in document})
    if scene.near is not None:
        document["lightkiln_near"] = scene.near
    if scene.box is not None:
        document["lightkiln_box"] = scene.box.tolist()
    # nerfstudio requires all three lists if there is one.
    for split, is_test in (("train", False), ("val", True), ("test", True)):
        document[f"{split}_filenames"] = [
            frame["file_path"]
            for frame, held in zip(frames, scene.is_test, strict=True)
            if held == is_test
        ]
    return document | {"frames": frames}


def _as_stored(camera: Camera, file: Path, name: str) -> Camera:
    """For the file's own pixels, at its size and without regard to EXIF, as others read them."""
    if not isinstance(camera, Camera):
        raise TypeError(f"{name} must be a Camera, got {type(camera).__name__}")
    if camera.orthographic:
        raise ValueError(f"{name} is orthographic, which the format cannot express")
    size, turns = read_header(file)
    stored = turned(camera.on_host(), -turns)
    if not same_shape(stored.size, size):
        raise ValueError(f"{name} is {camera.width}x{camera.height}, not the shape of {file}")
    return stored.resized(size)


def _intrinsics(camera: Camera) -> dict[str, Any]:
    lens = camera.distortion or Distortion()
    return {
        "camera_model": "OPENCV_FISHEYE" if lens.fisheye else "OPENCV",
        "is_fisheye": lens.fisheye,
        "w": camera.width,
        "h": camera.height,
        "fl_x": camera.fx,
        "fl_y": camera.fy,
        "cx": camera.cx,
        "cy": camera.cy,
        **{name: getattr(lens, name) for name in COEFFICIENTS},
    }


def _relative(file: Path, folder: Path) -> str:
    plain = os.path.relpath(file, folder)
    if (folder / plain).resolve() == file.resolve():
        return plain
    # ".." leads out of a link's target, not back to where the link lies.
    return os.path.relpath(file.parent.resolve() / file.name, folder.resolve())
