import tracemalloc
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import lightkiln as lk
from cards import Card
from clips import rendered
from lightkiln import previews
from lightkiln.bench.upscaler_cases import make_frame, placed
from lightkiln.scene import Points
from lightkiln.spheres import preview as cloud_preview
from lightkiln.tensors import to_numpy
from lightkiln.textures import Map, Material, rates
from lightkiln.textures.synthetic import brick_wall
from lightkiln.upscaler.display import tone_map
from lightkiln.upscaler.scenes import texture_atlas
from lightkiln.voxels import Background, Frame, Options

CAMERA = lk.Camera.look_at((0, -4, 0), (0, 0, 0), size=(40, 30))
CENTERS = np.float32([[-0.7, 0, 0], [0.7, 0.5, 0]])
RADII = np.float32([0.5, 0.6])
RED, BLUE, WHITE, MAGENTA = (1, 0, 0), (0, 0, 1), (1, 1, 1), (1, 0, 1)
COLORS = np.float32([RED, BLUE])
SIDES = ["from +x", "from −y", "from +z"]
MAPS = ["color", "normal", "occlusion", "roughness", "height"]
ROUNDING = 0.51 / 255
MARKUP = "\"><script>alert(1)</script> & <b onclick='x'>"
OWN_TAGS = {"div", "code", "pre", "figure", "figcaption", "img"}
OWN_ATTRIBUTES = {"style", "alt", "src", "width", "height"}


def shown(value):
    return Card(value._repr_html_())


def share(picture, color, tolerance=0.1):
    return (abs(picture[..., :3] - color).max(axis=2) < tolerance).mean()


@cache
def compressed():
    return lk.textures.compress(brick_wall(32), steps=60, mips=True, device="cpu")


def cloud_of(centers=CENTERS, radii=RADII, features=COLORS):
    background = (1.0,) * features.shape[1]
    return lk.spheres.Cloud(
        centers, radii, features, np.ones(len(radii)), 1e-4, *[None] * 2, background
    )


def ball_parts(side=16):
    """A ball that fills little of its box, red above its equator and blue below."""
    x, y, z = (np.indices((side,) * 3) + 0.5) / side * 2 - 1
    distance = np.sqrt((x - 0.4) ** 2 + y**2 + z**2)
    held = distance < 0.6  # with clear voxels around it, or its surface would blend with grey
    links = np.where(held, np.cumsum(held).reshape(held.shape) - 1, -1).astype(np.int32)
    density = 200 * (distance[held, None] < 0.4).astype(np.float32)
    colors = COLORS[(z[held] < 0).astype(int)]
    return links, density, (colors - 0.5) / np.float32(0.2821)


def assert_shows_ball(card, tolerance=0.1):
    assert list(card.pictures) == SIDES
    side, _, top = card.pictures.values()
    middle = len(side) // 2
    assert share(side[:middle], RED, tolerance) > 0.05
    assert share(side[middle:], BLUE, tolerance) > 0.05
    assert share(top, RED, tolerance) > 0.1
    assert all(share(rim[None], WHITE) == 1 for rim in (side[0], side[-1], side[:, 0], side[:, -1]))


@pytest.fixture(params=["lightkiln", "torch", "jax", "numpy or cupy"])
def convert(request, device, put):
    """Takes a NumPy array to a framework, on the device."""
    if request.param == "torch":
        torch = request.getfixturevalue("torch")
        return lambda values: torch.tensor(values, device=device)
    if request.param == "jax":
        jax = request.getfixturevalue("jax")
        return lambda values: jax.device_put(values, jax.devices(device)[0])
    if request.param == "lightkiln":
        return put
    return np.asarray if device == "cpu" else request.getfixturevalue("cupy").asarray


