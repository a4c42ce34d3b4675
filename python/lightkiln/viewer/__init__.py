"""Looking at grids and sphere clouds in a browser. docs/viewer.md is its manual."""

from lightkiln.viewer.viewer import Viewer

__all__ = ["Viewer"]
