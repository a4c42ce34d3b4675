"""The pixel kernels. Formats are specified to the bit, so no comparison has a tolerance."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from deviations import failures
from lightkiln import pixels
from lightkiln.bench import pixel_accuracy as accuracy
from lightkiln.bench.pixel_accuracy import CASES, Case, differing, differing_bytes
from lightkiln.reference import pixels as reference
from lightkiln.tensors import to_numpy

FORMATS = list(reference.LAYOUTS)
PLANES = ["color", "motion", "depth"]  # exposure is depth by another name
WIDTHS = [1, 2, 3, 4, 5, *(n + step for n in (8, 16, 1024, 2048, 4096) for step in (-1, 0, 1))]
GUARD = 0x7D  # as float16 it is a NaN, so a count that strayed would show

# (DXGI's names, Vulkan's names). Vulkan spells a packed word from its highest bits.
NAMES = {
    "rgba16f": (["R16G16B16A16_FLOAT"], ["R16G16B16A16_SFLOAT"]),
    "rgba32f": (["R32G32B32A32_FLOAT"], ["R32G32B32A32_SFLOAT"]),
    "rgba8": (["R8G8B8A8_UNORM"], ["R8G8B8A8_UNORM", "A8B8G8R8_UNORM_PACK32"]),
    "bgra8": (["B8G8R8A8_UNORM"], ["B8G8R8A8_UNORM"]),
    "rgba8_srgb": (["R8G8B8A8_UNORM_SRGB"], ["R8G8B8A8_SRGB", "A8B8G8R8_SRGB_PACK32"]),
    "bgra8_srgb": (["B8G8R8A8_UNORM_SRGB"], ["B8G8R8A8_SRGB"]),
    "rgb10a2": (["R10G10B10A2_UNORM"], ["A2B10G10R10_UNORM_PACK32"]),
    "r11g11b10f": (["R11G11B10_FLOAT"], ["B10G11R11_UFLOAT_PACK32"]),
    "rgb9e5": (["R9G9B9E5_SHAREDEXP"], ["E5B9G9R9_UFLOAT_PACK32"]),
    "rg16f": (["R16G16_FLOAT"], ["R16G16_SFLOAT"]),
    "rg32f": (["R32G32_FLOAT"], ["R32G32_SFLOAT"]),
    "rg16unorm": (["R16G16_UNORM"], ["R16G16_UNORM"]),
    "rg16snorm": (["R16G16_SNORM"], ["R16G16_SNORM"]),
    "r16f": (["R16_FLOAT"], ["R16_SFLOAT"]),
    "r32f": (["R32_FLOAT", "D32_FLOAT"], ["R32_SFLOAT", "D32_SFLOAT"]),
    "r16unorm": (["R16_UNORM", "D16_UNORM"], ["R16_UNORM", "D16_UNORM"]),
    "depth24": (
        ["D24_UNORM_S8_UINT", "R24_UNORM_X8_TYPELESS"],
        ["D24_UNORM_S8_UINT", "X8_D24_UNORM_PACK32"],
    ),
}


@pytest.fixture(scope="module")
def golden(shared_data):
    return dict(np.load(shared_data / "golden/pixels/codecs.npz"))


# Values


@pytest.mark.parametrize("format", [f for f in FORMATS if "srgb" not in f and f != "rgb9e5"])
def test_decoding_matches_the_original(put, golden, format):
    packed = put(golden[f"{format}.packed"])
    for plane in reference.PLANES:
        expected = golden[f"{format}.{plane if plane in ('color', 'motion') else 'scalar'}"]
        assert differing(pixels.decode(packed, format, plane), expected) == 0


def test_encoding_and_counting_match_the_original(put, golden):
    source = put(golden["encode.source"])
    for format in ("rgba8", "bgra8", "rgb10a2", "r11g11b10f"):
        assert differing(pixels.encode(source, format), golden[f"encode.{format}"]) == 0
    assert_array_equal(pixels.count_nonfinite(source).numpy(), golden["validate.counts"])


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("compare", [accuracy.decoding, accuracy.encoding])
def test_kernel_matches_reference(put, compare, case):
    assert failures(compare(case, put)) == []


@pytest.mark.usefixtures("every_instruction_set")
def test_every_instruction_set_matches_reference():
    assert failures(accuracy.deviations("cpu")) == []


def test_every_depth24_value_under_any_stencil(put):
    stencil = np.random.default_rng(0).integers(0, 256, (512, 4096), np.uint32) << 24
    for codes in np.arange(2**24, dtype=np.uint32).reshape(8, 512, 4096):
        packed = put((codes | stencil).view(np.uint8))
        expected = codes.astype(np.float32) / np.float32(2**24 - 1)
        depth = pixels.decode(packed, "depth24", "depth")
        assert np.array_equal(depth.numpy(), expected)
        narrowed = pixels.decode(packed, "depth24", "motion").numpy().view(np.uint32)[..., 0]
        assert np.array_equal(narrowed, expected.astype(np.float16).view(np.uint16))
        assert np.array_equal(pixels.encode(depth, "depth24").numpy().view(np.uint32), codes)


@pytest.mark.parametrize("size", [(1, 70_001), (3, 70_001), (300_001, 1)], ids=str)
def test_very_tall_and_very_wide_images(put, size):
    """A GPU's grid has at most 65535 rows of blocks."""
    case = Case("rgb10a2", size)
    assert failures([*accuracy.decoding(case, put), *accuracy.encoding(case, put)]) == []
    assert failures(accuracy.counting(size, put)) == []


