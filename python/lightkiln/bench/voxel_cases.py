"""Seeded volumes, grids, rays and cameras, which `lightkiln compare` and the tests share."""

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lightkiln.bench.placement import Put
from lightkiln.camera import Camera
from lightkiln.lens import Distortion
from lightkiln.reference import voxels as reference
from lightkiln.testing.voxels import as_frame, as_view
from lightkiln.voxels import Background, Frame, Grid, Options
from lightkiln.voxels.options import Triple

Shape: TypeAlias = tuple[int, int, int]
Floats: TypeAlias = NDArray[np.float32]

_IMAGE_SIZE = (19, 13)  # neither is a whole number of tiles


def links_for(occupied: NDArray[np.bool_], rows: int) -> NDArray[np.int32]:
    """Rows are drawn at random, so some are shared and some unused. The first and the last are
    common, and empty links hold any negative number."""
    random = np.random.default_rng(1)
    used = random.integers(-rows // 20, rows + rows // 20, occupied.shape).clip(0, rows - 1)
    unused = random.choice([-1, -2, -3, -9, -70_000, -(2**31)], occupied.shape)
    return np.where(occupied, used, unused).astype(np.int32)


@dataclass(frozen=True)
class Volume:
    shape: Shape
    occupied: int  # voxels

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))}-{self.occupied}"

    def links(self) -> NDArray[np.int32]:
        random, mask = np.random.default_rng(0), np.zeros(self.shape, np.bool_)
        mask.flat[random.choice(mask.size, self.occupied, replace=False)] = True
        return links_for(mask, 1000)


# A GPU moves lines along z in words of 1, 4 or 16 voxels, 32 words to a warp, walks x in runs of
# 4, 8 or 32, and has room for fewer lines at once along x and y when they are longer than 767.
VOLUMES = (
    Volume((1, 1, 1), 0),
    Volume((1, 1, 1), 1),
    Volume((1, 9, 33), 5),
    Volume((7, 1, 16), 3),
    Volume((19, 35, 1), 6),
    Volume((2, 2, 3), 0),
    Volume((15, 6, 3), 4),
    Volume((16, 5, 4), 4),
    Volume((17, 18, 16), 20),
    Volume((33, 17, 20), 1),
    Volume((9, 10, 31), 300),
    Volume((35, 34, 33), 9),
    Volume((20, 17, 48), 0),
    Volume((5, 6, 20), 600),
    Volume((3, 4, 512), 60),
    Volume((3, 5, 528), 150),
    Volume((2, 3, 1100), 5),
    Volume((2, 3, 1100), 300),
    Volume((800, 3, 4), 12),
    Volume((2, 800, 5), 3),
)


@dataclass(frozen=True)
class Spheres:
    """A background with negative densities and clamped colours."""

    side: int = 7  # R
    layers: int = 5
    filled: float = 0.8  # of the links
    density: tuple[float, float] = (-1.0, 4.0)  # the least and the most
    rows: int = 60
    frame: Frame | None = None

    def arrays(self) -> tuple[NDArray[np.int32], Floats]:
        random = np.random.default_rng(5)
        data = random.normal(0, 1.5, (self.rows, self.layers, 4)).astype(np.float32)
        data[..., 3] = random.uniform(*self.density, data.shape[:2])
        return links_for(random.random((2 * self.side, self.side)) < self.filled, self.rows), data

    def background(self, put: Put) -> Background:
        links, data = self.arrays()
        return Background(put(links), put(data), self.frame)

    def twin(self) -> reference.Background:
        return reference.Background(*self.arrays(), as_frame(self.frame) if self.frame else None)


