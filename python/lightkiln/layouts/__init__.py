"""Scenes to and from the files that other programs write. See docs/scenes.md."""

from lightkiln.layouts.loading import load_scene

__all__ = ["load_scene"]
