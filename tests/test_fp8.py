"""FP8 e4m3: the reference, the dither's bias, and the kernels. Codes are compared exactly."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from deviations import failures
from lightkiln import _native, pixels
from lightkiln.bench import pixel_accuracy as accuracy
from lightkiln.bench.pixel_accuracy import differing, differing_codes, every_float16, hard_float32
from lightkiln.reference import fp8
from lightkiln.tensors import to_numpy

DTYPES = [np.float16, np.float32]
FINITE = fp8.e4m3_values()[:0x7F]
SEVEN_BITS = np.arange(128, dtype=np.uint16)[:, None]
LENGTHS = [n + step for n in (1, 4, 8, 16, 32, 64, 1024, 2048, 4096, 2**16) for step in (-1, 0, 1)]
GUARD = 90


def drawn(shape, dtype):
    """(values from below the subnormals to beyond the largest, noise)"""
    random = np.random.default_rng(0)
    values = random.choice([-1, 1], shape) * 2 ** random.uniform(-11, 10, shape)
    return np.array(values, dtype), random.integers(0, 2**16, shape, np.uint16)


# The reference


def test_landmarks():
    values = fp8.e4m3_values()
    landmarks = {0x00: 0, 0x01: 2**-9, 0x07: 7 * 2**-9, 0x08: 2**-6, 0x38: 1, 0x78: 256, 0x7E: 448}
    assert {code: values[code] for code in landmarks} == landmarks
    assert np.flatnonzero(np.isnan(values)).tolist() == [0x7F, 0xFF]
    assert (np.diff(values[:0x7F]) > 0).all()
    assert_array_equal(values[0x80:], -values[:0x80])
    assert np.signbit(values[0x80])


@pytest.mark.parametrize("dtype", [*DTYPES, np.float64])
def test_the_reference_rounds_once_to_even_and_saturates(dtype):
    codes = np.arange(256, dtype=np.uint8)
    assert differing_codes(fp8.to_e4m3(fp8.from_e4m3(codes).astype(dtype)), codes) == 0
    lower, ties = codes[:0x7E], ((FINITE[:-1] + FINITE[1:]) / 2).astype(dtype)
    for sign, bit in ((1, 0), (-1, 0x80)):
        assert_array_equal(fp8.to_e4m3(sign * ties), (lower + lower % 2) | bit)
        assert_array_equal(fp8.to_e4m3(sign * np.nextafter(ties, dtype(0))), lower | bit)
        assert_array_equal(fp8.to_e4m3(sign * np.nextafter(ties, dtype(500))), (lower + 1) | bit)
        large = np.array([449, 464, 465, 480, np.finfo(dtype).max, np.inf], dtype)
        assert_array_equal(fp8.to_e4m3(sign * large), 0x7E | bit)


def test_the_reference_agrees_with_torch_within_range(torch):
    """Beyond it, some versions saturate and others give NaN."""
    values = hard_float32()
    values = values[abs(values) <= 448]
    theirs = torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8)
    assert_array_equal(fp8.to_e4m3(values), theirs)


@pytest.mark.parametrize(
    ("value", "noise", "expected"),
    [
        (1, 0xFDFF, 1),
        (1, 0xFE00, 1.125),  # the largest noise moves even a representable value
        (1.0625, 62 << 9, 1),
        (-1.0625, 63 << 9, -1.125),
        (1.9375, 0xFFFF, 2),
        (3 * 2**-10, 0, 2**-8),  # among subnormals, a tie goes to even
        (447, 0xFFFF, 448),
        (1e30, 0xFFFF, 448),
        (-1e30, 0, -448),
        (-np.inf, 0xFFFF, -448),
        (np.nan, 0, np.nan),
    ],
)
def test_dither_by_hand(value, noise, expected):
    assert_array_equal(fp8.from_e4m3(fp8.dither_to_e4m3(value, np.uint16(noise))), expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_bias_of_the_recipe_and_of_a_seeds_noise(sign):
    """For every float16 from FP8's least normal value up to 448, and all noise. Sums are exact."""
    bits = np.arange(*np.float16([2**-6, 448]).view(np.uint16), dtype=np.uint16)
    values, fraction = sign * bits.view(np.float16), bits % 128
    step = sign * 128 * np.spacing(abs(values)).astype(np.float64)
    results = fp8.from_e4m3(fp8.dither_to_e4m3(values, SEVEN_BITS << 9))
    assert_array_equal((results.mean(axis=0) - values) / step, 1 / 128)

    seeded = results[np.maximum(np.arange(128) - 1, 0)]
    assert_array_equal((seeded.mean(axis=0) - values) / step, np.where(fraction == 127, 1 / 128, 0))
    assert (seeded == values)[:, fraction == 0].all()


# The kernels


@pytest.mark.parametrize("domain", [every_float16, hard_float32])
def test_rounding_matches_reference(put, domain):
    assert failures(accuracy.fp8_rounding(domain(), put)) == []


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_widens(put, dtype):
    assert failures(accuracy.fp8_widening(dtype, put)) == []


