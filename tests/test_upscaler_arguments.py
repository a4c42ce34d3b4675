"""What the upscaler takes and refuses: layouts, frameworks, formats, sizes and weights."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from clips import PLANES, SIZES, patches, placed, run
from lightkiln import pixels
from lightkiln.container import Format
from lightkiln.tensors import to_numpy
from lightkiln.upscaler import Upscaler, Weights, load_weights
from lightkiln.upscaler.weights import SHIPPED

(WIDTH, HEIGHT), (OUT_WIDTH, OUT_HEIGHT) = SIZES


@pytest.fixture
def make(device):
    return lambda **options: Upscaler(*SIZES, device=device, **options)


@pytest.fixture(params=[3, 4])
def frames(request):
    return patches(request.param)


@pytest.fixture
def expected(make, frames, put):
    return run(make(), frames, put)


def test_results_have_the_frames_channels(expected, frames):
    assert expected.shape[1:] == (OUT_HEIGHT, OUT_WIDTH, frames[0]["color"].shape[2])
    assert expected.dtype == np.float16


def test_float32_planes_and_float16_depth(make, frames, put):
    halves = [frame | {"depth": frame["depth"].astype(np.float16)} for frame in frames]
    floats = run(make(), halves, lambda plane: put(plane.astype(np.float32)))
    assert_array_equal(floats, run(make(), halves, put))


@pytest.mark.parametrize("layout", ["planar", "spaced"])
def test_strided_torch_frames(make, frames, expected, device, torch, layout):
    def strided(plane):
        tensor = torch.tensor(plane, device=device)
        if layout == "planar":
            return tensor.transpose(0, -1).contiguous().transpose(0, -1)
        return torch.stack([torch.full_like(tensor, np.nan), tensor], -1)[..., 1]

    assert_array_equal(run(make(), frames, strided), expected)
    result = make()(**placed(frames[0], strided))
    assert (type(result), result.device.type) == (torch.Tensor, device)


def test_host_frames_with_negative_strides(make, frames, expected):
    """An upscaler on a GPU copies them there and back."""
    assert_array_equal(run(make(), frames, lambda plane: plane[::-1].copy()[::-1]), expected)
    assert type(make()(**frames[0])) is np.ndarray
    out = np.zeros_like(expected[0])
    assert make()(**frames[0], out=out) is out
    assert_array_equal(out, expected[0])


def test_host_torch_frames(make, frames, expected, torch):
    assert_array_equal(run(make(), frames, torch.tensor), expected)
    assert make()(**placed(frames[0], torch.tensor)).device.type == "cpu"


def test_jax_frames(make, frames, expected, device, jax):
    where = jax.devices("cpu" if device == "cpu" else "gpu")[0]
    assert_array_equal(run(make(), frames, lambda plane: jax.device_put(plane, where)), expected)


def test_scalars_as_tensors(make, frames, expected, put):
    dtypes = {"jitter": np.float32, "exposure": np.float32, "reset": np.int32}
    given = [f | {k: put(np.array(f[k], t, ndmin=1)) for k, t in dtypes.items()} for f in frames]
    assert_array_equal(run(make(), given, put), expected)


@pytest.mark.parametrize("offset", [1, 2, 4])
def test_unaligned_out_is_filled_and_no_more(make, frames, expected, put, device, torch, offset):
    upscale, end = make(), offset + expected[0].size
    memory = torch.full((end + 8,), -7, dtype=torch.float16, device=device)
    out = memory[offset:end].view(expected[0].shape)
    for frame, image in zip(frames, expected, strict=True):
        assert upscale(**placed(frame, put), out=out) is out
        assert_array_equal(to_numpy(out), image)
    assert (memory[:offset] == -7).all()
    assert (memory[end:] == -7).all()


@pytest.mark.parametrize("host", [False, True], ids=["placed", "host"])
@pytest.mark.parametrize(
    "formats",
    [
        {"color": "r11g11b10f", "depth": "depth24", "motion": "rg16f", "output": "rgb9e5"},
        {"color": "bgra8_srgb", "output": "rgb10a2"},
        {"color": "rgb9e5", "depth": "r16unorm"},
        {"motion": "rg32f", "output": "rgba32f"},
    ],
    ids=lambda formats: "-".join(formats.values()),
)
def test_packed_planes_equal_decoding_and_encoding(make, put, formats, host):
    def converted(frame, convert):
        return frame | {name: convert(frame[name], name) for name in PLANES if name in formats}

    def encode(plane, name):
        return to_numpy(pixels.encode(put(plane), formats[name]))

    def decode(plane, name):
        return to_numpy(pixels.decode(put(plane), formats[name], name))

    packed = [converted(frame | {"depth": frame["depth"] / 10}, encode) for frame in patches(4)]
    expected = run(make(), [converted(frame, decode) for frame in packed], put)
    if "output" in formats:
        expected = np.array([encode(image, "output") for image in expected])
    else:
        expected = expected[..., :3]
    upscale = make(**{f"{name}_format": format for name, format in formats.items()})
    assert_array_equal(run(upscale, packed, np.asarray if host else put), expected, strict=True)


def test_a_reset_may_change_the_render_size(make, put, device):
    upscale = make()
    for size in (SIZES[0], (70, 40), (24, 14), SIZES[0]):
        first, *rest = patches(size=size)
        if size != upscale.render_size:
            with pytest.raises(ValueError, match="only a frame with reset=True"):
                upscale(**placed(first, put))
        found = run(upscale, [first | {"reset": True}, *rest], put)
        fresh = Upscaler(size, SIZES[1], device=device)
        assert_array_equal(found, run(fresh, [first, *rest], put))
        assert (upscale.render_size, upscale.nbytes) == (size, fresh.nbytes)


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


BAD_FRAMES = {
    "a list": ({"color": [[1.0]]}, TypeError, "color must be an array"),
    "no depth": ({"depth": None}, TypeError, "depth must be an array"),
    "grey": ({"color": zeros(HEIGHT, WIDTH)}, ValueError, "color must be"),
    "planar": ({"color": zeros(3, HEIGHT, WIDTH)}, ValueError, "color must be"),
    "bytes": ({"color": zeros(HEIGHT, WIDTH, 3, dtype="uint8")}, ValueError, "color must be"),
    "doubles": ({"depth": zeros(HEIGHT, WIDTH, dtype=float)}, ValueError, "depth must be"),
    "depth's size": ({"depth": zeros(WIDTH, HEIGHT)}, ValueError, "depth must be"),
    "motion's channels": ({"motion": zeros(HEIGHT, WIDTH, 3)}, ValueError, "motion must be"),
    "too small": ({"color": zeros(4, 4, 3), "reset": True}, ValueError, "1 to 3 times"),
    "only colour resized": ({"color": zeros(30, 40, 3), "reset": True}, ValueError, "depth must"),
    "far jitter": ({"jitter": (0, 1.5)}, ValueError, "jitter must be within"),
    "NaN jitter": ({"jitter": (np.nan, 0)}, ValueError, "jitter must be finite, got nan"),
    "long jitter": ({"jitter": (0, 0, 0)}, (TypeError, ValueError), "jitter"),
    "negative exposure": ({"exposure": -1}, ValueError, "exposure"),
    "infinite exposure": ({"exposure": np.inf}, ValueError, "exposure"),
    "misspelt exposure": ({"exposure": "Auto"}, ValueError, "None or 'auto'"),
    "a word for reset": ({"reset": "no"}, TypeError, "reset must be True or False"),
    "out's shape": ({"out": zeros(OUT_HEIGHT, OUT_WIDTH, 4)}, ValueError, "out must be"),
    "out's type": ({"out": zeros(OUT_HEIGHT, OUT_WIDTH, 3, dtype="f")}, ValueError, "out must be"),
}


def assert_refused_without_trace(make, put, change, error, message):
    first, second, third, *_ = patches()
    upscale = make()
    run(upscale, [first, second], put)
    with pytest.raises(error, match=message):
        upscale(**placed(third, put) | change)
    assert upscale.render_size == SIZES[0]
    assert_array_equal(run(upscale, [third], put), run(make(), [first, second, third], put)[2:])


@pytest.mark.parametrize("name", BAD_FRAMES)
def test_a_bad_frame_raises_and_leaves_the_history(make, put, name):
    change, error, message = BAD_FRAMES[name]
    change = {key: put(v) if isinstance(v, np.ndarray) else v for key, v in change.items()}
    assert_refused_without_trace(make, put, change, error, message)


@pytest.mark.parametrize("format", [None, "rgba8"])
@pytest.mark.parametrize("flaw", ["read-only", "short"])
def test_a_bad_host_out_leaves_the_history(make, format, flaw):
    rows = OUT_HEIGHT - (flaw == "short")
    out = zeros(rows, 4 * OUT_WIDTH, dtype="uint8") if format else zeros(rows, OUT_WIDTH, 3)
    out.flags.writeable = flaw != "read-only"
    assert_refused_without_trace(
        lambda: make(output_format=format), np.asarray, {"out": out}, ValueError, "out "
    )


def test_a_strided_packed_out_leaves_the_history(make, put, device, torch):
    out = torch.zeros(OUT_HEIGHT, 8 * OUT_WIDTH, dtype=torch.uint8, device=device)[:, ::2]
    assert_refused_without_trace(
        lambda: make(output_format="rgba8"), put, {"out": out}, ValueError, "out "
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"render_size": (0, 21)}, "render_size"),
        ({"render_size": (37.5, 21)}, "render_size"),
        ({"output_size": 74}, "output_size"),
        ({"render_size": (9000, 21), "output_size": (18000, 42)}, "output_size"),
        ({"output_size": (36, 42)}, "1 to 3 times"),
        ({"output_size": (74, 66)}, "1 to 3 times"),
        ({"color_format": "rg16f"}, "color_format must have 3 or 4 channels"),
        ({"depth_format": "rgba8"}, "depth_format must have 1"),
        ({"output_format": "png"}, "png"),
        ({"device": "tpu"}, "tpu"),
    ],
    ids=str,
)
def test_bad_settings_are_named(device, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Upscaler(**{"render_size": SIZES[0], "output_size": SIZES[1], "device": device} | arguments)


def test_it_cannot_be_copied(make):
    with pytest.raises(TypeError, match="owns its history"):
        copy.copy(make())


def test_weights_survive_a_file(make, put, tmp_path):
    shipped, path = load_weights().tensors, tmp_path / "mine.lku"
    mine = Weights(shipped | {"filter.2.bias": shipped["filter.2.bias"] + np.float16(1)}, "edited")
    mine.save(path)
    assert load_weights(path).origin == "edited"
    found = run(make(weights=path), patches(), put)
    assert_array_equal(found, run(make(weights=mine), patches(), put))
    assert not np.array_equal(found, run(make(), patches(), put))


def test_shipped_weights_are_small_and_read_only():
    assert SHIPPED.stat().st_size <= 2_000_000
    with pytest.raises(ValueError, match="read-only"):
        load_weights().tensors["filter.0.bias"][0] = 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:-100], "truncated"),
        (lambda data: data[:-9000] + bytes([data[-9000] ^ 1]) + data[-8999:], "checksum"),
        (lambda data: b"P6 1 1 255 abc", "not a lightkiln file of upscaler weights"),
        (lambda data: Format("lightkiln.texture", 1, "").serialize({}, {}), "not a lightkiln file"),
        (lambda data: Format("lightkiln.upscaler", 99, "").serialize({}, {}), "upgrade"),
    ],
)
def test_a_bad_file_is_named(tmp_path, damage, message):
    path = tmp_path / "bad.lku"
    path.write_bytes(damage(SHIPPED.read_bytes()))
    with pytest.raises(ValueError, match=rf"bad\.lku: .*{message}"):
        Upscaler(*SIZES, device="cpu", weights=path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"filter.2.bias": np.full(24, np.inf, np.float16)}, "filter.2.bias .* not finite"),
        ({"embedding.weights": np.full((128, 64), 0xFF, np.uint8)}, "embedding.* not finite"),
        ({"filter.2.bias": zeros(24, dtype="f")}, "filter.2.bias must be float16"),
        ({"filter.2.bias": zeros(25)}, r"filter.2.bias must be float16 \[24\]"),
        ({"filter.3.bias": zeros(24)}, "missing or unknown: filter.3.bias"),
    ],
)
def test_bad_tensors_are_named(tmp_path, change, message):
    path, tensors = tmp_path / "bad.lku", load_weights().tensors | change
    Format("lightkiln.upscaler", 1, "").write(path, {"origin": ""}, tensors)
    for load in (lambda: Weights(tensors), lambda: load_weights(path)):
        with pytest.raises(ValueError, match=message):
            load()
