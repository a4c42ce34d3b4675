"""How large each step of the story is."""

from dataclasses import replace
from typing import NamedTuple

from lightkiln.voxels.presets import default_recipe
from lightkiln.voxels.recipe import Recipe


class Scale(NamedTuple):
    texels: int  # on a side of the material
    texture_steps: int
    spacing: float  # between spheres; the scene is 2 across
    views: int
    view_side: int  # pixels
    supersampling: int  # samples along a side of a view's pixel
    recipe: Recipe
    frames: int
    render_size: tuple[int, int]
    output_size: tuple[int, int]


def hasty_recipe(resolution: int, steps: int) -> Recipe:
    """The default, with long strides, small batches and most of its steps where they are cheap.
    That costs the kiln about 1 dB, and halves the time."""
    usual = default_recipe(resolution, steps)
    # The stage, its share of the steps, and its rays for each voxel of its cube's face.
    plan = ((0, 0.05, 2.5), (1, 0.3, 0.65), (2, 0.4, 0.3), (4, 0.25, 0.25))
    stages = []
    for index, share, rays in plan:
        stage = usual.stages[index]
        start, end = stage.density_rate
        count, batch = round(share * steps), round(rays * stage.resolution**2)
        stages.append(replace(stage, steps=count, rays=batch, density_rate=(2 * start, 2 * end)))
    return replace(usual, stages=tuple(stages), step_size=0.9, stop_threshold=0.01)


ON_CPU = Scale(
    texels=256,
    texture_steps=800,
    spacing=0.0075,
    views=48,
    view_side=224,
    supersampling=2,
    recipe=hasty_recipe(160, 1100),
    frames=60,
    render_size=(256, 144),
    output_size=(640, 360),
)
ON_GPU = Scale(
    texels=1024,
    texture_steps=12_000,
    spacing=0.0035,
    views=96,
    view_side=640,
    supersampling=1,
    recipe=default_recipe(416, 6000),
    frames=100,
    render_size=(640, 360),
    output_size=(1280, 720),
)
