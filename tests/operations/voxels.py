import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from lightkiln import voxels
from lightkiln.bench import voxel_cases
from lightkiln.bench.placement import uploader
from operations.drawing import Call, operation
from voxel_fits import KINDS, capture
from voxel_scene import STAGE, balls

STYLES = (voxel_cases.PLAIN, voxel_cases.SURROUNDED, voxel_cases.FORWARD, *voxel_cases.LENS_CASES)


def draw_shape(dice, least=1):
    shape = [dice.size(least, most) for most in (9, 18, 140)]
    return tuple(dice.random.permutation(shape).tolist())


def draw_case(dice, styles=STYLES):
    case = dice.pick(*styles)
    return replace(
        case,
        harmonics=dice.pick(1, 4, 9),
        shape=draw_shape(dice, least=2),
        fill=dice.pick("full", "islands"),
        rows=dice.size(2, 700),
        density=dice.pick((-1, 4), (-20, 90)),
        spheres=case.spheres and voxel_cases.Spheres(dice.size(1, 9), dice.size(2, 40)),
    ).with_options(step_size=dice.pick(0.5, 0.7, 3), last_sample_opaque=dice.flag())


def draw_camera(dice, case):
    return dice.pick(*case.cameras()).resized((dice.size(1, 40), dice.size(1, 20)))


def draw_rays(dice, case):
    count = dice.size(0, 160)
    origins, directions = case.rays()
    return {"origins": origins[:count], "directions": directions[:count]}


def on_grid(case, function, **inputs):
    """The grid's own tensors are inputs too."""

    def call(links, density, sh, texels=None, layers=None, **keywords):
        background = voxels.Background(texels, layers) if case.spheres else None
        grid = voxels.Grid(links, density, sh, case.center, case.radius, case.options, background)
        return function(grid, **keywords)

    tensors = (*case.arrays(), *(case.spheres.arrays() if case.spheres else ()))
    names = ("links", "density", "sh", "texels", "layers")
    return Call(call, **dict(zip(names, tensors, strict=False)), **inputs)


def contents(grid):
    behind = grid.background
    return grid.links, grid.density, grid.sh, behind and (behind.links, behind.data)


def draw_links(dice):
    """A GPU has other kernels for long lines of whole vectors."""
    shape = dice.pick(
        draw_shape(dice), (dice.size(1, 18), dice.size(1, 5), dice.pick(256, 260, 272))
    )
    return voxel_cases.links_for(dice.floats(*shape, low=0) < dice.pick(0.002, 0.3), 100)


@operation("voxels.dilate", out=True)
def dilate(dice):
    return Call(voxels.dilate, mask=(draw_links(dice) >= 0).astype(dice.pick(bool, np.uint8)))


@operation("voxels.skip_codes", out=True)
def skip_codes(dice):
    return Call(voxels.skip_codes, links=draw_links(dice))


@operation("voxels.distance_codes", out=True)
def distance_codes(dice):
    return Call(voxels.distance_codes, links=draw_links(dice))


@operation("voxels.max_weights", out=True)
def max_weights(dice):
    camera = draw_camera(dice, dice.pick(voxel_cases.PLAIN, voxel_cases.LENS_CASES[0]))
    call = partial(voxels.max_weights, camera=camera, last_sample_opaque=dice.flag())
    density = dice.floats(*draw_shape(dice, least=2), low=-9, high=9)
    return Call(call, density=density, radius=1.1, step_size=0.5, stop_threshold=0.2)


@operation("voxels.render", out=True)
def render(dice):
    case = draw_case(dice)
    call = partial(voxels.render, camera=draw_camera(dice, case))
    return on_grid(case, call, step_size=0.5, stop_threshold=1e-3, near_clip=0.1)


@operation("voxels.render_rays", out=True)
def render_rays(dice):
    case = draw_case(dice)
    call = partial(voxels.render_rays, sparsity=dice.flag())
    return on_grid(case, call, **draw_rays(dice, case), sigma_threshold=0.1)


@operation("voxels.render_rays_backward")
def render_rays_backward(dice):
    case = draw_case(dice)
    rays, flags = draw_rays(dice, case), {"to_rays": dice.flag(), "deterministic": dice.flag()}

    def call(grid, origins, directions, **loss):
        rendering = grid.render_rays(origins, directions)
        return voxels.render_rays_backward(grid, origins, directions, rendering, **loss, **flags)

    target = dice.floats(*rays["origins"].shape)
    return on_grid(case, call, **rays, target=target, beta=0.01, sparsity=0.01)


@operation("voxels.sample", out=True)
def sample(dice):
    case = draw_case(dice)
    return on_grid(case, voxels.sample, points=case.points(dice.size(0, 600)))


@operation("voxels.sample_backward")
def sample_backward(dice):
    case, count = draw_case(dice), dice.size(0, 600)
    flags = {"to_points": dice.flag(), "deterministic": dice.flag()}

    def call(grid, points, to_density, to_sh):
        return voxels.sample_backward(grid, points, density=to_density, sh=to_sh, **flags)

    slopes = {"to_density": dice.floats(count, 1), "to_sh": dice.floats(count, 3 * case.harmonics)}
    return on_grid(case, call, points=case.points(count), **slopes)


