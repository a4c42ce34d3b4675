from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lightkiln as lk
from lightkiln.bench.sphere_accuracy import CASES, FAR, NEAR, Case, compare
from lightkiln.camera import Camera, orbit
from lightkiln.devices import device_number
from lightkiln.reference import spheres as reference
from lightkiln.spheres.rendering import Rendering, render
from lightkiln.tensors import to_numpy, upload
from lightkiln.testing.spheres import RIM, as_view

CASE = Case(60, (33, 19), (0.05, 0.5), 0.1)
OPTIONS = {"camera": CASE.camera(), "gamma": CASE.gamma, "near": NEAR, "far": FAR}
AHEAD = Camera(np.eye(4), 20, 18, 15.3, 10.1, 33, 19)
# float32 knows a depth to 1e-6. Beside a rim that grows 16 times, and gamma (far - near) is 0.65.
ROUNDING = 2e-4


def scene(case=CASE, **changes):
    changed = {name: np.asarray(value, np.float32) for name, value in changes.items()}
    return case.spheres()._asdict() | changed


def placed(arrays, device):
    return {name: upload(array, device_number(device)) for name, array in arrays.items()}


def on_host(images):
    return Rendering._make(None if image is None else to_numpy(image) for image in images)


def draw(device, arrays, **options):
    return on_host(render(**placed(arrays, device), **OPTIONS | options))


def assert_same(found, expected):
    for name, image, truth in zip(Rendering._fields, found, expected, strict=True):
        assert_array_equal(image, truth, name, strict=True)


def assert_matches_reference(device, arrays, camera=OPTIONS["camera"], near=NEAR, **options):
    found = draw(device, arrays, camera=camera, near=near, count_hits=True, **options)
    view = as_view(camera, CASE.gamma, near, FAR, options.get("max_hits"))
    expected = reference.render(reference.Spheres(**arrays), view, options.get("track", 0))
    clear = expected.margin > RIM
    assert clear.mean() > 0.5
    for name, image in found._asdict().items():
        if image is not None:
            assert np.isfinite(image).all(), name
            tolerance = ROUNDING * (FAR if name == "depth" else 1)
            assert_allclose(image[clear], getattr(expected, name)[clear], 0, tolerance, True, name)
    return found


def failures(case, device):
    return [row for row in compare(case, device) if not row.passed]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_kernels_match_reference(device, case):
    assert failures(case, device) == []


@pytest.mark.parametrize("seed", range(6))
def test_drawn_cases_match_reference(device, seed):
    random = np.random.default_rng(seed)
    count, width, height, channels = random.integers((20, 9, 9, 1), (300, 70, 70, 20)).tolist()
    gamma, limit = 10 ** random.uniform(-2, 0), None if seed % 3 else 3
    case = Case(count, (width, height), (0.01, 0.7), gamma, channels, seed % 2 == 1, limit, seed)
    assert failures(case, device) == []


@pytest.mark.usefixtures("every_instruction_set")
def test_every_instruction_set_matches_reference():
    assert [row for case in CASES[:6] for row in failures(case, "cpu")] == []


@pytest.mark.parametrize(
    "centers",
    [np.empty((0, 3)), [[0, 0, -3]], [[0, 0, 9]], [[0, 0, 0.55]], [[5, 0, 1]]],
    ids=["none", "behind", "beyond far", "before near", "aside"],
)
def test_nothing_visible_gives_the_background(device, centers):
    arrays = scene(replace(CASE, count=len(centers)), centers=centers, radii=[0.1] * len(centers))
    found = draw(device, arrays, camera=AHEAD, track=2, count_hits=True, check=False)
    assert_array_equal(found.color, arrays["background"])
    for image in (found.depth, found.alpha, found.ids + 1, found.weights, found.hits):
        assert not image.any()


INVALID = [
    *(
        (name, value)
        for name in ("centers", "radii", "opacity")
        for value in (np.nan, np.inf, -np.inf)
    ),
    *(("radii", value) for value in (-0.3, 0, 1e-7, 1e-42)),
]
HUGE = [(name, value) for name in ("centers", "radii") for value in (1e10, 1e20, 3e38)]


@pytest.mark.parametrize("orthographic", [False, True])
@pytest.mark.parametrize(("name", "value"), INVALID + HUGE)
def test_unusable_spheres_are_left_out(device, name, value, orthographic):
    arrays, camera = scene(), replace(CASE, orthographic=orthographic).camera()
    arrays[name][40:] = value
    arrays["features"][40:] = np.nan
    rest = {key: array if key == "background" else array[:40] for key, array in arrays.items()}
    options = {"camera": camera, "track": 2, "count_hits": True}
    assert_same(draw(device, arrays, **options), draw(device, rest, **options))


