"""svox2's .npz checkpoints. docs/file-formats.md lists what is read and what is refused."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from lightkiln.files import replacing
from lightkiln.stored_arrays import NPY_DAMAGE
from lightkiln.voxels.background import Background
from lightkiln.voxels.host_grid import HostGrid, check_background_links, check_shape
from lightkiln.voxels.options import Options
from lightkiln.voxels.packing import MAX_INFLATION

_SPHERICAL_HARMONICS = 1  # svox2's basis_type
_INFLATION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MAX_INFLATION}
# zipfile reports flags that it cannot honour, such as encryption, as a RuntimeError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


def is_npz(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")  # a zip's first member, or its end


def write_npz(path: Path, grid: HostGrid) -> None:
    if grid.options.ndc_frame is not None:
        raise _misplaced(path, "ndc_frame")
    background: dict[str, Any] = {}
    if grid.background is not None:
        if grid.background.frame is not None:
            raise _misplaced(path, "background's frame")
        background["background_links"] = grid.background.links
        background["background_data"] = grid.background.data
    try:
        with np.errstate(over="raise", under="ignore"):
            sh = grid.sh.astype(np.float16)
    except FloatingPointError:
        raise ValueError(
            f"cannot write {path}: sh reaches {np.abs(grid.sh).max():g}, "
            "beyond the float16 that svox2 stores"
        ) from None
    # Given a name, NumPy would add .npz to one that ends in .NPZ.
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(
            file,
            radius=np.array(grid.radius, np.float32),
            center=np.array(grid.center, np.float32),
            links=grid.links,
            density_data=grid.density,
            sh_data=sh,
            basis_type=_SPHERICAL_HARMONICS,
            **background,
        )


def _misplaced(path: Path, frame: str) -> ValueError:
    return ValueError(
        f"cannot write {path}: svox2's format cannot hold the {frame}, which places the scene "
        "in the world; save it as .lkv"
    )


def read_npz(path: Path) -> HostGrid:
    try:
        with zipfile.ZipFile(path) as archive:
            _check_members(archive, path.stat().st_size)
            return _grid(archive)
    except _DAMAGE as error:
        raise ValueError(f"it is truncated or damaged ({error})") from error


def _grid(archive: zipfile.ZipFile) -> HostGrid:
    names = {name.removesuffix(".npy") for name in archive.namelist()}
    if "basis_type" in names:
        basis = _numbers(archive, "basis_type")
        if basis != _SPHERICAL_HARMONICS:
            raise ValueError(
                f"it has a learned basis (basis_type {basis}), "
                "and only spherical harmonics are supported"
            )
    center: Any = _numbers(archive, "center") if "center" in names else 0
    radius: Any = _numbers(archive, "radius") if "radius" in names else 1
    links = _array(archive, "links")
    if "data" in names:
        data = _array(archive, "data")
        if data.ndim != 2:
            raise ValueError(f"data must be [M, 1 + 3B], got {list(data.shape)}")
        density, sh = data[:, :1], data[:, 1:]
    else:
        density, sh = _array(archive, "density_data"), _array(archive, "sh_data")
    background = None
    if names & {"background_links", "background_data"}:
        background = Background(
            _array(archive, "background_links"), _array(archive, "background_data")
        )
    return HostGrid(links, density, sh, center, radius, Options(), background)


def _check_members(archive: zipfile.ZipFile, file_size: int) -> None:
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        if member.compress_type not in _INFLATION:
            raise ValueError(f"{name} is compressed in a way that NumPy does not write")
        if (
            not 0 <= member.header_offset <= file_size - member.compress_size
            or member.file_size > member.compress_size * _INFLATION[member.compress_type]
        ):
            raise ValueError(f"it is damaged: {name} claims more bytes than the file holds")
        # Opening compares the two copies of a name. A damaged one would pass for an absent array.
        archive.open(member).close()


def _numbers(archive: zipfile.ZipFile, name: str) -> Any:
    array = _array(archive, name)
    if array.ndim > 1 or array.size > 3:
        raise ValueError(f"{name} must be a number or a short vector, got {list(array.shape)}")
    return array.tolist()


def _array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    """NumPy allocates whatever an array's header claims, so the header is checked first."""
    if f"{name}.npy" not in archive.namelist():
        raise ValueError(f"it is not an svox2 checkpoint: it has no {name}")
    member = archive.getinfo(f"{name}.npy")
    with archive.open(member) as file:
        shape, dtype = _header(file, name)
        if dtype.hasobject:
            raise ValueError(f"{name} is a pickle, which could run code")
        if dtype.kind not in "iuf":
            raise ValueError(f"{name} must hold numbers, got {dtype}")
        if name == "links":
            check_shape(shape)
        elif name == "background_links":
            check_background_links(shape)
        claimed, held = math.prod(shape) * dtype.itemsize, member.file_size - file.tell()
        if claimed != held:
            raise ValueError(f"it is damaged: {name} claims {claimed} bytes and holds {held}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    try:
        major, _ = npy.read_magic(file)
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    except NPY_DAMAGE as error:
        raise ValueError(f"it is damaged: {name} is not a NumPy array") from error
    return shape, dtype
