"""How large each step of the story is."""

from dataclasses import replace
from typing import NamedTuple

from lightkiln import textures, voxels
from lightkiln.voxels.presets import default_recipe


class Scale(NamedTuple):
    texels: int  # on a side of the material
    texture_steps: int
    texture_recipe: textures.Recipe
    spacing: float  # between spheres; the scene is 2 across
    views: int
    view_side: int  # pixels
    supersampling: int  # samples along a side of a view's pixel
    voxel_recipe: voxels.Recipe
    frames: int
    render_size: tuple[int, int]
    output_size: tuple[int, int]


def hasty_recipe(resolution: int, steps: int) -> voxels.Recipe:
    """The default, with long strides, small batches, and most of its steps on coarse grids."""
    usual = default_recipe(resolution, steps)
    # The stage, its share of the steps, and its rays for each voxel of its cube's face.
    plan = ((0, 0.05, 2.5), (1, 0.3, 0.65), (2, 0.4, 0.3), (4, 0.25, 0.25))
    stages = []
    for index, share, rays in plan:
        stage = usual.stages[index]
        start, end = stage.density_rate
        count, batch = round(share * steps), round(rays * stage.resolution**2)
        stages.append(replace(stage, steps=count, rays=batch, density_rate=(2 * start, 2 * end)))
    return replace(usual, stages=tuple(stages), step_size=0.9, stop_threshold=0.01, ball=False)


ON_CPU = Scale(
    texels=256,
    texture_steps=800,
    texture_recipe=textures.Recipe(step_tiles=64),  # 50 epochs, where the default would take 200
    spacing=0.0075,
    views=48,
    view_side=224,
    supersampling=2,
    voxel_recipe=hasty_recipe(160, 1100),
    frames=60,
    render_size=(256, 144),
    output_size=(640, 360),
)
ON_GPU = Scale(
    texels=1024,
    texture_steps=16_000,
    texture_recipe=textures.Recipe(),
    spacing=0.0035,
    views=80,
    view_side=640,
    supersampling=1,
    voxel_recipe=replace(default_recipe(384, 6000), ball=False),  # the plinth fills its box
    frames=80,
    render_size=(640, 360),
    output_size=(1280, 720),
)
