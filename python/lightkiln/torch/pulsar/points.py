"""Point clouds drawn as spheres, from PyTorch3D's cameras, rasterizers and clouds.

Those objects are read through their attributes alone, so PyTorch3D need not be installed.
"""

import math
from collections.abc import Sequence
from operator import index
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightkiln.torch.pulsar.renderer import Renderer

# The attributes read from each class of camera, beside R, T, znear and zfar.
_LENSES = {
    "FoVPerspectiveCameras": ("fov", "degrees"),
    "PerspectiveCameras": ("focal_length", "principal_point"),
    "FoVOrthographicCameras": ("min_x", "max_x", "min_y", "max_y"),
    "OrthographicCameras": ("focal_length", "principal_point"),
}
_OVERRIDES = {"R", "T", "znear", "zfar"}.union(*_LENSES.values())
_ITEM_SHAPES = {"R": (3, 3), "T": (3,), "principal_point": (2,)}


def _error(message: str) -> ValueError:
    return ValueError(f"PulsarPointsRenderer: {message}")


def _kind(cameras: Any) -> str:
    for base in type(cameras).__mro__:
        if base.__name__ in _LENSES:
            return base.__name__
    raise _error(f"cameras must be one of {', '.join(_LENSES)}, got {type(cameras).__name__}")


def _size(image_size: Any) -> tuple[int, int]:
    """(width, height) from a side or from (height, width)."""
    try:
        height, width = image_size if isinstance(image_size, Sequence) else (image_size,) * 2
        return index(width), index(height)
    except (TypeError, ValueError):
        raise _error(f"image_size must be an int or (height, width), got {image_size!r}") from None


def _per_cloud(name: str, value: Any, clouds: int) -> Tensor:
    """`value` as [clouds, ...], from one item or one for each cloud. It stays on its device."""
    if not isinstance(value, Tensor):
        # float64, so that gamma = 1e-5 is not rounded to below its limit.
        value = torch.tensor(value, dtype=torch.float64, device="cpu")
    given, item = list(value.shape), _ITEM_SHAPES.get(name, ())
    if name == "focal_length" and value.ndim == 2 and value.shape[1] in (1, 2):
        value = value[:, 0]  # pixels are square
    if value.shape not in (item, (1, *item), (clouds, *item)):
        shape = ", ".join(["B", *map(str, item)])
        raise _error(f"{name} must be [{shape}] with B=1 or B={clouds} (the clouds), got {given}")
    expanded: Tensor = value.expand(clouds, *item)
    return expanded


def _per_point(name: str, value: Tensor, counts: list[int]) -> list[Tensor]:
    """One [count] for each cloud, from a scalar, from [N], or from [B, N] padded at the end."""
    if value.ndim == 0 or all(value.shape == (count,) for count in counts):
        return [value.expand(count) for count in counts]
    if value.ndim == 2 and len(value) in (1, len(counts)) and value.shape[1] == max(counts):
        rows = value.expand(len(counts), -1)
        return [row[:count] for row, count in zip(rows, counts, strict=True)]
    raise _error(
        f"{name} must be a number, [N] or [B, N] for clouds of {counts} points, "
        f"got {list(value.shape)}"
    )


def _read(columns: dict[str, Tensor]) -> dict[str, list[float]]:
    """Equally long tensors as numbers, waiting once for each device that holds any."""
    numbers: dict[str, list[float]] = {}
    for device in {column.device for column in columns.values()}:
        names = [name for name, column in columns.items() if column.device == device]
        rows = torch.stack([columns[name].detach() for name in names]).tolist()
        numbers.update(zip(names, rows, strict=True))
    return numbers


def _attributes(cameras: Any, overrides: dict[str, Any], clouds: int) -> dict[str, Tensor]:
    kind = _kind(cameras)
    if "focal_length" in _LENSES[kind] and hasattr(cameras, "in_ndc") and not cameras.in_ndc():
        raise _error(f"{kind} must be given in NDC, got in_ndc=False")
    attributes = {}
    for name in ("R", "T", "znear", "zfar", *_LENSES[kind]):
        value = overrides.get(name)
        if value is None:
            value = getattr(cameras, name, None)
        if value is None:
            raise _error(f"{name} is required: this {kind} has none, so pass it by keyword")
        attributes[name] = _per_cloud(name, value, clouds)
    return attributes


