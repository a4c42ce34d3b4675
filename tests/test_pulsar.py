"""The classes that take the place of PyTorch3D's, against vectors recorded from Pulsar."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import lightkiln as lk

CASES = (
    "batch_2",
    "channels_8",
    "clip_ortho",
    "clip_persp",
    "dense_full",
    "dense_max_hits",
    "dense_stop",
    "empty",
    "gamma_1",
    "gamma_1e-2",
    "gamma_1e-3",
    "gamma_1e-5",
    "opacity_background",
    "ortho_identity",
    "ortho_right_offset",
    "persp_6d_offset",
    "persp_identity",
    "persp_right",
    "persp_rotate_first",
    "subpixel_ortho",
    "subpixel_persp",
    "track_16",
    "track_2",
)
# In the other two Pulsar stops early, where its own CPU and GPU paths disagree.
COMPLETE = tuple(name for name in CASES if name not in ("dense_max_hits", "dense_stop"))
INPUTS = ("vert_pos", "vert_col", "vert_rad", "cam_params", "opacity")
KINDS = ("FoVPerspective", "FoVOrthographic", "Perspective", "Orthographic")


def host(tensor):
    return tensor.detach().cpu().numpy()


def assert_close(actual, expected, atol=1e-5):
    """The default allows for sums taken in another order."""
    assert actual.shape == expected.shape
    actual, expected = (a if isinstance(a, np.ndarray) else host(a) for a in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


def ids_of(info):
    return info.view(np.int32)[..., 3::2]


class Golden:
    """One recorded case. Tolerances are a few times the gap between Pulsar's float32 and an
    evaluation in float64, which widens as gamma shrinks."""

    def __init__(self, path, torch, device):
        self.name, self.torch, self.device = path.stem, torch, device
        with np.load(path) as file:
            self.arrays = dict(file)

    def __getitem__(self, key):
        return self.arrays[key]

    def tensor(self, key):
        return self.torch.tensor(self[key], device=self.device)

    def numbers(self, *keys):
        return {key: self[key].item() for key in keys}

    def tolerance(self, soft, hard):
        return soft if self["gamma"] >= 0.01 else hard

    def render(self, gradients="pulsar", **options):
        renderer = lk.torch.pulsar.Renderer(
            **self.numbers("width", "height", "orthogonal_projection", "right_handed_system"),
            **self.numbers("background_normalized_depth", "n_track"),
            max_num_balls=self["vert_pos"].shape[-2],
            n_channels=self["vert_col"].shape[-1],
            gradients=gradients,
        ).to(self.device)
        tensors = {key: self.tensor(key) for key in (*INPUTS, "bg_col") if key in self.arrays}
        return renderer(
            **tensors | options,
            **self.numbers("gamma", "min_depth", "max_depth", "first_R_then_T"),
            **self.numbers("percent_allowed_difference", "max_n_hits"),
        )

    def gradients(self, kind):
        leaves = {key: self.tensor(key).requires_grad_() for key in INPUTS if key in self.arrays}
        self.render(kind, **leaves).backward(self.tensor("grad_image"))
        return {key: host(leaf.grad) for key, leaf in leaves.items()}

    def check_gradients(self, gradients, prefix, color, geometry):
        for key, actual in gradients.items():
            expected = self[prefix + key]
            assert actual.shape == expected.shape
            if key == "cam_params" and prefix != "true_grad_":
                if self.name == "empty":  # Pulsar's is NaN
                    expected = np.zeros_like(expected)
                elif self["orthogonal_projection"]:  # Pulsar's is wrong after the eye
                    actual, expected = actual[..., :3], expected[..., :3]
            tolerance = color if key in ("vert_col", "opacity") else geometry
            error, length = np.linalg.norm(actual - expected), np.linalg.norm(expected)
            assert error <= tolerance * length, prefix + key


@pytest.fixture
def golden(shared_data, torch, device):
    return lambda name: Golden(shared_data / f"golden/spheres/{name}.npz", torch, device)


def test_every_recorded_case_is_listed(shared_data):
    recorded = {path.stem for path in (shared_data / "golden/spheres").glob("*.npz")}
    assert recorded == {*CASES, "points_renderer"}


@pytest.mark.parametrize("name", COMPLETE)
def test_image_and_hits_are_pulsars(golden, name):
    case = golden(name)
    image = case.render()
    assert_close(image, case["image"], case.tolerance(2e-3, 6e-3))
    assert_close(image, case["stock_image"], 2e-2)  # its exponential is up to 4% off
    assert_close(case.render(mode=1), case["hits"], 0)


@pytest.mark.parametrize("name", COMPLETE)
def test_info_is_pulsars(golden, name):
    case = golden(name)
    image, info = case.render(return_forward_info=True)
    assert_close(image, case["image"], case.tolerance(2e-3, 6e-3))
    info, expected = host(info), case["info"]
    assert_close(ids_of(info), ids_of(expected), 0)
    assert_close(info[..., 4::2], expected[..., 4::2], 2e-3)
    assert_close(info[..., 0], expected[..., 0], 2e-4 / case["gamma"])
    np.testing.assert_allclose(info[..., 1], expected[..., 1], rtol=case.tolerance(6e-3, 3e-2))
    assert_close(info[..., 2], expected[..., 2], 2e-5)


@pytest.mark.parametrize("name", COMPLETE)
def test_default_gradients_are_pulsars(golden, name):
    case = golden(name)
    gradients = case.gradients("pulsar")
    case.check_gradients(
        gradients, "grad_", color=case.tolerance(3e-4, 1.5e-3), geometry=case.tolerance(2e-3, 8e-2)
    )
    case.check_gradients(gradients, "stock_grad_", color=4e-2, geometry=0.15)


@pytest.mark.parametrize("name", COMPLETE)
def test_true_gradients_are_autograds(golden, name):
    case = golden(name)
    # At a tiny sphere's rim the depth's slope is steep enough to show float32's rounding.
    geometry = 3e-2 if name == "subpixel_persp" else case.tolerance(2e-3, 8e-2)
    case.check_gradients(
        case.gradients("true"), "true_grad_", color=case.tolerance(3e-4, 1.5e-3), geometry=geometry
    )


def test_an_allowed_difference_never_stops_a_pixel(golden):
    case = golden("dense_stop")
    assert_close(case.render(), case["full_image"], 2e-3)
    assert_close(case.render(mode=1), case["full_hits"], 0)


def test_max_n_hits_keeps_exactly_the_nearest(golden):
    case = golden("dense_max_hits")
    assert_close(case.render(), case["limit_image"], 2e-3)
    assert_close(case.render(mode=1), np.minimum(case["full_hits"], case["max_n_hits"]), 0)


def gradients_of_every_size(torch, device, channels, track):
    random = np.random.default_rng(0)
    arrays = (
        random.uniform(-1, 1, (150, 3)),
        random.random((150, channels)),
        np.geomspace(0.03, 1.2, 150),
        np.array([0.1, 0, -4, 0, 0.1, 0, 1, 0.8]),
        random.normal(size=(141, 200, channels)),
    )
    *leaves, incoming = (torch.tensor(a, dtype=torch.float32, device=device) for a in arrays)
    renderer = lk.torch.pulsar.Renderer(200, 141, 150, n_channels=channels, n_track=track)
    image = renderer.to(device)(*(leaf.requires_grad_() for leaf in leaves), 0.1, 8.0)
    return [host(gradient) for gradient in torch.autograd.grad(image, leaves, incoming)]


@pytest.mark.cuda
@pytest.mark.parametrize(("channels", "track"), [(3, 5), (22, 12)])
def test_the_devices_agree_on_spheres_larger_than_the_recorded_ones(torch, channels, track):
    found, expected = (
        gradients_of_every_size(torch, on, channels, track) for on in ("cuda", "cpu")
    )
    for gradient, truth in zip(found, expected, strict=True):
        # The devices round differently, which a rim's steep slope magnifies.
        assert np.linalg.norm(gradient - truth) < 5e-3 * np.linalg.norm(truth)


def build(device, **changes):
    options = {"width": 21, "height": 17, "max_num_balls": 3}
    return lk.torch.pulsar.Renderer(**options | changes).to(device)


@pytest.fixture
def scene(torch, device):
    """Red in front of green on the camera's axis, and blue behind the eye."""
    arrays = {
        "vert_pos": [[0, 0, 4], [0, 0, 7], [0, 0, -4]],
        "vert_col": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
        "vert_rad": [0.5, 2, 1],
        "cam_params": [0, 0, 0, 0, 0, 0, 1, 1],
    }
    tensors = {
        key: torch.tensor(value, dtype=torch.float32, device=device)
        for key, value in arrays.items()
    }
    return tensors | {"gamma": 0.1, "max_depth": 10.0}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_are_refused_and_the_compiler_is_right(torch, device, scene):
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    renderer = lk.torch.pulsar.Renderer(16, 16, 3).to(device)
    centers = scene.pop("vert_pos")

    def draw(centers):
        return renderer(centers, **scene)

    for record in make_fx(draw), partial(torch.jit.trace, draw):
        with pytest.raises(RuntimeError, match="cannot record it"):
            record(centers)
    compiled = torch.compile(draw, backend="aot_eager")
    for moved in centers, -centers:
        with FlopCounterMode(display=False):  # a dispatch mode that only watches
            expected = draw(moved)
        assert torch.equal(compiled(moved), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("width", 1),
        ("height", 1),
        ("max_num_balls", 0),
        ("max_num_balls", 2),
        ("n_track", 0),
        ("n_track", 129),
        ("background_normalized_depth", 0.0),
        ("background_normalized_depth", 1.0),
    ],
)
def test_a_bad_setting_is_named(device, scene, name, value):
    with pytest.raises(RuntimeError, match=name):
        build(device, **{name: value})(**scene)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("vert_pos", [[0, 0, 4], [0, math.nan, 7], [0, 0, -4]]),
        ("vert_pos", [[0, 0, 4], [0, 0, 7], [math.inf, 0, -4]]),
        ("vert_pos", [[0, 4], [0, 7], [0, -4]]),
        ("vert_col", [[1, 0], [0, 1], [0, 0]]),
        ("vert_rad", [0.5, 2]),
        ("vert_rad", [0.5, 5e-7, 1]),
        ("vert_rad", [0.5, 2, -1]),
        ("vert_rad", [[0.5, 2, 1]]),
        ("opacity", [1, -0.01, 1]),
        ("opacity", [1, 1, 1.01]),
        ("bg_col", [0, 0]),
        ("cam_params", [0, 0, 0, 0, 0, 0, 1, 1, 0]),
        ("cam_params", [0, 0, 0, 0, 0, 0, 0, 1]),
        ("cam_params", [math.nan, 0, 0, 0, 0, 0, 1, 1]),
        ("gamma", 9e-6),
        ("gamma", 1.01),
        ("min_depth", 0.5),  # before the sensor
        ("max_depth", 0.5),  # before the default min_depth
        ("percent_allowed_difference", -0.01),
        ("percent_allowed_difference", 1.0),
        ("max_n_hits", 0),
        ("mode", 2),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(torch, device, scene, name, value):
    if isinstance(value, list):
        value = torch.tensor(value, dtype=torch.float32, device=device)
    with pytest.raises(RuntimeError, match=name):
        build(device)(**scene | {name: value})


