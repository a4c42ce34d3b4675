"""The sphere renderer and its gradient in float64, written for reading and not for speed.

docs/sphere-model.md states the mathematics. Geometry is in the camera's frame: x right, y down,
z forward. Pixels are numbered row by row, P in all, and M counts the (sphere, pixel) hits.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

EPSILON = 1e-6
CENTRAL_PERSPECTIVE = 0.75  # pixels; over half a pixel's diagonal, so no sphere slips through
CENTRAL_ORTHOGRAPHIC = 0.5 + EPSILON  # pixels, along each axis
SEARCH = 1.25  # pixels are tested this far out, in units of a sphere's reach, to find their margin


@dataclass(frozen=True)
class View:
    """One camera and the settings of the blend.

    Attributes:
        camera_to_world: [4, 4], with OpenCV axes. Its rotation need not be orthonormal.
        fx, fy: Focal lengths in pixels or, if orthographic, pixels per world unit.
        cx, cy: The principal point. The centre of pixel (x, y) is (x + 1/2, y + 1/2).
        gamma: The softness of the blend, as a fraction of far - near.
        near, far: The distances between which the front of a sphere must lie.
        background_depth: Where the background lies, from 0 at `far` to 1 at `near`.
        max_hits: A pixel blends only this many hits, the first by (key, id).
    """

    camera_to_world: ArrayLike
    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int
    gamma: float
    near: float
    far: float
    orthographic: bool = False
    background_depth: float = 1e-6
    max_hits: int | None = None


@dataclass(frozen=True)
class Spheres:
    """N spheres of K channels, and what lies behind them.

    Attributes:
        centers: [N, 3], in the world.
        radii: [N].
        features: [N, K].
        opacity: [N], clamped to [0, 1]. None means ones.
        background: [K] or [H, W, K]. None means zeros.
    """

    centers: ArrayLike
    radii: ArrayLike
    features: ArrayLike
    opacity: ArrayLike | None = None
    background: ArrayLike | None = None


@dataclass(frozen=True)
class Image:
    """What a view shows.

    Attributes:
        color: [H, W, K].
        depth: [H, W], along the ray and premultiplied by alpha.
        alpha: [H, W].
        hits: [H, W], how many hits were blended, those of zero weight included.
        ids: [H, W, track], the spheres of the nearest hits by (depth, id); -1 if missing.
        depths: [H, W, track], their depths; -1 if missing.
        weights: [H, W, track], their shares of the pixel; 0 if missing.
        margin: [H, W], the least relative distance from a kept sphere's rim or from its threshold
            for a central pixel. Where it is small, rounding can change the hits. It is exact up
            to 0.25; larger ones may be overstated, as far as infinity.
    """

    color: Floats
    depth: Floats
    alpha: Floats
    hits: Indices
    ids: Indices
    depths: Floats
    weights: Floats
    margin: Floats


@dataclass(frozen=True)
class Gradients:
    """Gradients shaped as the inputs. `intrinsics` is [4], for (fx, fy, cx, cy)."""

    centers: Floats
    radii: Floats
    features: Floats
    opacity: Floats
    background: Floats
    camera_to_world: Floats
    intrinsics: Floats


def render(spheres: Spheres, view: View, track: int = 0) -> Image:
    """Draws one view, and lists the `track` nearest hits of every pixel."""
    scene, rays = _scene(spheres, view), _rays(view)
    hits, margin = _find_hits(scene, rays, view)
    contact = _contact(scene, rays, hits, view)
    blend = _blend(scene, hits, contact, view)
    size, pixels = (view.height, view.width), view.height * view.width

    rank = _rank_in_pixel(hits, contact.depth)
    tracked = rank < track
    slot = hits.pixel[tracked], rank[tracked]
    ids = np.full((pixels, track), -1, np.intp)
    depths = np.full((pixels, track), -1.0)
    weights = np.zeros((pixels, track))
    ids[slot] = hits.sphere[tracked]
    depths[slot] = contact.depth[tracked]
    weights[slot] = blend.share[tracked]

    return Image(
        color=blend.color.reshape(*size, scene.features.shape[1]),
        depth=blend.depth.reshape(size),
        alpha=1 - blend.background_share.reshape(size),
        hits=np.bincount(hits.pixel, minlength=pixels).reshape(size),
        ids=ids.reshape(*size, track),
        depths=depths.reshape(*size, track),
        weights=weights.reshape(*size, track),
        margin=margin,
    )


def backward(
    spheres: Spheres,
    view: View,
    color: ArrayLike | None = None,
    depth: ArrayLike | None = None,
    alpha: ArrayLike | None = None,
) -> Gradients:
    """The gradient of a loss, with the set of hits held fixed.

    `color` [H, W, K], `depth` [H, W] and `alpha` [H, W] are the loss's gradients for those
    outputs. None means zero.
    """
    scene, rays = _scene(spheres, view), _rays(view)
    hits, _ = _find_hits(scene, rays, view)
    contact = _contact(scene, rays, hits, view)
    blend = _blend(scene, hits, contact, view)
    sphere, pixel = hits.sphere, hits.pixel
    count, channels = scene.features.shape
    size, pixels = (view.height, view.width), view.height * view.width
    d_color = _or_full(color, (*size, channels), 0).reshape(pixels, channels)
    d_depth = _or_full(depth, size, 0).reshape(pixels)
    d_alpha = _or_full(alpha, size, 0).reshape(pixels)

    # To first order, a pixel's loss is the blend of one value per hit and one for the background.
    value = np.vecdot(d_color[pixel], scene.features[sphere]) + d_depth[pixel] * contact.depth
    mean = np.vecdot(d_color, blend.color) + d_depth * blend.depth
    mean -= d_alpha * blend.background_share
    floored = blend.total < EPSILON
    d_weight = (value - np.where(floored, 0, mean)[pixel]) / np.maximum(blend.total, EPSILON)[pixel]
    opacity = scene.opacity[sphere]
    d_exponent = d_weight * opacity * contact.coverage * blend.falloff
    # Under the floor the largest exponent no longer cancels: it scales the whole pixel. It is a
    # hit's there, because the background's would make the total at least 1.
    leads = floored[pixel] & (_rank_in_pixel(hits, -blend.exponent) == 0)
    d_exponent[leads] -= mean[pixel[leads]]

    softness = view.gamma * (view.far - view.near)
    d_opacity = d_weight * contact.coverage * blend.falloff
    d_opacity += d_exponent * (view.far - contact.depth) / softness
    d_center, d_radius, d_intrinsics = _contact_backward(
        scene,
        rays,
        hits,
        contact,
        view,
        d_depth=d_depth[pixel] * blend.share - d_exponent * opacity / softness,
        d_coverage=d_weight * opacity * blend.falloff,
    )

    d_centers = _sum_by(sphere, d_center, count)
    d_world = d_centers @ scene.rotation.T
    d_camera = np.zeros((4, 4))
    d_camera[:3, :3] = scene.from_eye.T @ d_centers
    d_camera[:3, 3] = -d_world.sum(axis=0)
    d_background = (d_color * blend.background_share[:, None]).reshape(*size, channels)
    return Gradients(
        centers=d_world,
        radii=_sum_by(sphere, d_radius, count),
        features=_sum_by(sphere, d_color[pixel] * blend.share[:, None], count),
        opacity=np.where(scene.clamped, 0, _sum_by(sphere, d_opacity, count)),
        background=d_background if scene.background.ndim == 3 else d_background.sum(axis=(0, 1)),
        camera_to_world=d_camera,
        intrinsics=d_intrinsics,
    )


@dataclass(frozen=True)
class _Scene:
    """The inputs in float64. A sphere that is left out has zeros for its geometry."""

    rotation: Floats  # [3, 3], camera to world
    from_eye: Floats  # [N, 3], in the world's axes
    centers: Floats  # [N, 3], in the camera's
    distance: Floats  # [N], from the eye
    radii: Floats
    key: Floats  # [N], how far away the front of the sphere is
    features: Floats
    opacity: Floats
    clamped: Mask
    background: Floats  # [K] or [H, W, K]


@dataclass(frozen=True)
class _Rays:
    plane: Floats  # [P, 2], the pixel's centre with the intrinsics undone
    origin: Floats  # [P, 3]
    direction: Floats  # [P, 3], of length 1


@dataclass(frozen=True)
class _Hits:
    sphere: Indices  # [M]
    pixel: Indices
    tiny: Mask


@dataclass(frozen=True)
class _Contact:
    """How the ray of each hit meets its sphere."""

    offset: Floats  # [M, 3]
    along: Floats  # the centre's distance along the ray
    across: Floats  # [M, 3], from the ray to the centre, at a right angle
    half_chord: Floats
    depth: Floats
    coverage: Floats


@dataclass(frozen=True)
class _Blend:
    exponent: Floats  # [M]
    falloff: Floats  # [M], exp(exponent - the pixel's largest)
    share: Floats  # [M]
    total: Floats  # [P], the sum of the weights, before the floor
    background_share: Floats  # [P]
    color: Floats  # [P, K]
    depth: Floats  # [P]


def _scene(spheres: Spheres, view: View) -> _Scene:
    camera = np.asarray(view.camera_to_world, np.float64)
    world = np.asarray(spheres.centers, np.float64)
    radii = np.asarray(spheres.radii, np.float64)
    features = np.asarray(spheres.features, np.float64)
    opacity = _or_full(spheres.opacity, radii.shape, 1)
    valid = np.isfinite(np.column_stack([world, radii, opacity])).all(axis=1) & (radii > EPSILON)

    radii = np.where(valid, radii, 0)
    from_eye = np.where(valid[:, None], world - camera[:3, 3], 0)
    centers = from_eye @ camera[:3, :3]
    distance = np.linalg.norm(centers, axis=1)
    return _Scene(
        rotation=camera[:3, :3],
        from_eye=from_eye,
        centers=centers,
        distance=distance,
        radii=radii,
        key=(centers[:, 2] if view.orthographic else distance) - radii,
        features=features,
        opacity=np.clip(opacity, 0, 1),
        clamped=(opacity < 0) | (opacity > 1),
        background=_or_full(spheres.background, features.shape[1:], 0),
    )


def _rays(view: View) -> _Rays:
    y, x = np.divmod(np.arange(view.height * view.width), view.width)
    plane = np.column_stack([(x + 0.5 - view.cx) / view.fx, (y + 0.5 - view.cy) / view.fy])
    lateral = np.column_stack([plane, np.zeros(len(plane))])
    forward = np.broadcast_to([0.0, 0.0, 1.0], lateral.shape)
    if view.orthographic:
        return _Rays(plane, origin=lateral, direction=forward)
    through = lateral + forward
    direction = through / np.linalg.norm(through, axis=1, keepdims=True)
    return _Rays(plane, origin=np.zeros_like(lateral), direction=direction)


def _extent(centers: Floats, radii: Floats, view: View) -> tuple[Floats, Floats]:
    """The low and high (x, y) [N, 2] of the spheres' outlines, with pixel centres at integers."""
    lateral, forward, radii = centers[:, :2], centers[:, 2:], radii[:, None]
    if view.orthographic:
        low, high = lateral - radii, lateral + radii
    else:
        middle = np.arctan2(lateral, forward)
        spread = np.arcsin(np.minimum(1, radii * _inverse(np.hypot(lateral, forward))))
        low = np.where(middle - spread > -np.pi / 2, np.tan(middle - spread), -np.inf)
        high = np.where(middle + spread < np.pi / 2, np.tan(middle + spread), np.inf)
    focal, shift = np.array([view.fx, view.fy]), np.array([view.cx, view.cy]) - 0.5
    return low * focal + shift, high * focal + shift


