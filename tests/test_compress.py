"""Training, from texels to a texture."""

from dataclasses import replace

import numpy as np
import pytest

from lightkiln import _native
from lightkiln.textures import Recipe, compress, layout, load_material, quantization
from lightkiln.textures.synthetic import brick_wall
from lightkiln.textures.training import Trainer

WALL = brick_wall(64)


def errors(texture, texels):
    return np.square(texture.decode().numpy() / 255 - texels / 255)


def psnr(texture, texels=WALL.texels):
    return -10 * np.log10(errors(texture, texels).mean())


def same_model(a, b):
    return all(map(np.array_equal, a.model.tensors().values(), b.model.tensors().values()))


def test_quality_rises_with_steps_and_bits(device):
    short, long, lean, rich = (
        psnr(compress(WALL, bits, steps, device=device))
        for bits, steps in [(5, 60), (5, 600), (1, 600), (10, 600)]
    )
    assert short + 3 < long
    assert lean + 3 < long < rich - 2
    assert long > 35


@pytest.mark.parametrize(
    ("channels", "bits", "features"),
    [(9, 2.5, (14, 12, 2)), (9, 5, (16, 16)), (3, 1.5, (8, 8, 2)), (3, 2.5, (8, 8))],
)
def test_latents_are_narrow_where_channels_have_few_bits(channels, bits, features):
    texture = compress(WALL.texels[..., :channels], bits, 1, device="cpu")
    assert texture.model.features == features
    assert 8 * texture.model.latents.nbytes == bits * 64 * 64


@pytest.mark.cuda
def test_narrow_latents_beat_wide_ones_at_a_low_rate():
    wall = brick_wall(512)
    narrow, wide = (
        psnr(compress(wall, steps=4000, features=features, device="cuda"), wall.texels)
        for features in ((14, 12, 2), (8, 8))
    )
    assert narrow > wide + 0.3


def test_eight_bit_weights_cost_little(device):
    scores = {}
    for weights, dtype in quantization.WEIGHT_DTYPES.items():
        texture = compress(WALL, steps=600, weights=weights, device=device)
        assert texture.model.weights.dtype == dtype
        scores[weights] = psnr(texture)
    assert scores["int8"] > scores["float16"] - 0.3
    assert scores["fp8"] > scores["float16"] - 1.5


def test_rounded_weights_stay_rounded(device, monkeypatch):
    trained = []
    tensors = Trainer.tensors
    monkeypatch.setattr(Trainer, "tensors", lambda self: trained.append(self) or tensors(self))
    model = compress(WALL, steps=200, device=device).model
    weights = layout.split_parameters(trained[0].parameters.numpy())[0]
    np.testing.assert_allclose(
        quantization.real_weights(model.weights, model.weight_scales), weights, atol=1e-6
    )


def test_a_seed_repeats_bit_for_bit(device):
    texels = brick_wall(192).texels
    first, again, other = (
        compress(texels, steps=40, seed=seed, device=device) for seed in (7, 7, 8)
    )
    assert same_model(first, again)
    assert not same_model(first, other)


def test_the_number_of_threads_does_not_change_the_result():
    level, _, threads = _native.cpu_state()
    results = []
    try:
        for count in (1, 5):
            _native.configure_cpu(level, count)
            results.append(compress(WALL, steps=40, device="cpu"))
    finally:
        _native.configure_cpu(level, threads)
    assert same_model(*results)


@pytest.mark.cuda
def test_both_devices_reach_the_same_quality():
    on_cpu, on_gpu = (psnr(compress(WALL, steps=1000, device=name)) for name in ("cpu", "cuda"))
    assert on_gpu == pytest.approx(on_cpu, abs=0.4)  # as far as two seeds are apart


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 16), (5, 3, 2), (2, 70, 3)])
def test_tiny_images_are_fitted_closely(shape, device):
    texels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert errors(compress(texels, steps=500, device=device), texels).mean() < 1e-3


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_shortest_runs_give_a_texture(steps, device):
    assert psnr(compress(WALL, steps=steps, device=device)) > 10


