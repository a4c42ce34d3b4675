"""`lightkiln view`, and the `--view` of the commands that fit."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from lightkiln.cli import drawing
from lightkiln.cli.common import AsJson, Device, print_json, resolve
from lightkiln.cli.fitting import read_scene
from lightkiln.progress import Progress, Reporter, reporting
from lightkiln.scene import Scene
from lightkiln.viewer import Viewer
from lightkiln.viewer.viewer import LOOPBACK

_PORT = 8080

Host = Annotated[
    str | None,
    typer.Option(help=f"The viewer's address. By default {LOOPBACK}, for this machine alone."),
]
Port = Annotated[
    int | None,
    typer.Option(min=0, max=65535, help=f"The viewer's port, or 0 for any. By default {_PORT}."),
]
View = Annotated[bool, typer.Option("--view", help="Show the fit in a browser as it goes.")]


def view(
    file: Annotated[
        Path, typer.Argument(help="A .lkv, svox2's .npz, a fit's checkpoint, a .lks or a PLY.")
    ],
    up: Annotated[
        drawing.Axis | None, typer.Option(help="By default a capture's own, or else z.")
    ] = None,
    scene: Annotated[
        Path | None, typer.Option(help="Open on one of this scene's cameras, with their up.")
    ] = None,
    host: Host = None,
    port: Port = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Orbit a grid or a sphere cloud in a browser, until Ctrl-C."""
    device = resolve(device)
    with _open(host, port, device) as viewer:
        viewer.show(file, up=up, scene=None if scene is None else read_scene(scene, None, None))
        with suppress(KeyboardInterrupt):
            if as_json:
                print_json({"file": str(file), "device": device, "url": viewer.url})
            else:
                print(f"showing it at {viewer.url} (Ctrl-C to stop)")
            sys.stdout.flush()
            viewer.wait()


@contextmanager
def fit_viewer(
    wanted: bool, host: str | None, port: int | None, device: str
) -> Iterator[Viewer | None]:
    """Around a whole command, so that it fails early, and waits only when all is saved."""
    if not wanted:
        if (host, port) != (None, None):
            raise ValueError("--host and --port are the viewer's, so they need --view")
        yield None
        return
    with _open(host, port, device) as viewer:
        yield viewer
        if os.isatty(0) and os.isatty(1):  # a GPU may finish before the page has been opened
            with suppress(KeyboardInterrupt):
                print(f"showing the result at {viewer.url} (Ctrl-C to stop)", file=sys.stderr)
                viewer.wait()


@contextmanager
def fit_progress(viewer: Viewer | None, scene: Scene) -> Iterator[Reporter | bool]:
    """A fit's `progress`: the bar, and the viewer if there is one."""
    if viewer is None:
        yield True
        return
    viewer.show(None, scene=scene or None)
    print(f"showing the fit at {viewer.url}", file=sys.stderr)
    with ExitStack() as stack:
        bar: Reporter | None = None  # not yet, as the fit may refuse its arguments

        def report(now: Progress) -> None:
            nonlocal bar
            bar = bar or stack.enter_context(reporting(True, "fitting"))
            bar(now)
            viewer.watch(now)

        yield report


def _open(host: str | None, port: int | None, device: str) -> Viewer:
    host, port = LOOPBACK if host is None else host, _PORT if port is None else port
    return Viewer(host=host, port=port, device=device)
