"""What lies beyond a grid's box. docs/voxel-model.md gives the mathematics."""

from collections.abc import Callable
from dataclasses import dataclass

from lightkiln import previews
from lightkiln.tensors import Tensor
from lightkiln.voxels.options import Frame


@dataclass(frozen=True, eq=False)
class Background:
    """Concentric spheres of colour and density, from the unit sphere out to infinity.

    links: int32 [2R, R], by longitude and latitude. A negative link is empty, and any other is a
        row of `data`.
    data: float32 [rows, layers, 4]: red, green and blue as a first harmonic, then the density per
        world unit.
    frame: where the unit sphere lies. By default it is the ellipsoid inside the grid's box.
    """

    links: Tensor
    data: Tensor
    frame: Frame | None = None

    def __repr__(self) -> str:
        return previews.summary(self, {"links": self.links, "data": self.data})

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Background":
        return Background(convert(self.links), convert(self.data), self.frame)
