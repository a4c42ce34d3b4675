"""What the sphere renderer must give."""

from dataclasses import replace
from typing import Any

import numpy as np

from lightkiln.camera import Camera
from lightkiln.reference import spheres as reference
from lightkiln.spheres.rendering import as_views, settings_for
from lightkiln.tensors import Tensor, to_numpy
from lightkiln.testing.expected import (
    Expected,
    ExpectedRendering,
    Floats,
    expected_gradient,
    one_camera,
)

# Coverage jumps, and the depth's slope is unbounded, at a rim. Pixels within this share of a radius
# of one are left out.
RIM = 2e-3
IMAGE_TOLERANCE = 1e-4  # RMS
_GRADIENT_TOLERANCE = 2e-3
_DEPTH_ROUNDING = 1.5e-7  # of the lengths that go into a depth
_MOST_DOUBT = 5e-4  # the share of a judged pixel that this rounding may move between its hits
_TRACKED = 8  # hits among which a pixel's heaviest is looked for


def gradient_tolerance(blur: float) -> float:
    """`blur` is the share by which a depth's rounding changes a weight."""
    return _GRADIENT_TOLERANCE + 10 * blur


def as_view(
    camera: Camera, gamma: float, near: float, far: float, max_hits: int | None = None
) -> reference.View:
    intrinsics = np.array([camera.fx, camera.fy, camera.cx, camera.cy], np.float32).tolist()
    return reference.View(
        camera.camera_to_world.astype(np.float32).astype(np.float64),
        intrinsics[0],
        intrinsics[1],
        intrinsics[2],
        intrinsics[3],
        camera.width,
        camera.height,
        gamma,
        near,
        far,
        camera.orthographic,
        max_hits=max_hits,
    )


def render_spheres(
    centers: Tensor,
    radii: Tensor,
    features: Tensor,
    camera: Camera,
    gamma: float = 1e-4,
    near: float = 0.01,
    far: float = 100.0,
    opacity: Tensor = None,
    background: Tensor = None,
    *,
    background_depth: float = 1e-6,
    max_hits: int | None = None,
) -> ExpectedRendering:
    """As `spheres.render`, for one camera. Gradients are those of the arguments' names, and of
    `camera_to_world` [4, 4]."""
    [camera] = as_views(one_camera(camera))
    settings_for([camera], gamma, near, far, background_depth, 0, max_hits, 0)  # for its checks
    view = replace(as_view(camera, gamma, near, far, max_hits), background_depth=background_depth)
    given = (centers, radii, features, opacity, background)
    arrays: list[Any] = [None if each is None else to_numpy(each).copy() for each in given]
    spheres = reference.Spheres(*arrays)
    image = reference.render(spheres, view, _TRACKED)
    reach = float(image.depth.max())
    blur = _DEPTH_ROUNDING * (abs(camera.camera_to_world[:3, 3]).max() + reach)
    blur /= gamma * (far - near)
    doubts = blur * (1 - np.maximum(image.weights.max(axis=-1), 1 - image.alpha))
    judged = (image.margin > RIM) & (doubts <= _MOST_DOUBT)
    doubt = float(doubts[judged].max(initial=0))

    def expect(values: Floats) -> Expected:
        tolerance = (IMAGE_TOLERANCE + doubt) * abs(values).max(initial=0)
        return Expected(values, float(tolerance), rms=True, judged=judged)

    def backward(color: Floats, depth: Floats, alpha: Floats) -> dict[str, Expected]:
        exact = vars(reference.backward(spheres, view, color, depth, alpha))
        # The others are made of a pixel's lesser weights, which the whole blur changes.
        blurs = dict.fromkeys(exact, blur) | {"features": doubt, "background": doubt}
        return {at: expected_gradient(exact[at], gradient_tolerance(blurs[at])) for at in exact}

    return ExpectedRendering(
        expect(image.color), expect(image.depth), expect(image.alpha), backward
    )
