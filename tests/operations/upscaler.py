from functools import cache, partial

import numpy as np

import lightkiln as lk
from lightkiln import upscaler
from lightkiln.bench.upscaler_cases import feature_keywords, make_frame
from lightkiln.upscaler.scenes import render_sequence, texture_atlas
from operations.drawing import Call, operation

FLOATS = (np.float16, np.float32)
atlas, weights = cache(texture_atlas), cache(upscaler.load_weights)


def draw_sizes(dice):
    size = dice.size(1, 70), dice.size(1, 40)
    ratio = dice.pick(1, 1.5, 2, 2, 2, 3)
    return size, tuple(int(side * ratio) for side in size)


def draw_frame(dice):
    size, output = draw_sizes(dice)
    history, dtype = dice.pick(size, output), dice.pick(*FLOATS)
    flags = {name: dice.pick(False, False, True) for name in ("ldr", "reset", "reversed_depth")}
    return make_frame(size, output_size=output, history_size=history, dtype=dtype, **flags)


@operation("upscaler.embed", out=True)
def embed(dice):
    flags = {name: dice.flag() for name in ("exact", "planar", "features")}
    return Call(upscaler.embed, **draw_frame(dice), **flags)


@operation("upscaler.features_backward")
def features_backward(dice):
    frame = feature_keywords(draw_frame(dice))
    gradient = dice.floats(*(-(-side // 32) * 32 for side in frame["depth"].shape), 32)
    call = partial(upscaler.features_backward, deterministic=dice.flag())
    return Call(call, feature_gradient=gradient, **frame)


@operation("upscaler.auto_exposure", out=True)
def auto_exposure(dice):
    shape = dice.size(1, 300), dice.size(1, 300), dice.pick(3, 4)
    color = dice.floats(*shape, high=9, dtype=dice.pick(*FLOATS))
    return Call(upscaler.auto_exposure, color=color, key=0.18)


@operation("upscaler.convert_motion", out=True)
def convert_motion(dice):
    call = partial(upscaler.convert_motion, space=dice.pick("pixels", "uv"), y_up=dice.flag())
    return Call(call, motion=dice.floats(*draw_sizes(dice)[0], 2, dtype=dice.pick(*FLOATS)))


@operation("upscaler.motion_from_depth", out=True)
def motion_from_depth(dice):
    size, _ = draw_sizes(dice)
    now, before = (lk.Camera.look_at((x, -3, 1), (0, 0, 0), size=size) for x in (0, 0.1))
    call = partial(upscaler.motion_from_depth, camera=now, previous_camera=before, kind="buffer")
    depth = dice.floats(*size[::-1], low=0, dtype=dice.pick(*FLOATS))
    return Call(call, depth=depth, near=0.1, far=50.0)


@operation("upscaler.rank_conventions", slow=True)
def rank_conventions(dice):
    shape = 3, dice.size(9, 20), dice.size(9, 20)
    planes = {"colors": dice.floats(*shape, 3, low=0), "motions": dice.floats(*shape, 2)}
    return Call(upscaler.rank_conventions, **planes, jitters=dice.floats(3, 2) / 2)


@operation("upscaler.Upscaler", out=True)
def upscale(dice):
    sizes, flags = draw_sizes(dice), (dice.flag(), dice.flag())
    shape, dtype = sizes[0][::-1], dice.pick(*FLOATS)
    channels, depth_dtype = dice.pick(3, 4), dice.pick(*FLOATS)
    if dice.flag():  # the layout that has kernels of its own
        channels, dtype, depth_dtype = 4, np.float16, np.float32

    def call(out=None, **frame):
        model = upscaler.Upscaler(*sizes, *flags, dice.device, weights=weights())
        model(**frame, jitter=(0.25, -0.4))
        return model(**frame, jitter=(-0.3, 0.1), out=out)

    return Call(
        call,
        color=dice.floats(*shape, channels, low=0, high=3, dtype=dtype),
        depth=dice.floats(*shape, low=0, dtype=depth_dtype),
        motion=dice.floats(*shape, 2, low=-3, high=3, dtype=dtype),
        exposure=dice.pick(0.8, "auto", dice.floats(1, low=0.5)),
    )


@operation("upscaler.scenes.render_sequence", slow=True, inputs=False)
def trace(dice):
    options = {"atlas": atlas(), "samples": 2, "ldr": dice.flag(), "device": dice.device}
    return Call(partial(render_sequence, dice.size(0, 999), *draw_sizes(dice), 2, **options))