@dataclass(frozen=True)
class Case:
    """A grid with negative densities and clamped colours, and ways to look at it."""

    name: str
    harmonics: int = 9
    options: Options = Options(background=(0.9, 0.2, 0.5))  # noqa: RUF009 - it is frozen
    shape: Shape = (12, 9, 14)
    fill: Literal["scattered", "full", "islands"] = "scattered"
    density: tuple[float, float] = (-1.0, 4.0)  # the least and the most
    rows: int = 700
    center: Triple = (0.1, -0.2, 0.3)
    radius: Triple = (1.0, 1.3, 0.8)
    orthographic: bool = False
    distortion: Distortion | None = None
    spheres: Spheres | None = None

    def __str__(self) -> str:
        return f"{self.name}-b{self.harmonics}"

    def with_options(self, **changes: Any) -> "Case":
        return replace(self, options=replace(self.options, **changes))

    def occupied(self) -> NDArray[np.bool_]:
        random = np.random.default_rng(0)
        if self.fill != "islands":
            return random.random(self.shape) < (1 if self.fill == "full" else 0.6)
        mask = np.zeros(self.shape, np.bool_)
        for x, y, z, side in random.integers((0, 0, 0, 1), (*self.shape, 13), (20, 4)):
            mask[x : x + side, y : y + side, z : z + side] = True
        mask[0, 0, 0] = mask[-1, -1, -1] = True
        return mask

    def arrays(self) -> tuple[NDArray[np.int32], Floats, Floats]:
        random = np.random.default_rng(2)
        density = random.uniform(*self.density, (self.rows, 1)).astype(np.float32)
        sh = random.normal(0, 1.5, (self.rows, 3 * self.harmonics)).astype(np.float32)
        return links_for(self.occupied(), self.rows), density, sh

    def grid(self, put: Put) -> Grid:
        links, density, sh = map(put, self.arrays())
        background = self.spheres.background(put) if self.spheres else None
        return Grid(links, density, sh, self.center, self.radius, self.options, background)

    def twin(self) -> reference.Grid:
        scale, frame = self.options.ndc, self.options.ndc_frame
        ndc = reference.Ndc(scale, as_frame(frame)) if scale and frame else None
        background = self.spheres.twin() if self.spheres else None
        return reference.Grid(*self.arrays(), self.center, self.radius, background, ndc)

    def rays(self, count: int = 160) -> tuple[Floats, Floats]:
        """Most pass near an occupied voxel, from outside the box or inside. Some point away, some
        move along only one or two axes, and no direction has length 1. Where there are spheres, a
        quarter pass anywhere."""
        if self.options.ndc_frame:
            return _forward_rays(self.options.ndc_frame, count)
        random = np.random.default_rng(3)
        voxels = random.choice(np.argwhere(self.occupied()), count)
        aims = 2 * (voxels + random.uniform(-0.5, 1.5, (count, 3))) / self.shape - 1
        origins = random.normal(size=(count, 3)) * np.resize([1.8, 0.4], count)[:, None]
        for first, axes in enumerate([[0], [1], [2], [1, 2], [0, 2], [0, 1]]):
            origins[first::31, axes] = aims[first::31, axes]
        lengths = np.exp(random.normal(size=count)) * np.resize([1] * 14 + [-1], count)
        directions = (aims - origins) * self.radius * lengths[:, None]
        if self.spheres:
            origins[::4] += random.normal(0, 1.5, origins[::4].shape)
        origins = origins * self.radius + self.center
        return origins.astype(np.float32), directions.astype(np.float32)

    def points(self, count: int = 601) -> Floats:
        """Near occupied voxels, and so some just outside the box; a tenth are anywhere."""
        random = np.random.default_rng(4)
        voxels = random.choice(np.argwhere(self.occupied()), count)
        points = 2 * (voxels + random.uniform(-1, 2, (count, 3))) / self.shape - 1
        points[::10] = random.normal(0, 2, points[::10].shape)
        points = points * self.radius + self.center
        if self.options.ndc and (frame := self.options.ndc_frame):
            z = 2 / (1 - points[:, 2:].clip(max=0.95))
            local = np.hstack([points[:, :2] * z / self.options.ndc, z])
            local[::20, 2] *= -1  # behind the camera
            points = local @ frame.axes + frame.origin
        return np.asarray(points, np.float32)

    def cameras(self) -> list[Camera]:
        """One outside the box and one in it, or two that face forward. No lens is symmetric."""
        width, height = _IMAGE_SIZE
        if self.options.ndc:
            eyes, aim, up = np.array([[0.2, -0.1, 0.1], [-0.3, 0.2, -0.2]]), (0, 0, 4), (0, -1, 0)
        else:
            eyes = np.array([[1.9, -1.4, 1.1], [-0.71, 0.63, -0.47]]) * self.radius + self.center
            aim, up = self.center, (0, 0, 1)  # type: ignore[assignment]
        unit = max(self.radius)
        if frame := self.options.ndc_frame:
            eyes, up = eyes @ frame.axes + frame.origin, np.dot(up, frame.axes)
            aim, unit = np.dot(aim, frame.axes) + frame.origin, float(np.linalg.norm(frame.axes[0]))
        focal = width * (0.35 / unit if self.orthographic else 0.9)
        lens = (focal, 0.875 * focal, 0.4375 * width, 0.5625 * height)
        poses = [Camera.look_at(eye, aim, up, size=_IMAGE_SIZE).camera_to_world for eye in eyes]
        kind = (self.orthographic, self.distortion)
        return [Camera(pose, *lens, width, height, *kind) for pose in poses]

    def views(self) -> list[reference.View]:
        """The cameras, for the twin. With a frame it takes their rays into NDC itself."""
        ndc = None if self.options.ndc_frame else self.options.ndc
        return [as_view(camera, ndc) for camera in self.cameras()]


