"""The .lkt file. docs/file-formats.md describes it."""

import os
from dataclasses import asdict

import numpy as np

from lightkiln.container import Format, Header, Tensors
from lightkiln.textures.layout import TAP_ROW, TEXEL_DTYPES, WIDTH, Layout, grid_shape
from lightkiln.textures.model import Labels, Model

_FORMAT = Format("lightkiln.texture", 3, "texture", older=(1, 2))
_NAN_CODE = 0x7F  # FP8's, with either sign
# What a file without mips leaves out.
_NO_MIPS: Tensors = {
    "mip_taps": np.zeros((0, *TAP_ROW), np.int8),
    "mip_offsets": np.zeros((0, WIDTH), np.int8),
    "mip_scales": np.ones(2, np.float32),
}


def serialize(model: Model) -> bytes:
    return _FORMAT.serialize(*_contents(model))


def write_model(model: Model, path: str | os.PathLike[str]) -> None:
    _FORMAT.write(path, *_contents(model))


def read_model(path: str | os.PathLike[str]) -> Model:
    return _FORMAT.read(path, _model)


def _contents(model: Model) -> tuple[Header, Tensors]:
    header = {
        "size": model.size,
        "dtype": np.dtype(model.dtype).name,
        "cell": model.layout.cell,
        "features": model.layout.features,
        "hdr": model.hdr,
        **asdict(model.labels),
    }
    absent = _NO_MIPS if model.layout.levels == 1 else {}
    return header, {name: each for name, each in model.tensors().items() if name not in absent}


def _model(header: Header, tensors: Tensors) -> Model:
    if header["version"] == 1:
        header, tensors = _from_version_1(header, tensors)
    labels, tensors = Labels.from_fields(header), _NO_MIPS | tensors
    layout = Layout(
        size=tuple(header["size"]),
        channels=len(labels.channels),
        cell=header["cell"],
        features=tuple(map(tuple, header["features"])),
        levels=1 + len(tensors["mip_offsets"]),
        tap_rows=len(tensors["taps"]) + len(tensors["mip_taps"]),
    )
    dtypes = {dtype.name: dtype for dtype in TEXEL_DTYPES}
    if header["dtype"] not in dtypes:
        raise ValueError(f"dtype must be one of {', '.join(dtypes)}, got {header['dtype']!r}")
    model = Model(layout, dtypes[header["dtype"]], labels, tuple(header["hdr"]), **tensors)
    _check_finite(model)
    return model


def _check_finite(model: Model) -> None:
    for name, tensor in model.tensors().items():
        if name == "ranges":  # A channel with no clamp has infinite limits.
            unbounded = tensor == [np.nan, np.nan, -np.inf, np.inf]
            tensor = np.where(unbounded, 0, tensor)
        is_fp8 = name == "weights" and tensor.dtype == np.uint8
        if (is_fp8 and ((tensor & _NAN_CODE) == _NAN_CODE).any()) or (
            tensor.dtype.kind == "f" and not np.isfinite(tensor).all()
        ):
            raise ValueError(f"{name} has values that are not finite")


def _from_version_1(header: Header, tensors: Tensors) -> tuple[Header, Tensors]:
    """It had one level with a cell of 4, and a tensor for each grid."""
    grids = {4: tensors.pop("fine"), 8: tensors.pop("coarse")}
    for cell, grid in grids.items():
        if grid.ndim != 3 or grid.shape != grid_shape(header["size"], cell, grid.shape[2]):
            raise ValueError(f"a grid of {list(grid.shape)} does not fit the size {header['size']}")
    features = [2 * grid.shape[2] for grid in grids.values()]
    return (
        header | {"cell": 4, "features": [features], "hdr": []},
        tensors | {"latents": np.concatenate([grid.ravel() for grid in grids.values()])},
    )
