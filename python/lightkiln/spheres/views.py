"""Pictures of a cloud, and their quality."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.devices import device_number
from lightkiln.metrics import score_view
from lightkiln.scene import Scene
from lightkiln.spheres.cloud import Cloud
from lightkiln.spheres.rendering import render
from lightkiln.spheres.sampling import affordable, averaged, require_samples
from lightkiln.tensors import upload
from lightkiln.undistortion import covered, pinhole, through_lens


def draw(
    cloud: Cloud, cameras: Sequence[Camera], device: object = None, samples: int = 2
) -> Iterator[NDArray[np.float32]]:
    """Yield the colour [H, W, K] that each camera sees, with the cloud's own settings.

    A pixel is the mean of `samples` by `samples` rays, or of fewer if they would pass 4096 a side.
    A view with distortion is resampled from its `undistortion.pinhole`, and shows the background
    beyond that.
    """
    require_samples(samples, "draw")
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
        straight = pinhole(camera)
        across = affordable(samples, straight.size)
        image = render(
            centers,
            radii,
            features,
            straight.resized((across * straight.width, across * straight.height)),
            min(max(gamma, 1e-5), 1),
            near,
            far,
            opacity,
            background,
        )
        color = through_lens(averaged(image.color.numpy(), across), camera)
        if camera.distortion is not None:
            color[~covered(camera)] = cloud.background
        yield color


def score(
    color: NDArray[np.float32], scene: Scene, index: int, background: Sequence[float]
) -> float:
    """PSNR against one of a scene's views, over the pixels that count and that can be drawn."""
    mask, counted = scene.masks[index], covered(scene.cameras[index])
    counted = counted if mask is None else counted & mask
    return score_view(color, scene.images[index], background, counted, with_ssim=False)["psnr"]


def mean_score(cloud: Cloud, scene: Scene, device: object = None) -> float:
    """The mean of each view's PSNR."""
    colors = enumerate(draw(cloud, scene.cameras, device))
    return float(np.mean([score(color, scene, at, cloud.background) for at, color in colors]))