def _kept(scene: _Scene, view: View) -> Mask:
    """[N]: the spheres that survive culling."""
    low, high = _extent(scene.centers, scene.radii, view)
    kept: Mask = (scene.radii > 0) & (view.near <= scene.key) & (scene.key <= view.far)
    kept &= scene.centers[:, 2] * _inverse(scene.distance) >= EPSILON
    kept &= (high > 0).all(axis=1)
    kept &= (low[:, 0] < view.width - 0.5) & (low[:, 1] <= view.height - 0.5)
    return kept


def _pixel_size(scene: _Scene, view: View) -> Floats:
    """[N]: the side of a pixel at each sphere, in world units."""
    scale = np.ones_like(scene.distance) if view.orthographic else scene.distance
    return np.asarray(scale / np.sqrt(view.fx * view.fy))


def _search_boxes(scene: _Scene, view: View) -> tuple[Indices, Indices]:
    """The start and stop (x, y) [N, 2] of boxes that hold every hit and every near miss."""
    if view.orthographic:
        reach = np.maximum(scene.radii, CENTRAL_ORTHOGRAPHIC / min(view.fx, view.fy))
        low, high = _extent(scene.centers, SEARCH * reach, view)
    else:
        # An offset is a chord, so the rays within reach fill a cone of twice this half angle.
        reach = np.maximum(scene.radii, CENTRAL_PERSPECTIVE * _pixel_size(scene, view))
        half = np.arcsin(np.minimum(1, SEARCH * reach * _inverse(2 * scene.distance)))
        inscribed = scene.distance * np.sin(np.minimum(2 * half, np.pi / 2))
        low, high = _extent(scene.centers, inscribed, view)
        # A cone that reaches the plane of the eye has no bounded outline.
        unbounded = inscribed >= scene.centers[:, 2]
        low[unbounded], high[unbounded] = -np.inf, np.inf
    size = [view.width, view.height]
    start, stop = np.clip(np.floor(low), 0, size), np.clip(np.ceil(high) + 1, 0, size)
    return start.astype(np.intp), stop.astype(np.intp)


