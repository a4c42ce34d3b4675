"""Neural texture compression: a material as 4-bit latents and a small network.

>>> material = load_material("Bricks076C")                     # doctest: +SKIP
>>> texture = compress(material, bits_per_texel=5.0)           # doctest: +SKIP
>>> texture.save("bricks.lkt")                                 # doctest: +SKIP
>>> texels = load("bricks.lkt").decode().numpy()               # doctest: +SKIP
"""

from lightkiln.textures.compression import compress
from lightkiln.textures.export import save_maps
from lightkiln.textures.loading import load_material, load_materials
from lightkiln.textures.material import Map, Material
from lightkiln.textures.model import Model
from lightkiln.textures.recipe import Recipe
from lightkiln.textures.texture import Comparison, Texture, load

__all__ = [
    "Comparison",
    "Map",
    "Material",
    "Model",
    "Recipe",
    "Texture",
    "compress",
    "load",
    "load_material",
    "load_materials",
    "save_maps",
]
