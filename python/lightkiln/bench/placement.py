"""Putting a case's NumPy arrays on the device that it runs on."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from numpy.typing import NDArray

from lightkiln.devices import device_number
from lightkiln.tensors import Tensor, upload

Put: TypeAlias = Callable[[NDArray[Any]], Tensor]  # copies an array to where the kernels run


def uploader(device: str) -> Put:
    return partial(upload, device=device_number(device))