@pytest.fixture(scope="module")
def every_dither():
    """(values, noise, codes), each [128, 65536]. The low bits of the noise must not matter."""
    noise = SEVEN_BITS << 9 | np.random.default_rng(0).integers(0, 512, 2**16, np.uint16)
    codes = np.stack([fp8.dither_to_e4m3(every_float16(), row) for row in SEVEN_BITS << 9])
    return np.tile(every_float16(), (128, 1)), noise, codes


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_float16_under_all_noise(put, every_dither, dtype):
    values, noise, expected = every_dither
    found = pixels.to_fp8(put(values.astype(dtype)), dither=put(noise)).numpy()
    suspects = found != expected
    assert differing_codes(found[suspects], expected[suspects]) == 0


def check_windows(put, dtype):
    """Every tensor starts at an offset of its own, and outputs lie between guards."""
    random = np.random.default_rng(0)

    def placed(array):
        start = int(random.choice([0, 0, 0, 1, 2, 3, 4, 8, 15])) + 64
        whole = put(np.pad(array, (start, 64), constant_values=GUARD))
        return whole[start : start + len(array)], whole, start

    def run(function, source, result_type, **options):
        out, whole, start = placed(np.full(len(source), GUARD, result_type))
        assert function(placed(source)[0], out=out, **options) is out
        before, result, after = np.split(to_numpy(whole), [start, start + len(source)])
        assert (np.append(before, after) == GUARD).all()
        return result

    values, noise = drawn(max(LENGTHS), dtype)
    nearest, dithered = fp8.to_e4m3(values), fp8.dither_to_e4m3(values, noise)
    seeded, widened = pixels.to_fp8(values, dither=5), fp8.from_e4m3(nearest).astype(dtype)
    for n in 3 * LENGTHS:
        for dither, codes in ((None, nearest), (placed(noise[:n])[0], dithered), (5, seeded)):
            assert_array_equal(run(pixels.to_fp8, values[:n], np.uint8, dither=dither), codes[:n])
        assert differing(run(pixels.from_fp8, nearest[:n], dtype), widened[:n]) == 0


