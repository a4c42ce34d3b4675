"""The .lkt file. docs/file-formats.md describes it."""

import os
from dataclasses import asdict

import numpy as np

from lightkiln.container import Format, Header, Tensors
from lightkiln.textures.model import Labels, Model

_FORMAT = Format("lightkiln.texture", 1, "texture")


def serialize(model: Model) -> bytes:
    return _FORMAT.serialize(_header(model), model.tensors())


def write_model(model: Model, path: str | os.PathLike[str]) -> None:
    _FORMAT.write(path, _header(model), model.tensors())


def read_model(path: str | os.PathLike[str]) -> Model:
    return _FORMAT.read(path, _model)


def _header(model: Model) -> Header:
    return {"size": model.size, "dtype": np.dtype(model.dtype).name, **asdict(model.labels)}


def _model(header: Header, tensors: Tensors) -> Model:
    labels = Labels.from_fields(header)
    return Model(tuple(header["size"]), np.dtype(str(header["dtype"])), labels, **tensors)
