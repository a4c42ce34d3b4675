"""What holds for every public function, on seeded draws of shapes, layouts and values."""

import inspect
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import lightkiln as lk
from guards import GUARD, KERNELS, guarded, hostile_memory, surrounded, view_of
from lightkiln import _native
from lightkiln.tensors import to_numpy
from operations import OPERATIONS, assert_same, flattened, map_tensors, outcome, where

# As floats, the first is NaN, and the second large; as integers, -1 and far out of range.
FILLS = (0xFF, 0x5A)

# These take files, scenes or sizes, and are tested with their subjects.
WITHOUT_TENSORS = {
    "pixels": "find_format",
    "spheres": "load",
    "textures": "block_quality load load_material load_materials save_maps write_report",
    "upscaler": "dither_table jitter_sequence load_sequence load_weights save_sequence",
    "voxels": "default_recipe estimate_memory load scene_kind svox2_recipe",
}


def test_every_public_function_is_listed():
    listed = {name.split()[0] for name in OPERATIONS}
    for family, others in WITHOUT_TENSORS.items():
        public = {name: getattr(getattr(lk, family), name) for name in getattr(lk, family).__all__}
        functions = [name for name in public if inspect.isroutine(public[name])]
        assert {name for name in functions if f"{family}.{name}" not in listed} == {*others.split()}


@pytest.mark.usefixtures("torch")
def test_the_list_reaches_every_kernel(monkeypatch):
    unused = set(KERNELS)

    def noting(name, kernel, *arguments):
        unused.discard(name)
        return kernel(*arguments)

    for name in KERNELS:
        monkeypatch.setattr(_native, name, partial(noting, name, getattr(_native, name)))
    for operation in OPERATIONS.values():
        for seed in range(1 if operation.slow else 6):
            operation.draw(seed, "cpu", largest=20).run(np.array)
    assert not unused


@pytest.mark.parametrize("offset", [-GUARD, -1, 3, 7, GUARD])
def test_guards_notice_a_stray_byte(offset):
    def stray(tensors):
        block, first = tensors[0].base, tensors[0].ctypes.data
        block[first - block.ctypes.data + offset] = 0

    with pytest.raises(AssertionError, match="stray wrote outside"):
        guarded(stray, 0xFF)((np.zeros((2, 4), np.uint8)[:, :3],))


def test_a_call_gives_results(operation, seeds, device, put):
    """With nothing in between, so that sanitizers see each tensor's true ends."""
    for seed in seeds:
        call = operation.draw(seed, device)
        assert_same(call.run(put), call.run(put))


def test_no_other_memory_is_written_or_relied_on(operation, seeds, device, put):
    for seed in seeds:
        expected = operation.draw(seed, device).run(put)
        for fill in FILLS:
            with hostile_memory(fill):
                assert_same(operation.draw(seed, device).run(put), expected)


def misaligned(tensor, random, strides=None):
    view = view_of(tensor)
    strides = view.strides if strides is None else strides
    return surrounded(view, strides, view.itemsize * random.choice([1, 2, 3, 4, 8]), 0xFF)[1]


def draw_strides(array, random, reversible):
    """Padded rows, or axes in any order and direction, with gaps."""
    wild, strides, step = random.random() < 0.6, [0] * array.ndim, array.itemsize
    for axis in random.permutation(array.ndim) if wild else reversed(range(array.ndim)):
        if wild or axis == 0:
            step += array.itemsize * int(random.integers(4))
        flipped = reversible and (wild or axis == 0) and random.random() < 0.3
        strides[axis], step = -step if flipped else step, step * max(array.shape[axis], 1)
    return tuple(strides)


@where(lambda operation: operation.has_inputs or operation.takes_out)
def test_any_address_will_do(operation, seeds, device, put):
    for seed in seeds:
        call, random = operation.draw(seed, device), np.random.default_rng(seed)
        result, outputs = call.function(**call.placed(put)), {}
        shifted = {name: misaligned(put(call.inputs[name]), random) for name in call.arrays}
        if operation.takes_out:
            cleared = map_tensors(lambda each: put(np.zeros_like(to_numpy(each))), result)
            outputs["out"] = map_tensors(partial(misaligned, random=random), cleared)
        expected = flattened(result)
        with hostile_memory(0xFF):
            assert_same(call.run(put, **shifted, **outputs), expected)
        if outputs:
            assert_same(flattened(outputs["out"]), expected)


@where(lambda operation: operation.has_inputs)
def test_strides_are_followed_or_refused(operation, seeds, device, put):
    for seed in seeds:
        call, random = operation.draw(seed, device), np.random.default_rng(seed)
        expected = call.run(put)
        for name in call.arrays:
            strides = draw_strides(call.inputs[name], random, not operation.needs_torch)
            strided = {name: misaligned(put(call.inputs[name]), random, strides)}
            found = outcome(call, put, strided)
            if isinstance(found, str):
                assert "contiguous" in found
            else:
                assert_same(found, expected)


def spoiled(value, random):
    """With a few extreme values, or nothing else. Indices then point outside their tables."""
    array = np.array(value)
    if array.dtype.kind == "f":
        limits = np.finfo(array.dtype)
        extremes = [np.nan, np.inf, -np.inf, limits.max, limits.min, limits.smallest_subnormal, 0]
    else:
        limits = np.iinfo(array.dtype)
        extremes = [limits.max, limits.max // 2, limits.min]
    chosen = random.random(array.shape) < random.choice([0.02, 1.0] if array.ndim else [1.0])
    array[chosen] = random.choice(np.array(extremes, array.dtype), chosen.sum())
    return array if array.ndim else float(array)


@where(lambda operation: operation.has_inputs)
def test_extreme_values_are_refused_or_stay_in_bounds(operation, seeds, device, put):
    for seed in seeds:
        call, random = operation.draw(seed, device), np.random.default_rng(seed)
        expected = call.run(put)
        for name, value in call.inputs.items():
            if isinstance(value, float) or (name in call.arrays and value.dtype != bool):
                extreme = spoiled(value, random)
                with hostile_memory(0x5A) if seed % 2 else nullcontext():  # for sanitizers
                    outcome(call, put, {name: put(extreme) if name in call.arrays else extreme})
        assert_same(call.run(put), expected)
