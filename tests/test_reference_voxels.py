"""The float64 voxel reference against hand-worked cases, finite differences and svox2."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lightkiln.reference import voxels as reference
from lightkiln.reference.optimizers import rmsprop
from lightkiln.reference.voxels import (
    Background,
    Frame,
    Grid,
    Lens,
    Ndc,
    Options,
    View,
    render_rays,
    render_rays_backward,
)
from lightkiln.reference.voxels.lenses import distort

BACKGROUND = (0.9, 0.2, 0.5)
SKEWED = Frame((0.2, -0.1, -1.5), [[0.9, 0.2, -0.1], [-0.3, 1.1, 0.2], [0.1, -0.2, 0.8]])
UNMOVED = Frame(0, np.eye(3))


def fog(sigma=1.5):
    """Uniform and mid-grey. A voxel is 0.5 across, so a step of 0.3 is 0.15 long."""
    return Grid(np.arange(64).reshape(4, 4, 4), np.full((64, 1), sigma), np.zeros((64, 3)))


def random_grid(harmonics=9):
    """It has empty voxels, negative densities and clamped colours."""
    rng = np.random.default_rng(0)
    links = rng.permutation(120).reshape(5, 4, 6) - 25
    density, sh = rng.uniform(-1, 4, (95, 1)), rng.normal(0, 1.5, (95, 3 * harmonics))
    return Grid(links, density, sh, center=[0.1, -0.2, 0.3], radius=[1.0, 1.3, 0.8])


def random_rays(count=24):
    """Half start outside the box and half in it. No direction has length 1."""
    rng = np.random.default_rng(1)
    origins = rng.normal(size=(count, 3)) * np.resize([2.5, 0.3], count)[:, None]
    return origins, rng.uniform(-0.7, 0.7, (count, 3)) - origins


def random_background(frame=None, layers=5):
    """It has empty texels, negative densities and clamped colours."""
    rng = np.random.default_rng(3)
    data = rng.normal([0, 0, 0, 1], [2, 2, 2, 2], (42, layers, 4))
    return Background(rng.permutation(50).reshape(10, 5) - 8, data, frame)


def haze(sigma=2.0, frame=None):
    """An empty grid inside uniform, mid-grey spheres. A step of 0.5 visits 10 of them."""
    data = np.tile([0, 0, 0, sigma], (8, 4, 1))
    return replace(fog(0), background=Background(np.arange(8).reshape(4, 2), data, frame))


def forward_rays(count=24):
    """For `SKEWED`: they start on either side of its near plane, and one in eight turns back."""
    rng = np.random.default_rng(1)
    origins = rng.uniform([-0.3, -0.3, -0.5], [0.3, 0.3, 1.6], (count, 3))
    directions = rng.uniform([-0.4, -0.4, 1], [0.4, 0.4, 2], (count, 3))
    directions[::8] *= -1
    return origins @ SKEWED.axes + SKEWED.origin, directions @ SKEWED.axes


SETTINGS = {
    "plain": lambda grid: (grid, *random_rays()),
    "spheres": lambda grid: (replace(grid, background=random_background()), *straying_rays()),
    "skewed": lambda grid: (replace(grid, background=random_background(SKEWED)), *straying_rays()),
    "ndc": lambda grid: (replace(grid, ndc=Ndc((1.8, 2.3), SKEWED)), *forward_rays()),
}


def straying_rays():
    """A third of them miss the box and the unit sphere."""
    origins, directions = random_rays()
    origins[::3] += (1, 2, -1)
    return origins, directions


@pytest.mark.parametrize("distance", [3, 1e5])
def test_fog_follows_the_beer_lambert_law_from_any_distance(distance):
    options = Options(step_size=0.3, background=BACKGROUND)
    seen = render_rays(fog(), [[0.1, 0.2, -distance]], [[0, 0, 7]], options)
    light = np.exp(-1.5 * 0.15 * np.arange(15))  # 14 samples, the first on the box's face
    assert_allclose(seen.alpha, 1 - light[-1])
    assert_allclose(seen.color[0], 0.5 * (1 - light[-1]) + light[-1] * np.array(BACKGROUND))
    assert_allclose(seen.depth, -np.diff(light) @ (distance - 1 + 0.15 * np.arange(14)))
    assert_allclose(seen.sparsity, 14 * np.log(1 + 2 * 1.5**2))


def test_a_stopped_ray_is_opaque_and_drops_the_light_that_is_left():
    seen = render_rays(fog(), [[0, 0, -3]], [[0, 0, 1]], Options(step_size=0.3, stop_thresh=0.6))
    assert seen.alpha == 1
    assert_allclose(seen.color, 0.5 * (1 - np.exp(-1.5 * 0.15 * 3)))


def test_rays_that_miss_or_are_not_rays_see_the_background():
    origins = [[0, 0, 3], [0, 0, 0], [np.nan, 0, 0], [0, 0, 0]]
    directions = [[0, 0, 1], [0, 0, 0], [0, 0, 1], [np.inf, 0, 0]]
    seen = render_rays(fog(), origins, directions, Options(background=BACKGROUND))
    assert_array_equal(seen.color, [BACKGROUND] * 4)
    found = render_rays_backward(fog(), origins, directions, color=1, depth=1, alpha=1, beta=1)
    assert not any(values.any() for values in vars(found).values())


def test_a_ray_along_an_axis_hits_on_a_face_and_misses_beside_it():
    origins = [[x, 0, -3] for x in (-1.01, -1, 1, 1.01)]
    seen = render_rays(fog(), origins, [[0, 0, 1]] * 4)
    assert (seen.alpha > 0).tolist() == [False, True, True, False]


def test_no_rays_and_no_rows():
    nothing = np.empty((0, 3))
    assert render_rays(fog(), nothing, nothing).color.shape == (0, 3)
    assert not reference.loss_gradients(fog(), nothing, nothing, nothing).touched.any()
    empty = reference.resample(fog(), (3, 3, 3), threshold=9)
    assert empty.sh.shape == (0, 3)
    assert not render_rays(empty, *random_rays()).alpha.any()


@pytest.mark.parametrize(
    ("harmonics", "changes"),
    [
        (9, {}),
        (4, {"near_clip": 0.4, "step_size": 0.7}),
        (9, {"last_sample_opaque": True}),
        (1, {"stop_thresh": 0.2, "sigma_thresh": 0.5}),
    ],
)
@pytest.mark.parametrize("output", ["color", "depth", "alpha", "sparsity", "spread", "beta"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_gradients_match_finite_differences(setting, harmonics, changes, output):
    grid, origins, directions = SETTINGS[setting](random_grid(harmonics))
    options = Options(background=BACKGROUND, **changes)
    rng = np.random.default_rng(2)
    upstream = rng.normal(size=origins.shape if output == "color" else len(origins))
    if output == "beta":  # it has a gradient on a ray that stopped, but no value
        upstream *= render_rays(grid, origins, directions, options).alpha < 1
    found = render_rays_backward(grid, origins, directions, options, **{output: upstream})
    inputs = {"density": grid.density, "sh": grid.sh, "origins": origins, "directions": directions}
    if grid.background:
        inputs["background"] = grid.background.data

    def losses(density, sh, origins, directions, background=None):
        spheres = grid.background and replace(grid.background, data=background)
        changed = replace(grid, density=density, sh=sh, background=spheres)
        seen = render_rays(changed, origins, directions, options)
        light = np.where(seen.alpha < 1, 1 - seen.alpha, 1)
        outputs = vars(seen) | {"beta": np.log(light) + np.log(1 - light + 1e-3)}
        return (upstream * outputs[output]).reshape(len(origins), -1).sum(axis=1)

    for name, values in inputs.items():
        nudge = rng.normal(size=values.shape)
        above, below = (losses(**inputs | {name: values + h * nudge}) for h in (1e-7, -1e-7))
        expected, slopes = (above - below) / 2e-7, (getattr(found, name) * nudge).sum(axis=1)
        if name in ("density", "sh", "background"):  # rays share these
            expected, slopes = expected.sum(), slopes.sum()
        # Rounding leaves about 1e-16 / 1e-7 of a loss that reaches 100.
        assert_allclose(slopes, expected, rtol=1e-6, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(("miss", "inner"), [(0, 1), (0.9, 1), (1.999, 2)])
def test_haze_is_as_thick_as_the_span_of_one_over_the_radius(miss, inner):
    seen = render_rays(haze(), [[miss, 0, -7]], [[0, 0, 3]], Options(background=BACKGROUND))
    light = np.exp(-2 * (1 / inner - 0.05))  # the last sphere's radius is 20
    assert_allclose(seen.color[0], 0.5 * (1 - light) + light * np.array(BACKGROUND))
    assert_allclose(seen.sparsity, 10 / inner * np.log(9))
    assert seen.alpha == seen.depth == 0


def test_a_frame_moves_the_spheres_and_densities_stay_per_world_unit():
    frame = Frame((50, 0, 0), [[0, 0, 3], [0, 1, 0], [2, 0, 0]])
    seen = render_rays(haze(frame=frame), [[50, 0, 0]] * 3, np.eye(3), Options(background=0))
    assert_allclose(seen.color[:, 0], 0.5 * (1 - np.exp(-2 * 0.95 * np.array([2, 1, 3]))))


def test_a_ray_that_the_spheres_stop_keeps_its_light():
    seen = render_rays(haze(), [[0, 0, 0]], [[0, 0, 1]], Options(stop_thresh=0.65))
    assert_allclose(seen.color, 0.5 + 0.5 * np.exp(-2 * 0.25))


def test_the_spheres_take_nothing_from_a_stopped_ray_or_from_what_is_not_a_ray():
    grid = replace(fog(90), background=haze().background)
    rays = [[0, 0, -3], [0, 0, 5], [np.nan, 0, 0]], [[0, 0, 1], [0, 0, 0], [0, 0, 1]]
    for name, values in vars(render_rays(grid, *rays)).items():
        assert_array_equal(values, getattr(render_rays(fog(90), *rays), name))
    assert not render_rays_backward(grid, *rays, color=1, sparsity=1).background.any()


@pytest.mark.parametrize("layers", [1, 5])
def test_both_poles_show_the_first_row_of_texels(layers):
    grid = replace(fog(0), background=random_background(layers=layers))
    rays = np.zeros((2, 3)), [[0, 1, 0], [0, -1, 0]]
    assert_allclose(*render_rays(grid, *rays).color)
    found = render_rays_backward(grid, *rays, color=1)
    assert all(np.isfinite(values).all() for values in vars(found).values())


def test_pruning_keeps_the_texels_around_a_dense_one_across_both_seams():
    data = np.ones((32, 3, 4))
    data[..., 0], data[0, 2, 3] = np.arange(32)[:, None], 1.01
    pruned = reference.resample_background(Background(np.arange(32).reshape(8, 4), data))
    kept = [0, 1, 3, 4, 5, 7, 28, 29, 31]
    assert_array_equal(pruned.links.ravel()[kept], np.arange(9))
    assert np.count_nonzero(pruned.links == -1) == 23
    assert_array_equal(pruned.data, data[kept])


def test_a_background_of_twice_the_resolution_looks_the_same():
    coarse = random_background(SKEWED)
    fine = reference.resample_background(coarse, 10, threshold=0)
    assert fine.links.shape == (20, 10)
    before, after = (
        render_rays(replace(fog(0), background=each), *straying_rays()) for each in (coarse, fine)
    )
    assert_allclose(after.color, before.color)


def test_a_grid_cannot_have_both_ndc_and_a_background():
    with pytest.raises(ValueError, match="cannot have a background"):
        replace(haze(), ndc=Ndc((1, 1), UNMOVED))


def test_spread_is_the_sum_over_pairs_with_the_light_that_is_left():
    light = np.exp(-1.5 * 0.15 * np.arange(15))
    weights, t = np.append(-np.diff(light), light[-1]), 0.15 * np.arange(15)
    origins = [[0.1, 0.2, -3], [5, 0, 0]]
    seen = render_rays(fog(), origins, [[0, 0, 7]] * 2, Options(step_size=0.3))
    assert_allclose(seen.spread, [weights @ abs(t[:, None] - t) @ weights, 0])


def test_an_ndc_frame_renders_as_the_camera_moved_into_it_does():
    pose = np.array([[0.8, 0, 0.6, 0.1], [0, 1, 0, -0.2], [-0.6, 0, 0.8, 0.3]])
    turn = np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]])
    moved = turn @ np.column_stack([pose[:, :3], 40 * pose[:, 3]])
    moved[:, 3] += (7, 8, 9)
    lens, ndc = (9, 8, 9, 3, 7, 6), Ndc((1.8, 2.3), Frame((7, 8, 9), 40 * turn.T))
    expected = render_rays(random_grid(), *reference.camera_rays(View(pose, *lens, ndc=ndc.scale)))
    found = render_rays(replace(random_grid(), ndc=ndc), *reference.camera_rays(View(moved, *lens)))
    assert expected.alpha.mean() > 0.3
    assert_allclose(found.color, expected.color)


def test_depth_through_an_ndc_frame_is_the_world_distance_to_the_sample():
    """So thick a fog stops each ray at its first sample, on the box's face, where z = 1/2."""
    grid = replace(fog(1e4), center=(0, 0, 0.75), radius=(9, 9, 0.25), ndc=Ndc((1.8, 2.3), SKEWED))
    origins, directions = forward_rays()
    seen = render_rays(grid, origins, directions, Options(near_clip=0.4))
    ends = origins + directions * (seen.depth / np.linalg.norm(directions, axis=1))[:, None]
    assert seen.alpha.tolist() == ([0] + [1] * 7) * 3
    assert not seen.depth[::8].any()
    assert_allclose(SKEWED.points(ends)[seen.alpha > 0, 2], 4)


