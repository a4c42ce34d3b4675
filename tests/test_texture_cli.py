"""`lightkiln textures`, as a user runs it."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lightkiln import textures
from lightkiln.images import read_image, write_image
from lightkiln.textures.synthetic import brick_wall

WALL = brick_wall(32).texels


@pytest.fixture
def command(python):
    def run(*arguments, fails=False):
        result = python("-m", "lightkiln", "textures", *arguments)
        assert (result.returncode != 0) == fails, result.stderr
        return json.loads(result.stdout) if "--json" in arguments and not fails else result

    return run


@pytest.fixture
def manifest(tmp_path):
    Image.fromarray(WALL[..., :3]).save(tmp_path / "paint.png")
    Image.fromarray(WALL[::2, ::2, 2::-1]).save(tmp_path / "paint1.png")
    Image.fromarray(WALL[..., 3:6]).save(tmp_path / "bumps.png")
    entries = [
        {"fileName": "paint.png", "isSRGB": True, "bcFormat": "BC1"},
        {"fileName": "paint1.png", "name": "paint", "mipLevel": 1},
        {"fileName": "bumps.png", "name": "../../up", "channelSwizzle": "RG", "firstChannel": 4},
    ]
    (tmp_path / "wall.json").write_text(json.dumps({"textures": entries}))
    return tmp_path / "wall.json"


def test_a_manifest_goes_to_a_file_and_on_to_images_and_a_report(
    command, manifest, tmp_path, device
):
    file, common = tmp_path / "wall.lkt", ("--device", device, "--json")
    summary = command("compress", manifest, "-o", file, "--steps", 400, *common)
    assert len(summary["level_psnr"]) == 6  # as the manifest supplies a mip
    facts = command("info", file, "--json")
    assert (facts["size"], facts["levels"], facts["bytes"]) == ([32, 32], 6, file.stat().st_size)
    assert "32x32 texels of uint8 in 6 levels" in command("info", file).stdout

    before = set(tmp_path.rglob("*"))
    command("decompress", file, "-o", tmp_path / "out", *common)
    assert all(path.is_relative_to(tmp_path / "out") for path in set(tmp_path.rglob("*")) - before)
    restored, texture = textures.load_material(tmp_path / "out"), textures.load(file, device)
    for level, image in enumerate([restored.texels, *textures.generate_mips(restored)]):
        np.testing.assert_array_equal(image, texture.decode(level).numpy())

    paths = command("decompress", file, "-o", tmp_path / "dds", "--format", "DDS", *common)["files"]
    assert [Path(path).read_bytes()[128] for path in paths] == [72, 83]  # BC1_UNORM_SRGB, BC5_UNORM
    assert abs(read_image(paths[0])[..., :3].astype(int) - restored.texels[..., :3]).mean() < 10
    part = ("--level", 1, "--region", "2,3,5,4")
    paths = command("decompress", file, "-o", tmp_path / "part", *part, *common)["files"]
    np.testing.assert_array_equal(read_image(paths[0]), texture.decode(1).numpy()[3:7, 2:7, :3])

    page = tmp_path / "wall.html"
    figures = command("report", file, manifest, "-o", page, "--rates", 2, "--steps", 20, *common)
    assert [level["psnr"] for level in figures["levels"][:3]] == pytest.approx(
        summary["level_psnr"][:3]
    )
    assert "<h2>Levels</h2>" in page.read_text()


def test_hdr_goes_to_a_file_and_back(command, tmp_path):
    light = (2.0 ** (WALL[..., :3] / 12)).astype(np.float32)
    light[0, 0, 0] = 1e6
    write_image(tmp_path / "sky.exr", light.clip(0, 1e6) / 8)
    result = command("compress", tmp_path / "sky.exr", "-o", tmp_path / "sky.lkt", "--steps", 400)
    assert "notice: clamped 1 value" in result.stderr
    assert " HDR " in command("info", tmp_path / "sky.lkt").stdout
    [path] = command("decompress", tmp_path / "sky.lkt", "-o", tmp_path / "out", "--json")["files"]
    assert np.median(abs(np.log2(8 * read_image(path) / light))) < 0.2
    page = tmp_path / "sky.html"
    command("report", tmp_path / "sky.lkt", tmp_path / "sky.exr", "-o", page, "--rates", "none")
    assert "An HDR value x counts as" in page.read_text()


def test_each_tile_gets_a_file_and_a_bad_one_stops_no_other(command, tmp_path):
    tiles = tmp_path / "tiles"
    tiles.mkdir()
    for tile in (1001, 1002, 1011):
        Image.fromarray(WALL[..., :3]).save(tiles / f"hero_BaseColor.{tile}.png")
    (tiles / "hero_BaseColor.1002.png").write_bytes(b"no image")
    result = command("compress", tiles, "-o", tmp_path / "hero.lkt", "--steps", 5, fails=True)
    assert "error: 1 of 3 materials failed; 1002: " in result.stderr
    assert sorted(path.name for path in tmp_path.glob("*.lkt")) == [
        "hero.1001.lkt",
        "hero.1011.lkt",
    ]
    command("compress", tiles, "-o", f"{tmp_path}/new/", "--steps", 5, "--material", 1011)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["1011.lkt"]


def test_what_is_left_out_of_the_loss_is_left_out_of_the_figures(command, tmp_path):
    shown = np.indices((32, 32, 1))[0] < 16
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    color = np.dstack([np.where(shown, WALL[..., :3], noise), 255 * shown]).astype(np.uint8)
    Image.fromarray(color).save(tmp_path / "leaf_color.png")
    Image.fromarray(noise).save(tmp_path / "leaf_normal.png")
    file, options = tmp_path / "leaf.lkt", ("--ignore-masked", "--json")
    summary = command(
        "compress", tmp_path, "-o", file, "--steps", 300, "--loss-weight", "normal=0", *options
    )
    assert summary["psnr"] == pytest.approx(summary["maps"][0]["psnr"])
    figures = command(
        "report", file, tmp_path, "-o", tmp_path / "r.html", "--rates", "none", *options
    )
    assert 35 < figures["maps"]["color"] == pytest.approx(summary["psnr"])


def test_the_quality_of_block_compression_can_be_the_target(command, tmp_path):
    Image.fromarray(brick_wall(96).texels[..., 3:6]).save(tmp_path / "wall.png")
    options = ("--psnr", "bc7", "--steps", 1600, "--json")
    summary = command("compress", tmp_path / "wall.png", "-o", tmp_path / "wall.lkt", *options)
    blocks = textures.block_quality(textures.load_material(tmp_path / "wall.png"), "BC7")
    assert blocks.psnr <= summary["psnr"] <= blocks.psnr + 0.5


def test_a_flat_map_meets_block_compression_that_is_exact(command, tmp_path):
    Image.fromarray(np.full((8, 8), 77, np.uint8)).save(tmp_path / "rough.png")
    options = ("--psnr", "bc7", "--steps", 30, "--json")
    summary = command("compress", tmp_path / "rough.png", "-o", tmp_path / "flat.lkt", *options)
    assert summary["psnr"] is None


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("compress {manifest} -o {manifest}", "would replace a material's file"),
        ("compress {manifest} -o {out} --bits 4 --psnr 40", "only one of"),
        ("compress {manifest} -o {out} --psnr high", "--psnr must be a number, bc1 or bc7"),
        ("compress {manifest} -o {out} --features 8", "--features must be like 16,16"),
        ("compress {manifest} -o {out} --material roof", "roof"),
        ("decompress {file} -o {out} --level 1", "there are no mips"),
        ("decompress {file} -o {out} --region 0,0,99,1", "region's width must be"),
        ("decompress {file} -o {out} --bc BC9", "BC9"),
        ("report {file} {manifest} -o {out}", "as the texture is"),
        ("report {file} {manifest} -o {file}", "would replace the texture"),
        ("info {manifest}", "it is not a lightkiln texture"),
    ],
)
def test_bad_input_ends_with_a_line_and_writes_nothing(command, manifest, tmp_path, words, cause):
    places = {"manifest": manifest, "file": tmp_path / "wall.lkt", "out": tmp_path / "out"}
    textures.compress(WALL, steps=1, device="cpu").save(places["file"])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = command(*(word.format_map(places) for word in words.split()), fails=True)
    assert cause in result.stderr.splitlines()[-1].removeprefix("error: ")
    assert "Traceback" not in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
