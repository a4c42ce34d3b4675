"""What a layout says about a scene, before any image is decoded."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.scene import Points


@dataclass(frozen=True)
class Shot:
    """One photo. Its file may be absent, or have been resized since its camera was found."""

    file: Path
    camera: Camera | None  # None only if there is no image to take a size from
    origin: str  # where the layout lists it, for errors
    is_test: bool = False
    mask: Path | None = None  # black where pixels are ignored
    copies: Mapping[int, Path] = field(default_factory=dict)  # smaller by each factor


@dataclass(frozen=True)
class Capture:
    root: Path  # what the views' names are relative to
    shots: Sequence[Shot]
    test_every: int | None = 8  # None if the shots say which are held out
    points: Points | None = None
    near: float | None = None
    box: NDArray[np.float64] | None = None
    notices: Sequence[str] = ()


@contextmanager
def blaming(origin: object) -> Iterator[None]:
    """Say where the values came from in any error that they cause."""
    try:
        with np.errstate(all="ignore"):  # what is not finite is refused by name
            yield
    except OSError as error:
        raise type(error)(f"cannot load {origin}: {error}") from error
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ValueError(f"cannot load {origin}: {error}") from error


def listed(names: Sequence[object]) -> str:
    """The first few, for a message."""
    return ", ".join(map(str, names[:3])) + (", ..." if len(names) > 3 else "")
