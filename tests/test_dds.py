import struct

import numpy as np
import OpenImageIO as oiio
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from lightkiln.textures import Map, Material, block_quality, load_material, save_maps
from lightkiln.textures.synthetic import brick_wall

pytestmark = pytest.mark.filterwarnings("error")

HEADER_BYTES = 148
# DXGI_FORMAT: Pillow's decoder and mode, and a block's bytes
PILLOW = {
    **dict.fromkeys((71, 72), (1, "RGBA", 8)),
    **dict.fromkeys((77, 78), (3, "RGBA", 16)),
    80: (4, "L", 8),
    83: (5, "RGB", 16),
    95: (6, "RGB", 16),
    **dict.fromkeys((98, 99), (7, "RGBA", 16)),
}


def dxgi(path):
    return struct.unpack_from("<I", path.read_bytes(), 128)[0]


def pillow_levels(path):
    """Pillow opens only level 0, so each level's blocks go straight to its decoder."""
    data, at, levels = path.read_bytes(), HEADER_BYTES, []
    height, width, _, _, count = struct.unpack_from("<5I", data, 12)
    decoder, mode, block_bytes = PILLOW[dxgi(path)]
    for level in range(count):
        w, h = max(1, width >> level), max(1, height >> level)
        end = at + (w + 3) // 4 * ((h + 3) // 4) * block_bytes
        image = Image.frombytes(mode, (w, h), data[at:end], "bcn", decoder)
        levels.append(np.atleast_3d(np.asarray(image)))
        at = end
    assert at == len(data)
    return levels


def oiio_level(path, level, type="uint8"):
    return oiio.ImageBuf(str(path), 0, level).get_pixels(type)


def ramps(width, height, count):
    """A full chain of gentle slopes, in which no two levels or channels are alike."""
    levels = []
    for level in range(max(width, height).bit_length()):
        y, x = np.mgrid[: max(1, height >> level), : max(1, width >> level)]
        offsets = (50 * np.arange(count) + 30 * level) % 160 + 20
        levels.append(((2 * x + 3 * y)[..., None] + offsets).astype(np.uint8))
    return levels


def save(folder, texels, entry=None, **options):
    entry = entry or Map("map", 0, texels.shape[2])
    return save_maps(texels, [entry], folder, format="dds", **options)[0]


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (4, 4), (5, 9), (22, 13), (32, 1)])
@pytest.mark.parametrize(
    ("name", "count", "srgb", "code", "tolerance"),
    [  # BC1's and BC3's colours have 5 bits, and BC6H interpolates logarithms.
        ("BC1", 3, False, 71, 8),
        ("BC1", 3, True, 72, 8),
        ("BC3", 4, False, 77, 8),
        ("BC3", 4, True, 78, 8),
        ("BC4", 1, False, 80, 2),
        ("BC5", 2, False, 83, 2),
        ("BC6H", 3, False, 95, 8),
        ("BC7", 1, False, 98, 2),
        ("BC7", 2, False, 98, 2),
        ("BC7", 3, True, 99, 2),
        ("BC7", 4, False, 98, 3),
    ],
)
def test_every_level_decodes_elsewhere(tmp_path, size, name, count, srgb, code, tolerance):
    levels = ramps(*size, count)
    entry = Map("map", 0, count, srgb)
    path = save(tmp_path, levels[0], entry, mips=levels[1:], block_formats=name)
    assert dxgi(path) == code
    for level, (source, decoded) in enumerate(zip(levels, pillow_levels(path), strict=True)):
        for result in (decoded, oiio_level(path, level)):
            assert_allclose(result[..., :count].astype(int), source, atol=tolerance)


def test_the_header_is_as_microsoft_defines_it(tmp_path):
    texels, *mips = ramps(10, 6, 4)
    path = save(tmp_path, texels, mips=mips)
    words = struct.unpack_from("<4s20I4s15I", path.read_bytes())
    assert words[:8] == (b"DDS ", 124, 0xA1007, 6, 10, 3 * 2 * 16, 0, 4)
    assert words[19:] == (32, 4, b"DX10", *[0] * 5, 0x401008, *[0] * 4, 98, 3, 0, 1, 1)
    with Image.open(path) as image:
        assert_array_equal(image, pillow_levels(path)[0])


def test_threads_keep_blocks_in_place(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (70, 130, 1), np.uint8)
    texels = values.repeat(4, 0).repeat(4, 1)
    assert_array_equal(pillow_levels(save(tmp_path, texels))[0], texels)


