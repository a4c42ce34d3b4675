import base64
import io
import json
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from lightkiln.textures import Map, Material, block_quality, compress, write_report
from lightkiln.textures.report_pictures import CROP_SIDE, OVERVIEW_SIDE, views
from lightkiln.textures.synthetic import brick_wall

pytest.importorskip("matplotlib")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.images, self.text = set(), set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()
        if source := dict(attributes).get("src"):
            assert source.startswith("data:image/png;base64,")
            self.images.append(pixels(base64.b64decode(source.partition(",")[2])))

    def handle_data(self, data):
        self.text += data


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))


def lone(texels, name="color"):
    count = texels.shape[2]
    return Material(texels, tuple("rgba"[:count]), (Map(name, 0, count),), None, ())


def report(folder, material):
    texture = compress(material, steps=20, device="cpu")
    return write_report(texture, material, folder / "r.html", rates=()), Page(folder / "r.html")


@pytest.fixture(scope="module")
def wall():
    material = brick_wall(32)
    return compress(material, 4, 30, device="cpu"), material


def test_the_page_shows_what_compare_measures(tmp_path, wall, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)  # its state is the caller's
    texture, material = wall
    figures = write_report(texture, material, tmp_path / "r.html", rates=())
    assert json.loads(json.dumps(figures, allow_nan=False)) == figures
    comparison, page = texture.compare(material), Page(tmp_path / "r.html")
    assert figures["psnr"] == figures["levels"][0]["psnr"] == comparison.psnr()
    assert figures["file_bits_per_texel"] == 8 * texture.nbytes / 32**2
    assert figures["curve"] == []
    assert f"{texture.nbytes:,} bytes" in page.text
    for entry in texture.maps:
        assert f"{entry.name}: {comparison.psnr(entry):.2f} dB" in page.text
    for name in ("BC1", "BC7"):
        assert figures["blocks"][name]["psnr"] == block_quality(material, name).psnr
        assert f"{figures['blocks'][name]['psnr']:.2f} dB" in page.text

    _plot, _scale, source, decoded, *_ = page.images
    assert np.array_equal(source, material.texels[..., :3])
    assert np.array_equal(decoded, comparison.image[..., :3])
    assert f"{abs(source.astype(int) - decoded).max()} of 255" in page.text


def test_the_curve_is_fresh_runs(tmp_path, wall):
    seen = []
    figures = write_report(*wall, tmp_path / "r.html", rates=(4, 1), steps=30, progress=seen.append)
    low, same = figures["curve"]
    assert (low["bits_per_texel"], {now.steps for now in seen}) == (1, {30})
    assert low["bytes"] < same["bytes"] == figures["bytes"]
    assert same["psnr"] == figures["psnr"]


@pytest.mark.parametrize("ignore_masked", [False, True])
def test_the_curve_has_the_textures_own_mask(tmp_path, ignore_masked):
    texels = brick_wall(32).texels[..., :4].copy()
    texels[:16, :, 3] = 0
    material, options = lone(texels), {"steps": 200, "ignore_masked": ignore_masked}
    texture = compress(material, 4, alpha_channel=3, device="cpu", **options)
    figures = write_report(texture, material, tmp_path / "r.html", rates=(4,), **options)
    assert figures["curve"][0]["psnr"] == figures["psnr"]


def test_names_stay_text(tmp_path):
    name = '<script>"$\\frac{$" & {0}</script>'
    _, page = report(tmp_path, lone(brick_wall(32).texels[..., :4].copy(), name))
    assert page.text.count(name) == 2
    assert "script" not in page.tags
    assert "href" not in page.attributes


def test_an_exact_result_is_none(tmp_path):
    figures, page = report(tmp_path, lone(np.full((1, 1, 1), 7, np.uint8)))
    assert figures["psnr"] is figures["maps"]["color"] is figures["blocks"]["BC7"]["psnr"] is None
    assert "color: exact" in page.text


def test_signed_values_have_no_block_points(tmp_path):
    texels = brick_wall(32).texels[..., 8:].astype(np.float32) - 100
    figures, page = report(tmp_path, lone(texels, "<height>"))
    assert figures["blocks"] == {}
    assert "no block compression figure, as '<height>'" in page.text
    assert "tone-mapped" in page.text


def test_mistakes_are_found_before_training(tmp_path, wall, monkeypatch):
    texture, material = wall
    monkeypatch.setattr("lightkiln.textures.report.compress", pytest.fail)
    path = tmp_path / "r.html"
    with pytest.raises(ValueError, match=r"must be \[32, 32, 9\].*got \[16, 32, 9\]"):
        write_report(texture, replace(material, texels=material.texels[:16]), path)
    with pytest.raises(ValueError, match="bits_per_texel"):
        write_report(texture, material, path, rates=(2, 1000))
    with pytest.raises(FileNotFoundError):
        write_report(texture, material, tmp_path / "absent/r.html")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"lightkiln\[report\]"):
        write_report(texture, material, path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("x", "y"), [(0, 0), (4321, 130), (8190, 300)])
def test_one_bad_texel_of_a_large_map_stays_visible(x, y):
    source = np.zeros((301, 8191, 1), np.uint8)
    decoded = source.copy()
    decoded[y, x] = 51
    result = views(source, decoded, hdr=False, linear_color=False)
    assert (result.worst, result.largest_error) == ((x, y), pytest.approx(0.2))
    whole, crop = pixels(result.whole[2]), pixels(result.crop[2])
    assert max(whole.shape) <= OVERVIEW_SIDE
    assert np.argwhere(whole[..., 0] > 240).tolist() == [[y // result.shrink, x // result.shrink]]
    assert crop.shape[:2] == (CROP_SIDE, CROP_SIDE)
    assert (crop[..., 0] > 240).sum() == 1


def test_hdr_is_tone_mapped_for_the_eye_and_for_the_error():
    source = np.float32([[[0], [1], [3], [999]]])
    result = views(source, source * np.float32([[1], [3], [1], [2]]), hdr=True, linear_color=True)
    assert pixels(result.whole[0])[0, :, 0].tolist() == [0, 188, 225, 255]
    assert (result.worst, result.largest_error) == ((1, 0), 0.25)
