"""The shell that svox2's grid kernels were timed on, its times, and checks of the outputs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.voxels.host_grid import numbered

CAMERA = Camera(
    np.array([[2, -1, 2, -5.4], [2, 2, -1, 2.7], [-1, 2, 2, -5.4]]) / 3,
    1111,
    1111,
    400,
    400,
    800,
    800,
)
SIDE = 512
DENSITY = np.float32(20)
WEIGHT_SETTINGS: dict[str, dict[str, Any]] = {
    "weights": {"stop_threshold": 0.2},
    "weights_unstopped": {"stop_threshold": 0},
    "weights_opaque": {"stop_threshold": 0, "last_sample_opaque": True},
}
# Samples within rounding of a cell's face or of the stop move a few voxels in a million.
_WEIGHT_TOLERANCE = 2e-4
_PROBES = 60


@dataclass(frozen=True)
class Original:
    """svox2 at commit ee80e2c, on an H100 80GB HBM3, with a shell of `SIDE`."""

    milliseconds: dict[str, float]  # its distance transform is not exact
    occupied: int
    dilated: int
    codes: tuple[int, ...]  # how many of -1, -2 and so on
    weights: dict[str, tuple[float, ...]]  # the sum, the non-zeros and, if known, the largest


_KERNELS = ("dilate", "skip", "distance", *WEIGHT_SETTINGS)
ORIGINAL = Original(
    dict(zip(_KERNELS, (1.222, 3.260, 41.8, 7.47, 20.44, 20.63), strict=True)),
    8_925_184,
    9_975_896,
    (532480, 1042944, 2164224, 3719168, 9306112, 14155776, 27262976, 67108864),
    {
        "weights": (40497.15, 1_910_491, 0.037605),
        "weights_unstopped": (50167.18, 9_975_896),
        "weights_opaque": (1139691.2, 11_065_420),
    },
)


class Shell:
    """The voxels from 0.6 to 0.7 away from the middle of the box [-1, 1]³."""

    def __init__(self, side: int) -> None:
        self.side = side
        squares = 100 * (2 * np.arange(side, dtype=np.int32) + 1 - side) ** 2
        across = squares[:, None] + squares
        self.mask = np.stack(
            [(across >= 36 * side**2 - x) & (across <= 49 * side**2 - x) for x in squares]
        )
        self.links, self.rows = numbered(self.mask), int(np.count_nonzero(self.mask))

    def density(self) -> NDArray[np.float32]:
        return np.asarray(self.mask * DENSITY)

    def is_right(self, kernel: str, output: NDArray[Any]) -> bool:
        """Judged by what svox2 gave, so the side must be `SIDE`."""
        if self.rows != ORIGINAL.occupied:
            return False
        if kernel == "dilate":
            return bool(np.count_nonzero(output) == ORIGINAL.dilated and output[self.mask].all())
        if kernel in WEIGHT_SETTINGS:
            found = (output.sum(dtype=np.float64), np.count_nonzero(output), output.max())
            pairs = zip(found, ORIGINAL.weights[kernel], strict=False)
            return all(math.isclose(*pair, rel_tol=_WEIGHT_TOLERANCE) for pair in pairs)
        counts = ORIGINAL.codes if kernel == "skip" else (ORIGINAL.dilated - ORIGINAL.occupied,)
        return (
            np.array_equal(output[self.mask], np.arange(self.rows))
            and all(np.count_nonzero(output == -k) == n for k, n in enumerate(counts, 1))
            and (kernel == "skip" or self._has_exact_distances(output))
        )

    def _has_exact_distances(self, codes: NDArray[np.int32]) -> bool:
        def is_occupied_within(reach: int, voxel: NDArray[np.int64]) -> bool:
            return bool(
                self.mask[tuple(slice(max(i - reach, 0), i + reach + 1) for i in voxel)].any()
            )

        probes = np.random.default_rng(0).integers(0, self.side, (_PROBES, 3))
        return all(
            is_occupied_within(distance, voxel) and not is_occupied_within(distance - 1, voxel)
            for voxel, distance in zip(probes, -codes[tuple(probes.T)], strict=True)
            if not self.mask[tuple(voxel)]
        )
