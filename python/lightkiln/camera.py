"""The camera that every renderer takes. docs/cameras.md gives the conventions."""

import math
import operator
import sys
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightkiln import previews
from lightkiln.arguments import numbers
from lightkiln.images import MAX_SIDE
from lightkiln.lens import Distortion

# Poses are often stored with three or four digits.
_ORTHONORMAL_TOLERANCE = 1e-2


@dataclass(frozen=True, eq=False)
class Camera:
    """A pinhole or orthographic camera with OpenCV axes: x right, y down, z forward.

    `camera_to_world` is 4x4 or 3x4, and is held as a read-only 4x4 float64 array. `fx`, `fy`,
    `cx` and `cy` are in pixels, with the first pixel's centre at (0.5, 0.5). If `orthographic`,
    `fx` and `fy` are pixels per world unit. Otherwise the lens may have a `distortion`.

    A PyTorch tensor, for the pose or an intrinsic, is held as it is and its values are never
    read, so it stays differentiable, on its device and safe to capture in a graph.

    `packed` is the pose's first three rows, then fx, fy, cx and cy, as 16 floats. It is None if
    the camera holds a PyTorch tensor.
    """

    camera_to_world: Any
    fx: Any
    fy: Any
    cx: Any
    cy: Any
    width: int
    height: int
    orthographic: bool = False
    distortion: Distortion | None = None
    packed: tuple[float, ...] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        given = (self.camera_to_world, self.fx, self.fy, self.cx, self.cy)
        holds_tensor = any(_is_torch(value) for value in given)
        # torch.compile turns host values into symbols, which have nothing to check yet.
        traced = holds_tensor and sys.modules["torch"].compiler.is_compiling()
        pose = _pose(self.camera_to_world, traced)
        intrinsics = {
            "fx": _intrinsic(self.fx, "fx", traced, positive=True),
            "fy": _intrinsic(self.fy, "fy", traced, positive=True),
            "cx": _intrinsic(self.cx, "cx", traced),
            "cy": _intrinsic(self.cy, "cy", traced),
        }
        if self.distortion is not None:
            if not isinstance(self.distortion, Distortion):
                raise TypeError(f"distortion must be a Distortion, got {self.distortion!r}")
            if self.orthographic:
                raise ValueError("an orthographic camera cannot have distortion")
        bends = self.distortion is not None and any(self.distortion.packed)
        packed = None if holds_tensor else (*pose[:3].ravel().tolist(), *intrinsics.values())
        fields = {
            "camera_to_world": pose,
            **intrinsics,
            "width": _side(self.width, "width"),
            "height": _side(self.height, "height"),
            "orthographic": bool(self.orthographic),
            "distortion": self.distortion if bends else None,
            "packed": packed,
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        parts = [f"{self.width}x{self.height}" + " orthographic" * self.orthographic]
        if self.distortion is not None:
            parts.append("fisheye" if self.distortion.fisheye else "distorted")
        if _is_torch(pose := self.camera_to_world):
            parts.append(f"pose {previews.outline(pose)}")
        else:
            eye, forward = (
                ", ".join(map(previews.outline, column))
                for column in (pose[:3, 3], pose[:3, 2].round(3))
            )
            parts.append(f"at ({eye}), facing ({forward})")
        intrinsics = {"fx": self.fx, "fy": self.fy, "cx": self.cx, "cy": self.cy}
        parts += [f"{name} {previews.outline(value)}" for name, value in intrinsics.items()]
        return f"<Camera: {', '.join(parts)}>"

    def _repr_html_(self) -> str:
        pose = np.array2string(np.array(self.camera_to_world.tolist()), None, 4, True)
        lens = f"\n{self.distortion}" if self.distortion else ""
        return previews.card(self, text=f"camera_to_world\n{pose}{lens}")

    @property
    def size(self) -> tuple[int, int]:
        """(width, height)."""
        return self.width, self.height

    @classmethod
    def look_at(
        cls,
        eye: ArrayLike,
        target: ArrayLike,
        up: ArrayLike = (0, 0, 1),
        *,
        size: tuple[int, int],
        fov_degrees: float = 50,
    ) -> Self:
        """A camera at `eye` with `target` in the middle. `fov_degrees` spans the width."""
        width, height = _size(size)
        if not 0 < fov_degrees < 180:
            raise ValueError(f"fov_degrees must be between 0 and 180, got {fov_degrees}")
        position = _vector(eye, "eye")
        forward = _unit(_vector(target, "target") - position, "eye and target must differ")
        right = np.cross(forward, _unit(_vector(up, "up"), "up must not be zero"))
        right = _unit(right, "up must not be parallel to the line from eye to target", 1e-9)
        pose = np.column_stack([right, np.cross(forward, right), forward, position])
        focal = width / (2 * math.tan(math.radians(fov_degrees) / 2))
        return cls(pose, focal, focal, width / 2, height / 2, width, height)

    def resized(self, size: tuple[int, int]) -> Self:
        """The same view, stretched to `size`, which is (width, height)."""
        width, height = _size(size)
        x, y = width / self.width, height / self.height
        return replace(
            self,
            fx=self.fx * x,
            fy=self.fy * y,
            cx=self.cx * x,
            cy=self.cy * y,
            width=width,
            height=height,
        )

    def jittered(self, jitter: ArrayLike) -> Self:
        """The camera whose pixel p sees what this one has at p + 0.5 − `jitter`, an (x, y)."""
        x, y = numbers(jitter, "jitter", 2)
        return replace(self, cx=self.cx + x, cy=self.cy + y)

    def on_host(self) -> Self:
        """The same camera with the present values of any PyTorch tensors. It waits for them."""
        if self.packed is not None:
            return self
        given = {name: getattr(self, name) for name in ("camera_to_world", "fx", "fy", "cx", "cy")}
        return replace(self, **{name: v.tolist() for name, v in given.items() if _is_torch(v)})


def orbit(
    center: ArrayLike,
    radius: float,
    count: int,
    *,
    size: tuple[int, int],
    elevation_degrees: float = 25,
    up: ArrayLike = (0, 0, 1),
    fov_degrees: float = 50,
) -> list[Camera]:
    """`count` cameras that face `center` from `radius` away, anticlockwise about `up`."""
    if not 0 < radius < math.inf:
        raise ValueError(f"radius must be positive and finite, got {radius}")
    if not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"count must be a positive integer, got {count!r}")
    if not -90 < elevation_degrees < 90:
        raise ValueError(f"elevation_degrees must be between -90 and 90, got {elevation_degrees}")
    target = _vector(center, "center")
    pole = _unit(_vector(up, "up"), "up must not be zero")
    # The circle starts toward the world axis that is furthest from the pole.
    side = np.cross(pole, np.eye(3)[np.abs(pole).argmin()])
    side /= np.linalg.norm(side)
    angles = np.linspace(0, 2 * math.pi, count, endpoint=False)[:, None]
    circle = np.cos(angles) * np.cross(side, pole) + np.sin(angles) * side
    elevation = math.radians(elevation_degrees)
    eyes = target + radius * (math.cos(elevation) * circle + math.sin(elevation) * pole)
    return [Camera.look_at(eye, target, pole, size=size, fov_degrees=fov_degrees) for eye in eyes]