def test_reprs_are_one_short_line_of_facts(tmp_path):
    grid, clip = lk.voxels.Grid(*ball_parts()), rendered(1, 3)
    lk.upscaler.save_sequence(tmp_path / "shot", clip)
    folder = lk.upscaler.FrameFolder(tmp_path / "shot")
    comparison = compressed().compare(brick_wall(32))
    for value, fact in [
        (CAMERA, "40x30, at (0, -4, 0), facing (0, 1, 0), fx 42.89"),
        (replace(CAMERA, distortion=lk.Distortion(k1=0.1)), "distorted"),
        (replace(CAMERA, orthographic=True), "orthographic"),
        (Points(np.zeros((900, 3)), np.zeros((900, 3), np.uint8)), "positions float64 [900, 3]"),
        (brick_wall(32), "32x32, 9 channels of uint8: color, normal"),
        (compressed().model, "32x32, 9 channels"),
        (comparison, f"{comparison.psnr():.2f} dB, image uint8 [32, 32, 9]"),
        (replace(comparison, valid=(False,) * 9), "nothing measured"),
        (cloud_of(), "2 spheres of 3 features"),
        (lk.spheres.render(CENTERS, RADII, COLORS, CAMERA), "alpha float32 [30, 40], on cpu"),
        (grid.render(CAMERA), "color float32 [30, 40, 3]"),
        (grid.sample(CENTERS), "density float32 [2, 1]"),
        (lk.voxels.zero_gradients(grid), f"touched bool [{len(grid.sh)}]"),
        (lk.voxels.Gradients(), "empty"),
        (lk.voxels.density_volume(grid), "density float32 [16, 16, 16]"),
        (lk.voxels.extract_spheres(grid, level=50), "level 50"),
        (lk.voxels.Calibration((CAMERA,), np.array([[0.5, 1, 2]])), "gains from 0.5 to 2"),
        (clip, "3 frames, 48x32 to 96x64"),
        (folder[0], "depth float32 [32, 48]"),
        (texture_atlas(), "32 tiles"),
        (lk.upscaler.load_weights(), "parameters"),
        (lk.upscaler.embed(**make_frame((16, 16))), "tokens uint8"),
    ]:
        text = repr(value)
        assert text.startswith(f"<{type(value).__name__}")
        assert fact in text
        assert len(text) < 200
        assert "\n" not in text
    assert repr(folder).endswith("shot': 3 frames, 48x32 to 96x64>")


def test_a_material_shows_each_map_and_its_notes():
    material = replace(brick_wall(32), notes=("skipped preview.jpg",))
    card = shown(material)
    assert list(card.pictures) == MAPS
    np.testing.assert_array_equal(card.pictures["normal"][..., :3], material.texels[..., 3:6] / 255)
    np.testing.assert_array_equal(card.pictures["height"][..., 1], material.texels[..., 8] / 255)
    assert "skipped preview.jpg" in card.text


def test_a_large_picture_keeps_its_shape_and_its_place():
    color = np.zeros((300, 1200, 3), np.float32)
    color[:150, 900:] = RED
    picture = shown(lk.spheres.Rendering(color, None, None)).pictures["color"]
    assert picture.shape == (48, 192, 4)
    assert share(picture[:23, 145:], RED) == 1
    assert share(picture, RED) == pytest.approx(1 / 8, abs=0.01)


def test_light_is_tone_mapped():
    texels = np.geomspace(0.01, 100, 48, dtype=np.float32).reshape(4, 4, 3)
    card = shown(Material(texels, tuple("rgb"), (Map("color", 0, 3),), None, ()))
    picture = card.pictures["color, tone-mapped"]
    np.testing.assert_allclose(picture[..., :3], tone_map(texels), atol=ROUNDING)


def test_a_texture_shows_what_it_decodes_to(device):
    texture = compressed().to(device)
    pictures = shown(texture).pictures
    assert list(pictures) == MAPS
    expected = texture.decode().numpy()[..., :3] / 255
    np.testing.assert_allclose(pictures["color"][..., :3], expected, atol=1.01 / 255)


def test_a_comparison_shows_its_image_and_scores(device, convert):
    source = convert(brick_wall(32).texels)
    comparison = compressed().to(device).compare(source, valid=[True] * 8 + [False])
    card = shown(comparison)
    expected = to_numpy(comparison.image)[..., 3:6] / 255
    np.testing.assert_array_equal(card.pictures["image [3:6]"][..., :3], expected)
    assert card.text.endswith(f"{comparison.psnr([7]):.1f}, none")


def test_a_rendering_shows_color_depth_and_alpha(device, convert):
    image = lk.spheres.render(*map(convert, (CENTERS, RADII, COLORS)), CAMERA)
    card = shown(image)
    assert f"on {device}" in card.text
    color, depth, alpha = card.pictures.values()
    np.testing.assert_allclose(color[..., :3], to_numpy(image.color), atol=ROUNDING)
    np.testing.assert_allclose(alpha[..., 0], to_numpy(image.alpha), atol=ROUNDING)
    assert depth[15, 12, 0] > depth[15, 27, 0] > depth[0, 0, 0] == 0  # near, far and nothing