def _check_centred(numbers: dict[str, list[float]]) -> None:
    for axis in "xy":
        for low, high in zip(numbers[f"min_{axis}"], numbers[f"max_{axis}"], strict=True):
            if not math.isclose(low, -high, rel_tol=1e-6):
                raise _error(
                    f"the view must be centred, min_{axis} = -max_{axis}, got {low:g} and {high:g}"
                )


def _camera_vectors(
    kind: str, attributes: dict[str, Tensor], size: tuple[int, int], device: torch.device
) -> Tensor:
    """[B, 13] for `Renderer`."""

    def get(name: str) -> Tensor:
        return attributes[name].to(device, torch.float32)

    rotation = get("R")
    # Not a matrix product, which TF32 or autocast would round.
    eye = -(rotation * get("T")[:, None]).sum(2)
    # PyTorch3D's x points left and its y up; Pulsar's rows are flipped afterwards.
    rows = torch.cat([-rotation[:, :2, :2], rotation[:, :2, 2:]], 2).flatten(1)

    if "Orthographic" in kind:
        focal = eye.new_zeros(len(eye))
    else:
        # The sensor lies just before the near plane. From about 32 up, float32 absorbs the 1e-6.
        near = get("znear").detach()
        focal = torch.minimum(near - 1e-6, near * (1 - 2**-22))

    offset = eye.new_zeros(len(eye), 2)
    if kind == "FoVPerspectiveCameras":
        angle = torch.where(get("degrees") != 0, torch.deg2rad(get("fov")), get("fov"))
        sensor = 2 * focal * torch.tan(angle / 2)
    elif kind == "FoVOrthographicCameras":
        sensor = get("max_x") - get("min_x")
    else:
        sensor = (2 * focal if kind == "PerspectiveCameras" else 2) / get("focal_length")
        x, y = get("principal_point").unbind(1)
        offset = torch.stack([x * (size[0] / 2), y * (size[1] / 2)], 1)
    return torch.cat([eye, rows, focal[:, None], sensor[:, None], offset], 1)


