"""The pixel and FP8 kernels against their references. No bit may differ, except within a NaN."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import pixels
from lightkiln.bench.placement import Put, uploader
from lightkiln.bench.results import Deviation
from lightkiln.reference import fp8
from lightkiln.reference import pixels as reference
from lightkiln.tensors import Tensor, to_numpy

_DOMAIN_WIDTH = 1031  # a prime, so that rows start at every alignment and end in a partial vector
# Zero, the ends of the subnormals, one, the largest value, infinity, and NaNs: signalling ones,
# whose payload float16 cannot hold, and quiet ones.
_SPECIAL_FLOAT32_BITS = (0, 1, 0x7FFFFF, 0x3F800000, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FFFFFFF)


def every_float16() -> NDArray[np.float16]:
    return np.arange(2**16, dtype=np.uint16).view(np.float16)


def around_ties(grid: NDArray[Any]) -> NDArray[np.float32]:
    """An ascending grid, the float32 nearest each midpoint, and its neighbours on either side."""
    exact = grid.astype(np.float64)
    ties = ((exact[:-1] + exact[1:]) / 2).astype(np.float32)
    below, above = np.nextafter(ties, np.float32(-np.inf)), np.nextafter(ties, np.float32(np.inf))
    return np.concatenate([exact, below, ties, above], dtype=np.float32)


def hard_float32() -> NDArray[np.float32]:
    """Either sign of the special values, of any bits, and of all around float16's ties, among
    which are FP8's."""
    drawn = np.random.default_rng(0).integers(0, 2**31, 2**12)
    others = np.append(_SPECIAL_FLOAT32_BITS, drawn).astype(np.uint32).view(np.float32)
    halves = np.append(every_float16()[:0x7C00], np.float32(2**16))  # which overflows
    fp8_values = np.append(fp8.e4m3_values()[:0x7F], 480)  # which saturates
    positive = np.concatenate([around_ties(halves), around_ties(fp8_values), others])
    return np.concatenate([positive, -positive])


@dataclass(frozen=True)
class Case:
    """An image of drawn pixels, or with no size, one that covers the format's domain."""

    format: str
    size: tuple[int, int] | None = None  # (width, height)

    def __str__(self) -> str:
        return f"{self.format}-{'x'.join(map(str, self.size)) if self.size else 'domain'}"

    @property
    def layout(self) -> reference.Layout:
        return reference.LAYOUTS[self.format]

    def packed(self) -> NDArray[np.uint8]:
        """The domain has every value of each field of up to 16 bits, under every shared exponent,
        and the hard values of a float32 field."""
        random, layout = np.random.default_rng(0), self.layout
        if self.size or self.format == "depth24":
            width, height = self.size or (_DOMAIN_WIDTH, 64)
            return random.integers(0, 256, (height, width * layout.bytes), np.uint8)
        if layout.bits[0] == 32:
            columns = [random.permutation(hard_float32().view(np.uint32)) for _ in layout.bits]
        elif layout.kind == "shared exponent":
            columns = [np.tile(random.permutation(512), 32) for _ in range(3)]
            columns.append(np.arange(32).repeat(512))
        else:
            count = max(2 ** layout.bits[0], 2**12)
            columns = [random.permutation(count) % 2**bits for bits in layout.bits]
        return reference.pack(_as_image(np.stack(columns, -1).astype(np.uint32)), self.format)

    def plane(self) -> NDArray[Any]:
        """What to encode. The domain has every float16 in each channel, or the hard float32 values
        and those around unorm ties."""
        random, layout = np.random.default_rng(1), self.layout
        channels = {"color": (4,), "motion": (2,)}.get(layout.plane, ())
        if self.size:
            values = random.uniform(-0.3, 1.2, (*self.size[::-1], *channels))
            odd = random.choice([np.nan, np.inf, -np.inf, 700, 3e-6], values.shape)
            dtype = reference.PLANES[layout.plane][0]
            return np.where(random.random(values.shape) < 0.1, odd, values).astype(dtype)
        if not channels:
            steps = np.arange(2**16)
            grids = steps / 65535, steps / (2**24 - 1), (steps + 2**22) / (2**24 - 1)
            return _as_image(np.concatenate([hard_float32(), *map(around_ties, grids)]))
        bits = np.stack([random.permutation(2**16) for _ in range(channels[0])], -1)
        if layout.kind == "shared exponent":
            # Every value is the largest once, with two others that are near enough to keep bits.
            below = random.integers(0, 2**13, (2**15, 3)) * [0, 1, 1]
            near = np.arange(2**15)[:, None] - random.permuted(below, axis=1)
            bits = np.concatenate([bits, np.pad(near.clip(0), ((0, 0), (0, 1)))])
        return _as_image(bits.astype(np.uint16).view(np.float16))


