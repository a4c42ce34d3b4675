"""What our file formats share: safetensors with a versioned JSON header and a checksum.

docs/file-formats.md describes the bytes.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from lightkiln.files import replacing

Header: TypeAlias = dict[str, Any]
Tensors: TypeAlias = dict[str, NDArray[Any]]
_Content = TypeVar("_Content")

_HEADER_KEY = "lightkiln"
_TYPES = {"BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64", "F16", "F32", "F64"}
# What a field of the wrong type, length or size raises in a format's `build`.
_BAD_FIELD = (LookupError, TypeError, ArithmeticError, RecursionError, json.JSONDecodeError)


@dataclass(frozen=True)
class Format:
    """One kind of file. `name` and `version` go in the header, and `noun` in messages."""

    name: str
    version: int
    noun: str
    older: tuple[int, ...] = ()  # versions that `read` also passes on

    def recognises(self, path: Path) -> bool:
        """Whether `path` starts like a file of this kind. It may still be damaged."""
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return self.name.encode() in file.read(4096)

    def serialize(self, header: Header, tensors: Mapping[str, NDArray[Any]]) -> bytes:
        return safetensors.numpy.save(*self._contents(header, tensors))

    def write(
        self, path: str | os.PathLike[str], header: Header, tensors: Mapping[str, NDArray[Any]]
    ) -> None:
        contents, metadata = self._contents(header, tensors)
        with replacing(path) as temporary:
            try:
                safetensors.numpy.save_file(contents, temporary, metadata)
            except safetensors.SafetensorError as error:
                raise OSError(f"cannot write {path}: {error}") from error

    def _contents(
        self, header: Header, tensors: Mapping[str, NDArray[Any]]
    ) -> tuple[Tensors, dict[str, str]]:
        dense = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        fields = {"format": self.name, "version": self.version, **header}
        text = json.dumps(fields, separators=(",", ":"))
        return dense | {"crc32": _checksum(text, dense)}, {_HEADER_KEY: text}

    def read(
        self, path: str | os.PathLike[str], build: Callable[[Header, Tensors], _Content]
    ) -> _Content:
        """Check the file and pass its contents to `build`, whose errors gain the file's name."""
        path = Path(path)
        with loading(path):
            with path.open("rb") as file:
                start = file.read(4096)
            try:
                return build(*self._parse(path))
            except safetensors.SafetensorError as error:
                if f'"{_HEADER_KEY}"'.encode() in start:
                    raise ValueError("it is truncated or damaged") from error
                raise ValueError(f"it is not a lightkiln {self.noun}") from error
            except _BAD_FIELD as error:
                raise ValueError(f"its header is damaged ({error!r})") from error

    def _parse(self, path: Path) -> tuple[Header, Tensors]:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(_HEADER_KEY, "{}")
            header = json.loads(text)
            if not isinstance(header, dict) or header.get("format") != self.name:
                raise ValueError(f"it is not a lightkiln {self.noun}")
            if header["version"] not in (*self.older, self.version):
                raise ValueError(
                    f"it has format version {header['version']}, "
                    f"and this lightkiln reads {self.version}; upgrade lightkiln"
                )
            tensors = {}
            for name in file.keys():  # noqa: SIM118
                if (kind := file.get_slice(name).get_dtype()) not in _TYPES:
                    raise ValueError(f"it is damaged: {name} has the type {kind}")
                tensors[name] = file.get_tensor(name)
        if not np.array_equal(tensors.pop("crc32"), _checksum(text, tensors)):
            raise ValueError("it is damaged: the checksum does not match")
        return header, tensors


@contextmanager
def loading(path: Path) -> Iterator[None]:
    """Require a file that is not empty, and name it in any ValueError that the block raises."""
    if not path.exists():
        raise FileNotFoundError(f"cannot load {path}: no such file")
    if not path.is_file():
        raise OSError(f"cannot load {path}: it is not a file")
    if path.stat().st_size == 0:
        raise ValueError(f"cannot load {path}: it is empty")
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error


def _checksum(header: str, tensors: Tensors) -> NDArray[np.uint32]:
    checksum = zlib.crc32(header.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].data, checksum)
    return np.array([checksum], np.uint32)
