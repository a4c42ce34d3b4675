"""FP8 E4M3FN, which has no infinities and reaches ±448. Tensors are contiguous, of any shape."""

from numbers import Integral

from lightkiln import _native
from lightkiln.arguments import integer
from lightkiln.tensors import (
    BYTE,
    FLOAT,
    HALF,
    Stream,
    Tensor,
    allocator,
    numpy_dtype,
    require_tensor,
)


def to_fp8(
    values: Tensor, *, dither: int | Tensor = None, out: Tensor = None, stream: Stream = None
) -> Tensor:
    """The uint8 codes of float16 or float32 values. Infinities saturate too, and NaN stays NaN.

    dither: None rounds to nearest even. An integer seeds random rounding, which is unbiased from
        2⁻⁶ up. A uint16 tensor of the same shape supplies the noise itself, in its top seven bits;
        if those are uniform, they leave a bias of 1/128 of a step.
    out: may also be float8_e4m3fn.
    """
    if isinstance(dither, bool):
        dither = 0 if dither else None
    seeded = isinstance(dither, Integral)
    seed = integer(dither, "to_fp8: dither", 0, 2**64 - 1) if seeded else 0
    if out is None:
        require_tensor(values, "to_fp8: values")
        out = allocator(values, stream)(tuple(values.shape), BYTE)
    _native.pixels_to_fp8(
        (values, out, None if seeded else dither), stream, dither is not None, seed
    )
    return out


def from_fp8(
    codes: Tensor, dtype: object = None, *, out: Tensor = None, stream: Stream = None
) -> Tensor:
    """The exact values of uint8 or float8_e4m3fn codes, as float16 (the default) or float32."""
    wanted = HALF if dtype is None else numpy_dtype(dtype, "from_fp8: dtype")
    if wanted not in (HALF, FLOAT):
        raise ValueError(f"from_fp8: dtype must be float16 or float32, got {wanted}")
    if out is None:
        require_tensor(codes, "from_fp8: codes")
        out = allocator(codes, stream)(tuple(codes.shape), wanted)
    elif dtype is not None:
        require_tensor(out, "from_fp8: out")
        if numpy_dtype(out.dtype, "from_fp8: out") != wanted:
            raise ValueError(f"from_fp8: out must be {wanted}, as dtype is, got {out.dtype}")
    _native.pixels_from_fp8((codes, out), stream)
    return out
