"""Pulsar's `Renderer`. docs/pulsar.md says where it differs on purpose."""

import struct
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from lightkiln import _native
from lightkiln.spheres import pipeline
from lightkiln.spheres.pipeline import Images, Settings, Spheres
from lightkiln.torch.sphere_operators import background_gradient

_EPSILON = 1e-6
# What the kernels report, a bit each.
_PROBLEMS = (
    "vert_pos must be finite",
    "vert_rad must be finite and over 1e-6",
    "opacity must be in [0, 1]",
    "cam_params must have a focal length over 1e-6, or of 0 for an orthogonal projection",
    "cam_params must have a positive sensor width",
    "cam_params must be finite, and its rotation's rows independent",
)


def _require(condition: object, message: str, *values: object) -> None:
    """`values` fill the message's braces. Formatting them on every call would show in its time."""
    if not condition:
        raise RuntimeError(f"Renderer: {message.format(*values)}")


def _is_traced() -> bool:
    """Such a graph would miss `_prepare`. `torch.compile` breaks its graph there instead."""
    if torch.compiler.is_compiling():
        return False
    return torch.jit.is_tracing() or get_proxy_mode() is not None  # type: ignore[attr-defined, no-untyped-call]


@cache
def _white(device: torch.device, channels: int) -> Tensor:
    """It is complete by the time that any stream reads it, since `_prepare` waits."""
    return torch.ones(channels, dtype=torch.float32, device=device)


