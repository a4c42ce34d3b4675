"""Sequences as folders of images. docs/upscaler-inputs.md gives the layout."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln import previews
from lightkiln.images import write_image
from lightkiln.tensors import FLOAT, HALF, to_numpy
from lightkiln.upscaler.frame import Pair, spelled
from lightkiln.upscaler.listing import find_entry, list_frames
from lightkiln.upscaler.manifest import JITTER_ADVICE, NAME, read_manifest, write_manifest
from lightkiln.upscaler.motion import convert_motion
from lightkiln.upscaler.planes import read_plane
from lightkiln.upscaler.sequence import PLANES, Sequence

_HALF_MAX = float(np.finfo(HALF).max)
_FAR_PAST_WHITE = 4  # as are floats from 0 to 255


class Frame(NamedTuple):
    """One frame, in the upscaler's conventions."""

    color: NDArray[np.float32]  # [H, W, 3 or 4]
    depth: NDArray[np.float32]  # [H, W]
    motion: NDArray[np.float16]  # [H, W, 2]
    truth: NDArray[np.float32] | None  # [H', W', 3]
    jitter: Pair
    exposure: float
    reset: bool

    def __repr__(self) -> str:
        return previews.summary(self, self._asdict())


class FrameFolder:
    """A folder's frames, each read when it is asked for: `for frame in FrameFolder(path)`.

    Opening it checks the files' names and sequence.json, and takes the sizes from the first frame.
    `output_size` is None if there is no truth and sequence.json states none.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = Path(folder)
        self.numbers, self.files = list_frames(self.path)
        if (file := find_entry(self.path, NAME)) is None:
            raise FileNotFoundError(f"{self.path / NAME} is missing; {JITTER_ADVICE}")
        self.manifest = read_manifest(file, len(self))
        self.reversed_depth = self.manifest.reversed_depth

        first = read_plane(self.files["color"][0], "color")
        self.render_size = _size(first)
        self.color_dtype, self._channels = first.dtype, first.shape[2]
        self.ldr = bool(self.manifest.ldr) or first.dtype != FLOAT
        if self.ldr and self.manifest.ldr is False:
            raise ValueError(f'cannot read {file}: "ldr" is false, but the colours are integers')
        if self.ldr and first.dtype == FLOAT and (first > _FAR_PAST_WHITE).mean() > 0.5:
            raise ValueError(f'cannot read {file}: "ldr" is true, but most colours are far above 1')
        self.output_size = self.manifest.output_size
        if self.output_size is None and "truth" in self.files:
            self.output_size = _size(read_plane(self.files["truth"][0], "truth"))

    def __len__(self) -> int:
        return len(self.numbers)

    def __repr__(self) -> str:
        sizes = " to ".join(spelled(size) for size in (self.render_size, self.output_size) if size)
        return f"<FrameFolder {str(self.path)!r}: {len(self)} frames, {sizes}>"

    def __iter__(self) -> Iterator[Frame]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Frame:
        index, manifest = range(len(self))[index], self.manifest
        space, y_up, forward, includes_jitter, *signs = manifest.convention
        before = index - 1 if index or manifest.loops else index
        jitter, previous = map(tuple, (manifest.jitter[[index, before]] * signs).tolist())
        motion = convert_motion(
            self.stored_motion(index),
            space,
            y_up=y_up,
            forward=forward,
            jitter=jitter if includes_jitter else None,
            previous_jitter=previous if includes_jitter else None,
        )
        truth = self._picture("truth", index)[..., :3] if "truth" in self.files else None
        exposure, reset = float(manifest.exposure[index]), bool(manifest.reset[index])
        return Frame(self.color(index), self._depth(index), motion, truth, jitter, exposure, reset)

    def color(self, index: int) -> NDArray[np.float32]:
        return self._picture("color", index)

    def stored_motion(self, index: int) -> NDArray[np.float32]:
        """[H, W, 2] in the renderer's own convention."""
        file, pixels = self._plane("motion", index)
        if pixels.shape[2] < 2:
            raise ValueError(f"cannot read {file}: motion needs two channels, and it has one")
        scale = self.manifest.motion_scale
        if pixels.dtype == FLOAT:
            return np.asarray(scale * pixels[..., :2], FLOAT)
        if self.manifest.motion_range is None:
            raise ValueError(
                f"cannot read {file}: it holds integers, so {NAME} must say what 0 and "
                f'{np.iinfo(pixels.dtype).max} stand for, as in "motion": {{"range": [-1, 1]}}'
            )
        low, high = self.manifest.motion_range
        return np.asarray(scale * (low + (high - low) * _fractions(pixels[..., :2])), FLOAT)

    def _depth(self, index: int) -> NDArray[np.float32]:
        file, pixels = self._plane("depth", index)
        depth, count = pixels[..., 0], pixels.shape[2]
        # Writers repeat depth as grey, or pad it with zeros. Anything else is a colour or packed.
        others = [pixels[..., 1], pixels[..., 2]] if count > 2 else []
        if count > 4 or any(c.any() and not np.array_equal(c, depth, True) for c in others):
            raise ValueError(f"cannot read {file}: its {count} channels differ; save depth alone")
        return _fractions(depth)

    def _picture(self, plane: str, index: int) -> NDArray[np.float32]:
        file, pixels = self._plane(plane, index)
        count = pixels.shape[2]
        if pixels.dtype != FLOAT and not self.ldr:
            raise ValueError(f"cannot read {file}: it holds integers, and the sequence is HDR")
        if pixels.dtype == FLOAT != self.color_dtype and not self.manifest.ldr:
            raise ValueError(
                f"cannot read {file}: it holds floats, and the first colours are integers; "
                f'if both are display-referred, write "ldr": true in {NAME}'
            )
        if plane == "color" and count != self._channels:
            raise ValueError(
                f"cannot read {file}: it has {count} channels, and the first has {self._channels}"
            )
        return _fractions(pixels[..., [0, 0, 0, 1][: count + 2]] if count < 3 else pixels[..., :4])

    def _plane(self, plane: str, index: int) -> tuple[Path, NDArray[Any]]:
        file = self.files[plane][index]
        pixels = read_plane(file, plane)
        wanted = self.output_size if plane == "truth" else self.render_size
        if wanted and _size(pixels) != wanted:
            raise ValueError(
                f"cannot read {file}: it is {spelled(_size(pixels))}, and the "
                f"{'output' if plane == 'truth' else 'render'} size is {spelled(wanted)}"
            )
        return file, pixels


