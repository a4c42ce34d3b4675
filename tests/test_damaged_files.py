"""One input for each way in which a file can claim too much, or mislead its reader."""

import json
import os
import struct
import tracemalloc
import zlib
from functools import partial
from random import Random

import numpy as np
import OpenImageIO as oiio
import pytest
from PIL import Image

import lightkiln as lk
from lightkiln.images import read_image, resize_image
from lightkiln.spheres.views import draw
from mutation import samples
from mutation.files import opened, png, sealed
from mutation.sandbox import LOADED, REFUSED, Sandbox


@pytest.fixture(scope="module")
def sandbox():
    yield (sandbox := Sandbox())
    sandbox.close()


@pytest.fixture
def attempt(sandbox, tmp_path):
    """Writes a sample, lets `damage` at a copy, and tries that under the caps."""

    def run(reader, write, damage):
        for name in "sound", "damaged":
            (tmp_path / name).mkdir()
        sound, damaged = write(tmp_path / "sound"), write(tmp_path / "damaged")
        damage(damaged)
        return sandbox.attempt(reader, damaged, sound)

    return run


@pytest.fixture
def refusal(attempt):
    def run(*arguments):
        verdict, message = attempt(*arguments)
        assert verdict == REFUSED, message
        return message

    return run


def replacing(old, new, name=""):
    def damage(path):
        data = (path / name).read_bytes()
        assert old in data
        (path / name).write_bytes(data.replace(old, new))

    return damage


def packing(code, old, new):
    return replacing(struct.pack(code, *old), struct.pack(code, *new))


def flat_png(side, bits, color_type, rows, *chunks):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, bits, color_type, 0, 0, 0)
    return png([header, *chunks, b"IDAT" + zlib.compress(rows), b"IEND"])


def png_of_a_few_rows(path):
    """Enough of them that OpenImageIO finds the size plausible."""
    rows = (b"\0" + Random(at).randbytes(8 * 16384) for at in range(4))
    path.write_bytes(flat_png(16384, 16, 6, b"".join(rows)))


def tiff_sizes(path):
    """In a file from OpenImageIO, the width and the height."""
    for tag, side in (256, 24), (257, 16):
        packing("<HHII", (tag, 3, 1, side), (tag, 3, 1, 16384))(path)


def exr_tiles(path):
    mark = b"tiledesc\0\x09\0\0\0"
    replacing(mark + struct.pack("<II", 16, 16), mark + struct.pack("<II", 16384, 16384))(path)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("png", png_of_a_few_rows),
        ("jpeg", packing(">HH", (16, 24), (16384, 16384))),
        ("progressive-jpeg", packing(">HH", (16, 24), (16384, 16384))),
        ("webp", packing("<HH", (24, 16), (16383, 16383))),
        ("gif", packing("<HH", (24, 16), (16384, 16384))),
        ("jp2", packing(">II", (24, 16), (16384, 16384))),
        ("tga", packing("<HH", (24, 16), (16384, 16384))),
        ("bmp", packing("<ii", (24, 16), (16384, 16384))),
        ("dds", packing("<II", (16, 24), (16384, 16384))),
        ("hdr", replacing(b"-Y 16 +X 24", b"-Y 16384 +X 16384")),
        ("pfm", replacing(b"24 16", b"16384 16384")),
        ("exr", packing("<ii", (23, 15), (16383, 16383))),
        ("tiled-exr", exr_tiles),
        ("tiff", tiff_sizes),
        ("tiled-tiff", tiff_sizes),
    ],
)
def test_a_small_image_that_claims_gigabytes_is_refused(refusal, name, damage):
    assert refusal("image", samples.IMAGES[name], damage).startswith("cannot read")


