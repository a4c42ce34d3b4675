"""Images with their cameras, from arrays or from a data set. See docs/cameras.md."""

import json
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightkiln.camera import Camera
from lightkiln.container import loading
from lightkiln.images import read_image

_TRAIN, _TEST = "transforms_train.json", "transforms_test.json"
_IMAGE_SUFFIXES = (".png", ".webp", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".tga")
_OPENGL_TO_OPENCV = (1, -1, -1, 1)  # a sign for each column of a pose
_DISTORTION = ("k1", "k2", "k3", "k4", "p1", "p2")
_MAX_THREADS = 8


class Points(NamedTuple):
    """Points on a scene's surfaces, as structure from motion leaves them, outliers included."""

    positions: NDArray[np.float64]  # [N, 3]
    colors: NDArray[np.uint8]  # [N, 3]


class Scene:
    """Views of one subject: a camera, an image and a name each, and whether it is held out.

    An image is [H, W] or [H, W, 1 to 4], in uint8, uint16 or floats from 0 to 1, and has its
    camera's size. It is held as uint8 [H, W, 4] with straight alpha.

    masks: for each view, None or bool [H, W] that is False where its pixels are to be ignored.
    points: a sparse cloud of the scene.
    near: the depth of the nearest surface in any view.
    box: the lowest and the highest corner of a box that holds the subject, [2, 3].
    """

    def __init__(
        self,
        cameras: Iterable[Camera],
        images: Iterable[ArrayLike],
        names: Iterable[str] | None = None,
        is_test: Iterable[bool] | None = None,
        *,
        masks: Iterable[ArrayLike | None] | None = None,
        points: Points | None = None,
        near: float | None = None,
        box: ArrayLike | None = None,
    ) -> None:
        self.cameras = tuple(cameras)
        count = len(self.cameras)
        self.images = tuple(_rgba(image, f"images[{at}]") for at, image in enumerate(images))
        self.names = tuple(map(str, range(count) if names is None else names))
        self.is_test = (False,) * count if is_test is None else tuple(map(bool, is_test))
        masks = [None] * count if masks is None else masks
        self.masks = tuple(None if mask is None else np.asarray(mask, bool) for mask in masks)
        self.points, self.near = points, near
        self.box = None if box is None else np.array(box, np.float64)
        for name in ("images", "names", "is_test", "masks"):
            if (length := len(getattr(self, name))) != count:
                raise ValueError(f"{name} must have one entry per camera ({count}), got {length}")
        for at, (camera, image) in enumerate(zip(self.cameras, self.images, strict=True)):
            if not isinstance(camera, Camera):
                raise TypeError(f"cameras[{at}] must be a Camera, got {type(camera).__name__}")
            if image.shape[1::-1] != camera.size:
                raise ValueError(
                    f"images[{at}] must be {camera.width}x{camera.height} like its camera, "
                    f"got {image.shape[1]}x{image.shape[0]}"
                )

    def __len__(self) -> int:
        return len(self.cameras)

    def __repr__(self) -> str:
        held_out = sum(self.is_test)
        return f"<Scene: {len(self) - held_out} training and {held_out} test views>"

    @property
    def train(self) -> "Scene":
        """The views to fit, sharing this scene's images."""
        return self._split(False)

    @property
    def test(self) -> "Scene":
        """The held-out views, of which there may be none."""
        return self._split(True)

    def _split(self, is_test: bool) -> "Scene":
        kept = [at for at, flag in enumerate(self.is_test) if flag == is_test]
        return Scene(
            [self.cameras[at] for at in kept],
            [self.images[at] for at in kept],
            [self.names[at] for at in kept],
            [is_test] * len(kept),
            masks=[self.masks[at] for at in kept],
            points=self.points,
            near=self.near,
            box=self.box,
        )


def load_scene(path: str | os.PathLike[str]) -> Scene:
    """Read a data set in the Blender layout, keeping its units.

    A folder gives its training views and then any test views. A transforms_*.json file gives
    its own views alone.
    """
    views = [
        (*view, file.name.lower() == _TEST)
        for file in _transforms_files(Path(path))
        for view in _read_transforms(file)
    ]
    if not views:
        raise ValueError(f"cannot load {path}: it lists no frames")
    return Scene(*zip(*views, strict=True))


def _transforms_files(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"cannot load {path}: no such file or folder")
    if path.is_dir():
        entries = _entries(path)
        if _TRAIN in entries:
            return [entries[name] for name in (_TRAIN, _TEST) if name in entries]
    elif path.suffix.lower() == ".json":
        return [path]
    raise ValueError(
        f"cannot load {path}: unknown scene layout; looked for Blender's, which is a folder "
        f"with {_TRAIN}, or one transforms_*.json file"
    )