@pytest.mark.parametrize(
    ("dtype", "peak"), [("uint16", 65535), ("float16", 1), ("float32", 1e-4), ("float32", -3e4)]
)
def test_every_dtype_and_range_trains_alike(dtype, peak, device):
    texels = (WALL.texels / 255 * peak).astype(dtype)
    decoded = compress(texels, steps=300, device=device).decode().numpy()
    assert decoded.dtype == dtype
    found = -10 * np.log10(np.square((decoded.astype(float) - texels) / peak).mean())
    assert found == pytest.approx(psnr(compress(WALL, steps=300, device=device)), abs=0.7)


def test_constant_channels_decode_exactly(device):
    texels = WALL.texels.copy()
    texels[..., [0, 4, 8]] = 0, 77, 255
    decoded = compress(texels, steps=20, device=device).decode().numpy()
    np.testing.assert_array_equal(decoded[..., [0, 4, 8]], texels[..., [0, 4, 8]])
    flat = np.full((9, 9, 2), 0.3, np.float32)
    np.testing.assert_array_equal(compress(flat, steps=20, device=device).decode().numpy(), flat)


def test_channel_weights_move_the_error(device):
    def per_channel(weights):
        texture = compress(WALL, 2, 400, channel_weights=weights, device=device)
        return errors(texture, WALL.texels).mean(axis=(0, 1))

    plain, named = per_channel(None), per_channel({"normal.z": 1, "normal": 0, "roughness": 30})
    assert named[7] < plain[7] / 2
    assert named[3] > plain[3] * 10
    np.testing.assert_array_equal(named, per_channel([1, 1, 1, 0, 0, 1, 1, 30, 1]))


