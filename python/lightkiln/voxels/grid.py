"""`Grid`, and its files."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from lightkiln import _native, previews
from lightkiln.camera import Camera
from lightkiln.devices import device_name, device_number
from lightkiln.files import check_writable
from lightkiln.tensors import INT, Tensor, allocator, device_of, to_numpy, upload
from lightkiln.voxels import checkpoint, preview, rendering, sampling, storage
from lightkiln.voxels.background import Background
from lightkiln.voxels.calibration import Calibration
from lightkiln.voxels.field import Field, changed
from lightkiln.voxels.host_grid import HostGrid
from lightkiln.voxels.options import Frame, Options, box
from lightkiln.voxels.rendering import Rendering
from lightkiln.voxels.sampling import Samples
from lightkiln.voxels.volumes import find_occupancy, skip_codes


class Grid(Field):
    """A sparse grid of densities and spherical harmonics that fills the box `center ± radius`.

    links: int32 [X, Y, Z], with sides of at least 2. A negative link is empty, whatever its value,
        and any other is a row of the next two.
    density: float32 [M, 1], per world unit.
    sh: float32 [M, 3B], with B = 1, 4 or 9 harmonics for red, then green, then blue.
    background: what lies beyond the box, on the same device.

    The tensors are contiguous, of any framework, and held without a copy. `density` and `sh` may be
    changed in place, but which links are empty must not be. Making a grid waits for the GPU.
    """

    calibration: Calibration | None = None  # from a `fit` that refined its views; not saved

    def __init__(
        self,
        links: Tensor,
        density: Tensor,
        sh: Tensor,
        center: float | Sequence[float] = 0.0,
        radius: float | Sequence[float] = 1.0,
        options: Options | None = None,
        background: Background | None = None,
    ) -> None:
        options = Options() if options is None else options
        if not isinstance(options, Options):
            raise TypeError(f"Grid: options must be an Options, got {type(options)}")
        middle, half = box(center, radius)
        device_of(links, "Grid: links")
        stray = allocator(links)((1,), INT)
        _native.voxels_check((links, density, sh, None, stray), None, (middle, half))
        if found := int(to_numpy(stray)[0]) % 2**32:
            raise ValueError(
                f"Grid: links must be below the {density.shape[0]} rows, got {found - 1}"
            )
        if background is not None:
            _check_background(background, density, options)
        occupancy = find_occupancy(links, None, None, "Grid")
        super().__init__(links, density, sh, occupancy, middle, half, options, background)

    def __repr__(self) -> str:
        sides, (rows, width) = "x".join(map(str, self.shape)), self.sh.shape
        extra = " in NDC" if self.options.ndc else " with a background" if self.background else ""
        return f"<Grid: {sides}{extra}, {rows:,} rows of {width // 3} harmonics, on {self.device}>"

    def _repr_html_(self) -> str:
        return previews.card(self, preview.grid_thumbnails(self))

    @property
    def device(self) -> str:
        return device_name(device_of(self.links, "links"))

    def with_options(self, **options: Any) -> Self:
        """The same tensors, with some `Options` changed."""
        grid = copy.copy(self)
        object.__setattr__(grid, "options", changed(self.options, options))
        return grid

    def to(self, device: object) -> "Grid":
        """A copy, in `lightkiln.Array`s."""
        number = device_number(device)

        def copied(tensor: Tensor) -> Tensor:
            return upload(to_numpy(tensor), number)

        links, density, sh = map(copied, self.tensors[:3])
        background = self.background and self.background.converted(copied)
        return Grid(links, density, sh, *self.box, self.options, background)

    def render(self, camera: Camera | Sequence[Camera], **keywords: Any) -> Rendering:
        """See `lightkiln.voxels.render`."""
        return rendering.render(self, camera, **keywords)

    def render_rays(self, origins: Tensor, directions: Tensor, **keywords: Any) -> Rendering:
        """See `lightkiln.voxels.render_rays`."""
        return rendering.render_rays(self, origins, directions, **keywords)

    def sample(self, points: Tensor, **keywords: Any) -> Samples:
        """See `lightkiln.voxels.sample`."""
        return sampling.sample(self, points, **keywords)

    def save(
        self, path: str | os.PathLike[str], *, precision: float | None = storage.DEFAULT_PRECISION
    ) -> None:
        """Write a .lkv file, or an svox2 checkpoint if the suffix is .npz.

        A .lkv file rounds harmonics in steps of `precision`, and moves a large density by at most
        that share of itself; 0 keeps every value. svox2's has float16 harmonics, and no options.
        """
        check_writable(path)
        storage.write(path, on_host(self, skip_codes(self.links)), precision=precision)


def load(path: str | os.PathLike[str], device: object = None) -> Grid:
    """Read a .lkv file, an svox2 .npz, or the grid in a checkpoint of `fit`."""
    number = device_number(device)
    is_checkpoint = checkpoint.FORMAT.recognises(Path(path))
    return on_device(checkpoint.read(path).grid if is_checkpoint else storage.read(path), number)


def on_device(held: HostGrid, device: int) -> Grid:
    links, density, sh = (upload(array, device) for array in (held.links, held.density, held.sh))
    skip_codes(links, out=links)
    background = held.background and held.background.converted(lambda each: upload(each, device))
    return Grid(links, density, sh, held.center, held.radius, held.options, background)


def on_host(grid: Grid, links: Tensor) -> HostGrid:
    """With other `links`, which may differ in their codes."""
    links, density, sh = map(to_numpy, (links, grid.density, grid.sh))
    background = grid.background and grid.background.converted(to_numpy)
    return HostGrid(links, density, sh, *grid.box, grid.options, background)


def _check_background(background: Background, density: Tensor, options: Options) -> None:
    if not isinstance(background, Background):
        raise TypeError(f"Grid: background must be a Background, got {type(background)}")
    if not isinstance(background.frame, Frame | None):
        raise TypeError(f"Grid: background.frame must be a Frame, got {background.frame!r}")
    if options.ndc is not None:
        raise ValueError("Grid: a grid in NDC reaches infinity, so it cannot have a background")
    tensors = (background.links, background.data, None, None, None, None, density)
    _native.voxels_background_sample(tensors, None, "Grid")
    if (largest := to_numpy(background.links).max()) >= (rows := background.data.shape[0]):
        raise ValueError(f"Grid: background.links must be below the {rows} rows, got {largest}")
