"""PLY and .npy files, read so that what a header claims is never allocated on trust."""

import io
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

# NumPy parses a header as a Python literal, and passes on whatever that raises.
NPY_DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError, SyntaxError, TokenError)
_MOST_NAMES = 4096  # in a PLY header; plyfile is slow over many


def map_npy(path: Path) -> NDArray[Any]:
    """A read-only view of the file, which is never unpickled."""
    with path.open("rb") as file:
        start = file.read(12)
    # After version 1, a header's length has four bytes, and NumPy allocates that to read it.
    is_later = start[:6] == b"\x93NUMPY" and start[6:7] != b"\1"
    if is_later and int.from_bytes(start[8:], "little") > path.stat().st_size:
        raise ValueError("it is not a whole NumPy array of numbers (its header is cut short)")
    try:
        with np.errstate(over="raise"):
            return np.lib.format.open_memmap(path, "r")
    except (*NPY_DAMAGE, RecursionError) as error:
        raise ValueError(f"it is not a whole NumPy array of numbers ({error})") from error


def read_vertices(path: Path) -> dict[str, NDArray[Any]]:
    """The scalar properties of a PLY file's vertices, by their names in lower case.

    Raises ValueError with the cause alone, for the caller to add the file's name.
    """
    import plyfile  # type: ignore[import-untyped]

    size = path.stat().st_size
    if (values := _claimed_values(path)) > size:
        raise ValueError(f"it is truncated or damaged: {size} bytes cannot hold {values} values")
    try:
        with _CappedReader(path, size) as file, np.errstate(over="ignore"):
            data = plyfile.PlyData.read(file)
    except plyfile.PlyElementParseError as error:
        raise ValueError(f"it is truncated or damaged ({error})") from error
    except (plyfile.PlyHeaderParseError, ValueError, OverflowError) as error:
        raise ValueError(f"it is not a valid PLY file ({error})") from error
    if "vertex" not in data:
        raise ValueError("it has no vertex element")
    rows = data["vertex"].data
    return {name.lower(): rows[name] for name in rows.dtype.names if rows[name].dtype != object}


def _claimed_values(path: Path) -> int:
    """Each takes a byte or more. A row without properties counts as one, as it takes time."""
    elements: list[list[int]] = []  # the rows and the properties of each
    with path.open(encoding="latin-1") as lines:
        for line in lines:
            match line.split():
                case ["end_header"]:
                    break
                case ["element", _, count]:
                    if not (count.isdecimal() and len(count) < 20):
                        raise ValueError(f"it is not a valid PLY file (a count is {count:.20})")
                    elements.append([int(count), 0])
                case ["property", *_] if elements:
                    elements[-1][1] += 1
    if len(elements) + sum(properties for _, properties in elements) > _MOST_NAMES:
        raise ValueError(f"it has more than the limit of {_MOST_NAMES} elements and properties")
    return sum(rows * max(properties, 1) for rows, properties in elements)


class _CappedReader(io.BufferedReader):
    """A read allocates all that it asks for, and plyfile asks for what a list's length claims."""

    def __init__(self, path: Path, size: int) -> None:
        super().__init__(io.FileIO(path))
        self._size = size

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size and min(size, self._size))