def _read_transforms(file: Path) -> list[tuple[Camera, NDArray[np.uint8], str]]:
    with loading(file):
        try:
            document = json.loads(file.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON ({error})") from error
        if not isinstance(document, dict) or not isinstance(document.get("frames"), list):
            raise ValueError("it has no list of frames")
    entries = cache(_entries)

    def read_view(index: int) -> tuple[Camera, NDArray[np.uint8], str]:
        frame, where = document["frames"][index], f"cannot load {file}: frame {index}"
        try:
            if not isinstance(frame, dict) or not isinstance(frame.get("file_path"), str):
                raise ValueError("it has no file_path")
            where += f" ({frame['file_path']!r})"
            source = _find_image(file.parent, frame["file_path"], entries)
            pixels = read_image(source)
            if pixels.dtype.kind == "f":
                raise ValueError("floating-point images are not supported; save 8 or 16 bits")
            camera = _camera(document | frame, pixels.shape[1], pixels.shape[0])
            name = Path(os.path.relpath(source, file.parent)).with_suffix("").as_posix()
            return camera, _rgba(pixels, "the image"), name
        except OSError as error:
            raise type(error)(f"{where}: {error}") from error
        except (TypeError, ValueError, ArithmeticError) as error:
            raise ValueError(f"{where}: {error}") from error

    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        return list(pool.map(read_view, range(len(document["frames"]))))


def _camera(fields: dict[str, Any], width: int, height: int) -> Camera:
    """From a frame's fields laid over the file's."""
    if distortion := [name for name in _DISTORTION if fields.get(name)]:
        raise ValueError(f"lens distortion ({', '.join(distortion)}) is not supported")
    try:
        pose = np.array(fields["transform_matrix"], np.float64).reshape(-1, 4)
    except (KeyError, TypeError, ValueError):
        raise ValueError("transform_matrix must be 4 rows of 4 numbers") from None
    # Intrinsics in pixels describe a w by h image, which may have been resized since.
    x, y = width / _number(fields, "w", width), height / _number(fields, "h", height)
    if "fl_x" in fields:
        fx = _number(fields, "fl_x") * x
    elif (angle := _number(fields, "camera_angle_x")) < math.pi:
        fx = width / (2 * math.tan(angle / 2))
    else:
        raise ValueError(f"camera_angle_x must be in radians and below pi, got {angle}")
    fy = _number(fields, "fl_y", fx / x) * y
    cx, cy = _number(fields, "cx", width / 2 / x) * x, _number(fields, "cy", height / 2 / y) * y
    return Camera(pose * _OPENGL_TO_OPENCV, fx, fy, cx, cy, width, height)


def _number(fields: dict[str, Any], name: str, default: float | None = None) -> float:
    value = fields.get(name, default)
    if value is None:
        raise ValueError(f"{name} is missing")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}")
    return float(value)


def _find_image(folder: Path, written: str, entries: Callable[[Path], dict[str, Path]]) -> Path:
    """The file that a path means, though it was written on another system or has no suffix."""

    def child(parent: Path, name: str) -> Path:
        exact = parent / name
        return exact if exact.exists() else entries(parent).get(name.lower(), exact)

    relative = Path(written.replace("\\", "/"))
    for part in relative.parent.parts:
        folder = child(folder, part)
    for suffix in ("", *_IMAGE_SUFFIXES):
        if (found := child(folder, relative.name + suffix)).is_file():
            return found
    raise FileNotFoundError(f"there is no image at {folder / relative.name}")


def _entries(folder: Path) -> dict[str, Path]:
    """A folder's contents by their names in lower case."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return {path.name.lower(): path for path in paths}


def _rgba(image: ArrayLike, name: str) -> NDArray[np.uint8]:
    pixels = np.asarray(image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4:
        raise ValueError(f"{name} must be [H, W] or [H, W, 1 to 4], got {list(pixels.shape)}")
    if pixels.dtype == np.uint16:
        pixels = np.rint(pixels / np.float32(257)).astype(np.uint8)
    elif pixels.dtype.kind == "f":
        if not ((pixels >= 0) & (pixels <= 1)).all():
            raise ValueError(f"{name} must lie in [0, 1], got {pixels.min()} to {pixels.max()}")
        pixels = np.rint(pixels * np.float32(255)).astype(np.uint8)
    elif pixels.dtype != np.uint8:
        raise ValueError(f"{name} must be uint8, uint16 or float, got {pixels.dtype}")
    channels = pixels.shape[2]
    if channels == 4:
        return np.ascontiguousarray(pixels)
    rgba = np.empty((*pixels.shape[:2], 4), np.uint8)
    rgba[..., :3] = pixels if channels == 3 else pixels[..., :1]
    rgba[..., 3] = pixels[..., 1] if channels == 2 else 255
    return rgba
