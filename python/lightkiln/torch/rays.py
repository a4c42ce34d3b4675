"""A camera's rays, with gradients to the tensors that it holds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightkiln.camera import Camera
from lightkiln.lens import Distortion
from lightkiln.torch.lenses import undistort

Device = torch.device | str | None

_NO_DISTORTION = Distortion()


def camera_rays(
    camera: Camera,
    pixels: Tensor | None = None,
    *,
    ndc: tuple[float, float] | None = None,
    device: Device = None,
) -> tuple[Tensor, Tensor]:
    """Origins and unit directions, float32 [H, W, 3], or [..., 3] for `pixels`.

    Where the camera's lens admits no ray, the direction is zero.

    pixels: [..., 2], columns and rows. A ray passes through (column + 0.5, row + 0.5), and
        fractions are allowed.
    ndc: as in `lightkiln.voxels.Options`, for a grid that has no `ndc_frame`.
    device: by default that of `pixels`, or else of the camera's tensors.
    """
    if not isinstance(camera, Camera):
        raise TypeError(f"camera_rays: camera must be a Camera, got {type(camera)}")
    if pixels is not None:
        if not isinstance(pixels, Tensor):
            raise TypeError(f"camera_rays: pixels must be a torch.Tensor, got {type(pixels)}")
        if pixels.shape[-1:] != (2,) or pixels.dtype == torch.bool or pixels.is_complex():
            raise ValueError(
                "camera_rays: pixels must be real numbers [..., 2], "
                f"got {pixels.dtype} {list(pixels.shape)}"
            )
    if device is None:
        parts = (pixels, camera.camera_to_world, camera.fx, camera.fy, camera.cx, camera.cy)
        devices = [part.device for part in parts if isinstance(part, Tensor)]
        device = devices[0] if devices else None
    return cast(camera, pixels, ndc, device, (0.0, 0.0, 0.0))


def cast(
    camera: Camera,
    pixels: Tensor | None,
    ndc: tuple[float, float] | None,
    device: Device,
    anchor: tuple[float, float, float],
) -> tuple[Tensor, Tensor]:
    """`camera_rays`, unchecked, in a world whose origin has moved to `anchor`."""
    if pixels is None:
        x = torch.arange(camera.width, dtype=torch.float32, device=device)[:, None]
        y = torch.arange(camera.height, dtype=torch.float32, device=device)[:, None, None]
    else:
        x, y = pixels.to(device, torch.float32)[..., None].unbind(-2)
    fx, fy, cx, cy = (_scalar(part, x) for part in (camera.fx, camera.fy, camera.cx, camera.cy))
    right, down, forward, eye = _pose(camera, anchor, x.device).unbind(1)
    x, y = (x + 0.5 - cx) / fx, (y + 0.5 - cy) / fy
    admitted = None
    if camera.distortion is not None:
        seen = torch.stack(torch.broadcast_tensors(x, y))  # type: ignore[no-untyped-call]
        (x, y), admitted, _ = undistort(seen, host_lenses([camera])[0])
        if camera.distortion.fisheye:
            # The root has no slope at 0, and the clamp changes nothing that float32 can hold.
            angle = (x * x + y * y).clamp_min(1e-12).sqrt()
            shrink = angle.sin() / angle
            x, y, forward = x * shrink, y * shrink, forward * angle.cos()
    # Not a matrix product, which autocast and TF32 would round to a pixel or worse.
    across = x * right + y * down
    if camera.orthographic:
        origins, directions = eye + across, forward.expand_as(across)
    else:
        origins, directions = eye.expand_as(across), forward + across
    if ndc is not None:
        origins, directions = _to_ndc(origins, directions, ndc)
    directions = directions / torch.linalg.vector_norm(directions, dim=-1, keepdim=True)
    return origins.contiguous(), directions if admitted is None else directions.where(admitted, 0)


def constants(values: Sequence[float], device: torch.device) -> Tensor:
    """float64 [N]. `torch.tensor` would wait for a GPU, could not be captured in its graphs, and
    would be compiled again for each new camera."""
    if device.type == "cpu" and not torch.compiler.is_compiling():
        return torch.tensor(values, dtype=torch.float64, device=device)
    zero = torch.zeros((), dtype=torch.float64, device=device)
    return torch.stack([zero + value for value in values])


def host_cameras(cameras: Sequence[Camera]) -> Tensor:
    """float64 [views, 16] on the CPU, of cameras that hold no tensors: see `Camera.packed`."""
    values = [value for camera in cameras for value in camera.packed or ()]
    return constants(values, torch.device("cpu")).view(len(cameras), -1)


def host_lenses(cameras: Sequence[Camera]) -> Tensor:
    """float64 [views, 7] on the CPU: `Distortion.packed`, or zeros for a camera without any."""
    lenses = [_NO_DISTORTION if each.distortion is None else each.distortion for each in cameras]
    values = [value for lens in lenses for value in lens.packed]
    return constants(values, torch.device("cpu")).view(len(cameras), -1)


def _scalar(value: Any, like: Tensor) -> Any:
    return value.to(like).reshape(()) if isinstance(value, Tensor) else value


def _pose(camera: Camera, anchor: tuple[float, float, float], device: torch.device) -> Tensor:
    """float32 [3, 4]. It moves before it is rounded, so a distant scene keeps its precision."""
    pose = camera.camera_to_world
    if camera.packed is not None:
        pose = constants(camera.packed[:12], device).view(3, 4)
    elif isinstance(pose, Tensor) or torch.compiler.is_compiling():
        pose = torch.as_tensor(pose)[:3].to(device, torch.float64)
    else:
        pose = constants(pose[:3].ravel().tolist(), device).view(3, 4)
    if anchor != (0.0, 0.0, 0.0):
        pose = torch.cat([pose[:, :3], pose[:, 3:] - constants(anchor, device)[:, None]], 1)
    rounded: Tensor = pose.float()
    return rounded


def _to_ndc(origins: Tensor, directions: Tensor, ndc: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """A ray runs from where it crosses z = 1 to its vanishing point, which become z = ∓1."""

    def point(lateral: Tensor, z: float) -> Tensor:
        x, y = lateral.unbind(-1)
        return torch.stack([x * ndc[0], y * ndc[1], torch.full_like(x, z)], -1)

    slope = directions[..., :2] / directions[..., 2:]
    start = point(origins[..., :2] + (1 - origins[..., 2:]) * slope, -1.0)
    return start, point(slope, 1.0) - start
