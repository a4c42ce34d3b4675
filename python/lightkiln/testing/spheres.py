"""What the sphere renderer must give."""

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
    max_hits: int | None = None,
) -> ExpectedRendering:
    """As `spheres.render`, for one camera. Gradients are those of the arguments' names, and of
    `camera_to_world` [4, 4]."""
    [camera] = as_views(one_camera(camera))
    settings_for([camera], gamma, near, far, 1e-6, 0, max_hits, 0)  # for its checks
    view = as_view(camera, gamma, near, far, max_hits)
    given = (centers, radii, features, opacity, background)
    arrays: list[Any] = [None if each is None else to_numpy(each).copy() for each in given]
    spheres = reference.Spheres(*arrays)
    image = reference.render(spheres, view)
    judged, reach = image.margin > RIM, float(image.depth.max())
    blur = _DEPTH_ROUNDING * (abs(camera.camera_to_world[:3, 3]).max() + reach)
    blur /= gamma * (far - near)

    def expect(values: Floats) -> Expected:
        tolerance = (IMAGE_TOLERANCE + blur) * abs(values).max(initial=0)
        return Expected(values, float(tolerance), rms=True, judged=judged)

    def backward(color: Floats, depth: Floats, alpha: Floats) -> dict[str, Expected]:
        exact = vars(reference.backward(spheres, view, color, depth, alpha))
        return {name: expected_gradient(exact[name], gradient_tolerance(blur)) for name in exact}

    return ExpectedRendering(
        expect(image.color), expect(image.depth), expect(image.alpha), backward
    )
