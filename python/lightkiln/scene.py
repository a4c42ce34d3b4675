"""Images with their cameras. See docs/scenes.md."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightkiln import previews
from lightkiln.arguments import number
from lightkiln.camera import Camera
from lightkiln.images import as_rgba

_Paths = Iterable[str | os.PathLike[str] | None]


class Points(NamedTuple):
    """Points on a scene's surfaces, as structure from motion leaves them, outliers included."""

    positions: NDArray[np.float64]  # [N, 3]
    colors: NDArray[np.uint8]  # [N, 3]

    def __repr__(self) -> str:
        return previews.summary(self, self._asdict())


class Scene:
    """Views of one subject: a camera, an image and a name each, and whether it is held out.

    An image is [H, W] or [H, W, 1 to 4], in uint8, uint16 or floats from 0 to 1, and has its
    camera's size. It is held as uint8 [H, W, 4] with straight alpha.

    masks: for each view, None or bool [H, W] that is False where its pixels are to be ignored.
    points: a sparse cloud of the scene.
    near: the depth of the nearest surface in any view.
    box: the lowest and the highest corner of a box that holds the subject, [2, 3].
    files, mask_files: for each view, None or the file that its image or mask stands for.
    """

    def __init__(
        self,
        cameras: Iterable[Camera],
        images: Iterable[ArrayLike],
        names: Iterable[str] | None = None,
        is_test: Iterable[bool] | None = None,
        *,
        masks: Iterable[ArrayLike | None] | None = None,
        points: Points | None = None,
        near: float | None = None,
        box: ArrayLike | None = None,
        files: _Paths | None = None,
        mask_files: _Paths | None = None,
    ) -> None:
        self.cameras = tuple(cameras)
        count = len(self.cameras)
        self.images = tuple(as_rgba(image, f"images[{at}]") for at, image in enumerate(images))
        self.names = tuple(map(str, range(count) if names is None else names))
        self.is_test = (False,) * count if is_test is None else tuple(map(bool, is_test))
        masks = [None] * count if masks is None else masks
        self.masks = tuple(_mask(mask, f"masks[{at}]") for at, mask in enumerate(masks))
        self.points = None if points is None else _points(points)
        self.near = None if near is None else number(near, "near")
        if self.near is not None and self.near <= 0:
            raise ValueError(f"near must be positive, got {near}")
        self.box = None if box is None else _box(box)
        self.files, self.mask_files = _paths(files, count), _paths(mask_files, count)
        for name in ("images", "names", "is_test", "masks", "files", "mask_files"):
            if (length := len(getattr(self, name))) != count:
                raise ValueError(f"{name} must have one entry per camera ({count}), got {length}")
        for at, (camera, image) in enumerate(zip(self.cameras, self.images, strict=True)):
            if not isinstance(camera, Camera):
                raise TypeError(f"cameras[{at}] must be a Camera, got {type(camera).__name__}")
            if image.shape[1::-1] != camera.size:
                raise ValueError(
                    f"images[{at}] must be {camera.width}x{camera.height} like its camera, "
                    f"got {image.shape[1]}x{image.shape[0]}"
                )
            if (mask := self.masks[at]) is not None and mask.shape != image.shape[:2]:
                raise ValueError(
                    f"masks[{at}] must be {list(image.shape[:2])} like its image, "
                    f"got {list(mask.shape)}"
                )

    def __len__(self) -> int:
        return len(self.cameras)

    def __repr__(self) -> str:
        held_out = sum(self.is_test)
        return f"<Scene: {len(self) - held_out} training and {held_out} test views>"

    def _repr_html_(self) -> str:
        thumbnails = (
            (self.names[at] + " (test)" * self.is_test[at], previews.sampled(self.images[at]))
            for at in previews.spread(len(self), 2 * previews.MOST_VIEWS)
        )
        sizes = sorted({camera.size for camera in self.cameras})
        facts = [" to ".join(dict.fromkeys(f"{w}x{h}" for w, h in sizes[:1] + sizes[-1:]))]
        if masked := sum(mask is not None for mask in self.masks):
            facts.append(f"{masked} with a mask")
        if self.points is not None:
            facts.append(f"{len(self.points.positions):,} points")
        return previews.card(self, thumbnails, ", ".join(facts))

    @property
    def train(self) -> "Scene":
        """The views to fit, sharing this scene's images."""
        return self._split(False)

    @property
    def test(self) -> "Scene":
        """The held-out views, of which there may be none."""
        return self._split(True)

    def _split(self, is_test: bool) -> "Scene":
        kept = [at for at, flag in enumerate(self.is_test) if flag == is_test]
        return Scene(
            [self.cameras[at] for at in kept],
            [self.images[at] for at in kept],
            [self.names[at] for at in kept],
            [is_test] * len(kept),
            masks=[self.masks[at] for at in kept],
            points=self.points,
            near=self.near,
            box=self.box,
            files=[self.files[at] for at in kept],
            mask_files=[self.mask_files[at] for at in kept],
        )


def _mask(mask: ArrayLike | None, name: str) -> NDArray[np.bool_] | None:
    if mask is None:
        return None
    if (flags := np.asarray(mask)).dtype != bool:
        raise ValueError(f"{name} must be bool, got {flags.dtype}")
    return flags


def _points(points: Points) -> Points:
    if not isinstance(points, Points):
        raise TypeError(f"points must be Points, got {type(points).__name__}")
    positions, colors = np.asarray(points.positions, np.float64), np.asarray(points.colors)
    if positions.shape[1:] != (3,):
        raise ValueError(f"points.positions must be [N, 3], got {list(positions.shape)}")
    if not np.isfinite(positions).all():
        raise ValueError("points.positions must be finite")
    if colors.dtype != np.uint8 or colors.shape != positions.shape:
        raise ValueError(
            f"points.colors must be uint8 {list(positions.shape)}, "
            f"got {colors.dtype} {list(colors.shape)}"
        )
    return Points(positions, colors)


def _box(box: ArrayLike) -> NDArray[np.float64]:
    corners = np.array(box, np.float64)
    if corners.shape != (2, 3):
        raise ValueError(f"box must be [2, 3], got {list(corners.shape)}")
    if not (np.isfinite(corners).all() and (corners[0] < corners[1]).all()):
        raise ValueError(f"box must be a lower and a higher finite corner, got {corners.tolist()}")
    return corners


def _paths(paths: _Paths | None, count: int) -> tuple[Path | None, ...]:
    paths = [None] * count if paths is None else paths
    return tuple(None if path is None else Path(path).absolute() for path in paths)
