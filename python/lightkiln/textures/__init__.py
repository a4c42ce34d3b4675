"""Neural texture compression: a material as latents of 2 or 4 bits and a small network.

>>> material = load_material("Bricks076C")                     # doctest: +SKIP
>>> texture = compress(material, bits_per_texel=5.0)           # doctest: +SKIP
>>> texture.save("bricks.lkt")                                 # doctest: +SKIP
>>> texels = load("bricks.lkt").decode().numpy()               # doctest: +SKIP
"""

from lightkiln.textures.block_rates import BlockQuality, block_quality
from lightkiln.textures.compression import compress
from lightkiln.textures.export import save_maps
from lightkiln.textures.loading import load_material, load_materials
from lightkiln.textures.material import Map, Material, SuppliedMip
from lightkiln.textures.mipmaps import generate_mips
from lightkiln.textures.model import Model
from lightkiln.textures.recipe import Recipe
from lightkiln.textures.report import write_report
from lightkiln.textures.texture import Comparison, Texture, load

__all__ = [
    "BlockQuality",
    "Comparison",
    "Map",
    "Material",
    "Model",
    "Recipe",
    "SuppliedMip",
    "Texture",
    "block_quality",
    "compress",
    "generate_mips",
    "load",
    "load_material",
    "load_materials",
    "save_maps",
    "write_report",
]
