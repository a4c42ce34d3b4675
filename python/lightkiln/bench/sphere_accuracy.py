"""The sphere kernels' distance from their reference, on seeded scenes that the tests share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.bench.results import Deviation, relative_error
from lightkiln.camera import Camera
from lightkiln.devices import device_number
from lightkiln.reference import spheres as reference
from lightkiln.spheres import pipeline, rendering
from lightkiln.spheres.pipeline import Spheres
from lightkiln.tensors import upload
from lightkiln.testing.spheres import IMAGE_TOLERANCE, RIM, as_view, gradient_tolerance

NEAR, FAR = 0.5, 7.0


@dataclass(frozen=True)
class Case:
    count: int
    size: tuple[int, int]
    radii: tuple[float, float]  # the least and the most; the view is about 3 across
    gamma: float = 0.05
    channels: int = 3
    orthographic: bool = False
    max_hits: int | None = None
    seed: int = 0

    def __str__(self) -> str:
        limit = f"-first{self.max_hits}" if self.max_hits else ""
        projection = "ortho" if self.orthographic else "persp"
        shape = f"{self.size[0]}x{self.size[1]}x{self.channels}"
        return f"{self.count}-{shape}-{projection}-g{self.gamma:g}{limit}"

    def camera(self) -> Camera:
        width, height = self.size
        pose = Camera.look_at((2.1, -2.4, 1.3), (0, 0.1, 0), size=self.size).camera_to_world
        focal = max(self.size) * (0.35 if self.orthographic else 1.1)
        return Camera(
            pose.astype(np.float32),
            focal,
            0.875 * focal,
            0.4375 * width,
            0.5625 * height,
            width,
            height,
            self.orthographic,
        )

    def spheres(self) -> Spheres:
        """In NumPy. Some opacities lie outside [0, 1], and the background varies by pixel."""
        random = np.random.default_rng(self.seed)
        arrays = (
            random.uniform(-1.3, 1.3, (self.count, 3)),
            np.exp(random.uniform(np.log(self.radii[0]), np.log(self.radii[1]), self.count)),
            random.random((self.count, self.channels)),
            random.uniform(0.3, 1.2, self.count),
            random.random((*self.size[::-1], self.channels)),
        )
        return Spheres._make(array.astype(np.float32) for array in arrays)

    def view(self) -> reference.View:
        return as_view(self.camera(), self.gamma, NEAR, FAR, self.max_hits)


CASES = (
    Case(1, (1, 1), (1.5, 1.6), 1.0, channels=1),
    Case(129, (33, 19), (0.05, 0.4)),
    Case(127, (31, 21), (0.05, 0.4), 0.3, channels=5, orthographic=True),
    Case(2000, (40, 28), (0.003, 0.06), 0.01, channels=16),
    Case(1500, (36, 36), (0.003, 0.06), channels=2, orthographic=True),
    Case(300, (48, 32), (0.1, 0.5), 0.1, channels=35, max_hits=4),
    Case(150, (300, 171), (0.002, 1.5), 0.1),
    Case(3000, (64, 64), (0.04, 0.12), 1e-4),
    Case(3000, (64, 64), (0.04, 0.12), 1e-5, orthographic=True),
)


def compare(case: Case, device: str) -> Iterator[Deviation]:
    host, number, camera, track = case.spheres(), device_number(device), case.camera(), 3
    spheres = Spheres._make(upload(array, number) for array in host)
    settings = rendering.settings_for(
        [camera], case.gamma, NEAR, FAR, 1e-6, track, case.max_hits, 0
    )
    packed = np.array([camera.packed], np.float32)
    expected = reference.render(reference.Spheres(*host), case.view(), track)
    clear = expected.margin > RIM
    # A depth is known to about 5e-7, which changes a weight by that over gamma (far - near).
    blur = 5e-7 / (case.gamma * (FAR - NEAR))

    def error(found: Any, exact: NDArray[Any]) -> float:
        return float(np.sqrt(np.square(found.numpy()[clear] - exact[clear]).mean()))

    listed, _ = pipeline.forward(
        spheres, packed, settings, batched=False, extras=("ids", "weights", "hits")
    )
    wrong = (listed.hits.numpy() != expected.hits) | (listed.ids.numpy() != expected.ids).any(-1)
    # Two hits may be nearer in depth than float32 tells.
    yield Deviation("spheres.hits", str(case), float(wrong[clear].mean()), 1e-3, "share of pixels")

    settings = settings._replace(track=0)
    images, trace = pipeline.forward(spheres, packed, settings, batched=False)
    errors = [
        error(images.color, expected.color),
        error(images.alpha, expected.alpha),
        error(images.depth, expected.depth) / FAR,
        error(listed.color, expected.color),
        error(listed.weights, expected.weights) / 2,
    ]
    yield Deviation("spheres.render", str(case), float(np.max(errors)), IMAGE_TOLERANCE, "RMS")

    if case.gamma < 1e-4:
        return  # Hardly two hits share a pixel, so the gradient of geometry is nearly all rounding.
    random = np.random.default_rng(1)
    incoming = [
        (random.normal(size=image.shape).T * clear.T).T.astype(np.float32) for image in images[:3]
    ]
    color, depth, alpha = (upload(gradient, number) for gradient in incoming)
    found = pipeline.backward(spheres, settings, images, trace, (color, depth, alpha), cameras=True)
    exact = reference.backward(reference.Spheres(*host), case.view(), *incoming)
    to_camera = np.concatenate([exact.camera_to_world[:3].ravel(), exact.intrinsics])
    pairs = zip(
        found[:5],
        (exact.centers, exact.radii, exact.features, exact.opacity, to_camera[None]),
        strict=True,
    )
    worst = float(np.max([relative_error(gradient.numpy(), truth) for gradient, truth in pairs]))
    yield Deviation("spheres.backward", str(case), worst, gradient_tolerance(blur), "relative L2")


def deviations(device: str) -> Iterator[Deviation]:
    for case in CASES:
        yield from compare(case, device)