def test_a_batch_shows_some_views_and_rays_show_none(convert):
    batch = lk.spheres.render(*map(convert, (CENTERS, RADII, COLORS)), [CAMERA] * 8)
    assert list(shown(batch).pictures) == ["view 0", "view 2", "view 4", "view 6"]
    rays = lk.voxels.Grid(*map(convert, ball_parts())).render_rays(*map(convert, (CENTERS, COLORS)))
    assert shown(rays).text == repr(rays)


def test_features_are_stretched_and_what_is_not_finite_stands_out():
    color = np.linspace(-10, 30, 20, dtype=np.float32).reshape(2, 2, 5)
    color[0, 1, 0], color[1, 0, 1] = np.nan, np.inf
    pictures = shown(lk.spheres.Rendering(color, None, None)).pictures
    assert list(pictures) == ["color [0:3], -10 to 25.8", "color [3:5], -3.68 to 30"]
    first = next(iter(pictures.values()))[..., :3]
    assert tuple(first[0, 1]) == tuple(first[1, 0]) == MAGENTA
    assert (first[0, 0, 0], first[1, 1, 2]) == (0, 1)


def test_an_array_shows_itself_only_if_it_is_an_image(put):
    image = brick_wall(32).texels[..., :3]
    np.testing.assert_array_equal(shown(put(image)).pictures["values"][..., :3], image / 255)
    for shape in [(5,), (1000, 3), (0, 4), (4, 4, 0), (32, 32, 32), (2, 4, 4, 3)]:
        assert put(np.zeros(shape, np.float32))._repr_html_() is None
    assert put(np.zeros((4, 4), np.int32))._repr_html_() is None


@pytest.mark.cuda
def test_a_huge_array_stays_on_the_gpu(monkeypatch):
    image = lk.voxels.Grid(*ball_parts()).to("cuda").render(CAMERA)
    monkeypatch.setattr(previews, "_MOST_DOWNLOADED", 1000)
    assert "too large" in shown(image).text
    assert image.color._repr_html_() is None


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_cloud_is_framed_in_any_units(scale):
    pictures = shown(cloud_of((CENTERS + 50) * scale, RADII * scale)).pictures
    assert list(pictures) == SIDES
    left, right = np.hsplit(pictures["from −y"], 2)
    assert share(left, RED) > 0.1
    assert share(right, BLUE) > 0.1
    assert share(left[:, :1], WHITE) == share(right[:, -1:], WHITE) == 1


def test_a_stray_sphere_does_not_shrink_a_cloud():
    centers = np.random.default_rng(0).uniform(-1, 1, (1000, 3))
    centers[0] = 1e4
    pictures = shown(cloud_of(centers, np.full(1000, 0.1), np.tile(RED, (1000, 1)))).pictures
    assert share(pictures["from +x"], RED) > 0.2


def test_empty_and_degenerate_models_show_themselves():
    assert not shown(cloud_of(CENTERS[:0], RADII[:0], COLORS[:0])).pictures
    assert share(shown(cloud_of(CENTERS[:1], [0], COLORS[:1])).pictures["from +x"], WHITE) < 1
    for count in (1, 2, 7):
        assert len(shown(cloud_of(features=np.zeros((2, count)))).pictures) == 3
    links, density, sh = ball_parts()
    empty = lk.voxels.Grid(np.full_like(links, -1), density[:0], sh[:0])
    assert share(shown(empty).pictures["from +x"], WHITE) == 1
    assert not shown(lk.Scene([], [])).pictures


def test_a_grid_is_framed_around_its_subject(convert):
    assert_shows_ball(shown(lk.voxels.Grid(*map(convert, ball_parts()), center=(9, 0, -5))))


def test_a_captures_grid_is_seen_from_where_its_cameras_stood(device):
    frame = Frame((0, 0, 0), ((4, 0, 0), (0, 0, -4), (0, 4, 0)))
    green = np.tile(np.float32([-1.77, 1.77, -1.77, 1e3]), (8, 2, 1))
    behind = Background(np.arange(8, dtype=np.int32).reshape(4, 2), green, frame)
    pictures = shown(lk.voxels.Grid(*ball_parts(), background=behind).to(device)).pictures
    assert list(pictures) == ["from the front", "from the right", "from behind"]
    above, below = np.vsplit(pictures["from the front"], 2)
    assert min(share(above, RED), share(below, BLUE), share(above, (0, 1, 0))) > 0.01

    facing = lk.voxels.Grid(*ball_parts(), options=Options(ndc=(1, 2), ndc_frame=frame))
    picture = shown(facing.to(device)).pictures["from the front"]
    assert picture.shape[:2] == (previews.SIDE / 2, previews.SIDE)
    assert share(picture, BLUE) > 0.1