@pytest.mark.usefixtures("every_instruction_set")
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_length_at_any_address(dtype):
    check_windows(np.array, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_tensors_of_any_length_at_any_address(torch, device, dtype):
    check_windows(lambda array: torch.from_numpy(array).to(device), dtype)


@pytest.mark.parametrize(
    "shape", [(), (0,), (3, 0, 2), (1, 1), (3, 5, 7), (2, 3, 1, 4, 5)], ids=str
)
def test_any_shape_is_kept(put, shape):
    values, noise = drawn(shape, np.float32)
    codes = pixels.to_fp8(put(values))
    assert differing(codes, fp8.to_e4m3(values)) == 0
    assert differing(pixels.from_fp8(codes), fp8.from_e4m3(codes.numpy()).astype(np.float16)) == 0
    dithered = pixels.to_fp8(put(values), dither=put(noise))
    assert differing(dithered, fp8.dither_to_e4m3(values, noise)) == 0
    assert pixels.to_fp8(put(values), dither=1).shape == shape


@pytest.mark.parametrize("seed", [0, 1, 2**40 + 3])
def test_a_seed_depends_on_neither_device_nor_type_nor_shape(put, seed):
    values, _ = drawn(300 * 1001, np.float16)
    expected = pixels.to_fp8(values, dither=seed)
    for given in (values, values.astype(np.float32), values.reshape(300, 1001)):
        assert_array_equal(pixels.to_fp8(put(given), dither=seed).numpy().ravel(), expected)


@pytest.mark.usefixtures("every_instruction_set")
def test_a_seed_depends_on_neither_instruction_set_nor_threads():
    values, _ = drawn(2**20 + 5, np.float16)
    found = pixels.to_fp8(values, dither=7)
    _native.configure_cpu(0, 1)
    assert_array_equal(pixels.to_fp8(values, dither=7), found)


@pytest.mark.parametrize("domain", [every_float16, hard_float32])
def test_a_seed_gives_what_some_noise_below_127_would(put, domain):
    values = domain()
    found = fp8.from_e4m3(pixels.to_fp8(put(values), dither=3).numpy())
    low, high = (fp8.from_e4m3(fp8.dither_to_e4m3(values, np.uint16(n << 9))) for n in (0, 126))
    assert ((found == low) | (found == high) | (np.isnan(found) & np.isnan(values))).all()


def test_a_seed_keeps_representable_values(put):
    values = np.tile(np.append(FINITE, -FINITE).astype(np.float16), 2000)
    assert_array_equal(fp8.from_e4m3(pixels.to_fp8(put(values), dither=0).numpy()), values)


@pytest.mark.parametrize("seed", [0, 12345])
def test_a_seed_is_unbiased(put, seed):
    draws, chance = 2**14, np.arange(127) / 128
    values = np.tile((1 + chance / 8).astype(np.float16), (draws, 1))
    errors = (pixels.to_fp8(put(values), dither=seed).numpy() == 0x39).mean(axis=0) - chance
    # Five standard deviations. That of the sum is 0.036, and the recipe's own bias would add 1.
    variances = chance * (1 - chance) / draws
    assert (abs(errors) <= 5 * np.sqrt(variances)).all()
    assert abs(errors.sum()) <= 5 * np.sqrt(variances.sum())


def test_draws_are_independent_between_places_and_seeds(put):
    count = 2**18
    halfway = put(np.full(count, 1.0625, np.float16))
    first, *others = (
        np.where(pixels.to_fp8(halfway, dither=seed).numpy() == 0x39, 1.0, -1.0)
        for seed in (0, 1, 2, 2**32)
    )
    for other in (first, *others):
        # The correlation at every lag, so that a seed which only shifts the sequence shows too.
        products = np.fft.irfft(np.fft.rfft(first) * np.fft.rfft(other).conj())
        # Six standard deviations, which one of a million lags passes once in 500 generators.
        assert abs(products[int(other is first) :]).max() < 6 * np.sqrt(count)


def test_torchs_float8_serves_as_codes(torch, device):
    values, _ = drawn((5, 41), np.float32)
    tensor, expected = torch.tensor(values, device=device), fp8.to_e4m3(values)
    codes = pixels.to_fp8(tensor)
    assert (codes.dtype, codes.device) == (torch.uint8, tensor.device)
    out = torch.zeros_like(codes).view(torch.float8_e4m3fn)
    assert pixels.to_fp8(tensor, out=out) is out
    assert_array_equal(out.view(torch.uint8).cpu(), expected)
    for dtype, wanted in ((None, np.float16), (torch.float32, np.float32), ("float32", np.float32)):
        assert differing(pixels.from_fp8(out, dtype), fp8.from_e4m3(expected).astype(wanted)) == 0
    with pytest.raises(ValueError, match="codes"):
        pixels.from_fp8(codes.view(torch.float8_e5m2))
    with pytest.raises(ValueError, match="values"):
        pixels.to_fp8(tensor.bfloat16())


@pytest.mark.cuda
def test_a_graph_replays_with_new_values(torch):
    values, noise = drawn(5001, np.float16)
    tensor = torch.zeros(5001, dtype=torch.float16, device="cuda")
    table = torch.from_numpy(noise).cuda()

    def convert():
        codes = [pixels.to_fp8(tensor, dither=dither) for dither in (None, table, 9)]
        return *codes, pixels.from_fp8(codes[0])

    convert()  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        nearest, dithered, seeded, widened = convert()
    tensor.copy_(torch.from_numpy(values))
    graph.replay()
    assert differing(nearest, fp8.to_e4m3(values)) == 0
    assert differing(dithered, fp8.dither_to_e4m3(values, noise)) == 0
    assert differing(seeded, pixels.to_fp8(values, dither=9)) == 0
    assert differing(widened, fp8.from_e4m3(fp8.to_e4m3(values)).astype(np.float16)) == 0


@pytest.mark.parametrize(
    ("named", "bad"),
    [
        ("values", np.ones((4, 6), np.float64)),
        ("values", np.ones((4, 6), np.uint8)),
        ("dither", np.ones((4, 6), np.uint8)),
        ("dither", np.ones((4, 6), np.float16)),
        ("dither", np.ones((4, 5), np.uint16)),
        ("dither", np.ones((6, 4), np.uint16)),
        ("out", np.zeros((4, 6), np.float16)),
        ("out", np.zeros((4, 5), np.uint8)),
        ("out", np.zeros((6, 4), np.uint8)),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_is_written(put, named, bad):
    given = {"values": np.ones((4, 6), np.float32), "out": np.zeros((4, 6), np.uint8), named: bad}
    tensors = {name: put(array) for name, array in given.items()}
    with pytest.raises(ValueError, match=f"to_fp8: {named}"):
        pixels.to_fp8(tensors.pop("values"), **tensors)
    assert not tensors["out"].numpy().any()


def test_other_misuse_is_named():
    values, codes = np.ones((4, 6), np.float16), np.ones((4, 6), np.uint8)
    for named, call in [
        ("values", lambda: pixels.to_fp8(values[:, ::2])),
        ("values", lambda: pixels.to_fp8(values.T)),
        ("dither", lambda: pixels.to_fp8(values, dither=np.ones((4, 12), np.uint16)[:, ::2])),
        ("out", lambda: pixels.to_fp8(values, out=np.ones((4, 7), np.uint8)[:, :6])),
        ("out", lambda: pixels.to_fp8(values, out=values.view(np.uint8)[:2].reshape(4, 6))),
        ("codes", lambda: pixels.from_fp8(values)),
        ("codes", lambda: pixels.from_fp8(codes[:, ::2])),
        ("dtype", lambda: pixels.from_fp8(codes, np.float64)),
        ("dtype|out", lambda: pixels.from_fp8(codes, np.float32, out=values)),
        ("out", lambda: pixels.from_fp8(codes, out=values[:3])),
    ]:
        with pytest.raises(ValueError, match=named):
            call()
    for dither in (0.5, "blue", -1, 2**64):
        with pytest.raises((TypeError, ValueError), match="dither"):
            pixels.to_fp8(values, dither=dither)
    with pytest.raises(TypeError, match="values"):
        pixels.to_fp8([1.0])
    assert (values == 1).all()
