"""What kind of scene some views show, and the space that a grid for it should fill."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from lightkiln import pose_checks
from lightkiln.framing import PARALLEL, look_one_way, poses_of, probed, training_views, viewed_cube
from lightkiln.metrics import over_background
from lightkiln.projection import project, rays_through
from lightkiln.scene import Scene
from lightkiln.voxels.options import Frame, Triple, box, triple

Kind: TypeAlias = Literal["bounded", "unbounded", "forward"]
_Floats = NDArray[np.float64]
_Box = tuple[_Floats, _Floats]  # its centre, and half its sides

FEWEST_VIEWS = 3
_PLAIN = 0.025  # a pixel this near to a colour has it
_PLAIN_SHARE, _TRANSPARENT_SHARE = 0.6, 0.2  # of a border; either makes a backdrop
_WIDEST = math.cos(math.radians(75))  # all rays of forward-facing cameras are within this
SURROUNDED_REACH = 1.4  # an unbounded scene's box, in distances of the median camera
NDC_SLOPE = 1.0  # of the outermost camera's rays, so a layer of voxels is so many of parallax
_NEAR_MARGIN = 0.75
_PROBED_SIDE = 16
_REMEDY = "give the box's center and radius"


class Domain(NamedTuple):
    kind: Kind
    center: Triple  # of the first box, in NDC for a forward-facing scene
    radius: Triple
    color: Triple  # behind everything
    tight: bool = False  # the subject may reach into the box's corners
    ndc: tuple[float, float] | None = None
    frame: Frame | None = None  # of that NDC, or of an unbounded scene's background


def scene_kind(scene: Scene, background: float | Sequence[float] | None = None) -> Kind:
    """What `fit` takes a scene for.

    "bounded": the images' borders are partly transparent, or mostly of one colour, which must be
        `background` if that is given. Forward-facing cameras also need a point or a box to face.
    "forward": otherwise, if the cameras stand side by side and look much the same way.
    "unbounded": any other.
    """
    views = training_views(scene)
    return _detected_kind(views, _backdrop(views, background) is not None)


def check_kind(kind: object) -> None:
    if kind not in get_args(Kind):
        raise ValueError(f"fit: kind must be 'bounded', 'unbounded' or 'forward', got {kind!r}")


def find_domain(
    views: Scene,
    kind: Kind | None,
    background: float | Sequence[float] | None,
    center: float | Sequence[float] | None,
    radius: float | Sequence[float] | None,
) -> Domain:
    """A box that is given whole is trusted; otherwise the poses are checked."""
    placed, named = center is not None or radius is not None, kind
    backdrop = _backdrop(views, background)
    if kind is None:
        kind = _detected_kind(views, backdrop is not None)
        if kind == "forward" and placed:
            kind = "bounded" if backdrop else "unbounded"
    check_kind(kind)
    if kind == "forward" and placed:
        raise ValueError("fit: a forward-facing scene fills its cameras' view, so it takes no box")
    if background is None:
        background = backdrop or (1.0 if kind == "bounded" else 0.5)
    color, tight = triple(background, "background", 0, 1), kind != "bounded"
    if center is None or radius is None:
        _require_usable_poses(views, named)
        if kind == "forward":
            return _forward_domain(views, color)
        tight |= views.box is not None
        found = _surrounded_box(views) if kind == "unbounded" else _subject_box(views)
        if found is None or not _overlap(views, *found):
            raise pose_checks.nothing_in_common(_REMEDY)
        center = found[0].tolist() if center is None else center
        radius = found[1].tolist() if radius is None else radius
    center, radius = box(center, radius)
    frame = _upright_sphere(views, center, max(radius)) if kind == "unbounded" else None
    return Domain(kind, center, radius, color, tight, frame=frame)


def _backdrop(views: Scene, background: float | Sequence[float] | None) -> Triple | None:
    """The colour that the images' borders show: `background`, or else white or their own."""
    images = (views.images[at] for at in probed(views))
    borders = [np.concatenate([each[0], each[-1], each[:, 0], each[:, -1]]) for each in images]
    colors = [1.0 if background is None else background]
    if background is None:
        colors.append(np.median(over_background(np.concatenate(borders), 1.0), axis=0).tolist())
    cut_out = np.median([(border[:, 3] == 0).mean() for border in borders]) > _TRANSPARENT_SHARE
    for color in (triple(each, "background", 0, 1) for each in colors):
        gaps = (abs(over_background(border, color) - color).max(axis=1) for border in borders)
        if cut_out or np.median([(each < _PLAIN).mean() for each in gaps]) > _PLAIN_SHARE:
            return color
    return None


