import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lightkiln.images import read_image
from lightkiln.textures import Map, load_material, save_maps

pytestmark = pytest.mark.filterwarnings("error")

MAPS = [Map("color", 0, 4, srgb=True), Map("height", 4, 1)]
SIZES = [(5, 12), (2, 6), (1, 3), (1, 1)]


def chain():
    random = np.random.default_rng(0)
    return [random.integers(0, 256, (*size, 5), np.uint8) for size in SIZES]


def test_mips_are_numbered_files_in_a_subfolder(tmp_path):
    texels, *mips = chain()
    paths = save_maps(texels, MAPS, tmp_path, mips=mips)
    assert [path.relative_to(tmp_path).as_posix() for path in paths[:4]] == [
        *("00_color.png", "04_height.png"),
        *("mips/00_color.01.png", "mips/04_height.01.png"),
    ]
    for level, color, height in zip((texels, *mips), paths[::2], paths[1::2], strict=True):
        assert_array_equal(np.dstack([read_image(color), read_image(height)]), level, strict=True)
    assert_array_equal(load_material(tmp_path).texels, texels)


def test_all_levels_of_a_map_share_a_file_format(tmp_path):
    texels, mip = np.full((2, 2, 3), 2, np.float32), np.zeros((1, 1, 3), np.float32)
    paths = save_maps(texels, [Map("color", 0, 3, srgb=True)], tmp_path, mips=[mip])
    assert [path.suffix for path in paths] == [".exr", ".exr"]


def test_mips_of_an_earlier_export_bring_a_warning(tmp_path):
    texels, *mips = chain()
    save_maps(texels, MAPS, tmp_path, mips=mips)
    with pytest.warns(UserWarning, match=r"also holds 00_color\.01\.png"):
        save_maps(texels, MAPS, tmp_path)


def test_channels_may_be_left_out(tmp_path):
    texels = chain()[0]
    paths = save_maps(texels, [Map("a", 1, 1), Map("b", 3, 1)], tmp_path)
    assert_array_equal(np.dstack([read_image(path) for path in paths]), texels[..., [1, 3]])


def test_exr_is_linear_but_for_alpha_and_data(tmp_path):
    texels = np.array([[[0, 10, 188, 188, 188]]], np.uint8)
    color, height = map(read_image, save_maps(texels, MAPS, tmp_path, format="exr"))
    assert_allclose(color[0, 0], [0, 0.0030353, 0.5028865, 188 / 255], atol=1e-6)
    assert_allclose(height, 188 / 255, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_png_counts_what_it_clips(tmp_path, dtype):
    texels = np.array([[[-1], [0], [0.25], [1], [7], [np.nan]]], dtype)
    with pytest.warns(UserWarning, match=r"clipped 3 of 6 values of 'height' to \[0, 1\]"):
        (path,) = save_maps(texels, [Map("height", 0, 1)], tmp_path, format="png")
    assert read_image(path).ravel().tolist() == [0, 0, 16384, 65535, 65535, 0]


def test_png_of_linear_colour_is_srgb(tmp_path):
    texels = np.array([[[0.002, 0.5, 1, 0.5]]], np.float32)
    with pytest.warns(UserWarning, match="'color' from linear to sRGB"):
        (path,) = save_maps(texels, [Map("color", 0, 4)], tmp_path, format="png")
    assert_allclose(read_image(path)[0, 0] / 65535, [0.02584, 0.735357, 1, 0.5], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "jpg"}, "format must be"),
        ({"block_formats": "BC7"}, "needs format='dds'"),
        ({"format": "dds", "block_formats": "BC9"}, "BC1 to BC7, got 'BC9'"),
        ({"format": "dds", "block_formats": ["BC7"]}, "BC1 to BC7"),
        ({"format": "dds", "block_formats": {"colour": "BC7"}}, "the maps are color, height"),
        ({"format": "dds", "block_formats": {"color": "BC1"}}, "alpha would be lost"),
        ({"format": "dds", "block_formats": {"color": "BC5"}}, "it has 4 channels"),
        ({"mips": chain()[2:]}, r"level 1 must be uint8 \[2, 6, 5\]"),
        ({"mips": [chain()[1].astype(np.uint16)]}, "got uint16"),
        ({"mips": chain()[1:] + chain()[-1:]}, "at most 3 mips"),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        save_maps(chain()[0], MAPS, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_the_longest_name_leaves_room_for_a_level(tmp_path):
    texels, *mips = chain()
    assert len(save_maps(texels, [Map("n" * 245, 0, 1)], tmp_path, mips=mips)[1].name) == 255
    with pytest.raises(ValueError, match="not a plain file name"):
        save_maps(texels, [Map("n" * 246, 0, 1)], tmp_path, mips=mips)


@pytest.mark.parametrize("target", ["elsewhere", "absent"])
def test_a_linked_mips_folder_is_refused(tmp_path, target):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mips").symlink_to(tmp_path / target)
    texels, *mips = chain()
    with pytest.raises(NotADirectoryError, match="symbolic link"):
        save_maps(texels, MAPS, tmp_path / "out", mips=mips)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["elsewhere", "mips", "out"]


@pytest.mark.parametrize("name", ["00_color.dds", "mips/00_color.01.png"])
def test_a_linked_file_is_replaced_and_not_followed(tmp_path, name):
    outside = tmp_path / "outside"
    outside.write_text("kept")
    (tmp_path / "out/mips").mkdir(parents=True)
    (tmp_path / "out" / name).symlink_to(outside)
    texels, *mips = chain()
    save_maps(texels, MAPS, tmp_path / "out", mips=mips, format=name[-3:])
    assert outside.read_text() == "kept"


def test_one_blocked_path_stops_all_writing(tmp_path):
    (tmp_path / "mips/04_height.03.png").mkdir(parents=True)
    texels, *mips = chain()
    with pytest.raises(IsADirectoryError):
        save_maps(texels, MAPS, tmp_path, mips=mips)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_an_interrupted_dds_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("lightkiln.textures.blocks.encode", interrupt)
    (tmp_path / "00_color.dds").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        save_maps(chain()[0], MAPS, tmp_path, format="dds")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