@pytest.mark.parametrize("size", [(0, 0), (0, 3), (5, 0)], ids=str)
def test_empty_images(put, size):
    for case in (Case(format, size) for format in FORMATS):
        assert failures([*accuracy.decoding(case, put), *accuracy.encoding(case, put)]) == []
    nothing = put(np.zeros(0, np.uint8))
    assert pixels.decode(nothing, "rgba8", size=size).shape == (*size[::-1], 4)
    color, out = put(Case("rgba8", size).plane()), put(np.array([3, 4], np.int64))
    assert pixels.encode(color, "rgba8", out=nothing) is nothing
    assert pixels.count_nonfinite(color, out=out, accumulate=True).numpy().tolist() == [3, 4]
    assert pixels.count_nonfinite(color, out=out).numpy().tolist() == [0, 0]


def test_counts_overwrite_or_accumulate_in_64_bits(put):
    color = Case("rgba16f").plane()
    counts, start = reference.count_nonfinite(color), np.array([2**32 - 1, 2**40], np.int64)
    tensor, out = put(color), put(start)
    for calls in (1, 2):
        assert pixels.count_nonfinite(tensor, accumulate=True, out=out) is out
        assert_array_equal(out.numpy(), start + calls * counts)
    for _ in range(2):
        assert pixels.count_nonfinite(tensor, out=out) is out
        assert_array_equal(out.numpy(), counts)


@pytest.mark.parametrize(("value", "counter"), [(np.nan, [1, 0]), (-np.inf, [0, 1])])
def test_a_frame_with_nothing_finite_overflows_no_counter(put, value, counter):
    color = np.full((2, 2**20 + 1, 4), value, np.float16)
    assert_array_equal(pixels.count_nonfinite(put(color)).numpy(), np.multiply(counter, color.size))


# Pitches and addresses


@dataclass
class Window:
    """An image in a buffer of guard bytes, at a drawn pitch and offset."""

    buffer: object
    rows: object  # a view of the buffer
    flat: object  # the bytes from the first row to the end of the last
    pitch: int
    index: np.ndarray  # of each of the image's bytes in the buffer

    def contents(self):
        """The image's bytes, once the guards are seen to be intact."""
        buffer = to_numpy(self.buffer).copy()
        image, buffer[self.index] = buffer[self.index], GUARD
        assert (buffer == GUARD).all()
        return image