def _detected_kind(views: Scene, on_backdrop: bool) -> Kind:
    forward = _face_forward(views)
    if on_backdrop and not (forward and _subject_box(views) is None):
        return "bounded"
    return "forward" if forward else "unbounded"


def _mean_axes(views: Scene) -> _Floats:
    """Orthonormal columns, of which the last is the mean viewing direction, if there is one."""
    return _orthonormal(poses_of(views)[..., :3].mean(axis=0)[:, [2, 1, 0]])[:, [2, 1, 0]]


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
    poses, axes = poses_of(views), _mean_axes(views)
    offsets = (poses[..., 3] - poses[..., 3].mean(axis=0)) @ axes
    return bool(
        not any(camera.orthographic for camera in views.cameras)
        and np.quantile(poses[..., 2] @ axes[:, 2], 0.1) > PARALLEL
        and (_border_rays(views)[1] @ axes[:, 2]).min() > _WIDEST
        and np.ptp(offsets[:, 2]) < np.ptp(offsets[:, :2], axis=0).max()
    )


def _require_usable_poses(views: Scene, named_kind: Kind | None) -> None:
    if len(views) < FEWEST_VIEWS:
        raise ValueError(
            f"fit: too few images: there are {len(views)} to train on, and it takes at least "
            f"{FEWEST_VIEWS}; a few dozen make a good fit"
        )
    pose_checks.require_parallax(views)
    pose_checks.require_points_ahead(views, _REMEDY)
    if named_kind is None:
        pose_checks.require_camera_to_world(views, "name the kind of scene")


def _subject_box(views: Scene) -> _Box | None:
    if views.box is not None:
        return views.box.mean(axis=0), np.ptp(views.box, axis=0) / 2
    cube = viewed_cube(views)
    return None if cube is None else (cube[0], np.full(3, cube[1]))


def _surrounded_box(views: Scene) -> _Box | None:
    """Around what the cameras face, out to where they stand."""
    eyes, forward = poses_of(views)[..., 3], poses_of(views)[..., 2].mean(axis=0)
    if cube := viewed_cube(views):
        focus, framed = cube
    elif views.points is not None and len(views.points.positions):  # as in a room
        low, high = np.quantile(views.points.positions, (0.1, 0.9), axis=0)
        focus, framed = (low + high) / 2, 0.6 * float((high - low).max())
    elif look_one_way(views):  # as along a street
        walked = np.linalg.norm(eyes - eyes.mean(axis=0), axis=1).max()
        focus, framed = eyes.mean(axis=0) + walked * forward, 2 * walked
    else:
        return None
    distance = float(np.median(np.linalg.norm(eyes - focus, axis=1)))
    flat = any(camera.orthographic for camera in views.cameras)
    return focus, np.full(3, framed if flat else max(SURROUNDED_REACH * distance, framed))


def _overlap(views: Scene, center: _Floats, radius: _Floats) -> bool:
    """Whether a point of the box is in a quarter of the views, or the scene's own are in most."""
    cameras, known = [views.cameras[at] for at in probed(views)], pose_checks.probed_points(views)
    if 2 * sum(project(camera, known)[1].any() for camera in cameras) > len(cameras):
        return True
    steps = np.linspace(-1, 1, _PROBED_SIDE + 1)
    points = center + radius * np.stack(np.meshgrid(steps, steps, steps), axis=-1).reshape(-1, 3)
    counts = np.sum([project(camera, points)[1] for camera in cameras], axis=0)
    return bool(counts.max() >= max(FEWEST_VIEWS, len(cameras) / 4))


def _upright_sphere(views: Scene, center: Triple, radius: float) -> Frame:
    """With the mean camera's axes, so that its poles, where texels are thinnest, are overhead."""
    mean = poses_of(views)[..., :3].mean(axis=0)
    return Frame(center, (radius * _orthonormal(mean[:, [1, 2, 0]])[:, [2, 0, 1]].T).tolist())


def _forward_domain(views: Scene, color: Triple) -> Domain:
    axes, eyes = _mean_axes(views), poses_of(views)[..., 3]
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
    return Domain("forward", center, radius, color, True, (scale, scale), frame)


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
