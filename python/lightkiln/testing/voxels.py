"""What the voxel renderer must give."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.reference import voxels as reference
from lightkiln.tensors import Tensor, to_numpy
from lightkiln.testing.expected import (
    Expected,
    ExpectedRendering,
    Floats,
    expected_gradient,
    one_camera,
)
from lightkiln.testing.voxel_margins import clear_rays
from lightkiln.voxels import Frame, Grid, Options
from lightkiln.voxels.field import changed, require_grid

# A position is good to about 1e-5 voxels, and values change by their whole range across a voxel.
VALUE_TOLERANCE = 1e-4
# What lies behind a sample is the ray's result less the sum so far, which loses a digit more.
GRADIENT_TOLERANCE = 1e-3
_PLAIN_SIDE = 64  # in a larger grid positions, and so both tolerances, are coarser in proportion


def as_frame(frame: Frame) -> reference.Frame:
    return reference.Frame(frame.origin, frame.axes)


def as_view(camera: Camera, ndc: tuple[float, float] | None = None) -> reference.View:
    lens = (camera.fx, camera.fy, camera.cx, camera.cy)
    distortion = reference.Lens(**asdict(camera.distortion)) if camera.distortion else None
    return reference.View(
        camera.camera_to_world, *lens, *camera.size, camera.orthographic, ndc, distortion
    )


def as_reference(options: Options) -> reference.Options:
    return reference.Options(
        step_size=options.step_size,
        sigma_thresh=options.sigma_threshold,
        stop_thresh=options.stop_threshold,
        near_clip=options.near_clip,
        background=options.background,
        last_sample_opaque=options.last_sample_opaque,
    )


def rounded_to_float32(twin: reference.Grid) -> reference.Grid:
    """Points and origins come in float32, and the centre and any frame's origin are rounded as
    they are."""

    def rounded(frame: reference.Frame) -> reference.Frame:
        return replace(frame, origin=np.array(frame.origin, np.float32))

    twin = replace(twin, center=np.array(twin.center, np.float32))
    if twin.ndc:
        return replace(twin, ndc=replace(twin.ndc, frame=rounded(twin.ndc.frame)))
    if twin.background and (frame := twin.background.frame):
        return replace(twin, background=replace(twin.background, frame=rounded(frame)))
    return twin


def render_grid(grid: Grid, camera: Camera, **options: Any) -> ExpectedRendering:
    """As `grid.render`, for one camera. Gradients are those of `density`, `sh` and `background`."""
    twin, settings = _twin(grid, options, "render_grid")
    camera = one_camera(camera)
    rays = reference.camera_rays(as_view(camera, None if settings.ndc_frame else settings.ndc))
    return _expected(twin, settings, *rays, (camera.height, camera.width))


def render_rays(
    grid: Grid, origins: Tensor, directions: Tensor, **options: Any
) -> ExpectedRendering:
    """As `grid.render_rays`. Gradients are also those of `origins` and `directions`."""
    twin, settings = _twin(grid, options, "render_rays")
    starts, headings = to_numpy(origins).copy(), to_numpy(directions).copy()
    if starts.shape != headings.shape or starts.shape[1:] != (3,):
        raise ValueError(
            "render_rays: origins and directions must both be [Q, 3], got "
            f"{list(starts.shape)} and {list(headings.shape)}"
        )
    return _expected(rounded_to_float32(twin), settings, starts, headings, (len(starts),))


def _twin(grid: Grid, changes: dict[str, Any], operation: str) -> tuple[reference.Grid, Options]:
    require_grid(grid, operation)
    options, behind, ndc = changed(grid.options, changes), None, None
    if spheres := grid.background:
        frame = as_frame(spheres.frame) if spheres.frame else None
        behind = reference.Background(to_numpy(spheres.links), to_numpy(spheres.data).copy(), frame)
    if options.ndc and options.ndc_frame:
        ndc = reference.Ndc(options.ndc, as_frame(options.ndc_frame))
    links, density, sh = (to_numpy(each).copy() for each in grid.tensors[:3])
    return reference.Grid(links, density, sh, *grid.box, behind, ndc), options


def _expected(
    twin: reference.Grid,
    options: Options,
    origins: NDArray[Any],
    directions: NDArray[Any],
    shape: tuple[int, ...],
) -> ExpectedRendering:
    problem = (twin, origins, directions, as_reference(options))
    seen, judged = reference.render_rays(*problem), clear_rays(*problem).reshape(shape)
    coarseness = max(1, max(twin.links.shape) / _PLAIN_SIDE)

    def expect(values: Floats) -> Expected:
        tolerance = float(coarseness * VALUE_TOLERANCE * abs(values).max(initial=0))
        return Expected(values.reshape(*shape, *values.shape[1:]), tolerance, judged=judged)

    def backward(color: Floats, depth: Floats, alpha: Floats) -> dict[str, Expected]:
        exact = reference.render_rays_backward(
            *problem, color=color.reshape(-1, 3), depth=depth.ravel(), alpha=alpha.ravel()
        )
        names = ["density", "sh", *["background"] * bool(twin.background)]
        names += ["origins", "directions"] * (len(shape) == 1)
        share = coarseness * GRADIENT_TOLERANCE
        return {name: expected_gradient(getattr(exact, name), share) for name in names}

    return ExpectedRendering(expect(seen.color), expect(seen.depth), expect(seen.alpha), backward)
