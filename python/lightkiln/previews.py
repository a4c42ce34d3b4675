"""How objects show themselves: in one line of text, and in a notebook as a card of thumbnails."""

import html
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lightkiln._native import Array
from lightkiln.devices import device_name
from lightkiln.images import data_uri, resize_image
from lightkiln.tensors import Tensor, device_of, to_numpy

Thumbnail: TypeAlias = tuple[str, NDArray[Any]]  # a caption, and [H, W, 1 to 4] from 0 to 1

SIDE = 192  # of a thumbnail, at most
SAMPLED_SIDE = 2 * SIDE  # of the pixels that are read to make one
MOST_VIEWS = 4  # of a batch
_MOST_CHANNELS = 18  # six pictures
_MOST_DOWNLOADED = 2**28  # bytes of an Array on a GPU, which cannot be sliced there
_COLOR_RANGE = (-0.5, 2.0)  # values within it are colours that overshoot; others are features
_THINNEST = 16  # an Array with sides in a larger ratio is a table, not an image
_NOT_FINITE = (1, 0, 1, 1)  # magenta
_FAINTEST = 0.02  # the alpha below which a pixel shows no depth
_CHECKERS = "repeating-conic-gradient(#bbb 0 25%,#eee 0 50%) 0 0/16px 16px"


def outline(value: object) -> str:
    """A tensor's type and shape, without reading it, or else a number's value."""
    if isinstance(value, float | np.floating):
        return f"{value + 0:.4g}"
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return repr(value)


def printable(text: str) -> str:
    """Names of files may hold bytes that are not UTF-8, which no notebook can be sent."""
    return text.encode(errors="backslashreplace").decode()


def summary(owner: object, fields: Mapping[str, object]) -> str:
    """A repr that outlines the fields which are set, and names the first one's device."""
    present = {name: value for name, value in fields.items() if value is not None}
    parts = [f"{name} {outline(value)}" for name, value in present.items()]
    with suppress(TypeError, ValueError):  # a tensor that is being traced is on no device
        device = device_of(next(iter(present.values()), None), "the first field")
        parts.append(f"on {device_name(device)}")
    return f"<{type(owner).__name__}: {', '.join(parts) or 'empty'}>"


def card(owner: object, thumbnails: Iterable[Thumbnail] = (), text: str = "") -> str:
    """HTML with the repr of `owner`, a row of pictures, and plain `text` below."""
    figures = "".join(_figure(caption, picture) for caption, picture in thumbnails)
    return (
        f"<div><code>{_escaped(repr(owner))}</code>"
        f'<div style="display:flex;flex-wrap:wrap;gap:8px;margin-top:4px">{figures}</div>'
        + (f'<pre style="white-space:pre-wrap">{_escaped(text)}</pre>' if text else "")
        + "</div>"
    )


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices, evenly spaced from 0."""
    shown = min(count, most)
    return [at * count // shown for at in range(shown)]


def sliceable(tensor: Tensor) -> Tensor:
    """The tensor, or an `Array`'s values, or None if they are too many to fetch."""
    if not isinstance(tensor, Array):
        return tensor
    return tensor.numpy() if tensor.device == "cpu" or tensor.nbytes <= _MOST_DOWNLOADED else None


