"""`lightkiln.torch`: each call gives its results, and then their gradients."""

import copy
from functools import partial

import numpy as np

import lightkiln as lk
from lightkiln.bench.placement import uploader
from lightkiln.bench.sphere_workloads import shells
from lightkiln.reference.fp8 import from_e4m3
from operations import spheres, textures, upscaler, voxels
from operations.drawing import Call, operation


def differentiated(function, learned, module=None, **inputs):
    """`function` takes a copy of any `module` first, so that threads share no gradients."""
    import torch

    def call(**keywords):
        for name, value in keywords.items():
            if hasattr(value, "__dlpack__"):
                keywords[name] = torch.from_dlpack(value).requires_grad_(name in learned)
        leaves = [keywords[name] for name in learned if torch.is_tensor(keywords.get(name))]
        if module is None:
            found = function(**keywords)
        else:
            own = copy.deepcopy(module)
            found, leaves = function(own, **keywords), [*leaves, *own.parameters()]
        parts = [found] if torch.is_tensor(found) else [part for part in found if part is not None]
        loss = sum(part.float().sin().sum() for part in parts if part.requires_grad)
        return parts, torch.autograd.grad(loss, leaves, allow_unused=True)

    return Call(call, **inputs)


@operation("torch.spheres.render")
def render_spheres(dice):
    options = spheres.draw_options(dice) | {"deterministic": dice.flag()}
    learned = ("centers", "radii", "features", "opacity", "background")
    call = partial(lk.torch.spheres.render, **options)
    return differentiated(call, learned, **spheres.draw_spheres(dice))


@operation("torch.spheres.render opaque")
def color_opaque_spheres(dice):
    camera, given = spheres.draw_cameras(dice), spheres.draw_spheres(dice, channels=3)
    return differentiated(
        lambda **keywords: lk.torch.spheres.render(camera=camera, **keywords).color,
        ("centers", "radii", "features"),
        **given | {"opacity": None},
    )


@operation("torch.pulsar.Renderer")
def render_as_pulsar(dice):
    given = spheres.draw_spheres(dice, least=1, channels=dice.pick(1, 3, 4, 16))
    count, channels = given["features"].shape
    size, gradients = (dice.size(2, 70), dice.size(2, 40)), dice.pick("pulsar", "pulsar", "true")
    flat, vector = dice.flag(), shells(1).cameras[0]
    if flat:
        vector[9:] = 0, 3
    renderer = lk.torch.pulsar.Renderer(
        *size, count, flat, n_channels=channels, gradients=gradients
    )
    return differentiated(
        renderer.to(dice.device),
        ("vert_pos", "vert_col", "vert_rad", "cam_params", "opacity"),
        vert_pos=given["centers"],
        vert_col=given["features"],
        vert_rad=given["radii"],
        cam_params=vector,
        opacity=given["opacity"],
        gamma=given["gamma"],
        max_depth=6.0,
        min_depth=1.0,
    )


def draw_neural_texture(dice):
    _, texture, level = textures.draw_texture(dice)
    return lk.torch.NeuralTexture.from_texture(texture), level


@operation("torch.NeuralTexture", inputs=False)
def decode(dice):
    module, level = draw_neural_texture(dice)
    return differentiated(lambda own: own(level), (), module)


@operation("torch.NeuralTexture.sample")
def sample(dice):
    module, count = draw_neural_texture(dice)[0], dice.size(0, 300)
    call = partial(lk.torch.NeuralTexture.sample, filter=dice.pick(*textures.FILTERS))
    places = {"uv": dice.floats(count, 2), "lod": dice.floats(count, high=4)}
    return differentiated(call, ("uv", "lod"), module, **places)


def draw_voxel_grid(dice):
    case = voxels.draw_case(dice)
    return case, lk.torch.VoxelGrid.from_grid(case.grid(uploader(dice.device)))


@operation("torch.VoxelGrid", inputs=False)
def render_grid(dice):
    case, module = draw_voxel_grid(dice)
    camera = voxels.draw_camera(dice, case)
    return differentiated(lambda own: own(camera), (), module)


@operation("torch.VoxelGrid.render_rays")
def render_rays(dice):
    case, module = draw_voxel_grid(dice)
    rays = voxels.draw_rays(dice, case)
    return differentiated(lk.torch.VoxelGrid.render_rays, tuple(rays), module, **rays)


@operation("torch.VoxelGrid.sample")
def sample_grid(dice):
    case, module = draw_voxel_grid(dice)
    points = case.points(dice.size(0, 600))
    return differentiated(lk.torch.VoxelGrid.sample, ("points",), module, points=points)


@operation("torch.upscaler.embed")
def embed(dice):
    frame = upscaler.draw_frame(dice)
    frame |= {"weights": from_e4m3(frame["weights"]), "bias": frame["bias"]}
    learned = ("weights", "bias", "history", "state")
    frame |= {name: frame[name].astype(np.float32) for name in learned}
    return differentiated(lk.torch.upscaler.embed, learned, **frame)