def window_maker(seed, torch=None, device="cpu"):
    """Its windows are NumPy's, or else PyTorch's. A third are as aligned as they can be."""
    random = np.random.default_rng(seed)

    def make(image, *, blank=False):
        item, height, length = image.itemsize, len(image), image[0].nbytes
        unit = int(random.choice([item, max(item, 4), 64]))
        offset = 128 + unit * int(random.integers(0, 17))
        padded = -(-length // unit) * unit + unit * int(random.integers(0, 9))
        pitch = length if random.random() < 0.2 else padded
        index = offset + pitch * np.arange(height)[:, None] + np.arange(length)
        end = offset + pitch * (height - 1) + length
        spare = np.empty(end + 192, np.uint8)
        buffer = spare[-spare.ctypes.data % 64 :][: end + 128]
        buffer[:] = GUARD
        if not blank:
            buffer[index] = image.reshape(height, -1).view(np.uint8)
        strides = (pitch, *np.empty_like(image, order="C").strides[1:])
        if torch:
            buffer = torch.from_numpy(buffer).to(device)
            typed = buffer.view(getattr(torch, image.dtype.name))
            rows = typed.as_strided(image.shape, [s // item for s in strides], offset // item)
        else:
            rows = np.ndarray(image.shape, image.dtype, buffer, offset, strides)
        return Window(buffer, rows, buffer[offset:end], pitch, index)

    return make


def check_windows(format, make):
    """Some images have one row, and some go through flat buffers."""
    widest, step = Case(format, (max(WIDTHS), 3)), reference.LAYOUTS[format].bytes
    packed, plane = widest.packed(), widest.plane()
    decoded = {name: reference.decode(packed, format, name) for name in PLANES}
    encoded = reference.encode(plane, format)
    for number, width in enumerate(WIDTHS):
        height, flat = 1 if number % 7 == 6 else 3, number % 4 == 1
        for name in PLANES:
            source = make(packed[:height, : width * step])
            expected = decoded[name][:height, :width]
            out = make(expected, blank=True)
            layout = {"size": (width, height), "pitch": source.pitch} if flat else {}
            given = source.flat if flat else source.rows
            assert pixels.decode(given, format, name, out=out.rows, **layout) is out.rows
            found = out.contents().view(expected.dtype).reshape(expected.shape)
            assert differing(found, expected) == 0, (name, width)

        source, expected = make(plane[:height, :width]), encoded[:height, : width * step]
        out = make(expected, blank=True)
        target, pitch = (out.flat, out.pitch) if flat else (out.rows, None)
        assert pixels.encode(source.rows, format, out=target, pitch=pitch) is target
        assert differing_bytes(out.contents(), expected, format) == 0, width
        if format == "rgba16f":
            counts = reference.count_nonfinite(plane[:height, :width])
            assert differing(pixels.count_nonfinite(source.rows), counts) == 0, width


@pytest.mark.usefixtures("every_instruction_set")
@pytest.mark.parametrize("format", FORMATS)
def test_any_width_pitch_and_address(format):
    check_windows(format, window_maker(FORMATS.index(format)))


@pytest.mark.parametrize("format", FORMATS)
def test_torch_tensors_of_any_width_pitch_and_address(torch, device, format):
    """A GPU has a path for each alignment, and time for more draws."""
    for seed in range(8 if device == "cuda" else 1):
        check_windows(format, window_maker([seed, FORMATS.index(format)], torch, device))


@pytest.mark.parametrize("size", [(1, 70_001), (1921, 270)], ids=str)
def test_padded_frames_that_are_split_between_threads_and_blocks(put, size):
    case, (width, height) = Case("bgra8", size), size
    pitch, plane = 4 * width + 12, case.plane()
    expected = np.full((height, pitch), GUARD, np.uint8)
    out = put(expected.ravel())
    expected[:, : 4 * width] = packed = reference.encode(plane, "bgra8")
    pixels.encode(put(plane), "bgra8", out=out, pitch=pitch)
    assert differing(out, expected.ravel()) == 0
    found = pixels.decode(out, "bgra8", size=size, pitch=pitch)
    assert differing(found, reference.decode(packed, "bgra8")) == 0


class UpsideDown:
    """A `lightkiln.Array` with its rows reversed. No framework can be trusted to show that on a
    GPU: PyTorch has no negative strides, and some versions of CuPy export them as unsigned."""

    DATA, STRIDES = 4, 8  # 64-bit words of a DLManagedTensorVersioned

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.pitch = array.nbytes // array.shape[0]
        self.strides = np.array(array.numpy().strides, np.int64) // array.dtype.itemsize
        self.strides[0] *= -1

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **request):
        capsule = self.array.__dlpack__(**request)
        signature = ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p
        contents = ctypes.PYFUNCTYPE(*signature)(("PyCapsule_GetPointer", ctypes.pythonapi))
        words = contents(capsule, b"dltensor_versioned")
        words[self.DATA] += self.array.nbytes - self.pitch
        words[self.STRIDES] = self.strides.ctypes.data
        return capsule


@pytest.mark.parametrize("width", [1, 37, 64])
@pytest.mark.parametrize(("source", "target"), [(-1, 1), (1, -1), (-1, -1)])
def test_rows_may_run_upwards(put, width, source, target):
    def rows(array, step):
        return array if step == 1 else UpsideDown(array)

    for format in FORMATS:
        case = Case(format, (width, 5))
        packed, plane = case.packed(), case.plane()
        color, encoded = reference.decode(packed, format), reference.encode(plane, format)
        out = put(np.zeros_like(color))
        pixels.decode(rows(put(packed), source), format, out=rows(out, target))
        assert differing(out, color[:: source * target]) == 0
        counts = pixels.count_nonfinite(rows(out, target))
        assert differing(counts, reference.count_nonfinite(color)) == 0
        out = put(np.zeros_like(packed))
        pixels.encode(rows(put(plane), source), format, out=rows(out, target))
        assert differing_bytes(out, encoded[:: source * target], format) == 0


@pytest.mark.parametrize("format", ["r16f", "rgb10a2", "rgba32f"])
def test_a_size_cuts_padding_off_rows_or_shapes_a_tight_buffer(put, format):
    case = Case(format, (37, 5))
    packed, plane = case.packed(), case.plane()
    padded = [np.pad(packed, ((0, 0), (0, spare))) for spare in (0, 1, 64)]
    for given in (*padded, packed.ravel(), np.pad(packed.ravel(), (0, 1000))):
        found = pixels.decode(put(given), format, size=(37, 5))
        assert differing(found, reference.decode(packed, format)) == 0
    out = put(np.full(packed.size + 9, GUARD, np.uint8))
    rows, rest = np.split(pixels.encode(put(plane), format, out=out).numpy(), [packed.size])
    assert differing_bytes(rows.reshape(5, -1), reference.encode(plane, format), format) == 0
    assert (rest == GUARD).all()


@pytest.mark.usefixtures("every_instruction_set")
def test_nothing_is_read_beyond_either_end():
    """The pages on both sides of the source are unreadable."""
    pages = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8).reshape(3, -1)
    for page in pages[::2]:
        address, length = ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(page.size)
        assert ctypes.CDLL(None).mprotect(address, length, 0) == 0

    def at_both_ends(image):
        for part in (pages[1, : image.nbytes], pages[1, -image.nbytes :]):
            yield part.view(image.dtype).reshape(image.shape)

    for case in (Case(format, (width, 2)) for format in FORMATS for width in (1, 7, 33)):
        for packed in at_both_ends(case.packed()):
            for plane in PLANES:
                pixels.decode(packed, case.format, plane)
        for plane in at_both_ends(case.plane()):
            pixels.encode(plane, case.format)
            if case.format == "rgba16f":
                pixels.count_nonfinite(plane)
                pixels.to_fp8(plane, dither=plane.view(np.uint16))
                pixels.from_fp8(plane.view(np.uint8))


# Names


def test_the_formats_describe_themselves():
    described = {key: (f.name, f.bytes, f.channels) for key, f in pixels.FORMATS.items()}
    assert described == {key: (key, f.bytes, f.channels) for key, f in reference.LAYOUTS.items()}


@pytest.mark.parametrize("format", FORMATS)
def test_dxgi_and_vulkan_names_in_any_case(format):
    dxgi, vulkan = NAMES[format]
    prefixed = [f"DXGI_FORMAT_{name}" for name in dxgi] + [f"VK_FORMAT_{name}" for name in vulkan]
    case = Case(format, (3, 2))
    packed, plane = case.packed(), case.plane()
    for name in (format, *dxgi, *vulkan, *prefixed):
        for spelled in (name.upper(), name.lower(), name.title()):
            assert pixels.find_format(spelled) == pixels.FORMATS[format]
        assert differing(pixels.decode(packed, name), pixels.decode(packed, format)) == 0
        assert differing(pixels.encode(plane, name), pixels.encode(plane, format)) == 0


@pytest.mark.parametrize(
    "name",
    [
        "VK_FORMAT_A2R10G10B10_UNORM_PACK32",
        "VK_FORMAT_A2B10G10R10_SNORM_PACK32",
        "VK_FORMAT_A2B10G10R10_UINT_PACK32",
        "VK_FORMAT_R8G8B8_UNORM",
        "VK_FORMAT_D16_UNORM_S8_UINT",
        "DXGI_FORMAT_R10G10B10_XR_BIAS_A2_UNORM",
        "DXGI_FORMAT_B8G8R8X8_UNORM",  # its fourth byte is not alpha
        "DXGI_FORMAT_R8G8B8A8_SNORM",
        "DXGI_FORMAT_R16G16B16A16_UNORM",
        "DXGI_FORMAT_R16G16_TYPELESS",
        "DXGI_FORMAT_D32_FLOAT_S8X24_UINT",
        "DXGI_FORMAT_X24_TYPELESS_G8_UINT",
        "DXGI_FORMAT_",
        "rgba",
        "",
    ],
)
def test_look_alikes_are_refused_with_the_known_formats(name):
    for call in (
        lambda: pixels.find_format(name),
        lambda: pixels.decode(np.zeros((1, 16), np.uint8), name),
        lambda: pixels.encode(np.zeros((1, 1, 4), np.float16), name),
    ):
        with pytest.raises(ValueError, match="format") as raised:
            call()
        assert all(known in str(raised.value) for known in (*FORMATS, name))


def test_an_unknown_plane_lists_the_known_ones():
    with pytest.raises(ValueError, match="normals") as raised:
        pixels.decode(np.zeros((1, 4), np.uint8), "rgba8", "normals")
    assert all(known in str(raised.value) for known in reference.PLANES)


# Bad input. The good image is 5 pixels of rgba8 by 3.


@pytest.mark.parametrize(
    ("shape", "options", "named"),
    [
        ((3, 21), {}, "packed"),
        ((3, 5, 4, 1), {}, "packed"),
        ((60,), {}, "size"),
        ((3, 20), {"pitch": 20}, "pitch"),
        ((3, 24), {"size": (5, 3), "pitch": 24}, "pitch"),
        ((3, 19), {"size": (5, 3)}, "packed"),
        ((2, 20), {"size": (5, 3)}, "packed"),
        ((4, 20), {"size": (5, 3)}, "packed"),
        ((59,), {"size": (5, 3)}, "packed"),
        ((67,), {"size": (5, 3), "pitch": 24}, "packed"),
        ((99,), {"size": (5, 3), "pitch": 19}, "pitch"),
        ((99,), {"size": (5, 3), "pitch": 0}, "pitch"),
        ((99,), {"size": (5, 3), "pitch": -20}, "pitch"),
        ((99,), {"size": (5, 3), "pitch": 2**63 - 1}, "pitch|packed"),  # twice that wraps around
        ((99,), {"size": (5, 3), "pitch": 2**64 + 20}, "pitch|packed"),
        ((99,), {"size": (-5, 3)}, "size"),
        ((99,), {"size": (5, -3)}, "size"),
        ((99,), {"size": (5, 3, 1)}, "size"),
        ((99,), {"size": (2**62 + 5, 3)}, "size|packed|out"),
        ((3, 24), {}, "out"),
        ((4, 20), {}, "out"),
        ((3, 20), {"plane": "motion"}, "out"),
        ((3, 20), {"plane": "depth"}, "out"),
    ],
    ids=str,
)
def test_decode_refuses_before_writing(put, shape, options, named):
    out = put(np.zeros((3, 5, 4), np.float16))
    with pytest.raises(ValueError, match=named):
        pixels.decode(put(np.full(shape, 255, np.uint8)), "rgba8", out=out, **options)
    assert not out.numpy().any()


@pytest.mark.parametrize(
    ("shape", "pitch", "named"),
    [
        ((3, 19), None, "out"),
        ((3, 24), None, "out"),
        ((2, 20), None, "out"),
        ((59,), None, "out"),
        ((67,), 24, "out"),
        ((3, 20), 20, "pitch"),
        ((99,), 19, "pitch"),
        ((99,), 0, "pitch"),
        ((99,), -20, "pitch"),
        ((99,), 2**63 - 1, "pitch|out"),
    ],
    ids=str,
)
def test_encode_refuses_before_writing(put, shape, pitch, named):
    out = put(np.zeros(shape, np.uint8))
    with pytest.raises(ValueError, match=named):
        pixels.encode(put(np.ones((3, 5, 4), np.float16)), "rgba8", out=out, pitch=pitch)
    assert not out.numpy().any()


@pytest.mark.parametrize("format", FORMATS)
def test_encode_takes_only_its_own_plane(format):
    wanted, name = Case(format, (5, 3)).plane(), reference.LAYOUTS[format].plane
    for shape in ((3, 5), (3, 5, 1), (3, 5, 2), (3, 5, 3), (3, 5, 4), (15,)):
        for dtype in (np.float16, np.float32, np.float64, np.uint8):
            if (shape, dtype) != (wanted.shape, wanted.dtype):
                with pytest.raises(ValueError, match=f"encode: {name} must be {wanted.dtype}"):
                    pixels.encode(np.zeros(shape, dtype), format)


def test_other_misuse_is_named():
    packed, color = np.ones((3, 20), np.uint8), np.ones((3, 5, 4), np.float16)
    frozen, wide = np.frombuffer(bytes(120), np.float16), np.ones((3, 10, 4), np.float16)
    repeated = np.lib.stride_tricks.as_strided(color, strides=(0, 8, 2))
    for named, call in [
        ("packed", lambda: pixels.decode(packed.view(np.uint32), "rgba8")),
        ("packed", lambda: pixels.decode(np.ones((3, 40), np.uint8)[:, ::2], "rgba8")),
        ("packed", lambda: pixels.decode(np.ones(120, np.uint8)[::2], "rgba8", size=(5, 3))),
        ("out", lambda: pixels.decode(packed, "rgba8", out=color.astype(np.float32))),
        ("out", lambda: pixels.decode(packed, "rgba8", out=frozen.reshape(3, 5, 4))),
        ("out", lambda: pixels.decode(packed, "rgba8", out=wide[:, ::2])),
        ("out", lambda: pixels.decode(packed, "rgba8", out=repeated)),
        ("out", lambda: pixels.decode(color.reshape(3, 20).view(np.uint8), "rgba16f", out=color)),
        ("pitch", lambda: pixels.encode(color, "rgba8", pitch=32)),
        ("motion", lambda: pixels.encode(color[..., :2], "rg16f")),
        ("out", lambda: pixels.encode(color, "rgba8", out=packed.view(np.int8))),
        ("color", lambda: pixels.count_nonfinite(color.astype(np.float32))),
        ("color", lambda: pixels.count_nonfinite(np.ones((3, 5, 2), np.float16))),
        ("out", lambda: pixels.count_nonfinite(color, accumulate=True)),
        ("out", lambda: pixels.count_nonfinite(color, out=np.zeros(2, np.int32))),
        ("out", lambda: pixels.count_nonfinite(color, out=np.zeros(3, np.int64))),
    ]:
        with pytest.raises(ValueError, match=named):
            call()
    for named, call in [
        ("packed", lambda: pixels.decode([[0, 0, 0, 0]], "rgba8")),
        ("format", lambda: pixels.decode(packed, 28)),
        ("size", lambda: pixels.decode(packed, "rgba8", size=(5.5, 3))),
        ("pitch", lambda: pixels.decode(packed.ravel(), "rgba8", size=(5, 3), pitch=20.5)),
    ]:
        with pytest.raises((TypeError, ValueError), match=named):
            call()
    assert (color == 1).all()


# Frameworks


def round_trip(packed, **options):
    color = pixels.decode(packed, "r11g11b10f", **options)
    counts = pixels.count_nonfinite(color, **options)
    return color, counts, pixels.encode(color, "bgra8", **options)


def assert_round_trip(results, packed):
    color = reference.decode(packed, "r11g11b10f")
    expected = color, reference.count_nonfinite(color), reference.encode(color, "bgra8")
    assert list(map(differing, results, expected)) == [0, 0, 0]


@pytest.fixture(scope="module")
def frame():
    return Case("r11g11b10f", (203, 61)).packed()


def test_numpy_arrays_give_numpy_arrays(frame):
    frozen = np.frombuffer(frame.tobytes(), np.uint8).reshape(frame.shape)[::-1]
    results = round_trip(frozen)
    assert all(type(result) is np.ndarray for result in results)
    assert_round_trip(results, frame[::-1])


def test_torch_tensors_give_torch_tensors(frame, torch, device):
    packed = torch.tensor(frame, device=device)
    results = round_trip(packed)
    assert all(result.device == packed.device for result in results)
    assert_round_trip(results, frame)


@pytest.mark.cuda
def test_cupy_arrays_give_cupy_arrays(frame, cupy):
    results = round_trip(cupy.asarray(frame))
    assert all(isinstance(result, cupy.ndarray) for result in results)
    assert_round_trip(results, frame)


@pytest.mark.cuda
def test_tensors_on_two_devices_are_refused(frame, torch):
    with pytest.raises(ValueError, match="out"):
        pixels.decode(torch.tensor(frame).cuda(), "rgba8", out=np.empty((61, 203, 4), np.float16))


@pytest.mark.cuda
@pytest.mark.parametrize("explicit", [False, True])
def test_a_busy_stream_is_followed(frame, torch, explicit):
    real, other = torch.tensor(frame, device="cuda"), torch.cuda.Stream()
    packed = torch.zeros_like(real)
    round_trip(packed)  # loading a kernel would wait for the whole GPU
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # about 0.1 s
        packed.copy_(real)
        assert_round_trip(round_trip(packed, stream=other.cuda_stream if explicit else None), frame)


@pytest.mark.cuda
def test_a_graph_replays_with_new_values(frame, torch):
    packed = torch.zeros(frame.shape, dtype=torch.uint8, device="cuda")
    total = torch.zeros(2, dtype=torch.int64, device="cuda")
    round_trip(packed)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = round_trip(packed)
        pixels.count_nonfinite(results[0], accumulate=True, out=total)
    packed.copy_(torch.tensor(frame))
    for _ in range(3):
        graph.replay()
    assert_round_trip(results, frame)
    assert_array_equal(total.cpu(), 3 * results[1].cpu())


def test_new_threads_convert_as_the_first_does(put):
    """On a GPU, a new thread has no context until its first launch."""
    plane = Case("rgba8", (203, 61)).plane()
    source, expected = put(plane), reference.encode(plane, "rgba8")
    outs = [put(np.zeros_like(expected)) for _ in range(12)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda out: pixels.encode(source, "rgba8", out=out), outs))
    assert [differing(out, expected) for out in outs] == [0] * len(outs)
