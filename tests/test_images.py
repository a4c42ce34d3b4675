import os
import resource
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from cards import decode_png
from lightkiln.images import MAX_SIDE, data_uri, read_image, resize_image, write_image


def noise(count, dtype=np.uint8, size=(24, 40)):
    values = np.random.default_rng(count).random((*size, count))
    if np.issubdtype(dtype, np.floating):
        return (values * 100 - 10).astype(dtype)
    return (values * (np.iinfo(dtype).max + 1)).astype(dtype)


def test_a_data_uri_keeps_straight_alpha():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)
    kind, encoded = data_uri(pixels).split(",")
    assert kind == "data:image/png;base64"
    np.testing.assert_array_equal(decode_png(encoded), pixels / 255)


def grey_png(width, height, bits, rows, extra_chunks=()):
    header = struct.pack(">IIBBBBB", width, height, bits, 0, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = [b"IHDR" + header, *extra_chunks, b"IDAT" + data, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [(".png", np.uint8), (".png", np.uint16), (".tif", np.uint16), (".exr", np.float32)],
)
def test_round_trip_is_exact(tmp_path, suffix, dtype, count):
    pixels = noise(count, dtype)
    write_image(tmp_path / f"image{suffix}", pixels)
    assert_array_equal(read_image(tmp_path / f"image{suffix}"), pixels, strict=True)


def test_half_floats_are_read_as_float32(tmp_path):
    pixels = noise(3, np.float16)
    write_image(tmp_path / "half.exr", pixels)
    assert_array_equal(read_image(tmp_path / "half.exr"), pixels.astype(np.float32), strict=True)


@pytest.mark.parametrize("count", [2, 4])
def test_alpha_is_unassociated_both_ways(tmp_path, count):
    pixels = noise(count)
    write_image(tmp_path / "ours.png", pixels)
    with Image.open(tmp_path / "ours.png") as image:
        assert_array_equal(np.asarray(image), pixels)
    Image.fromarray(pixels).save(tmp_path / "theirs.png")
    assert_array_equal(read_image(tmp_path / "theirs.png"), pixels)


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_palettes_are_expanded(tmp_path, bits):
    image = Image.fromarray(noise(3)).quantize(2**bits)
    image.save(tmp_path / "palette.png", bits=bits)
    assert_array_equal(read_image(tmp_path / "palette.png"), np.asarray(image.convert("RGB")))


@pytest.mark.parametrize(
    ("bits", "row", "expected"),
    [(1, b"\x40", [0, 255]), (2, b"\x1b", [0, 85, 170, 255]), (4, b"\x1f", [17, 255])],
)
def test_few_bits_are_stretched_to_eight(tmp_path, bits, row, expected):
    (tmp_path / "grey.png").write_bytes(grey_png(len(expected), 1, bits, [row]))
    assert read_image(tmp_path / "grey.png").tolist() == [[[value] for value in expected]]


@pytest.mark.parametrize("chunk", [b"gAMA" + struct.pack(">I", 100000), b"iCCPbad\0\0profile"])
def test_colour_metadata_changes_nothing(tmp_path, chunk):
    (tmp_path / "grey.png").write_bytes(grey_png(2, 1, 8, [b"\x40\x80"], [chunk]))
    assert read_image(tmp_path / "grey.png").tolist() == [[[64], [128]]]


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_cmyk_becomes_rgb(tmp_path, suffix):
    path = tmp_path / f"print{suffix}"
    Image.frombytes("CMYK", (40, 24), noise(4).tobytes()).save(path)
    with Image.open(path) as image:
        expected = np.asarray(image.convert("RGB"))
    assert_allclose(read_image(path).astype(int), expected, atol=1)  # The two round differently.


@pytest.mark.parametrize("name", ["LOUD.PNG", "žula 石.png", "100%d?.png"])
def test_unusual_names(tmp_path, name):
    write_image(tmp_path / name, noise(3))
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert_array_equal(read_image(tmp_path / name), noise(3))


def test_a_name_that_is_not_utf8_is_refused(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.png")
    Image.fromarray(noise(3)).save(path)
    with pytest.raises(ValueError, match="not valid UTF-8"):
        read_image(path)


@pytest.mark.parametrize("fraction", [0, 0.02, 0.5, 0.95])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".tga", ".bmp", ".exr", ".hdr"])
def test_truncated_files_are_refused_in_one_line(tmp_path, suffix, fraction):
    path = tmp_path / f"cut{suffix}"
    write_image(path, noise(3, size=(64, 64)))
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * fraction)])
    with pytest.raises(ValueError, match=rf"\Acannot read .*cut\{suffix}: .+\Z"):
        read_image(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.png"):
        read_image(tmp_path / "absent.png")


def test_the_size_limit_is_judged_from_the_header(tmp_path):
    path = tmp_path / "wide.png"
    path.write_bytes(grey_png(MAX_SIDE, 1, 8, [bytes(MAX_SIDE)]))
    assert read_image(path).shape == (1, MAX_SIDE, 1)
    path.write_bytes(grey_png(MAX_SIDE + 1, 2, 8, []))
    with pytest.raises(ValueError, match=r"wide\.png: it is 16385x2, and the limit is 16384"):
        read_image(path)


def test_strided_and_two_dimensional_arrays_are_written(tmp_path):
    view = noise(4)[::-1, ::2, 1]
    write_image(tmp_path / "view.png", view)
    assert_array_equal(read_image(tmp_path / "view.png")[..., 0], view)


def test_floats_are_clamped_into_an_integer_format(tmp_path):
    write_image(tmp_path / "ramp.png", np.array([[-1, 0.2, 2]], np.float32))
    pixels = read_image(tmp_path / "ramp.png")
    assert_allclose(pixels.ravel() / np.iinfo(pixels.dtype).max, [0, 0.2, 1])


@pytest.mark.parametrize(
    ("name", "pixels", "cause"),
    [
        ("out.xyz", noise(3), "suffix '.xyz'"),
        ("out.jpg", noise(4), "4 channels"),
        ("out.png", noise(5), "5"),
        ("out.png", noise(3).astype(np.int64), "got int64"),
        ("out.png", noise(3)[:0], r"\[0, 40, 3\]"),
    ],
)
def test_a_failed_write_keeps_the_old_file(tmp_path, name, pixels, cause):
    path = tmp_path / name
    path.write_text("old")
    with pytest.raises((ValueError, OSError), match=f"{name}: .*{cause}"):
        write_image(path, pixels)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", [".png", ".exr"])
def test_running_out_of_space_is_an_error(tmp_path, suffix):
    write_image(tmp_path / f"whole{suffix}", noise(3))
    size = (tmp_path / f"whole{suffix}").stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"cannot write .*short"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size - 100, limits[1]))
        try:
            write_image(tmp_path / f"short{suffix}", noise(3))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.stem for path in tmp_path.iterdir()] == ["whole"]


def test_resizing_is_bilinear_and_ignores_alpha():
    pixels = np.array([[[0, 200, 9, 0], [200, 0, 9, 0]]], np.uint8)
    row = [[0, 200, 9, 0], [50, 150, 9, 0], [150, 50, 9, 0], [200, 0, 9, 0]]
    assert resize_image(pixels, (4, 3)).tolist() == [row] * 3