def _offset(
    scene: _Scene, rays: _Rays, sphere: Indices | int, pixel: Indices, view: View
) -> Floats:
    """[M, 3]: to the centre from the point of the ray that is equally far from the camera."""
    center = scene.centers[sphere]
    distance = center[..., 2] if view.orthographic else scene.distance[sphere]
    point = rays.origin[pixel] + np.expand_dims(distance, -1) * rays.direction[pixel]
    return np.asarray(center - point)


def _find_hits(scene: _Scene, rays: _Rays, view: View) -> tuple[_Hits, Floats]:
    """The hits to blend, and the pixels' margins [H, W]."""
    numbers = np.arange(view.height * view.width).reshape(view.height, view.width)
    margin = np.full(numbers.size, np.inf)
    pixel_size = _pixel_size(scene, view)
    start, stop = _search_boxes(scene, view)

    found = [_Hits(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0, np.bool_))]
    for sphere in np.flatnonzero(_kept(scene, view)).tolist():
        (left, top), (right, bottom) = start[sphere], stop[sphere]
        pixel = numbers[top:bottom, left:right].ravel()
        offset = _offset(scene, rays, sphere, pixel, view)
        length = np.linalg.norm(offset, axis=1)
        # `rim` and `central` are 1 at their thresholds.
        rim = length / scene.radii[sphere]
        if view.orthographic:
            central = np.abs(offset[:, :2] * [view.fx, view.fy]).max(axis=1) / CENTRAL_ORTHOGRAPHIC
        else:
            central = length / (CENTRAL_PERSPECTIVE * pixel_size[sphere])
        margin[pixel] = np.minimum(margin[pixel], np.minimum(abs(rim - 1), abs(central - 1)))
        hit = (rim <= 1) | (central < 1)
        tiny = (central < 1) & (scene.radii[sphere] < pixel_size[sphere])
        found.append(_Hits(np.full(hit.sum(), sphere), pixel[hit], tiny[hit]))

    hits = _Hits(
        sphere=np.concatenate([part.sphere for part in found]),
        pixel=np.concatenate([part.pixel for part in found]),
        tiny=np.concatenate([part.tiny for part in found]),
    )
    if view.max_hits is not None:
        first = _rank_in_pixel(hits, scene.key[hits.sphere]) < view.max_hits
        hits = _Hits(hits.sphere[first], hits.pixel[first], hits.tiny[first])
    return hits, margin.reshape(numbers.shape)


