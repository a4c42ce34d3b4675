"""Allocating results in the caller's own framework, so that its pool and graphs see them."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.devices import CPU

Tensor: TypeAlias = Any  # anything that supports DLPack
Stream: TypeAlias = Any  # None, a CUDA stream's handle, or an object with __cuda_stream__

BOOL, BYTE, INT, HALF, FLOAT = map(np.dtype, ("bool", "uint8", "int32", "float16", "float32"))

_DLPACK_GPUS = (2, 13)  # device and managed memory


def numpy_dtype(dtype: object, argument: str = "dtype") -> np.dtype[Any]:
    """The NumPy spelling of a NumPy, CuPy, JAX or PyTorch dtype, or of its name."""
    try:
        spelled: Any = str(dtype).removeprefix("torch.") if _is(dtype, "torch", "dtype") else dtype
        result: np.dtype[Any] = np.dtype(spelled)
    except TypeError:
        raise ValueError(f"{argument} is not supported, got {dtype!r}") from None
    return result


def require_tensor(tensor: object, argument: str) -> None:
    if not hasattr(tensor, "__dlpack_device__"):
        raise TypeError(f"{argument} must be an array that supports DLPack, got {type(tensor)}")


def device_of(tensor: Tensor, argument: str) -> int:
    require_tensor(tensor, argument)
    try:
        kind, ordinal = tensor.__dlpack_device__()
    except (ValueError, BufferError) as error:
        raise ValueError(f"{argument} cannot be shared through DLPack: {error}") from error
    return int(ordinal) if kind in _DLPACK_GPUS else CPU


def empty(
    shape: Sequence[int], dtype: np.dtype[Any], device: int, stream: Stream = None
) -> _native.Array:
    """An uninitialised `lightkiln.Array`."""
    _refuse_capture(device)
    return _native.empty(shape, dtype, device, stream)


def upload(values: NDArray[Any], device: int) -> _native.Array:
    """A contiguous copy of `values` on `device`, complete on return."""
    _refuse_capture(device)
    return _native.upload(values, device)


def allocator(
    like: Tensor, stream: Stream = None
) -> Callable[[Sequence[int], np.dtype[Any]], Tensor]:
    """A function of shape and dtype that makes uninitialised tensors in the framework of `like`,
    and on its device."""
    if isinstance(like, np.ndarray):
        return np.empty
    if _is(like, "torch", "Tensor"):
        return lambda shape, dtype: like.new_empty(shape, dtype=torch_dtype(dtype))

    def from_cupy(shape: Sequence[int], dtype: np.dtype[Any]) -> Tensor:
        with like.device:
            return sys.modules["cupy"].empty(shape, dtype)

    if _is(like, "cupy", "ndarray"):
        return from_cupy
    return partial(empty, device=device_of(like, "the tensor"), stream=stream)


def zeros(
    like: Tensor, shape: Sequence[int], dtype: np.dtype[Any], stream: Stream = None
) -> Tensor:
    """Zeros of one to three axes, in the framework of `like` and on its device."""
    tensor = allocator(like, stream)(shape, dtype)
    _native.zero((tensor,), stream)
    return tensor


@cache  # a NumPy dtype takes microseconds to spell its name
def torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """The values of a tensor from any device, on the host. It waits for the GPU."""
    if isinstance(tensor, _native.Array):
        return tensor.numpy()
    if _is(tensor, "torch", "Tensor"):
        return np.asarray(tensor.detach().cpu().numpy())
    return np.asarray(tensor.get() if _is(tensor, "cupy", "ndarray") else tensor)


def _is(value: object, module: str, name: str) -> bool:
    # A framework that is not loaded has made no tensors, so this never imports one.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _refuse_capture(device: int) -> None:
    if device != CPU and framework_is_capturing():
        raise ValueError(
            "a lightkiln.Array cannot be allocated while a CUDA graph is captured: "
            "pass out= and tensors that are on the GPU, and load or train beforehand"
        )


def framework_is_capturing() -> bool:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return True
    return bool(cupy and (stream := cupy.cuda.get_current_stream()).ptr and stream.is_capturing())
