"""What kind of scene some views show, and the space that a grid for it should fill."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from lightkiln.framing import packed_cameras, training_views, viewed_cube
from lightkiln.metrics import over_background
from lightkiln.projection import project, rays_through
from lightkiln.scene import Scene
from lightkiln.voxels.options import Frame, Triple, box, triple

Kind: TypeAlias = Literal["bounded", "unbounded", "forward"]
_Floats = NDArray[np.float64]

FEWEST_VIEWS = 3
_CONTRAST = 0.1  # with the background, from which a pixel shows something
_PARALLEL = math.cos(math.radians(25))  # nine in ten forward-facing cameras are within this
_WIDEST = math.cos(math.radians(75))  # and all their rays
SURROUNDED_REACH = 1.4  # an unbounded scene's box, in distances of the median camera
NDC_SLOPE = 1.0  # of the outermost camera's rays, so a layer of voxels is so many of parallax
_NEAR_MARGIN = 0.75
_PROBED_VIEWS, _PROBED_SIDE = 64, 16
_NOTHING_IN_COMMON = (
    "fit: the cameras look at nothing in common; check that their poses are camera-to-world with "
    "the layout's axes, or give the box's center and radius"
)


class Domain(NamedTuple):
    kind: Kind
    center: Triple  # of the first box, in NDC for a forward-facing scene
    radius: Triple
    tight: bool = False  # the subject may reach into the box's corners
    ndc: tuple[float, float] | None = None
    frame: Frame | None = None  # of that NDC, or of an unbounded scene's background


def scene_kind(scene: Scene, background: float | Sequence[float] = 1.0) -> Kind:
    """What `fit` takes a scene for.

    "bounded": the images' borders are mostly transparent, or of the `background` colour.
    "forward": otherwise, if the cameras stand side by side and look much the same way.
    "unbounded": any other.
    """
    views = training_views(scene)
    if _shows_backdrop(views, triple(background, "background", 0, 1)):
        return "bounded"
    return "forward" if _face_forward(views) else "unbounded"


def check_kind(kind: object) -> None:
    if kind not in get_args(Kind):
        raise ValueError(f"fit: kind must be 'bounded', 'unbounded' or 'forward', got {kind!r}")


def find_domain(
    views: Scene,
    kind: Kind | None,
    background: float | Sequence[float],
    center: float | Sequence[float] | None,
    radius: float | Sequence[float] | None,
) -> Domain:
    """A box that is given whole is trusted; otherwise the poses are checked."""
    placed = center is not None or radius is not None
    if kind is None:
        kind = scene_kind(views, background)
        kind = "unbounded" if kind == "forward" and placed else kind
    check_kind(kind)
    if kind == "forward" and placed:
        raise ValueError("fit: a forward-facing scene fills its cameras' view, so it takes no box")
    tight = kind != "bounded"
    if center is None or radius is None:
        _require_parallax(views)
        _require_points_ahead(views)
        if kind == "forward":
            return _forward_domain(views)
        tight |= views.box is not None
        middle, half = _surrounded_box(views) if kind == "unbounded" else _subject_box(views)
        _require_overlap(views, middle, half)
        center = middle.tolist() if center is None else center
        radius = half.tolist() if radius is None else radius
    center, radius = box(center, radius)
    frame = _upright_sphere(views, center, max(radius)) if kind == "unbounded" else None
    return Domain(kind, center, radius, tight, frame=frame)


def _poses(views: Scene) -> _Floats:
    return packed_cameras(views)[:, :12].reshape(-1, 3, 4)


def _probed(views: Scene) -> range:
    return range(0, len(views), -(-len(views) // _PROBED_VIEWS))


def _shows_backdrop(views: Scene, color: Triple) -> bool:
    shares = []
    for at in _probed(views):
        image = views.images[at]
        border = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
        plain = abs(over_background(border, color) - color).max(axis=1) < _CONTRAST / 4
        shares.append(plain.mean())
    return bool(np.median(shares) > 0.6)


def _mean_axes(views: Scene) -> _Floats:
    """Orthonormal columns, of which the last is the mean viewing direction, if there is one."""
    return _orthonormal(_poses(views)[..., :3].mean(axis=0)[:, [2, 1, 0]])[:, [2, 1, 0]]


def _orthonormal(columns: _Floats) -> _Floats:
    """Gram-Schmidt's. Means of axes may cancel to nothing, and QR completes the basis even so."""
    axes, scales = np.linalg.qr(columns)
    return np.asarray(axes * np.where(np.diag(scales) < 0, -1, 1))


def _border_rays(views: Scene) -> tuple[_Floats, _Floats]:
    """Through the corners of every image, and the middles of its sides: [N, 3] each."""
    shares = np.array([(x, y) for x in (0, 0.5, 1) for y in (0, 0.5, 1)])
    rays = [rays_through(camera, shares * camera.size) for camera in views.cameras]
    origins, directions = (np.concatenate(part) for part in zip(*rays, strict=True))
    found = np.isfinite(directions).all(axis=1)
    return origins[found], directions[found]


def _face_forward(views: Scene) -> bool:
    poses, axes = _poses(views), _mean_axes(views)
    offsets = (poses[..., 3] - poses[..., 3].mean(axis=0)) @ axes
    return bool(
        not any(camera.orthographic for camera in views.cameras)
        and np.quantile(poses[..., 2] @ axes[:, 2], 0.1) > _PARALLEL
        and (_border_rays(views)[1] @ axes[:, 2]).min() > _WIDEST
        and np.ptp(offsets[:, 2]) < np.ptp(offsets[:, :2], axis=0).max()
    )