def load_sequence(folder: str | os.PathLike[str]) -> Sequence:
    """All of a folder that has truth, as NumPy arrays. Colours saturate at float16's largest."""
    frames = FrameFolder(folder)
    if "truth" not in frames.files:
        raise FileNotFoundError(
            f"cannot load {folder}: it needs a folder truth/ with each frame at the output size"
        )
    planes: dict[str, Any] = {}
    jitter = np.empty((len(frames), 2), FLOAT)
    for index, frame in enumerate(frames):
        jitter[index] = frame.jitter
        for plane in PLANES:
            pixels, dtype = getattr(frame, plane), FLOAT if plane == "depth" else HALF
            if index == 0:
                planes[plane] = np.empty((len(frames), *pixels.shape), dtype)
            planes[plane][index] = pixels if dtype == FLOAT else pixels.clip(-_HALF_MAX, _HALF_MAX)
    return Sequence(
        **planes,
        jitter=jitter,
        exposure=frames.manifest.exposure,
        reset=frames.manifest.reset,
        ldr=frames.ldr,
        reversed_depth=frames.reversed_depth,
        loops=frames.manifest.loops,
        name=frames.path.resolve().name,
    )


def save_sequence(folder: str | os.PathLike[str], sequence: Sequence) -> None:
    """Write EXR files and sequence.json, without loss, to a new or empty folder."""
    folder = Path(folder)
    planes = {plane: to_numpy(getattr(sequence, plane)) for plane in PLANES}
    for plane, frames in planes.items():
        if len(frames) != len(sequence) or not len(frames):
            raise ValueError(
                f"cannot write {folder}: {plane} has {len(frames)} frames and jitter has "
                f"{len(sequence)}; they must have as many, and at least one"
            )
    folder.mkdir(parents=True, exist_ok=True)
    if any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise FileExistsError(f"cannot write {folder}: it is not empty")
    # First, so that a folder whose writing was cut short is seen to lack frames.
    write_manifest(folder / NAME, sequence)
    for plane, frames in planes.items():
        (folder / plane).mkdir()
        for index, pixels in enumerate(frames):
            if plane == "motion":  # viewers would take the second of two channels for alpha
                pixels = np.pad(pixels, [(0, 0), (0, 0), (0, 1)])
            write_image(folder / plane / f"{index:04}.exr", pixels)


def _size(pixels: NDArray[Any]) -> tuple[int, int]:
    return pixels.shape[1], pixels.shape[0]


def _fractions(pixels: NDArray[Any]) -> NDArray[np.float32]:
    return pixels if pixels.dtype == FLOAT else pixels / np.float32(np.iinfo(pixels.dtype).max)
