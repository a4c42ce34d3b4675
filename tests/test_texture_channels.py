"""What channels hold: HDR values, values out of range, and masks."""

from dataclasses import replace

import numpy as np
import pytest

from lightkiln.textures import Map, Material, compress, generate_mips, load, load_material
from lightkiln.textures.synthetic import brick_wall

WALL = brick_wall(64)
LIGHT = (2.0 ** (WALL.texels[..., :3] / 255 * 6 + np.linspace(-9, 8, 64)[:, None])).astype("f")


def stops(texture, level=0, source=LIGHT):
    """The RMS error of the logarithm."""
    decoded = texture.decode(level).numpy().astype(float).clip(0)
    return np.sqrt(np.mean(np.log2((decoded + 0.1) / (source + 0.1)) ** 2))


def cut_out(dtype=np.uint8):
    """Colour, and as alpha a lattice of wires with soft edges."""
    y, x = np.mgrid[:64, :64]
    alpha = np.clip(4 * np.sin(x / 3 + np.sin(y / 5)) * np.cos(y / 2.3) + 0.3, 0, 1)
    texels = np.dstack([WALL.texels[..., :3] / 255, alpha])
    white = np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else None
    return (np.rint(texels * white) if white else texels).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_hdr_keeps_its_relative_accuracy_from_dark_to_bright(dtype, device, tmp_path):
    source = LIGHT.astype(dtype)
    compress(source, steps=500, mips=True, device=device).save(tmp_path / "sky.lkt")
    np.testing.assert_array_equal(source, LIGHT.astype(dtype))
    texture = load(tmp_path / "sky.lkt", device)
    assert (texture.hdr, texture.dtype) == ((True,) * 3, dtype)
    assert stops(texture) < 0.08
    assert stops(texture, 1, LIGHT.reshape(32, 2, 32, 2, 3).mean(axis=(1, 3))) < 0.08
    assert stops(compress(source, steps=500, hdr=False, device=device)) > 1


def test_hdr_is_measured_on_squashed_values(device):
    texture = compress(LIGHT, steps=100, device=device)
    result = texture.compare(LIGHT)
    error = result.image / (1 + abs(result.image)) - LIGHT / (1 + LIGHT)
    np.testing.assert_allclose(result.mse, np.mean(error**2, axis=(0, 1)), rtol=1e-3)


def test_a_tensor_on_the_device_is_not_written(device, torch):
    source = torch.tensor(LIGHT, device=device)
    compress(source, steps=2, device=device)
    np.testing.assert_array_equal(source.cpu(), LIGHT)


def test_only_light_and_spiky_maps_count_as_hdr():
    texels = (WALL.texels / 255 * [3, 3, 0, 1, 1, 1, 1, 1, 100]).astype(np.float32)
    texels[5, 5, 7] = 900
    maps = (replace(WALL.maps[0], srgb=False), *WALL.maps[1:])
    texture = compress(replace(WALL, texels=texels, maps=maps), steps=1, device="cpu")
    assert np.flatnonzero(texture.hdr).tolist() == [0, 1, 7]


@pytest.mark.parametrize("mips", [False, True])
def test_values_out_of_range_are_clamped_and_counted(mips, device):
    source = LIGHT.copy()
    source[0, :5, 0] = np.nan, np.inf, -np.inf, 1e5, 65504
    with pytest.warns(UserWarning, match="clamped 4 values"):
        texture = compress(source, steps=100, mips=mips, device=device)
    assert np.isnan(source[0, 0, 0])
    source[0, :4, 0] = 0, 65504, -65504, 65504
    clean = compress(source, steps=100, mips=mips, device=device)
    np.testing.assert_array_equal(texture.decode().numpy(), clean.decode().numpy())


def test_a_target_takes_an_hdr_tensor_from_the_host(torch, device):
    source = np.ascontiguousarray(LIGHT[:32, 32:], np.float32)
    options = {"steps": 150, "psnr": 30, "device": device}
    found, expected = compress(torch.tensor(source), **options), compress(source, **options)
    assert any(found.hdr)
    np.testing.assert_array_equal(found.to("cpu").model.latents, expected.to("cpu").model.latents)


