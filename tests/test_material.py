import hashlib
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lightkiln.images import write_image
from lightkiln.textures.export import save_maps
from lightkiln.textures.loading import load_material
from lightkiln.textures.material import Map
from texture_images import noise

COLOR = ("color.r", "color.g", "color.b")
NORMAL = ("normal.x", "normal.y", "normal.z")


def flat(value, count=1):
    return np.full((6, 8, count), value, np.uint8)


def load(folder, images):
    for name, pixels in images.items():
        write_image(folder / name, pixels)
    return load_material(folder)


def load_named(folder, names):
    return load(folder, {name: noise(1, seed=zlib.crc32(name.encode())) for name in names})


@pytest.mark.parametrize(
    ("name", "rest", "alpha_channel", "digest"),
    [
        ("FlightHelmet", ("occlusion", "roughness", "metalness"), None, "7807b43ceee9c15b"),
        ("ChessKing", ("roughness", "metalness", "scattering"), None, "5e0ee0d009b5fb69"),
        ("Fence007A", ("roughness", "metalness", "opacity"), 8, "ce6bb838a6376aa6"),
    ],
)
def test_real_materials(shared_data, name, rest, alpha_channel, digest):
    material = load_material(shared_data / "data/materials" / name)
    assert material.channels == COLOR + NORMAL + rest
    assert material.alpha_channel == alpha_channel
    assert [entry.name for entry in material.maps if entry.srgb] == ["color"]
    assert hashlib.sha256(material.texels).hexdigest()[:16] == digest


def test_real_hdr_keeps_its_range(shared_data):
    with pytest.warns(UserWarning, match="clamped 2 values"):
        material = load_material(shared_data / "data/materials/spiaggia_di_mondello")
    assert (material.texels.shape, material.texels.dtype) == ((512, 1024, 3), np.float32)
    assert material.texels.max() == 65504
    assert not material.maps[0].srgb


# Each file, in channel order, with the map it becomes; None if it is skipped.
FOLDERS = {
    "ambientcg": {
        "Metal032_1K-JPG_Color.jpg": "color",
        "Metal032_1K-JPG_NormalGL.jpg": "normal",
        "Metal032_1K-JPG_AmbientOcclusion.jpg": "occlusion",
        "Metal032_1K-JPG_Roughness.jpg": "roughness",
        "Metal032_1K-JPG_Metalness.jpg": "metalness",
        "Metal032_1K-JPG_Displacement.jpg": "height",
        "Metal032_1K-JPG_Opacity.jpg": "opacity",
        "Metal032_1K-JPG_Emission.jpg": "emissive",
        "Metal032_1K-JPG_NormalDX.jpg": None,
        "Metal032.png": None,
        "Metal032_PREVIEW.jpg": None,
    },
    "poly haven": {
        "rusty_metal_diff_2k.jpg": "color",
        "rusty_metal_nor_gl_2k.png": "normal",
        "rusty_metal_ao_2k.jpg": "occlusion",
        "rusty_metal_rough_2k.jpg": "roughness",
        "rusty_metal_metal_2k.jpg": "metalness",
        "rusty_metal_spec_2k.jpg": "specular",
        "rusty_metal_disp_2k.png": "height",
        "rusty_metal_rough_ao_2k.jpg": "rough_ao",
        "rusty_metal_arm_2k.jpg": None,
        "rusty_metal_diff_1k.png": None,
        "rusty_metal_nor_gl_2k.jpg": None,
        "rusty_metal_nor_dx_2k.png": None,
    },
    "substance": {
        "robot_arm_Base_Color.1001.png": "color",
        "robot_arm_Normal_OpenGL.1001.png": "normal",
        "robot_arm_Mixed_AO.1001.png": "occlusion",
        "robot_arm_Metallic.1001.png": "metalness",
        "robot_arm_Height.1001.png": "height",
        "robot_arm_Normal.1001.png": None,
        "robot_arm_Normal_DirectX.1001.png": None,
    },
    "gltf": {
        "Lamp_baseColor2.png": "color",
        "Lamp_normal2.png": "normal",
        "Lamp_metallicRoughness2.png": "metallic_roughness",
        "Lamp_occlusion2.png": "occlusion",
        "Lamp_emissive2.png": "emissive",
    },
    "extras": {
        "oak_albedo.png": "color",
        "oak_normalMap.png": "normal",
        "oak_coat_normal.png": "coat_normal",
        "dirt.png": "dirt",
        "oak_wear_1.png": "wear_1",
        "oak_wear_2.png": "wear_2",
        "oak_wear_2.jpg": None,
        "thumbnail.png": None,
    },
    "two packed maps": {"x_OcclusionRoughMetal.png": "orm", "x_metalRoughness.png": None},
    "qualifier in the material": {"fur_coat_color.png": "color", "fur_coat_normal.png": "normal"},
    "colour without a suffix": {"brick.png": "color", "brick_normal.png": "normal"},
    "preview without a colour": {"Leak01_1K_Opacity.png": "opacity", "Leak01.png": None},
    "directx alone": {"žula_col.png": "color", "žula_NormalDX.png": "normal"},
}


