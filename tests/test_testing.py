"""`lightkiln.testing` passes what is right, and names what is wrong."""

from dataclasses import replace

import numpy as np
import pytest

import lightkiln as lk
from lightkiln import testing
from lightkiln.bench import sphere_accuracy, texture_cases, upscaler_frame_accuracy, voxel_cases
from lightkiln.testing import Expected, assert_close
from lightkiln.textures.synthetic import brick_wall
from voxel_scene import balls

SPHERES = sphere_accuracy.CASES[1]
DEPTHS = (sphere_accuracy.NEAR, sphere_accuracy.FAR)
GRIDS = [
    *(case for case in voxel_cases.CASES if case.name in ("plain", "ndc", "far-centre")),
    voxel_cases.BACKGROUND_CASES[1],
    voxel_cases.LENS_CASES[5],
]


def differs(name="the result"):
    return pytest.raises(AssertionError, match=f"^{name} differs from")


def test_the_devices_are_those_that_work(device):
    assert device in testing.devices()
    assert ("cuda" in testing.devices()) == (lk.backends().cuda == "ready")


def test_the_worst_value_is_named():
    expected = Expected(np.arange(6.0).reshape(2, 3), 0.1)
    found = np.float32([[0, 1.05, 2], [3, 4, 5.5]])
    with pytest.raises(AssertionError, match=r"0.5, and 0.1 is allowed.*\(1, 2\), is 5.5, not 5"):
        assert_close(found, expected)
    assert_close(found, expected, slack=6)
    assert_close(found, replace(expected, judged=np.array([True, False])))
    assert_close(found, replace(expected, tolerance=0.25, rms=True))


@pytest.mark.parametrize("rms", [False, True])
def test_what_is_not_finite_must_be_the_same(rms):
    expected = Expected(np.array([np.nan, np.inf, 1]), 0.1, rms)
    assert_close(expected.values, expected)
    for found in ([0, np.inf, 1], [np.nan, -np.inf, 1], [np.nan, np.inf, np.nan]):
        with differs():
            assert_close(np.array(found), expected)


def test_a_check_of_nothing_or_of_another_shape_fails():
    expected = Expected(np.zeros((2, 3)), 0.1)
    with pytest.raises(AssertionError, match=r"shape is \(3,\), not \(2, 3\)"):
        assert_close(np.zeros(3), expected)
    with pytest.raises(AssertionError, match="none can be judged"):
        assert_close(expected.values, replace(expected, judged=np.zeros(2, bool)))
    with pytest.raises(TypeError, match=r"must come from lightkiln\.testing"):
        assert_close(expected, expected.values)
    with pytest.raises(ValueError, match="slack"):
        assert_close(expected.values, expected, slack=np.nan)


@pytest.mark.parametrize("case", sphere_accuracy.CASES, ids=str)
def test_spheres(case, put):
    centers, radii, features, opacity, background = map(put, case.spheres())
    arguments = (centers, radii, features, case.camera(), case.gamma, *DEPTHS, opacity, background)
    expected = testing.render_spheres(*arguments, max_hits=case.max_hits)
    found = lk.spheres.render(*arguments, max_hits=case.max_hits)
    assert_close(found, expected)
    with differs("depth"):
        assert_close(found._replace(depth=found.depth.numpy() * 1.05), expected)


def test_the_hardest_spheres_are_still_judged(torch, device):
    arrays = SPHERES.spheres()[:3]
    centers, radii, features = (torch.tensor(x, device=device, requires_grad=True) for x in arrays)
    settings = (SPHERES.camera(), 1e-5, *DEPTHS, None, (0.5,) * features.shape[1])
    expected = testing.render_spheres(centers, radii, features, *settings, background_depth=0.1)

    def render(features):
        return lk.torch.spheres.render(centers, radii, features, *settings, background_depth=0.1)

    assert_close(render(features), expected)
    testing.assert_gradients_close(render(features), expected, features=features)
    with differs("color"):
        assert_close(render(1.01 * features), expected)
    with differs("the gradient of features"):
        testing.assert_gradients_close(render(1.02 * features), expected, features=features)
    with pytest.raises(AssertionError, match="raise gamma"):
        testing.assert_gradients_close(render(features), expected, centers=centers)


def test_a_background_may_be_numbers(put):
    centers, radii, features = map(put, SPHERES.spheres()[:3])
    arguments = (centers, radii, features, SPHERES.camera(), 0.05, *DEPTHS)
    background = tuple(np.linspace(0.2, 0.9, features.shape[1]))
    assert_close(
        lk.spheres.render(*arguments, background=background),
        testing.render_spheres(*arguments, background=background),
    )


def test_gradients_of_spheres(torch, device):
    names = ("centers", "radii", "features", "opacity", "background")
    leaves = [torch.tensor(each, device=device, requires_grad=True) for each in SPHERES.spheres()]
    inputs = dict(zip(names, leaves, strict=True))
    pose = torch.tensor(SPHERES.camera().camera_to_world, dtype=torch.float32, requires_grad=True)
    camera = replace(SPHERES.camera(), camera_to_world=pose)
    settings = {"camera": camera, "gamma": 0.05, "near": 0.5, "far": 7}
    expected = testing.render_spheres(**inputs, **settings)
    found = lk.torch.spheres.render(**inputs, **settings)
    testing.assert_gradients_close(found, expected, **inputs, camera_to_world=pose)

    cut_off = lk.torch.spheres.render(**inputs | {"radii": inputs["radii"].detach()}, **settings)
    assert_close(cut_off, expected)
    with differs("the gradient of radii"):
        testing.assert_gradients_close(cut_off, expected, **inputs)
    with pytest.raises(TypeError, match="no input colors, only centers"):
        testing.assert_gradients_close(found, expected, colors=leaves[2])
    with pytest.raises(TypeError, match="name the inputs"):
        testing.assert_gradients_close(found, expected)