def test_masked_texels_are_kept_unless_ignored(device):
    random = np.random.default_rng(0)
    shown = np.broadcast_to(np.arange(64) // 2 % 2 == 0, (64, 64))
    color = np.where(shown[..., None], WALL.texels[..., :3], random.integers(0, 256, (64, 64, 3)))
    texels = np.dstack([color, 255 * shown]).astype(np.uint8)
    kept, ignored = (
        errors(compress(texels, 2, 400, alpha_channel=3, ignore_masked=flag, device=device), texels)
        for flag in (False, True)
    )
    assert ignored[shown].mean() < kept[shown].mean() / 2
    assert kept[~shown].mean() < ignored[~shown].mean()


def test_a_map_in_large_units_does_not_starve_the_others(device):
    def color_error(height_unit):
        texels = (WALL.texels / 255 * ([1] * 8 + [height_unit])).astype(np.float32)
        return (
            compress(replace(WALL, texels=texels), steps=300, device=device)
            .compare(texels)
            .mse[:3]
            .mean()
        )

    assert color_error(100) < 2 * color_error(1)


def test_too_few_steps_for_the_size_are_pointed_out():
    with pytest.warns(UserWarning, match="once in 4 steps; take at least 80"):
        compress(WALL, steps=10, recipe=Recipe(step_tiles=16), device="cpu")


def test_strided_texels_train_as_contiguous_ones(device):
    planar = np.ascontiguousarray(WALL.texels[::-1].transpose(2, 0, 1)).transpose(1, 2, 0)[::-1]
    assert same_model(
        *(compress(texels, steps=20, device=device) for texels in (planar, WALL.texels))
    )


def test_progress_tracks_the_quality(device):
    reports = []
    texture = compress(WALL, steps=600, progress=reports.append, device=device)
    steps = [report.step for report in reports]
    assert steps == sorted(set(steps))
    assert steps[-1] == reports[-1].steps == 600
    assert reports[0].psnr < reports[-1].psnr == pytest.approx(psnr(texture), abs=0.5)
    assert reports[-1].skipped_steps == 0


def test_steps_that_overflow_are_skipped_and_counted(device):
    with pytest.warns(RuntimeWarning, match=r"skipped \d+ of 100 steps"):
        texture = compress(WALL, steps=100, recipe=Recipe(network_rate=1e12), device=device)
    assert all(np.isfinite(tensor).all() for tensor in texture.model.tensors().values())


def test_a_diverged_network_recovers(device, monkeypatch):
    advance = Trainer.advance

    def blow_up_once(self, end):
        if self.step == 120:  # a stage begins here
            self.parameters = self._upload(self.parameters.numpy() * 1e20)
        advance(self, end)

    monkeypatch.setattr(Trainer, "advance", blow_up_once)
    with pytest.warns(RuntimeWarning, match="skipped 60 of 600 steps"):
        assert psnr(compress(WALL, steps=600, device=device)) > 32


@pytest.mark.parametrize("bits", [0.625, 1, 2.5, 3.3, 5, 7.9, 13, 13.5, 16.1, 20])
def test_the_rate_is_the_highest_that_fits(bits):
    texture = compress(WALL, bits, 1, device="cpu")
    latent_bits = 8 * texture.model.latents.nbytes
    assert bits - 1 / 8 < latent_bits / 64**2 == texture.bits_per_texel <= bits


@pytest.mark.parametrize(("cell", "features", "rate"), [(None, (6, 2), 1.625), (2, (30, 4), 31)])
def test_latent_shapes_can_be_given(cell, features, rate, device):
    texture = compress(WALL, steps=200, features=features, cell=cell, device=device)
    assert texture.bits_per_texel == 8 * texture.model.latents.nbytes / 64**2 == rate
    assert psnr(texture) > 24 + rate / 2


@pytest.mark.parametrize(
    ("material", "options", "message"),
    [
        (np.zeros((4, 4, 17), np.uint8), {}, "1 to 16 channels, got 17"),
        (np.zeros((1, 16385, 1), np.uint8), {}, "from 1 to 16384"),
        (np.zeros((0, 4, 3), np.uint8), {}, "from 1 to 16384"),
        (np.zeros((4, 4), np.uint8), {}, r"material must be \[H, W, C\]"),
        (np.zeros((4, 4, 3)), {}, "material must be uint8, .* got float64"),
        (np.ma.zeros((4, 4, 3), np.uint8), {}, "material is a masked array"),
        (WALL, {"bits_per_texel": 0.5}, "bits_per_texel must be from 0.625 to 20"),
        (WALL, {"bits_per_texel": np.nan}, "bits_per_texel must be"),
        (WALL, {"features": (7, 8)}, "features must be two even numbers"),
        (WALL, {"cell": 3}, "cell must be 2 or 4"),
        (WALL, {"cell": 2, "bits_per_texel": 1}, "a cell of 2 takes at least 2.5 bits"),
        (WALL, {"hdr": True}, "hdr needs float texels"),
        (WALL, {"psnr": np.nan}, "psnr must be from 1 to 200"),
        (WALL, {"psnr": 40, "features": (8, 8)}, "takes no features"),
        (WALL, {"psnr": 40, "max_bits_per_texel": 0.1}, "max_bits_per_texel must be"),
        (WALL, {"mips": [WALL.texels]}, r"mip 1 must be uint8 \[32, 32, C\]"),
        (WALL, {"mips": [WALL.texels[:32, :32, :3]]}, r"mip 1 must be \[h, w, 9\]"),
        (WALL, {"mips": [None] * 6 + [WALL.texels[:1, :1]]}, "64x64 texels have no mip 7"),
        (WALL, {"steps": 0}, "steps must be an integer"),
        (WALL, {"steps": 1e3}, "steps must be an integer"),
        (WALL, {"seed": -1}, "seed must be an integer"),
        (WALL, {"weights": "int4"}, "weights must be"),
        (WALL, {"channel_weights": [1, 2]}, "channel_weights must be 9"),
        (WALL, {"channel_weights": [0] * 9}, "not all 0"),
        (WALL, {"channel_weights": {"albedo": 2}}, "names 'albedo'; the names are color, "),
        (WALL, {"alpha_channel": 9}, "alpha_channel must be"),
        (WALL, {"ignore_masked": True}, "ignore_masked needs"),
    ],
)
def test_bad_input_is_refused_before_training(material, options, message, device):
    with pytest.raises(ValueError, match=message):
        compress(material, device=device, progress=pytest.fail, **options)


def test_bad_recipes_are_refused():
    with pytest.raises(ValueError, match="latent_betas must be"):
        Recipe(latent_betas=(0.9, 1))


@pytest.mark.cuda
def test_a_real_material_beats_the_original(shared_data):
    material = load_material(shared_data / "data/materials/FlightHelmet")
    texture = compress(material, device="cuda")
    assert psnr(texture, material.texels) >= 40.76
    assert texture.nbytes <= 2_642_484