def test_the_depth_range_must_not_be_empty(device, scene):
    with pytest.raises(RuntimeError, match="max_depth"):
        build(device)(**scene, min_depth=10.0)


def test_an_orthographic_camera_has_no_focal_length(device, scene):
    with pytest.raises(RuntimeError, match="cam_params"):
        build(device, orthogonal_projection=True)(**scene)


def test_there_must_be_a_sphere(device, scene):
    with pytest.raises(RuntimeError, match="vert_pos"):
        build(device)(**scene | {key: scene[key][:0] for key in INPUTS[:3]})


@pytest.mark.parametrize("name", [*INPUTS, "bg_col"])
def test_tensors_must_be_float32_on_the_modules_device(torch, device, scene, name):
    scene |= {"opacity": torch.ones(3, device=device), "bg_col": torch.ones(3, device=device)}
    for wrong in (torch.float64, "meta" if device == "cpu" else "cpu"):
        with pytest.raises(RuntimeError, match=name):
            build(device)(**scene | {name: scene[name].to(wrong)})


def test_mode_1_counts_hits_and_has_no_info_or_gradient(device, scene):
    scene["vert_pos"].requires_grad_()
    hits, info = build(device)(**scene, mode=1, return_forward_info=True)
    assert hits.shape == (17, 21, 1)
    assert info is None
    assert hits[8, [0, 6, 10], 0].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="mode"):
        hits.sum().backward()


