"""What a fit makes of a scene before it trains: its kind, its box, and why it may refuse it."""

from dataclasses import replace

import numpy as np
import pytest

import lightkiln as lk
from lightkiln import voxels
from lightkiln.camera import orbit
from lightkiln.metrics import over_background
from lightkiln.scene import Points
from lightkiln.voxels.domain import find_domain
from lightkiln.voxels.training import Run
from voxel_fits import KINDS, TURN, capture, changed, in_other_units, with_axes_mixed_up
from voxel_scene import balls

SIZE = (16, 12)


@pytest.fixture(autouse=True)
def no_training(monkeypatch):
    monkeypatch.setattr(Run, "train_round", lambda _: pytest.fail("training started"))


def photos(cameras, **extras):
    """Opaque noise, which has no backdrop."""
    image = np.random.default_rng(0).integers(0, 200, (*SIZE[::-1], 3), np.uint8)
    return lk.Scene(cameras, [image] * len(cameras), **extras)


def looking(eyes, directions, fov_degrees=50):
    pairs = np.broadcast_arrays(np.array(eyes, float), directions)
    return [
        lk.Camera.look_at(eye, eye + direction, size=SIZE, fov_degrees=fov_degrees)
        for eye, direction in zip(*pairs, strict=True)
    ]


def around(degrees, count=12):
    """Unit vectors that span so many degrees of the horizon."""
    angles = np.radians(np.linspace(-degrees / 2, degrees / 2, count))
    return np.column_stack([np.sin(angles), np.cos(angles), np.zeros(count)])


def arc(degrees):
    return looking(-3 * around(degrees), around(degrees))


def points_at(positions):
    return Points(np.array(positions, float), np.zeros(np.shape(positions), np.uint8))


def domain_of(scene, kind=None, center=None, radius=None):
    return find_domain(scene.train, kind, None, center, radius)


PATCH = [(x, 0, z) for x in (-0.3, -0.1, 0.1, 0.3) for z in (-0.2, 0, 0.2)]
AHEAD = (0, 1, 0)
WALL = looking(PATCH, AHEAD)
STREET = looking([(0.02 * (-1) ** at, at, 0) for at in range(12)], AHEAD)
ROOM = looking(0.5 * around(330), around(330), 70)


@pytest.mark.parametrize("kind", KINDS)
def test_the_usual_scenes_are_recognised_in_any_world(kind):
    assert voxels.scene_kind(capture(kind)) == kind
    assert voxels.scene_kind(in_other_units(capture(kind), 1e-3, -50, TURN)) == kind


@pytest.mark.parametrize(
    ("cameras", "kind"),
    [
        (WALL, "forward"),
        (looking([(x, 0, 0) for x in range(12)], AHEAD), "forward"),
        (arc(35), "forward"),
        (arc(80), "unbounded"),
        (WALL + looking([(0, 0, 0)], (0.6, 1, 0)), "forward"),
        (WALL + looking([(0, 0, 0)], (0, -1, 0)), "unbounded"),
        (looking(PATCH, AHEAD, 160), "unbounded"),
        ([replace(camera, orthographic=True) for camera in WALL], "unbounded"),
        (STREET, "unbounded"),
        (ROOM, "unbounded"),
    ],
    ids=[
        *("patch", "rail", "narrow-arc", "wide-arc", "one-aside", "one-backward"),
        *("very-wide", "orthographic", "street", "room"),
    ],
)
def test_photos_face_forward_only_side_by_side_and_looking_one_way(cameras, kind):
    assert voxels.scene_kind(photos(cameras)) == kind


def test_a_plain_backdrop_is_bounded_and_gives_the_background_its_colour():
    def on(color):
        images = [over_background(image, color).clip(0, 1) for image in balls().images]
        return changed(balls(), images=images)

    for color, background in [(1, 1), (0.99, 1), (0.95, 0.95), (0, 0), ((0, 0.6, 0.2),) * 2]:
        assert voxels.scene_kind(on(color)) == "bounded"
        assert np.allclose(domain_of(on(color)).color, background, atol=1 / 255)
    assert voxels.scene_kind(on(0.0), background=0) == "bounded"
    assert voxels.scene_kind(on(0.0), background=1) == "unbounded"
    assert domain_of(photos(arc(330))).color == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    ("blank", "kind"), [(np.s_[:4], "unbounded"), (np.s_[:-1], "bounded")], ids=["sky", "floor"]
)
def test_most_of_the_border_must_be_backdrop(blank, kind):
    scene = photos(arc(330))
    image = scene.images[0].copy()
    image[blank] = 255
    assert voxels.scene_kind(changed(scene, images=[image] * len(scene))) == kind


