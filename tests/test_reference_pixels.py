"""The pixel reference against the original's outputs and hand-worked pixels."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lightkiln.bench.pixel_accuracy import (
    Case,
    differing,
    differing_bytes,
    differing_codes,
    every_float16,
)
from lightkiln.reference import pixels

ORIGINAL_FORMATS = [name for name in pixels.LAYOUTS if "srgb" not in name and name != "rgb9e5"]
NAN, INF = np.nan, np.inf


@pytest.fixture(scope="module")
def golden(shared_data):
    return dict(np.load(shared_data / "golden/pixels/codecs.npz"))


def decoded(word, format, plane="color"):
    packed = np.frombuffer(word.to_bytes(pixels.LAYOUTS[format].bytes, "little"), np.uint8)
    return pixels.decode(packed[None], format, plane)[0, 0].tolist()


def encoded(pixel, format):
    dtype = pixels.PLANES[pixels.LAYOUTS[format].plane][0]
    return int.from_bytes(pixels.encode(np.array([[pixel]], dtype), format).tobytes(), "little")


def shared(red, green, blue, exponent):
    return red | green << 9 | blue << 18 | exponent << 27


@pytest.mark.parametrize("format", ORIGINAL_FORMATS)
def test_decoding_matches_the_original(golden, format):
    for plane in pixels.PLANES:
        expected = golden[f"{format}.{plane if plane in ('color', 'motion') else 'scalar'}"]
        assert differing(pixels.decode(golden[f"{format}.packed"], format, plane), expected) == 0


@pytest.mark.parametrize("format", ["rgba8", "bgra8", "rgb10a2", "r11g11b10f"])
def test_encoding_matches_the_original(golden, format):
    found = pixels.encode(golden["encode.source"], format)
    assert_array_equal(found, golden[f"encode.{format}"], strict=True)


def test_counts_match_the_original(golden):
    assert_array_equal(pixels.count_nonfinite(golden["encode.source"]), golden["validate.counts"])


@pytest.mark.parametrize(
    ("format", "word", "pixel"),
    [
        ("rgba8", 0xFF0000FF, [1, 0, 0, 1]),
        ("bgra8", 0x000000FF, [0, 0, 1, 0]),
        ("rgba8_srgb", 0x80FF0A80, [0.21586, 0.0030353, 1, 0.50196]),
        ("bgra8_srgb", 0x80FF0A80, [1, 0.0030353, 0.21586, 0.50196]),
        ("rgb10a2", 1 << 30 | 1023 << 10, [0, 1, 0, 1 / 3]),
        ("r11g11b10f", 0x3E0 << 22 | 1 << 11 | 0x7BF, [65024, 2**-20, INF, 1]),
        ("rgb9e5", shared(256, 128, 1, 16), [1, 0.5, 2**-8, 1]),
        ("rgb9e5", shared(511, 0, 1, 31), [65408, 0, 128, 1]),
        ("rgb9e5", shared(1, 511, 0, 0), [2**-24, 511 * 2**-24, 0, 1]),
        ("rg16snorm", 0x8000_8001, [-1, -1, 0, 1]),
        ("depth24", 0x5A_FFFFFF, [1, 0, 0, 1]),
        ("r32f", 0x477FF000, [INF, 0, 0, 1]),  # 65520
    ],
)
def test_decoding_by_hand(format, word, pixel):
    assert decoded(word, format) == np.float16(pixel).tolist()


@pytest.mark.parametrize(
    ("format", "pixel", "word"),
    [
        ("rgba8", [0.5, NAN, -INF, INF], 0xFF000080),  # 127.5 goes to even
        ("rgba8_srgb", [0.5, 0.002, NAN, 0.5], 0x800007BC),
        ("bgra8_srgb", [INF, -1, 0.18, 0.2], 0x33FF0076),
        ("r11g11b10f", [65504, -NAN, -INF, 0], 0x7E0 << 11 | 0x7BF),
        ("rgb9e5", [1, 0.5, 2**-9, 0], shared(256, 128, 1, 16)),  # a half goes up
        ("rgb9e5", [2 - 2**-9, 1, 0, 0], shared(256, 128, 0, 17)),  # 511.5 takes the next exponent
        ("rgb9e5", [2 - 3 * 2**-10, 1, 0, 0], shared(511, 256, 0, 16)),
        ("rgb9e5", [INF, NAN, -1, NAN], shared(511, 0, 0, 31)),
        ("rgb9e5", [0, 2**-24, 2**-16, INF], shared(0, 1, 256, 0)),
        ("rgb9e5", [0, -0.0, 0, 1], 0),
        ("rg16snorm", [-INF, 0.5], 0x4000_8001),
        ("rg16snorm", [NAN, -0.5], 0xC000_0000),
        ("rg16unorm", [2, 0.5], 0x8000_FFFF),
        ("rg32f", [1, -0.0], 0x80000000_3F800000),
        ("r16f", 65520, 0x7C00),
        ("r16unorm", NAN, 0),
        ("depth24", INF, 0xFFFFFF),
        ("depth24", 0.5 - 2**-25, 0x7FFFFF),
    ],
)
def test_encoding_by_hand(format, pixel, word):
    assert encoded(pixel, format) == word


def test_depth24_is_the_correctly_rounded_quotient():
    for code in [1, 2**23 - 1, 2**23, 2**24 - 2, *range(3, 2**24, 99_991)]:
        value = np.float32(decoded(code, "depth24", "depth"))
        candidates = value, *np.nextafter(value, np.float32([0, 2]))
        errors = [abs(Fraction(float(near)) - Fraction(code, 2**24 - 1)) for near in candidates]
        assert errors[0] < min(errors[1:])


@pytest.mark.parametrize(
    "format", [name for name in pixels.LAYOUTS if name not in ("rgba32f", "rg32f")]
)
def test_what_was_decoded_survives_encoding(format):
    plane = pixels.LAYOUTS[format].plane
    values = pixels.decode(Case(format).packed(), format, plane)
    assert differing(pixels.decode(pixels.encode(values, format), format, plane), values) == 0


@pytest.mark.parametrize("format", pixels.LAYOUTS)
def test_the_domains_are_whole(format):
    case = Case(format)
    fields, plane = pixels.unpack(case.packed(), format), case.plane()
    if format == "rgb9e5":
        assert {np.unique(fields[..., c] | fields[..., 3] << 9).size for c in range(3)} == {2**14}
    for field, bits in zip(fields.T, case.layout.bits, strict=True):
        assert bits > 16 or np.unique(field).size == 2**bits
    if plane.dtype == np.float16:
        assert all(np.bincount(c.ravel(), minlength=2**16).all() for c in plane.view(np.uint16).T)


def test_comparisons_forgive_only_the_choice_of_nan():
    values = every_float16()
    assert differing(-values, values) == 2**16 - 2046
    assert differing(np.float16([NAN, INF]), np.float16([INF, NAN])) == 2
    assert differing(values[None], values) == differing(values.view(np.int16), values) == INF
    packed, negated = values.view(np.uint8)[None], (-values).view(np.uint8)[None]
    assert differing_bytes(negated, packed, "rg16f") == 2**16 - 2046
    assert differing_bytes(negated, packed, "r11g11b10f") == 2**16
    codes = np.arange(256, dtype=np.uint8)
    assert differing_codes(codes ^ 0x80, codes) == 254