@pytest.mark.parametrize("gradients", ["pulsar", "true"])
def test_a_batch_equals_its_views(torch, device, scene, gradients):
    renderer = build(device, gradients=gradients)
    scene["opacity"] = torch.tensor([0.5, 0.8, 0.6], device=device)
    batch = {key: torch.stack([scene[key] + 0.03, scene[key] * 1.1 + 0.07]) for key in INPUTS}

    def run(tensors):
        leaves = {key: tensor.clone().requires_grad_() for key, tensor in tensors.items()}
        image, info = renderer(**scene | leaves, min_depth=2.0, return_forward_info=True)
        image.square().sum().backward()
        return host(image), ids_of(host(info)), *(host(leaf.grad) for leaf in leaves.values())

    together = run(batch)
    for view in range(2):
        alone = run({key: tensor[view] for key, tensor in batch.items()})
        for whole, part in zip(together, alone, strict=True):
            assert_close(whole[view], part, 1e-4 * np.abs(part).max())


def test_ids_and_depths_are_read_from_info(torch, device, scene):
    renderer = build(device, n_track=3)
    _, info = renderer(**scene, return_forward_info=True)
    ids = lk.torch.pulsar.Renderer.sphere_ids_from_result_info_nograd(info)
    assert (ids.dtype, ids.shape) == (torch.int32, (1, 17, 21, 3))
    assert ids[0, 8, [0, 6, 10]].tolist() == [[-1, -1, -1], [1, -1, -1], [0, 1, -1]]
    assert torch.equal(renderer.sphere_ids_from_result_info_nograd(info[None]), ids)
    depths = lk.torch.pulsar.Renderer.depth_map_from_result_info_nograd(info)
    assert depths.shape == (17, 21)
    assert depths[8, [0, 10]].tolist() == pytest.approx([-1, 3.5])