@pytest.mark.parametrize(("rows", "kind"), [(0, "unbounded"), (2, "bounded")])
def test_a_subject_may_fill_most_of_a_border_that_is_transparent(rows, kind):
    scene = photos(arc(330))
    image = scene.images[0].copy()
    image[:rows, :, 3] = image[-1, :3, 3] = 0
    assert voxels.scene_kind(changed(scene, images=[image] * len(scene))) == kind


def test_a_cut_out_subject_seen_from_one_side_is_bounded_if_it_can_be_placed():
    blank = [np.zeros((12, 16, 4), np.uint8)] * 12
    assert voxels.scene_kind(lk.Scene(arc(35), blank)) == "bounded"
    assert voxels.scene_kind(lk.Scene(WALL, blank, box=[(-1, 2, -1), (1, 4, 1)])) == "bounded"
    assert domain_of(lk.Scene(WALL, blank), center=(0, 3, 0), radius=1).kind == "bounded"
    unplaced = domain_of(lk.Scene(WALL, blank))
    assert (unplaced.kind, unplaced.color) == ("forward", (1, 1, 1))


def test_held_out_views_have_no_say():
    cameras = WALL + looking([(0, 9, 0)], (0, -1, 0))
    assert domain_of(photos(cameras, is_test=[False] * 12 + [True])) == domain_of(photos(WALL))


@pytest.mark.parametrize("kind", [None, *KINDS])
@pytest.mark.parametrize(
    ("cameras", "cause"),
    [
        (WALL[:2], "too few images: there are 2 to train on"),
        (looking([(0, 0, 0)], around(20)), "all cameras stand at one point"),
        (looking([(1e3, 5, -7)], around(330)), "all cameras stand at one point"),
    ],
    ids=["two", "pan", "panorama"],
)
def test_views_with_no_parallax_are_named(cameras, cause, kind):
    with pytest.raises(ValueError, match=cause):
        voxels.fit(photos(cameras), device="cpu", kind=kind)


def test_a_hand_held_panorama_is_named_by_its_points():
    eyes = np.random.default_rng(0).normal(0, 0.002, (12, 3))
    scene = photos(looking(eyes, around(40)), points=points_at(5 * around(90, 50)))
    with pytest.raises(ValueError, match="all cameras stand at one point"):
        domain_of(scene)
    assert domain_of(changed(scene, cameras=looking(50 * eyes * (1, 0, 1), around(40))))


@pytest.mark.parametrize("axes", [(1, 1, 1, 1), (1, -1, -1, 1)], ids=["opencv", "opengl"])
@pytest.mark.parametrize("turn", [np.eye(3), TURN], ids=["upright", "tilted"])
def test_a_hand_held_orbit_given_as_world_to_camera_is_named(axes, turn):
    eyes, aims = np.random.default_rng(0).normal(0, 0.15, (2, 30, 3))
    eyes += (0, 0, 1) - 3 * around(330, 30)
    scene = in_other_units(photos(looking(eyes, aims - eyes)), 1, 0, turn)
    assert domain_of(scene).kind == "unbounded"
    poses = (np.linalg.inv(camera.camera_to_world * axes) * axes for camera in scene.cameras)
    cameras = [replace(scene.cameras[0], camera_to_world=pose) for pose in poses]
    for fit in (voxels.fit, lk.spheres.fit):
        with pytest.raises(ValueError, match="seem to be world-to-camera"):
            fit(photos(cameras), device="cpu")


@pytest.mark.parametrize("kind", ["bounded", "unbounded"])
def test_an_orbit_with_its_axes_mixed_up_is_named(kind):
    with pytest.raises(ValueError, match=r"nothing in common; check .* the layout's axes"):
        voxels.fit(with_axes_mixed_up(capture(kind)), device="cpu")


def test_mixed_up_axes_are_named_though_the_scene_has_points():
    # They lie on the table and on the ground around it, as structure from motion would find them.
    random = np.random.default_rng(0)
    positions = np.vstack(
        [random.normal(0, 0.4, (300, 3)), random.normal(0, 4, (200, 3)) * (1, 1, 0)]
    )
    scene = changed(capture("unbounded"), points=points_at(positions))
    assert domain_of(scene).kind == "unbounded"
    with pytest.raises(ValueError, match="nothing in common"):
        voxels.fit(with_axes_mixed_up(scene), device="cpu")


def test_forward_facing_cameras_with_every_point_behind_them_are_named():
    positions = np.random.default_rng(0).normal((0, 6, 1), 1, (100, 3))
    scene = changed(capture("forward"), points=points_at(positions))
    assert domain_of(scene).kind == "forward"
    with pytest.raises(ValueError, match="nothing in common"):
        voxels.fit(with_axes_mixed_up(scene), device="cpu")


