"""The .lkt file."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from lightkiln import textures
from lightkiln.bench.texture_cases import CASES, Case
from lightkiln.reference import textures as reference
from lightkiln.textures.synthetic import brick_wall

STORED = Path(__file__).parent / "data"


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "wall.lkt"
    textures.Texture(Case((24, 16), 4).model(), "cpu").save(path)
    return path


def read_with_numpy(path):
    """The file's header and tensors, read as docs/file-formats.md says."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    index = json.loads(data[8:start])
    header = json.loads(index.pop("__metadata__")["lightkiln"])
    dtypes = {"U8": "u1", "I8": "i1", "F16": "<f2", "F32": "<f4", "U32": "<u4"}
    tensors = {
        name: np.frombuffer(
            data[start:][slice(*entry["data_offsets"])], dtypes[entry["dtype"]]
        ).reshape(entry["shape"])
        for name, entry in index.items()
    }
    return header, tensors


@pytest.mark.parametrize("case", CASES[:3], ids=str)
def test_a_file_round_trips(case, device, tmp_path):
    texture, path = textures.Texture(case.model(), device), tmp_path / "brique é.LKT"
    texture.save(path)
    loaded = textures.load(str(path), device)
    assert (loaded.size, loaded.dtype, loaded.model.labels) == (
        case.size,
        case.dtype,
        texture.model.labels,
    )
    np.testing.assert_array_equal(loaded.decode().numpy(), texture.decode().numpy())
    assert texture.nbytes == path.stat().st_size


def test_weights_and_header_take_under_20_kb():
    texture = textures.compress(brick_wall(32), steps=1, device="cpu")
    assert texture.nbytes - texture.model.fine.nbytes - texture.model.coarse.nbytes < 20_000


def test_numpy_alone_decodes_a_file(saved):
    header, tensors = read_with_numpy(saved)
    del tensors["crc32"]
    decoded = reference.decode(reference.Model(tuple(header["size"]), **tensors), header["dtype"])
    assert abs(decoded.astype(int) - textures.load(saved, "cpu").decode().numpy()).max() <= 1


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
    header, tensors = read_with_numpy(saved)
    safetensors.numpy.save_file(tensors, saved, {"lightkiln": json.dumps(header | {"version": 99})})
    with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
        textures.load(saved)


def test_missing_files_and_folders_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        textures.load(tmp_path / "absent")
    with pytest.raises(OSError, match="not a file"):
        textures.load(tmp_path)
