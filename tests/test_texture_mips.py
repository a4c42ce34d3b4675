"""Mip chains: their size, their quality, and decoding parts of them."""

from dataclasses import replace

import numpy as np
import pytest

from lightkiln.bench.texture_cases import Case
from lightkiln.reference import textures as reference
from lightkiln.textures import SuppliedMip, Texture, compress, generate_mips, rates
from lightkiln.textures.synthetic import brick_wall

WALL = brick_wall(128)


def psnr(texture, level, source):
    return -10 * np.log10(
        reference.mean_squared_error(texture.decode(level).numpy(), source).mean()
    )


@pytest.mark.parametrize("bits", [5, 16])
def test_levels_keep_up_with_the_first_for_few_bytes(bits, device):
    texture = compress(WALL, bits, 800, mips=True, device=device)
    assert texture.nbytes <= 1.08 * compress(WALL, bits, 1, device=device).nbytes
    assert (texture.levels, texture.level_size(7)) == (8, (1, 1))
    sources = [WALL.texels]
    while len(sources) < texture.levels:
        sources.append(reference.next_mip(sources[-1], srgb=(0, 1, 2)))
    qualities = [psnr(texture, level, source) for level, source in enumerate(sources[:6])]
    assert min(qualities) > qualities[0] - 3 > 31
    reported = [each.psnr() for each in texture.compare_levels(WALL)]
    assert reported[:6] == pytest.approx(qualities, abs=0.05)
    assert texture.compare(WALL, 3).psnr() == pytest.approx(reported[3])


@pytest.mark.parametrize("seed", range(40))
def test_mips_add_at_most_8_percent_to_all_but_tiny_files(seed):
    random = np.random.default_rng(seed)
    size = tuple(int(2 ** random.uniform(3, 11.5)) for _ in "wh")
    bits, channels = rates.RATES[random.integers(len(rates.RATES))], int(random.integers(1, 17))

    def file_bytes(mips):
        case, layout = Case(size, channels), rates.plan(size, channels, bits, mips=mips)
        return Texture(case.model(layout=layout), "cpu").nbytes

    plain = file_bytes(False)
    assert file_bytes(True) - plain <= max(0.08 * plain, 2400)  # taps and offsets alone take 2 kB


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 3), (5, 3, 2), (2, 70, 16)])
def test_every_size_goes_down_to_one_texel(shape, device):
    texels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    texture = compress(texels, 13, 500, mips=True, device=device)
    assert texture.decode(texture.levels - 1).shape == (1, 1, shape[2])
    assert min(each.psnr() for each in texture.compare_levels(texels)) > 20


def test_srgb_is_averaged_as_light():
    board = np.broadcast_to((np.indices((4, 4)).sum(axis=0) % 2 * 255)[..., None], (4, 4, 9))
    material = replace(WALL, texels=board.astype(np.uint8))
    assert generate_mips(material)[-1].ravel().tolist() == [188] * 3 + [128] * 6
    assert generate_mips(material.texels)[-1].ravel().tolist() == [128] * 9


def test_supplied_levels_replace_generated_ones_and_feed_the_next(device):
    wall = brick_wall(32)
    tinted = generate_mips(wall)[1][..., 3:6] // 2
    material = replace(wall, mips=(SuppliedMip(2, 3, tinted),))
    expected = generate_mips(material)
    np.testing.assert_array_equal(expected[1][..., 3:6], tinted)
    np.testing.assert_array_equal(expected[2][..., 3:6], reference.next_mip(tinted))

    texture = compress(material, steps=600, mips=True, device=device)
    for level in (1, 2, 3):
        found = psnr(texture, level, expected[level - 1])
        assert 30 < found == pytest.approx(texture.compare(material, level).psnr())
    as_list = compress(wall, steps=600, mips=[None, expected[1]], device=device)
    np.testing.assert_array_equal(as_list.model.latents, texture.model.latents)


def test_small_levels_survive_a_mask_and_many_steps_an_epoch(device):
    alpha = np.clip(8 * WALL.texels[..., 8:].astype(int) - 800, 0, 255).astype(np.uint8)
    texels = np.dstack([WALL.texels[..., :8], alpha])
    texture = compress(texels, steps=2400, mips=True, alpha_channel=8, device=device)
    first, *rest = (each.psnr() for each in texture.compare_levels(texels))
    assert min(rest[:5]) > first - 3


def test_a_level_that_cannot_keep_up_is_pointed_out(device):
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 9), np.uint8)
    with pytest.warns(UserWarning, match=r"level 1 is [\d.]+ dB below level 0"):
        compress(WALL.texels[:64, :64], 1, 200, mips=[noise], device=device)


def test_a_channel_may_be_constant_on_level_0_alone(device):
    levels = [np.full((8 >> n, 8 >> n, 1), 60 * n, np.uint8) for n in range(4)]
    texture = compress(levels[0], steps=300, mips=levels[1:], device=device)
    for level, source in enumerate(levels):
        assert abs(texture.decode(level).numpy().astype(int) - source).max() <= 2


def test_a_run_with_mips_repeats_bit_for_bit(device):
    first, again = (compress(WALL, 14, 80, mips=True, device=device).model for _ in range(2))
    assert all(map(np.array_equal, first.tensors().values(), again.tensors().values()))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16", "float32"])
def test_a_region_is_that_part_of_its_level(dtype, device):
    texture, random = (
        Texture(Case((150, 67), 9, mips="own").model(), device),
        np.random.default_rng(0),
    )
    for level in range(texture.levels):
        whole = texture.decode(level, dtype).numpy()
        y, x = (int(random.integers(side)) for side in whole.shape[:2])
        height, width = (int(random.integers(side)) + 1 for side in whole[y:, x:].shape[:2])
        part = texture.decode(level, dtype, region=(x, y, width, height)).numpy()
        np.testing.assert_array_equal(part, whole[y : y + height, x : x + width])


def test_a_region_leaves_the_rest_of_its_canvas(device, torch):
    texture = Texture(Case((40, 30), 5, mips="shared").model(), device)
    canvas = torch.full((9, 12, 5), 7, dtype=torch.uint8, device=device)
    texture.decode(1, region=(3, 2, 7, 5), out=canvas[1:6, 2:9])
    expected = np.full((9, 12, 5), 7)
    expected[1:6, 2:9] = texture.decode(1).numpy()[2:7, 3:10]
    np.testing.assert_array_equal(canvas.cpu(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 6}, "level must be from 0 to 5, got 6"),
        ({"level": -1}, "level must be from 0 to 5"),
        ({"region": (0, 0, 4)}, r"region must be \(x, y, width, height\)"),
        ({"region": (-1, 0, 4, 4)}, "region's x must be from 0 to 39"),
        ({"level": 1, "region": (18, 0, 3, 1)}, "20x15, region's width must be from 1 to 2, got 3"),
        ({"region": (0, 0, 4, 0)}, "region's height must be from 1 to 30"),
    ],
)
def test_a_level_or_region_that_does_not_exist_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Texture(Case((40, 30), 5, mips="shared").model(), "cpu").decode(**options)