def test_a_target_is_judged_on_clamped_values_beside_an_hdr_map():
    clean = np.dstack([LIGHT, WALL.texels[..., 3:6] / 255]).astype(np.float32)[:32, 32:]
    clean[0, 0, 3] = 0
    source, options = clean.copy(), {"steps": 150, "psnr": 30, "device": "cpu"}
    source[0, 0, 3] = np.nan
    with pytest.warns(UserWarning, match="clamped 1 values"):
        texture = compress(source, **options)
    assert texture.hdr == (True,) * 3 + (False,) * 3
    np.testing.assert_array_equal(texture.model.latents, compress(clean, **options).model.latents)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float16, np.float32])
@pytest.mark.parametrize("ignore_masked", [False, True])
def test_a_masks_0_and_1_are_exact_on_every_level_and_device(dtype, ignore_masked, device):
    texels = cut_out(dtype)
    options = {"alpha_channel": 3, "ignore_masked": ignore_masked, "device": device}
    texture = compress(texels, 4, 400, mips=True, **options)
    assert texture.compare(texels).psnr([3]) > 28
    levels = [texels, *generate_mips(texels)]
    assert np.isin(levels[1][..., 3], (0, texels.max())).mean() > 0.3
    for decoder in (texture, texture.to("cpu")):
        for level, source in enumerate(levels):
            extreme = np.isin(source[..., 3], (0, texels.max()))
            found = decoder.decode(level).numpy()
            np.testing.assert_array_equal(found[extreme, 3], source[extreme, 3])


def test_filtering_keeps_a_mask_of_1_exact(device):
    texels = np.dstack([WALL.texels[..., :3], np.full((64, 64), 255, np.uint8)])
    texture = compress(texels, steps=5, mips=True, alpha_channel=3, device=device)
    uv = np.random.default_rng(0).random((2000, 2))
    assert (texture.sample(uv, 5 * uv[:, 0], filter="trilinear")[:, 3] == 1).all()


def test_a_mask_outside_0_to_1_is_pointed_out():
    with pytest.warns(UserWarning, match=r"the mask runs from 0 to 255, and decodes clamped"):
        compress(cut_out().astype(np.float32), steps=1, alpha_channel=3, device="cpu")


def test_a_mask_that_cannot_be_exact_is_pointed_out(device):
    noise = np.random.default_rng(0).integers(0, 2, (64, 64, 1), np.uint8) * 255
    with pytest.warns(UserWarning, match=r"[\d,]+ of the mask's texels of 0 and 1 are not exact"):
        compress(noise, 0.625, 50, alpha_channel=0, device=device)


def test_a_manifests_gaps_and_weights_reach_the_loss(device):
    texels = WALL.texels[..., :5] * np.uint8([1, 1, 1, 0, 1])
    maps = (Map("color", 0, 3), Map("wear", 4, 1))
    material = Material(texels, tuple("rgbuw"), maps, None, (), channel_weights=(1, 1, 1, 1, 9))
    own, given = (
        compress(replace(material, **change), steps=50, device=device, **options)
        for change, options in [
            ({}, {}),
            ({"channel_weights": None}, {"channel_weights": {"wear": 9}}),
        ]
    )
    np.testing.assert_array_equal(own.model.latents, given.model.latents)
    assert own.compare(material).valid == (True, True, True, False, True)


@pytest.mark.parametrize("weights", [{"color": 0}, [1, 0, 0, 0]], ids=str)
def test_a_gap_cannot_hold_all_the_weight(weights):
    material = Material(WALL.texels[..., :4], tuple("urgb"), (Map("color", 1, 3),), None, ())
    with pytest.raises(ValueError, match="not all 0 within the maps"):
        compress(material, steps=1, channel_weights=weights, device="cpu")


@pytest.mark.cuda
def test_a_real_panorama_beats_the_original(shared_data):
    with pytest.warns(UserWarning, match="clamped 2 values"):
        material = load_material(shared_data / "data/materials/spiaggia_di_mondello")
    texture = compress(material, device="cuda")
    assert texture.compare(material).psnr() >= 48.1
    assert texture.nbytes <= 348_520
