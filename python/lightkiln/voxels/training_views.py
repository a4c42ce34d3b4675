"""A scene's training views as the fitting kernels take them."""

import math

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.scene import Scene
from lightkiln.tensors import FLOAT, INT, upload
from lightkiln.voxels.calibration import Calibration
from lightkiln.voxels.field import lens_of
from lightkiln.voxels.options import Triple


class DeviceViews:
    """`pixels` holds RGBA bytes, image after image, and `images` where each starts."""

    def __init__(self, scene: Scene, device: int) -> None:
        starts = np.cumsum([0] + [math.prod(camera.size) for camera in scene.cameras])
        pixels = np.concatenate([image.reshape(-1, 4) for image in scene.images])
        self.has_alpha = any(
            (image[..., 3] < 255).any(where=True if mask is None else mask)
            for image, mask in zip(scene.images, scene.masks, strict=True)
        )
        self.masked = any(mask is not None for mask in scene.masks)
        self.counted = 1.0  # the share of pixels that are not masked
        words = pixels.view(INT)[:, 0]
        if self.masked:
            words[words == _native.IGNORED_PIXEL] = 0  # as transparent as before
            for start, mask in zip(starts[:-1], scene.masks, strict=True):
                if mask is not None:
                    words[start : start + mask.size][~mask.ravel()] = _native.IGNORED_PIXEL
            self.counted = float(np.mean(words != _native.IGNORED_PIXEL))
            if not self.counted:
                raise ValueError("fit: the masks leave no pixel to train on")
        self.pixels = upload(words, device)
        images = [
            (start, camera.width, camera.orthographic)
            for start, camera in zip(starts[:-1], scene.cameras, strict=True)
        ]
        self.images = upload(np.array(images, np.int64), device)


def camera_table(calibration: Calibration, anchor: Triple) -> NDArray[np.float32]:
    """Rows of `lk_fit_camera`, in a world whose origin has moved to `anchor`."""
    cameras = np.array([(*(each.packed or ()), *lens_of(each)) for each in calibration.cameras])
    cameras[:, 3:12:4] -= anchor  # in float64
    return np.hstack([cameras, calibration.gains]).astype(FLOAT)
