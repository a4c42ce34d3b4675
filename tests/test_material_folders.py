import os

import numpy as np
import OpenImageIO as oiio
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lightkiln.textures import load_material, load_materials
from texture_images import GREY, RGB, RGBA, noise, write


def sources(folder):
    return {
        key: {entry.name: entry.source for entry in material.maps}
        for key, material in load_materials(folder).items()
    }


def test_one_material_is_one_entry(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "oak", {"a_color.1001.png": RGB}))
    assert list(load_materials(".")) == ["oak"]
    assert list(load_materials("a_color.1001.png")) == ["a_color.1001"]
    with pytest.raises(ValueError, match="no material named 'elm': choose one of oak"):
        load_material(".", "elm")


@pytest.mark.parametrize("mark", "._")
def test_tiles_share_untiled_maps_and_may_lack_others(tmp_path, mark):
    color, wear, normal = (f"a_{name}{mark}{{}}.png".format for name in ("color", "wear", "normal"))
    shared = {"roughness": "a_rough_1024.png"}
    files = color(1001), color(1002), wear(1002), normal(1011), "a_color.jpg", "a_rough_1024.png"
    assert sources(write(tmp_path, dict.fromkeys(files, GREY))) == {
        "1001": {"color": color(1001), **shared},
        "1002": {"color": color(1002), "wear": wear(1002), **shared},
        "1011": {"color": "a_color.jpg", "normal": normal(1011), **shared},
    }


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        (["color_1001.png", "normal_1002.png"], ["oak"]),
        (["color_1024.png", "normal_1024.png"], ["oak"]),
        (["color.1001.png", "normal.1002.png"], ["1001", "1002"]),
        (["color_1023.png", "color_1024.png"], ["1023", "1024"]),
        (["00_color.1001.png", "03_color.1002.png"], ["oak"]),
    ],
)
def test_which_numbers_are_tiles(tmp_path, files, keys):
    assert list(sources(write(tmp_path / "oak", dict.fromkeys(files, RGB)))) == keys


def test_tiles_are_decoded_only_when_indexed(tmp_path):
    write(tmp_path, {"color.1001.png": RGB, "mips/color.1001.01.png": RGB[:3, :4]})
    (tmp_path / "color.1002.png").write_text("not a picture")
    materials = load_materials(tmp_path)
    assert ("1002" in materials, materials.get("1003"), len(materials)) == (True, None, 2)
    assert_array_equal(materials["1001"].mips[0].pixels, RGB[:3, :4])
    with pytest.raises(ValueError, match=r"color\.1002\.png"):
        materials["1002"]
    with pytest.raises(ValueError, match=r"2 materials: .* 1001, 1002 with name= \(--material"):
        load_material(tmp_path)


def test_mips_get_the_channels_and_type_of_their_map(tmp_path):
    opaque = np.dstack([RGB, np.full_like(GREY, 255)])
    images = {
        "color.png": opaque,
        "rough.png": np.dstack([GREY] * 3),
        "height.png": noise(1, np.uint16),
        "Mips/Color.01.tga": RGBA[:3, :4],
        "Mips/color.03.png": GREY[:1, :1],
        "Mips/rough.01.png": RGB[:3, :4],
        "Mips/rough.02.png": GREY[:1, :2],
        "Mips/metal.01.png": GREY,
    }
    material = load_material(write(tmp_path, images))
    expected = {
        (1, 0): RGBA[:3, :4, :3],
        (1, 3): RGB[:3, :4, 1:2],
        (2, 3): GREY[:1, :2],
        (3, 0): GREY[:1, :1].repeat(3, axis=2),
    }
    assert [(mip.level, mip.first) for mip in material.mips] == list(expected)
    for mip, pixels in zip(material.mips, expected.values(), strict=True):
        assert_array_equal(mip.pixels, pixels.astype(np.uint16) * 257, strict=True)
    assert [note.split(":")[0] for note in material.notes] == ["skipped Mips/metal.01.png"]
    assert "color.png  (mips 1, 3)" in material.describe()
    assert "rough.png  (mips 1-2)" in material.describe()
    assert [mip.level for mip in load_material(tmp_path / "rough.png").mips] == [1, 2]


def test_a_mask_saved_as_alpha_may_have_grey_mips(tmp_path):
    write(tmp_path, {"opacity.png": np.dstack([GREY] * 4), "mips/opacity.01.png": GREY[:3, :4]})
    assert_array_equal(load_material(tmp_path).mips[0].pixels, GREY[:3, :4])


def test_mips_follow_their_map_into_one_channel_or_another_size(tmp_path):
    small = {"arm.png": RGB[:3, :4], "mips/arm.01.png": RGB[:1, :2] * 0 + np.uint8([1, 2, 3])}
    with pytest.warns(UserWarning, match="resampled"):
        material = load_material(write(tmp_path, {"rough.png": GREY, **small}))
    assert material.channels == ("occlusion", "roughness", "metalness")
    found = {mip.first: mip.pixels.tolist() for mip in material.mips}
    assert found == {0: [[[1]] * 4] * 3, 2: [[[3]] * 4] * 3}