def test_depth_through_an_ndc_frame_stops_short_of_infinity():
    grid = replace(fog(1e4), center=(0, 0, 2.5), ndc=Ndc((1, 1), UNMOVED))
    assert_allclose(render_rays(grid, [[0, 0, 0]], [[0, 0, 1]]).depth, 1e4)


def test_points_go_through_an_ndc_frame_and_those_behind_it_are_brought_forward():
    grid = replace(random_grid(), ndc=Ndc((2, 3), UNMOVED))
    found = reference.sample(grid, [[0.5, -1, 4], [1e-7, 1e-7, -5]])
    assert_allclose(
        found[1], reference.sample(random_grid(), [[0.25, -0.75, 0.5], [0.2, 0.3, -9]])[1]
    )


@pytest.mark.parametrize("ndc", [None, Ndc((1.8, 2.3), SKEWED)])
def test_gradients_of_points_match_finite_differences(ndc):
    grid, rng = replace(random_grid(), ndc=ndc), np.random.default_rng(0)
    points, nudge = rng.normal(0, 0.7, (2, 200, 3))
    upstream = rng.normal(size=(200, 28))
    above, below = (np.hstack(reference.sample(grid, points + h * nudge)) for h in (1e-7, -1e-7))
    found = reference.point_gradient(grid, points, upstream[:, :1], upstream[:, 1:])
    expected = np.vecdot(upstream, above - below) / 2e-7
    assert_allclose(np.vecdot(found, nudge), expected, rtol=1e-6, atol=1e-6)


