"""Materials from a folder, an image, a manifest or a glTF file. docs/materials.md has the rules."""

import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from lightkiln.files import check_regular
from lightkiln.textures.folders import open_folder, open_image
from lightkiln.textures.gltf import open_gltf
from lightkiln.textures.manifest import open_manifest
from lightkiln.textures.material import Material
from lightkiln.textures.plain_names import distinct_plain_names
from lightkiln.textures.reader import Reader

_OPENERS = {".json": open_manifest, ".gltf": open_gltf, ".glb": open_gltf}


def load_material(path: str | os.PathLike[str], name: str | None = None) -> Material:
    """Load one material from a folder of maps, an image, a .json manifest, a .gltf or a .glb.

    name: which of several: a key of `load_materials`, or the name that the file gives it.

    Raises OSError if `path` cannot be opened, and ValueError if it holds no such material, a
    damaged or missing image, or more than `MAX_CHANNELS` channels. Warns of each image that it
    resamples or clamps.
    """
    materials = _Materials(Path(path))
    return materials.load(materials.choose(name))


def load_materials(path: str | os.PathLike[str]) -> Mapping[str, Material]:
    """Every material of a source: a glTF file's by name, UDIM tiles by number, or the only one.

    Each key is a plain file name on any system, and distinct in any letter case. A material is
    decoded each time it is indexed and is not kept; its errors and warnings come then.
    """
    return _Materials(Path(path))


class _Materials(Mapping[str, Material]):
    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise FileNotFoundError(f"cannot load {path}: no such file or folder")
        if path.is_dir():
            offers = open_folder(path)
        else:
            check_regular(path)
            offers = _OPENERS.get(path.suffix.lower(), open_image)(path)
        keys = distinct_plain_names([name for name, _ in offers])
        self._path = path
        self._offers = dict(zip(keys, offers, strict=True))

    def choose(self, name: str | None) -> str:
        if name in self._offers:
            return name
        keys = [key for key, (original, _) in self._offers.items() if name in (None, original)]
        if len(keys) == 1:
            return keys[0]
        named = "" if name is None else f" named {name!r}"
        problem = f"{len(keys)} materials{named}" if keys else f"no material{named}"
        raise ValueError(
            f"{self._path} holds {problem}: choose one of {', '.join(keys or self)} "
            "with name= (--material on the command line)"
        )

    def load(self, key: str) -> Material:
        reader = Reader()
        material = self._offers[key][1](reader)
        for note in dict.fromkeys(reader.warnings):
            warnings.warn(note, stacklevel=3)
        return material

    def __getitem__(self, key: str) -> Material:
        return self.load(key)

    def __contains__(self, key: object) -> bool:
        return key in self._offers  # Mapping's own would decode the material.

    def __iter__(self) -> Iterator[str]:
        return iter(self._offers)

    def __len__(self) -> int:
        return len(self._offers)

    def __repr__(self) -> str:
        return f"<materials of {self._path}: {', '.join(self)}>"
