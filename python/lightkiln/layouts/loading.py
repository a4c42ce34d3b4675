"""Recognising a scene's layout."""

import os
from pathlib import Path

from lightkiln.arguments import integer, number
from lightkiln.images import MAX_SIDE
from lightkiln.layouts import blender, colmap, llff, nsvf, photos, transforms
from lightkiln.layouts.assembly import assemble
from lightkiln.layouts.finder import Finder
from lightkiln.scene import Scene

# In order of precedence. Each has `read`, which gives None for another layout, and `LOOKED_FOR`.
_LAYOUTS = (blender, transforms, colmap, nsvf, llff, photos)


def load_scene(
    path: str | os.PathLike[str], *, downscale: float | None = None, test_every: int | None = None
) -> Scene:
    """Read a data set, keeping its units and its world. docs/scenes.md lists the layouts.

    downscale: what to divide the images' sides by. By default the smallest power of two that
        brings them to 1600 or less.
    test_every: hold out every such image by name, from the first, or none if 0. By default the
        layout's own split, or else every 8th.
    """
    path, downscale = Path(path), check_options(downscale, test_every)
    if not path.exists():
        raise FileNotFoundError(f"cannot load {path}: no such file or folder")
    finder = Finder()
    for layout in _LAYOUTS:
        if capture := layout.read(path, finder):
            return assemble(path, capture, downscale, test_every)
    raise ValueError(
        f"cannot load {path}: unknown scene layout; looked for "
        + "; ".join(layout.LOOKED_FOR for layout in _LAYOUTS)
    )


def check_options(downscale: float | None, test_every: int | None) -> float | None:
    """Gives `downscale` as a float."""
    factor = None if downscale is None else number(downscale, "downscale", 1, MAX_SIDE)
    if test_every is not None and integer(test_every, "test_every", 0) == 1:
        raise ValueError("test_every must be 0 or at least 2, got 1, which leaves nothing to fit")
    return factor
