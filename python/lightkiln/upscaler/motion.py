"""Motion as the upscaler takes it: previous position minus present, in render pixels, y down."""

import math
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.arguments import LARGEST, number, numbers
from lightkiln.camera import Camera
from lightkiln.tensors import FLOAT, HALF, Stream, Tensor, allocator, require_tensor
from lightkiln.upscaler.frame import Pair

Space: TypeAlias = Literal["pixels", "uv", "clip"]
DepthKind: TypeAlias = Literal["z", "distance", "buffer"]

SPACES: tuple[Space, ...] = get_args(Space)
_KINDS = get_args(DepthKind)  # in the order of lk_depth_kind


class _Encoding(NamedTuple):
    """How to read a depth. lk_motion_from_depth_args explains the fields."""

    kind: int
    least: float = 0
    most: float = math.inf
    origin: float = 0
    q_at_origin: float = 0
    slope: float = 0


def motion_from_depth(
    depth: Tensor,
    camera: Camera,
    previous_camera: Camera,
    *,
    jitter: Pair = (0.0, 0.0),
    kind: DepthKind | None = None,
    near: float | None = None,
    far: float | None = None,
    reversed_depth: bool = False,
    out: Tensor = None,
    stream: Stream = None,
) -> Tensor:
    """The motion of a scene in which only the camera moves, as float16 [H, W, 2].

    depth: float16 or float32 [H, W], drawn with `camera.jittered(jitter)`. Or the whole result of
        `spheres.render` or `grid.render`, whose depth is a distance times alpha.
    camera, previous_camera: without jitter or distortion. The previous one may have another size.
    kind: "z" (the default) is along the camera's axis, and "distance" along the ray; values that
        are not positive and finite are the sky. "buffer" runs from 0 at `near` to 1 at `far`, or
        the other way with `reversed_depth`; `far` may be infinite, and its value is the sky.
    out: float16 or float32.

    The sky follows the camera's rotation alone. Motion is limited to twice the frame's size, and
    has that length, which leads off screen, where the point was behind the previous camera.
    """
    name, alpha = "motion_from_depth", None
    for argument, value in (("camera", camera), ("previous_camera", previous_camera)):
        if not isinstance(value, Camera):
            raise TypeError(f"{name}: {argument} must be a Camera, got {type(value)}")
        if value.distortion is not None:
            raise ValueError(
                f"{name}: {argument} must have no distortion; draw the frames with its "
                "lightkiln.undistortion.pinhole"
            )
    if isinstance(depth, tuple) and hasattr(depth, "depth") and hasattr(depth, "alpha"):
        if kind not in (None, "distance"):
            raise ValueError(f"{name}: a rendering's depth is a distance, got kind={kind!r}")
        depth, alpha, kind = depth.depth, depth.alpha, "distance"
    require_tensor(depth, f"{name}: depth")
    shift = numbers(jitter, f"{name}: jitter", 2)
    encoding = _encoding(kind or "z", near, far, reversed_depth, camera.orthographic)
    camera = camera.on_host()
    reprojection = _reprojection(camera, previous_camera.on_host())
    view = (camera.fx, camera.fy, camera.cx, camera.cy, *camera.size, camera.orthographic)
    if out is None:
        out = allocator(depth, stream)((camera.height, camera.width, 2), HALF)
    tensors = depth, alpha, out
    _native.upscaler_motion_from_depth(tensors, stream, reprojection, view, shift, encoding)
    return out