def test_the_only_state_is_the_device_tracker(torch, device):
    renderer = build(device)
    assert list(renderer.state_dict()) == ["device_tracker"]
    assert renderer.device_tracker.shape == (1,)
    assert renderer.device_tracker.device.type == device


def make_cameras(kind, **attributes):
    """A subclass of a class named like PyTorch3D's."""
    return type("Mine", (type(f"{kind}Cameras", (SimpleNamespace,), {}),), {})(**attributes)


class Rasterizer:
    def __init__(self, cameras, image_size=(18, 24), radius=0.2):
        self.cameras, self.device = cameras, None
        self.raster_settings = SimpleNamespace(image_size=image_size, radius=radius)

    def to(self, device):
        self.device = device
        return self


class Clouds:
    def __init__(self, points, features):
        self.points, self.features = points, features

    def points_list(self):
        return self.points

    def features_list(self):
        return self.features


def points_renderer(device, cameras, gradients="pulsar", **settings):
    rasterizer = Rasterizer(cameras, **settings)
    return lk.torch.pulsar.PulsarPointsRenderer(rasterizer, gradients=gradients).to(device)


def record_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    return calls


@pytest.mark.parametrize("kind", KINDS)
def test_points_are_drawn_as_pytorch3d_draws_them(golden, device, kind):
    case = golden("points_renderer")
    depths = {key: case.tensor(key).float()[None] for key in ("znear", "zfar")}
    if kind == "FoVPerspective":
        lens, keywords = {"fov": case.tensor(f"{kind}_fov")[None], "degrees": True, **depths}, {}
    elif kind == "FoVOrthographic":
        edge = case.tensor(f"{kind}_max_x")[None]
        lens, keywords = {"min_x": -edge, "max_x": edge, "min_y": -edge, "max_y": edge} | depths, {}
    else:
        lens = {
            "focal_length": case.tensor(f"{kind}_focal_length").expand(1, 2),
            "principal_point": case.tensor(f"{kind}_principal_point")[None],
        }
        keywords = depths
    cameras = make_cameras(kind, R=case.tensor("R"), T=case.tensor("T"), **lens)
    renderer = points_renderer(device, cameras, **case.numbers("image_size", "radius"))
    calls = record_calls(renderer.renderer)
    clouds = Clouds([case.tensor("points")], [case.tensor("features")])
    image = renderer(clouds, gamma=(case["gamma"].item(),), **keywords)
    [(_, _, radii, vectors)] = calls
    np.testing.assert_allclose(host(vectors[0]), case[f"{kind}_cam_params"], rtol=1e-5)
    np.testing.assert_allclose(host(radii[0]), case[f"{kind}_vert_rad"], rtol=1e-5)
    assert_close(image, case[f"{kind}_image"][None], 2e-3)
    assert_close(image, case[f"{kind}_stock_image"][None], 2e-2)


