"""The cameras that `voxels render` moves around a grid when it has no scene."""

import math

import numpy as np

from lightkiln.camera import Camera
from lightkiln.cli import drawing
from lightkiln.viewer import orbits
from lightkiln.voxels import Grid


def path_for(
    grid: Grid,
    frames: int | None,
    size: tuple[int, int] | None,
    up: drawing.Axis | None,
    elevation: float | None,
    arc: float | None,
) -> list[Camera]:
    """An orbit around a bounded grid, one among a capture's cameras, or a sway before it."""
    count, pixels = frames or drawing.FRAMES, size or drawing.SIZE
    turns = np.linspace(0, 2 * math.pi, count, endpoint=False)
    if grid.options.ndc is not None:
        if (up, elevation, arc) != (None, None, None):
            raise ValueError("--up, --elevation and --arc are for orbits; this grid faces forward")
        return orbits.sway(grid, turns, pixels)
    if grid.background is None or grid.background.frame is None:
        if arc is not None:
            raise ValueError("--arc is for a fitted unbounded scene, which knows its front")
        return orbits.orbit_around(*orbits.grid_ball(grid), count, pixels, up, elevation)
    angles = turns if arc is None else math.radians(arc) / 2 * np.sin(turns)
    tilt = math.radians(elevation if elevation is not None else 0 if arc else orbits.ELEVATION)
    return orbits.circle(grid.background.frame, angles, tilt, pixels, up)