def _require_parallax(views: Scene) -> None:
    if len(views) < FEWEST_VIEWS:
        raise ValueError(
            f"fit: too few images: there are {len(views)} to train on, and it takes at least "
            f"{FEWEST_VIEWS}; a few dozen make a good fit"
        )
    eyes = _poses(views)[..., 3]
    if np.ptp(eyes, axis=0).max() <= 1e-9 * abs(eyes).max():
        raise ValueError("fit: all cameras stand at one point, so the images hold no depth")


def _require_points_ahead(views: Scene) -> None:
    """Cameras with their axes mixed up would see far more of the points if they turned round."""
    if views.points is None or not len(known := views.points.positions):
        return
    known, ahead, behind = known[:: -(-len(known) // _PROBED_SIDE**3)], 0, 0
    for camera in (views.cameras[at] for at in _probed(views)):
        ahead += project(camera, known)[1].sum()
        behind += project(camera, 2 * camera.camera_to_world[:3, 3] - known)[1].sum()
    if behind > 4 * ahead:
        raise ValueError(_NOTHING_IN_COMMON)


def _subject_box(views: Scene) -> tuple[_Floats, _Floats]:
    if views.box is not None:
        return views.box.mean(axis=0), np.ptp(views.box, axis=0) / 2
    try:
        focus, half = viewed_cube(views, "")
    except ValueError:
        raise ValueError(_NOTHING_IN_COMMON) from None
    return focus, np.full(3, half)


def _surrounded_box(views: Scene) -> tuple[_Floats, _Floats]:
    """Around what the cameras face, out to where they stand."""
    eyes, forward = _poses(views)[..., 3], _poses(views)[..., 2].mean(axis=0)
    try:
        focus, framed = viewed_cube(views, "")
    except ValueError:  # as in a room, or along a street
        framed, walked = 0, np.linalg.norm(eyes - eyes.mean(axis=0), axis=1).max()
        if views.points is not None and len(views.points.positions):
            low, high = np.quantile(views.points.positions, (0.1, 0.9), axis=0)
            focus, framed = (low + high) / 2, 0.6 * float((high - low).max())
        elif np.linalg.norm(forward) > _PARALLEL:
            focus, framed = eyes.mean(axis=0) + walked * forward, 2 * walked
        else:
            raise ValueError(_NOTHING_IN_COMMON) from None
    distance = float(np.median(np.linalg.norm(eyes - focus, axis=1)))
    flat = any(camera.orthographic for camera in views.cameras)
    return focus, np.full(3, framed if flat else max(SURROUNDED_REACH * distance, framed))


def _require_overlap(views: Scene, center: _Floats, radius: _Floats) -> None:
    """Some point of the box must be in a quarter of the views, or the scene's own in most."""
    cameras = [views.cameras[at] for at in _probed(views)]
    if views.points is not None and len(known := views.points.positions):
        known = known[:: -(-len(known) // _PROBED_SIDE**3)]
        if 2 * sum(project(camera, known)[1].any() for camera in cameras) > len(cameras):
            return
    steps = np.linspace(-1, 1, _PROBED_SIDE + 1)
    points = center + radius * np.stack(np.meshgrid(steps, steps, steps), axis=-1).reshape(-1, 3)
    counts = np.sum([project(camera, points)[1] for camera in cameras], axis=0)
    if counts.max() < max(FEWEST_VIEWS, len(cameras) / 4):
        raise ValueError(_NOTHING_IN_COMMON)


def _upright_sphere(views: Scene, center: Triple, radius: float) -> Frame:
    """With the mean camera's axes, so that its poles, where texels are thinnest, are overhead."""
    mean = _poses(views)[..., :3].mean(axis=0)
    return Frame(center, (radius * _orthonormal(mean[:, [1, 2, 0]])[:, [2, 0, 1]].T).tolist())


def _forward_domain(views: Scene) -> Domain:
    axes, eyes = _mean_axes(views), _poses(views)[..., 3]
    origins, directions = _border_rays(views)
    directions = directions @ axes
    if any(each.orthographic for each in views.cameras) or directions[:, 2].min() < _WIDEST / 2:
        raise ValueError(
            "fit: a forward-facing scene needs perspective cameras that all look much the same way"
        )
    offsets = (eyes - eyes.mean(axis=0)) @ axes
    baseline = np.linalg.norm(offsets[:, :2], axis=1).max()
    if baseline <= 1e-3 * np.ptp(offsets[:, 2]):
        raise ValueError("fit: a forward-facing scene needs cameras that stand side by side")
    near = offsets[:, 2].max() + _nearest_depth(views, eyes.mean(axis=0), axes[:, 2], baseline)

    # The box holds each view from the near plane to infinity.
    starts = (origins - eyes.mean(axis=0)) @ axes / near
    slopes = directions[:, :2] / directions[:, 2:]
    corners = np.concatenate([slopes, starts[:, :2] + (1 - starts[:, 2:]) * slopes])
    scale = 2 * NDC_SLOPE * float(near / baseline)
    low, high = scale * corners.min(axis=0), scale * corners.max(axis=0)
    center, radius = box([*(low + high) / 2, 0], [*(high - low) / 2, 1])
    frame = Frame(eyes.mean(axis=0).tolist(), (near * axes.T).tolist())
    return Domain("forward", center, radius, True, (scale, scale), frame)


def _nearest_depth(views: Scene, eye: _Floats, forward: _Floats, baseline: float) -> float:
    """With no word on it, that at which the outermost camera first sees the middle of the view."""
    if views.near is not None:
        return _NEAR_MARGIN * views.near
    if views.points is not None:
        depths = (views.points.positions - eye) @ forward
        if (depths > 0).any():
            return _NEAR_MARGIN * float(np.quantile(depths[depths > 0], 0.01))
    slopes = [max(each.width / each.fx, each.height / each.fy) / 2 for each in views.cameras]
    return float(baseline / np.median(slopes))
