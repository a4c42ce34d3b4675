"""Images and rays, and the rays' backward pass. Keywords beyond those listed change the grid's
`Options` for one call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightkiln import _native, previews
from lightkiln.arguments import number
from lightkiln.camera import Camera
from lightkiln.tensors import FLOAT, Stream, Tensor, allocator
from lightkiln.voxels.field import (
    Field,
    Gradients,
    anchor_of,
    as_cameras,
    changed,
    gradients_for,
    length_of,
    march_of,
    placement_of,
    require_grid,
    view_of,
)


class Rendering(NamedTuple):
    """float32, with a shape of [H, W], [views, H, W] or [rays] in front."""

    color: Tensor  # [..., 3], over the background; not clamped to 1
    depth: Tensor  # along the ray in world units, times alpha
    alpha: Tensor  # like depth, the grid's alone, without its background
    sparsity: Tensor = None  # the sum of log(1 + 2 density²) over a ray's samples

    def __repr__(self) -> str:
        return previews.summary(self, self._asdict())

    def _repr_html_(self) -> str:
        return previews.rendering_card(self)


def render(
    grid: Field,
    camera: Camera | Sequence[Camera],
    *,
    out: Tensor | Rendering = None,
    stream: Stream = None,
    **options: Any,
) -> Rendering:
    """What a camera sees, or each of a sequence of one size.

    out: a tensor for the colour, or an earlier `Rendering` to overwrite.
    """
    require_grid(grid, "render")
    cameras, settings = as_cameras(camera, "render"), changed(grid.options, options)
    if any(each.size != cameras[0].size for each in cameras):
        raise ValueError("render: every camera of a batch must have the same size")
    batch = () if isinstance(camera, Camera) else (len(cameras),)
    out = _results(out, (*batch, cameras[0].height, cameras[0].width), grid.density, stream)
    tensors, march = (*grid.tensors, *grid.background_tensors, *out[:3]), march_of(settings)
    anchor = anchor_of(grid.center, settings)
    placement = placement_of(grid, settings, anchor)
    for index, each in enumerate(cameras):
        view = view_of(each, anchor, settings)
        _native.voxels_frame(tensors, stream, placement, march, view, index, len(cameras))
    return out


def render_rays(
    grid: Field,
    origins: Tensor,
    directions: Tensor,
    *,
    sparsity: bool = False,
    out: Tensor | Rendering = None,
    stream: Stream = None,
    **options: Any,
) -> Rendering:
    """What rays see. Both tensors are float32 [Q, 3], and directions have any length.

    A ray that is not finite, or has no direction, sees the background.
    """
    require_grid(grid, "render_rays")
    count = length_of(origins, "render_rays: origins")
    out = _results(out, (count,), origins, stream)
    if sparsity and out.sparsity is None:
        out = out._replace(sparsity=allocator(origins, stream)((count,), FLOAT))
    settings = changed(grid.options, options)
    tensors = (*grid.tensors, *grid.background_tensors, origins, directions, *out)
    _native.voxels_rays(tensors, stream, placement_of(grid, settings), march_of(settings))
    return out


def render_rays_backward(
    grid: Field,
    origins: Tensor,
    directions: Tensor,
    rendering: Rendering,
    gradient: Rendering | None = None,
    *,
    target: Tensor = None,
    beta: float = 0.0,
    sparsity: float = 0.0,
    to_rays: bool = False,
    deterministic: bool = False,
    out: Gradients | None = None,
    stream: Stream = None,
    **options: Any,
) -> Gradients:
    """The backward pass of `render_rays`, whose result is `rendering` and whose options must be
    repeated. The loss is the sum of whichever of these are given:

    gradient: the gradients of the results, any of which may be None.
    target: [Q, 3], for the mean squared error of the colour.
    beta: the weight of the mean of log T + log(1 - T + 0.001), where T = 1 - alpha.
    sparsity: the weight of the sum of the rays' sparsities.

    to_rays: also give the gradients of origins and directions.
    deterministic: add the rays one at a time, which repeats bit for bit and is far slower.
    """
    name = "render_rays_backward"
    require_grid(grid, name)
    gradient = Rendering(None, None, None) if gradient is None else gradient
    for argument, value in (("rendering", rendering), ("gradient", gradient)):
        if not isinstance(value, Rendering):
            raise TypeError(f"{name}: {argument} must be a Rendering, got {type(value)}")
    count = length_of(origins, f"{name}: origins")
    out = gradients_for(grid, out, origins, stream)
    if to_rays and out.origins is None:
        allocate = allocator(origins, stream)
        out = out._replace(
            origins=allocate((count, 3), FLOAT), directions=allocate((count, 3), FLOAT)
        )
    settings, scene = changed(grid.options, options), (*grid.tensors, *grid.background_tensors)
    _native.voxels_rays_backward(
        (*scene, origins, directions, *rendering[:3], *gradient, target, *out[:5], out.background),
        stream,
        placement_of(grid, settings),
        march_of(settings),
        number(beta, "beta"),
        number(sparsity, "sparsity"),
        deterministic,
    )
    return out


def _results(
    out: Tensor | Rendering, shape: tuple[int, ...], like: Tensor, stream: Stream
) -> Rendering:
    if isinstance(out, Rendering):
        return out
    allocate = allocator(like if out is None else out, stream)
    color = allocate((*shape, 3), FLOAT) if out is None else out
    return Rendering(color, allocate(shape, FLOAT), allocate(shape, FLOAT))