@pytest.mark.parametrize("recase", [str, str.lower, str.upper])
@pytest.mark.parametrize("convention", FOLDERS)
def test_naming_conventions(tmp_path, convention, recase):
    files = {recase(file): name for file, name in FOLDERS[convention].items()}
    material = load_named(tmp_path, files)
    taken = [(entry.source, entry.name) for entry in material.maps]
    assert taken == [(file, name) for file, name in files.items() if name]
    noted = sorted(note.split(":")[0] for note in material.notes)
    assert noted == sorted(f"skipped {file}" for file, name in files.items() if not name)
    assert len(set(material.channels)) == material.texels.shape[2]


def test_clutter_is_skipped_and_described(tmp_path):
    (tmp_path / "._a_color.png").write_text("resource fork")
    (tmp_path / "a.mtlx").touch()
    (tmp_path / "old.png").mkdir()
    material = load(tmp_path, {"a_color.png": noise(3), "a_alpha.png": noise(1)})
    assert material.describe().splitlines() == [
        "color    channels 0-2    sRGB    a_color.png",
        "opacity  channel 3       linear  a_alpha.png  (mask in channel 3)",
        "skipped ._a_color.png: hidden",
        "skipped a.mtlx: not a supported image format",
        "skipped old.png: a folder",
    ]


GREY, ALPHA, RGB = noise(1, seed=1) // 2, noise(1, seed=2), noise(3, seed=3)


@pytest.mark.parametrize(
    ("file", "stored", "kept", "channels", "alpha_channel"),
    [
        ("rough.png", [GREY] * 3, [GREY], ("roughness",), None),
        ("rough.png", [GREY + 2, GREY, GREY, flat(255)], [GREY], ("roughness",), None),
        ("rough.png", [RGB], [RGB], ("roughness.r", "roughness.g", "roughness.b"), None),
        ("color.png", [GREY], [GREY] * 3, COLOR, None),
        ("color.png", [RGB, flat(255)], [RGB], COLOR, None),
        ("color.png", [RGB, flat(254)], [RGB, flat(254)], (*COLOR, "color.a"), 3),
        ("color.png", [GREY, ALPHA], [GREY] * 3 + [ALPHA], (*COLOR, "color.a"), 3),
        ("normal.png", [GREY] * 3, [GREY] * 3, NORMAL, None),
        ("normal.png", [GREY, ALPHA], [GREY, ALPHA], NORMAL[:2], None),
        ("opacity.png", [flat(255, 3), ALPHA], [ALPHA], ("opacity",), 0),
        ("opacity.png", [ALPHA] * 4, [ALPHA], ("opacity",), 0),
        ("photo.png", [RGB], [RGB], COLOR, None),
        ("preview.png", [RGB], [RGB], COLOR, None),
        ("Scan 4.png", [GREY], [GREY], ("scan_4",), None),
    ],
)
def test_channels_of_one_image(tmp_path, file, stored, kept, channels, alpha_channel):
    write_image(tmp_path / file, np.dstack(stored))
    material = load_material(str(tmp_path / file))
    assert_array_equal(material.texels, np.dstack(kept), strict=True)
    assert (material.channels, material.alpha_channel) == (channels, alpha_channel)


