"""From a capture to a scene: which shots are there, at what size, and which are held out."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from lightkiln.images import Header, read_header
from lightkiln.layouts.capture import Capture, Shot, blaming, listed
from lightkiln.layouts.decoding import decode
from lightkiln.layouts.finder import Finder
from lightkiln.scene import Scene

LONGEST_SIDE = 1600
_FEWEST_TO_SPLIT = 8
_MAX_THREADS = 8  # each holds one image at its full size


def assemble(
    path: Path, capture: Capture, downscale: float | None, test_every: int | None
) -> Scene:
    if not capture.shots:
        raise ValueError(f"cannot load {path}: it lists no frames")
    notices = list(capture.notices)
    shots, reduction = _largest_images(capture.shots)
    if reduction > (downscale or 1):
        notices.append(f"the full-size images are absent; using those reduced by {reduction}")
    missing = [_relative(shot.file, capture) for shot in shots if not shot.file.is_file()]
    if len(missing) == len(shots):
        raise FileNotFoundError(
            f"cannot load {path}: all of its {len(shots)} images are missing; "
            f"there is no image at {shots[0].file}"
        )
    if missing:
        notices.append(
            f"skipped {len(missing)} of {len(shots)} images, which are missing: {listed(missing)}"
        )
    shots = [shot for shot in shots if shot.file.is_file()]
    headers = [_header(shot) for shot in shots]
    longest = max(max(header.size) for header in headers)
    factor = _default_downscale(longest) if downscale is None else max(1, downscale / reduction)
    if downscale is None and factor > 1:
        notices.append(
            f"images of up to {longest} pixels are reduced by {factor}, to {LONGEST_SIDE} or "
            "less; set downscale for another size"
        )
    view_of = partial(decode, downscale=factor, finder=Finder())
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        views = list(pool.map(view_of, shots, headers))
    names = [_relative(shot.file, capture) for shot in shots]
    with blaming(path):
        scene = Scene(
            [view.camera for view in views],
            [view.image for view in views],
            [os.path.splitext(name)[0] for name in names],
            _held_out(shots, names, capture.test_every, test_every),
            masks=[view.mask for view in views],
            points=capture.points,
            near=capture.near,
            box=capture.box,
            files=[shot.file for shot in shots],
            mask_files=[shot.mask for shot in shots],
        )
    for notice in notices:
        warnings.warn(f"{path}: {notice}", stacklevel=3)
    return scene


def _largest_images(shots: Sequence[Shot]) -> tuple[Sequence[Shot], int]:
    """Data sets are often passed on with images_4/ or the like alone. Also gives that factor."""
    factors = {factor for shot in shots for factor in shot.copies}
    if not factors or any(shot.file.is_file() for shot in shots):
        return shots, 1
    least = min(factors)
    return [
        replace(
            shot,
            file=shot.copies.get(least, shot.file),
            copies={by // least: copy for by, copy in shot.copies.items() if by % least == 0},
        )
        for shot in shots
    ], least


def _relative(file: Path, capture: Capture) -> str:
    return Path(os.path.relpath(file, capture.root)).as_posix()


def _header(shot: Shot) -> Header:
    with blaming(shot.origin):
        return read_header(shot.file)


def _default_downscale(longest: int) -> int:
    return 1 << ((longest - 1) // LONGEST_SIDE).bit_length()


def _held_out(
    shots: Sequence[Shot], names: Sequence[str], usual: int | None, asked: int | None
) -> list[bool]:
    if asked is None and usual is None:
        return [shot.is_test for shot in shots]
    every = usual if asked is None and len(shots) >= _FEWEST_TO_SPLIT else asked
    held = set(sorted(names)[::every]) if every else set()
    return [name in held for name in names]