def test_each_term_of_a_lens():
    lens = Lens(k1=0.1, k2=0.01, k3=0.001, k4=0.0001, p1=0.02, p2=0.03)
    radial = 1 + 0.5 + 0.25 + 0.125 + 0.0625
    expected = [radial + 0.08 + 0.21, 2 * radial + 0.12 + 0.26]
    assert_allclose(distort(lens, np.array([[1.0, 2.0]]))[0], expected)


@pytest.mark.parametrize("fisheye", [False, True])
def test_rays_through_a_lens_land_on_their_pixels(fisheye):
    lens = Lens(k1=-0.12, k2=0.05, k3=-0.01, k4=0.002, p1=0.01, p2=-0.02, fisheye=fisheye)
    rays = reference.camera_rays(View(np.eye(4), 4, 5, 6.5, 4.5, 12, 9, distortion=lens))[1]
    off_axis = np.hypot(rays[:, 0], rays[:, 1])
    if fisheye:
        assert rays[:, 2].min() < 0
        ideal = rays[:, :2] * (np.arccos(rays[:, 2]) / np.maximum(off_axis, 1e-30))[:, None]
    else:
        ideal = rays[:, :2] / rays[:, 2:]
    pixels = np.indices((9, 12))[::-1].reshape(2, -1).T + 0.5
    assert_allclose(distort(lens, ideal) * (4, 5) + (6.5, 4.5), pixels)