def _as_image(values: NDArray[Any]) -> NDArray[Any]:
    """The first ones come again to fill the last row."""
    height = -(-len(values) // _DOMAIN_WIDTH)
    return np.resize(values, (height, _DOMAIN_WIDTH, *values.shape[1:]))


CASES = tuple(Case(format, size) for format in reference.LAYOUTS for size in (None, (37, 19)))


def differing(found: Tensor, expected: NDArray[Any]) -> float:
    """How many values have other bits. Any NaN may stand for another."""
    result = to_numpy(found)
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return np.inf
    bits = f"u{expected.itemsize}"
    same = (result.view(bits) == expected.view(bits)) | (np.isnan(result) & np.isnan(expected))
    return int(np.count_nonzero(~same))


def differing_bytes(found: Tensor, expected: NDArray[np.uint8], format: str) -> float:
    """Likewise for packed rows, where only the formats of whole floats have a choice of NaN."""
    result, layout = to_numpy(found), reference.LAYOUTS[format]
    if layout.kind != "float" or (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return differing(result, expected)
    floats = f"f{layout.bits[0] // 8}"
    return differing(result.ravel().view(floats), expected.ravel().view(floats))


def differing_codes(found: Tensor, expected: NDArray[np.uint8]) -> float:
    """Likewise for FP8 codes."""
    result = to_numpy(found)
    if result.dtype != np.uint8:
        return np.inf
    return differing(fp8.from_e4m3(result), fp8.from_e4m3(expected))


def _exact(kernel: str, case: object, wrong: float) -> Deviation:
    return Deviation(f"pixels.{kernel}", str(case), wrong, 0, "values that differ")


def decoding(case: Case, put: Put) -> Iterator[Deviation]:
    packed = case.packed()
    tensor = put(packed)
    for plane in reference.PLANES:
        found = pixels.decode(tensor, case.format, plane)
        wrong = differing(found, reference.decode(packed, case.format, plane))
        yield _exact("decode", f"{case}-{plane}", wrong)


def encoding(case: Case, put: Put) -> Iterator[Deviation]:
    plane = case.plane()
    found, expected = pixels.encode(put(plane), case.format), reference.encode(plane, case.format)
    yield _exact("encode", case, differing_bytes(found, expected, case.format))


def counting(size: tuple[int, int] | None, put: Put) -> Iterator[Deviation]:
    case = Case("rgba16f", size)
    color = case.plane()
    wrong = differing(pixels.count_nonfinite(put(color)), reference.count_nonfinite(color))
    yield _exact("count_nonfinite", case, wrong)


def fp8_rounding(values: NDArray[Any], put: Put) -> Iterator[Deviation]:
    tensor = put(values)
    wrong = differing_codes(pixels.to_fp8(tensor), fp8.to_e4m3(values))
    yield _exact("to_fp8", f"{values.dtype}-nearest", wrong)

    noise = np.random.default_rng(0).integers(0, 2**16, values.shape, np.uint16)
    found = pixels.to_fp8(tensor, dither=put(noise))
    wrong = differing_codes(found, fp8.dither_to_e4m3(values, noise))
    yield _exact("to_fp8", f"{values.dtype}-dithered", wrong)


def fp8_widening(dtype: type[np.floating[Any]], put: Put) -> Iterator[Deviation]:
    """Every code, at every place in a vector."""
    codes = np.resize(np.arange(257).astype(np.uint8), 257 * 64 + 3)
    wrong = differing(pixels.from_fp8(put(codes), dtype), fp8.from_e4m3(codes).astype(dtype))
    yield _exact("from_fp8", np.dtype(dtype), wrong)


def deviations(device: str) -> Iterator[Deviation]:
    """One row for each kernel and case."""
    put = uploader(device)
    for case in CASES:
        yield from decoding(case, put)
        yield from encoding(case, put)
    for size in (None, (37, 19)):
        yield from counting(size, put)
    for values in (every_float16(), hard_float32()):
        yield from fp8_rounding(values, put)
        yield from fp8_widening(values.dtype.type, put)