def _contact(scene: _Scene, rays: _Rays, hits: _Hits, view: View) -> _Contact:
    radius, direction = scene.radii[hits.sphere], rays.direction[hits.pixel]
    center = scene.centers[hits.sphere] - rays.origin[hits.pixel]
    offset = _offset(scene, rays, hits.sphere, hits.pixel, view)
    along = np.vecdot(center, direction)
    across = center - along[:, None] * direction
    half_chord = np.sqrt(np.maximum(0, radius**2 - np.vecdot(across, across)))
    coverage = np.where(hits.tiny, 1, np.maximum(0, 1 - np.linalg.norm(offset, axis=1) / radius))
    return _Contact(offset, along, across, half_chord, along - half_chord, coverage)


def _contact_backward(
    scene: _Scene,
    rays: _Rays,
    hits: _Hits,
    contact: _Contact,
    view: View,
    *,
    d_depth: Floats,
    d_coverage: Floats,
) -> tuple[Floats, Floats, Floats]:
    """Gradients for each hit's centre [M, 3] and radius [M], and for the intrinsics [4]."""
    radius, direction = scene.radii[hits.sphere], rays.direction[hits.pixel]
    length = np.linalg.norm(contact.offset, axis=1)
    d_coverage = np.where(hits.tiny | (contact.coverage == 0), 0, d_coverage)
    steepness = d_depth * _inverse(contact.half_chord)
    d_radius = d_coverage * length / radius**2 - steepness * radius
    d_offset = -(d_coverage * _inverse(length) / radius)[:, None] * contact.offset
    d_center = d_depth[:, None] * direction + steepness[:, None] * contact.across + d_offset

    if view.orthographic:
        d_plane = -d_center[:, :2]
    else:
        center, distance = scene.centers[hits.sphere], scene.distance[hits.sphere, None]
        d_center -= np.vecdot(d_offset, direction)[:, None] * center / distance
        d_direction = (d_depth - steepness * contact.along)[:, None] * contact.across
        d_direction -= distance * d_offset
        d_direction -= np.vecdot(d_direction, direction)[:, None] * direction
        # The direction is (plane, 1) normalised, so its z is the inverse of that vector's length.
        d_plane = d_direction[:, :2] * direction[:, 2:]

    d_principal = -d_plane / [view.fx, view.fy]
    d_focal = d_principal * rays.plane[hits.pixel]
    return d_center, d_radius, np.concatenate([d_focal.sum(axis=0), d_principal.sum(axis=0)])


