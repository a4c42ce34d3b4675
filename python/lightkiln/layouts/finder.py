"""The files that paths mean, though they were written on another system."""

import re
from pathlib import Path

IMAGE_SUFFIXES = (".png", ".webp", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".tga")
DYNAMIC_MASK = "dynamic_mask_"  # instant-ngp's prefix


class Finder:
    """Ignores letter case and the direction of slashes. It lists each folder once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, Path]] = {}

    def entries(self, folder: Path) -> dict[str, Path]:
        """A folder's contents by their names in lower case."""
        if folder not in self._listings:
            paths = sorted(folder.iterdir()) if folder.is_dir() else []
            self._listings[folder] = {path.name.lower(): path for path in paths}
        return self._listings[folder]

    def path(self, folder: Path, written: str) -> Path:
        """It need not exist."""
        for part in Path(written.replace("\\", "/")).parts:
            exact = folder / part
            folder = exact if exact.exists() else self.entries(folder).get(part.lower(), exact)
        return folder

    def image(self, folder: Path, written: str) -> Path:
        """Like `path`, for a name that may lack its suffix."""
        found = (self.path(folder, written + suffix) for suffix in ("", *IMAGE_SUFFIXES))
        return next((file for file in found if file.is_file()), self.path(folder, written))

    def images(self, folder: Path) -> list[Path]:
        """Those directly in a folder, by name, without masks and hidden files."""
        return [
            file
            for file in (sorted(folder.iterdir()) if folder.is_dir() else [])
            if file.suffix.lower() in IMAGE_SUFFIXES
            and not file.name.lower().startswith((".", DYNAMIC_MASK))
            and file.is_file()
        ]

    def reduced_folders(self, folder: Path) -> dict[int, Path]:
        """For images/, the likes of images_4/ by their factors."""
        pattern = re.compile(re.escape(folder.name.lower()) + r"_([1-9][0-9]?)")
        return {
            int(match[1]): path
            for name, path in self.entries(folder.parent).items()
            if (match := pattern.fullmatch(name))
        }

    def copies(self, file: Path) -> dict[int, Path]:
        """The reduced copies of an image that lies in images/ or below, by their factors."""
        folder = next((path for path in file.parents if path.name.lower() == "images"), None)
        if folder is None:
            return {}
        name = file.relative_to(folder)
        return {
            factor: copy
            for factor, reduced in self.reduced_folders(folder).items()
            for written in (name.with_suffix(""), name)
            if (copy := self.image(reduced, str(written))).is_file()
        }

    def mask(self, folder: Path, name: str) -> Path | None:
        """The mask of a.jpg in `folder`: a.jpg.png, as COLMAP has it, or else a.png or the like."""
        if not folder.is_dir():
            return None
        found = (self.image(folder, stem) for stem in (f"{name}.png", name.rpartition(".")[0]))
        return next((file for file in found if file.is_file()), None)

    def dynamic_mask(self, file: Path) -> Path | None:
        """instant-ngp's mask beside an image, which is black where pixels are kept."""
        return self.entries(file.parent).get(f"{DYNAMIC_MASK}{file.stem}.png".lower())
