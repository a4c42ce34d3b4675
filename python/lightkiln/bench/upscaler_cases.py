"""Seeded frames for the upscaler's input stage, as the keywords of `upscaler.embed`."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lightkiln.bench.placement import Put
from lightkiln.reference import upscaler as reference
from lightkiln.reference.fp8 import to_e4m3

Frame: TypeAlias = dict[str, Any]
Size: TypeAlias = tuple[int, int]
Planes: TypeAlias = dict[str, NDArray[Any]]

PLANES = ("color", "depth", "motion", "history", "state", "previous_motion")
GOLDEN = ("2x", "ldr", "reset", "reversed")

# Each is a size, and further arguments of `make_frame`.
CASES: dict[str, tuple[Size, dict[str, Any]]] = {
    "noisy": ((45, 35), {}),
    "smooth": ((100, 40), {"smooth": True}),
    "float32": ((37, 21), {"dtype": np.float32, "history_size": (74, 42)}),
    "ldr": ((33, 31), {"ldr": True}),
    "reset": ((40, 9), {"reset": True, "exposure": 0.0}),
    "odd-ratio": (
        (43, 29),
        {
            "output_size": (71, 38),
            "history_size": (71, 38),
            "reversed_depth": True,
            "motion_scale": (-1.3, 0.9),
            "motion_offset": (0.1, -0.2),
        },
    ),
    "native": ((64, 32), {"output_size": (64, 32), "previous_exposure": None}),
    "reduced": ((50, 20), {"output_size": (31, 17), "history_size": (9, 50)}),
    "one-texel-history": ((20, 12), {"history_size": (1, 1), "previous_exposure": 0.0}),
    "exposure-step": ((30, 20), {"exposure": 5.0, "previous_exposure": 0.1}),
    "other-change": ((30, 20), {"change_scale": 0.02, "change_gain": 1.5, "frame": 1_000_006}),
    "float32-ldr": ((19, 34), {"dtype": np.float32, "ldr": True, "output_size": (57, 60)}),
}


def make_frame(
    size: Size,
    *,
    output_size: Size | None = None,
    history_size: Size | None = None,
    smooth: bool = False,
    dtype: DTypeLike = np.float16,
    seed: int = 0,
    **keywords: Any,
) -> Frame:
    """A frame of NumPy arrays. By default the output is twice `size`, and the history is `size`.

    A `smooth` frame is like a renderer's: boxes before a backdrop, moving by a few pixels. In any
    other, neighbouring texels are unrelated, depths often tie, and history reaches both its clamps.
    Depth is float32 and the other planes are `dtype`. `keywords` are added to the result.
    """
    random = np.random.default_rng(seed)
    output_size = output_size or (2 * size[0], 2 * size[1])
    planes = (_smooth if smooth else _noisy)(size, history_size or size, random)
    planes["previous_motion"] *= np.float32(output_size[0] / max(size[0], 1))
    return {
        **{name: a.astype(np.float32 if name == "depth" else dtype) for name, a in planes.items()},
        "weights": to_e4m3(random.normal(0, 0.3, (128, 64))),
        "bias": random.normal(0, 1, 64).astype(np.float16),
        "output_size": output_size,
        "exposure": 0.7,
        "previous_exposure": 0.6,
        "jitter": (0.3125, -7 / 18),
        "previous_jitter": (-0.125, 5 / 18),
        "frame": 3,
        **keywords,
    }


def make_case(name: str) -> Frame:
    size, arguments = CASES[name]
    return make_frame(size, **arguments)


def load_golden(data: Path, name: str) -> tuple[Frame, Planes]:
    """A frame of the golden vectors, and what is expected of it."""
    with np.load(data / "golden" / "upscaler" / f"input_{name}.npz") as file:
        frame = dict(file)
    outputs = {key: frame.pop(key) for key in ("features", "features_fp8", "tokens", "candidates")}
    parameters = json.loads(str(frame.pop("params")))
    return frame | parameters, outputs


def _noisy(size: Size, history_size: Size, random: np.random.Generator) -> Planes:
    shape = size[::-1]
    # In a tiny frame, longer motion would always leave the screen.
    reach = np.minimum(np.array(size) / 2, 4)
    return {
        "color": np.exp(random.normal(-1, 2, (*shape, 4)).clip(max=10)) - 0.02,
        "depth": random.integers(0, 8, shape) / 8,
        "motion": random.uniform(-1, 1, (*shape, 2)) * reach,
        "history": random.uniform(-0.1, 1.35, (*history_size[::-1], 4)),
        "state": random.uniform(-1, 1, (*shape, 4)),
        "previous_motion": random.uniform(-1, 1, (*shape, 2)) * reach,
    }


def _smooth(size: Size, history_size: Size, random: np.random.Generator) -> Planes:
    def waves(size: Size, channels: int, cycles: float) -> NDArray[np.float32]:
        """[height, width, channels], from −1 to 1."""
        across, down = (
            np.sin(np.linspace(start, start + 2 * np.pi * cycles, side), dtype=np.float32)
            for side, start in zip(size, random.uniform(0, 2 * np.pi, (2, channels)), strict=True)
        )
        return np.asarray(down[:, None] * across)

    depth, motion = 0.8 + 0.1 * waves(size, 1, 0.7)[..., 0], 3 * waves(size, 2, 0.6)
    color = np.exp(2 * waves(size, 4, 9) - 1)
    for distance in np.linspace(0.6, 0.1, 24, dtype=np.float32):
        corner, sides = random.uniform(0, 0.9, 2), random.uniform(0.03, 0.2, 2)
        (left, top), (right, bottom) = (np.array([corner, corner + sides]) * size).astype(int)
        box = np.s_[top:bottom, left:right]
        depth[box] = distance + (depth[box] - distance) / 16
        motion[box] = random.uniform(-5, 5, 2)
        color[box] *= random.uniform(0.3, 2, 4).astype(np.float32)
    return {
        "color": color,
        "depth": depth,
        "motion": motion,
        "history": 0.22 + 0.12 * waves(history_size, 4, 9),
        "state": waves(size, 4, 13),
        "previous_motion": motion + 0.1 * waves(size, 2, 2),
    }


def placed(frame: Frame, put: Put) -> Frame:
    """With its arrays copied to where the kernels run."""
    return {name: put(v) if isinstance(v, np.ndarray) else v for name, v in frame.items()}


def feature_keywords(frame: Frame) -> Frame:
    """Those that `features_backward` takes."""
    names = {field.name for field in fields(reference.Inputs)}
    return {name: value for name, value in frame.items() if name in names}


def as_reference(frame: Frame) -> reference.Inputs:
    return reference.Inputs(**feature_keywords(frame))
