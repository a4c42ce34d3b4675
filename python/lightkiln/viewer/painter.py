"""A camera in, a picture out."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.devices import device_name
from lightkiln.tensors import upload
from lightkiln.upscaler import Upscaler, jitter_sequence, load_weights, motion_from_depth
from lightkiln.viewer.subjects import Rendering, Subject

Mode = Literal["color", "depth", "alpha"]

_RATIO = 2  # of the upscaler, along each axis
_FARTHEST_GREY = 0.2  # of a depth picture, in which nothing at all is black
_OUTLIERS = 0.02  # the share of a depth picture that may saturate at each end


class Painter:
    """One stream of frames. It holds the upscaler's history."""

    def __init__(self, device: int) -> None:
        self._device, self._weights = device, load_weights(None)
        self._stream: tuple[Subject, Mode, tuple[int, int], bool] | None = None
        self._previous: Camera | None = None
        self._frame = 0
        self._greys = (0.0, 1.0)  # the inverse depths of the darkest and the brightest

    def paint(
        self, subject: Subject, camera: Camera, mode: Mode = "color", upscale: bool = False
    ) -> NDArray[np.uint8]:
        """[H, W, 3]. With `upscale`, calls with the same camera converge on a smooth picture."""
        stream, camera = (subject, mode, camera.size, upscale), subject.placed(camera)
        if stream != self._stream:
            self._stream = None  # in case the next line fails
            self._begin(camera.size, upscale)
            self._stream = stream
        if upscale:
            camera = camera.resized(self._upscaler.render_size)
            picture = self._upscaled(subject, camera, mode)
        else:
            seen = subject.render(camera)
            color = seen.color.numpy() if mode == "color" else self._grey(seen, camera, mode)
            picture = (255 * color.clip(0, 1) + 0.5).astype(np.uint8)
        self._previous, self._frame = camera, self._frame + 1
        return picture

    def _begin(self, size: tuple[int, int], upscale: bool) -> None:
        self._previous, self._frame = None, 0
        if upscale:
            small = -(-size[0] // _RATIO), -(-size[1] // _RATIO)
            self._jitters = jitter_sequence(small, size)
            self._upscaler = Upscaler(
                small,
                size,
                ldr=True,
                reversed_depth=True,
                device=device_name(self._device),
                weights=self._weights,
                output_format="rgba8",
            )

    def _upscaled(self, subject: Subject, camera: Camera, mode: Mode) -> NDArray[np.uint8]:
        x, y = self._jitters[self._frame % len(self._jitters)].tolist()
        seen = subject.render_for_motion(camera.jittered((x, y)))
        motion = motion_from_depth(seen, camera, self._previous or camera, jitter=(x, y))
        # Only the order of depths matters. This has it in any units, and 0 for the sky.
        nearness = _inverse_depth(seen)
        nearness /= nearness.max() or 1
        color, device = seen.color, self._device
        if mode != "color":
            color = upload(self._grey(seen, camera, mode), device)
        packed = self._upscaler(color, upload(nearness, device), motion, jitter=(x, y))
        rows: NDArray[np.uint8] = packed.numpy()
        return rows.reshape(len(rows), -1, 4)[..., :3]

    def _grey(self, seen: Rendering, camera: Camera, mode: Mode) -> NDArray[np.float32]:
        """Depth or alpha, as [H, W, 3]."""
        grey = alpha = seen.alpha.numpy()
        if mode == "depth":
            nearness = _inverse_depth(seen)
            # The range is held at rest, or jitter would keep the upscaler from converging.
            if self._previous is None or self._previous.packed != camera.packed:
                solid = nearness[alpha >= alpha.max() / 2]
                low, high = np.quantile(solid, (_OUTLIERS, 1 - _OUTLIERS)).tolist()
                self._greys = min(low, 0.95 * high), high or 1.0  # a flat wall is not all noise
            grey = alpha * np.interp(nearness, self._greys, (_FARTHEST_GREY, 1))
        return np.repeat(grey.astype(np.float32)[..., None], 3, axis=2)


def _inverse_depth(seen: Rendering) -> NDArray[np.float32]:
    """A rendering's depth is a distance times alpha."""
    alpha, depth = seen.alpha.numpy(), seen.depth.numpy()
    return np.asarray(np.divide(alpha, depth, out=np.zeros_like(depth), where=depth > 0))