@pytest.mark.parametrize(
    ("level", "cause"),
    [(2, "is 1x1, but level 2 of color.png must be 2x1"), (4, "last level .* 3")],
)
def test_a_mip_of_the_wrong_size_is_named(tmp_path, level, cause):
    write(tmp_path, {"color.png": RGB, f"mips/color.0{level}.png": RGB[:1, :1]})
    with pytest.raises(ValueError, match=f"mips/color.0{level}.png .*{cause}"):
        load_material(tmp_path)


def test_an_export_loads_with_its_gaps_and_mips(tmp_path):
    grey, mip = np.dstack([GREY] * 3), noise(2, size=(3, 4))
    images = {"01_Albedo.png": grey, "05_uv.png": RGB[..., :2], "mips/05_uv.01.png": mip}
    material = load_material(write(tmp_path, images))
    assert_array_equal(material.texels, np.dstack([GREY * 0, grey, GREY * 0, RGB[..., :2]]))
    assert material.channels[::4] == ("unused0", "unused4")
    assert [(entry.first, entry.srgb) for entry in material.maps] == [(1, True), (5, False)]
    assert material.mips[0].first == 5
    assert_array_equal(material.mips[0].pixels, mip, strict=True)


@pytest.mark.parametrize(
    "files", [("01_color.png", "02_normal.png"), ("01_color.jpg", "05_normal.jpg")]
)
def test_numbered_files_that_are_no_export_load_by_role(tmp_path, files):
    material = load_material(write(tmp_path, dict.fromkeys(files, RGB)))
    assert [(entry.name, entry.first) for entry in material.maps] == [("color", 0), ("normal", 3)]


def test_floats_are_clamped_once_and_before_resampling(tmp_path):
    wild = np.float32([[np.nan, np.inf, -np.inf, 1e9, -65505, 65504, 0.1, -2]])[..., None]
    tame = np.float32([[0, 65504, -65504, 65504, -65504, 65504, 0.1, -2]])[..., None]
    with pytest.warns(UserWarning, match="clamped|resampled") as caught:
        material = load_material(write(tmp_path, {"height.exr": wild, "ao.png": GREY}))
    assert [str(warning.message) for warning in caught] == list(material.notes)
    assert [note[:21] for note in material.notes] == [
        "clamped 5 values of h",
        "resampled height.exr ",
    ]
    assert caught[0].filename == __file__
    assert_allclose(material.texels[..., 1:], tame.repeat(6, axis=0), rtol=1e-6)  # the filter's sum


def write_exr(path, names, stored):
    """Each channel holds its place in `names`."""
    spec = oiio.ImageSpec(2, 2, len(names), stored)
    spec.channelnames = tuple(names)
    writer = oiio.ImageOutput.create(str(path))
    writer.open(str(path), spec)
    writer.write_image(np.tile(np.arange(len(names), dtype=np.float32) + 2, (2, 2, 1)))
    writer.close()


@pytest.mark.parametrize("stored", ["half", "float"])
@pytest.mark.parametrize(
    ("names", "kept", "name"),
    [
        ("BGR", "RGB", "color"),
        ("ABGR", "RGBA", "color"),
        ("RGBZ", "RGB", "color"),
        ("GR", "RG", "sky"),
        ("Y", "Y", "sky"),
        ("Z", "Z", "sky"),
    ],
)
def test_exr_channels_go_by_name(tmp_path, stored, names, kept, name):
    write_exr(tmp_path / "sky.exr", names, stored)
    material = load_material(tmp_path / "sky.exr")
    assert material.texels[0, 0].tolist() == [names.index(letter) + 2 for letter in kept]
    assert (material.maps[0].name, material.maps[0].srgb) == (name, False)


def test_luminance_and_chroma_are_not_taken_for_rgb(tmp_path):
    write_exr(tmp_path / "sky.exr", ("Y", "RY", "BY"), "half")
    with pytest.raises(ValueError, match=r"sky\.exr holds luminance and chroma"):
        load_material(tmp_path / "sky.exr")


def test_a_lone_radiance_file_is_colour_whatever_its_name(tmp_path):
    pixels = np.tile(np.float32([512, 256, 64]), (6, 8, 1))
    material = load_material(write(tmp_path, {"scrap_metal_1k.HDR": pixels}))
    assert material.maps[0].name == "color"
    assert_allclose(material.texels, pixels, atol=4)  # a step of the shared exponent


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_sixteen_bits_are_kept(tmp_path, suffix, count):
    pixels = noise(count, np.uint16)
    material = load_material(write(tmp_path, {f"scan{suffix}": pixels}))
    assert_array_equal(material.texels, pixels, strict=True)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "color.png")
    for path in (tmp_path, tmp_path / "color.png"):
        with pytest.raises(ValueError, match=r"color\.png is not a regular file"):
            load_material(path)