@pytest.mark.parametrize(("name", "value"), [*INVALID, ("opacity", -0.1), ("opacity", 1.1)])
def test_check_names_the_bad_value(device, name, value):
    arrays = scene(opacity=np.linspace(0, 1, CASE.count))
    assert_same(draw(device, arrays, check=True), draw(device, arrays))
    arrays[name].flat[-1] = value
    with pytest.raises(ValueError, match=f"{name} must be"):
        draw(device, arrays, check=True)


def test_opacity_is_clamped(device):
    opacity = np.linspace(-1, 2, CASE.count)
    clamped = scene(opacity=opacity.clip(0, 1))
    assert_same(draw(device, scene(opacity=opacity)), draw(device, clamped))


@pytest.mark.parametrize("center", [(0, 0, 1), (0.6, 0, 0.8), (0, -0.96, 0.28)])
@pytest.mark.parametrize("radius", [0.99, 0.9999, 1.0001, 3])
def test_a_sphere_at_the_eye_is_drawn_unless_it_contains_it(device, center, radius):
    arrays = scene(replace(CASE, count=1), centers=[center], radii=[radius])
    found = assert_matches_reference(device, arrays, AHEAD, near=0)
    assert found.hits.any() == (radius < 1)


@pytest.mark.parametrize("views", [1, 3, 35])
@pytest.mark.parametrize(
    "varying", [(), ("radii",), ("centers", "radii", "features", "opacity", "background")]
)
def test_a_batch_equals_its_views(device, views, varying):
    cameras = orbit((0, 0, 0), 3.5, views, size=CASE.size)
    others = [scene(replace(CASE, seed=seed)) for seed in range(views)]
    scenes = [scene(**{name: other[name] for name in varying}) for other in others]
    stacked = scene(**{name: [other[name] for other in others] for name in varying})
    batch = draw(device, stacked, camera=cameras, track=2, count_hits=True)
    for index, (camera, arrays) in enumerate(zip(cameras, scenes, strict=True)):
        single = draw(device, arrays, camera=camera, track=2, count_hits=True)
        assert_same([image[index] for image in batch], single)


@pytest.mark.parametrize(
    "restride",
    [np.asfortranarray, lambda a: a.repeat(2, -1)[..., ::2], lambda a: np.flip(np.flip(a).copy())],
    ids=["transposed", "spaced", "reversed"],
)
def test_strided_arrays(restride):
    arrays = {name: restride(array) for name, array in scene().items()}
    assert_same(render(**arrays, **OPTIONS), draw("cpu", scene()))


def test_strided_tensors(device, torch):
    arrays = scene(radii=[0.25] * CASE.count)
    tensors = {
        name: torch.tensor(array.repeat(2, -1), device=device)[..., ::2]
        for name, array in arrays.items()
    }
    tensors["radii"] = tensors["radii"][:1].expand(CASE.count)
    tensors["centers"] = tensors["centers"].T.contiguous().T
    assert_same(on_host(render(**tensors, **OPTIONS)), draw(device, arrays))


@pytest.mark.parametrize("shape", [None, (3,), (19, 33, 3)], ids=str)
def test_backgrounds(device, shape):
    arrays = scene(background=np.random.default_rng(2).random(shape))
    if shape is None:
        del arrays["background"], arrays["opacity"]
    assert_matches_reference(device, arrays)


def row_of_spheres(depths):
    centers = np.outer(depths, (0, 0, 1))
    return scene(replace(CASE, count=len(depths)), centers=centers, radii=[0.6] * len(depths))


@pytest.mark.parametrize("track", [1, 128])
def test_the_nearest_hits_are_tracked(device, track):
    depths = np.random.default_rng(0).permutation(np.linspace(2, 4, 150))
    camera = replace(AHEAD, orthographic=True, fx=10, fy=9)
    found = assert_matches_reference(device, row_of_spheres(depths), camera, track=track)
    assert_array_equal(found.ids[10, 15], depths.argsort()[:track])


@pytest.mark.parametrize("count", [700, 2049, 4500])
@pytest.mark.parametrize("radius", [0.2, 1.5])
def test_a_crowd_in_one_place_keeps_its_order(device, count, radius):
    depths = np.random.default_rng(0).permutation(np.linspace(3, 4, count))
    arrays = row_of_spheres(depths) | {"radii": np.full(count, radius, np.float32)}
    del arrays["background"]
    camera = Camera(np.eye(4), 7, 7, 4.6, 3.4, 20, 7, orthographic=True)
    found = assert_matches_reference(device, arrays, camera, track=7)
    assert_array_equal(found.ids[3, 4], depths.argsort()[:7])
    assert_same(draw(device, arrays, camera=camera, track=7, count_hits=True), found)


