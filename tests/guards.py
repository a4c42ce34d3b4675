"""Memory that shows what a kernel should not have touched, or relied on."""

import sys
from contextlib import contextmanager

import numpy as np
import pytest

from lightkiln import _native

GUARD = 4096  # bytes on each side; a multiple of any alignment
KERNELS = [
    name
    for name in dir(_native)
    if name.startswith(("texture_", "spheres_", "pulsar_", "voxels_", "pixels_", "upscaler_"))
    and "workspace" not in name
] + ["zero"]


def view_of(tensor):
    """In NumPy, or on a GPU in CuPy."""
    tensor = tensor.detach() if hasattr(tensor, "detach") else tensor
    if tensor.__dlpack_device__()[0] == 1:
        return tensor if isinstance(tensor, np.ndarray) else np.from_dlpack(tensor)
    cupy = pytest.importorskip("cupy")
    return tensor if isinstance(tensor, cupy.ndarray) else cupy.from_dlpack(tensor)


def address_of(view):
    return view.ctypes.data if isinstance(view, np.ndarray) else view.data.ptr


def surrounded(like, strides, misalignment, fill):
    """Bytes of `fill`, and amid them a copy of `like` with those strides, in bytes."""
    reaches = [max(side - 1, 0) * stride for side, stride in zip(like.shape, strides, strict=True)]
    before = GUARD + sum(-reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + like.itemsize + 3 * GUARD
    arrays = np if isinstance(like, np.ndarray) else sys.modules["cupy"]
    block = arrays.full(size, fill, np.uint8)
    start = before + (misalignment - address_of(block) - before) % GUARD
    memory = (block, start) if arrays is np else (block.data + start,)
    copy = arrays.ndarray(like.shape, like.dtype, *memory, strides=strides)
    copy[...] = like
    return block, copy


def as_bits(view):
    return view.view(f"u{view.itemsize}")


def guarded(kernel, fill):
    """Runs `kernel` on copies of its tensors that have their layout and alignment, and fails if it
    changes a byte outside them or between their rows."""

    def call(tensors, *arguments):
        copies, moved = {}, []
        for tensor in tensors:
            view = None if tensor is None else view_of(tensor)
            if view is None or view.size == 0:
                moved.append(tensor)
                continue
            key = (address_of(view), view.shape, view.strides, view.dtype)  # a call may be in place
            if key not in copies:
                copies[key] = (view, *surrounded(view, view.strides, address_of(view), fill))
            moved.append(copies[key][2])
        kernel(tuple(moved), *arguments)
        for view, block, copy in copies.values():
            if (as_bits(copy) != as_bits(view)).any():
                view[...] = copy
            as_bits(copy)[...] = int.from_bytes(bytes([fill] * copy.itemsize))
            assert (block == fill).all(), f"{kernel.__name__} wrote outside {list(copy.shape)}"

    return call


@contextmanager
def hostile_memory(fill):
    """Every uninitialised tensor holds the byte `fill`, and so does what surrounds each tensor that
    a kernel is given."""

    def poisoning(allocate):
        def call(*arguments, **keywords):
            tensor = allocate(*arguments, **keywords)
            if 0 not in tensor.shape and tensor.dtype != object:
                view_of(tensor).ravel("K").view(np.uint8)[...] = fill
            return tensor

        return call

    allocators = [(np, "empty"), (_native, "empty")]
    if torch := sys.modules.get("torch"):
        allocators += [(torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")]
    if cupy := sys.modules.get("cupy"):
        allocators += [(cupy, "empty")]
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in allocators:
            patch.setattr(owner, name, poisoning(getattr(owner, name)))
        for name in KERNELS:
            patch.setattr(_native, name, guarded(getattr(_native, name), fill))
        yield