class _Render(torch.autograd.Function):
    """Returns the image and the forward info, or with `mode` 1 the hit counts."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        *tensors, vectors, cameras, ctx.conventions, ctx.settings, ctx.mode, wants_info = arguments
        extras = ("hits",) if ctx.mode == 1 else ("ids", "depths", "state") if wants_info else ()
        images, trace = pipeline.forward(
            Spheres(*tensors),
            cameras,
            ctx.settings,
            batched=vectors.ndim == 2,
            extras=extras,
        )
        if ctx.mode == 1:
            return images.hits[..., None].float(), None
        ctx.save_for_backward(*tensors[:4], vectors, *images[:3], trace)
        ctx.set_materialize_grads(False)
        if not wants_info:
            return images.color, None
        # Joined as integers, since an id of -1 is a NaN whose bits a float copy need not keep.
        tracked = torch.stack([images.ids, images.depths.view(torch.int32)], dim=-1).flatten(-2)
        info = torch.cat([images.state.view(torch.int32), tracked], dim=-1).view(torch.float32)
        ctx.mark_non_differentiable(info)
        return images.color, info

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, from_image: Tensor | None, _: object) -> tuple[Tensor | None, ...]:
        if ctx.mode == 1:
            raise ValueError("Renderer: mode 1 counts hits, and has no gradient")
        *tensors, vectors, color, depth, alpha, trace = ctx.saved_tensors
        wants_vectors = ctx.needs_input_grad[5]
        gradients = pipeline.backward(
            Spheres(*tensors),
            ctx.settings,
            Images(color, depth, alpha),
            trace,
            (from_image, None, None),
            cameras=wants_vectors,
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
        to_background = to_vectors = None
        if ctx.needs_input_grad[4] and from_image is not None:
            to_background = background_gradient(from_image, alpha, color.shape[-1:])
        if wants_vectors:
            to_vectors = vectors.new_empty(vectors.shape)
            _native.pulsar_pull_back(
                (vectors, gradients.cameras, to_vectors), ctx.settings, *ctx.conventions
            )
        return (*gradients[:4], to_background, to_vectors, *[None] * 5)


class Renderer(nn.Module):
    """Renders spheres as `pytorch3d.renderer.points.pulsar.Renderer` does.

    `gradients="pulsar"` keeps its truncation and scaling, so that learning rates carry over;
    `"true"` gives the derivative of the image.
    """

    device_tracker: Tensor

    def __init__(
        self,
        width: int,
        height: int,
        max_num_balls: int,
        orthogonal_projection: bool = False,
        right_handed_system: bool = False,
        background_normalized_depth: float = _EPSILON,
        n_channels: int = 3,
        n_track: int = 5,
        *,
        gradients: Literal["pulsar", "true"] = "pulsar",
    ) -> None:
        super().__init__()
        _require(1 < width <= 16384, "width must be from 2 to 16384, got {}", width)
        _require(1 < height <= 16384, "height must be from 2 to 16384, got {}", height)
        _require(max_num_balls >= 1, "max_num_balls must be positive, got {}", max_num_balls)
        _require(
            0 < background_normalized_depth < 1,
            "background_normalized_depth must be in (0, 1), got {}",
            background_normalized_depth,
        )
        _require(1 <= n_channels <= 4096, "n_channels must be from 1 to 4096, got {}", n_channels)
        _require(
            1 <= n_track <= pipeline.MAX_TRACK, "n_track must be from 1 to 128, got {}", n_track
        )
        _require(
            gradients in ("pulsar", "true"),
            "gradients must be 'pulsar' or 'true', got {!r}",
            gradients,
        )
        self.width, self.height, self.max_num_balls = int(width), int(height), int(max_num_balls)
        self.orthogonal_projection = bool(orthogonal_projection)
        self.right_handed_system = bool(right_handed_system)
        self.background_normalized_depth = float(background_normalized_depth)
        self.n_channels, self.n_track, self.gradients = int(n_channels), int(n_track), gradients
        self.register_buffer("device_tracker", torch.zeros(1))

    def extra_repr(self) -> str:
        names = (
            *("width", "height", "max_num_balls", "orthogonal_projection"),
            *("right_handed_system", "n_channels", "n_track", "gradients"),
        )
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    @staticmethod
    def sphere_ids_from_result_info_nograd(result_info: Tensor) -> Tensor:
        """int32 [B, H, W, n_track]: each pixel's nearest spheres, then -1."""
        ids = result_info.detach().view(torch.int32)[..., 3::2].contiguous()
        return ids if ids.ndim == 4 else ids[None]

    @staticmethod
    def depth_map_from_result_info_nograd(result_info: Tensor) -> Tensor:
        """The depth of each pixel's nearest hit, or -1."""
        return result_info.detach()[..., 4]

    def forward(
        self,
        vert_pos: Tensor,
        vert_col: Tensor,
        vert_rad: Tensor,
        cam_params: Tensor,
        gamma: float,
        max_depth: float,
        min_depth: float = 0.0,
        bg_col: Tensor | None = None,
        opacity: Tensor | None = None,
        percent_allowed_difference: float = 0.01,
        max_n_hits: int = 2**32 - 1,
        mode: int = 0,
        return_forward_info: bool = False,
        first_R_then_T: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor | None]:
        """The image [(B,) H, W, K], and on request the forward info [(B,) H, W, 3 + 2 n_track]."""
        _require(
            not _is_traced(),
            "torch.jit.trace and make_fx cannot record it; use lightkiln.torch.spheres.render",
        )
        self._check_tensors(vert_pos, vert_col, vert_rad, cam_params, bg_col, opacity)
        _require(0.99999e-5 <= gamma <= 1, "gamma must be from 1e-5 to 1, got {}", gamma)
        _require(
            0 <= percent_allowed_difference < 1,
            "percent_allowed_difference must be in [0, 1), got {}",
            percent_allowed_difference,
        )
        _require(max_n_hits >= 1, "max_n_hits must be positive, got {}", max_n_hits)
        _require(mode in (0, 1), "mode must be 0 or 1, got {}", mode)
        background = _white(vert_pos.device, self.n_channels) if bg_col is None else bg_col
        spheres = Spheres(vert_pos, vert_rad, vert_col, opacity, background)
        views = cam_params.shape[0] if cam_params.ndim == 2 else 1
        settings = Settings(
            views, self.width, self.height, self.orthogonal_projection, float(gamma), 0.0, 1.0
        )
        conventions = (self.right_handed_system, bool(first_R_then_T))
        cameras, focal = _prepare(spheres, cam_params, settings, conventions)

        near = float(min_depth) or focal + 2 * _EPSILON
        _require(
            near > focal, "min_depth must be beyond the focal length {}, got {}", focal, min_depth
        )
        _require(
            near + _EPSILON < max_depth < 1e18,
            "max_depth must be finite and beyond min_depth {}, got {}",
            near,
            max_depth,
        )
        differentiated = torch.is_grad_enabled() and any(
            tensor is not None and tensor.requires_grad for tensor in (*spheres, cam_params)
        )
        as_pulsar = self.gradients == "pulsar" and differentiated and mode == 0
        settings = Settings(
            *settings[:5],
            near=near,
            far=float(max_depth),
            background_depth=self.background_normalized_depth,
            max_hits=int(max_n_hits) if max_n_hits < vert_rad.shape[-1] else 0,
            track=self.n_track if as_pulsar or return_forward_info else 0,
            pulsar_rays=True,
            pulsar_gradient=as_pulsar,
        )
        image: Tensor
        image, info = _Render.apply(
            *spheres, cam_params, cameras, conventions, settings, mode, return_forward_info
        )  # type: ignore[no-untyped-call]
        return (image, info) if return_forward_info else image

    def _check_tensors(
        self,
        positions: Tensor,
        colors: Tensor,
        radii: Tensor,
        vectors: Tensor,
        background: Tensor | None,
        opacity: Tensor | None,
    ) -> None:
        _require(
            isinstance(positions, Tensor) and positions.ndim in (2, 3),
            "vert_pos must be a tensor [N, 3] or [B, N, 3]",
        )
        *batch, count, _ = positions.shape
        _require(
            1 <= count <= self.max_num_balls,
            "vert_pos must hold 1 to max_num_balls={} spheres, got {}",
            self.max_num_balls,
            count,
        )
        _require(0 not in batch, "vert_pos must hold at least one view")
        device = self.device_tracker.device
        for name, tensor, shapes in (
            ("vert_pos", positions, [(*batch, count, 3)]),
            ("vert_col", colors, [(*batch, count, self.n_channels)]),
            ("vert_rad", radii, [(*batch, count)]),
            ("cam_params", vectors, [(*batch, 8), (*batch, 10), (*batch, 11), (*batch, 13)]),
            ("bg_col", background, [(self.n_channels,)]),
            ("opacity", opacity, [(*batch, count)]),
        ):
            if tensor is None and name in ("bg_col", "opacity"):
                continue
            if not isinstance(tensor, Tensor):
                raise RuntimeError(f"Renderer: {name} must be a tensor, got {type(tensor)}")
            if (
                tensor.dtype != torch.float32
                or tensor.device != device
                or tensor.shape not in shapes
            ):
                wanted = " or ".join(str(list(shape)) for shape in shapes)
                raise RuntimeError(
                    f"Renderer: {name} must be float32 {wanted} on {device}, "
                    f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
                )


def _prepare(
    spheres: Spheres, vectors: Tensor, settings: Settings, conventions: tuple[bool, bool]
) -> tuple[Tensor, float]:
    """The packed cameras and their largest focal length. It is the one wait for the GPU."""
    cameras = vectors.new_empty((settings.views, pipeline.CAMERA_FLOATS))
    status = vectors.new_empty(2, dtype=torch.int32)
    with torch.no_grad():
        _native.pulsar_prepare((*spheres, vectors, cameras, status), settings, *conventions)
    problems, focal_bits = status.tolist()
    if problems:
        raise RuntimeError(f"Renderer: {_PROBLEMS[(problems & -problems).bit_length() - 1]}")
    return cameras, struct.unpack("f", struct.pack("i", focal_bits))[0]
