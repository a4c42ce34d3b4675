"""Loading a `state_dict` into a `VoxelGrid` of other shapes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightkiln.torch.voxel_settings import unflatten
from lightkiln.voxels import Background, Grid, Options

_GRID = ("links", "density", "sh")
_BACKGROUND = ("background_links", "background")


def take_shapes(module: Any, state: Mapping[str, Any], prefix: str, assign: bool) -> None:
    """Give a `VoxelGrid` the state's shapes and occupancy, for PyTorch to fill in the values.

    Raises ValueError, having changed nothing, if the state does not make a grid.
    """
    options = _options(state, prefix + "_extra_state", module.options)
    given = {name: state.get(prefix + name, getattr(module, name)) for name in _GRID}
    # A state with links is a whole grid, so if it has no background, there is none.
    if any(prefix + name in state for name in _BACKGROUND) or (
        module.background is not None and prefix + "links" not in state
    ):
        given |= {name: state.get(prefix + name, getattr(module, name)) for name in _BACKGROUND}
    try:
        blanks = _blanks(given, None if assign else module.links.device)
        parts = [blanks[name] for name in _BACKGROUND if name in blanks]
        background = Background(parts[0], parts[1]) if parts else None
        links, density, sh = (blanks[name] for name in _GRID)
        module.occupancy = Grid(links, density, sh, 0, 1, options, background).occupancy
    except (TypeError, ValueError) as error:
        keys = ", ".join(f'"{prefix}{name}"' for name in given)
        raise ValueError(f"{keys}: {error}") from error
    for name in (*_GRID, *_BACKGROUND):
        _reshape(module, name, blanks.get(name))
    if background is None:
        module.background_frame = None


def _options(state: Mapping[str, Any], key: str, default: Options) -> Options:
    try:
        return unflatten(*state[key].tolist()).options if key in state else default
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f'"{key}" does not hold a box and options: {error}') from error


def _blanks(given: dict[str, Any], device: torch.device | None) -> dict[str, Tensor]:
    """The links as they are. Of the values, only the shapes are checked."""
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    device = given["links"].device if device is None else device
    return {
        name: tensor.to(device).contiguous()
        if name.endswith("links")
        else torch.empty(tensor.shape, dtype=torch.float32, device=device)
        for name, tensor in given.items()
    }


def _reshape(module: nn.Module, name: str, blank: Tensor | None) -> None:
    own = getattr(module, name)
    if blank is None:
        setattr(module, name, None)
    elif own is None or own.shape != blank.shape:
        if name.endswith("links"):
            blank = torch.empty_like(blank)  # It may be the state's own tensor.
        if own is None:
            setattr(module, name, nn.Parameter(blank) if blank.is_floating_point() else blank)
        else:
            _resize(own, blank.to(own.device))


def _resize(tensor: Tensor, blank: Tensor) -> None:
    """In place, so that an optimiser made beforehand still holds the grid's parameters."""
    tensor.grad = None
    # While an old graph lives, autograd expects the old shape. A change of dtype makes it forget.
    tensor.data = blank.new_empty(0, dtype=torch.float64)
    tensor.data = blank
