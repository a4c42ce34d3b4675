"""Thumbnails of a cloud. They are drawn on the CPU, where the cloud is."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lightkiln.preview_cameras import views_around
from lightkiln.previews import SIDE, Thumbnail, fitted
from lightkiln.spheres.cloud import Cloud
from lightkiln.spheres.views import draw

_MOST_SPHERES = 100_000
_MOST_LAYERS = 200  # of spheres over the average pixel
_STRAY = 0.01  # the share of the spheres, at each end of each axis, that may be out of the frame
_LEAST_RADIUS = 0.8  # in pixels; less would leave holes between their centres


def cloud_thumbnails(cloud: Cloud) -> Iterator[Thumbnail]:
    count = len(cloud.radii)
    if count == 0:
        return
    kept = np.random.default_rng(0).choice(count, min(count, _MOST_SPHERES), replace=False)
    centers = cloud.centers[kept].astype(np.float64)
    radii = cloud.radii[kept] * math.sqrt(count / len(kept))  # to cover as much of a surface
    low = np.quantile(centers - radii[:, None], _STRAY, axis=0)
    high = np.quantile(centers + radii[:, None], 1 - _STRAY, axis=0)
    # In a unit ball, the renderer's limits and precision do not depend on the cloud's units.
    reach = math.dist(low, high) / 2 or 1
    views = views_around(np.zeros(3), 1)
    cameras = list(views.values())
    pixel = math.hypot(*cameras[0].camera_to_world[:3, 3]) / cameras[0].fx
    radii = np.maximum(radii / reach, _LEAST_RADIUS * pixel)
    hits = np.minimum(math.pi * (radii / pixel) ** 2, SIDE**2).cumsum()
    drawn = slice(np.searchsorted(hits, _MOST_LAYERS * SIDE**2))  # they are in a random order
    depths = (cloud.near / reach, cloud.far / reach) if cloud.far and cloud.near else (None, None)
    small = replace(
        cloud,
        centers=(centers[drawn] - (low + high) / 2) / reach,
        radii=radii[drawn],
        features=cloud.features[kept[drawn], :3],
        opacity=cloud.opacity[kept[drawn]],
        near=depths[0],
        far=depths[1],
        background=cloud.background[:3],
    )
    yield from map(fitted, views, draw(small, cameras, "cpu", 1))