def test_an_opacity_map_outranks_the_colours_alpha(tmp_path):
    material = load(tmp_path, {"color.png": noise(4), "opacity.png": ALPHA})
    assert material.channels[material.alpha_channel] == "opacity"


@pytest.mark.parametrize(("metal", "added"), [(ALPHA, [ALPHA]), (flat(0), [])])
def test_a_packed_map_adds_only_what_the_single_maps_lack(tmp_path, metal, added):
    images = {
        "a_ao.png": GREY,
        "a_rough.png": GREY + 1,
        "a_arm.png": np.dstack([RGB[..., :2], metal]),
    }
    material = load(tmp_path, images)
    assert material.channels == ("occlusion", "roughness", "metalness")[: 2 + len(added)]
    assert_array_equal(material.texels, np.dstack([GREY, GREY + 1, *added]))
    assert "a_arm.png" in material.notes[0]


def test_the_widest_type_wins(tmp_path):
    height, bump = noise(1, np.uint16), noise(1, np.float32)
    texels = load(tmp_path, {"color.png": RGB, "height.png": height}).texels
    assert_array_equal(texels, np.dstack([RGB.astype(np.uint16) * 257, height]), strict=True)

    material = load(tmp_path, {"bump.exr": bump})
    assert material.texels.dtype == np.float32
    assert material.texels.flags.c_contiguous
    assert material.maps[0].srgb
    expected = np.dstack([RGB / 255, height / 65535, bump])
    assert_allclose(material.texels, expected, rtol=2**-24)  # one rounding to float32


def test_small_maps_are_resampled_with_a_warning(tmp_path):
    notice = "resampled metal.png from 2x1 to 8x6"
    with pytest.warns(UserWarning, match=notice):
        material = load(tmp_path, {"color.png": RGB, "metal.png": flat(77)[:1, :2]})
    assert_array_equal(material.texels, np.dstack([RGB, flat(77)]))
    assert material.notes == (notice,)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["brick_color.png", "wood_diff.png"], "2 color maps"),
        (["a_baseColor1.png", "a_baseColor2.png"], "2 color maps"),
        (["a_nor_gl.png", "b_nor_dx.png"], "2 normal maps"),
        (["a_color_1024.png", "a_color_2048.png"], "2 color maps"),
        (["a_color_1024.png", "a_color_1536.png"], "2 color maps"),
    ],
)
def test_ambiguous_folders_name_the_files(tmp_path, files, cause):
    with pytest.raises(ValueError, match=rf"{cause} \({', '.join(files)}\)"):
        load_named(tmp_path, files)


def test_the_channel_limit(tmp_path):
    material = load(tmp_path, {f"layer{i}.png": noise(4) for i in range(4)})
    assert material.texels.shape[2] == 16
    with pytest.raises(ValueError, match=r"17 channels.* 16: ao.png \(1\), layer0.png \(4\)"):
        load(tmp_path, {"ao.png": GREY})
    with pytest.raises(ValueError, match=r"at least 31 channels.* 16: ao.png, .* and 11 more"):
        load_named(tmp_path, [f"layer{i}.png" for i in range(4, 30)])


def test_paths_that_hold_no_material(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent: no such file or folder"):
        load_material(tmp_path / "absent")
    with pytest.raises(ValueError, match=r"no texture maps in .*: it is empty"):
        load_material(tmp_path)
    for name in ("a.GLB", "a.gltf", "a.json"):
        (tmp_path / name).touch()
        with pytest.raises(ValueError, match=f"{name}: it .*(JSON|header)"):
            load_material(tmp_path / name)
    with pytest.raises(ValueError, match=r"holds only a\.GLB, a\.gltf, a\.json"):
        load_material(tmp_path)


def test_an_image_of_too_many_channels_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"color\.exr has 5 channels"):
        load(tmp_path, {"color.exr": noise(5, np.float32)})


def test_a_damaged_map_fails_the_whole_material(tmp_path):
    (tmp_path / "normal.png").write_text("not a picture")
    with pytest.raises(ValueError, match=r"cannot read .*normal\.png"):
        load(tmp_path, {"color.png": RGB})