@pytest.mark.parametrize("limit", [1, 3, 40, 2**40])
def test_max_hits_takes_duplicates_in_order(device, limit):
    arrays = row_of_spheres([3, 2] * 35)
    found = assert_matches_reference(device, arrays, AHEAD, max_hits=limit)
    assert found.hits.max() == min(limit, 70)
    # Not from the reference, whose rounding can tell duplicates' depths apart.
    ids = draw(device, arrays, camera=AHEAD, max_hits=limit, track=4).ids
    assert (ids[found.hits > 0] == np.where(np.arange(4) < limit, [1, 3, 5, 7], -1)).all()


@pytest.mark.parametrize("allowed", [1e-4, 1e-2])
def test_allowed_difference_bounds_the_error(device, allowed):
    arrays = scene(replace(CASE, count=300))
    exact = draw(device, arrays, gamma=0.02, count_hits=True)
    found = draw(device, arrays, gamma=0.02, allowed_difference=allowed)
    # Features lie in [0, 1], so a skipped hit moves a colour by its share at most.
    assert (abs(found.color - exact.color).max(-1) <= allowed * exact.hits + ROUNDING).all()


def test_out_is_overwritten(device):
    options = OPTIONS | {"track": 2, "count_hits": True}
    expected = draw(device, scene(), **options)
    earlier = render(**placed(scene(replace(CASE, seed=1)), device), **options)
    result = render(**placed(scene(), device), **options, out=earlier)
    assert all(new is old for new, old in zip(result, earlier, strict=True))
    assert_same(on_host(earlier), expected)

    color = upload(np.full_like(expected.color, np.nan), device_number(device))
    assert render(**placed(scene(), device), **options, out=color).color is color
    assert_array_equal(to_numpy(color), expected.color)


@pytest.mark.parametrize("options", [{}, {"track": 3}, {"allowed_difference": 0.01}], ids=str)
def test_images_repeat_bit_for_bit(device, options):
    case = Case(3000, (150, 90), (0.002, 0.8))
    first, *rest = (draw(device, scene(case), camera=case.camera(), **options) for _ in range(4))
    for again in rest:
        assert_same(again, first)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("gamma", [0, 1e-6, 1.1, np.nan]),
        ("near", [-1, np.nan, np.inf]),
        ("far", [NEAR, np.nan, np.inf]),
        ("background_depth", [-0.1, 1, np.nan]),
        ("allowed_difference", [-0.1, 1, np.nan]),
        ("track", [-1, 129, 1.5]),
        ("max_hits", [0, -1, 1.5]),
        ("camera", [None, [], [np.eye(4)], [AHEAD, AHEAD.resized((8, 8))]]),
        ("camera", [[AHEAD, replace(AHEAD, orthographic=True)]]),
        *((name, [None, "1"]) for name in ("gamma", "near", "far")),
    ],
)
def test_bad_options_are_named(device, name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=name):
            draw(device, scene(), **{name: value})


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("centers", (60, 2)),
        ("centers", (60,)),
        ("centers", (2, 60, 3)),
        ("radii", (59,)),
        ("radii", (60, 1)),
        ("features", (59, 3)),
        ("features", (60,)),
        ("features", (60, 0)),
        ("opacity", (61,)),
        ("background", (4,)),
        ("background", (33, 19, 3)),
    ],
    ids=str,
)
def test_bad_shapes_are_named(device, name, shape, check):
    arrays = scene(opacity=np.ones(CASE.count)) | {name: np.ones(shape, np.float32)}
    with pytest.raises(ValueError, match=name):
        draw(device, arrays, check=check)


@pytest.mark.parametrize("name", ["centers", "radii", "features", "opacity", "background"])
def test_bad_types_are_named(device, name):
    arrays = scene()
    with pytest.raises(ValueError, match=name):
        draw(device, arrays | {name: arrays[name].astype(np.int32)})
    with pytest.raises(TypeError, match=name):
        render(**placed(arrays, device) | {name: arrays[name].tolist()}, **OPTIONS)


def test_a_bad_out_is_named(device):
    for out in (np.zeros((19, 32, 3), np.float32), np.zeros((19, 33, 3), np.uint8)):
        with pytest.raises(ValueError, match=r"\bout\b"):
            draw(device, scene(), out=upload(out, device_number(device)))


@pytest.mark.cuda
def test_an_array_on_another_device_is_named():
    with pytest.raises(ValueError, match="radii"):
        render(**placed(scene(), "cuda") | {"radii": scene()["radii"]}, **OPTIONS)


def test_jax_arrays(device, jax):
    found = render(**jax.device_put(scene(), jax.devices(device)[0]), **OPTIONS)
    assert isinstance(found.color, lk.Array)
    assert_same(on_host(found), draw(device, scene()))


@pytest.mark.cuda
def test_cupy_arrays(cupy):
    found = render(**{name: cupy.asarray(array) for name, array in scene().items()}, **OPTIONS)
    assert isinstance(found.color, cupy.ndarray)
    assert_same(on_host(found), draw("cuda", scene()))