@pytest.mark.parametrize("kind", ["bounded", "unbounded"])
def test_cameras_that_face_at_random_are_named(kind):
    for seed in range(10):
        cameras = looking(*np.random.default_rng(seed).normal(size=(2, 40, 3)))
        with pytest.raises(ValueError, match="nothing in common"):
            voxels.fit(photos(cameras), device="cpu", kind=kind)


@pytest.mark.parametrize(
    ("cameras", "arguments", "cause"),
    [
        (WALL, {"kind": "360"}, "kind must be 'bounded', 'unbounded' or 'forward', got '360'"),
        (WALL, {"kind": 1}, "kind must be"),
        (arc(330), {"kind": "forward"}, "all look much the same way"),
        (looking([(0, y, 0) for y in range(5)], AHEAD), {"kind": "forward"}, "side by side"),
        (WALL, {"kind": "forward", "radius": 2}, "takes no box"),
        (WALL, {"kind": "forward", "center": 0}, "takes no box"),
        (WALL, {"kind": "bounded"}, "give the box's center and radius"),
        (WALL, {"recipe": "svox2"}, "for bounded scenes, and this one is forward"),
        (arc(330), {"recipe": "svox2"}, "for bounded scenes, and this one is unbounded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_do_not_suit_the_scene_are_named(cameras, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        voxels.fit(photos(cameras), device="cpu", **arguments)


def test_masks_that_leave_nothing_are_named(device):
    masks = [np.zeros(SIZE[::-1], bool)] * len(WALL)
    with pytest.raises(ValueError, match="the masks leave no pixel"):
        voxels.fit(photos(WALL, masks=masks), 8, device=device)


def test_a_box_that_is_given_whole_is_trusted_and_has_a_background():
    domain = domain_of(photos(WALL[:2]), center=(0, 3, 0), radius=(1, 2, 1))
    assert domain[:3] == ("unbounded", (0, 3, 0), (1, 2, 1))
    assert domain.frame.origin == (0, 3, 0)


def test_a_scenes_own_box_is_used_unless_another_is_given():
    scene = changed(balls(), box=[(-1, -1, -0.75), (1, 1.5, 1)])
    assert domain_of(scene)[:3] == ("bounded", (0, 0.25, 0.125), (1, 1.25, 0.875))
    assert domain_of(scene).tight
    assert domain_of(scene, radius=2)[1:3] == ((0, 0.25, 0.125), (2, 2, 2))
    with pytest.raises(ValueError, match="nothing in common"):
        domain_of(changed(balls(), box=[(90, 90, 90), (91, 91, 91)]))


def test_the_near_plane_lies_just_before_the_nearest_surface():
    def near_plane(**extras):
        return np.linalg.norm(domain_of(photos(WALL, **extras)).frame.axes[2])

    # One is a stray right before the lens, and some are behind the cameras.
    points = points_at([(0, y, 0) for y in (0.01, *[-3] * 50, *np.linspace(5, 40, 500))])
    assert near_plane() < 1.5
    assert 4 < near_plane(near=8) < 8
    assert 2.5 < near_plane(points=points) < 5
    assert near_plane(points=points, near=8) == near_plane(near=8)
    assert near_plane(points=points_at(np.zeros((0, 3)))) == near_plane()


def test_points_place_a_room_whose_cameras_face_outward():
    walls = np.vstack([4 * around(360, 200) + (0, 0, z) for z in (-1, 0, 1)])
    domain = domain_of(photos(ROOM, points=points_at([*walls, (500, 0, 0)])))
    assert domain.kind == "unbounded"
    assert (abs(walls - domain.center) < domain.radius).all()
    assert max(domain.radius) < 8
    with pytest.raises(ValueError, match="nothing in common"):
        domain_of(photos(ROOM))


def test_the_box_of_a_walk_holds_its_cameras_and_what_is_ahead():
    domain = domain_of(photos(STREET))
    assert (abs(np.array([(0, 1, 0), (0, 15, 0)]) - domain.center) < domain.radius).all()


def test_the_sphere_of_an_orbit_holds_its_cameras_and_is_upright():
    domain = domain_of(photos(orbit((5, 6, 7), 3, 12, size=SIZE, up=(1, 0, 0))))
    assert domain.frame.origin == pytest.approx((5, 6, 7))
    assert 3 < domain.radius[0] < 6
    assert domain.frame.axes[1] == pytest.approx((-domain.radius[0], 0, 0), abs=1e-9)


def test_the_estimate_of_memory_follows_the_kind(device):
    def estimate(scene, **kind):
        return voxels.estimate_memory(scene, 256, device=device, **kind)

    for kind in KINDS:
        by_kind = {each: estimate(capture(kind), kind=each) for each in KINDS}
        assert len(set(by_kind.values())) == 3
        assert estimate(capture(kind)) == by_kind[kind]
    with pytest.raises(ValueError, match="kind must be"):
        estimate(balls(), kind="360")
