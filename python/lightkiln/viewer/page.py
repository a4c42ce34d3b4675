"""All that touches viser: the server, and each browser's controls and picture."""

import socket
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager

import numpy as np
import rich
import viser

from lightkiln.viewer.home import Home
from lightkiln.viewer.pacing import Pacer
from lightkiln.viewer.painter import Mode, Painter
from lightkiln.viewer.subjects import Subject

_MODES: dict[str, Mode] = {"Colour": "color", "Depth": "depth", "Alpha": "alpha"}
_JPEG_QUALITY = 90
_TIMED_FRAMES = 8
_POSE_DECIMALS = 5  # the browser's camera glides to a halt in steps that no pixel shows


class Server(viser.ViserServer):
    def __init__(self, host: str, port: int) -> None:
        # viser would take the next port in place of a busy one, and hang on a bad host.
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host, port), family=family).close()
        except (OSError, TypeError) as error:
            reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise OSError(
                f"cannot serve on {host}, port {port}: {reason}; choose another port or host"
            ) from None
        with _quiet():
            super().__init__(host, port, label="lightkiln", verbose=False)
        self.gui.configure_theme(show_logo=False, show_share_button=False)
        self._step = self.gui.add_text("Fit", "", disabled=True, visible=False)

    def request_share_url(self, verbose: bool = True) -> None:
        """A client can ask for this tunnel through a public host even without the button."""

    def stop(self) -> None:
        with _quiet():
            super().stop()

    def on_visit(self, wake: Callable[[], None]) -> None:
        """When a page is opened or closed."""
        self.on_client_connect(_handler(wake))
        self.on_client_disconnect(_handler(wake))

    def show_step(self, text: str) -> None:
        """Of a fit. No text hides the field."""
        _write(self._step, text)
        self._step.visible = bool(text)

    def open_on(self, home: Home) -> None:
        self.initial_camera.position, self.initial_camera.fov = home.position, home.fov
        self.initial_camera.look_at = (0, 0, 0)


class Window:
    """One browser tab, with its own camera, controls and upscaler."""

    def __init__(self, client: viser.ClientHandle, device: int, wake: Callable[[], None]) -> None:
        self._client, self._painter, self._pacer = client, Painter(device), Pacer()
        self._home: Home | None = None
        self._fault = ""  # of the last frame
        self._size, self._seconds = (0, 0), deque[float](maxlen=_TIMED_FRAMES)
        gui = client.gui
        self._mode = gui.add_dropdown("Show", tuple(_MODES))
        self._upscale = gui.add_checkbox("Upscaler", False, hint="Render at half size, and upscale")
        self._rate = gui.add_text("Frame rate", "", disabled=True)
        self._state = gui.add_text("Picture", "waiting for a model", disabled=True)
        gui.add_button("Reset view").on_click(_handler(self._go_home))
        self._mode.on_update(_handler(wake))
        self._upscale.on_update(_handler(wake))
        client.camera.on_update(_handler(wake))

    @property
    def settled(self) -> bool:
        return self._pacer.settled

    def update(self, subject: Subject, home: Home, training: bool) -> float:
        """Draws a frame if one is due, and returns the seconds that it took, or else 0."""
        if home is not self._home:
            self._home = home
            self._go_home()
        eye, mode, upscale = self._client.camera, _MODES[self._mode.value], self._upscale.value
        window = max(1, eye.image_width), max(1, eye.image_height)
        turn = viser.transforms.SO3(eye.wxyz).as_matrix()
        pose = np.column_stack([turn, eye.position]).astype(np.float64)
        view = (*pose.round(_POSE_DECIMALS).flat, home, mode)
        began = time.perf_counter()
        size = self._pacer.next_size(began, view, subject, window, upscale, training)
        seconds, source = 0.0, ", upscaled" if upscale else ""
        _write(self._state, self._fault or f"{'at rest' if self.settled else 'drawing'}{source}")
        if size is not None:
            try:
                camera = home.camera_at(pose, window).resized(size)
                picture = self._painter.paint(subject, camera, mode, upscale)
                self._client.scene.set_background_image(picture, "jpeg", jpeg_quality=_JPEG_QUALITY)
                self._client.flush()
                self._fault = ""
            except (MemoryError, RuntimeError, ValueError) as error:  # the next may succeed
                self._fault = f"failed: {str(error) or 'out of memory'}"
            seconds = time.perf_counter() - began
            self._pacer.drew(began + seconds, seconds)
            if not self._fault:
                self._show_rate(size, seconds)
        return seconds

    def _show_rate(self, size: tuple[int, int], seconds: float) -> None:
        if size != self._size:
            self._size = size
            self._seconds.clear()
        self._seconds.append(seconds)
        rate = len(self._seconds) / sum(self._seconds)
        _write(self._rate, f"{rate:.1f} fps at {size[0]}×{size[1]}")

    def _go_home(self) -> None:
        if home := self._home:
            with self._client.atomic():
                eye = self._client.camera
                eye.position, eye.look_at, eye.up_direction = home.position, (0, 0, 0), (0, 0, 1)


def _write(field: viser.GuiTextHandle, text: str) -> None:
    field.value = text  # type: ignore[misc]  # mypy misses viser's setter


def _handler(action: Callable[[], None]) -> Callable[[object], Coroutine[None, None, None]]:
    """viser gives plain functions to a thread pool, which raises once Python begins to exit."""

    async def handle(_: object) -> None:
        action()

    return handle


@contextmanager
def _quiet() -> Iterator[None]:
    """viser prints banners on stdout, where they would spoil a command's JSON."""
    console = rich.get_console()
    before, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = before
