"""A COLMAP project: a sparse model, binary or text, with images/ and perhaps masks/."""

import os
from pathlib import Path

from lightkiln.layouts.capture import Capture
from lightkiln.layouts.colmap_models import Model, read_model
from lightkiln.layouts.finder import Finder

LOOKED_FOR = "cameras.bin or .txt in sparse/0, sparse, colmap/sparse/0 or the folder (COLMAP)"

_PLACES = ("sparse", "colmap/sparse", ".")
_PARTS = ("cameras", "images", "points3D", "rigs", "frames")
_SUFFIXES = (".bin", ".txt")
_DEEPEST = 3  # levels from a project down to its model


def read(path: Path, finder: Finder) -> Capture | None:
    found = (_model_folders(finder.path(path, place), finder) for place in _PLACES)
    if not (folders := next(filter(None, found), None)):
        return None
    models = [_read(folder, finder) for folder in folders]
    model = max(models, key=lambda model: len(model.images))
    if not model.images:
        raise ValueError(f"cannot load {model.source}: the COLMAP model has no images")
    notices = []
    if len(models) > 1:
        notices.append(
            f"COLMAP made {len(models)} separate models; using the largest, {model.source}, "
            f"with {len(model.images)} images"
        )
    root, images = _project(path, model, finder)
    shots = model.shots(images, finder.path(root, "masks"), finder)
    return Capture(root, shots, points=model.points, notices=notices)


def _model_folders(place: Path, finder: Finder) -> list[Path]:
    """Its numbered folders, or else itself."""

    def holds_model(folder: Path) -> bool:
        entries = finder.entries(folder)
        # Other programs too leave a cameras.txt beside photos.
        return "cameras.bin" in entries or {"cameras.txt", "images.txt"} <= entries.keys()

    numbered = [path for name, path in finder.entries(place).items() if name.isdecimal()]
    return list(filter(holds_model, numbered)) or list(filter(holds_model, [place]))


def _read(folder: Path, finder: Finder) -> Model:
    entries = finder.entries(folder)
    for suffix in _SUFFIXES:
        names = [part + suffix for part in _PARTS]
        files = {name: entries[name.lower()] for name in names if name.lower() in entries}
        if names[0] in files and names[1] in files:
            return read_model(folder, files, suffix)
    raise FileNotFoundError(f"cannot load {folder}: it has cameras.bin but no images.bin")


def _project(path: Path, model: Model, finder: Finder) -> tuple[Path, Path]:
    """The project's folder, which is above `path` if that names the model, and its images'."""
    names = [image["name"] for image in model.images]
    above = Path(os.path.abspath(model.source)).parents[:_DEEPEST]
    for root in (path, *above):
        for folder in (finder.path(root, "images"), root):
            files = (finder.image(folder, name) for name in names)
            if any(file.is_file() or finder.copies(file) for file in files):
                return root, folder
    return path, path / "images"
