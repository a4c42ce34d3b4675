"""Sparse voxel grids with gradients to their values, to rays and to cameras."""

import math
import os
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightkiln import previews
from lightkiln.arguments import integer, number
from lightkiln.camera import Camera
from lightkiln.tensors import to_numpy
from lightkiln.torch import rays
from lightkiln.torch import voxel_operators as operators
from lightkiln.torch.rays import Device, camera_rays
from lightkiln.torch.voxel_settings import flatten, unflatten
from lightkiln.torch.voxel_state import take_shapes
from lightkiln.torch.voxel_training import RMSProp, beta_loss
from lightkiln.voxels import (
    Background,
    Frame,
    Gradients,
    Grid,
    Options,
    Rendering,
    Samples,
    background_variation_backward,
    load,
    resample,
    resample_background,
    total_variation_backward,
)
from lightkiln.voxels.field import Field, anchor_of, as_cameras, changed
from lightkiln.voxels.host_grid import (
    MAX_BACKGROUND_RESOLUTION,
    MAX_LAYERS,
    check_background_size,
    check_shape,
)
from lightkiln.voxels.options import Triple
from lightkiln.voxels.preview import grid_thumbnails

__all__ = ["RMSProp", "VoxelGrid", "beta_loss", "camera_rays"]


class VoxelGrid(nn.Module):
    """A `lightkiln.voxels.Grid` to train with any loss. Calling it renders a camera.

    It starts as a grey fog of `density` per world unit that fills the box `center ± radius`,
    with 1, 4 or 9 `harmonics` for each colour. `from_grid` and `load` start from a scene instead.

    >>> grid = VoxelGrid(16)
    >>> camera = Camera.look_at((3, 0, 0), (0, 0, 0), size=(8, 6))
    >>> grid(camera).alpha.mean().backward()
    >>> grid.density.grad.shape
    torch.Size([4096, 1])
    """

    density: nn.Parameter  # [M, 1]
    sh: nn.Parameter  # [M, 3B]
    links: Tensor  # int32 [X, Y, Z]; which are empty must not be changed in place
    occupancy: Tensor  # follows from the links, so a state leaves it out
    background: nn.Parameter | None  # [rows, layers, 4]; with the next two, a `Background`
    background_links: Tensor | None  # int32 [2R, R]
    background_frame: Frame | None
    center: Triple
    radius: Triple
    options: Options

    def __init__(
        self,
        shape: int | Sequence[int],
        center: float | Sequence[float] = 0.0,
        radius: float | Sequence[float] = 1.0,
        *,
        harmonics: int = 9,
        density: float = 0.1,
        options: Options | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        given: Any = shape if hasattr(shape, "__len__") else [shape] * 3
        sides = [integer(side, "VoxelGrid: shape", 2) for side in given]
        check_shape(sides)
        if integer(harmonics, "VoxelGrid: harmonics", 1) not in (1, 4, 9):
            raise ValueError(f"VoxelGrid: harmonics must be 1, 4 or 9, got {harmonics}")
        rows, thickness = math.prod(sides), number(density, "VoxelGrid: density")
        links = torch.arange(rows, dtype=torch.int32, device=device).view(sides)
        fog = links.new_full((rows, 1), thickness, dtype=torch.float32)
        self._hold(Grid(links, fog, fog.new_zeros(rows, 3 * harmonics), center, radius, options))

    @classmethod
    def from_grid(cls, grid: Grid, device: Device = None) -> Self:
        """A copy of a grid of any framework, by default on its device."""
        if not isinstance(grid, Grid):
            raise TypeError(f"from_grid: grid must be a Grid, got {type(grid)}")
        return cls._holding(_copy(grid, grid.device if device is None else device))

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Device = None) -> Self:
        """Read what `lightkiln.voxels.load` does, by default to PyTorch's default device."""
        device = torch.get_default_device() if device is None else device
        return cls.from_grid(load(path, "cpu"), device)

    def to_grid(self) -> Grid:
        """A copy, in PyTorch tensors that need no gradient."""
        return _copy(self._field(), self.links.device)

    def save(self, path: str | os.PathLike[str], **keywords: Any) -> None:
        """See `lightkiln.voxels.Grid.save`."""
        field = self._field()
        Grid(*field.tensors[:3], *field.box, field.options, field.background).save(path, **keywords)

    def add_background(
        self, resolution: int, layers: int = 32, *, density: float = 0.1, frame: Frame | None = None
    ) -> Self:
        """Surround the grid with a grey fog of `density` per world unit, and return the grid.

        It has 2 x `resolution` longitudes, and replaces any earlier background.
        """
        name = "add_background"
        resolution = integer(resolution, f"{name}: resolution", 1, MAX_BACKGROUND_RESOLUTION)
        rows, layers = 2 * resolution**2, integer(layers, f"{name}: layers", 2, MAX_LAYERS)
        check_background_size(rows, layers)
        thickness = number(density, f"{name}: density")
        if not isinstance(frame, Frame | None):
            raise TypeError(f"{name}: frame must be a Frame, got {frame!r}")
        if self.options.ndc is not None:
            raise ValueError(f"{name}: a grid in NDC reaches infinity, so it cannot have one")
        links = torch.arange(rows, dtype=torch.int32, device=self.links.device)
        fog = links.new_zeros((rows, layers, 4), dtype=torch.float32)
        fog[..., 3] = thickness
        self._hold_background(Background(links.view(-1, resolution), fog, frame))
        return self

    def forward(self, camera: Camera | Sequence[Camera], **options: Any) -> Rendering:
        """What a camera sees, or each of a sequence of one size: see `lightkiln.voxels.render`.

        Gradients reach the grid and any tensor inside a camera. Keywords change the grid's
        `Options` for one call.
        """
        cameras, settings = as_cameras(camera, "VoxelGrid"), self._changed(options)
        if any(each.size != cameras[0].size for each in cameras):
            raise ValueError("VoxelGrid: every camera of a batch must have the same size")
        learning = torch.is_grad_enabled() and any(
            each is not None and each.requires_grad
            for each in (self.density, self.sh, self.background)
        )
        # The frame kernel is faster, but has no backward pass and takes its camera from the host.
        if not learning and all(each.packed is not None for each in cameras):
            images = operators.render(
                *self._operands(settings),
                self.background_links,
                self.background,
                rays.host_cameras(cameras),
                rays.host_lenses(cameras),
                [each.orthographic for each in cameras],
                *cameras[0].size,
            )
            return Rendering(*(i[0] if isinstance(camera, Camera) else i for i in images))
        # As for that kernel, the scene moves to the origin, where float32 is finest.
        anchor, ndc = anchor_of(self.center, settings), _ndc_of_rays(settings)
        pairs = [rays.cast(each, None, ndc, self.links.device, anchor) for each in cameras]
        if isinstance(camera, Camera):
            origins, directions = pairs[0]
        else:
            origins, directions = (torch.stack([pair[i] for pair in pairs]) for i in range(2))
        return self._march(origins, directions, settings, anchored=True)

    def camera_rays(self, camera: Camera, pixels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The function `camera_rays`, on the grid's device and as `render_rays` takes them: in
        NDC if the options have `ndc` but no `ndc_frame`, and otherwise in the world."""
        return camera_rays(camera, pixels, ndc=_ndc_of_rays(self.options), device=self.links.device)

    def render_rays(
        self, origins: Tensor, directions: Tensor, sparsity: bool = False, **options: Any
    ) -> Rendering:
        """What rays see: see `lightkiln.voxels.render_rays`. Gradients reach the rays too.

        Both tensors are float32 [..., 3], of any strides, and are broadcast together.
        """
        origins = self._vectors(origins, "render_rays: origins")
        directions = self._vectors(directions, "render_rays: directions")
        sides = zip(origins.shape[::-1], directions.shape[::-1], strict=False)
        if any(a != b and a != 1 and b != 1 for a, b in sides):
            raise ValueError(
                "render_rays: origins and directions must broadcast, "
                f"got {list(origins.shape)} and {list(directions.shape)}"
            )
        origins, directions = torch.broadcast_tensors(origins, directions)  # type: ignore[no-untyped-call]
        return self._march(origins, directions, self._changed(options), sparsity=bool(sparsity))

    def sample(self, points: Tensor) -> Samples:
        """The density [..., 1] and harmonics [..., 3B] at world `points`, float32 [..., 3].

        Gradients reach the points too. Outside the box, its border repeats.
        """
        points = self._vectors(points, "sample: points")
        found = operators.sample(*self._operands(self.options), points.reshape(-1, 3))
        return Samples(*(values.view(*points.shape[:-1], values.shape[1]) for values in found))

    def total_variation_backward(
        self,
        voxels: Tensor | None = None,
        *,
        density_weight: float = 0.0,
        sh_weight: float = 0.0,
        fraction: float = 0.01,
        generator: torch.Generator | None = None,
    ) -> None:
        """Add the gradient of the mean total variation at some voxels to the parameters' `.grad`.

        voxels: int32 or int64 offsets into the flattened links. By default, a run of `fraction` of
            all voxels, whose start is drawn with `generator` on the grid's device.
        """
        name, volume = "total_variation_backward", self.links.numel()
        total_variation_backward(
            self._field(),
            self._offsets(voxels, volume, fraction, generator, name, "voxels"),
            density_weight=density_weight,
            sh_weight=sh_weight,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            out=Gradients(_gradient(self.density, density_weight), _gradient(self.sh, sh_weight)),
        )

    def background_variation_backward(
        self,
        cells: Tensor | None = None,
        *,
        color_weight: float = 0.0,
        density_weight: float = 0.0,
        fraction: float = 0.01,
        generator: torch.Generator | None = None,
    ) -> None:
        """`total_variation_backward` for the background, with `cells` flat over [2R, R, layers]."""
        name = "background_variation_backward"
        if self.background is None or self.background_links is None:
            raise ValueError(f"{name}: the grid has no background")
        volume = self.background_links.numel() * self.background.shape[1]
        background_variation_backward(
            self._field(),
            self._offsets(cells, volume, fraction, generator, name, "cells"),
            color_weight=color_weight,
            density_weight=density_weight,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            out=Gradients(background=_gradient(self.background, color_weight or density_weight)),
        )

    def resample(
        self, shape: int | Sequence[int] | None, *, threshold: float, **keywords: Any
    ) -> Self:
        """A new module, which needs a new optimiser: see `lightkiln.voxels.resample`."""
        return self._successor(resample(self._field(), shape, threshold=threshold, **keywords))

    def prune(self, *, threshold: float, **keywords: Any) -> Self:
        """`resample` at the grid's own shape."""
        return self.resample(None, threshold=threshold, **keywords)

    def resample_background(self, resolution: int | None = None, *, threshold: float = 1.0) -> Self:
        """A new module, which needs a new optimiser: see `lightkiln.voxels.resample_background`."""
        return self._successor(resample_background(self._field(), resolution, threshold=threshold))

    def get_extra_state(self) -> Tensor:
        # A tensor, because safetensors and most code that walks a state take nothing else.
        settings = flatten(self.center, self.radius, self.options, self.background_frame)
        return torch.tensor(settings, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.center, self.radius, self.options, self.background_frame = unflatten(*state.tolist())

    def _repr_html_(self) -> str:
        return previews.card(self, grid_thumbnails(self._field()))

    def extra_repr(self) -> str:
        rows, width = self.sh.shape
        text = f"shape={tuple(self.links.shape)}, rows={rows}, harmonics={width // 3}"
        if self.background is None or self.background_links is None:
            return text
        return f"{text}, background={(*self.background_links.shape, self.background.shape[1])}"

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Take the state's shapes, or change nothing if its tensors do not make a grid."""
        try:
            take_shapes(self, state, prefix, bool(metadata.get("assign_to_params_buffers")))
        except ValueError as error:
            rest[-1].append(str(error))  # PyTorch's list of errors
            return
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    @classmethod
    def _holding(cls, grid: Grid) -> Self:
        module = cls(2, device="cpu")
        module._hold(grid)
        return module

    def _hold(self, grid: Grid) -> None:
        """Take over a grid of PyTorch tensors, without a copy."""
        self.density, self.sh = nn.Parameter(grid.density), nn.Parameter(grid.sh)
        self.register_buffer("links", grid.links)
        self.register_buffer("occupancy", grid.occupancy, persistent=False)
        self.center, self.radius, self.options = grid.center, grid.radius, grid.options
        self._hold_background(grid.background)

    def _hold_background(self, background: Background | None) -> None:
        if background is None:
            self.register_parameter("background", None)
            self.register_buffer("background_links", None)
            self.background_frame = None
        else:
            self.background = nn.Parameter(background.data)
            self.register_buffer("background_links", background.links)
            self.background_frame = background.frame

    def _successor(self, grid: Grid) -> Self:
        """A module in this one's modes. What `grid` has carried over from this one is copied."""
        module = self._holding(grid)
        for name, parameter in module.named_parameters():
            own = getattr(self, name)
            if parameter.data_ptr() == own.data_ptr():
                parameter.data = parameter.data.clone()
            parameter.requires_grad_(own.requires_grad)
        for name, buffer in list(module.named_buffers()):
            if buffer is getattr(self, name):
                setattr(module, name, buffer.clone())
        return module.train(self.training)

    def _field(self) -> Field:
        values = self.density.detach(), self.sh.detach()
        field = Field(self.links, *values, self.occupancy, self.center, self.radius, self.options)
        if self.background is None:
            return field
        beyond = Background(self.background_links, self.background.detach(), self.background_frame)
        return replace(field, background=beyond)

    def _operands(self, options: Options) -> tuple[Any, ...]:
        settings = flatten(self.center, self.radius, options, self.background_frame)
        return self.links, self.density, self.sh, self.occupancy, settings

    def _changed(self, options: dict[str, Any]) -> Options:
        for name, value in options.items():
            if isinstance(value, Tensor) and value.requires_grad:
                raise ValueError(f"VoxelGrid: the option {name} cannot receive a gradient")
        if options and torch.compiler.is_compiling():
            names = [field.name for field in fields(self.options)]
            merged = {name: getattr(self.options, name) for name in names} | options
            return Options(**{name: _literal(value) for name, value in merged.items()})
        return changed(self.options, options)

    def _march(
        self,
        origins: Tensor,
        directions: Tensor,
        options: Options,
        *,
        sparsity: bool = False,
        anchored: bool = False,
    ) -> Rendering:
        shape = origins.shape[:-1]
        color, depth, alpha, sums = operators.render_rays(
            *self._operands(options),
            self.background_links,
            self.background,
            anchored,
            origins.reshape(-1, 3),
            directions.reshape(-1, 3),
            sparsity,
        )
        sums = sums.view(shape) if sparsity else None
        return Rendering(color.view(*shape, 3), depth.view(shape), alpha.view(shape), sums)

    def _offsets(
        self,
        given: Tensor | None,
        volume: int,
        fraction: float,
        generator: torch.Generator | None,
        operation: str,
        argument: str,
    ) -> Tensor:
        """Those `given`, or else a random run of a `fraction` of `volume`, which wraps."""
        if given is not None:
            self._require_tensor(given, f"{operation}: {argument}")
            return given.reshape(-1).contiguous()
        count = math.ceil(number(fraction, f"{operation}: fraction", 0, 1) * volume)
        start = torch.randint(volume, (1,), generator=generator, device=self.links.device)
        return (start + torch.arange(count, device=start.device)) % volume

    def _require_tensor(self, tensor: object, argument: str) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{argument} must be a torch.Tensor, got {type(tensor)}")
        if tensor.device != self.links.device:
            raise ValueError(
                f"{argument} must be on {self.links.device}, with the grid, got {tensor.device}"
            )

    def _vectors(self, tensor: Tensor, argument: str) -> Tensor:
        self._require_tensor(tensor, argument)
        narrow = tensor.dtype in (torch.float16, torch.bfloat16)
        if narrow and torch.is_autocast_enabled(tensor.device.type):
            tensor = tensor.float()
        if tensor.dtype != torch.float32 or tensor.shape[-1:] != (3,):
            raise ValueError(
                f"{argument} must be float32 [..., 3], got {tensor.dtype} {list(tensor.shape)}"
            )
        return tensor


def _copy(field: Field, device: Device) -> Grid:
    """From tensors of any framework to PyTorch's."""

    def copy(tensor: Any) -> Tensor:
        if isinstance(tensor, Tensor):
            return tensor.detach().to(device, copy=True)
        return torch.tensor(to_numpy(tensor), device=device)

    links, density, sh = map(copy, field.tensors[:3])
    background = field.background and field.background.converted(copy)
    return Grid(links, density, sh, *field.box, field.options, background)


def _ndc_of_rays(options: Options) -> tuple[float, float] | None:
    """Given a frame, the kernels take world rays."""
    return options.ndc if options.ndc_frame is None else None


def _literal(value: Any) -> Any:
    """The compiler turns numbers that vary into symbols, which `Options` cannot check."""
    if isinstance(value, (tuple, list)):
        return tuple(_literal(part) for part in value)
    if isinstance(value, (int, float)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def _gradient(parameter: Tensor, weight: float) -> Tensor | None:
    """Where a term of that weight adds its gradient, if anywhere."""
    if not (weight and parameter.requires_grad):
        return None
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad.detach()
