"""The float64 sphere reference against hand-worked cases, finite differences and Pulsar."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lightkiln.reference import spheres as reference
from lightkiln.reference.spheres import Spheres, View, backward, render

WIDTH, HEIGHT = 14, 11
INTRINSICS = ("fx", "fy", "cx", "cy")
both_projections = pytest.mark.parametrize("orthographic", [False, True])


def rotation_of(vector):
    """The rotation about `vector` by its length."""
    angle = np.linalg.norm(vector)
    cross = np.cross(np.eye(3), vector / (angle or 1))
    return np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross


def pose(rotation, eye):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = rotation, eye
    return matrix


def tilted_view(orthographic):
    fx, fy = (3.1, 2.6) if orthographic else (15.0, 12.5)
    camera = pose(rotation_of(np.array([0.3, -0.5, 0.8])), [0.4, -1.0, 0.7])
    return View(camera, fx, fy, 6.6, 5.8, WIDTH, HEIGHT, 0.2, 1.0, 9.0, orthographic)


def axial_view(**changes):
    """One pixel, which looks along z from the origin."""
    return replace(View(np.eye(4), 10, 10, 0.5, 0.5, 1, 1, 0.5, 1.0, 9.0), **changes)


def to_world(points, view):
    return points @ view.camera_to_world[:3, :3].T + view.camera_to_world[:3, 3]


def random_spheres(view, count=10):
    """They overlap, and some are smaller than a pixel."""
    rng = np.random.default_rng(0)
    return Spheres(
        centers=to_world(rng.uniform([-1.8, -1.8, 3.5], [1.8, 1.8, 6.5], (count, 3)), view),
        radii=np.geomspace(0.1, 1.5, count),
        features=rng.uniform(0, 1, (count, 2)),
        opacity=rng.uniform(0.2, 0.9, count),
        background=rng.uniform(0, 1, 2),
    )


def random_output_gradients(view):
    rng, size = np.random.default_rng(1), (view.height, view.width)
    shapes = {"color": (*size, 2), "depth": size, "alpha": size}
    return {name: rng.normal(size=shape) for name, shape in shapes.items()}


def central_differences(function, values, step=1e-6):
    values = np.array(values, np.float64)
    gradient = np.zeros_like(values)
    for index in np.ndindex(values.shape):
        nudge = np.zeros_like(values)
        nudge[index] = step
        gradient[index] = (function(values + nudge) - function(values - nudge)) / (2 * step)
    return gradient


def assert_matches_differences(spheres, view, outputs):
    def loss(spheres, view):
        image = render(spheres, view)
        return sum(np.sum(getattr(image, name) * outputs[name]) for name in outputs)

    def with_input(name, value):
        if name == "intrinsics":
            return spheres, replace(view, **dict(zip(INTRINSICS, value, strict=True)))
        if name == "camera_to_world":
            return spheres, replace(view, camera_to_world=value)
        return replace(spheres, **{name: value}), view

    inputs = vars(spheres) | {
        "camera_to_world": view.camera_to_world,
        "intrinsics": [getattr(view, name) for name in INTRINSICS],
    }
    for name, gradient in vars(backward(spheres, view, **outputs)).items():
        expected = central_differences(lambda x, n=name: loss(*with_input(n, x)), inputs[name])
        # The differences carry the loss's rounding, 1e-14, divided by the step.
        assert_allclose(gradient, expected, rtol=1e-5, atol=1e-6, err_msg=name, strict=True)


@both_projections
@pytest.mark.parametrize("output", ["color", "depth", "alpha"])
def test_gradients_match_differences(orthographic, output):
    view = tilted_view(orthographic)
    spheres = random_spheres(view)
    assert render(spheres, view).hits.max() >= 3
    assert_matches_differences(spheres, view, {output: random_output_gradients(view)[output]})


@both_projections
def test_gradients_with_a_background_image_a_hit_limit_and_clamped_opacity(orthographic):
    view = replace(tilted_view(orthographic), width=8, height=7, max_hits=2)
    spheres = replace(
        random_spheres(view, 6),
        opacity=np.array([0.5, 0.7, 0.3, -0.2, 1.4, 0.8]),
        background=np.random.default_rng(2).uniform(0, 1, (7, 8, 2)),
    )
    assert_matches_differences(spheres, view, random_output_gradients(view))


def test_gradients_under_the_floor_of_the_total_weight():
    # The front sphere hits only because the pixel is central: no weight, yet the largest exponent.
    view = axial_view(fx=0.5, fy=32, gamma=0.025, orthographic=True)
    spheres = Spheres(
        centers=np.array([[0.8, 0.01, 2.0], [0.1, 0.2, 6.0]]),
        radii=np.array([0.4, 1.0]),
        features=np.array([[0.3, 0.9], [0.8, 0.5]]),
        opacity=np.array([0.9, 0.9]),
        background=np.array([0.2, 0.4]),
    )
    image = render(spheres, view, track=2)
    assert image.weights[0, 0, 0] == 0
    assert 0.1 < image.weights[0, 0, 1] + 1 - image.alpha[0, 0] < 0.99
    assert_matches_differences(spheres, view, random_output_gradients(view))


@both_projections
def test_a_sphere_lands_where_the_camera_projects_it(orthographic):
    view = tilted_view(orthographic)
    x, y, z = 10, 3, 5.0
    scale = 1 if orthographic else z
    point = np.array([(x + 0.5 - view.cx) / view.fx, (y + 0.5 - view.cy) / view.fy, 0]) * scale
    point[2] = z
    image = render(Spheres(to_world(point[None], view), [0.01], [[1.0]]), view, track=1)
    assert_array_equal(np.argwhere(image.hits), [[y, x]])
    assert_allclose(image.depths[y, x], (z if orthographic else np.linalg.norm(point)) - 0.01)


def test_one_pixel_by_hand():
    spheres = Spheres([[0.6, 0, 5]], [1.0], [[2.0]], opacity=[0.5], background=[7.0])
    image = render(spheres, axial_view(orthographic=True, background_depth=0.1), track=2)
    weight = 0.5 * 0.4 * np.exp(0.5 * (9 - 4.2) / (0.5 * 8))
    share = weight / (weight + np.exp(0.1 / 0.5))
    assert_allclose(image.color, [[[2 * share + 7 * (1 - share)]]])
    assert_allclose([image.alpha, image.depth], [[[share]], [[4.2 * share]]])
    assert_array_equal(image.ids, [[[0, -1]]])
    assert_allclose(image.depths, [[[4.2, -1]]])
    assert_allclose(image.weights, [[[share, 0]]])


@pytest.mark.parametrize(("x", "margin"), [(0.9, 0.1), (1.2, 0.2), (0.045, 0.1)])
def test_margin_measures_the_rim_and_the_central_threshold(x, margin):
    image = render(Spheres([[x, 0, 5]], [1.0], [[1.0]]), axial_view(orthographic=True, width=4))
    assert_allclose(image.margin[0, 0], margin, atol=1e-5)


def test_the_limit_goes_by_key_and_tracking_by_depth_with_ties_by_id():
    spheres = Spheres([[0, 0, 4], [0, 0, 4], [1.9, 0, 4.5]], [1, 1, 2], np.ones((3, 1)))
    view = axial_view(orthographic=True)
    assert_array_equal(render(spheres, view, track=3).ids, [[[0, 1, 2]]])
    assert_array_equal(render(spheres, replace(view, max_hits=2), track=3).ids, [[[0, 2, -1]]])


@both_projections
def test_search_boxes_lose_no_hit(orthographic, monkeypatch):
    # A wide lens, and spheres of every size on all sides of the eye.
    view = replace(tilted_view(orthographic), fx=2.0, fy=5.0, near=0.01)
    rng = np.random.default_rng(3)
    centers = to_world(rng.normal(0, 2, (400, 3)), view)
    spheres = Spheres(centers, np.geomspace(0.01, 4, 400), np.ones((400, 1)))
    boxed = render(spheres, view)
    everything = np.zeros((400, 2), int), np.tile([WIDTH, HEIGHT], (400, 1))
    monkeypatch.setattr(reference, "_search_boxes", lambda *_: everything)
    exhaustive = render(spheres, view)
    assert_array_equal(boxed.hits, exhaustive.hits)
    assert_array_equal(np.minimum(boxed.margin, 0.25), np.minimum(exhaustive.margin, 0.25))


@both_projections
@pytest.mark.parametrize(
    ("name", "value"),
    [(name, bad) for name in ("centers", "radii", "opacity") for bad in (np.nan, np.inf)]
    + [("radii", 1e-6), ("radii", -1.0)],
)
def test_an_invalid_sphere_is_left_out(orthographic, name, value):
    view = tilted_view(orthographic)
    spheres, outputs = random_spheres(view), random_output_gradients(view)
    getattr(spheres, name)[-1] = value
    per_sphere = ("centers", "radii", "features", "opacity")
    others = replace(spheres, **{key: getattr(spheres, key)[:-1] for key in per_sphere})
    assert_allclose(render(spheres, view).color, render(others, view).color, atol=1e-12)
    expected = vars(backward(others, view, **outputs))
    for key, gradient in vars(backward(spheres, view, **outputs)).items():
        if key in per_sphere:
            assert_array_equal(gradient[-1], 0)
        assert_allclose(gradient[: len(expected[key])], expected[key], atol=1e-10)


@both_projections
def test_no_spheres(orthographic):
    view = replace(tilted_view(orthographic), max_hits=3)
    spheres = Spheres(np.empty((0, 3)), np.empty(0), np.empty((0, 2)))
    image = render(spheres, view, track=2)
    assert_array_equal(image.color, np.zeros((HEIGHT, WIDTH, 2)), strict=True)
    assert_array_equal([image.depth, image.alpha, image.hits], 0)
    assert_array_equal(image.ids, -1)
    gradients = backward(spheres, view, color=np.ones((HEIGHT, WIDTH, 2)))
    assert gradients.centers.shape == (0, 3)
    assert_array_equal(gradients.background, [WIDTH * HEIGHT] * 2)
    assert_array_equal(gradients.camera_to_world, 0)


def from_pulsar(case):
    """The spheres and the view of one of Pulsar's perspective scenes."""
    camera = case["cam_params"].astype(np.float64)
    offset = np.zeros(2)
    if len(camera) in (10, 13):
        camera, offset = camera[:-2], np.trunc(camera[-2:])
    eye, turn, (focal, sensor) = camera[:3], camera[3:-2], camera[-2:]
    if len(turn) == 3:
        rotation = rotation_of(turn)
    else:
        rows = np.array([turn[:3], np.cross(np.cross(turn[:3], turn[3:]), turn[:3])])
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        rotation = np.vstack([rows, np.cross(*rows)])
    if case["first_R_then_T"]:
        eye = rotation @ eye
    width, height = int(case["width"]), int(case["height"])
    view = View(
        camera_to_world=pose(rotation * [1, -1, -1 if case["right_handed_system"] else 1], eye),
        fx=focal * width / sensor,
        fy=focal * width / sensor,
        cx=width / 2 - offset[0],
        cy=height / 2 - offset[1],
        width=width,
        height=height,
        gamma=float(case["gamma"]),
        near=float(case["min_depth"]) or focal + 2e-6,
        far=float(case["max_depth"]),
        background_depth=float(case["background_normalized_depth"]),
        max_hits=int(case["max_n_hits"]),
    )
    background = case.get("bg_col", np.ones(case["vert_col"].shape[1]))
    geometry = case["vert_pos"], case["vert_rad"]
    return Spheres(*geometry, case["vert_col"], case.get("opacity"), background), view


