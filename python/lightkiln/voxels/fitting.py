"""Fitting a grid to posed images, with no framework."""

import json
import os
import signal
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from lightkiln.arguments import integer, number
from lightkiln.devices import CPU, device_number
from lightkiln.files import check_writable
from lightkiln.framing import packed_cameras, training_views
from lightkiln.metrics import over_background, psnr
from lightkiln.progress import Progress, Reporter, reporting
from lightkiln.scene import Scene
from lightkiln.tensors import to_numpy, upload
from lightkiln.voxels import checkpoint as checkpoints
from lightkiln.voxels import memory
from lightkiln.voxels.calibration import Calibration
from lightkiln.voxels.checkpoint import Checkpoint, Position
from lightkiln.voxels.domain import Domain, Kind, check_kind, find_domain, scene_kind
from lightkiln.voxels.grid import Grid, on_device, on_host
from lightkiln.voxels.options import Options
from lightkiln.voxels.presets import default_recipe, default_sizes, svox2_recipe
from lightkiln.voxels.recipe import MAX_RESOLUTION, MAX_STEPS, Recipe
from lightkiln.voxels.start import first_grid
from lightkiln.voxels.training import Run

_REPORT_SECONDS = 0.2
_PROBED_VIEWS, _PROBED_SIDE = 16, 24  # enough rays to tell whether most miss the box
_CONTRAST = 0.1  # with the background, from which a pixel shows the subject


def fit(
    scene: Scene,
    resolution: int | None = None,
    steps: int | None = None,
    device: object = None,
    *,
    kind: Kind | None = None,
    background: float | Sequence[float] | None = None,
    center: float | Sequence[float] | None = None,
    radius: float | Sequence[float] | None = None,
    recipe: str | Recipe = "default",
    refine_poses: bool = False,
    refine_exposure: bool = False,
    seed: int = 0,
    deterministic: bool = False,
    progress: Reporter | bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 300.0,
    resume: bool = False,
) -> Grid:
    """Fit a grid to the training views of `scene`, from coarse to fine.

    resolution: voxels along the longest side of the result; by default it follows the images.
    kind: "bounded", "unbounded" (with a multi-sphere background) or "forward" (in NDC); by default
        what `scene_kind` finds.
    background: the colour behind transparent pixels, and behind the result, from 0 to 1. By default
        that of a plain backdrop, or else white for a bounded scene and grey for the others.
    center, radius: a box that holds the subject; by default it follows from the cameras.
    recipe: "default", "svox2", or a `Recipe`, which has its own resolution and steps.
    refine_poses, refine_exposure: also fit each training view's pose, or its gain in each channel.
        The result's `calibration` has them.
    deterministic: changes nothing, as every run repeats bit for bit on one device and build.
    progress: True for a bar on stderr, or a function that takes a `Progress`.
    checkpoint: a file for the state of the run, written every `checkpoint_seconds`, on Ctrl-C, and
        when memory runs out. It may replace an earlier checkpoint, but no other file.
    resume: go on from `checkpoint`, to the very result of an unbroken run. The scene and the other
        settings must be the same.
    """
    views, target = _training_views(scene), device_number(device)
    seed, interval = (
        integer(seed, "seed", 0, 2**64 - 1),
        number(checkpoint_seconds, "checkpoint_seconds", 0),
    )
    domain, plan = plan_fit(
        views, resolution, steps, target, kind, background, center, radius, recipe
    )
    plan = replace(
        plan,
        refine_poses=plan.refine_poses or refine_poses,
        refine_exposure=plan.refine_exposure or refine_exposure,
    )
    request = {}
    if checkpoint is not None:
        check_writable(checkpoint)
        if not resume:
            _check_replaceable(Path(checkpoint))
        settings = {
            "resolution": resolution and int(resolution),
            "steps": steps and int(steps),
            "background": domain.color,
            "center": None if center is None else domain.center,
            "radius": None if radius is None else domain.radius,
            "recipe": recipe if isinstance(recipe, str) else asdict(recipe),
            "seed": seed,
            "scene": _checksum(views),
            "kind": domain.kind,
            "refine_poses": plan.refine_poses,
            "refine_exposure": plan.refine_exposure,
        }
        request = json.loads(json.dumps(settings))  # as it is read back
    elif resume:
        raise ValueError("fit: resume needs checkpoint=, the file to go on from")

    saved = _read_matching(checkpoint, request) if checkpoint is not None and resume else None
    plan = saved.recipe if saved else plan
    memory.require_room(views, plan, target)
    if saved:
        run = _resumed(views, saved, seed, target)
        del saved
    else:
        if domain.kind == "bounded":
            _warn_if_most_rays_miss(views, domain)
        position = Position(0, 0, plan.stages[0].rays, 0)
        run = Run(views, plan, seed, target, first_grid(views, domain, plan, target), position)
    calibrated = plan.refine_poses or plan.refine_exposure

    def save() -> None:
        if checkpoint is not None:
            state = Checkpoint(
                on_host(run.grid, run.grid.links),
                to_numpy(run.moments),
                run.position,
                plan,
                request,
                None if run.background_moments is None else to_numpy(run.background_moments),
                run.calibration.poses if calibrated else None,
                run.calibration.gains if calibrated else None,
            )
            checkpoints.write(checkpoint, state)

    with reporting(progress, "fitting") as report:
        try:
            _train(run, plan, report, save, interval)
        except (KeyboardInterrupt, MemoryError):
            with interrupts_deferred():  # a second Ctrl-C would throw the run away
                save()
            raise
    if run.grid.density.shape[0] == 0:
        warnings.warn(
            "fit: no voxel is left, so the grid shows only its background; check the poses, "
            "the box and the background",
            stacklevel=2,
        )
    if calibrated:
        object.__setattr__(run.grid, "calibration", run.calibration)
    return run.grid


