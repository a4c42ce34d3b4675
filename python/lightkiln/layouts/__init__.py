"""Scenes to and from the files that other programs write. See docs/scenes.md."""

from lightkiln.layouts.loading import load_scene
from lightkiln.layouts.saving import save_cameras

__all__ = ["load_scene", "save_cameras"]
