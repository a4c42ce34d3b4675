"""Photos alone, whose cameras are found by structure from motion."""

from pathlib import Path

from lightkiln.images import read_image
from lightkiln.layouts.capture import Capture, listed
from lightkiln.layouts.colmap_models import find_model
from lightkiln.layouts.finder import IMAGE_SUFFIXES, Finder

LOOKED_FOR = f"photos in images/ or the folder ({' '.join(IMAGE_SUFFIXES)})"

_FEWEST = 3
_SMALLEST_SHARE = 1 / 3  # of the photos; a smaller model is a fragment of the scene


def read(path: Path, finder: Finder) -> Capture | None:
    photos = find(path, finder)
    return pose(path, photos, finder) if photos else None


def find(path: Path, finder: Finder) -> list[Path]:
    return finder.images(finder.path(path, "images")) or finder.images(path)


def pose(path: Path, photos: list[Path], finder: Finder) -> Capture:
    if len(photos) < _FEWEST:
        raise ValueError(
            f"cannot load {path}: it has no cameras, and finding them takes at least {_FEWEST} "
            f"photos, got {len(photos)}"
        )
    for photo in photos:
        read_image(photo)  # A damaged one is better named before the slow part than after.
    folder = photos[0].parent
    model = find_model(folder, photos)
    placed = {image["name"] for image in model.images}
    outcome = f"COLMAP placed {len(placed)} of {len(photos)} photos"
    if len(placed) < max(_FEWEST, _SMALLEST_SHARE * len(photos)):
        raise ValueError(
            f"cannot load {path}: {outcome}, which is too few; they must be sharp, overlap well, "
            "and show a still, textured subject from different positions"
        )
    if left := [photo.name for photo in photos if photo.name not in placed]:
        outcome += f", leaving out {listed(left)}"
    shots = model.shots(folder, finder.path(path, "masks"), finder)
    notice = f"{outcome}; `lightkiln poses` saves the cameras, so that they are found only once"
    return Capture(path, shots, points=model.points, notices=[notice])