def test_padding_brings_no_new_value_into_a_block(tmp_path):
    texels = np.random.default_rng(0).choice(np.uint8([200, 201]), (5, 7, 1))
    assert_array_equal(pillow_levels(save(tmp_path, texels))[0], texels)


@pytest.mark.parametrize(("name", "count"), [("BC7", 4), ("BC3", 4), ("BC4", 1)])
def test_a_mask_keeps_0_and_255(tmp_path, name, count):
    random = np.random.default_rng(0)
    texels = brick_wall(64).texels[..., :count].copy()
    alpha = texels[..., -1]
    alpha[:] = random.choice([0, 1, 90, 128, 254, 255], alpha.shape)
    alpha[:16], alpha[16:32] = 0, 255
    decoded = pillow_levels(save(tmp_path, texels, block_formats=name))[0]
    exact = np.isin(alpha, (0, 255))
    assert_array_equal(decoded[..., -1][exact], alpha[exact])
    assert abs(decoded.astype(int) - texels)[:32].mean() < 5


def test_a_map_without_alpha_is_opaque_and_loads_back_without_one(tmp_path):
    material = brick_wall(256)
    paths = save_maps(material.texels, material.maps, tmp_path, format="dds")
    assert (pillow_levels(paths[0])[0][..., 3] == 255).all()
    assert load_material(tmp_path).channels == material.channels


def test_flat_bc1_is_finer_than_its_endpoints(tmp_path):
    values = np.random.default_rng(0).permuted(np.tile(np.arange(256), (3, 1)), axis=1)
    texels = values.T.reshape(16, 16, 3).astype(np.uint8).repeat(4, 0).repeat(4, 1)
    decoded = pillow_levels(save(tmp_path, texels, block_formats="BC1"))[0]
    assert abs(decoded[..., :3].astype(int) - texels).max() <= 2  # 5 bits alone give 4
    assert (decoded[..., 3] == 255).all()


MAPS = [Map("color", 0, 3, True), Map("normal", 3, 3), Map("flow", 6, 2), Map("height", 8, 1)]


@pytest.mark.parametrize(
    ("block_formats", "codes"),
    [
        (None, [99, 98, 83, 80]),
        ("bc1", [72, 71, 71, 71]),
        ({"normal": "BC5", "color": "BC1"}, [72, 83, 83, 80]),
    ],
)
def test_formats_by_default_for_all_and_by_name(tmp_path, block_formats, codes):
    paths = save_maps(ramps(8, 8, 9)[0], MAPS, tmp_path, format="dds", block_formats=block_formats)
    assert list(map(dxgi, paths)) == codes


def test_bc5_for_all_takes_a_normals_x_and_y_and_spares_other_rgb(tmp_path):
    texels = ramps(8, 8, 6)[0]
    with pytest.warns(UserWarning, match="saved 'orm' as BC7: BC5 cannot hold it"):
        orm, normal = save_maps(
            texels, [Map("orm", 0, 3), MAPS[1]], tmp_path, format="dds", block_formats="BC5"
        )
    assert (dxgi(orm), dxgi(normal)) == (98, 83)
    assert_allclose(pillow_levels(normal)[0][..., :2].astype(int), texels[..., 3:5], atol=2)


def test_a_hint_yields_to_the_caller(tmp_path):
    texels, entry = ramps(4, 4, 3)[0], Map("bumps", 0, 3, bc_format="BC5")
    assert dxgi(save(tmp_path, texels, entry)) == 83
    assert dxgi(save(tmp_path, texels, entry, block_formats="BC1")) == 71


@pytest.mark.parametrize(
    ("hint", "code", "cause"),
    [("BC2", 77, "no BC2"), ("BC1", 98, "alpha would be lost"), ("ASTC", 98, "unknown")],
)
def test_a_hint_that_cannot_be_met_brings_a_notice(tmp_path, hint, code, cause):
    with pytest.warns(UserWarning, match=cause):
        assert dxgi(save(tmp_path, ramps(4, 4, 4)[0], Map("map", 0, 4, bc_format=hint))) == code


def test_srgb_grey_samples_to_the_same_light_in_any_format(tmp_path):
    texels, entry = np.full((4, 4, 2), (188, 40), np.uint8), Map("emissive", 0, 2, srgb=True)
    path = save(tmp_path, texels, entry)
    assert dxgi(path) == 99
    assert_allclose(pillow_levels(path)[0][0, 0], [188, 188, 188, 40], atol=1)
    path = save(tmp_path, texels, entry, block_formats="BC5")
    assert pillow_levels(path)[0][0, 0, :2].tolist() == [128, 40]