def _forward_rays(frame: Frame, count: int) -> tuple[Floats, Floats]:
    """From either side of a frame's near plane. Some point back, and some leave by a side."""
    random = np.random.default_rng(3)
    origins = random.uniform((-0.4, -0.3, -0.5), (0.4, 0.3, 1.6), (count, 3))
    slopes = random.uniform((-0.7, -0.5, 1), (0.7, 0.5, 1), (count, 3))
    lengths = np.exp(random.normal(size=count)) * np.resize([1] * 14 + [-1], count)
    origins, directions = origins @ frame.axes + frame.origin, slopes @ frame.axes
    return origins.astype(np.float32), (directions * lengths[:, None]).astype(np.float32)


PLAIN = Case("plain")
ISLANDS = Case("islands", shape=(70, 61, 52), fill="islands", density=(-5, 30))
CASES = (
    PLAIN,
    ISLANDS,
    Case("stops", 4, density=(-20, 90)),
    Case("thresholds", 1).with_options(sigma_threshold=0.8, stop_threshold=0.2),
    Case("opaque", 4).with_options(last_sample_opaque=True, step_size=0.7),
    Case("near-clip", 1, orthographic=True).with_options(near_clip=0.6),
    Case("ndc", center=(0, 0, 0), radius=(1.2, 1.1, 1)).with_options(ndc=(1.8, 2.3)),
    Case("smallest", 1, shape=(2, 2, 2), fill="full", rows=8),
    Case("three-rows", rows=3, density=(0.5, 4)),
    Case("far-centre", 4, center=(1000.3, -2000.7, 500.1)),
    Case("large-units", center=(300, 0, 0), radius=(1e3, 9e2, 8e2), density=(-1e-3, 4e-3)),
    # Hundreds of samples count on a ray, and a voxel is a corner of dozens in a row.
    Case("short-steps", shape=(20, 17, 18), fill="full", density=(0.1, 2)).with_options(
        step_size=0.1, stop_threshold=0
    ),
    # Every sample has eight new corners, which is the most that a warp must hold.
    Case("long-steps", shape=(60, 64, 56), fill="full", density=(0.1, 2)).with_options(step_size=3),
    Case("fog", 4, shape=(32, 30, 31), fill="full", density=(0.1, 2)).with_options(step_size=0.7),
    replace(ISLANDS, name="long-islands", harmonics=1, shape=(9, 150, 12)).with_options(
        step_size=0.7, last_sample_opaque=True
    ),
)