def test_a_lens_admits_no_ray_beyond_its_fold():
    """r - r³/3 peaks at 2/3."""
    rays = reference.camera_rays(
        View(np.eye(4), 10, 10, 0.5, 0.5, 20, 1, distortion=Lens(k1=-1 / 3))
    )[1]
    assert np.isfinite(rays).all(axis=1).tolist() == [True] * 7 + [False] * 13


def test_orthographic_rays_are_parallel():
    camera = [[0, 0, -1, 5], [0, 1, 0, 6], [1, 0, 0, 7]]
    origins, directions = reference.camera_rays(View(camera, 2, 4, 1, 0.5, 2, 2, orthographic=True))
    assert_allclose(origins, [[5, 6, 6.75], [5, 6, 7.25], [5, 6.25, 6.75], [5, 6.25, 7.25]])
    assert_allclose(directions, [[-1, 0, 0]] * 4)


def test_codes_around_one_voxel():
    links = np.full((4, 4, 8), -7)
    links[0, 0, 0] = 0
    assert reference.skip_codes(links)[0, 0].tolist() == [0, -1, -2, -2, -3, -3, -3, -3]
    assert_array_equal(reference.distance_codes(links), -np.indices(links.shape).max(axis=0))
    assert_array_equal(reference.dilate(links >= 0, 2), reference.distance_codes(links) >= -2)


