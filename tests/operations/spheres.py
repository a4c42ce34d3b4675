from dataclasses import replace
from functools import partial

import lightkiln as lk
from lightkiln import spheres
from lightkiln.camera import orbit
from operations.drawing import Call, operation
from voxel_scene import balls


def draw_cameras(dice):
    size = dice.pick(dice.size(1, 70), dice.size(1, 70), dice.size(150, 200)), dice.size(1, 40)
    cameras = orbit((0, 0, 0), 4, dice.pick(1, 1, 3), size=size)
    flat = [replace(c, orthographic=True, fx=c.fx / 4, fy=c.fy / 4) for c in cameras]
    return dice.pick(cameras, flat)


def draw_spheres(dice, least=0, channels=None):
    count = dice.size(least, dice.pick(300, 9000))
    channels = channels or dice.pick(dice.size(1, 3), dice.size(4, 24))
    return {
        "centers": dice.floats(count, 3),
        "radii": dice.floats(count, low=0.3) ** 4 * dice.pick(0.05, 0.3, 1.5),
        "features": dice.floats(count, channels, low=0),
        "opacity": dice.pick(None, dice.floats(count, low=0)),
        "background": dice.pick(None, dice.floats(channels, low=0)),
        "gamma": dice.pick(0.01, 0.5),
        "near": 0.5,
        "far": 8.0,
    }


def draw_options(dice):
    extras = {
        "track": dice.pick(0, 5, 7),
        "count_hits": dice.flag(),
        "max_hits": dice.pick(None, 3),
    }
    return dice.pick({}, extras) | {
        "camera": draw_cameras(dice),
        "allowed_difference": dice.pick(0.0, 0.01),
        "check": dice.pick(False, False, True),
    }


@operation("spheres.render", out=True)
def render(dice):
    return Call(partial(spheres.render, **draw_options(dice)), **draw_spheres(dice))


@operation("spheres.draw", inputs=False)
def draw(dice):
    given, cameras = draw_spheres(dice, least=1), draw_cameras(dice)
    given["opacity"] = dice.floats(len(given["radii"]), low=0)
    given["background"] = (0.5,) * given["features"].shape[1]
    cloud = spheres.Cloud(**given)
    return Call(lambda: list(spheres.draw(cloud, cameras, dice.device)))


@operation("spheres.fit", slow=True, inputs=False)
def fit(dice):
    views = dice.size(4, 8)
    scene = lk.Scene(balls().cameras[:views], balls().images[:views])
    options = {"max_spheres": dice.size(40, 600), "deterministic": True, "progress": False}
    return Call(partial(spheres.fit, scene, None, 24, dice.device, **options))
