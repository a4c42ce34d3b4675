"""Tracing random scenes into a `Sequence`."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.arguments import image_size, integer
from lightkiln.devices import device_name, device_number
from lightkiln.tensors import FLOAT, HALF, Tensor, allocator, device_of, empty, to_numpy, upload
from lightkiln.upscaler.frame import LARGEST_RATIO, ratio_fits
from lightkiln.upscaler.jitter import jitter_sequence
from lightkiln.upscaler.scenes.animation import Clock
from lightkiln.upscaler.scenes.atlas import Atlas
from lightkiln.upscaler.scenes.dice import Dice, stream
from lightkiln.upscaler.scenes.scene import draw_scene
from lightkiln.upscaler.sequence import Sequence

_MOST_FRAMES, _MOST_SAMPLES, _MOST_VIEWS = 2**16, 2**16, 16
_MOST_PIXELS = 2**30  # of a sequence's truth; the kernel counts them, padded, in an int
_OPEN_PERIOD = 96  # frames, at least, of the animation in a sequence that does not loop


def render_sequence(
    seed: int,
    render_size: tuple[int, int],
    output_size: tuple[int, int],
    frames: int,
    *,
    atlas: Atlas,
    samples: int = 64,
    views: int = 1,
    ldr: bool = False,
    validation: bool = False,
    still: bool = False,
    loops: bool = True,
    like: Tensor = None,
    device: object = None,
) -> Sequence:
    """Trace the random animation that `seed` names, with one jittered sample a render pixel, and
    its truth with `samples` an output pixel.

    `views` splits the frame into that many viewports a side, each with a scene of its own. `ldr`
    tone-maps and sRGB-encodes each sample. `validation` scenes share nothing with the others, and
    need an atlas made likewise. `still` freezes the scenes; jitter and sampling noise go on. With
    `loops`, all animation has the period `frames`.

    The planes are NumPy arrays, traced on `device`; or, given the tensor `like`, tensors of its
    framework on its device.

    >>> clip = render_sequence(7, (48, 32), (96, 64), 4, atlas=texture_atlas(), samples=8)
    >>> clip.truth.shape
    (4, 64, 96, 3)
    """
    seed = integer(seed, "seed", 0, 2**64 - 1)
    width, height = render = image_size(render_size, "render_size", 1, _native.MAX_RENDER_SIDE)
    output = image_size(output_size, "output_size", 1, _native.MAX_RENDER_SIDE)
    if not ratio_fits(render, output):
        raise ValueError(
            f"output_size must be 1 to {LARGEST_RATIO} times render_size {render}, got {output}"
        )
    frames = integer(frames, "frames", 1, min(_MOST_FRAMES, _MOST_PIXELS // math.prod(output)))
    samples = integer(samples, "samples", 1, _MOST_SAMPLES)
    views = integer(views, "views", 1, min(_MOST_VIEWS, width, height))
    if not isinstance(atlas, Atlas):
        raise TypeError(f"atlas must come from texture_atlas, got {type(atlas)}")
    if atlas.validation != validation:
        raise ValueError(f"atlas must be made with validation={validation}, as the scenes are")
    number = device_number(device) if like is None else device_of(like, "like")
    if device is not None and device_number(device) != number:
        raise ValueError(f"device is {device}, but like is on {device_name(number)}")

    times = np.zeros(frames + 1) if still else np.arange(-1.0, frames)
    period = frames if loops else max(2 * frames, _OPEN_PERIOD)
    clocks = [Clock(stream(validation, seed, view), times, period) for view in range(views**2)]
    ratio = math.sqrt(math.prod(output) / math.prod(render))
    scenes = [draw_scene(clock, atlas, (width / views, height / views), ratio) for clock in clocks]
    tables = (
        np.stack([scene.stages for scene in scenes], axis=1),
        np.stack([scene.objects for scene in scenes]),
        np.stack([scene.poses for scene in scenes], axis=1),
    )
    dice = stream(validation, seed, "sampling")
    noise_seed = dice.getrandbits(32)
    jitter = _draw_jitter(dice, render, output, frames, validation)

    layouts = (
        ((frames, height, width, 3), HALF),
        ((frames, height, width), FLOAT),
        ((frames, height, width, 2), HALF),
        ((frames, output[1], output[0], 3), HALF),
    )
    allocate = partial(empty, device=number) if like is None else allocator(like)
    planes = [allocate(shape, dtype) for shape, dtype in layouts]
    inputs = [upload(table[..., None].view(np.uint8), number) for table in tables]
    inputs += [atlas.on(number), upload(jitter, number)]
    _native.upscaler_trace((*inputs, *planes), None, views, samples, ldr, noise_seed)
    color, depth, motion, truth = map(to_numpy, planes) if like is None else planes
    return Sequence(
        color,
        depth,
        motion,
        truth,
        jitter,
        exposure=np.ones(frames, np.float32),
        reset=np.zeros(frames, np.bool_),
        ldr=bool(ldr),
        loops=bool(loops),
        name=f"{'validation' if validation else 'training'} {seed}",
    )


def _draw_jitter(
    dice: Dice, render: tuple[int, int], output: tuple[int, int], frames: int, validation: bool
) -> NDArray[np.float32]:
    kind = "usual" if validation else dice.pick({"usual": 80, "other period": 14, "random": 6})
    if kind == "random":
        return np.array([[dice.random() - 0.5 for _ in "xy"] for _ in range(frames)], np.float32)
    phases = round(dice.log_uniform(8, 128)) if kind == "other period" else None
    cycle = jitter_sequence(render, output, phases=phases)
    return cycle[(dice.randrange(len(cycle)) + np.arange(frames)) % len(cycle)]
