"""The images of one material, with a record of what was done to them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.images import read_stored_image
from lightkiln.textures.material import HALF_MAX, MAX_MAP_CHANNELS
from lightkiln.textures.tones import white


@dataclass(frozen=True)
class Image:
    source: str  # what messages call it
    pixels: NDArray[Any]  # [H, W, C]: uint8, uint16 or float32
    letters: str  # which of RGBA each channel is; grey is "R", and grey with alpha "RA"

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def is_transparent(self) -> bool:
        return "A" in self.letters and bool((self.pixels[..., -1] != white(self.pixels)).any())


class Reader:
    """Decodes each file once, however many maps draw on it."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.warnings: list[str] = []  # those notes that tell of changed values
        self._images: dict[Path, Image] = {}

    def warn(self, note: str) -> None:
        self.notes.append(note)
        self.warnings.append(note)

    def read(self, path: Path, source: str = "") -> Image:
        if path not in self._images:
            self._images[path] = self._decode(path, source or path.name)
        return self._images[path]

    def select(self, image: Image, letters: str) -> Image:
        """Channels as a GPU samples them: grey is R, G and B, and a missing alpha is opaque."""
        if letters == image.letters:
            return image
        is_grey = "G" not in image.letters
        pixels = np.empty((*image.pixels.shape[:2], len(letters)), image.pixels.dtype)
        for channel, letter in enumerate(letters):
            stored = 0 if is_grey and letter != "A" else image.letters.find(letter)
            if stored >= 0:
                pixels[..., channel] = image.pixels[..., stored]
            else:
                fill = int(letter == "A")
                pixels[..., channel] = fill * white(pixels)
                self.notes.append(f"{image.source} has no {letter} channel: took it as {fill}")
        return Image(image.source, pixels, letters)

    def _decode(self, path: Path, source: str) -> Image:
        pixels, names, _ = read_stored_image(path)
        if "RY" in names:
            raise ValueError(f"{path} holds luminance and chroma: save it as RGB")
        if names in (tuple("RGBZ"), tuple("RGBAZ")):  # Depth would pass for alpha.
            pixels = pixels[..., :-1]
            self.notes.append(f"skipped part of {source}: its Z channel")
        count = pixels.shape[2]
        if count > MAX_MAP_CHANNELS:
            raise ValueError(
                f"{path} has {count} channels, and the limit for one image is {MAX_MAP_CHANNELS}"
            )
        if pixels.dtype == np.float32:
            beyond = pixels.size - np.count_nonzero(np.abs(pixels) <= HALF_MAX)
            if beyond:
                pixels = np.nan_to_num(pixels.clip(-HALF_MAX, HALF_MAX), copy=False)
                self.warn(
                    f"clamped {beyond} value{'s' if beyond > 1 else ''} of {source} "
                    f"to the range of float16 (at most {HALF_MAX} in size; NaN becomes 0)"
                )
        return Image(source, pixels, "RA" if names[1:] == ("A",) else "RGBA"[:count])