@pytest.fixture
def cameras(torch, device):
    """Makes cameras of any kind, 4 units from the origin."""

    def make(kind="FoVPerspective", **changes):
        values = {"R": [np.eye(3).tolist()], "T": [[0, 0, 4]]}
        if kind.startswith("FoV"):
            values |= {"znear": [1], "zfar": [8], "fov": [50], "degrees": True}
            values |= {"min_x": [-2], "max_x": [2], "min_y": [-2], "max_y": [2]}
        else:
            values |= {"focal_length": [[1, 1]], "principal_point": [[0, 0]]}
        for key, value in (values | changes).items():
            is_list = isinstance(value, list)
            values[key] = torch.tensor(value, device=device).float() if is_list else value
        return make_cameras(kind, **values)

    return make


@pytest.fixture
def clouds(torch, device):
    def make(*counts):
        random = torch.Generator().manual_seed(0)
        both = [torch.rand(2, count, 3, generator=random).to(device) for count in counts]
        return Clouds([2 * pair[0] - 1 for pair in both], [pair[1] for pair in both])

    return make


@pytest.mark.parametrize(
    ("counts", "gammas", "expected_calls"),
    [((9, 9), (0.1, 0.1), 1), ((9, 9), (0.1, 1e-5), 2), ((5, 9), (0.1, 0.1), 2)],
)
def test_each_cloud_has_its_own_settings(
    torch, device, cameras, clouds, counts, gammas, expected_calls
):
    both, shifts, angles = clouds(*counts), [[0, 0, 4], [0.5, 0, 3]], [50, 70]
    radii = torch.linspace(0.1, 0.4, 18, device=device).view(2, 9)
    renderer = points_renderer(device, cameras(T=shifts, fov=angles), radius=radii)
    calls = record_calls(renderer.renderer)
    images = renderer(both, gamma=gammas, opacity=1 - radii)
    assert images.shape == (2, 18, 24, 3)
    assert len(calls) == expected_calls
    for i, count in enumerate(counts):
        own = radii[i, :count]
        alone = points_renderer(device, cameras(T=[shifts[i]], fov=[angles[i]]), radius=own)
        cloud = Clouds([both.points[i]], [both.features[i]])
        assert_close(images[i], alone(cloud, gamma=gammas[i], opacity=1 - own)[0])


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("FoVPerspective", {"T": [[0.3, 0, 3]], "znear": [2], "zfar": [5]}),
        ("FoVPerspective", {"R": [[[0, 1, 0], [-1, 0, 0], [0, 0, 1]]]}),
        ("FoVPerspective", {"fov": [1.0], "degrees": False}),
        ("FoVOrthographic", {"min_x": [-1], "max_x": [1]}),
        ("Perspective", {"focal_length": [2]}),
        ("Perspective", {"focal_length": [[2]]}),
        ("Orthographic", {"principal_point": [[0.3, -0.3]]}),
    ],
    ids=str,
)
def test_keywords_override_the_cameras(device, cameras, clouds, kind, changes):
    options = {"gamma": [0.1]} | ({} if "FoV" in kind else {"znear": [1], "zfar": [8]})
    renderer, changed = points_renderer(device, cameras(kind)), cameras(kind, **changes)
    expected = points_renderer(device, changed)(clouds(9), **options)
    assert (renderer(clouds(9), **options) - expected).abs().max() > 0.1
    assert_close(renderer(clouds(9), **options, **changes), expected)
    assert_close(renderer(clouds(9), **options, cameras=changed), expected)


def test_the_field_of_view_may_be_in_radians(device, cameras, clouds):
    renderer = points_renderer(device, cameras())
    radians = renderer(clouds(9), gamma=0.1, fov=math.radians(50), degrees=False)
    assert_close(radians, renderer(clouds(9), gamma=0.1), 1e-4)


def test_x_is_left_y_is_up_and_the_background_black(torch, device, cameras):
    cloud = Clouds([torch.tensor([[1.0, 1, 0]], device=device)], [torch.ones(1, 3, device=device)])
    renderer = points_renderer(device, cameras())
    image, info = renderer(cloud, gamma=0.1, return_forward_info=True)
    assert image[0, :9, :12].sum().item() == pytest.approx(image.sum().item())
    assert image.max() > 0.9
    ids = renderer.renderer.sphere_ids_from_result_info_nograd(info)
    assert torch.equal(ids[..., 0] == 0, image[..., 0] > 0)
    assert_close(renderer(cloud, gamma=0.1, bg_col=cloud.features[0][0]), torch.ones_like(image))


