"""The .lkt file: safetensors with a JSON header. docs/file-formats.md describes it."""

import json
import os
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from lightkiln.files import replacing
from lightkiln.textures.model import Labels, Model

FORMAT, VERSION = "lightkiln.texture", 1
_HEADER_KEY = "lightkiln"


def serialize(model: Model) -> bytes:
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in model.tensors().items()}
    header = {
        "format": FORMAT,
        "version": VERSION,
        "size": model.size,
        "dtype": np.dtype(model.dtype).name,
        **asdict(model.labels),
    }
    text = json.dumps(header, separators=(",", ":"))
    return safetensors.numpy.save(
        tensors | {"crc32": _checksum(text, tensors)}, {_HEADER_KEY: text}
    )


def write_model(model: Model, path: str | os.PathLike[str]) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(serialize(model))


def read_model(path: str | os.PathLike[str]) -> Model:
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"cannot load {path}: no such file")
    if not path.is_file():
        raise OSError(f"cannot load {path}: it is not a file")
    with path.open("rb") as file:
        start = file.read(4096)
    try:
        return _parse(path)
    except safetensors.SafetensorError as error:
        ours = f'"{_HEADER_KEY}"'.encode() in start
        cause = "it is truncated or damaged" if ours else "it is not a lightkiln texture"
        raise ValueError(f"cannot load {path}: {cause if start else 'it is empty'}") from error
    except (KeyError, TypeError, RecursionError, json.JSONDecodeError) as error:
        raise ValueError(f"cannot load {path}: its header is damaged ({error!r})") from error
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error


def _parse(path: Path) -> Model:
    with safetensors.safe_open(path, "numpy") as file:
        text = (file.metadata() or {}).get(_HEADER_KEY, "{}")
        header = json.loads(text)
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise ValueError("it is not a lightkiln texture")
        if header["version"] != VERSION:
            raise ValueError(
                f"it has format version {header['version']}, and this lightkiln reads {VERSION}; "
                "upgrade lightkiln"
            )
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if not np.array_equal(tensors.pop("crc32"), _checksum(text, tensors)):
        raise ValueError("it is damaged: the checksum does not match")
    labels = Labels.from_fields(header)
    return Model(tuple(header["size"]), np.dtype(str(header["dtype"])), labels, **tensors)


def _checksum(header: str, tensors: dict[str, NDArray[Any]]) -> NDArray[np.uint32]:
    checksum = zlib.crc32(header.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].data, checksum)
    return np.array([checksum], np.uint32)
