"""The cameras through which clouds, grids and meshes show themselves."""

import math

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.previews import SIDE

_THUMBNAIL_FOV = 30  # degrees


def views_around(middle: NDArray[np.float64], reach: float) -> dict[str, Camera]:
    """Thumbnails' cameras by their captions, with z up. Each just shows a ball of that radius."""
    sides = {"from +x": (1, 0.3, 0.4), "from −y": (0.3, -1, 0.4), "from +z": (0, -0.3, 1)}
    distance = reach / math.sin(math.radians(_THUMBNAIL_FOV / 2))
    return {
        caption: Camera.look_at(
            middle + np.multiply(side, distance / math.hypot(*side)),
            middle,
            size=(SIDE, SIDE),
            fov_degrees=_THUMBNAIL_FOV,
        )
        for caption, side in sides.items()
    }
