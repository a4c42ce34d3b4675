"""A reader of .lkt files with NumPy alone, from docs/file-formats.md and docs/texture-model.md."""

import json

import numpy as np


def read(path):
    """The file's header and tensors."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    index = json.loads(data[8:start])
    header = json.loads(index.pop("__metadata__")["lightkiln"])
    dtypes = {"U8": "u1", "I8": "i1", "F16": "<f2", "F32": "<f4", "U32": "<u4"}
    return header, {
        name: np.frombuffer(
            data[start:][slice(*entry["data_offsets"])], dtypes[entry["dtype"]]
        ).reshape(entry["shape"])
        for name, entry in index.items()
    }


def levels(path):
    """Each level's values, after step 6, for int8 or float16 weights."""
    header, tensors = read(path)
    digits = np.unpackbits(tensors["latents"], bitorder="little")
    taps, offsets = tensors["taps"].astype(float), [np.zeros(64)]
    if "mip_taps" in tensors:
        taps = np.concatenate([taps, tensors["mip_taps"] * tensors["mip_scales"][0]])
        offsets += list(tensors["mip_offsets"] * tensors["mip_scales"][1])
    weights = tensors["weights"] * tensors["weight_scales"][:, None].astype(float)
    pairs, cell, first_tap, grids = iter(header["features"]), 0, 0, []

    for level, offset in enumerate(offsets):
        width, height = (max(1, side >> level) for side in header["size"])
        cell, first_tap = cell // 2, first_tap + cell**2
        if cell == 0:
            cell, first_tap = (2, len(taps) - 5) if level else (header["cell"], 0)
            grids = []
            *counts, fine_bits = [*next(pairs), 4][:3]
            for s, features, bits in zip((cell, 2 * cell), counts, (fine_bits, 4), strict=True):
                shape = -(-height // s), -(-width // s), features, bits
                codes = digits[: np.prod(shape)].reshape(shape) @ 2 ** np.arange(bits)
                digits = digits[-(-np.prod(shape) // 8) * 8 :]
                grids.append((codes * (16 >> bits) + (8 >> bits) - 7.5) / 8)

        y, x = np.mgrid[:height, :width]
        right, down = ((at[..., None] % (2 * cell) + 0.5) / (2 * cell) for at in (x, y))
        values = np.tile(offset, (height, width, 1)).astype(float)
        for c, (i, j) in enumerate([(0, 0), (1, 0), (0, 1), (1, 1)]):
            fine, coarse = (
                grid[(y // s + j) % grid.shape[0], (x // s + i) % grid.shape[1]][
                    ..., np.arange(n) % grid.shape[2]
                ]
                for grid, s, n in zip(grids, (cell, 2 * cell), (48, 16), strict=True)
            )
            values[..., :48] += taps[first_tap + cell * (y % cell) + x % cell, c] * fine
            values[..., 48:] += (right if i else 1 - right) * (down if j else 1 - down) * coarse

        for first in (0, 64, 128):
            values = values @ weights[first : first + 64].T + tensors["biases"][first : first + 64]
            values = values * np.clip(values / 3 + 0.5, 0, 1) if first < 128 else values
        scale, bias, low, high = tensors["ranges"].T
        values = np.clip(values[..., : len(scale)] * scale + bias, low, high)
        curved = values[..., header["hdr"]]
        values[..., header["hdr"]] = np.sign(curved) * np.minimum((2 ** abs(curved) - 1) / 4, 65504)
        yield values