@pytest.mark.parametrize("dtype", [np.uint16, np.float16, np.float32])
def test_wider_types_round_to_eight_bits(tmp_path, dtype):
    texels = np.arange(256).repeat(4).reshape(1, -1, 1)
    wide = (texels * (257 if dtype == np.uint16 else 1 / 255)).astype(dtype)
    assert_array_equal(pillow_levels(save(tmp_path, wide))[0], texels)


def test_hdr_is_bc6h_up_to_the_largest_half(tmp_path):
    colors = np.float32([[-0.0, 0, 0], [0.01, 0.02, 0.03], [3, 20, 500], [1e6, 65504, 30000]])
    texels = colors[None].repeat(4, 1)
    with pytest.warns(UserWarning, match="clipped 4 of 48 values"):
        path = save(tmp_path, texels)
    assert dxgi(path) == 95
    assert_allclose(oiio_level(path, 0, "float"), texels.clip(0, 65504), rtol=0.01, atol=1e-6)


@pytest.mark.parametrize(
    ("count", "code", "stored"), [(1, 54, 1), (2, 34, 2), (3, 10, 4), (4, 10, 4)]
)
def test_what_bc6h_cannot_hold_stays_float16(tmp_path, count, code, stored):
    levels = [level.astype(np.float32) - 25 for level in ramps(5, 3, count)]
    with pytest.warns(UserWarning, match="16F: BC6H cannot hold it"):
        path = save(tmp_path, levels[0], mips=levels[1:])
    data = path.read_bytes()
    assert (dxgi(path), *struct.unpack_from("<4I", data, 8)) == (code, 0x2100F, 3, 5, 10 * stored)
    texels = np.frombuffer(data, "<f2", offset=HEADER_BYTES).reshape(-1, stored)
    assert_array_equal(texels[:, :count], np.concatenate([x.reshape(-1, count) for x in levels]))
    assert (texels[:, count:] == 1).all()


def psnr(a, b):
    return -10 * np.log10(np.mean((a.astype(float) - b) ** 2))


def lone(texels):
    count = texels.shape[2]
    return Material(texels, tuple("rgba"[:count]), (Map("sky", 0, count),), None, ())


@pytest.mark.parametrize(("name", "rate"), [("BC7", 28), ("BC1", 20)])
def test_block_quality_is_that_of_the_saved_files(tmp_path, name, rate):
    material = brick_wall(64)
    formats = {"color": name, "normal": name}
    paths = save_maps(material.texels, material.maps, tmp_path, format="dds", block_formats=formats)
    decoded = np.dstack([pillow_levels(path)[0][..., :3] for path in paths]) / 255
    source = material.texels / 255
    quality = block_quality(material, name.lower())
    assert quality.bits_per_texel == rate
    # Decoders may round BC1's and BC4's interpolated values either way.
    assert quality.psnr == pytest.approx(psnr(decoded, source), abs=0.2)
    normal = psnr(decoded[..., 3:6], source[..., 3:6])
    assert quality.map_psnr["normal"] == pytest.approx(normal, abs=0.2)


def test_the_rate_counts_padding_and_mips():
    quality = block_quality(lone(np.zeros((5, 8, 1), np.uint8)), levels=4)
    assert quality.bits_per_texel == (4 + 1 + 1 + 1) * 64 / 40
    assert quality.psnr == np.inf


def test_hdr_error_is_tone_mapped(tmp_path):
    texels = np.exp2(brick_wall(64).texels[..., :3] / 25 - 3).astype(np.float32)
    decoded = oiio_level(save(tmp_path, texels), 0, "float")
    quality = block_quality(lone(texels))
    assert (quality.map_formats, quality.bits_per_texel) == ({"sky": "BC6H"}, 8)
    assert quality.psnr == pytest.approx(psnr(texels / (1 + texels), decoded / (1 + decoded)))
    assert block_quality(lone(texels), hdr=[False] * 3).psnr == pytest.approx(psnr(texels, decoded))


@pytest.mark.parametrize(("value", "count"), [(-1, 1), (2, 4)])
def test_no_figure_where_no_format_fits(value, count):
    with pytest.raises(ValueError, match="no block compression figure, as 'sky'"):
        block_quality(lone(np.full((4, 4, count), value, np.float32)))


@pytest.mark.parametrize(("name", "least"), [("BC7", 42.47), ("BC1", 37.21 - 0.3)])
def test_a_real_material_matches_bc7enc_and_rgbcx(shared_data, name, least):
    material = load_material(shared_data / "data/materials/Fence007A")
    assert least < block_quality(material, name).psnr < least + 2
