"""The tracer's tables. kernels/upscaler/tracer.h defines them, and explains each field."""

from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Table: TypeAlias = NDArray[Any]
Fields: TypeAlias = dict[str, Any]  # of one row; those left out are zero

TILE_SIDE = 256

Shape = IntEnum("Shape", "SKY ELLIPSOID BOX CYLINDER OCTAHEDRON PLANE QUAD DISC TRIANGLE", start=0)
Pattern = IntEnum(
    "Pattern",
    "NONE STRIPES CHECKERS GRID BRICKS RINGS SPOKES DOTS CELLS BLOBS CONTOURS GLYPHS ARCS",
    start=0,
)
Filter = IntEnum("Filter", "NONE NEAREST BILINEAR TRILINEAR", start=0)


def _struct(*groups: tuple[Any, str]) -> np.dtype[Any]:
    return np.dtype([(name, kind) for kind, names in groups for name in names.split()])


_INT, _FLOAT, _VECTOR, _MAPPING = "i4", "f4", "3f4", "(2,3)f4"

PATTERN = _struct(
    (_INT, "kind seed"),
    (_FLOAT, "width sharpness"),
    (_MAPPING, "mapping"),
    (_FLOAT, "ripple ripple_rate"),
)
OBJECT = _struct(
    (_INT, "shape"),
    (_VECTOR, "extent"),
    (PATTERN, "pattern cutout"),
    (_VECTOR, "paper tint ink emission"),
    (_INT, "filter tile"),
    (_MAPPING, "tile_mapping"),
    (_VECTOR, "tile_gain"),
    (_FLOAT, "tile_floor"),
    (_INT, "lit"),
    (_FLOAT, "specular shininess mirror bump bump_rate opacity feather"),
)
POSE = _struct(
    (_VECTOR, "center"),
    (_FLOAT, "radius"),
    ("(3,3)f4", "to_local"),
    ("2f4", "scroll"),
    (_FLOAT, "glow"),
    ("(3,4)f4", "change"),
)
STAGE = _struct(
    (_INT, "solids objects"),
    (_FLOAT, "focal sky_depth"),
    (_VECTOR, "to_sun sun up ambient to_caster"),
    (_FLOAT, "penumbra"),
    (_VECTOR, "lamp_center lamp"),
    (_FLOAT, "lamp_falloff noise"),
    (_VECTOR, "haze"),
    (_FLOAT, "haze_density"),
    (_INT, "mirrored_tile"),
    (_FLOAT, "shoulder"),
    ("2f4", "unused"),
)


def fill(rows: Table, fields: Fields) -> None:
    for name, value in fields.items():
        if isinstance(value, dict):
            fill(rows[name], value)
        else:
            rows[name] = value