def estimate_memory(
    scene: Scene,
    resolution: int | None = None,
    steps: int | None = None,
    device: object = None,
    *,
    kind: Kind | None = None,
    recipe: str | Recipe = "default",
) -> int:
    """The most bytes that `fit` can take on the device with these arguments, whatever it finds."""
    views = _training_views(scene)
    kind = scene_kind(views) if kind is None else kind
    check_kind(kind)
    plan = _recipe_for(views, resolution, steps, device_number(device), kind, recipe)
    return memory.peak_bytes(views, plan)


def plan_fit(
    scene: Scene,
    resolution: int | None,
    steps: int | None,
    device: int,
    kind: Kind | None,
    background: float | Sequence[float] | None,
    center: float | Sequence[float] | None,
    radius: float | Sequence[float] | None,
    recipe: str | Recipe,
) -> tuple[Domain, Recipe]:
    """Where and how `fit` would work, or why it would not."""
    views = _training_views(scene)
    domain = find_domain(views, kind, background, center, radius)
    plan = _recipe_for(views, resolution, steps, device, domain.kind, recipe)
    if recipe == "default" and radius is not None:  # the subject may reach its corners
        plan = replace(plan, ball=False)
    return domain, plan


def _resumed(views: Scene, saved: Checkpoint, seed: int, device: int) -> Run:
    moments = [
        None if each is None else upload(each, device)
        for each in (saved.moments, saved.background_moments)
    ]
    calibration = Calibration.of(views, saved.poses, saved.gains)
    grid = on_device(saved.grid, device)
    return Run(
        views, saved.recipe, seed, device, grid, saved.position, moments[0], moments[1], calibration
    )


def _train(
    run: Run, recipe: Recipe, report: Reporter, save: Callable[[], None], interval: float
) -> None:
    started = reported = saved = time.perf_counter()
    squares, values = 0.0, 0
    while not (run.stage_is_done and run.position.stage == len(recipe.stages) - 1):
        with interrupts_deferred():  # a kernel and the count of its steps must not be parted
            if run.stage_is_done:
                run.enter_next_stage()
                continue
            more_squares, more_values = run.train_round()
        squares, values = squares + more_squares, values + more_values
        now = time.perf_counter()
        if values and (run.stage_is_done or now - reported >= _REPORT_SECONDS):
            quality, seconds = psnr(squares / values), now - started
            report(Progress(run.position.step, recipe.steps, quality, seconds, 0, lambda: run.grid))
            squares, values, reported = 0.0, 0, time.perf_counter()
        if now - saved >= interval:
            try:
                save()
            except OSError as error:
                warnings.warn(f"fit: going on without a new checkpoint: {error}", stacklevel=3)
            saved = time.perf_counter()


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Ctrl-C takes effect only once the block has ended."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        handler(*caught[0])