def _is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _on_host(value: Any, name: str) -> NDArray[np.float64]:
    """A finite float64 copy."""
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
        value = value.get()  # CuPy refuses to copy implicitly.
    try:
        array = np.asarray(value).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        got = type(value).__name__
        raise TypeError(f"{name} must be a number or an array of numbers, got {got}") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {array[~np.isfinite(array)][0]}")
    return array


def _pose(value: Any, traced: bool) -> Any:
    if _is_torch(value):
        pose = value
    else:
        pose = np.array(value, np.float64) if traced else _on_host(value, "camera_to_world")
    if tuple(pose.shape) not in ((4, 4), (3, 4)):
        raise ValueError(f"camera_to_world must be [4, 4] or [3, 4], got {list(pose.shape)}")
    if _is_torch(value):
        return pose
    matrix = np.eye(4)
    matrix[:3] = pose[:3]
    if traced:
        return matrix
    if len(pose) == 4 and np.abs(pose[3] - matrix[3]).max() > _ORTHONORMAL_TOLERANCE:
        raise ValueError(
            f"camera_to_world's last row must be [0, 0, 0, 1], got {pose[3].tolist()}; "
            "is it transposed?"
        )
    error = np.abs(pose[:3, :3].T @ pose[:3, :3] - np.eye(3)).max()
    if not error <= _ORTHONORMAL_TOLERANCE:
        raise ValueError(
            f"camera_to_world's axes must be orthonormal within {_ORTHONORMAL_TOLERANCE}, "
            f"got an error of {error:.3g}; remove any scale or shear"
        )
    matrix.flags.writeable = False  # `packed` would not follow a change.
    return matrix


def _intrinsic(value: Any, name: str, traced: bool, *, positive: bool = False) -> Any:
    if _is_torch(value):
        if value.numel() != 1:
            raise ValueError(f"{name} must be one number, got shape {list(value.shape)}")
        return value
    if traced:
        return value
    array = _on_host(value, name)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, got shape {list(array.shape)}")
    if positive and array.item() <= 0:
        raise ValueError(f"{name} must be positive, got {array.item()}")
    return array.item()


def _side(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not 1 <= value <= MAX_SIDE:
        raise ValueError(f"{name} must be 1 to {MAX_SIDE}, got {value}")
    return value if isinstance(value, int) else operator.index(value)


def _size(size: tuple[int, int]) -> tuple[int, int]:
    try:
        width, height = size
    except (TypeError, ValueError):
        raise TypeError(f"size must be (width, height), got {size!r}") from None
    return _side(width, "width"), _side(height, "height")


def _vector(value: ArrayLike, name: str) -> NDArray[np.float64]:
    vector = _on_host(value, name)
    if vector.shape != (3,):
        raise ValueError(f"{name} must be [3], got {list(vector.shape)}")
    return vector


def _unit(vector: NDArray[np.float64], complaint: str, shortest: float = 0) -> NDArray[np.float64]:
    length = math.hypot(*vector)
    if length <= shortest:
        raise ValueError(complaint)
    return vector / length
