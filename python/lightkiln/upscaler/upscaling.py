"""The whole upscaler, as an object that remembers the last frame."""

import os
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native, pixels, previews
from lightkiln.arguments import image_size
from lightkiln.devices import CPU, device_name, device_number
from lightkiln.tensors import (
    BYTE,
    FLOAT,
    HALF,
    Stream,
    Tensor,
    allocator,
    device_of,
    empty,
    framework_is_capturing,
    require_tensor,
    to_numpy,
    upload,
)
from lightkiln.upscaler.frame import Pair, Scalars, check_ratio, spelled, split_scalars
from lightkiln.upscaler.packing import pack
from lightkiln.upscaler.weights import Weights, load_weights

_PLANES = {"color": ((4,), HALF), "depth": ((), FLOAT), "motion": ((2,), HALF)}
_CHANNELS = {"color": (3, 4), "depth": (1,), "motion": (2,), "output": (3, 4)}


class Upscaler:
    """Turns jittered frames of `render_size` into sharp, stable ones of `output_size`.

        upscale = Upscaler((960, 540), (1920, 1080))
        image = upscale(color, depth, motion, jitter=(0.25, -0.17))

    Sizes are (width, height), and along each axis the output is 1 to 3 times as large.

    ldr: colours are ready for display, from 0 to 1. Otherwise they are linear.
    reversed_depth: larger depths are nearer.
    weights: a .lku file, or `Weights`. By default those that ship with lightkiln.
    color_format, depth_format, motion_format, output_format: formats of `lightkiln.pixels`. A plane
        that has one is packed, as uint8 [H, W·bytes].
    """

    def __init__(
        self,
        render_size: tuple[int, int],
        output_size: tuple[int, int],
        ldr: bool = False,
        reversed_depth: bool = False,
        device: object = None,
        *,
        weights: Weights | str | os.PathLike[str] | None = None,
        color_format: str | None = None,
        depth_format: str | None = None,
        motion_format: str | None = None,
        output_format: str | None = None,
    ) -> None:
        self._output_size = image_size(output_size, "output_size", 1, _native.MAX_RENDER_SIDE)
        size = self._checked_size(render_size)
        if {ldr, reversed_depth} - {True, False}:
            raise TypeError(
                f"ldr and reversed_depth must be True or False, got {ldr!r} and {reversed_depth!r}"
            )
        self._ldr, self._reversed_depth = bool(ldr), bool(reversed_depth)
        formats = color_format, depth_format, motion_format, output_format
        self._formats = {
            plane: _checked_format(name, plane)
            for plane, name in zip(_CHANNELS, formats, strict=True)
            if name is not None
        }
        self._device = device_number(device)
        self._weights = pack(load_weights(weights), self._device, self._ldr)
        self._size, self._buffers = size, self._allocate(size)
        self._captured: dict[int, object] = {}  # buffers whose addresses a graph may hold

    @property
    def render_size(self) -> tuple[int, int]:
        return self._size

    @property
    def output_size(self) -> tuple[int, int]:
        return self._output_size

    @property
    def device(self) -> str:
        return device_name(self._device)

    @property
    def nbytes(self) -> int:
        """All the memory that it holds on its device."""
        return sum(each.nbytes for each in (*self._weights, *self._buffers.values()))

    def __repr__(self) -> str:
        formats = "".join(f", {name}_format={kind.name!r}" for name, kind in self._formats.items())
        return (
            f"Upscaler({self._size}, {self._output_size}, ldr={self._ldr}, "
            f"reversed_depth={self._reversed_depth}, device={self.device!r}{formats})"
        )

    def _repr_html_(self) -> str:
        sizes = f"{spelled(self._size)} to {spelled(self._output_size)}"
        return previews.card(self, text=f"{sizes}, in {self.nbytes / 1e6:.1f} MB")

    def __reduce__(self) -> Any:
        raise TypeError("an Upscaler cannot be copied or pickled, as it owns its history")

    def __call__(
        self,
        color: Tensor,
        depth: Tensor,
        motion: Tensor,
        jitter: Pair | Tensor = (0.0, 0.0),
        exposure: float | Literal["auto"] | Tensor = None,
        reset: bool | Tensor = False,
        *,
        out: Tensor = None,
        stream: Stream = None,
    ) -> Tensor:
        """The next frame, as float16 [H', W', C] in the units and the framework of `color`.

        color [H, W, C], with 3 or 4 channels; depth [H, W]: float16 or float32.
        motion [H, W, 2]: from each pixel to where it was a frame ago, in render pixels with y down,
            and free of jitter.
        jitter: pixel p saw the scene at p + 0.5 − jitter. Each part is within ±1.
        exposure: the factor that brings mid-grey to about 0.18, or "auto". None and 0 mean 1.
        reset: forget all earlier frames. The render size may then change.

        The last three may be tensors on the GPU, which a captured graph reads when it replays.
        Frames on the host are copied to the upscaler's GPU, and the result comes back.
        """
        planes = {"color": color, "depth": depth, "motion": motion}
        for name, plane in planes.items():
            require_tensor(plane, f"upscale: {name}")
        automatic = isinstance(exposure, str)
        if automatic and exposure != "auto":
            raise ValueError(f"exposure must be a number, None or 'auto', got {exposure!r}")
        exposure = 0 if automatic or exposure is None else exposure
        on_gpu, values = split_scalars(Scalars(jitter, (0, 0), exposure, 0, reset, 0))
        if max(map(abs, values.jitter)) > 1:
            raise ValueError(f"jitter must be within ±1 render pixel, got {values.jitter}")
        size, channels = self._measure(planes, values.reset)
        buffers = self._buffers if size == self._size else self._allocate(size)

        travels = self._device != CPU and device_of(color, "upscale: color") == CPU
        packed = self._formats.get("output")
        width, height = self._output_size
        shape = (height, width * packed.bytes) if packed else (height, width, channels)
        dtype = BYTE if packed else HALF
        if out is None:
            out = allocator(color, None if travels else stream)(shape, dtype)
        home = _on_host(out, shape, dtype) if travels else None
        result = empty(shape, dtype, self._device, stream) if travels else out

        for name, plane in planes.items():
            if travels and device_of(plane, f"upscale: {name}") == CPU:
                planes[name] = plane = upload(to_numpy(plane), self._device)
            if name in self._formats:
                planes[name] = _unpack(plane, self._formats[name], name, buffers[name], stream)
        outputs = (buffers["output"], result) if packed else (result, None)
        scalars = on_gpu.jitter, on_gpu.exposure, on_gpu.reset
        _native.upscaler_frame(
            (buffers["workspace"], *self._weights, *planes.values(), *scalars, *outputs),
            stream,
            (size, self._output_size, self._ldr, self._reversed_depth),
            (4 if "color" in self._formats else channels, 4 if packed else channels, shape[1]),
            (values.jitter, values.exposure, values.reset),
            automatic,
        )
        self._size, self._buffers = size, buffers
        if self._device != CPU and framework_is_capturing():
            self._captured[id(buffers)] = buffers
        if packed:
            pixels.encode(outputs[0], packed, out=result, stream=stream)
        if home is not None:
            home[...] = result.numpy()
        return out

    def _checked_size(self, render_size: Any) -> tuple[int, int]:
        size = image_size(render_size, "render_size", 1, _native.MAX_RENDER_SIDE)
        check_ratio(size, self._output_size)
        return size

    def _allocate(self, size: tuple[int, int]) -> dict[str, _native.Array]:
        length = _native.upscaler_workspace_bytes(size, self._output_size, self._device)
        buffers = {"workspace": empty((length,), BYTE, self._device)}
        _native.zero((buffers["workspace"],), None)
        for name in self._formats:
            width, height = self._output_size if name == "output" else size
            channels, dtype = _PLANES.get(name, _PLANES["color"])
            buffers[name] = empty((height, width, *channels), dtype, self._device)
        return buffers

    def _measure(self, planes: dict[str, Tensor], may_change: bool) -> tuple[tuple[int, int], int]:
        """The frame's size and channels."""
        shape, packed = tuple(planes["color"].shape), self._formats.get("color")
        if packed and len(shape) == 2 and shape[1] % packed.bytes == 0:
            size, channels = (shape[1] // packed.bytes, shape[0]), packed.channels
        elif not packed and len(shape) == 3 and shape[2] in _CHANNELS["color"]:
            size, channels = (shape[1], shape[0]), shape[2]
        else:
            wanted = f"uint8 [H, W·{packed.bytes}]" if packed else "[H, W, 3] or [H, W, 4]"
            raise ValueError(f"upscale: color must be {wanted}, got {list(shape)}")
        if size != self._size and not may_change:
            raise ValueError(
                f"upscale: color is {spelled(size)} and the render size is "
                f"{spelled(self._size)}; only a frame with reset=True may change it"
            )
        return (size if size == self._size else self._checked_size(size)), channels


def _checked_format(name: str, plane: str) -> pixels.Format:
    found = pixels.find_format(name)
    if found.channels not in _CHANNELS[plane]:
        raise ValueError(
            f"{plane}_format must have {' or '.join(map(str, _CHANNELS[plane]))} channels, "
            f"and {found.name} has {found.channels}"
        )
    return found


def _unpack(packed: Tensor, kind: pixels.Format, plane: str, out: Tensor, stream: Stream) -> Tensor:
    try:
        return pixels.decode(packed, kind, plane, out=out, stream=stream)
    except ValueError as error:
        shape = f"[{out.shape[0]}, {out.shape[1] * kind.bytes}]"
        raise ValueError(
            f"upscale: {plane} must be {kind.name} as uint8 {shape} ({error})"
        ) from None


def _on_host(out: Tensor, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A view of `out`. No kernel looks at it, so it is checked here, before the history moves."""
    view = to_numpy(out) if device_of(out, "upscale: out") == CPU else None
    if view is None or (view.shape, view.dtype) != (shape, dtype):
        raise ValueError(
            f"upscale: out must be {dtype} {list(shape)} on cpu, as color is there; "
            f"got {out.dtype} {list(out.shape)}"
        )
    if not view.flags.writeable:
        raise ValueError("upscale: out is read-only")
    return view
