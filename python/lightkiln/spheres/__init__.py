"""Differentiable sphere rendering, after Lassner and Zollhöfer's Pulsar (2021)."""

from lightkiln.spheres.cloud import Cloud, load
from lightkiln.spheres.fitting import fit
from lightkiln.spheres.recipe import Recipe
from lightkiln.spheres.rendering import Rendering, render
from lightkiln.spheres.views import draw

__all__ = ["Cloud", "Recipe", "Rendering", "draw", "fit", "load", "render"]