@operation("voxels.sample_cubemap", out=True)
def sample_cubemap(dice):
    side, call = dice.size(1, 9), partial(voxels.sample_cubemap, equiangular=dice.flag())
    cubemap = dice.floats(6, side, side, dice.size(1, 9))
    return Call(call, cubemap=cubemap, directions=dice.floats(dice.size(0, 300), 3))


@operation("voxels.dense_density", out=True)
def dense_density(dice):
    shape = dice.pick(None, draw_shape(dice, least=2))
    return on_grid(draw_case(dice), partial(voxels.dense_density, shape=shape))


@operation("voxels.zero_gradients")
def zero_gradients(dice):
    return on_grid(draw_case(dice), voxels.zero_gradients)


def draw_offsets(dice, cells):
    dtype = dice.pick(np.int32, np.int64)
    return dice.integers(dice.size(0, 600), low=-2, high=cells + 2, dtype=dtype)


@operation("voxels.total_variation_backward")
def total_variation_backward(dice):
    case = draw_case(dice)
    call = partial(voxels.total_variation_backward, deterministic=dice.flag())
    offsets = draw_offsets(dice, np.prod(case.shape))
    return on_grid(case, call, voxels=offsets, density_weight=0.1, sh_weight=0.2)


@operation("voxels.background_variation_backward")
def background_variation_backward(dice):
    case = draw_case(dice, [voxel_cases.SURROUNDED])
    call = partial(voxels.background_variation_backward, deterministic=dice.flag())
    offsets = draw_offsets(dice, 2 * case.spheres.side**2 * case.spheres.layers)
    return on_grid(case, call, cells=offsets, color_weight=0.1, density_weight=0.2)


@operation("voxels.rmsprop")
def rmsprop(dice):
    def call(values, moments, gradient, **keywords):
        voxels.rmsprop(values, moments, gradient, **keywords)
        return values, moments, gradient

    shape = dice.size(0, 300), dice.size(1, 28)
    tables = {name: dice.floats(*shape, low=0) for name in ("values", "moments", "gradient")}
    return Call(call, **tables, touched=dice.floats(shape[0]) > 0, rate=0.1, decay=0.9)


@operation("voxels.resample")
def resample(dice):
    case, shape = draw_case(dice), draw_shape(dice, least=2)
    options = {"cameras": dice.pick(None, case.cameras()), "max_rows": dice.pick(None, 200)}
    return on_grid(
        case,
        lambda grid, **more: contents(voxels.resample(grid, shape, **options, **more)),
        threshold=0.01,
    )


@operation("voxels.prune")
def prune(dice):
    return on_grid(
        draw_case(dice), lambda grid, **more: contents(voxels.prune(grid, **more)), threshold=1.0
    )


@operation("voxels.resample_background")
def resample_background(dice):
    case, side = draw_case(dice, [voxel_cases.SURROUNDED]), dice.size(1, 20)
    return on_grid(
        case,
        lambda grid, **more: contents(voxels.resample_background(grid, side, **more)),
        threshold=1.0,
    )


def solid(dice):
    return replace(draw_case(dice, [voxel_cases.PLAIN]), fill="full", density=(5, 90))


@operation("voxels.density_volume")
def density_volume(dice):
    return on_grid(solid(dice), partial(voxels.density_volume, resolution=dice.pick(None, 2)))


@operation("voxels.extract_mesh", slow=True)
def extract_mesh(dice):
    return on_grid(solid(dice), voxels.extract_mesh, level=2.0)


@operation("voxels.extract_spheres", slow=True)
def extract_spheres(dice):
    return on_grid(solid(dice), voxels.extract_spheres, level=2.0)


@operation("voxels.Grid.to", inputs=False)
def grid_to(dice):
    grid = draw_case(dice).grid(uploader("cpu"))
    return Call(lambda: contents(grid.to(dice.device)))


@operation("voxels.Grid.save", slow=True, inputs=False)
def save_and_load(dice):
    grid = draw_case(dice).grid(uploader(dice.device))
    precision = dice.pick(1e-5, 0.04, 1)

    def call():
        with tempfile.TemporaryDirectory() as folder:
            grid.save(path := Path(folder, "grid.lkv"), precision=precision)
            return contents(voxels.load(path, dice.device))

    return Call(call)


def fit(dice, kind):
    options = {"kind": kind, "refine_poses": dice.flag(), "refine_exposure": dice.flag()}
    call = partial(voxels.fit, capture(kind), dice.size(9, 20), 10, dice.device, **options)
    return Call(lambda: contents(call(deterministic=True, progress=False)))


@operation("voxels.fit as svox2", slow=True, inputs=False)
def fit_as_svox2(dice):
    """Each harmonic then has a moment of its own."""
    recipe = voxels.Recipe([replace(STAGE, resolution=dice.size(9, 20))])
    call = partial(voxels.fit, balls(), device=dice.device, recipe=recipe)
    return Call(lambda: contents(call(deterministic=True, progress=False)))


for each in KINDS:
    operation(f"voxels.fit {each}", slow=True, inputs=False)(partial(fit, kind=each))
