"""Total variation and RMSProp, for training loops of one's own."""

from lightkiln import _native
from lightkiln.arguments import number
from lightkiln.tensors import Stream, Tensor, require_tensor
from lightkiln.voxels.field import Field, Gradients, gradients_for, require_background, require_grid


def total_variation_backward(
    grid: Field,
    voxels: Tensor,
    *,
    density_weight: float = 0.0,
    sh_weight: float = 0.0,
    deterministic: bool = False,
    out: Gradients | None = None,
    stream: Stream = None,
) -> Gradients:
    """Add the gradient of the mean total variation at some voxels: see docs/voxel-model.md.

    voxels: int32 or int64 [N], offsets into the flattened links. Repeats count, and an offset
        outside the grid adds nothing.
    deterministic: add the voxels one at a time, which repeats bit for bit and is far slower.
    """
    require_grid(grid, "total_variation_backward")
    require_tensor(voxels, "total_variation_backward: voxels")
    weights = number(density_weight, "density_weight", 0), number(sh_weight, "sh_weight", 0)
    out = gradients_for(grid, out, voxels, stream)
    tensors = (*grid.tensors, voxels, *out[:3])
    _native.voxels_variation(tensors, stream, grid.box, *weights, deterministic)
    return out


def background_variation_backward(
    grid: Field,
    cells: Tensor,
    *,
    color_weight: float = 0.0,
    density_weight: float = 0.0,
    deterministic: bool = False,
    out: Gradients | None = None,
    stream: Stream = None,
) -> Gradients:
    """`total_variation_backward` for the background. `cells` are offsets into [2R, R, layers]."""
    name = "background_variation_backward"
    require_background(grid, name)
    require_tensor(cells, f"{name}: cells")
    weights = number(color_weight, "color_weight", 0), number(density_weight, "density_weight", 0)
    out = gradients_for(grid, out, cells, stream)
    if out.background is not None:
        tensors = (*grid.background_tensors, cells, out.background)
        _native.voxels_background_variation(tensors, stream, *weights, deterministic)
    return out


def rmsprop(
    values: Tensor,
    moments: Tensor,
    gradient: Tensor,
    touched: Tensor,
    *,
    rate: float,
    decay: float = 0.95,
    epsilon: float = 1e-8,
    stream: Stream = None,
) -> None:
    """Update the `touched` rows of `values` and `moments` in place, and clear their `gradient`.

    The three are float32 [M, C], and `touched` is bool [M]. Moments start as zeros. Those of other
    rows do not decay, and `touched` is left as it is.
    """
    _native.voxels_rmsprop(
        (values, moments, gradient, touched),
        stream,
        number(rate, "rate", 0),
        number(decay, "decay", 0, 1),
        number(epsilon, "epsilon", 1e-30),
    )
