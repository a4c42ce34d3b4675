"""The gradients that a training step follows."""

import numpy as np
from numpy.typing import ArrayLike

from lightkiln.reference.voxels.grids import Background, Floats, Grid, Mask, read
from lightkiln.reference.voxels.marching import Options
from lightkiln.reference.voxels.rendering import (
    DEFAULTS,
    Gradients,
    render_rays,
    render_rays_backward,
)

TV_EPSILON = 1e-9  # rounds off the norm where the grid is flat
TV_RESOLUTION = 256  # voxels along an axis at which the weight applies as it is


def loss_gradients(
    grid: Grid,
    origins: ArrayLike,
    directions: ArrayLike,
    target: ArrayLike,
    options: Options = DEFAULTS,
    *,
    lambda_beta: float = 0.0,
    lambda_sparsity: float = 0.0,
    lambda_spread: float = 0.0,
) -> Gradients:
    """The gradient of the training loss of rays [Q, 3] that should see `target` [Q, 3].

    It adds the mean squared error over 3Q values, `lambda_beta` times the mean of the rays' beta
    terms, `lambda_spread` times the mean of their spreads, and `lambda_sparsity` times the sum,
    not the mean, of their sparsities.
    """
    error = render_rays(grid, origins, directions, options).color - np.asarray(target, np.float64)
    count = max(len(error), 1)
    return render_rays_backward(
        grid,
        origins,
        directions,
        options,
        color=2 * error / (3 * count),
        sparsity=lambda_sparsity,
        spread=lambda_spread / count,
        beta=lambda_beta / count,
    )


def tv_gradient(
    links: ArrayLike, table: ArrayLike, voxels: ArrayLike, *, weight: float, ignore_empty: bool
) -> tuple[Floats, Mask]:
    """The total variation's update [M, C] for a table [M, C], and the rows [M] that it touches.

    Each axis is scaled by its resolution outside the norm, so this is the gradient of a function
    only in a cubic grid.

    Args:
        links: [X, Y, Z]. What lies beyond them is empty.
        table: The density or the sh.
        voxels: [n], flat indices in C order to average over. Repeats count.
        weight: The weight of that average in the loss.
        ignore_empty: An empty neighbour makes no difference, as suits sh. Otherwise it reads as
            0, as suits density. A listed voxel that is itself empty reads as 0 either way.
    """
    size, values = np.shape(links), np.asarray(table, np.float64)
    padded = np.pad(np.asarray(links, np.intp), (0, 1), constant_values=-1)
    x, y, z = np.unravel_index(np.asarray(voxels, np.intp), size)
    own = padded[x, y, z][:, None]
    neighbors = np.column_stack([padded[x + 1, y, z], padded[x, y + 1, z], padded[x, y, z + 1]])

    difference = read(values, neighbors) - read(values, own)  # [n, 3, C]
    if ignore_empty:
        difference[neighbors < 0] = 0
    pull = weight * _pull(difference, size)

    gradient, touched = np.zeros_like(values), np.zeros(len(values), np.bool_)
    for rows, terms in (neighbors, pull), (own, -pull.sum(axis=1, keepdims=True)):
        given = (rows >= 0) & terms.any(axis=2)
        np.add.at(gradient, rows[given], terms[given])
        touched[rows[given]] = True
    return gradient, touched


def background_tv_gradient(
    background: Background, cells: ArrayLike, *, color_weight: float, density_weight: float
) -> Floats:
    """The same update for a background's data, at `cells` [n], flat indices into [2R, R, L].

    The first two axes wrap, and empty texels read as 0. Past the last layer the density is 0, and
    colours make no difference.
    """
    (around, down), layers = background.links.shape, background.data.shape[1]
    size = (around, down, layers)
    links = background.links.astype(np.intp)[..., None]
    rows = np.where(links < 0, -1, links * layers + np.arange(layers))
    padded = np.pad(rows, [(0, 0), (0, 0), (0, 1)], constant_values=-1)
    x, y, z = np.unravel_index(np.asarray(cells, np.intp), size)
    own = padded[x, y, z][:, None]
    neighbors = np.column_stack(
        [padded[(x + 1) % around, y, z], padded[x, (y + 1) % down, z], padded[x, y, z + 1]]
    )

    difference = read(background.table, neighbors) - read(background.table, own)  # [n, 3, 4]
    difference[z == layers - 1, 2, :3] = 0
    pull = _pull(difference, size) * np.array([*[color_weight] * 3, density_weight])
    gradient = np.zeros(background.table.shape)
    for rows, terms in (neighbors, pull), (own, -pull.sum(axis=1, keepdims=True)):
        np.add.at(gradient, rows[rows >= 0], terms[rows >= 0])
    return gradient.reshape(background.data.shape)


def _pull(difference: Floats, size: tuple[int, ...]) -> Floats:
    """[n, 3, C]: what the next value along each axis gains, at a weight of 1."""
    norm = np.sqrt(TV_EPSILON + (difference**2).sum(axis=1, keepdims=True))
    stretch = np.array(size)[:, None] / TV_RESOLUTION
    return np.asarray(stretch * difference / norm / max(len(difference), 1))