# Its axes are neither at right angles nor of one length, so no transpose can pass for an inverse.
SKEWED = Frame((0.2, -0.1, 0.4), ((1.3, 0.4, -0.2), (-0.3, 0.2, 1.5), (0.5, -1.1, 0.3)))
_FAR = Frame((1000.3, -2000.7, 500.1), ((0, 60, 80), (0, -80, 60), (100, 0, 0)))

SURROUNDED = Case("spheres", 4, density=(-1, 2), spheres=Spheres())
BACKGROUND_CASES = (
    SURROUNDED,
    Case("skewed-spheres", density=(-1, 2), spheres=Spheres(frame=SKEWED)),
    Case("stops-in-the-grid", 1, density=(-20, 90), spheres=Spheres()),
    replace(SURROUNDED, name="stops-in-the-spheres").with_options(
        stop_threshold=0.2, sigma_threshold=0.8
    ),
    replace(SURROUNDED, name="opaque-before-spheres").with_options(
        last_sample_opaque=True, step_size=0.7
    ),
    replace(SURROUNDED, name="clipped-before-spheres", orthographic=True).with_options(
        near_clip=0.6
    ),
    Case("smallest-spheres", 1, spheres=Spheres(1, 2, 1, (0.5, 4), rows=2)),
    # A ray visits 130 spheres.
    Case("many-layers", 1, density=(-1, 2), spheres=Spheres(6, 64, density=(0.1, 3))),
    Case("few-spheres", 1, spheres=Spheres(33, 7, rows=900)).with_options(step_size=3),
    replace(SURROUNDED, name="far-centre-spheres", center=(1000.3, -2000.7, 500.1)),
    Case(
        "far-frame-spheres",
        1,
        density=(-0.01, 0.02),
        center=(990, -2010, 520),
        radius=(70, 80, 60),
        spheres=Spheres(density=(-0.01, 0.04), frame=_FAR),
    ),
)

FORWARD = Case("ndc-frame", center=(0, 0, 0), radius=(1.2, 1.1, 1)).with_options(
    ndc=(1.8, 2.3), ndc_frame=SKEWED
)
FRAME_CASES = (
    FORWARD,
    replace(FORWARD, name="far-ndc-frame", harmonics=4).with_options(ndc_frame=_FAR),
    replace(FORWARD, name="clipped-ndc-frame", harmonics=1).with_options(near_clip=1.1),
    replace(FORWARD, name="opaque-ndc-frame").with_options(last_sample_opaque=True, step_size=0.7),
    replace(FORWARD, name="stops-in-ndc-frame", density=(-20, 90)),
    replace(FORWARD, name="cropped-ndc-frame", center=(0.1, -0.2, 0.2), radius=(0.9, 1, 0.7)),
    replace(FORWARD, name="orthographic-ndc-frame", harmonics=1, orthographic=True),
)

_BARREL = Distortion(k1=-0.2, k2=0.08, p1=0.02, p2=-0.03, k3=-0.04, k4=0.03)
LENS_CASES = (
    Case("barrel", distortion=_BARREL),
    Case("fisheye", 4, distortion=Distortion(k1=0.1, k2=-0.05, k3=0.04, k4=-0.02, fisheye=True)),
    Case("pincushion", 1, distortion=Distortion(k1=0.4, k2=0.1)),
    Case("equidistant", 1, distortion=Distortion(fisheye=True)),
    replace(SURROUNDED, name="barrel-spheres", distortion=_BARREL),
    replace(FORWARD, name="barrel-ndc-frame", distortion=_BARREL),
    replace(FORWARD, name="barrel-ndc", distortion=_BARREL).with_options(ndc_frame=None),
)