@pytest.mark.parametrize(("limit", "rows"), [(0, 48), (5, 6), (6, 6), (50, 48)])
def test_resampling_keeps_the_densest_voxels_and_their_ties(limit, rows):
    grid = replace(fog(), density=np.arange(64.0)[:, None] // 2)
    kept = reference.resample(grid, (4, 4, 4), threshold=8, dilations=0, max_elements=limit)
    assert_array_equal(kept.density, grid.density[-rows:])


@pytest.fixture
def golden(shared_data):
    """Loads inputs and what svox2's kernels made of them in float32, which sets the tolerances."""

    def load(name):
        with np.load(shared_data / "golden/voxels" / f"{name}.npz") as file:
            return {key: value if value.ndim else value.item() for key, value in file.items()}

    return load


def grid_of(case):
    parts = (case[name] for name in ("links", "density", "sh", "center", "radius"))
    return Grid(*parts, background_of(case) if "background_links" in case else None)


def background_of(case):
    return Background(case["background_links"], case["background_data"])


def views_of(case):
    ndc = tuple(case["ndc"]) if "ndc" in case and case["ndc"][0] > 0 else None
    lens = [*case["intrinsics"].tolist(), *case["size"].tolist()]
    return [View(camera, *lens, ndc=ndc) for camera in case["c2w"].reshape(-1, 3, 4)]


def assert_values(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    assert_allclose(found, expected, rtol=0, atol=tolerance)


def assert_norm(found, expected, tolerance):
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("number", range(4))
def test_svox2_dilation(golden, number):
    case = golden(f"dilate_{number}")
    assert_array_equal(reference.dilate(case["mask"]), case["out"])
    assert_array_equal(reference.dilate(case["mask"], 2), case["out2"])


@pytest.mark.parametrize("number", range(6))
def test_svox2_codes(golden, number):
    case = golden(f"skip_{number}")
    assert_array_equal(reference.skip_codes(case["links"]), case["out"])
    assert_array_equal(reference.distance_codes(case["links"]), case["out_linf"])


@pytest.mark.parametrize("number", range(4))
def test_svox2_max_weights(golden, number):
    case = golden(f"weight_{number}")
    names = "center", "radius", "step_size", "stop_thresh", "last_sample_opaque"
    found = reference.max_weights(case["density"], views_of(case), **{n: case[n] for n in names})
    assert_values(found, case["out"])


@pytest.mark.parametrize("number", range(2))
def test_svox2_cubemaps(golden, number):
    case = golden(f"cubemap_{number}")
    for name, equiangular in ("out_plain", False), ("out_eac", True):
        found = reference.sample_cubemap(case["cubemap"], case["dirs"], equiangular=equiangular)
        assert_values(found, case[name])


def test_svox2_sampling(golden):
    case = golden("sample_0")
    density, sh = reference.sample(grid_of(case), case["points"])
    assert_values(density, case["out_density"])
    assert_values(sh, case["out_sh"])
    d_density, d_sh = reference.sample_backward(
        grid_of(case), case["points"], case["grad_out_density"], case["grad_out_sh"]
    )
    assert_norm(d_density, case["grad_density"], 1e-4)
    assert_norm(d_sh, case["grad_sh"], 1e-4)


@pytest.mark.parametrize("number", range(6))
def test_svox2_rendering(golden, number):
    case = golden(f"render_{number}")
    names = "step_size", "sigma_thresh", "stop_thresh", "near_clip", "last_sample_opaque"
    options = Options(background=[case["background_brightness"]] * 3, **{n: case[n] for n in names})
    grid, rays = grid_of(case), (case["origins"], case["dirs"])
    seen = render_rays(grid, *rays, options)
    assert_values(seen.color, case["rgb"])
    assert_values(seen.depth, case["depth"])
    image = render_rays(grid, *reference.camera_rays(*views_of(case)), options).color
    assert_values(image, case["image"].reshape(-1, 3))

    if "target" in case:
        weights = {name: case[name] for name in ("lambda_beta", "lambda_sparsity")}
        found = reference.loss_gradients(grid, *rays, case["target"], options, **weights)
        assert_array_equal(found.touched, case["touched"])
    else:
        found = render_rays_backward(grid, *rays, options, color=case["grad_rgb"])
    assert_norm(found.sh, case["grad_sh"], 1e-3)
    if not options.last_sample_opaque:  # where svox2's is rounding noise
        assert_norm(found.density, case["grad_density"], 1e-3)
    if grid.background:
        assert_norm(found.background, case["grad_background"], 1e-3)


def test_svox2_lego(golden):
    saved, case = golden("lego_64"), golden("lego_64_views")
    grid = grid_of(saved | {"density": saved["density_data"], "sh": saved["sh_data"]})
    for view, image in zip(views_of(case), case["images"], strict=True):
        found = render_rays(grid, *reference.camera_rays(view)).color
        assert_values(found, image.reshape(-1, 3), 2e-4)


@pytest.mark.parametrize("number", range(2))
@pytest.mark.parametrize("name", ["density", "sh"])
def test_svox2_total_variation(golden, number, name):
    case = golden(f"tv_{number}")
    gradient, touched = reference.tv_gradient(
        case["links"], case[name], case["cells"], weight=case["scale"], ignore_empty=name == "sh"
    )
    assert_norm(gradient, case[f"grad_{name}"], 1e-5)
    assert_array_equal(touched, case[f"touched_{name}"])


def test_svox2_background_variation(golden):
    case = golden("tvbg_0")
    weights = {"color_weight": case["scale_color"], "density_weight": case["scale_density"]}
    found = reference.background_tv_gradient(background_of(case), case["cells"], **weights)
    assert_norm(found, case["grad_background"], 1e-5)


def test_svox2_rmsprop(golden):
    case, names = golden("rmsprop_0"), ("data", "rms", "grad")
    settings = {"rate": case["lr"], "beta": case["beta"], "epsilon": case["eps"]}
    found = rmsprop(*(case[name] for name in names), case["touched"], **settings)
    for name, values in zip(names, found, strict=True):
        assert_norm(values, case[f"out_{name}"], 1e-5)


@pytest.mark.parametrize("number", range(3))
def test_svox2_resampling(golden, number):
    case = golden(f"resample_{number}")
    by_weight = "weight_thresh" in case
    found = reference.resample(
        grid_of(case),
        case["out_links"].shape,
        threshold=case["weight_thresh" if by_weight else "sigma_thresh"],
        views=views_of(case) if by_weight else None,
        dilations=case["dilate"],
        max_elements=case["max_elements"],
    )
    assert_array_equal(found.links, case["out_links"])
    assert_values(found.density, case["out_density"])
    assert_values(found.sh, case["out_sh"])