def test_a_mesh_shows_its_nearest_surface():
    pytest.importorskip("skimage")
    mesh = lk.voxels.extract_mesh(lk.voxels.Grid(*ball_parts()))
    assert f"{len(mesh.triangles):,} triangles" in repr(mesh)
    assert_shows_ball(shown(mesh), tolerance=0.4)  # it is shaded


def test_a_scene_shows_views_from_all_along_it():
    images = [np.full((30, 40, 4), 10 * at, np.uint8) for at in range(16)]
    card = shown(lk.Scene([CAMERA] * 16, images, is_test=[at == 14 for at in range(16)]))
    assert list(card.pictures) == ["0", "2", "4", "6", "8", "10", "12", "14 (test)"]
    np.testing.assert_array_equal(card.pictures["12"], images[12] / 255)
    assert card.text.endswith("40x30")


def test_a_sequence_shows_its_middle_frame_as_displayed(convert):
    clip = rendered(1, 3)
    pictures = shown(clip.with_planes(convert)).pictures
    assert [name.split(",")[0] for name in pictures] == ["color", "truth", "depth", "motion"]
    expected = tone_map(clip.truth[1], clip.exposure[1])
    np.testing.assert_allclose(pictures["truth"][..., :3], expected, atol=ROUNDING)


@pytest.mark.parametrize("planar", [False, True])
def test_an_embedding_shows_tokens_and_motion(put, planar):
    embedding = lk.upscaler.embed(**placed(make_frame((32, 16)), put), planar=planar)
    tokens, motion = shown(embedding).pictures.values()
    assert tokens.shape[:2] == embedding.tokens.shape[-3:-1]
    assert motion.shape[:2] == (16, 32)
    assert min(tokens[..., 0].std(), motion[..., 0].std()) > 0.02


def test_an_embedding_in_pytorch_looks_the_same(torch, device):
    frame = make_frame((32, 16))
    expected = shown(lk.upscaler.embed(**frame)).pictures
    frame["weights"] = lk.pixels.from_fp8(frame["weights"])
    tensors = placed(frame, lambda values: torch.tensor(values, device=device))
    tensors["weights"].requires_grad_()
    found = shown(lk.torch.upscaler.embed(**tensors)).pictures
    for picture, twin in zip(found.values(), expected.values(), strict=True):
        assert abs(picture - twin).mean() < 0.05  # a GPU may round the extreme token otherwise


def test_an_upscaler_and_a_camera_state_their_settings(device):
    upscale = lk.upscaler.Upscaler((48, 32), (96, 64), device=device, output_format="rgba8")
    assert "output_format='rgba8'" in repr(upscale)
    assert f"48x32 to 96x64, in {upscale.nbytes / 1e6:.1f} MB" in shown(upscale).text
    assert "k1=0.25" in shown(replace(CAMERA, distortion=lk.Distortion(k1=0.25))).text


def test_modules_and_tensors_that_learn_show_themselves(torch, device):
    module = lk.torch.VoxelGrid.from_grid(lk.voxels.Grid(*ball_parts()), device)
    assert_shows_ball(shown(module))
    with torch.no_grad():
        sharing = lk.voxels.Grid(module.links, module.density, module.sh)
    assert_shows_ball(shown(sharing))
    pose = torch.tensor(CAMERA.camera_to_world, device=device).float().requires_grad_()
    camera = replace(CAMERA, camera_to_world=pose)
    assert "pose float32 [4, 4]" in repr(camera)
    assert "-4." in shown(camera).text
    image = module(camera)
    assert image.color.requires_grad
    assert share(shown(image).pictures["color"], RED) > 0.01
    assert "n_channels=3" in repr(lk.torch.pulsar.Renderer(40, 30, 10))