def convert_motion(
    motion: Tensor,
    space: Space = "pixels",
    *,
    y_up: bool = False,
    forward: bool = False,
    jitter: Pair | None = None,
    previous_jitter: Pair | None = None,
    out: Tensor = None,
    stream: Stream = None,
) -> Tensor:
    """A renderer's `motion`, float16 or float32 [H, W, 2], as the upscaler's in float16.

    space: the frame spans (W, H) in "pixels", 1 in "uv" and 2 in "clip".
    y_up: a positive y points toward the first row.
    forward: the vectors are the present position minus the previous.
    jitter, previous_jitter: give both, in the upscaler's convention, if the vectors were taken
        between jittered cameras.
    out: float16 or float32.
    """
    name = "convert_motion"
    require_tensor(motion, f"{name}: motion")
    if space not in SPACES:
        raise ValueError(f"{name}: space must be one of {SPACES}, got {space!r}")
    if (jitter is None) != (previous_jitter is None):
        raise ValueError(f"{name}: removing jitter takes both jitter and previous_jitter")
    offset = 0.0, 0.0
    if jitter is not None:
        now = numbers(jitter, f"{name}: jitter", 2)
        before = numbers(previous_jitter, f"{name}: previous_jitter", 2)
        offset = now[0] - before[0], now[1] - before[1]
    height, width = (*tuple(motion.shape), 0, 0)[:2]  # the kernel refuses any other rank
    if out is None:
        out = allocator(motion, stream)((height, width, 2), HALF)
    scale = motion_scale((width, height), space, y_up, forward)
    _native.upscaler_convert_motion((motion, out), stream, scale, offset)
    return out


def motion_scale(size: tuple[int, int], space: Space, y_up: bool, forward: bool) -> Pair:
    """The factors that take such motion to the upscaler's."""
    x, y = {"pixels": (1, 1), "uv": size, "clip": (size[0] / 2, size[1] / 2)}[space]
    return -x if forward else x, -y if bool(forward) != bool(y_up) else y


def _encoding(
    kind: str, near: float | None, far: float | None, reversed_depth: bool, orthographic: bool
) -> _Encoding:
    name = "motion_from_depth"
    if kind not in _KINDS:
        raise ValueError(f"{name}: kind must be one of {_KINDS}, got {kind!r}")
    code = _KINDS.index(kind)
    if kind != "buffer":
        if near is not None or far is not None or reversed_depth:
            raise ValueError(f"{name}: near, far and reversed_depth go with kind='buffer'")
        return _Encoding(code)
    if near is None or far is None:
        raise ValueError(f"{name}: kind='buffer' needs near and far")
    near = number(near, f"{name}: near", 0 if orthographic else 1 / LARGEST)
    far = number(far, f"{name}: far", 0, LARGEST if orthographic else math.inf)
    if far <= near:
        raise ValueError(f"{name}: far must be beyond near, got near={near} and far={far}")
    at_near, at_far = map(float, (reversed_depth, not reversed_depth))
    limits = (0.0, math.inf) if reversed_depth else (-math.inf, 1.0)
    # Each line starts from its smaller end, so that nothing cancels.
    if orthographic:
        return _Encoding(code, *limits, at_near, near, (far - near) * (at_far - at_near))
    return _Encoding(code, *limits, at_far, 1 / far, (1 / near - 1 / far) * (at_near - at_far))


def _reprojection(camera: Camera, previous: Camera) -> NDArray[np.float32]:
    """An lk_reprojection. In float64 the cameras' distance from the origin cancels."""
    previous = previous if previous.size == camera.size else previous.resized(camera.size)
    offset = camera.camera_to_world[:3].copy()
    offset[:, 3] -= previous.camera_to_world[:3, 3]
    relative = np.eye(4)
    relative[:3] = np.linalg.solve(previous.camera_to_world[:3, :3], offset)
    to_previous = relative @ np.linalg.inv(_projection(camera))
    change = _projection(previous) @ to_previous - np.eye(4)
    return np.array([*change[:3], to_previous[2]], FLOAT)


def _projection(camera: Camera) -> NDArray[np.float64]:
    """From the camera's homogeneous coordinates to a multiple of (x, y, 1, q)."""
    matrix = np.diag([camera.fx, camera.fy, 1.0, 1.0])
    matrix[:2, 2] = camera.cx, camera.cy
    return matrix[:, [0, 1, 3, 2]] if camera.orthographic else matrix
