"""svox2 beside our voxels. Each grid reaches it as an .npz that we wrote.

On a CPU svox2 has only its slow PyTorch twins, and so no grid kernels, depth or thresholds.
"""

import statistics
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import svox2
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightkiln import testing, voxels
from lightkiln.bench import voxel_cases
from lightkiln.bench.results import Deviation, Figure, relative_error
from lightkiln.bench.timing import median_milliseconds, milliseconds_of
from lightkiln.bench.voxel_speed_grids import Kernels, grid_kernels
from lightkiln.bench.voxel_speed_training import BATCHES, RAYS, Judge, random_rays
from lightkiln.bench.voxel_workloads import CAMERA, DENSITY, WEIGHT_SETTINGS, Shell
from lightkiln.camera import Camera
from lightkiln.layouts import load_scene
from lightkiln.metrics import psnr
from lightkiln.scene import Scene
from lightkiln.tensors import to_numpy
from lightkiln.testing.voxels import GRADIENT_TOLERANCE, VALUE_TOLERANCE
from lightkiln.voxels import Grid, Options

_GREY = Options(background=(0.7, 0.7, 0.7))  # svox2's background has no colour
_PLAIN = replace(voxel_cases.PLAIN, options=_GREY)
_CASES = (_PLAIN, replace(_PLAIN, harmonics=4), replace(_PLAIN, harmonics=1))
_GPU_CASES = (
    replace(voxel_cases.ISLANDS, options=_GREY),
    replace(_PLAIN, name="stops", density=(-20, 90)),
    replace(_PLAIN, name="thresholds").with_options(sigma_threshold=0.8, stop_threshold=0.2),
    replace(_PLAIN, name="near-clip").with_options(near_clip=0.6, step_size=0.7),
    replace(voxel_cases.SURROUNDED, options=_GREY),
)
_SAME_FRAME_DB = 50
_SAME_GRADIENT = 0.03  # a few samples pass a threshold on one side only


class _Pair:
    """One grid, as each side reads it from an .npz, with the same options."""

    def __init__(self, grid: Grid, device: str) -> None:
        self.put, self.kernel = partial(torch.tensor, device=device), device != "cpu"
        with tempfile.TemporaryDirectory() as folder:
            grid.save(path := Path(folder, "grid.npz"))
            self.ours = voxels.load(path, device).with_options(**vars(grid.options))
            self.theirs = svox2.SparseGrid.load(str(path), device)
        settings, options = self.theirs.opt, grid.options
        settings.step_size, settings.near_clip = options.step_size, options.near_clip
        settings.sigma_thresh = options.sigma_threshold
        settings.stop_thresh = options.stop_threshold
        settings.background_brightness = options.background[0]

    def rays(self, origins: NDArray[Any], directions: NDArray[Any]) -> Any:
        unit = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        return svox2.Rays(self.put(origins), self.put(unit))

    def their_frame(self, view: Any) -> Any:
        with torch.no_grad():
            if self.kernel:
                return self.theirs.volume_render_image(view)
            color = self.theirs.volume_render(view.gen_rays(), use_kernel=False)
            return color.view(view.height, view.width, 3)

    def their_step(self, rays: Any, target: Tensor) -> None:
        """Adds the gradient of the mean squared error to the tables' own."""
        if self.kernel:
            self.theirs.volume_render_fused(rays, target)
        else:
            (self.theirs.volume_render(rays, use_kernel=False) - target).square().mean().backward()


def _view(camera: Camera, device: str | torch.device) -> Any:
    pose = torch.tensor(camera.camera_to_world, dtype=torch.float32, device=device)
    return svox2.Camera(pose, camera.fx, camera.fy, camera.cx, camera.cy, *camera.size)


def _kernels(camera: Camera, side: int, device: str) -> Kernels:
    """For a cube of that side in the box [-1, 1]³."""
    native, view = _extension(), _view(camera, device)._to_cpp()
    offset, scale = (torch.full((3,), each, device=device) for each in (side / 2 - 0.5, side / 2))

    def skip_codes(links: Tensor) -> Tensor:
        native.accel_dist_prop(links)
        return links

    def max_weights(
        density: Tensor, out: Tensor, stop_threshold: float, last_sample_opaque: bool = False
    ) -> Tensor:
        native.grid_weight_render(
            density, view, 0.5, stop_threshold, last_sample_opaque, offset, scale, out
        )
        return out

    return Kernels(native.dilate, skip_codes, None, max_weights)