def test_a_neural_texture_shows_itself_without_disturbing_training(torch, device, monkeypatch):
    module = lk.torch.NeuralTexture.from_texture(compressed().to(device), rounding="noise")
    state = torch.get_rng_state if device == "cpu" else torch.cuda.get_rng_state
    before = state()
    picture = shown(module).pictures["color"]
    assert torch.equal(state(), before)
    assert abs(picture - shown(compressed()).pictures["color"]).mean() < 0.01
    module.biases.data[0] = torch.nan
    assert "biases holds values that are not finite" in shown(module).text
    monkeypatch.setattr(lk.torch.textures, "_MOST_PREVIEWED", 10)
    assert "too large" in shown(module).text


def test_users_text_stays_text():
    maps = (Map(MARKUP, 0, 3, source=MARKUP),)
    material = Material(brick_wall(32).texels[..., :3].copy(), tuple("rgb"), maps, None, (MARKUP,))
    model = compressed().model
    for value in [
        material,
        lk.textures.Texture(replace(model, labels=replace(model.labels, maps=maps)), "cpu"),
        lk.Scene([CAMERA], [np.zeros((30, 40))], [MARKUP]),
        replace(rendered(1, 3), name=MARKUP),
        replace(lk.upscaler.load_weights(), origin=MARKUP),
    ]:
        card = shown(value)
        assert card.tags <= OWN_TAGS | OWN_ATTRIBUTES
        assert "<script>alert(1)</script> & <b" in card.text


def test_a_name_that_is_not_unicode_can_be_sent_to_a_notebook():
    name = b"caf\xe9.png".decode(errors="surrogateescape")  # as Python reads a Latin-1 file name
    maps = (Map(name, 0, 3),)
    material = Material(np.zeros((4, 4, 3), np.uint8), tuple("rgb"), maps, None, (name,))
    assert b"caf" in material._repr_html_().encode()
    assert b"caf" in repr(material).encode()


def huge(value, *shape):
    """It takes no memory until it is copied."""
    return np.broadcast_to(value, shape)


def huge_texture():
    small = lk.textures.compress(brick_wall(32), 1, steps=20, device="cpu").model
    layout = rates.plan((16384, 16384), 9, 1, None, None, False)
    latents = np.zeros(layout.code_bytes, np.uint8)
    return lk.textures.Texture(replace(small, layout=layout, latents=latents), "cpu")


def huge_mesh():
    corners, triangles = np.eye(3), huge(np.arange(3), 10**9, 3)
    return lk.voxels.Mesh(corners, triangles, corners, corners, 1.0)


def huge_scene():
    camera, image = CAMERA.resized((4000, 3000)), np.zeros((3000, 4000, 4), np.uint8)
    return lk.Scene([camera] * 200, [image] * 200)


def huge_rendering():
    plane = huge(np.float32(0.5), 16384, 16384)
    return lk.spheres.Rendering(huge(np.float32(0.5), 16384, 16384, 4096), plane, plane)


def huge_material():
    return replace(brick_wall(32), texels=huge(np.uint8(7), 16384, 16384, 9))


@pytest.mark.parametrize(
    "make", [huge_material, huge_texture, huge_rendering, huge_scene, huge_mesh]
)
def test_huge_things_cost_little_to_show(make):
    value = make()
    tracemalloc.start()
    try:
        html = value._repr_html_()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    pictures = Card(html).pictures.values()
    assert 0 < len(pictures) <= 8
    assert max(max(picture.shape) for picture in pictures) <= previews.SIDE
    assert peak < 100e6


@pytest.mark.parametrize(("radius", "most"), [(1e-3, 100_000), (10, 1000)])
def test_a_huge_cloud_is_thinned(monkeypatch, radius, most):
    counts = []

    def counting(cloud, *rest):
        counts.append(len(cloud.radii))
        return lk.spheres.draw(cloud, *rest)

    monkeypatch.setattr(cloud_preview, "draw", counting)
    centers = np.random.default_rng(0).random((300_000, 3))
    cloud = cloud_of(centers, huge(radius, len(centers)), huge(RED, len(centers), 3))
    assert share(shown(cloud).pictures["from +x"], RED) > 0.2
    assert max(counts) <= most


def test_showing_needs_only_the_base_dependencies(python):
    result = python(
        "-c",
        "import sys\n"
        "sys.modules |= dict.fromkeys(['IPython', 'PIL', 'matplotlib', 'skimage', 'torch'])\n"
        "from lightkiln.textures.synthetic import brick_wall\n"
        "print(brick_wall(32)._repr_html_())",
    )
    assert list(Card(result.stdout).pictures) == MAPS, result.stderr
