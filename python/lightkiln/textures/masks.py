"""Making a mask's texels of 0 and 1 decode exactly.

Training pushes them past those values, where the clamp restores them. For the few that stay short,
the channel's scale and bias are then stretched until they too reach the clamp.
"""

from dataclasses import replace

import numpy as np

from lightkiln.devices import device_name
from lightkiln.textures.layout import LAYER_ROWS
from lightkiln.textures.model import Labels, Model
from lightkiln.textures.source import Source
from lightkiln.textures.texture import Texture
from lightkiln.textures.tones import white

_GUARD = 0.02  # in network output: several times what one device differs from another
_MOST_STRETCH = 0.45  # inward from either end


def make_exact(model: Model, source: Source, channel: int) -> tuple[Model, int]:
    """The stretched model and 0; or, if some texels of 0 or 1 are beyond a stretch's reach, the
    model as it was and the number that are not exact."""
    scale, bias = model.ranges[channel, :2]
    unclamped = Texture(_alone(model, channel), device_name(source.device))
    reach, missed = np.zeros(2), 0
    for level, plane in enumerate(source.planes(channel)):
        values = unclamped.decode(level, np.float32, stream=source.stream).numpy()[..., 0]
        for end, shortfall in enumerate((values[plane <= 0], 1 - values[plane >= white(plane)])):
            missed += int(np.count_nonzero(shortfall > 0))
            reach[end] = (shortfall + _GUARD * scale).max(initial=reach[end])
    # A stretch that cannot succeed would only harm the texels between.
    if reach.max() > _MOST_STRETCH:
        return model, missed
    ranges = model.ranges.copy()
    ranges[channel, :2] = np.array([scale, bias - reach[0]]) / (1 - reach.sum())
    return replace(model, ranges=ranges), 0


def _alone(model: Model, channel: int) -> Model:
    """A model of that one channel, with no clamp."""
    rows = np.arange(len(model.biases))
    rows[LAYER_ROWS[-1].start] += channel
    return replace(
        model,
        layout=replace(model.layout, channels=1),
        labels=Labels.numbered(1),
        hdr=(),
        weights=model.weights[rows],
        weight_scales=model.weight_scales[rows],
        biases=model.biases[rows],
        ranges=np.array([[*model.ranges[channel, :2], -np.inf, np.inf]], np.float32),
    )
