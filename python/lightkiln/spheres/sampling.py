"""Several rays for each pixel. One ray leaves every outline jagged, as a sphere's rim is hard."""

from functools import reduce
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

_MOST_SAMPLES = 8
_LONGEST_SIDE = 4096  # of the finer image, which bounds what sampling adds to memory


def require_samples(samples: int, caller: str) -> None:
    if not (isinstance(samples, Integral) and 1 <= samples <= _MOST_SAMPLES):
        raise ValueError(
            f"{caller}: samples must be an integer from 1 to {_MOST_SAMPLES}, got {samples!r}"
        )


def affordable(samples: int, size: tuple[int, int]) -> int:
    """`samples` along each side of a pixel, or fewer in a large image."""
    return max(1, min(int(samples), _LONGEST_SIDE // max(size)))


def averaged(fine: NDArray[np.float32], samples: int) -> NDArray[np.float32]:
    """The mean of each square of `samples` by `samples`. Slices are quicker than `mean`'s axes."""
    rows = reduce(np.add, (fine[at::samples] for at in range(samples)))
    return reduce(np.add, (rows[:, at::samples] for at in range(samples))) / np.float32(samples**2)
