"""Fitting photographs with the default settings, and refining poses."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lightkiln import voxels
from lightkiln.bench.results import Figure
from lightkiln.bench.voxel_scenes import forward_facing, surrounded
from lightkiln.bench.voxel_speed_training import Judge, only_if, peak_gigabytes, timed_fit
from lightkiln.scene import Scene

# svox2 at commit ee80e2c on an H100 80GB HBM3, with its stock settings for hand-held captures.
_ORIGINAL = {
    "fox_s": 254.6,
    "fox_fit_s": 545.9,
    "fox_db": 29.8,
    "fox_ssim": 0.8569,
    "fox_gb": 13.22,
}
_GOOD_DB = 29.7
_SIZE = (1008, 756)  # of the rendered captures, as LLFF's are used


def fox(scene: Scene, device: str) -> Iterator[Figure]:
    def figure(name: str, value: float, note: str = "") -> Figure:
        return Figure(f"voxels.{name}", value, _ORIGINAL[name], note=note)

    judge = Judge(scene.test)
    fit = timed_fit(scene, device, judge, _GOOD_DB)
    seconds, score, note = fit.first_to(_GOOD_DB)
    yield from only_if(min(score, fit.psnr) >= _GOOD_DB, figure("fox_s", seconds, note))
    yield figure("fox_fit_s", fit.seconds, repr(fit.grid))
    yield figure("fox_db", fit.psnr, f"{len(scene.test)} test views")
    yield figure("fox_ssim", judge.ssim(fit.grid))
    del fit
    yield figure("fox_gb", peak_gigabytes(scene, device), "with the images and resampling")


def rendered_captures(device: str) -> Iterator[Figure]:
    """The recipes were tuned on other seeds of these scenes."""
    for name, capture in (("forward", forward_facing), ("surrounded", surrounded)):
        scene = capture(_SIZE, device=device)
        fit = timed_fit(scene, device, Judge(scene.test), -math.inf)
        yield Figure(f"voxels.{name}_db", fit.psnr, note=f"after {fit.seconds:.1f} s; {fit.grid!r}")
        del fit


def turned(scene: Scene, degrees: float) -> Scene:
    """With each training camera turned by that angle about a random axis through its eye."""
    random, angle, cameras = np.random.default_rng(0), math.radians(degrees), []
    for camera, is_test in zip(scene.cameras, scene.is_test, strict=True):
        axis = random.normal(size=3)
        cross = np.cross(np.eye(3), axis / np.linalg.norm(axis))
        turn = np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross
        pose = camera.camera_to_world.copy()
        pose[:3, :3] = turn @ pose[:3, :3]
        cameras.append(camera if is_test else replace(camera, camera_to_world=pose))
    return Scene(cameras, scene.images, scene.names, scene.is_test)


def refined_poses(scene: Scene, device: str) -> Iterator[Figure]:
    """Errors are against the true poses as they stand, with no alignment."""
    start = time.perf_counter()
    grid = voxels.fit(turned(scene, 1), device=device, refine_poses=True)
    seconds = time.perf_counter() - start
    assert grid.calibration
    differences = grid.calibration.poses - voxels.Calibration.of(scene.train).poses
    chords = np.linalg.norm(differences[..., :3], axis=(1, 2)) / math.sqrt(8)
    errors = np.degrees(2 * np.arcsin(chords))
    note = (
        f"from 1; at most {errors.max():.3f}; eyes moved "
        f"{np.linalg.norm(differences[..., 3], axis=1).mean():.4f}; "
        f"{Judge(scene.test).psnr(grid):.2f} dB after {seconds:.1f} s"
    )
    yield Figure("voxels.pose_degrees", float(errors.mean()), note=note)
