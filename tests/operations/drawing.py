"""How operations are listed, drawn and compared."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass

import numpy as np
import pytest

from lightkiln.tensors import to_numpy

OPERATIONS = {}


class Dice:
    """Draws for one call. `largest` caps every size."""

    def __init__(self, seed, device, largest):
        self.random, self.device, self.largest = np.random.default_rng(seed), device, largest

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def flag(self):
        return self.pick(False, True)

    def size(self, least, most):
        """Half are within one of a power of two, where tiles and vectors end."""
        most = max(least, min(most, self.largest))
        size = self.random.integers(least, most + 1)
        if self.flag():
            size = 2 ** self.random.integers(int(most + 1).bit_length()) + self.random.integers(
                -1, 2
            )
        return int(np.clip(size, least, most))

    def floats(self, *shape, low=-1.0, high=1.0, dtype=np.float32):
        return self.random.uniform(low, high, shape).astype(dtype)

    def integers(self, *shape, low=0, high=256, dtype=np.uint8):
        return self.random.integers(low, high, shape).astype(dtype)


class Call:
    """A function, and its keywords that tests vary: NumPy arrays, and floats."""

    def __init__(self, function, **inputs):
        self.function = function
        self.inputs = {name: value for name, value in inputs.items() if value is not None}

    @property
    def arrays(self):
        return [name for name, value in self.inputs.items() if isinstance(value, np.ndarray)]

    def placed(self, put):
        return self.inputs | {name: put(self.inputs[name]) for name in self.arrays}

    def run(self, put, **changes):
        return results(self.function, self.placed(put) | changes)


@dataclass(frozen=True)
class Operation:
    name: str  # of the public function, under `lightkiln`; any variant follows a space
    define: Callable[[Dice], Call]
    takes_out: bool
    slow: bool  # it trains, or is mostly Python
    has_inputs: bool

    @property
    def needs_torch(self):
        return self.name.startswith("torch.")

    @property
    def draws_for_every_kernel(self):
        """Pixels have a kernel for each pair of formats."""
        return 400 if self.name.startswith("pixels.") else 3 if self.slow else 16

    def draw(self, seed, device, largest=2**31):
        return self.define(Dice([seed, *self.name.encode()], device, largest))


def operation(name, out=False, slow=False, inputs=True):
    def add(define):
        OPERATIONS[name] = Operation(name, define, out, slow, inputs)
        return define

    return add


def where(applies):
    chosen = {name: operation for name, operation in OPERATIONS.items() if applies(operation)}
    return pytest.mark.parametrize("operation", chosen.values(), ids=chosen, indirect=True)


def flattened(result):
    """The tensors and numbers in a result, on the host."""
    if hasattr(result, "__dlpack__"):
        return [np.array(to_numpy(result))]
    if is_dataclass(result):
        result = [getattr(result, field.name) for field in fields(result)]
    if isinstance(result, tuple | list):
        return [array for part in result for array in flattened(part)]
    return [np.array(result)] if isinstance(result, float | int) else []


def map_tensors(convert, result):
    """For a tensor, or a named tuple of them."""
    if isinstance(result, tuple):
        return type(result)(*(part if part is None else convert(part) for part in result))
    return convert(result)


def results(function, keywords):
    with warnings.catch_warnings(action="ignore"):  # of poor quality, from so short a training
        return flattened(function(**keywords))


def outcome(call, put, changes):
    """The results, or why they were refused."""
    try:
        return call.run(put, **changes)
    except ValueError as error:
        return str(error)
    except RuntimeError as error:
        if not str(error).startswith("Renderer: "):  # which raises what Pulsar does
            raise
        return str(error)


def assert_same(found, expected):
    """Floats may differ by what the order of atomic sums does."""
    assert expected
    for ours, theirs in zip(found, expected, strict=True):
        if theirs.dtype in (np.float32, np.float64):
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * scale, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)
