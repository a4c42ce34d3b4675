"""Other programs' poses and camera models, as a Camera takes them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightkiln.camera import Camera
from lightkiln.lens import Distortion

OPENGL_TO_OPENCV = (1, -1, -1, 1)  # a sign for each column of a pose; it is its own inverse
COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")  # in nerfstudio's order

_PERSPECTIVE = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
_FISHEYE = (
    "SIMPLE_FISHEYE",
    "FISHEYE",
    "SIMPLE_RADIAL_FISHEYE",
    "RADIAL_FISHEYE",
    "OPENCV_FISHEYE",
)
_ROUNDING = 1e-4  # a scale this near to 1 comes from the digits that a file keeps


def lens_of(model: str, terms: Mapping[str, float]) -> Distortion:
    """From one of COLMAP's model names, which nerfstudio shares, and OpenCV's coefficients."""
    if model not in _PERSPECTIVE + _FISHEYE:
        raise ValueError(
            f"the camera model {model} is not supported; undistort the images, or use one of "
            + ", ".join(_PERSPECTIVE + _FISHEYE)
        )
    divisors = ("k4", "k5", "k6") if model == "FULL_OPENCV" else ("k5", "k6")
    if used := [name for name in divisors if terms.get(name)]:
        raise ValueError(
            f"the camera model {model} is not supported with a denominator ({', '.join(used)}); "
            "undistort the images"
        )
    return Distortion(
        **{name: terms.get(name, 0) for name in COEFFICIENTS}, fisheye=model in _FISHEYE
    )


def unscaled(matrix: ArrayLike, name: str) -> NDArray[np.float64]:
    """A pose of 12 or 16 numbers as rows of 4, without any scale that its axes share."""
    try:
        pose = np.array(matrix, np.float64)
    except (TypeError, ValueError):
        pose = np.empty(0)
    if pose.shape not in ((12,), (16,), (3, 4), (4, 4)):
        raise ValueError(f"{name} must be 3 or 4 rows of 4 numbers")
    pose = pose.reshape(-1, 4)
    scale = np.linalg.norm(pose[:3, :3], axis=0).mean()
    if 0 < scale < np.inf and abs(scale - 1) > _ROUNDING:
        pose[:3, :3] /= scale
    return pose


def check_centered(camera: Camera) -> None:
    """For intrinsics that come without a size, where nothing else would betray resized images."""
    if max(abs(camera.cx / camera.width - 0.5), abs(camera.cy / camera.height - 0.5)) > 0.24:
        raise ValueError(
            f"the principal point ({camera.cx:g}, {camera.cy:g}) is far from the middle of the "
            f"{camera.width}x{camera.height} image; if the images were resized or cropped, "
            "state the size that the intrinsics are for"
        )


def turned(camera: Camera, turns: int) -> Camera:
    """The camera of an image after anticlockwise quarter turns, as by `numpy.rot90`."""
    for _ in range(turns % 4):
        lens = camera.distortion
        camera = Camera(
            camera.camera_to_world[:, [1, 0, 2, 3]] * (1, -1, 1, 1),
            camera.fy,
            camera.fx,
            camera.cy,
            camera.width - camera.cx,
            camera.height,
            camera.width,
            distortion=lens and replace(lens, p1=-lens.p2, p2=lens.p1),
        )
    return camera
