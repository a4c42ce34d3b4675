"""The real spherical harmonics of degrees 0, 1 and 2."""

import numpy as np

from lightkiln.reference.voxels.grids import Floats

CONSTANT = np.sqrt(1 / (4 * np.pi))
LINEAR = np.sqrt(3 / (4 * np.pi))
MIXED = np.sqrt(15 / (4 * np.pi))
ZONAL = np.sqrt(5 / (16 * np.pi))


def harmonics(directions: Floats, count: int) -> Floats:
    """[Q, count]: the first harmonics at unit directions [Q, 3]."""
    x, y, z = directions.T
    values = [
        np.full_like(x, CONSTANT),
        -LINEAR * y,
        LINEAR * z,
        -LINEAR * x,
        MIXED * x * y,
        -MIXED * y * z,
        ZONAL * (2 * z**2 - x**2 - y**2),
        -MIXED * x * z,
        MIXED / 2 * (x**2 - y**2),
    ]
    return np.column_stack(values[:count])


def harmonics_backward(directions: Floats, d_harmonics: Floats) -> Floats:
    """[Q, 3]: the gradient of those polynomials for (x, y, z), given [Q, count]."""
    x, y, z = directions.T
    zero, one = np.zeros_like(x), np.ones_like(x)
    slopes = [
        np.array([zero, zero, zero]),
        -LINEAR * np.array([zero, one, zero]),
        LINEAR * np.array([zero, zero, one]),
        -LINEAR * np.array([one, zero, zero]),
        MIXED * np.array([y, x, zero]),
        -MIXED * np.array([zero, z, y]),
        ZONAL * np.array([-2 * x, -2 * y, 4 * z]),
        -MIXED * np.array([z, zero, x]),
        MIXED * np.array([x, -y, zero]),
    ]
    return np.asarray(np.einsum("qb,baq->qa", d_harmonics, slopes[: d_harmonics.shape[1]]))
