"""Automatic exposure."""

from lightkiln import _native
from lightkiln.arguments import number
from lightkiln.tensors import BYTE, FLOAT, Stream, Tensor, allocator, require_tensor


def auto_exposure(
    color: Tensor, key: float = 0.18, *, out: Tensor = None, stream: Stream = None
) -> Tensor:
    """`key` over the mean luminance of linear `color` [H, W, 3 or 4], as float32 [1] beside it.

    Nothing is read back, and `embed` takes the result as its `exposure`. Negative luminance counts
    as 0, pixels that are not finite are left out, and a mean below 10⁻⁴ counts as that.
    """
    require_tensor(color, "auto_exposure: color")
    key = number(key, "auto_exposure: key", 1e-6, 1e6)
    allocate = allocator(color, stream)
    out = allocate((1,), FLOAT) if out is None else out
    workspace = allocate((_native.EXPOSURE_WORKSPACE_BYTES,), BYTE)
    _native.upscaler_exposure((color, out, workspace), stream, key)
    return out
