import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lightkiln.textures import Map, load_material, load_materials
from texture_images import GREY, RGB, RGBA, write

WHITE = np.full_like(GREY, 255)


@pytest.fixture
def manifest(tmp_path):
    """Writes one, beside some images. An entry's file is "rgb.png" unless it says otherwise."""
    write(tmp_path, {"grey.png": GREY, "rgb.png": RGB, "rgba.png": RGBA, "half.png": RGB[:3, :4]})

    def write_manifest(*entries, **root):
        textures = [{"fileName": "rgb.png"} | entry for entry in entries]
        (tmp_path / "oak.JSON").write_text(json.dumps({"textures": textures} | root))
        return tmp_path / "oak.JSON"

    return write_manifest


def test_every_field(manifest):
    path = manifest(
        {"fileName": "half.png", "name": "N", "mipLevel": 1, "verticalFlip": True},
        {"name": "N", "semantics": {"normal": "RGB"}, "lossFunctionScale": [2, 2, 0.5]},
        {"fileName": "grey.png", "verticalFlip": True, "lossFunctionScale": 0, "bcFormat": "None"},
        {
            "fileName": "rgba.png",
            "isSRGB": True,
            "firstChannel": 2,
            "channelSwizzle": "BGRA",
            "bcFormat": "bc6h",
            "semantics": {"ALPHAMASK": "A", "Albedo": "RGB"},
        },
    )
    material = load_material(path)
    expected = np.dstack([GREY[::-1], GREY * 0, RGBA[..., [2, 1, 0, 3]], RGB])
    assert_array_equal(material.texels, expected, strict=True)
    assert " ".join(material.channels) == (
        "grey unused1 color.r color.g color.b opacity normal.x normal.y normal.z"
    )
    assert material.maps[1] == Map("rgba", 2, 4, True, "rgba.png", "BC6")
    assert material.channel_weights == (0, 1, 1, 1, 1, 1, 2, 2, 0.5)
    assert_array_equal(material.mips[0].pixels, RGB[:3, :4][::-1], strict=True)
    assert material.describe().splitlines() == [
        "grey  channel 0       linear  grey.png  (weight 0)",
        "rgba  channels 2-5    sRGB    rgba.png  (mask in channel 5; BC6)",
        "N     channels 6-8    linear  rgb.png  (mips 1; weight 2, 2, 0.5)",
    ]


@pytest.mark.parametrize(
    ("stored", "swizzle", "kept"),
    [
        ([GREY] * 3 + [WHITE], {}, [GREY] * 3 + [WHITE]),
        ([GREY], {"channelSwizzle": "BGR"}, [GREY] * 3),
        ([GREY, ~GREY], {"channelSwizzle": "ag"}, [~GREY, GREY]),
        ([RGB], {"channelSwizzle": "RGBA"}, [RGB, WHITE]),
    ],
)
def test_only_a_swizzle_changes_the_channels(manifest, tmp_path, stored, swizzle, kept):
    write(tmp_path, {"color.png": np.dstack(stored)})
    material = load_material(manifest({"fileName": "color.png"} | swizzle))
    assert_array_equal(material.texels, np.dstack(kept))
    assert (material.alpha_channel, material.channel_weights) == (None, None)


def test_a_packed_file_listed_twice_has_mips_for_each_swizzle(manifest):
    mip = {"fileName": "half.png", "name": "rgb", "mipLevel": 1, "channelSwizzle": "B"}
    material = load_material(manifest({"channelSwizzle": "G"}, {"channelSwizzle": "B"}, mip))
    assert [(mip.level, mip.first) for mip in material.mips] == [(1, 1)]
    del mip["channelSwizzle"]
    material = load_material(manifest({"channelSwizzle": "G"}, mip))
    assert_array_equal(material.mips[0].pixels, RGB[:3, :4, 1:2])


def test_the_size_is_the_manifests(manifest):
    with pytest.warns(UserWarning, match="resampled rgb.png from 8x6 to 4x12"):
        assert load_material(manifest({}, width=4, height=12.0)).texels.shape == (12, 4, 3)


def test_names_become_plain_and_unique(manifest):
    rough = {"fileName": "grey.png", "semantics": {"Roughness": "R"}}
    material = load_material(manifest(*(rough | {"name": name} for name in ("../a", "b", "B"))))
    assert [entry.name for entry in material.maps] == ["_a", "b", "B_2"]
    assert material.channels == ("roughness", "roughness_2", "roughness_3")
    assert material.notes == ('renamed the map "../a" to "_a"', 'renamed the map "B" to "B_2"')


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_written_on_windows(manifest, tmp_path, encoding):
    write(tmp_path, {"Maps/Z\u030cula.png": RGBA})  # the accent apart, as macOS stores it
    path = manifest({"fileName": ".\\maps\\žULA.PNG"})
    path.write_text(path.read_text(), encoding)
    assert_array_equal(load_material(path).texels, RGBA)


