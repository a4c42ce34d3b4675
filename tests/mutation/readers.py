"""For each kind of input: how it is loaded, and what a user then does with it.

A reader is a generator of the input's path and the sound input's. It yields once it has loaded.
"""

from contextlib import suppress
from functools import cache

import numpy as np

import lightkiln as lk
from lightkiln.camera import orbit
from lightkiln.images import read_header, read_image
from lightkiln.spheres.views import draw
from lightkiln.undistortion import undistorted
from lightkiln.voxels.checkpoint import recipe_from_json
from mutation.files import opened
from mutation.samples import scene_of_checkpoint

_CAMERAS = orbit((0, 0, 0), 3, 2, size=(8, 8))
_SHORT_FIT = lk.voxels.Recipe(
    [lk.voxels.Stage(side, 1, 32, (1, 1), (0.1, 0.1)) for side in (4, 6)], records=2**12
)


def texture(path, _):
    loaded = lk.textures.load(path, "cpu")
    yield
    for level in range(loaded.levels):
        loaded.decode(level)
    loaded.sample(np.float32([[0.3, 0.9]]), 0.5, filter="trilinear", linear=True)
    loaded._repr_html_()
    loaded.save(path.with_name("again.lkt"))


def cloud(path, _):
    loaded = lk.spheres.load(path)
    yield
    repr(loaded)
    list(draw(loaded, _CAMERAS, "cpu"))


def grid(path, _):
    loaded = lk.voxels.load(path, "cpu")
    yield
    repr(loaded)
    loaded.render(_CAMERAS)
    loaded.sample(np.zeros((1, 3), np.float32))


def voxel_fit(path, sound):
    header, tensors = opened(sound.read_bytes())
    settings = {name: value for name, value in header["request"].items() if name != "scene"}
    if isinstance(settings["recipe"], dict):
        settings["recipe"] = recipe_from_json(settings["recipe"])
    grids, scene = [lk.voxels.load(path, "cpu")], scene_of_checkpoint(tensors)
    # Resuming counts as loading, since only then is the file held against the call.
    grids.append(lk.voxels.fit(scene, device="cpu", checkpoint=path, resume=True, **settings))
    yield
    for each in grids:
        each.render(_CAMERAS)
        each.save(path.with_name("again.lkv"), precision=0)  # which refuses what is not finite


def weights(path, _):
    loaded = lk.upscaler.load_weights(path)
    yield
    frame = np.full((3, 5, 3), 0.5, "f"), np.ones((3, 5), "f"), np.zeros((3, 5, 2), "f")
    upscale = lk.upscaler.Upscaler((5, 3), (10, 6), device="cpu", weights=loaded)
    for _ in range(2):
        upscale(*frame)


def upscaler_training(path, sound):
    request = opened(sound.read_bytes())[0]["request"]
    recipe = lk.upscaler.Recipe(
        **{name: request[name] for name in lk.upscaler.Recipe.__dataclass_fields__.keys() & request}
    )
    _render_clips_once()
    trained = lk.torch.upscaling.train(recipe=recipe, checkpoint=path, resume=True, device="cpu")
    yield
    repr(trained)


@cache
def _render_clips_once():
    training = lk.torch.upscaling.training
    generate = training.generate
    clips = cache(lambda recipe, device: list(generate(recipe, [], device)))
    training.generate = lambda recipe, _, device: clips(recipe, device)


def image(path, _):
    pixels = read_image(path)
    yield
    assert pixels.size
    assert pixels.shape[1::-1] == read_header(path).size


def material(path, _):
    materials = list(lk.textures.load_materials(path).values())
    yield
    for each in materials:
        each.describe()
        assert np.isfinite(each.texels).all()
        assert len(each.channels) == each.texels.shape[2]


def sequence(path, _):
    frames = lk.upscaler.load_sequence(path)
    yield
    upscale = lk.upscaler.Upscaler(frames.render_size, frames.output_size, device="cpu")
    upscale(frames.color[0], frames.depth[0], frames.motion[0], tuple(frames.jitter[0]))


def scene(path, _):
    loaded = lk.load_scene(path)
    yield
    loaded._repr_html_()
    with suppress(ValueError):  # Sound cameras may still be unfit for these.
        undistorted(loaded)
    with suppress(ValueError):
        lk.voxels.fit(loaded, device="cpu", recipe=_SHORT_FIT, kind="bounded")


def photos(path, sound):
    """Noise has no poses, so even the sound folder is refused."""
    if path != sound:
        lk.load_scene(path)
    yield
