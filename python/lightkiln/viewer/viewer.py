"""`Viewer`, and the thread that draws for all of its windows."""

import atexit
import html
import threading
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Self, get_args

from lightkiln.arguments import integer
from lightkiln.devices import device_name, device_number
from lightkiln.progress import Progress
from lightkiln.scene import Scene
from lightkiln.viewer.home import Home
from lightkiln.viewer.orbits import Axis
from lightkiln.viewer.pacing import REST_SECONDS
from lightkiln.viewer.subjects import Model, Subject, subject_of

if TYPE_CHECKING:
    from lightkiln.viewer.page import Window

LOOPBACK = "127.0.0.1"
_TRAINING_SHARE = 0.1  # of a fit's time, for copying and drawing its snapshots


class Viewer:
    """Serves a page that orbits a grid or a cloud, from a thread, until it is closed.

        viewer = Viewer("lego.lkv")  # a notebook shows it; otherwise open viewer.url
        lk.voxels.fit(scene, progress=viewer.watch)

    model, up, scene: see `show`.
    host: by default only this machine can connect. The page has no password.
    port: 0 takes any free one.
    """

    def __init__(
        self,
        model: Model | None = None,
        *,
        up: Axis | None = None,
        scene: Scene | None = None,
        host: str = LOOPBACK,
        port: int = 0,
        device: object = None,
    ) -> None:
        self._device, port = device_number(device), integer(port, "port", 0, 65535)
        if not isinstance(host, str) or not host:  # which a socket takes for every interface
            raise ValueError(f"host must be an address such as {LOOPBACK}, got {host!r}")
        try:
            from lightkiln.viewer import page
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "the viewer needs viser; pip install 'lightkiln[viewer]'", name="viser"
            ) from error
        self._server, self._new_window = page.Server(host, port), page.Window
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{self._server.get_port()}"
        self._shown: tuple[Subject, Home, bool] | None = None  # and whether it is in training
        self._copied_at, self._spent = 0.0, 0.0  # since that copy, on it and its frames
        self._changed, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="lightkiln viewer", daemon=True)
        self._thread.start()
        self._server.on_visit(self._changed.set)
        atexit.register(self.close)
        try:
            self.show(model, up=up, scene=scene)
        except BaseException:
            self.close()
            raise

    @property
    def url(self) -> str:
        return self._url

    def show(
        self, model: Model | None, *, up: Axis | None = None, scene: Scene | None = None
    ) -> None:
        """Show a copy of a `Grid` or a `Cloud`, or the one in a file. None awaits a `watch`.

        up: "x", "y", "z", "-x", "-y" or "-z". By default that of `scene` or of a fitted capture,
            or else z.
        scene: open on one of its cameras.
        """
        if self._closed.is_set():
            raise ValueError("the viewer is closed")
        if up is not None and up not in get_args(Axis):
            raise ValueError(f"up must be one of {get_args(Axis)}, got {up!r}")
        if scene is not None and not (isinstance(scene, Scene) and len(scene)):
            raise ValueError(f"scene must be a Scene with some views, got {scene!r}")
        subject = None if model is None else subject_of(model, self._device)
        self._up, self._scene, self._shown = up, scene, None
        self._server.show_step("")
        name = Path(model).name if isinstance(model, str | Path) else "lightkiln"
        self._server.gui.set_panel_label(name.encode(errors="replace").decode())
        if subject is not None:
            self._present(subject, training=False)

    def watch(self, progress: Progress) -> None:
        """Pass this as the `progress` of a voxel or sphere fit, to show it as it goes."""
        if progress.snapshot is None:
            raise ValueError("watch: only fits of voxels and spheres have something to show")
        if self._closed.is_set():
            return
        self._server.show_step(f"{progress.step} of {progress.steps}, {progress.psnr:.2f} dB")
        began, training = time.perf_counter(), progress.step < progress.steps
        affordable = self._spent <= _TRAINING_SHARE * (began - self._copied_at)
        if training and not (self._server.get_clients() and affordable):
            return
        try:  # here, between two batches, nothing changes the snapshot
            subject = subject_of(progress.snapshot(), self._device)
            self._present(subject, training)
        except (MemoryError, ValueError) as error:
            warnings.warn(f"the fit goes on, but cannot be shown: {error}", stacklevel=2)
        self._copied_at, self._spent = began, time.perf_counter() - began

    def wait(self) -> None:
        """Block until Ctrl-C, which is raised, or until another thread closes the viewer."""
        while not self._closed.wait(0.2):  # the signal may reach another thread
            pass

    def close(self) -> None:
        """Stop serving, and free the port and the model."""
        if not self._closed.is_set():
            atexit.unregister(self.close)
            self._closed.set()
            self._changed.set()
            self._thread.join()
            self._server.stop()
            self._shown = self._scene = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed.is_set() else self._url
        return f"<Viewer: {state}, on {device_name(self._device)}>"

    def _repr_html_(self) -> str | None:
        url = html.escape(self._url)
        frame = f'<iframe src="{url}" width="100%" height="500" style="border: 0"></iframe>'
        link = f'<a href="{url}" target="_blank">{url}</a>'
        return None if self._closed.is_set() else frame + link

    def _present(self, subject: Subject, training: bool) -> None:
        if self._shown and self._shown[2]:
            home = self._shown[1]  # the view holds still throughout a fit
        else:
            home = Home.of(subject, self._up, self._scene)
            self._server.open_on(home)
        self._shown = subject, home, training
        self._changed.set()

    def _serve(self) -> None:
        """Windows take turns, a frame each, so a slow device never queues stale frames."""
        windows: dict[int, Window] = {}
        while not self._closed.is_set():
            self._changed.clear()
            windows = {
                key: windows.get(key) or self._new_window(client, self._device, self._changed.set)
                for key, client in self._server.get_clients().items()
            }
            shown = self._shown
            seconds = sum(each.update(*shown) for each in windows.values()) if shown else 0.0
            self._spent += seconds
            if not seconds:
                idle = shown is None or all(each.settled for each in windows.values())
                self._changed.wait(None if idle else REST_SECONDS / 3)
