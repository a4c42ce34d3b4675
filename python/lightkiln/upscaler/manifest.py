"""sequence.json, which holds what a folder's images cannot. docs/upscaler-inputs.md lists it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.arguments import LARGEST
from lightkiln.files import check_regular, replacing
from lightkiln.images import MAX_SIDE
from lightkiln.upscaler.conventions import Convention
from lightkiln.upscaler.motion import SPACES
from lightkiln.upscaler.sequence import Sequence

NAME, VERSION = "sequence.json", 1
JITTER_ADVICE = (
    f'write {{"version": {VERSION}, "jitter": [[x, y], ...]}} with a pair for each frame, where '
    "pixel p saw the scene at p + 0.5 - jitter in render pixels, y down"
)

_Test = Callable[[Any], bool]
_Rule = tuple[_Test, str]  # with what it asks for, in words


def _within(least: float, most: float) -> _Test:
    return lambda value: type(value) in (int, float) and least <= value <= most


def _pair(test: _Test) -> _Test:
    return lambda value: isinstance(value, list) and len(value) == 2 and all(map(test, value))


_FLAG: _Rule = (lambda value: isinstance(value, bool), "true or false")
_PER_FRAME: dict[str, _Rule] = {
    "jitter": (_pair(_within(-1, 1)), "[x, y] in render pixels, each from -1 to 1"),
    "exposure": (_within(0, LARGEST), "a number that is not negative"),
    "reset": _FLAG,
}
_LIST: _Rule = (lambda value: isinstance(value, list), "a list with an entry for each frame")
_FIELDS: dict[str, _Rule] = {
    "version": (_within(VERSION, VERSION), str(VERSION)),
    "jitter": _LIST,
    "jitter_sign": (_pair(lambda value: value in (1, -1)), "[x, y], each 1 or -1"),
    "exposure": (
        lambda value: isinstance(value, list) or _within(0, LARGEST)(value),
        "a number that is not negative, or a list of them",
    ),
    "reset": _LIST,
    "ldr": _FLAG,
    "reversed_depth": _FLAG,
    "loops": _FLAG,
    "motion": (lambda value: isinstance(value, dict), 'an object such as {"space": "uv"}'),
    "output_size": (
        _pair(lambda value: _within(1, MAX_SIDE)(value) and value % 1 == 0),
        f"[width, height], each from 1 to {MAX_SIDE}",
    ),
}
_MOTION_FIELDS: dict[str, _Rule] = {
    "space": (lambda value: value in SPACES, f"one of {json.dumps(SPACES)}"),
    "y_up": _FLAG,
    "forward": _FLAG,
    "includes_jitter": _FLAG,
    "range": (_pair(_within(-LARGEST, LARGEST)), "[low, high]"),
    "scale": (_within(1e-6, 1e6), "a positive number"),
}


@dataclass(frozen=True)
class Manifest:
    jitter: NDArray[np.float32]  # [T, 2], as written: before the signs of `convention`
    exposure: NDArray[np.float32]  # [T]
    reset: NDArray[np.bool_]  # [T]
    convention: Convention
    motion_range: list[float] | None  # what 0 and the largest integer of a motion image stand for
    motion_scale: float
    ldr: bool | None  # None leaves it to the images
    reversed_depth: bool
    loops: bool
    output_size: tuple[int, int] | None


def read_manifest(path: Path, count: int) -> Manifest:
    """The checked fields, for a folder of `count` frames."""
    check_regular(path)
    try:
        return _parse(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats), count)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def write_manifest(path: Path, sequence: Sequence) -> None:
    fields = {
        "version": VERSION,
        "output_size": sequence.output_size,
        **{flag: bool(getattr(sequence, flag)) for flag in ("ldr", "reversed_depth", "loops")},
        **{name: np.asarray(getattr(sequence, name)).tolist() for name in _PER_FRAME},
    }
    lines = ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in fields.items())
    try:
        _parse(json.loads(f"{{{lines}}}"), len(sequence))
    except ValueError as error:
        raise ValueError(f"cannot write {path}: {error}") from None
    with replacing(path) as temporary:
        temporary.write_text(f"{{\n{lines}\n}}\n")


def fields_for(convention: Convention) -> dict[str, Any]:
    """The fields that declare a convention."""
    motion = convention._asdict()
    return {"motion": motion, "jitter_sign": [motion.pop("jitter_x"), motion.pop("jitter_y")]}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f'"{name}" is given twice')
        fields[name] = value
    return fields


def _parse(fields: Any, count: int) -> Manifest:
    if not isinstance(fields, dict):
        raise ValueError(f"it is not an object; {JITTER_ADVICE}")
    if "version" in fields:  # first, as a later version has fields that this one does not know
        _require("version", fields["version"], _FIELDS["version"])
    _check_fields(fields, _FIELDS)
    for name in ("jitter", "version"):
        if name not in fields:
            raise ValueError(f'"{name}" is missing; {JITTER_ADVICE}')
    motion = fields.get("motion", {})
    _check_fields(motion, _MOTION_FIELDS, "motion.")
    for name, rule in _PER_FRAME.items():
        if isinstance(entries := fields.get(name), list):
            for index, entry in enumerate(entries):
                _require(f"{name}[{index}]", entry, rule)
            if len(entries) != count:
                raise ValueError(f"{name} has {len(entries)} entries, and there are {count} frames")

    motion_range, size = motion.pop("range", None), fields.get("output_size")
    motion_scale = motion.pop("scale", 1)
    sign_x, sign_y = map(int, fields.get("jitter_sign", (1, 1)))
    exposure = np.full(count, fields.get("exposure", 1), np.float32)
    return Manifest(
        jitter=np.array(fields["jitter"], np.float32),
        exposure=np.where(exposure == 0, 1, exposure),
        reset=np.full(count, fields.get("reset", False)),
        convention=Convention(**motion, jitter_x=sign_x, jitter_y=sign_y),
        motion_range=motion_range,
        motion_scale=motion_scale,
        ldr=fields.get("ldr"),
        reversed_depth=fields.get("reversed_depth", False),
        loops=fields.get("loops", False),
        output_size=(int(size[0]), int(size[1])) if size else None,
    )


def _check_fields(fields: dict[str, Any], rules: dict[str, _Rule], prefix: str = "") -> None:
    if unknown := [f'"{prefix}{name}"' for name in fields if name not in rules]:
        raise ValueError(f"unknown field {', '.join(unknown)}; the fields are {', '.join(rules)}")
    for name, value in fields.items():
        _require(prefix + name, value, rules[name])


def _require(name: str, value: Any, rule: _Rule) -> None:
    if not rule[0](value):
        raise ValueError(f"{name} must be {rule[1]}, got {json.dumps(value):.60}")
