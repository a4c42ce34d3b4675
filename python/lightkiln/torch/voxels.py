"""Sparse voxel grids with gradients to their values, to rays and to cameras."""

import math
import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightkiln.arguments import integer, number
from lightkiln.camera import Camera
from lightkiln.tensors import to_numpy
from lightkiln.torch import rays
from lightkiln.torch import voxel_operators as operators
from lightkiln.torch.rays import Device, camera_rays
from lightkiln.torch.voxel_training import RMSProp, beta_loss
from lightkiln.voxels import Gradients, Grid, Options, Rendering, Samples, load, resample, updates
from lightkiln.voxels.field import ORIGIN, Field, as_cameras, changed
from lightkiln.voxels.host_grid import check_shape
from lightkiln.voxels.options import Triple

__all__ = ["RMSProp", "VoxelGrid", "beta_loss", "camera_rays"]

_STORED = ("links", "density", "sh")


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
        device = grid.device if device is None else device
        links, density, sh = (
            tensor.detach().to(device, copy=True)
            if isinstance(tensor, Tensor)
            else torch.tensor(to_numpy(tensor), device=device)
            for tensor in grid.tensors[:3]
        )
        return cls._holding(Grid(links, density, sh, *grid.box, grid.options))

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Device = None) -> Self:
        """Read what `lightkiln.voxels.load` does, by default to PyTorch's default device."""
        device = torch.get_default_device() if device is None else device
        return cls.from_grid(load(path, "cpu"), device)

    def to_grid(self) -> Grid:
        """A copy, in PyTorch tensors that need no gradient."""
        links, density, sh = (tensor.clone() for tensor in self._field().tensors[:3])
        return Grid(links, density, sh, self.center, self.radius, self.options)

    def save(self, path: str | os.PathLike[str], **keywords: Any) -> None:
        """See `lightkiln.voxels.Grid.save`."""
        field = self._field()
        Grid(*field.tensors[:3], *field.box, field.options).save(path, **keywords)

    def forward(self, camera: Camera | Sequence[Camera], **options: Any) -> Rendering:
        """What a camera sees, or each of a sequence of one size: see `lightkiln.voxels.render`.

        Gradients reach the grid and any tensor inside a camera. Keywords change the grid's
        `Options` for one call.
        """
        cameras, settings = as_cameras(camera, "VoxelGrid"), self._changed(options)
        if any(each.size != cameras[0].size for each in cameras):
            raise ValueError("VoxelGrid: every camera of a batch must have the same size")
        learning = torch.is_grad_enabled() and (self.density.requires_grad or self.sh.requires_grad)
        # The frame kernel is faster, but has no backward pass and takes its camera from the host.
        if not learning and all(each.packed is not None for each in cameras):
            images = operators.render(
                *self._operands(self.center, settings),
                rays.host_cameras(cameras),
                [each.orthographic for each in cameras],
                *cameras[0].size,
            )
            return Rendering(*(i[0] if isinstance(camera, Camera) else i for i in images))
        # As for that kernel, the box moves to the origin, where float32 is finest.
        anchor, center = (self.center, ORIGIN) if settings.ndc is None else (ORIGIN, self.center)
        pairs = [rays.cast(each, None, settings.ndc, self.links.device, anchor) for each in cameras]
        if isinstance(camera, Camera):
            origins, directions = pairs[0]
        else:
            origins, directions = (torch.stack([pair[i] for pair in pairs]) for i in range(2))
        return self._march(origins, directions, False, center, settings)

    def camera_rays(self, camera: Camera, pixels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The function `camera_rays`, on the grid's device and in its NDC, if it has any."""
        return camera_rays(camera, pixels, ndc=self.options.ndc, device=self.links.device)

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
        return self._march(origins, directions, bool(sparsity), self.center, self._changed(options))

    def sample(self, points: Tensor) -> Samples:
        """The density [..., 1] and harmonics [..., 3B] at world `points`, float32 [..., 3].

        Gradients reach the points too. Outside the box, its border repeats.
        """
        points = self._vectors(points, "sample: points")
        operands = self._operands(self.center, self.options)
        found = operators.sample(*operands, points.reshape(-1, 3))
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
        name = "total_variation_backward"
        if voxels is None:
            volume, device = self.links.numel(), self.links.device
            count = math.ceil(number(fraction, f"{name}: fraction", 0, 1) * volume)
            start = torch.randint(volume, (1,), generator=generator, device=device)
            voxels = (start + torch.arange(count, device=device)) % volume
        self._require_tensor(voxels, f"{name}: voxels")
        updates.total_variation_backward(
            self._field(),
            voxels.reshape(-1).contiguous(),
            density_weight=density_weight,
            sh_weight=sh_weight,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            out=Gradients(_gradient(self.density, density_weight), _gradient(self.sh, sh_weight)),
        )

    def resample(
        self, shape: int | Sequence[int] | None, *, threshold: float, **keywords: Any
    ) -> Self:
        """A new module, which needs a new optimiser: see `lightkiln.voxels.resample`."""
        grid = resample(self._field(), shape, threshold=threshold, **keywords)
        module = self._holding(grid)
        module.density.requires_grad_(self.density.requires_grad)
        module.sh.requires_grad_(self.sh.requires_grad)
        return module.train(self.training)

    def prune(self, *, threshold: float, **keywords: Any) -> Self:
        """`resample` at the grid's own shape."""
        return self.resample(None, threshold=threshold, **keywords)

    def get_extra_state(self) -> Tensor:
        # A tensor, because safetensors and most code that walks a state take nothing else.
        settings = operators.flatten(self.center, self.radius, self.options)
        return torch.tensor(settings, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.center, self.radius, self.options = operators.unflatten(*state.tolist())

    def extra_repr(self) -> str:
        rows, width = self.sh.shape
        return f"shape={tuple(self.links.shape)}, rows={rows}, harmonics={width // 3}"

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Take the state's shapes, or change nothing if its tensors do not make a grid."""
        own = [getattr(self, name) for name in _STORED]
        given = [state.get(prefix + name, getattr(self, name)) for name in _STORED]
        assign, errors = metadata.get("assign_to_params_buffers"), rest[-1]
        try:
            if not all(isinstance(tensor, Tensor) for tensor in given):
                raise TypeError("links, density and sh must be tensors")
            links = given[0].to(given[0].device if assign else self.links.device).contiguous()
            # Only their shapes are checked, and PyTorch fills in the values below.
            density, sh = (links.new_empty(each.shape, dtype=torch.float32) for each in given[1:])
            occupancy = Grid(links, density, sh).occupancy
        except (TypeError, ValueError) as error:
            errors.append(f'"{prefix}links", "{prefix}density" and "{prefix}sh": {error}')
            return
        try:
            if (key := prefix + "_extra_state") in state:
                operators.unflatten(*state[key].tolist())
        except (AttributeError, TypeError, ValueError) as error:
            errors.append(f'"{key}" does not hold a box and options: {error}')
            return
        for tensor, blank in zip(own, (torch.empty_like(links), density, sh), strict=True):
            if tensor.shape != blank.shape:
                _resize(tensor, blank.to(tensor.device))
        del density, sh
        self.occupancy = occupancy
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

    def _field(self) -> Field:
        values = self.density.detach(), self.sh.detach()
        return Field(self.links, *values, self.occupancy, self.center, self.radius, self.options)

    def _operands(self, center: Triple, options: Options) -> tuple[Any, ...]:
        settings = operators.flatten(center, self.radius, options)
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
        self, origins: Tensor, directions: Tensor, sparsity: bool, center: Triple, options: Options
    ) -> Rendering:
        shape = origins.shape[:-1]
        color, depth, alpha, sums = operators.render_rays(
            *self._operands(center, options),
            origins.reshape(-1, 3),
            directions.reshape(-1, 3),
            sparsity,
        )
        sums = sums.view(shape) if sparsity else None
        return Rendering(color.view(*shape, 3), depth.view(shape), alpha.view(shape), sums)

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


def _resize(tensor: Tensor, blank: Tensor) -> None:
    """In place, so that an optimiser made beforehand still holds the grid's parameters."""
    tensor.grad = None
    # While an old graph lives, autograd expects the old shape. A change of dtype makes it forget.
    tensor.data = blank.new_empty(0, dtype=torch.float64)
    tensor.data = blank
