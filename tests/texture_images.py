"""Small images for the tests of loading."""

import numpy as np

from lightkiln.images import write_image


def noise(count, dtype=np.uint8, size=(6, 8), seed=0):
    values = np.random.default_rng(seed).random((*size, count))
    scale = 4 if np.issubdtype(dtype, np.floating) else np.iinfo(dtype).max
    return (values * scale).astype(dtype)


def write(folder, images):
    for name, pixels in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_image(folder / name, pixels)
    return folder


GREY, RGB, RGBA = noise(1, seed=1), noise(3, seed=3), noise(4, seed=4)
