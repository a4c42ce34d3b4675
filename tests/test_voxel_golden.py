"""The voxel kernels against outputs of svox2, at the tolerances that come with them."""

import numpy as np
import pytest

import lightkiln as lk
from lightkiln.bench.results import relative_error
from lightkiln.devices import device_number
from lightkiln.tensors import upload

voxels = lk.voxels


class Case:
    """One file's arrays by name. `put` gives one on the device."""

    def __init__(self, path, device):
        self.arrays = dict(np.load(path, allow_pickle=False))
        self.device = device_number(device)

    def __getitem__(self, name):
        value = self.arrays[name]
        return value.item() if value.ndim == 0 else value

    def get(self, name):
        return self[name] if name in self.arrays else None

    def put(self, name):
        return upload(self[name], self.device) if name in self.arrays else None

    def grid(self, options=None):
        box = [self[name] for name in ("center", "radius") if name in self.arrays]
        tensors = map(self.put, ("links", "density", "sh"))
        return voxels.Grid(*tensors, *box, options=options, background=self.background())

    def background(self):
        if "background_links" not in self.arrays:
            return None
        return voxels.Background(self.put("background_links"), self.put("background_data"))

    def cameras(self):
        poses = self["c2w"].reshape(-1, 3, 4)
        return [lk.Camera(pose, *self["intrinsics"], *self["size"].tolist()) for pose in poses]

    def ndc(self):
        return tuple(self["ndc"]) if self["ndc"][0] > 0 else None

    def assert_close(self, result, name, tolerance=1e-4):
        np.testing.assert_allclose(result.numpy(), self[name], rtol=0, atol=tolerance)

    def assert_relative(self, result, name, tolerance):
        assert relative_error(result.numpy(), self[name]) <= tolerance


@pytest.fixture
def golden(shared_data, device):
    return lambda name: Case(shared_data / "golden" / "voxels" / f"{name}.npz", device)


@pytest.mark.parametrize("number", range(4))
def test_dilate(golden, number):
    case = golden(f"dilate_{number}")
    once = voxels.dilate(case.put("mask"))
    np.testing.assert_array_equal(once.numpy(), case["out"], strict=True)
    np.testing.assert_array_equal(voxels.dilate(once).numpy(), case["out2"])


@pytest.mark.parametrize("number", range(6))
@pytest.mark.parametrize(
    ("function", "name"), [(voxels.skip_codes, "out"), (voxels.distance_codes, "out_linf")]
)
def test_codes(golden, number, function, name):
    case = golden(f"skip_{number}")
    links = case.put("links")
    np.testing.assert_array_equal(function(links).numpy(), case[name])
    np.testing.assert_array_equal(function(links, out=links).numpy(), case[name])


@pytest.mark.parametrize("number", range(4))
def test_max_weights(golden, number):
    case = golden(f"weight_{number}")
    weights = voxels.max_weights(
        *(case.put("density"), case.cameras(), case["center"], case["radius"]),
        step_size=case["step_size"],
        stop_threshold=case["stop_thresh"],
        last_sample_opaque=case["last_sample_opaque"],
        ndc=case.ndc(),
    )
    case.assert_close(weights, "out")


def test_sample(golden):
    case = golden("sample_0")
    grid, points = case.grid(), case.put("points")
    density, sh = grid.sample(points)
    case.assert_close(density, "out_density")
    case.assert_close(sh, "out_sh")
    gradients = voxels.sample_backward(
        grid, points, density=case.put("grad_out_density"), sh=case.put("grad_out_sh")
    )
    case.assert_relative(gradients.density, "grad_density", 1e-4)
    case.assert_relative(gradients.sh, "grad_sh", 1e-4)


@pytest.mark.parametrize("number", range(6))
def test_render(golden, number):
    case = golden(f"render_{number}")
    names = ("step_size", "sigma_thresh", "stop_thresh", "near_clip", "background_brightness")
    options = voxels.Options(*map(case.get, names), case["last_sample_opaque"], case.ndc())
    grid, rays = case.grid(options), (case.put("origins"), case.put("dirs"))
    rendering = grid.render_rays(*rays)
    case.assert_close(rendering.color, "rgb")
    case.assert_close(rendering.depth, "depth")
    case.assert_close(grid.render(*case.cameras()).color, "image")

    gradients = voxels.render_rays_backward(
        *(grid, *rays, rendering),
        voxels.Rendering(case.put("grad_rgb"), None, None),
        target=case.put("target"),
        beta=case.get("lambda_beta") or 0,
        sparsity=case.get("lambda_sparsity") or 0,
    )
    case.assert_relative(gradients.sh, "grad_sh", 1e-3)
    if number != 1:  # where svox2's is noise
        case.assert_relative(gradients.density, "grad_density", 1e-3)
    if number == 4:
        case.assert_relative(gradients.background, "grad_background", 1e-3)
    if number in (3, 4):
        np.testing.assert_array_equal(gradients.touched.numpy(), case["touched"])


@pytest.mark.parametrize("number", range(2))
@pytest.mark.parametrize("part", ["density", "sh"])
def test_total_variation(golden, number, part):
    case = golden(f"tv_{number}")
    weight = {f"{part}_weight": case["scale"]}
    gradients = voxels.total_variation_backward(case.grid(), case.put("cells"), **weight)
    case.assert_relative(getattr(gradients, part), f"grad_{part}", 1e-5)
    np.testing.assert_array_equal(gradients.touched.numpy(), case[f"touched_{part}"])


def test_background_variation(golden):
    case, tensors = golden("tvbg_0"), map(golden("tv_0").put, ("links", "density", "sh"))
    gradients = voxels.background_variation_backward(
        voxels.Grid(*tensors, background=case.background()),
        case.put("cells"),
        color_weight=case["scale_color"],
        density_weight=case["scale_density"],
    )
    case.assert_relative(gradients.background, "grad_background", 1e-5)


def test_rmsprop(golden):
    case = golden("rmsprop_0")
    state = {name: case.put(name) for name in ("data", "rms", "grad")}
    voxels.rmsprop(
        *state.values(),
        case.put("touched"),
        rate=case["lr"],
        decay=case["beta"],
        epsilon=case["eps"],
    )
    for name, result in state.items():
        case.assert_relative(result, f"out_{name}", 1e-5)


@pytest.mark.parametrize("number", range(3))
def test_resample(golden, number):
    case = golden(f"resample_{number}")
    by_weight = "c2w" in case.arrays
    grid = voxels.resample(
        case.grid(),
        case["out_links"].shape,
        threshold=case["weight_thresh" if by_weight else "sigma_thresh"],
        cameras=case.cameras() if by_weight else None,
        dilations=case["dilate"],
        max_voxels=case["max_elements"] or None,
    )
    np.testing.assert_array_equal(grid.links.numpy(), case["out_links"])
    case.assert_close(grid.density, "out_density")
    case.assert_close(grid.sh, "out_sh")


@pytest.mark.parametrize("number", range(2))
@pytest.mark.parametrize("name", ["out_plain", "out_eac"])
def test_cubemap(golden, number, name):
    case = golden(f"cubemap_{number}")
    faces, directions = case.put("cubemap"), case.put("dirs")
    case.assert_close(voxels.sample_cubemap(faces, directions, equiangular=name == "out_eac"), name)


def test_svox2_checkpoint(golden, shared_data, device):
    case = golden("lego_64_views")
    grid = voxels.load(shared_data / "golden" / "voxels" / "lego_64.npz", device)
    case.assert_close(grid.render(case.cameras()).color, "images", 2e-4)