def sampled(image: Tensor) -> NDArray[np.float32]:
    """Evenly spaced pixels of a `sliceable` [H, W] or [H, W, C], as [h, w, C] with white at 1.
    They alone leave the device."""
    step = -(-max(image.shape[:2]) // SAMPLED_SIDE)
    pixels = np.atleast_3d(to_numpy(image[::step, ::step]))
    white = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    return pixels.astype(np.float32) / np.float32(white)


def fitted(caption: str, values: NDArray[np.float32]) -> Thumbnail:
    """Values that cannot be colours are stretched to their range, which the caption then gives."""
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    if _COLOR_RANGE[0] <= low and high <= _COLOR_RANGE[1]:
        return caption, values
    return f"{caption}, {low:.3g} to {high:.3g}", (values.astype(np.float64) - low) / (high - low)


def by_channels(caption: str, values: NDArray[np.float32]) -> Iterator[Thumbnail]:
    """A picture for each three channels."""
    count = values.shape[2]
    for first in range(0, count, 3):
        last = min(first + 3, count)
        label = caption if count <= 3 else f"{caption} [{first}:{last}]"
        yield fitted(label, values[..., first:last])


def motion_thumbnail(caption: str, motion: Tensor) -> Thumbnail:
    """x as red and y as green, about grey."""
    vectors = sampled(motion)
    most = float(abs(vectors[np.isfinite(vectors)]).max(initial=0))
    shown = np.pad(vectors / (most or 1), ((0, 0), (0, 0), (0, 1)))
    return f"{caption}, up to {most:.3g}", (shown + 1) / 2


def depth_thumbnail(depth: NDArray[np.floating], hit: NDArray[np.bool_]) -> Thumbnail:
    """Smaller values are brighter, and pixels that are not `hit` are black."""
    hit = hit & np.isfinite(depth)
    if not hit.any():
        return "depth", np.zeros_like(depth)
    low, high = map(float, np.quantile(depth[hit], (0.01, 0.99)))
    shade = 1 - 0.8 * (depth.clip(low, high) - low) / (high - low or 1)
    return f"depth, {low:.3g} to {high:.3g}", np.where(hit, shade, 0)


def rendering_card(rendering: Any) -> str:
    """Colour, depth and alpha of one view, or the colour of some views of a batch."""
    shape = tuple(getattr(rendering.color, "shape", ()))
    if len(shape) not in (3, 4) or 0 in shape:
        return card(rendering)
    if (color := sliceable(rendering.color)) is None:
        return card(rendering, text="It is too large to fetch from the GPU for a picture.")
    if len(shape) == 4:
        views = spread(shape[0], MOST_VIEWS)
        return card(rendering, (fitted(f"view {at}", sampled(color[at, ..., :3])) for at in views))
    thumbnails = list(by_channels("color", sampled(color[..., :_MOST_CHANNELS])))
    depth, alpha = sliceable(rendering.depth), sliceable(rendering.alpha)
    if depth is not None and alpha is not None:
        alpha = sampled(alpha)
        distance = sampled(depth) / np.maximum(alpha, _FAINTEST)
        thumbnails += [depth_thumbnail(distance, alpha > _FAINTEST), ("alpha", alpha)]
    return card(rendering, thumbnails)


def _array_card(array: Array) -> str | None:
    """None leaves an Array that is no image to its repr."""
    shape = (*array.shape, 1) if len(array.shape) == 2 else array.shape
    if len(shape) != 3 or not 0 < shape[2] <= _MOST_CHANNELS or array.dtype.kind not in "fub":
        return None
    if not 0 < max(shape[:2]) <= _THINNEST * min(shape[:2]) or (image := sliceable(array)) is None:
        return None
    return card(array, by_channels("values", sampled(image)))


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _figure(caption: str, picture: NDArray[Any]) -> str:
    pixels = _thumbnail_bytes(picture)
    width, height = _shown_size(pixels.shape[1], pixels.shape[0])
    return (
        f'<figure style="margin:0;max-width:{SIDE}px">'
        f'<img alt="{_escaped(caption)}" width="{width}" height="{height}" '
        f'style="image-rendering:pixelated;background:{_CHECKERS}" '
        f'src="{data_uri(pixels)}">'
        '<figcaption style="font-size:smaller;overflow-wrap:anywhere">'
        f"{_escaped(caption)}</figcaption></figure>"
    )


def _thumbnail_bytes(picture: NDArray[Any]) -> NDArray[np.uint8]:
    """RGBA of at most `SIDE` a side. One channel is grey, and two are red and green."""
    height, width, count = picture.shape
    rgba = np.full((height, width, 4), (0, 0, 0, 1), np.float32)
    rgba[..., : 3 if count == 1 else count] = picture.clip(0, 1)
    rgba[~np.isfinite(picture).all(axis=2)] = _NOT_FINITE
    if max(width, height) > SIDE:
        rgba = resize_image(rgba, _shown_size(width, height)).clip(0, 1)
    return np.asarray(np.rint(255 * rgba), np.uint8)


def _shown_size(width: int, height: int) -> tuple[int, int]:
    scale = SIDE / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


Array._repr_html_ = _array_card  # type: ignore[attr-defined]