def test_letter_case_is_not_guessed(manifest, tmp_path):
    if (tmp_path / "RGB.png").exists():
        pytest.skip("this file system ignores case")
    write(tmp_path, {"RGB.png": RGBA})
    assert_array_equal(load_material(manifest({})).texels, RGB)
    with pytest.raises(ValueError, match=r"could be .*RGB\.png or .*rgb\.png"):
        load_material(manifest({"fileName": "Rgb.png"}))


def test_tiles(manifest, tmp_path):
    write(tmp_path, {"t/a.1001.png": RGB, "t/A.1012.png": ~RGB, "t/b_1012.png": GREY})
    path = manifest({"fileName": "t/a.<UDIM>.png"}, {"fileName": "t/b_<udim>.png"}, {})
    materials = load_materials(path)
    names = {key: [entry.name for entry in material.maps] for key, material in materials.items()}
    assert names == {"1001": ["a", "rgb"], "1012": ["a", "b", "rgb"]}
    assert_array_equal(materials["1012"].texels, np.dstack([~RGB, GREY, RGB]))


MIP = {"fileName": "half.png", "name": "first", "mipLevel": 1}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"fileName": "absent.png"}, 'no "absent.png" in'),
        ({"fileName": "a.<UDIM>.png"}, "no file in"),
        ({"fileName": "oak.JSON"}, "cannot read"),
        ({"fileName": "."}, "not a regular file"),
        ({"srgb": True}, 'unknown field "srgb"; did you mean "isSRGB"'),
        ({"isSRGB": "true"}, 'isSRGB must be true or false, got "true"'),
        ({"firstChannel": True}, "firstChannel must be a whole number"),
        ({"firstChannel": 3}, r"overlaps textures\[0\] .* in channel 3"),
        ({"firstChannel": 14}, "do not fit from channel 14"),
        ({"channelSwizzle": "RGBX"}, "channelSwizzle must be"),
        ({"bcFormat": "BC8"}, "bcFormat must be"),
        ({"lossFunctionScale": [1, 2]}, "2 numbers for 3 channels"),
        ({"lossFunctionScale": float("nan")}, "lossFunctionScale must be"),
        ({"semantics": {"Rougness": "R"}}, 'did you mean "roughness"'),
        ({"semantics": {"AO": "R", "ao": "G"}}, "given twice"),
        ({"semantics": {"Normal": "RB"}}, "a run of RGBA"),
        ({"semantics": {"Alpha": "A"}}, 'has only "RGB"'),
        ({"semantics": {"Alpha": "RG"}}, "one channel"),
        ({"semantics": {"Mask": "R"}}, r"one mask, and textures\[0\]"),
        ({"mipLevel": 1}, 'no entry named "rgb" has mipLevel 0'),
        (MIP, "it has 3 channels"),
        (MIP | {"firstChannel": 1}, "firstChannel differs"),
        (MIP | {"channelSwizzle": "RGBA", "mipLevel": 2}, "is 4x3, but level 2 .* must be 2x1"),
    ],
)
def test_errors_name_the_manifest_and_the_entry(manifest, entry, cause):
    first = {"fileName": "rgba.png", "name": "first", "firstChannel": 0, "semantics": {"Mask": "A"}}
    file = entry.get("fileName", "rgb.png")
    with pytest.raises(ValueError, match=rf'oak.JSON: textures\[1\] \("{file}"\).*{cause}'):
        load_material(manifest(first, entry))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([{}] * 6, r"textures\[5\].*the limit is 16"),
        ([{}] * 99, r"textures\[16\].*the limit is 16"),
        ([{"name": "first"}, MIP, MIP], r"textures\[2\].*textures\[1\].* is level 1 already"),
        ([{"name": "first"}, {"name": "first"}, MIP], "several maps are named"),
    ],
)
def test_entries_that_cannot_go_together(manifest, entries, cause):
    with pytest.raises(ValueError, match=cause):
        load_material(manifest(*entries))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"textures": [}', "not valid JSON .*column 15"),
        pytest.param("[" * 100_000, "not valid JSON", id="nested"),
        ("[]", "must hold a JSON object"),
        ("{}", '"textures" is missing'),
        ('{"textures": []}', "one entry or more"),
        ('{"Width": 4}', 'did you mean "width"'),
        ('{"width": 16385}', "from 1 to 16384"),
        ('{"textures": ["a.png"]}', r"textures\[0\]: it must be an object"),
        ('{"textures": [{}]}', r'textures\[0\]: "fileName" is missing'),
        ('{"textures": [{"name": "a", "name": "b"}]}', r'textures\[0\]: "name" is given twice'),
    ],
)
def test_malformed_manifests(tmp_path, text, cause):
    (tmp_path / "oak.json").write_text(text)
    with pytest.raises(ValueError, match=f"oak.json: .*{cause}"):
        load_material(tmp_path / "oak.json")