@pytest.mark.parametrize("case", GRIDS, ids=str)
def test_grids(case, put):
    grid, camera, rays = case.grid(put), case.cameras()[0], [put(each) for each in case.rays()]
    assert_close(grid.render(camera), testing.render_grid(grid, camera))
    expected = testing.render_rays(grid, *rays, step_size=0.7)
    assert_close(grid.render_rays(*rays, step_size=0.7), expected)
    with differs("color"):
        assert_close(grid.render_rays(*rays), expected)
    with pytest.raises(TypeError, match="one Camera at a time"):
        testing.render_grid(grid, [camera])


def test_a_fitted_grid(device):
    grid, camera = lk.voxels.fit(balls(), 96, 60, device), balls().cameras[0]
    expected = testing.render_grid(grid, camera)
    assert expected.alpha.values[expected.alpha.judged].sum() > 50
    assert_close(grid.render(camera), expected)


def test_gradients_of_grids(torch, device, put):
    case = voxel_cases.SURROUNDED
    module = lk.torch.VoxelGrid.from_grid(case.grid(put), device)
    rays = [torch.tensor(each, device=device, requires_grad=True) for each in case.rays()]
    tables = {"density": module.density, "sh": module.sh, "background": module.background}
    expected = testing.render_rays(module.to_grid(), *rays)
    testing.assert_gradients_close(
        module.render_rays(*rays), expected, **tables, origins=rays[0], directions=rays[1]
    )
    camera = case.cameras()[0]
    expected = testing.render_grid(module.to_grid(), camera)
    testing.assert_gradients_close(module(camera), expected, **tables)


def trained(device, hdr):
    material = brick_wall(32)
    source = np.exp(8 * (material.texels[..., :3] / np.float32(255)) - 3) if hdr else material
    return lk.textures.compress(source, steps=100, mips=True, device=device)


@pytest.mark.filterwarnings("ignore:compress")
@pytest.mark.parametrize("kind", ["random", "trained", "hdr"])
def test_textures(device, kind):
    texture = lk.textures.Texture(texture_cases.CASES[2].model(), device)
    texture = texture if kind == "random" else trained(device, kind == "hdr")
    for dtype in (None, "uint16", "float16", "float32"):
        assert_close(texture.decode(0, dtype), testing.decode_texture(texture, 0, dtype))
    assert_close(texture.decode(linear=True), testing.decode_texture(texture, linear=True))
    with differs():
        assert_close(texture.decode().numpy()[::-1], testing.decode_texture(texture))

    uv = np.random.default_rng(0).uniform(-1, 2, (300, 2)).astype(np.float32)
    uv[:100] = np.rint(32 * uv[:100]) / 32
    for filter in ("nearest", "bilinear", "trilinear"):
        expected = testing.sample_texture(texture, uv, 0.3, filter=filter)
        assert_close(texture.sample(uv, 0.3, filter=filter), expected)
        with differs():
            assert_close(texture.sample(uv, 0.3, filter=filter, address="clamp"), expected)


def test_pixels(put):
    packed = put(np.random.default_rng(0).integers(0, 256, (9, 64), np.uint8))
    color = lk.pixels.decode(packed, "r11g11b10f")
    assert_close(color, testing.decode_pixels(packed, "r11g11b10f"))
    assert_close(lk.pixels.encode(color, "rgba8"), testing.encode_pixels(color, "rgba8"))
    with differs():
        assert_close(lk.pixels.encode(color, "bgra8"), testing.encode_pixels(color, "rgba8"))
    with pytest.raises(ValueError, match="format must be one of"):
        testing.encode_pixels(color, "jpeg")


def test_the_upscaler(device, put):
    case = upscaler_frame_accuracy.CASES["2x"]
    frames = [
        frame | {plane: put(frame[plane]) for plane in ("color", "depth", "motion")}
        for frame in case.frames()[:3]
    ]
    expected = testing.upscale_frames(frames, case.output_size)
    upscale = lk.upscaler.Upscaler(case.render_size, case.output_size, device=device)
    for frame, each in zip(frames, expected, strict=True):
        assert_close(upscale(**frame), each)
        assert each.judged.mean() > 0.95
    with differs():
        assert_close(upscale(**frames[-1] | {"reset": True}), expected[-1])


def test_gradcheck_passes_a_loss_on_a_module_and_leaves_it_alone(torch, device, put):
    case = replace(voxel_cases.PLAIN, density=(0.5, 4))
    module = lk.torch.VoxelGrid.from_grid(case.grid(put), device)
    before = module.sh.detach().clone()

    def loss(*_):
        seen = module(case.cameras()[0])
        return seen.color.square().mean() + seen.depth.mean()

    testing.gradcheck(loss, module.density, module.sh)
    assert torch.equal(module.sh, before)
    assert module.sh.grad is None


@pytest.mark.parametrize("mistake", ["scaled", "partly", "cut", "nan"])
def test_gradcheck_finds_a_wrong_gradient(torch, mistake):
    first, second = (torch.linspace(1, 2, 5000).requires_grad_() for _ in range(2))

    def function(a, scale, b):
        slope = {"scaled": 1.05, "partly": b < 1.9, "cut": 0, "nan": torch.nan}[mistake]
        b = b.clone()
        if b.requires_grad:
            b.register_hook(lambda gradient: gradient * slope)
        return (a * b).sin(), None, scale * b

    testing.gradcheck(function, first, 2, second.detach())
    with differs("the gradient of input 2"):
        testing.gradcheck(function, first, 2, second)
    with pytest.raises(ValueError, match="no input requires"):
        testing.gradcheck(function, first.detach(), 2, second.detach())