def test_radius_world_takes_the_radius_as_it_is(device, cameras, clouds):
    renderer = points_renderer(device, cameras(), radius=0.25)
    calls = record_calls(renderer.renderer)
    renderer(clouds(3), gamma=0.1, radius_world=True)
    assert calls[0][2].tolist() == [[0.25] * 3]


def test_a_distant_near_plane_stays_beyond_the_sensor(device, cameras, clouds):
    renderer = points_renderer(device, cameras(T=[[0, 0, 400]], znear=[100], zfar=[800]))
    assert renderer(clouds(9), gamma=0.1).max() > 0.1


@pytest.mark.parametrize(
    ("kind", "lens"), list(zip(KINDS, ["fov", "max_x", *["focal_length"] * 2], strict=True))
)
def test_gradients_reach_the_cameras_and_the_cloud(torch, device, cameras, clouds, kind, lens):
    views, cloud, radius = cameras(kind), clouds(9), torch.full((9,), 0.4, device=device)
    leaves = [views.R, views.T, getattr(views, lens), radius, *cloud.points, *cloud.features]
    for leaf in leaves:
        leaf.requires_grad_()
    renderer = points_renderer(device, views, "true", radius=radius)
    renderer(cloud, gamma=0.1, znear=1, zfar=8).square().sum().backward()
    for leaf in leaves:
        assert 0 < leaf.grad.abs().max() < math.inf


def test_to_moves_the_rasterizer(torch, device, cameras):
    renderer = points_renderer(device, cameras())
    assert renderer.rasterizer.device.type == device
    assert renderer.to("meta") is renderer
    assert renderer.rasterizer.device == renderer.renderer.device_tracker.device
    assert renderer.rasterizer.device.type == "meta"


@pytest.mark.parametrize(
    ("kind", "keywords", "message"),
    [
        ("FoVPerspective", {"gamma": None}, "gamma is required"),
        ("FoVPerspective", {"gamma": [0.1] * 3}, r"gamma must be \[B\] with B=1 or B=2"),
        ("FoVPerspective", {"T": [[0, 4]]}, r"T must be \[B, 3\] .* got \[1, 2\]"),
        ("FoVPerspective", {"first_R_then_T": False}, "first_R_then_T cannot be given"),
        ("FoVPerspective", {"opacity": [1.0] * 5}, r"opacity must be .* \[5, 9\] points"),
        ("FoVOrthographic", {"min_x": -1}, "centred, min_x"),
        ("FoVOrthographic", {"max_y": 1}, "centred, min_y"),
        ("Perspective", {"zfar": 8}, "znear is required"),
        ("Orthographic", {"znear": 1}, "zfar is required"),
    ],
)
def test_a_bad_keyword_is_named(device, cameras, clouds, kind, keywords, message):
    with pytest.raises(ValueError, match=message):
        points_renderer(device, cameras(kind))(clouds(5, 9), **{"gamma": 0.1} | keywords)


def test_unusable_cameras_settings_and_clouds_are_refused(device, cameras, clouds):
    with pytest.raises(ValueError, match="cameras must be one of"):
        points_renderer(device, cameras("FishEye"))
    with pytest.raises(ValueError, match="image_size must be an int or"):
        points_renderer(device, cameras(), image_size=(8, 8, 3))
    renderer = points_renderer(device, cameras())
    with pytest.raises(ValueError, match="cameras must be perspective"):
        renderer(clouds(3), gamma=0.1, cameras=cameras("FoVOrthographic"))
    with pytest.raises(ValueError, match="in_ndc=False"):
        renderer(clouds(3), gamma=0.1, cameras=cameras("Perspective", in_ndc=lambda: False))
    with pytest.raises(ValueError, match="at least one cloud"):
        renderer(clouds(), gamma=0.1)
    with pytest.raises(ValueError, match="must have features"):
        renderer(Clouds(clouds(3).points, None), gamma=0.1)
    with pytest.raises(RuntimeError, match="point_clouds must be on"):
        renderer(Clouds([clouds(3).points[0].to("meta")], clouds(3).features), gamma=0.1)
    renderer.rasterizer.raster_settings.image_size = 32
    with pytest.raises(ValueError, match=r"image_size must be \(18, 24\)"):
        renderer(clouds(3), gamma=0.1)
