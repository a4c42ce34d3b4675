"""How far apart the weights of a ray lie: the distortion loss of mip-NeRF 360."""

import numpy as np

from lightkiln.reference.voxels.grids import Floats
from lightkiln.reference.voxels.marching import Options, Rays, Step


def spread_of(
    rays: Rays, steps: list[Step], transmittance: Floats, options: Options
) -> tuple[Floats, Floats]:
    """Each ray's spread [Q], and its gradient [Q, most samples + 1] for the weight at each index.

    The light that is left counts as one more sample, a step past the last one in the box.
    """
    indices = np.arange(rays.count.max(initial=0) + 1)
    weights = np.zeros((len(rays.count), len(indices)))
    for step in steps:
        weights[step.ray, step.index] = step.before - step.after
    weights[np.arange(len(weights)), rays.count] = transmittance
    # Σ w_j |i - j| is the area under the cumulative weight on either side of i.
    nearer, further = np.cumsum(weights, axis=1), np.cumsum(weights[:, ::-1], axis=1)
    steps_away = (
        np.cumsum(nearer, axis=1) - nearer + (np.cumsum(further, axis=1) - further)[:, ::-1]
    )
    distances = steps_away * (options.step_size / rays.speed)[:, None]
    return np.vecdot(weights, distances), 2 * distances
