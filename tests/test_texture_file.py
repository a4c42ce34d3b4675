"""The .lkt file."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import numpy_decoder
from lightkiln import textures
from lightkiln.bench.texture_cases import CASES, Case
from lightkiln.container import Format
from lightkiln.textures.synthetic import brick_wall

STORED = Path(__file__).parent / "data"


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "wall.lkt"
    textures.Texture(Case((24, 16), 4, mips="shared").model(), "cpu").save(path)
    return path


@pytest.mark.parametrize("case", [*CASES[:3], *CASES[-5:]], ids=str)
def test_a_file_round_trips(case, device, tmp_path):
    texture, path = textures.Texture(case.model(), device), tmp_path / "brique é.LKT"
    texture.save(path)
    loaded = textures.load(str(path), device)
    assert (loaded.size, loaded.dtype, loaded.model.labels) == (
        case.size,
        case.dtype,
        texture.model.labels,
    )
    for level in range(texture.levels):
        np.testing.assert_array_equal(loaded.decode(level).numpy(), texture.decode(level).numpy())
    assert texture.nbytes == path.stat().st_size


def test_weights_and_header_take_under_20_kb():
    texture = textures.compress(brick_wall(32), steps=1, device="cpu")
    assert texture.nbytes - texture.model.latents.nbytes < 20_000


@pytest.mark.parametrize("case", [CASES[4], *CASES[-6:]], ids=str)
def test_numpy_alone_decodes_a_file(case, tmp_path):
    texture = textures.Texture(replace(case, weights="int8").model(), "cpu")
    texture.save(tmp_path / "wall.lkt")
    levels = list(numpy_decoder.levels(tmp_path / "wall.lkt"))
    assert len(levels) == texture.levels
    for level, values in enumerate(levels):
        np.testing.assert_allclose(texture.decode(level, "float32").numpy(), values, atol=2e-6)


def test_version_3_still_opens(device):
    path, expected = STORED / "texture-v3.lkt", np.load(STORED / "texture-v3.npy")
    texture = textures.load(path, device)
    assert texture.model.features == (6, 4, 2)
    for found in (next(numpy_decoder.levels(path)), texture.decode(0, "float32").numpy()):
        np.testing.assert_allclose(found, expected, atol=0.01)


def test_version_2_still_opens(device):
    path = STORED / "texture-v2.lkt"
    texture, expected = textures.load(path, device), np.load(STORED / "texture-v2.npy")
    assert (texture.levels, texture.hdr, texture.alpha_channel) == (
        5,
        (True,) * 3 + (False,) * 2,
        4,
    )
    assert (texture.maps[0].bc_format, texture.maps[1].first) == ("BC6", 4)
    for levels in (numpy_decoder.levels(path), (texture.decode(n).numpy() for n in range(5))):
        found = np.concatenate([level.reshape(-1, 5) for level in levels])
        np.testing.assert_allclose(found, expected, rtol=0.01, atol=0.01)


def test_version_1_still_opens(device):
    texture = textures.load(STORED / "texture-v1.lkt", device)
    assert [entry.name for entry in texture.maps] == [
        "color",
        "normal",
        "occlusion",
        "roughness",
        "height",
    ]
    assert (texture.channels[3], texture.alpha_channel) == ("normal.x", 8)
    assert abs(texture.decode().numpy().astype(int) - np.load(STORED / "texture-v1.npy")).max() <= 1


def test_every_truncation_is_refused(saved):
    data = saved.read_bytes()
    for length in [0, 1, 7, 8, 9, 100, *range(500, len(data), 997), len(data) - 1]:
        saved.write_bytes(data[:length])
        cause = "truncated" if length >= 100 else ""
        with pytest.raises(ValueError, match=rf"wall\.lkt: .*{cause}"):
            textures.load(saved, "cpu")


def test_a_changed_byte_never_changes_the_texture_silently(saved):
    data, original = saved.read_bytes(), textures.load(saved, "cpu")
    random = np.random.default_rng(0)
    outcomes = set()
    for place in [*range(0, 1000, 3), *random.integers(1000, len(data), 50)]:
        damaged = bytearray(data)
        damaged[place] ^= 1 << random.integers(8)
        saved.write_bytes(damaged)
        try:
            loaded = textures.load(saved, "cpu")
        except ValueError as error:
            outcomes.add(str(error).partition(": ")[0])
        else:
            assert loaded.model.labels == original.model.labels
            np.testing.assert_array_equal(loaded.decode().numpy(), original.decode().numpy())
    assert outcomes == {f"cannot load {saved}"}


@pytest.mark.parametrize(
    "contents",
    [
        b"\x89PNG\r\n\x1a\n" + bytes(64),
        b"plain text, and more of it",
        safetensors.numpy.save({"weight": np.zeros(3)}),
    ],
    ids=["png", "text", "safetensors"],
)
def test_a_foreign_file_is_named(contents, saved):
    saved.write_bytes(contents)
    with pytest.raises(ValueError, match=r"wall\.lkt: it is not a lightkiln texture"):
        textures.load(saved)


def test_a_newer_version_says_to_upgrade(saved):
    header, tensors = numpy_decoder.read(saved)
    safetensors.numpy.save_file(tensors, saved, {"lightkiln": json.dumps(header | {"version": 99})})
    with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
        textures.load(saved)


def test_missing_files_and_folders_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        textures.load(tmp_path / "absent")
    with pytest.raises(OSError, match="not a file"):
        textures.load(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"size": [16384, 16384]},
        {"size": [24]},
        {"cell": 3},
        {"cell": 2},
        {"features": []},
        {"features": [[16, 16]]},
        {"features": [[16.0, 16], [2, 2]]},
        {"features": [[16, 16, 2], [22, 2]]},
        {"features": [[16, 16, 4], [22, 2]]},
        {"hdr": [4]},
        {"hdr": "all"},
        {"maps": []},
    ],
    ids=str,
)
def test_a_header_that_does_not_fit_its_tensors_is_refused(change, saved):
    header, tensors = numpy_decoder.read(saved)
    del tensors["crc32"]
    Format(header.pop("format"), header.pop("version"), "").write(saved, header | change, tensors)
    with pytest.raises(ValueError, match=r"cannot load .*wall\.lkt: "):
        textures.load(saved, "cpu")