def _extension() -> Any:
    try:
        import svox2.csrc as native
    except ImportError as error:
        raise RuntimeError(f"svox2 has no CUDA extension ({error}); use --device cpu") from error
    return native


def deviations(device: str) -> Iterator[Deviation]:
    if device != "cpu":
        yield from _volume_deviations(device)
    for case in _CASES if device == "cpu" else _CASES + _GPU_CASES:
        pair = _Pair(case.grid(np.asarray), device)
        for kernel, error, tolerance, measure in _errors(case, pair):
            yield Deviation(f"voxels.{kernel}", f"{case}, against svox2", error, tolerance, measure)


def _errors(case: voxel_cases.Case, pair: _Pair) -> Iterator[tuple[str, float, float, str]]:
    """The reference only says which rays lie clear of the jumps that rounding decides."""
    ours, theirs = pair.ours, pair.theirs

    def values(kernel: str, found: Any, expected: Any) -> tuple[str, float, float, str]:
        first, second = to_numpy(found), to_numpy(expected)
        error = float(abs(first - second).max() / abs(second).max())
        return kernel, error, 2 * VALUE_TOLERANCE, "of the largest"  # both sides round

    with tempfile.TemporaryDirectory() as folder:
        theirs.save(path := str(Path(folder, "grid.npz")))
        back = voxels.load(path, "cpu")
    same = all(np.array_equal(to_numpy(a), to_numpy(b)) for a, b in _tables(back, ours))
    yield "load", float(not same), 0, "1 if a round trip changes it"

    points = pair.put(case.points())
    sampled = torch.hstack(theirs.sample(points, use_kernel=pair.kernel)).detach()
    yield values("sample", torch.hstack(tuple(ours.sample(points))), sampled)

    camera = case.cameras()[0]
    judged = np.asarray(testing.render_grid(ours, camera).color.judged)
    frame = to_numpy(pair.their_frame(_view(camera, ours.device)))
    yield values("render", to_numpy(ours.render(camera).color)[judged], frame[judged])

    origins, directions = case.rays()
    # svox2 does not test a ray against a slab that it is parallel to.
    judged = np.asarray(testing.render_rays(ours, origins, directions).color.judged)
    judged = judged & directions.all(axis=1)
    rays = pair.rays(origins[judged], directions[judged])
    seen = ours.render_rays(rays.origins, rays.dirs)
    color = theirs.volume_render(rays, use_kernel=pair.kernel).detach()
    yield values("render_rays", seen.color, color)
    if pair.kernel:
        yield values("render_rays, depth", seen.depth, theirs.volume_render_depth(rays))

    target = pair.put(np.random.default_rng(0).random(tuple(color.shape), np.float32))
    gradients = voxels.render_rays_backward(ours, rays.origins, rays.dirs, seen, target=target)
    pair.their_step(rays, target)
    for name in ("density", "sh", *["background"] * bool(ours.background)):
        two = getattr(gradients, name), getattr(theirs, f"{name}_data").grad
        error = relative_error(*map(to_numpy, two))
        yield f"render_rays_backward, {name}", error, 2 * GRADIENT_TOLERANCE, "relative"


def _tables(first: Grid, second: Grid) -> list[tuple[Any, Any]]:
    """svox2 writes its own codes into empty links."""
    links = tuple(np.maximum(to_numpy(grid.links), -1) for grid in (first, second))
    return [(links[0], links[1]), (first.density, second.density), (first.sh, second.sh)]


def _volume_deviations(device: str) -> Iterator[Deviation]:
    shell, put = Shell(64), partial(torch.tensor, device=device)
    theirs, case = _kernels(CAMERA, shell.side, device), "a shell in 64³, against svox2"
    for name, volume in (("dilate", shell.mask), ("skip_codes", shell.links)):
        found, expected = (getattr(side, name)(put(volume)) for side in (voxels, theirs))
        yield Deviation(f"voxels.{name}", case, int((found != expected).sum()), 0, "mismatches")
    density = put(shell.density())
    for name, settings in WEIGHT_SETTINGS.items():
        found = voxels.max_weights(density, CAMERA, **settings)
        expected = theirs.max_weights(density, torch.zeros_like(density), **settings)
        # A sample within rounding of a face or of the stop gives its whole weight to other voxels.
        share = float(((found - expected).abs() > VALUE_TOLERANCE).sum() / expected.count_nonzero())
        yield Deviation(f"voxels.max_{name}", case, share, 5e-3, "share that differs")


