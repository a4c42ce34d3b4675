"""Pictures of a cloud, and their quality."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.devices import device_number
from lightkiln.metrics import over_background, psnr
from lightkiln.spheres.cloud import Cloud
from lightkiln.spheres.rendering import render
from lightkiln.tensors import upload


def draw(
    cloud: Cloud, cameras: Sequence[Camera], device: object = None
) -> Iterator[NDArray[np.float32]]:
    """Yield the colour [H, W, K] that each camera sees, with the cloud's own settings."""
    number = device_number(device)
    arrays = (
        cloud.centers,
        cloud.radii,
        cloud.features,
        cloud.opacity,
        np.array(cloud.background, np.float32),
    )
    centers, radii, features, opacity, background = (upload(array, number) for array in arrays)
    near, far = cloud.depth_range(cameras)
    gamma = cloud.gamma
    if cloud.near is not None and cloud.far is not None:
        gamma *= (cloud.far - cloud.near) / (far - near)  # as soft in the world's units
    for camera in cameras:
        image = render(
            centers,
            radii,
            features,
            camera,
            min(max(gamma, 1e-5), 1),
            near,
            far,
            opacity,
            background,
        )
        yield image.color.numpy()


def score(
    color: NDArray[np.float32], image: NDArray[np.uint8], background: Sequence[float]
) -> float:
    """PSNR, with a peak of 1, against an RGBA image laid over `background`."""
    truth = over_background(image, background)
    return psnr(float(np.square(color.clip(0, 1) - truth).mean()))


def mean_score(
    cloud: Cloud,
    cameras: Sequence[Camera],
    images: Sequence[NDArray[np.uint8]],
    device: object = None,
) -> float:
    """The mean of each view's PSNR."""
    pairs = zip(draw(cloud, cameras, device), images, strict=True)
    return float(np.mean([score(color, image, cloud.background) for color, image in pairs]))
