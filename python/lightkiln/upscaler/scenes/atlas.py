"""The image textures of the scenes, each a square tile with its mips."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightkiln.images import read_image
from lightkiln.tensors import Tensor, upload
from lightkiln.upscaler.scenes.tables import TILE_SIDE, Floats
from lightkiln.upscaler.scenes.textures import dead_leaves, noise

_GENERATORS = (noise, dead_leaves) * 16
_SUFFIXES = {".bmp", ".exr", ".hdr", ".jpeg", ".jpg", ".png", ".tga", ".tif", ".tiff", ".webp"}
_CROPS, _CANDIDATE_CROPS = 3, 8  # of each image at each scale
_LEAST_CONTRAST = 0.002  # a standard deviation; a crop is blank if half of its blocks have less


@dataclass(frozen=True, eq=False)
class Atlas:
    """Made by `texture_atlas`."""

    texels: NDArray[np.uint8]  # [tiles, texels of all levels, 4]: 256 √light, and a spare byte
    means: Floats  # [tiles, 3]
    generated: int  # the tiles after these are crops of images
    validation: bool
    _copies: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False)

    def __repr__(self) -> str:
        use = "validation" if self.validation else "training"
        return f"<Atlas: {len(self.texels)} tiles for {use}, {self.generated} of them generated>"

    def on(self, device: int) -> Tensor:
        """The texels on a device, uploaded on first use."""
        if device not in self._copies:
            self._copies[device] = upload(self.texels, device)
        return self._copies[device]


def texture_atlas(materials: Iterable[Path] = (), *, validation: bool = False) -> Atlas:
    """Generated textures, and crops of every image in `materials`, which are files or folders.

    The result depends on the arguments alone. `validation` generates different textures.
    """
    if isinstance(materials, str | os.PathLike):
        raise TypeError(f"materials must be a list of paths, got the single path {materials}")
    paths = [path for material in materials for path in _image_paths(Path(material))]
    rng = np.random.default_rng(0)
    tiles = [crop for path in paths for crop in _crops(_read_colors(path), rng)]
    tiles[:0] = _generated_tiles(bool(validation))
    return Atlas(
        texels=np.stack([_pyramid(tile) for tile in tiles]),
        means=np.array([tile.mean(axis=(0, 1)) for tile in tiles]),
        generated=len(_GENERATORS),
        validation=validation,
    )


@cache
def _generated_tiles(validation: bool) -> list[Floats]:
    rng = np.random.default_rng(int(validation))
    return [generate(rng).astype(np.float32) for generate in _GENERATORS]


def _image_paths(material: Path) -> list[Path]:
    if not material.is_dir():
        return [material]
    paths = sorted(path for path in material.rglob("*") if path.suffix.lower() in _SUFFIXES)
    if not paths:
        raise ValueError(f"{material} holds no images")
    return paths


def _read_colors(path: Path) -> Floats:
    """Roughly linear [H, W, 3] within [0, 1]."""
    pixels = read_image(path)
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    if pixels.dtype.kind == "u":
        return np.asarray(np.square(pixels / np.float32(np.iinfo(pixels.dtype).max)))
    light = np.clip(np.nan_to_num(pixels), 0, 1e6)
    return np.asarray(light / (light + 2 * np.median(light) + 1e-6))


def _halve(image: Floats) -> Floats:
    height, width = image.shape[0] // 2 * 2, image.shape[1] // 2 * 2
    rows = image[0:height:2, :width] + image[1:height:2, :width]
    return (rows[:, 0::2] + rows[:, 1::2]) / 4


def _crops(image: Floats, rng: np.random.Generator) -> Iterator[Floats]:
    """The most detailed of some random crops, at full size and at each half that fills a tile."""
    short = [(0, max(TILE_SIDE - side, 0)) for side in image.shape[:2]]
    image = np.pad(image, [*short, (0, 0)], mode="symmetric")
    while min(image.shape[:2]) >= TILE_SIDE:
        room = np.array(image.shape[:2]) - TILE_SIDE + 1
        corners = np.unique(rng.integers(0, room, (_CANDIDATE_CROPS, 2)), axis=0)
        crops = [image[y : y + TILE_SIDE, x : x + TILE_SIDE] for y, x in corners]
        crops.sort(key=lambda crop: -float(np.abs(np.diff(crop[::4], axis=1)).mean()))
        for crop in crops[:_CROPS]:
            blocks = crop[::4, ::4].reshape(8, TILE_SIDE // 32, 8, -1, 3)
            if np.median(blocks.std(axis=(1, 3)).max(axis=-1)) > _LEAST_CONTRAST:
                yield _with_full_range(crop)
        image = _halve(image)


def _with_full_range(crop: Floats) -> Floats:
    """Normal and roughness maps are detailed but faint, so their floor is lowered too."""
    low, high = np.percentile(crop[::4, ::4], (0.5, 99.8), axis=(0, 1))
    return np.asarray(np.clip((crop - 0.7 * low) / ((high - 0.7 * low).max() + 1e-6), 0, 1))


def _pyramid(tile: Floats) -> NDArray[np.uint8]:
    levels = [tile]
    while len(levels[-1]) > 1:
        levels.append(_halve(levels[-1]))
    light = np.concatenate([level.reshape(-1, 3) for level in levels])
    codes = np.minimum(np.rint(256 * np.sqrt(light)), 255).astype(np.uint8)
    return np.pad(codes, [(0, 0), (0, 1)])
