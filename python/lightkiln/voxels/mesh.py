"""A coloured triangle mesh, and its files. docs/voxel-export.md describes them."""

import base64
import json
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import previews
from lightkiln.files import replacing
from lightkiln.voxels.preview import mesh_thumbnails

SUFFIXES = (".ply", ".glb", ".gltf")
# The rows of a rotation that takes each axis to glTF's up, which is +y.
_TO_GLTF = {
    "x": ((0, -1, 0), (1, 0, 0), (0, 0, 1)),
    "y": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "z": ((1, 0, 0), (0, 0, 1), (0, -1, 0)),
    "-x": ((0, 1, 0), (-1, 0, 0), (0, 0, 1)),
    "-y": ((1, 0, 0), (0, -1, 0), (0, 0, -1)),
    "-z": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
}
_FLOAT, _UINT, _VERTEX_DATA, _INDEX_DATA = 5126, 5125, 34962, 34963  # glTF's codes
_UNLIT = "KHR_materials_unlit"  # the colours hold the scene's lighting already
_MOST_GLTF_BYTES = 2**32 - 2**16  # a .glb states its length in 32 bits


@dataclass(frozen=True, eq=False)
class Mesh:
    vertices: NDArray[np.float64]  # [V, 3], in the world
    triangles: NDArray[np.int32]  # [T, 3], anticlockwise as seen from outside
    normals: NDArray[np.float32]  # [V, 3], outward and of length 1
    colors: NDArray[np.float32]  # [V, 3], from 0 to 1 and encoded like the images
    level: float  # the density on the surface

    def __repr__(self) -> str:
        return (
            f"<Mesh: {len(self.vertices):,} vertices, {len(self.triangles):,} triangles, "
            f"at a density of {self.level:.4g}>"
        )

    def _repr_html_(self) -> str:
        parts = self.vertices, self.triangles, self.normals, self.colors
        return previews.card(self, mesh_thumbnails(*parts))

    def save(self, path: str | os.PathLike[str], *, up: str = "z") -> None:
        """Write a .ply, .glb or .gltf. The last two are turned so that the axis `up` is +y."""
        if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
            raise ValueError(f"cannot write {path}: a mesh is one of {', '.join(SUFFIXES)}")
        if up not in _TO_GLTF:
            raise ValueError(f"up must be one of {', '.join(_TO_GLTF)}, got {up!r}")
        if suffix != ".ply" and 36 * len(self.vertices) + self.triangles.nbytes > _MOST_GLTF_BYTES:
            raise ValueError(f"cannot write {path}: glTF holds 4 GB at most; write a .ply")
        with replacing(path) as temporary, temporary.open("wb") as file:
            if suffix == ".ply":
                _write_ply(file, self)
            else:
                (_write_glb if suffix == ".glb" else _write_gltf)(file, *_as_gltf(self, up))


def _write_ply(file: IO[bytes], mesh: Mesh) -> None:
    """plyfile writes faces one at a time, which would take minutes."""
    columns = {"double": "x y z", "float": "nx ny nz", "uchar": "red green blue"}
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(mesh.vertices)}",
        *(f"property {kind} {name}" for kind, names in columns.items() for name in names.split()),
        f"element face {len(mesh.triangles)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    vertices = np.empty(len(mesh.vertices), "(3,)<f8, (3,)<f4, (3,)u1")
    vertices["f0"], vertices["f1"] = mesh.vertices, mesh.normals
    vertices["f2"] = np.rint(255 * mesh.colors)
    faces = np.empty(len(mesh.triangles), "u1, (3,)<i4")
    faces["f0"], faces["f1"] = 3, mesh.triangles
    file.writelines(["\n".join(header).encode(), vertices.data, faces.data])


def _as_gltf(mesh: Mesh, up: str) -> tuple[dict[str, Any], list[NDArray[Any]]]:
    """The document, and the arrays of its one buffer."""
    # Positions must be float32, so the node holds the offset, in all of JSON's digits.
    middle = np.median(mesh.vertices[:: len(mesh.vertices) // 1000 + 1], axis=0)
    matrix = np.eye(4)
    matrix[:3] = np.array(_TO_GLTF[up]) @ np.column_stack([np.eye(3), middle])
    srgb = mesh.colors
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4).clip(0, 1)
    arrays = [
        np.ascontiguousarray(a, "<f4") for a in (mesh.vertices - middle, mesh.normals, linear)
    ]
    arrays.append(np.ascontiguousarray(mesh.triangles, "<u4").ravel())

    accessors: list[dict[str, Any]] = []
    views, offset = [], 0
    for at, array in enumerate(arrays):
        code, kind, target = (
            (_FLOAT, "VEC3", _VERTEX_DATA) if array.ndim == 2 else (_UINT, "SCALAR", _INDEX_DATA)
        )
        accessors.append(
            {"bufferView": at, "componentType": code, "count": len(array), "type": kind}
        )
        views.append(
            {"buffer": 0, "byteOffset": offset, "byteLength": array.nbytes, "target": target}
        )
        offset += array.nbytes
    accessors[0] |= {"min": arrays[0].min(axis=0).tolist(), "max": arrays[0].max(axis=0).tolist()}
    attributes = {"POSITION": 0, "NORMAL": 1, "COLOR_0": 2}
    document = {
        "asset": {"version": "2.0", "generator": "lightkiln"},
        "extensionsUsed": [_UNLIT],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "matrix": matrix.T.ravel().tolist()}],
        "meshes": [{"primitives": [{"attributes": attributes, "indices": 3, "material": 0}]}],
        "materials": [{"pbrMetallicRoughness": {"metallicFactor": 0}, "extensions": {_UNLIT: {}}}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": offset}],
    }
    return document, arrays


def _write_glb(file: IO[bytes], document: dict[str, Any], arrays: list[NDArray[Any]]) -> None:
    text, size = json.dumps(document).encode(), sum(array.nbytes for array in arrays)
    text += b" " * (-len(text) % 4)
    file.write(struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + size, len(text), b"JSON"))
    file.writelines([text, struct.pack("<I4s", size, b"BIN"), *(array.data for array in arrays)])


def _write_gltf(file: IO[bytes], document: dict[str, Any], arrays: list[NDArray[Any]]) -> None:
    """With the buffer inside, so that one rename makes the whole export appear."""
    encoded = base64.b64encode(b"".join(array.data for array in arrays)).decode()
    document["buffers"][0]["uri"] = f"data:application/octet-stream;base64,{encoded}"
    file.write(json.dumps(document).encode())
