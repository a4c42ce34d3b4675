"""A reference's answer, and the check of a result against it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.tensors import Tensor, to_numpy

Floats: TypeAlias = NDArray[np.float64]

_LOOSEST_GRADIENT = 0.1


@dataclass(frozen=True, eq=False)
class Expected:
    """Values, and how far from them a correct kernel may be.

    rms: the tolerance holds for the root of the mean squared error, and not for each value.
    judged: over the first axes of `values`; False where rounding decides between two answers.
    curve: errors are measured after it, as for HDR colours.
    """

    values: NDArray[Any] = field(repr=False)
    tolerance: float
    rms: bool = False
    judged: NDArray[np.bool_] | None = field(default=None, repr=False)
    curve: Callable[[Floats], Floats] | None = field(default=None, repr=False)

    def errors(self, found: Tensor) -> Floats:
        """For each value: 0 where not judged or where both are NaN, and infinite where one is."""
        values = to_numpy(found)
        if values.shape != self.values.shape:
            raise AssertionError(f"the shape is {values.shape}, not {self.values.shape}")
        with np.errstate(invalid="ignore"):
            first, second = (each.astype(np.float64) for each in (values, self.values))
            same = (first == second) | (np.isnan(first) & np.isnan(second))
            gaps = self.curve(first) - self.curve(second) if self.curve else first - second
        errors = np.where(same, 0, np.where(np.isnan(gaps), np.inf, abs(gaps)))
        if self.judged is not None:
            errors[~self.judged] = 0
        return errors

    def error(self, found: Tensor) -> float:
        """The number that `tolerance` bounds."""
        errors = self.errors(found)[... if self.judged is None else self.judged]
        if errors.size == 0 and self.values.size:
            raise AssertionError(
                "rounding decides every value, so none can be judged; for spheres, raise gamma"
            )
        if self.rms and errors.size:
            return float(np.sqrt(np.square(errors).mean()))
        return float(errors.max(initial=0))


@dataclass(frozen=True, eq=False)
class ExpectedRendering:
    """backward: from a loss's gradients for the three, to its gradients for the inputs by name."""

    color: Expected
    depth: Expected
    alpha: Expected
    backward: Callable[[Floats, Floats, Floats], Mapping[str, Expected]] = field(repr=False)

    @property
    def outputs(self) -> dict[str, Expected]:
        return {"color": self.color, "depth": self.depth, "alpha": self.alpha}


def one_camera(camera: Camera) -> Camera:
    if not isinstance(camera, Camera):
        raise TypeError(f"a reference takes one Camera at a time, got {type(camera)}")
    return camera.on_host()


def expected_gradient(values: Floats, share: float) -> Expected:
    """Within `share` of its own length. If that would pass nearly anything, nothing is judged."""
    length = np.sqrt(np.square(values).sum() / max(values.size, 1))
    judged = None if share <= _LOOSEST_GRADIENT else np.zeros(values.shape, np.bool_)
    return Expected(values, share * float(length), rms=True, judged=judged)


def assert_close(found: Any, expected: Expected | ExpectedRendering, *, slack: float = 1) -> None:
    """Raise AssertionError unless `found`, a tensor of any framework or a rendering, is within
    `slack` times the tolerance."""
    __tracebackhide__ = True
    if isinstance(expected, ExpectedRendering):
        if not all(hasattr(found, name) for name in expected.outputs):
            raise TypeError(
                "assert_close: found must have color, depth and alpha; for one tensor, compare "
                "with expected.color or the like"
            )
        for name, each in expected.outputs.items():
            require_close(name, getattr(found, name), each, slack)
    elif isinstance(expected, Expected):
        require_close("the result", found, expected, slack)
    else:
        raise TypeError(
            f"assert_close: expected must come from lightkiln.testing, got {type(expected)}"
        )


def require_close(name: str, found: Tensor, expected: Expected, slack: float) -> None:
    __tracebackhide__ = True
    if not 0 < slack < np.inf:
        raise ValueError(f"slack must be positive and finite, got {slack}")
    error, allowed = expected.error(found), slack * expected.tolerance
    if not error <= allowed:
        errors = expected.errors(found)
        at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        raise AssertionError(
            f"{name} differs from the reference: the {'RMS' if expected.rms else 'largest'} error "
            f"is {error:.3g}, and {allowed:.3g} is allowed; the worst value, at {at}, is "
            f"{to_numpy(found)[at]:.7g}, not {expected.values[at]:.7g}"
        )