def test_a_flat_image_past_the_limit_on_expansion_loads_if_it_is_whole(tmp_path):
    side, file = 4800, tmp_path / "flat.png"
    file.write_bytes(flat_png(side, 1, 3, bytes(side * (side // 8 + 1)), b"PLTE\1\2\3"))
    pixels = read_image(file)
    assert pixels.nbytes > max(64 * 2**20, 2048 * file.stat().st_size)
    assert pixels[-1, -1].tolist() == [1, 2, 3]


@pytest.mark.parametrize("tile", [0, 512])
def test_so_does_an_exr_of_rows_or_of_tiles(tmp_path, tile):
    image, file = oiio.ImageBuf(np.ones((2500, 2500, 3), np.float16)), tmp_path / "flat.exr"
    image.specmod().attribute("compression", "dwab")
    image.set_write_tiles(tile, tile)
    assert image.write(str(file))
    pixels = read_image(file)
    assert pixels.nbytes > max(64 * 2**20, 2048 * file.stat().st_size)
    assert (pixels == 1).all()


def test_the_limit_on_expansion_is_given_and_openimageio_is_left_as_it_was(tmp_path):
    usual, file = oiio.get_int_attribute("limits:imagesize_MB"), tmp_path / "flat.webp"
    Image.new("RGB", (4800, 4800)).save(file, lossless=True, method=0)
    with pytest.raises(ValueError, match=r"flat\.webp: .* 64 MB limit"):
        read_image(file)
    assert oiio.get_int_attribute("limits:imagesize_MB") == usual


def test_a_name_within_an_image_that_is_not_utf8_is_damage(refusal):
    damage = replacing(b"chlist", b"chl\xffst")
    assert "damaged" in refusal("image", samples.IMAGES["exr"], damage)


@pytest.mark.parametrize("name", ["color/1.png", "depth/1.npy", "sequence.json"])
def test_a_pipe_is_not_waited_for(refusal, name):
    def damage(folder):
        (folder / name).unlink()
        os.mkfifo(folder / name)

    assert "not a regular file" in refusal("sequence", samples.sequence, damage)


@pytest.mark.parametrize(
    ("form", "old", "new"),
    [
        ("ascii", b"vertex 6", b"vertex 900000000"),
        ("ascii", b"vertex 6", b"vertex -6"),
        ("binary_little_endian", b"face 2", b"face 900000000"),
        ("binary_little_endian", b"element face", b"element empty 99999999999\nelement face"),
    ],
)
def test_a_ply_file_must_hold_what_it_counts(refusal, form, old, new):
    assert "mesh.ply" in refusal("cloud", partial(samples.ply, form), replacing(old, new))


def test_the_length_of_a_ply_list_is_not_allocated(tmp_path):
    """A cap would not show it, as plyfile takes any failure for the end of the file."""
    file = samples.ply("binary_little_endian", tmp_path)
    packing("<2i", (3, 0), (2**26, 0))(file)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="truncated or damaged"):
            lk.spheres.load(file)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_ply_header_has_a_limit(refusal):
    many = b"".join(b"element e%d 0\n" % at for at in range(4096))
    damage = replacing(b"end_header", many + b"end_header")
    assert "limit of 4096" in refusal("cloud", samples.our_ply, damage)


def test_the_points_of_a_scene_must_hold_what_they_count(refusal):
    damage = replacing(
        b"end_header", b"element a 900000000\nproperty list int int b\nend_header", "points.ply"
    )
    assert "cannot hold" in refusal("scene", samples.nerfstudio, damage)


@pytest.mark.parametrize(
    ("old", "new"), [(b"1), }" + b" " * 20, b"1" + b"0" * 20 + b"), }"), (b"NUMPY\1", b"NUMPY\2")]
)
def test_an_array_or_its_header_of_a_huge_size_is_refused(refusal, old, new):
    damage = replacing(old, new, "depth/0.npy")
    assert "not a whole NumPy array" in refusal("sequence", samples.sequence, damage)


def test_an_array_has_the_sides_of_an_image(refusal):
    def damage(folder):
        np.save(folder / "depth/0.npy", np.zeros((1, 16385), np.uint8))

    assert "limit is 16384" in refusal("sequence", samples.sequence, damage)


def test_a_manifest_cannot_blow_small_images_up(refusal):
    damage = replacing(b'"width": 24, "height": 16', b'"width": 16384, "height": 16384')
    assert "enlarged to 16384x16384" in refusal("material", samples.manifest, damage)


def test_a_stretch_along_x_costs_what_its_pixels_do(attempt):
    damage = replacing(b'"width": 24', b'"width": 16384')
    assert attempt("material", samples.manifest, damage) == (LOADED, "")
    pixels = np.float32([[[0], [4]], [[8], [12]]])
    assert resize_image(pixels, (4, 2))[..., 0].tolist() == [[0, 1, 3, 4], [8, 9, 11, 12]]


def test_a_flat_box_cannot_have_a_background(refusal):
    def damage(file):
        with np.load(file) as arrays:
            changed = {**arrays, "radius": [1e-9, 1, 1]}
        np.savez(file, **changed)

    assert "three dimensions" in refusal("grid", partial(samples.svox2, np.savez), damage)


def resealed(name, folder, place, value):
    """A stored file with another value at a path through its header, or in a tensor."""
    header, tensors = opened(samples.stored_bytes(samples.DATA / name))
    if place in tensors:
        tensors[place] = value(tensors[place])
    else:
        *parents, last = (int(key) if key.isdigit() else key for key in place.split("/"))
        parent = header
        for key in parents:
            parent = parent[key]
        parent[last] = value
    (folder / name).write_bytes(sealed(header, tensors))
    return folder / name


@pytest.mark.parametrize(
    ("name", "place", "value", "cause"),
    [
        ("texture-v1.lkt", "size", [24], "header is damaged"),
        ("texture-v2.lkt", "dtype", "(,)u1", "dtype must be one of"),
        ("texture-v2.lkt", "biases", lambda old: old * np.nan, "biases .* not finite"),
        ("texture-v2.lkt", "weights", lambda old: np.full(old.shape, 255, "u1"), "not finite"),
        ("voxels-v2.lkv", "center/0", 10**400, "header is damaged"),
        ("voxel-fit-v2.checkpoint", "poses", lambda old: old * 2, "orthonormal"),
        ("voxel-fit-v2.checkpoint", "poses", lambda old: old.astype("i4"), "its poses"),
        ("voxel-fit-v2.checkpoint", "shape", [1290] * 3, "do not fit its recipe"),
        ("voxel-fit-v2.checkpoint", "options/step_size", 0.01, "do not fit its recipe"),
        ("voxel-fit-v2.checkpoint", "position/rays_drawn", 2**63, "count of rays"),
        ("voxel-fit-v1.checkpoint", "recipe/records", 2**28, "not the one that was asked for"),
        ("voxel-fit-v1.checkpoint", "recipe/stages/2/steps", 10**7, "not the one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_right_checksum_excuses_nothing(tmp_path, name, place, value, cause):
    load = lk.textures.load if name.endswith(".lkt") else lk.voxels.load
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        load(resealed(name, tmp_path, place, value), "cpu")


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("step", 3, "not the end of a round"),
        ("filter.0.weight.2", np.negative, "damaged"),
        ("filter.0.weight.0", lambda old: old + np.float32(1e30), "damaged"),
        ("filter.0.weight.0", np.float64, "damaged"),
    ],
)
def test_a_checkpoint_of_the_upscaler_must_be_one_that_can_resume(
    torch, tmp_path, place, value, cause
):
    from test_upscaler_training import TINY

    file = resealed("upscaler-training-v1.checkpoint.gz", tmp_path, place, value)
    with pytest.raises(ValueError, match=cause):
        lk.torch.upscaling.train(recipe=TINY, checkpoint=file, resume=True, device="cpu")


def test_a_type_that_numpy_lacks_is_damage(tmp_path):
    data = (samples.DATA / "voxels-v2.lkv").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    index = json.loads(data[8:end])
    index["streams"]["dtype"] = "F8_E4M3"
    text = json.dumps(index).encode()
    (tmp_path / "a.lkv").write_bytes(struct.pack("<Q", len(text)) + text + data[end:])
    with pytest.raises(ValueError, match=r"a\.lkv: .*streams has the type F8_E4M3"):
        lk.voxels.load(tmp_path / "a.lkv", "cpu")


@pytest.mark.parametrize("depths", [(None, None), (1, 1e30)])
def test_a_sphere_too_far_for_float32_hides_no_other(depths):
    centers, features = [[0, 0, 0], [3e38, 0, 0]], [[1], [1]]
    cloud = lk.spheres.Cloud(centers, [1, 1], features, [1, 1], 1e-3, *depths, [0])
    camera = lk.Camera.look_at((0, -4, 0), (0, 0, 0), size=(9, 9))
    (color,) = draw(cloud, [camera], "cpu")
    assert color[4, 4, 0] > 0.5 > color[0, 0, 0]