def load_case(shared_data, name):
    with np.load(shared_data / "golden/spheres" / f"{name}.npz") as file:
        return dict(file)


@pytest.mark.parametrize(
    "name",
    [
        "channels_8",
        "clip_persp",
        "dense_full",
        "empty",
        "gamma_1",
        "gamma_1e-2",
        "gamma_1e-3",
        "gamma_1e-5",
        "opacity_background",
        "persp_6d_offset",
        "persp_identity",
        "persp_right",
        "persp_rotate_first",
        "subpixel_persp",
        "track_2",
        "track_16",
    ],
)
def test_pulsar_scenes(shared_data, name):
    case = load_case(shared_data, name)
    spheres, view = from_pulsar(case)
    image = render(spheres, view, track=int(case["n_track"]))
    # Pulsar drew these in float32, whose error in depth a small gamma magnifies.
    assert_allclose(image.color, case["image"], rtol=0, atol=2e-3 if view.gamma > 5e-3 else 6e-3)
    assert_array_equal(image.hits, case["hits"][..., 0])
    assert_array_equal(image.ids, case["info"][..., 3::2].view(np.int32))
    assert_allclose(image.depths, case["info"][..., 4::2], rtol=0, atol=2e-3)

    gradients = backward(spheres, view, color=case["grad_image"])
    pairs = {"vert_pos": "centers", "vert_col": "features", "vert_rad": "radii"}
    if "opacity" in case:
        pairs["opacity"] = "opacity"
    for theirs, ours in pairs.items():
        expected = case[f"true_grad_{theirs}"]
        # These were computed in float64, so only the rounding of stored values separates us.
        error = np.linalg.norm(getattr(gradients, ours) - expected)
        assert error <= 1e-5 * np.linalg.norm(expected), ours


def test_pulsar_scene_with_a_hit_limit(shared_data):
    case = load_case(shared_data, "dense_max_hits")
    image = render(*from_pulsar(case))
    assert_allclose(image.color, case["limit_image"], rtol=0, atol=1e-6)
    limited = np.minimum(case["full_hits"], case["max_n_hits"])
    assert_array_equal(image.hits, limited.reshape(image.hits.shape))