def figures(device: str, data: Path) -> Iterator[Figure]:
    if device == "cpu":
        yield from _drawing("cpu_", *_shell_scene(), device)
        return
    with torch.cuda.device(device):
        theirs = grid_kernels(device, kernels=_kernels(CAMERA, 512, device))
        times = {row.id: row.value for row in theirs}
        for row in grid_kernels(device):
            if row.id in times:
                yield replace(row, original=times[row.id])
        if not (folder := data / "data" / "lego").is_dir():
            warnings.warn(
                f"{folder} is missing, so it is not drawn; set LIGHTKILN_DATA", stacklevel=2
            )
            return
        scene = load_scene(folder)
        yield from _drawing("", voxels.fit(scene, device=device), scene, device)


def _shell_scene() -> tuple[Grid, Scene]:
    shell, random = Shell(32), np.random.default_rng(0)
    density = np.full((shell.rows, 1), DENSITY / 4)
    grid = Grid(shell.links, density, random.normal(0, 0.3, (shell.rows, 27)).astype(np.float32))
    camera = Camera(CAMERA.camera_to_world, 89, 89, 32, 32, 64, 64)
    return grid, Scene([camera], [random.integers(0, 256, (64, 64, 3), np.uint8)])


def _drawing(prefix: str, grid: Grid, scene: Scene, device: str) -> Iterator[Figure]:
    pair = _Pair(grid, device)
    twin = "" if pair.kernel else "; against svox2's debugging twin"
    ours, theirs, note = _frame_times(pair, scene.test.cameras or scene.cameras)
    if len(scene.test):
        note += f"; {Judge(scene.test).psnr(pair.ours):.2f} dB on the test views"
    yield Figure(f"voxels.{prefix}frame_ms", ours, theirs, note=note + twin)
    note = f"{RAYS} training rays, forward and backward"
    yield Figure(f"voxels.{prefix}rays_ms", *_step_times(pair, scene.train), note=note + twin)


def _frame_times(pair: _Pair, cameras: Sequence[Camera]) -> tuple[float, float, str]:
    """Medians over the views of the median of 3 calls, after one to warm up."""
    device, times, worst = pair.ours.device, [], 0.0
    out = pair.ours.render(cameras[0])
    for camera in cameras:
        ours = partial(pair.ours.render, camera, out=out)
        theirs = partial(pair.their_frame, _view(camera, device))
        times.append([statistics.median(milliseconds_of(f, 4, device)[1:]) for f in (ours, theirs)])
        worst = max(worst, float(np.square(to_numpy(out.color) - to_numpy(theirs())).mean()))
    if not psnr(worst) > _SAME_FRAME_DB:
        raise RuntimeError(f"bench: svox2's frame matches ours to only {psnr(worst):.1f} dB")
    first, second = np.median(times, axis=0).tolist()
    return first, second, f"the same grid; the frames agree to {psnr(worst):.0f} dB or better"


def _step_times(pair: _Pair, views: Scene) -> tuple[float, float]:
    grid = pair.ours
    drawn = np.reshape(random_rays(views, BATCHES * RAYS, 0), (3, BATCHES, RAYS, 3)).swapaxes(0, 1)
    batches = [(pair.rays(origins, headings), pair.put(rgb)) for origins, headings, rgb in drawn]
    seen = grid.render_rays(batches[0][0].origins, batches[0][0].dirs)
    gradients = voxels.zero_gradients(grid)

    def our_step(rays: Any, target: Tensor) -> None:
        voxels.render_rays(grid, rays.origins, rays.dirs, out=seen)
        voxels.render_rays_backward(
            grid, rays.origins, rays.dirs, seen, target=target, out=gradients
        )

    def timed(step: Any) -> float:
        turns = cycle(batches)
        return median_milliseconds(lambda: step(*next(turns)), grid.device)

    times = timed(our_step), timed(pair.their_step)
    error = relative_error(to_numpy(gradients.sh), to_numpy(pair.theirs.sh_data.grad))
    if not error < _SAME_GRADIENT:
        raise RuntimeError(f"bench: svox2's gradient differs from ours by {error:.3g}")
    return times