def _training_views(scene: Scene) -> Scene:
    views = training_views(scene)
    for camera, name in zip(views.cameras, views.names, strict=True):
        if camera.packed is None:
            raise ValueError(f"fit: the camera of {name} must not hold torch tensors")
    return views


def _recipe_for(
    views: Scene,
    resolution: int | None,
    steps: int | None,
    device: int,
    kind: Kind,
    recipe: str | Recipe,
) -> Recipe:
    if isinstance(recipe, Recipe):
        if resolution is not None or steps is not None:
            raise ValueError("fit: a Recipe has its own resolution and steps, so pass neither")
        return recipe
    if not isinstance(recipe, str) or recipe not in ("default", "svox2"):
        raise ValueError(f"fit: recipe must be 'default', 'svox2' or a Recipe, got {recipe!r}")
    if recipe == "svox2" and kind != "bounded":
        raise ValueError(
            f"fit: the svox2 recipe is for bounded scenes, and this one is {kind}; use the default "
            "recipe, or name the kind as bounded"
        )
    side = max(max(camera.size) for camera in views.cameras)
    given = default_sizes(side, kind, on_cpu=device == CPU) if recipe == "default" else {}
    if resolution is not None:
        given["resolution"] = integer(resolution, "resolution", 2, MAX_RESOLUTION)
    if steps is not None:
        given["steps"] = integer(steps, "steps", 1, MAX_STEPS)
    return default_recipe(**given, kind=kind) if recipe == "default" else svox2_recipe(**given)


def _warn_if_most_rays_miss(views: Scene, domain: Domain) -> None:
    """Of those that show the subject: a tight box rightly leaves out the background."""
    bounds, colour = (domain.center, domain.radius), domain.color
    density, sh = np.full((1, 1), 1 / max(bounds[1]), np.float32), np.zeros((1, 3), np.float32)
    fog = Grid(np.zeros((2, 2, 2), np.int32), density, sh, *bounds, Options(0.1, 0))
    middles = (np.arange(_PROBED_SIDE) + 0.5) / _PROBED_SIDE
    shown = missed = 0
    for at in range(0, len(views), -(-len(views) // _PROBED_VIEWS)):
        camera = views.cameras[at]
        columns, rows = ((middles * side).astype(int) for side in camera.size)
        pixels = over_background(views.images[at][rows[:, None], columns], colour)
        subject = abs(pixels - colour).max(axis=2) > _CONTRAST
        alpha = fog.render(camera.resized((_PROBED_SIDE, _PROBED_SIDE))).alpha
        shown, missed = shown + int(subject.sum()), missed + int((alpha[subject] == 0).sum())
    if 2 * missed > shown:
        warnings.warn(
            f"fit: {missed / shown:.0%} of the rays that show more than the background miss the "
            "box; check its center and radius, the poses and the background",
            stacklevel=3,
        )


def _check_replaceable(path: Path) -> None:
    if path.exists() and path.stat().st_size and not checkpoints.FORMAT.recognises(path):
        raise FileExistsError(f"fit: {path} exists and is not a checkpoint; choose another name")


def _checksum(views: Scene) -> int:
    checksum = zlib.crc32(packed_cameras(views).data)
    for image in views.images:
        checksum = zlib.crc32(image.data, checksum)
    for camera, mask in zip(views.cameras, views.masks, strict=True):
        if camera.distortion is not None:
            checksum = zlib.crc32(np.array(camera.distortion.packed).data, checksum)
        if mask is not None:
            checksum = zlib.crc32(np.packbits(mask).data, checksum)
    return checksum


def _read_matching(path: str | os.PathLike[str], request: dict[str, Any]) -> Checkpoint:
    saved = checkpoints.read(path)
    for name, value in request.items():
        if (theirs := saved.request.get(name)) != value:
            detail = "other training views" if name == "scene" else f"{name}={theirs}, not {value}"
            raise ValueError(f"cannot resume from {Path(path)}: it was made with {detail}")
    return saved