def _world_radii(kind: str, radii: Tensor, points: Tensor, vectors: Tensor) -> Tensor:
    """[B, N] radii that give near and far points the same size on the screen."""
    if "Orthographic" in kind:
        return radii
    distances: Tensor = torch.linalg.vector_norm(points - vectors[:, None, :3], dim=2)
    return radii * distances / (vectors[:, 9:10] * (2 if kind == "FoVPerspectiveCameras" else 1))


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack` that does not copy a lone tensor."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def _join(batches: Sequence[Tensor]) -> Tensor:
    """Batches of Pulsar's images as one, the way up that PyTorch3D has them."""
    return (batches[0] if len(batches) == 1 else torch.cat(list(batches))).flip(1)


class PulsarPointsRenderer(nn.Module):
    """Takes the place of PyTorch3D's class of this name.

    `rasterizer` gives `cameras` and `raster_settings`, whose `image_size` is an int or
    (height, width) and whose `radius` is a number, [N] or [B, N]. `compositor` is ignored.
    Other keywords go to the `Renderer`, which is the attribute `renderer`.
    """

    def __init__(
        self,
        rasterizer: Any,
        compositor: Any = None,
        n_channels: int = 3,
        max_num_spheres: int = 1_000_000,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.rasterizer = rasterizer
        self._size = _size(rasterizer.raster_settings.image_size)
        self._orthographic = "Orthographic" in _kind(rasterizer.cameras)
        self._channels = n_channels
        self.renderer = Renderer(
            *self._size,
            max_num_spheres,
            orthogonal_projection=self._orthographic,
            right_handed_system=False,
            n_channels=n_channels,
            **kwargs,
        )

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Also moves the rasterizer, whose cameras are not parameters or buffers."""
        super().to(*args, **kwargs)
        self.rasterizer = self.rasterizer.to(self._device)
        return self

    @property
    def _device(self) -> torch.device:
        return self.renderer.get_buffer("device_tracker").device

    def forward(self, point_clouds: Any, **kwargs: Any) -> Tensor | tuple[Tensor, Tensor | None]:
        """Images [B, H, W, K] of the B clouds, whose sizes may differ.

        `gamma` is required, as one number or one for each cloud, and so are `znear` and `zfar`
        if the cameras have none. `cameras`, or any attribute of theirs, may be replaced by
        keyword. `radius_world=True` takes the radius in world units. `bg_col` defaults to zeros,
        `opacity` is shaped like the radius, and other keywords go to `Renderer.forward`.
        """
        for name in ("first_R_then_T", "min_depth", "max_depth"):
            if name in kwargs:
                raise _error(f"{name} cannot be given: it follows from the cameras")
        if kwargs.get("gamma") is None:
            raise _error("gamma is required, one for each cloud")
        points, features = point_clouds.points_list(), point_clouds.features_list()
        if not points:
            raise _error("point_clouds must hold at least one cloud")
        if features is None:
            raise _error("point_clouds must have features, which are the colours")
        clouds, counts, device = len(points), [len(cloud) for cloud in points], self._device
        if any(cloud.device != device for cloud in points):
            raise RuntimeError(
                f"PulsarPointsRenderer: point_clouds must be on {device} (the renderer's device), "
                f"got {points[0].device}"
            )

        cameras = kwargs.pop("cameras", self.rasterizer.cameras)
        kind = _kind(cameras)
        if ("Orthographic" in kind) != self._orthographic:
            built = "orthographic" if self._orthographic else "perspective"
            raise _error(f"cameras must be {built}, as at construction, got {kind}")
        settings = self.rasterizer.raster_settings
        if _size(settings.image_size) != self._size:
            raise _error(
                f"image_size must be {self._size[::-1]}, as at construction, "
                f"got {settings.image_size}"
            )

        overrides = {name: kwargs.pop(name) for name in _OVERRIDES & kwargs.keys()}
        attributes = _attributes(cameras, overrides, clouds)
        attributes["gamma"] = _per_cloud("gamma", kwargs.pop("gamma"), clouds)
        on_host = ("gamma", "znear", "zfar", *_LENSES["FoVOrthographicCameras"])
        numbers = _read({name: attributes[name] for name in on_host if name in attributes})
        if kind == "FoVOrthographicCameras":
            _check_centred(numbers)
        vectors = _camera_vectors(kind, attributes, self._size, device)

        def per_point(name: str, value: Any) -> list[Tensor]:
            values = torch.as_tensor(value, dtype=torch.float32, device=device)
            return _per_point(name, values, counts)

        radii = per_point("radius", settings.radius)
        radius_world = kwargs.pop("radius_world", False)
        opacity = kwargs.pop("opacity", None)
        opacities = None if opacity is None else per_point("opacity", opacity)
        if kwargs.get("bg_col") is None:
            kwargs["bg_col"] = vectors.new_zeros(self._channels)

        def render(part: slice) -> Any:
            positions, sizes = _stack(points[part]), _stack(radii[part])
            return self.renderer(
                positions,
                _stack(features[part]),
                sizes if radius_world else _world_radii(kind, sizes, positions, vectors[part]),
                vectors[part],
                gamma=numbers["gamma"][part.start],
                max_depth=numbers["zfar"][part.start],
                min_depth=numbers["znear"][part.start],
                opacity=None if opacities is None else _stack(opacities[part]),
                **kwargs,
            )

        # Every call waits for the device to check its arguments, so alike clouds share one.
        alike = zip(counts, numbers["gamma"], numbers["znear"], numbers["zfar"], strict=True)
        step = clouds if len(set(alike)) == 1 else 1
        results = [render(slice(first, first + step)) for first in range(0, clouds, step)]
        if isinstance(results[0], Tensor):
            return _join(results)
        images, infos = zip(*results, strict=True)
        return _join(images), None if infos[0] is None else _join(infos)
