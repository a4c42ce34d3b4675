"""Pinhole views of any sizes, as the images of one size that the fitting kernel takes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.scene import Scene

_IGNORED = (255, 0, 0, 0)  # as in lk_is_ignored


class Canvases(NamedTuple):
    pixels: NDArray[np.uint8]  # [views, H, W, 4]
    cameras: NDArray[np.float32]  # [views, 16]
    counted: NDArray[np.int64]  # [views]: the pixels that are not ignored


def canvases(scene: Scene) -> Canvases:
    """Each image in the corner of a canvas whose other pixels are ignored, like its masked ones.
    Among landscape images, portrait ones lie on their side, which keeps the canvas small."""
    landscape = any(camera.width > camera.height for camera in scene.cameras)
    turned = [landscape and camera.height > camera.width for camera in scene.cameras]
    cameras = [
        _on_its_side(c) if turn else c for c, turn in zip(scene.cameras, turned, strict=True)
    ]
    width, height = np.max([camera.size for camera in cameras], axis=0)
    pixels, counted = np.empty((len(scene), height, width, 4), np.uint8), []
    for canvas, image, mask, turn in zip(pixels, scene.images, scene.masks, turned, strict=True):
        marked = image * (image[..., 3:] > 0)
        if mask is not None:
            marked[~mask] = _IGNORED
        marked = np.rot90(marked) if turn else marked
        canvas[:] = _IGNORED
        canvas[: marked.shape[0], : marked.shape[1]] = marked
        counted.append(image[..., 0].size if mask is None else np.count_nonzero(mask))
    return Canvases(pixels, np.array([c.packed for c in cameras], np.float32), np.array(counted))


def _on_its_side(camera: Camera) -> Camera:
    """The camera of its image after `np.rot90`."""
    return replace(
        camera,
        camera_to_world=camera.camera_to_world[:, [1, 0, 2, 3]] * (1, -1, 1, 1),
        fx=camera.fy,
        fy=camera.fx,
        cx=camera.cy,
        cy=camera.width - camera.cx,
        width=camera.height,
        height=camera.width,
    )