def _blend(scene: _Scene, hits: _Hits, contact: _Contact, view: View) -> _Blend:
    pixels, channels = view.height * view.width, scene.features.shape[1]
    opacity = scene.opacity[hits.sphere]
    exponent = opacity * (view.far - contact.depth) / (view.gamma * (view.far - view.near))
    background_exponent = view.background_depth / view.gamma
    largest = np.full(pixels, background_exponent)
    np.maximum.at(largest, hits.pixel, exponent)

    falloff = np.exp(exponent - largest[hits.pixel])
    weight = opacity * contact.coverage * falloff
    background_weight = np.exp(background_exponent - largest)
    total = background_weight + _sum_by(hits.pixel, weight, pixels)
    divisor = np.maximum(total, EPSILON)
    share, background_share = weight / divisor[hits.pixel], background_weight / divisor

    background = np.broadcast_to(scene.background, (view.height, view.width, channels))
    color = _sum_by(hits.pixel, share[:, None] * scene.features[hits.sphere], pixels)
    color += background_share[:, None] * background.reshape(pixels, channels)
    depth = _sum_by(hits.pixel, share * contact.depth, pixels)
    return _Blend(exponent, falloff, share, total, background_share, color, depth)


def _rank_in_pixel(hits: _Hits, key: Floats) -> Indices:
    """[M]: each hit's place among those of its pixel, from 0, by (key, sphere)."""
    order = np.lexsort((hits.sphere, key, hits.pixel))
    pixel = hits.pixel[order]
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - np.searchsorted(pixel, pixel)
    return rank


def _sum_by(index: Indices, values: Floats, count: int) -> Floats:
    """[count, ...]: the sums of the rows of `values` that share an index."""
    sums = np.zeros((count, *values.shape[1:]))
    np.add.at(sums, index, values)
    return sums


def _inverse(values: Floats) -> Floats:
    """1 / values, but 0 for 0."""
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=values != 0))


def _or_full(values: ArrayLike | None, shape: tuple[int, ...], default: float) -> Floats:
    return np.full(shape, default, np.float64) if values is None else np.asarray(values, np.float64)
