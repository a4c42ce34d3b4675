"""Video files from frames. PyAV and OpenImageIO are imported when a format needs them."""

import os
from collections.abc import Iterable, Iterator
from fractions import Fraction
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lightkiln.files import replacing

Frame: TypeAlias = NDArray[np.uint8]

# Constant quality, at which renders show no artefacts.
_CODECS = {
    ".mp4": ("libx264", {"crf": "18"}),
    ".webm": ("libvpx-vp9", {"crf": "24", "b": "0", "cpu-used": "4", "row-mt": "1"}),
}
SUFFIXES = (*_CODECS, ".gif")
_MAX_FPS = 1000  # WebM counts time in milliseconds
_MAX_GIF_FPS = 50  # browsers slow down anything faster
_BT601 = 6  # FFmpeg's number for the matrix with which it converts RGB


def write_video(path: str | os.PathLike[str], frames: Iterable[Frame], fps: float) -> None:
    """Write uint8 [H, W, 3] frames atomically, as they come, in the format that the suffix names.

    .mp4 (H.264) and .webm (VP9) need the `video` extra, and repeat the last row or column where
    a side is odd. .gif rounds a frame's time to hundredths of a second. The path, `fps` and the
    extra are checked before the first frame is asked for.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"cannot write {path}: a video's suffix is one of {', '.join(SUFFIXES)}")
    most = _MAX_GIF_FPS if suffix == ".gif" else _MAX_FPS
    if not 0.01 <= fps <= most:
        raise ValueError(f"cannot write {path}: fps must be from 0.01 to {most}, got {fps}")
    write = _write_gif if suffix == ".gif" else _write_movie
    with replacing(path) as temporary:
        write(path, temporary, _checked(path, frames), float(fps))


def _checked(path: Path, frames: Iterable[Frame]) -> Iterator[Frame]:
    shape = None
    for index, frame in enumerate(map(np.asarray, frames)):
        if frame.dtype != np.uint8 or frame.shape[2:] != (3,) or frame.size == 0:
            raise ValueError(
                f"cannot write {path}: frame {index} must be a non-empty uint8 [H, W, 3], "
                f"got {frame.dtype} {list(frame.shape)}"
            )
        shape = shape or frame.shape
        if frame.shape != shape:
            raise ValueError(
                f"cannot write {path}: frame {index} must be {list(shape)} like the first, "
                f"got {list(frame.shape)}"
            )
        yield np.ascontiguousarray(frame)
    if shape is None:
        raise ValueError(f"cannot write {path}: there are no frames")


def _write_movie(path: Path, temporary: Path, frames: Iterator[Frame], fps: float) -> None:
    try:
        av = import_module("av")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"cannot write {path}: it needs PyAV; pip install 'lightkiln[video]', or write a .gif",
            name="av",
        ) from error

    # Players expect colour at half the resolution, and H.264 then needs even sides.
    even = (np.pad(f, [(0, f.shape[0] % 2), (0, f.shape[1] % 2), (0, 0)], "edge") for f in frames)
    first = next(even)
    codec, options = _CODECS[path.suffix.lower()]
    try:
        # FFmpeg would take a relative name with a colon in it for a URL.
        with av.open(str(temporary.absolute()), "w") as movie:
            stream = movie.add_stream(codec, Fraction(fps).limit_denominator(1001), options=options)
            encoder = stream.codec_context
            encoder.height, encoder.width = first.shape[:2]
            encoder.pix_fmt = "yuv420p"
            encoder.colorspace = _BT601  # untagged, players guess it from the size
            for frame in chain([first], even):
                movie.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            movie.mux(stream.encode())
    except av.FFmpegError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def _write_gif(path: Path, temporary: Path, frames: Iterator[Frame], fps: float) -> None:
    import OpenImageIO as oiio

    writer = oiio.ImageOutput.create("gif")
    assert writer is not None
    try:
        for index, frame in enumerate(frames):
            spec = oiio.ImageSpec(frame.shape[1], frame.shape[0], 3, "uint8")
            # OpenImageIO rounds the hundredths down.
            spec.attribute("FramesPerSecond", 100 / (round(100 / fps) + 0.5))
            mode = "AppendSubimage" if index else "Create"
            if not (writer.open(str(temporary), spec, mode) and writer.write_image(frame)):
                raise OSError(f"cannot write {path}: {writer.geterror()}")
    finally:
        writer.close()
    # A failed write, as on a full disk, is not reported.
    written = oiio.ImageInput.open(str(temporary))
    if written is None or written.read_image(index, 0, 0, 3, "uint8") is None:
        cause = written.geterror() if written else oiio.geterror()
        raise OSError(f"cannot write {path}: the file does not read back ({cause.strip()})")
    written.close()