@pytest.mark.parametrize("convention", FOLDERS)
def test_saved_materials_load_back(tmp_path, convention):
    material = load_named(tmp_path, FOLDERS[convention])
    save_maps(material.texels, material.maps, tmp_path / "new/folder")
    again = load_material(tmp_path / "new/folder")
    assert_array_equal(again.texels, material.texels, strict=True)
    assert (again.channels, again.alpha_channel) == (material.channels, material.alpha_channel)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float16, np.float32])
def test_any_layout_loads_back(tmp_path, dtype):
    is_float = np.issubdtype(dtype, np.floating)
    texels = noise(12, dtype)
    texels[..., 1:3] = texels[..., :1]  # grey
    texels[..., 3] = 1 if is_float else np.iinfo(dtype).max  # opaque
    maps = [Map("zinc", 0, 4), Map("preview", 4, 2), Map("orm", 6, 4), Map("roughness", 10, 1)]
    maps.append(Map("color", 11, 1))
    paths = save_maps(texels, maps, tmp_path)
    assert paths[1] == tmp_path / ("04_preview.exr" if is_float else "04_preview.png")
    again = load_material(tmp_path)
    assert_array_equal(again.texels, texels)
    assert [Map(entry.name, entry.first, entry.count) for entry in again.maps] == maps


def test_an_export_with_a_map_removed_keeps_the_gap(tmp_path):
    maps = [Map("color", 0, 3), Map("normal", 3, 3), Map("roughness", 6, 1)]
    save_maps(noise(7), maps, tmp_path)[1].unlink()
    gap = ("unused3", "unused4", "unused5")
    assert load_material(tmp_path).channels == (*COLOR, *gap, "roughness")


def test_saving_among_other_images_warns(tmp_path):
    write_image(tmp_path / "03_orm.png", RGB)
    with pytest.warns(UserWarning, match=r"also holds 03_orm\.png"):
        save_maps(RGB, [Map("color", 0, 3)], tmp_path)


@pytest.mark.parametrize(
    "name", ["../up", "a/../../up", "a\\b", "C:x", "..", "", "a\0b", "a\nb", "\udc80", "n" * 249, 7]
)
def test_unsafe_names_write_nothing(tmp_path, name):
    with pytest.raises(ValueError, match="not a plain file name"):
        save_maps(noise(4), [Map("color", 0, 3), Map(name, 3, 1)], tmp_path / "a/b")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("texels", "maps", "cause"),
    [
        (noise(2), [Map("a", 0, 1), Map("a", 1, 1)], "several maps are named 'a'"),
        (noise(2), [Map("a", 0, 2), Map("b", 1, 1)], "once each"),
        (noise(2), [Map("a", -1, 2)], "once each"),
        (noise(2), [], "once each"),
        (noise(5), [Map("a", 0, 5)], "1 to 4 channels"),
        (noise(1).astype(np.int32), [Map("a", 0, 1)], "got int32"),
    ],
)
def test_bad_layouts_write_nothing(tmp_path, texels, maps, cause):
    with pytest.raises(ValueError, match=cause):
        save_maps(texels, maps, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_saving_does_not_follow_a_link_out_of_the_folder(tmp_path):
    outside = tmp_path / "outside"
    outside.write_text("kept")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/00_color.png").symlink_to(outside)
    save_maps(RGB, [Map("color", 0, 3)], tmp_path / "out")
    assert outside.read_text() == "kept"


def test_maps_whose_names_differ_get_a_note(tmp_path):
    grey = np.arange(16, dtype=np.uint8).reshape(4, 4)
    material = load(tmp_path, {"brick_roughness.png": grey, "wood_ao.png": grey})
    assert "as one material, though their names differ" in material.describe()


def test_srgb_beside_a_float_map_is_saved_as_png(tmp_path):
    texels = np.random.default_rng(0).integers(0, 256, (4, 4, 4)).astype(np.float32) / 255
    paths = save_maps(texels, [Map("color", 0, 3, srgb=True), Map("height", 3, 1)], tmp_path)
    assert [path.suffix for path in paths] == [".png", ".exr"]
    loaded = load_material(tmp_path)
    assert loaded.maps[0].srgb
    np.testing.assert_allclose(loaded.texels, texels, atol=1e-7)
