from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

CUDA_ARCHS: str
MAX_THREADS: int
GRADIENT_HISTORY: int
STATISTICS_BANDS: int
EXPOSURE_WORKSPACE_BYTES: int
MAX_RENDER_SIDE: int

@final
class Array:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def device(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    def numpy(self) -> NDArray[Any]: ...
    def __array__(self, dtype: Any = None, /, *, copy: bool | None = None) -> NDArray[Any]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

# A device is -1 for the CPU, or a GPU's ordinal.
def empty(shape: Sequence[int], dtype: np.dtype[Any], device: int, stream: Any, /) -> Array: ...
def upload(values: ArrayLike, device: int, /) -> Array: ...

# (level, best level, threads)
def cpu_state() -> tuple[int, int, int]: ...
def configure_cpu(level: int, threads: int, /) -> None: ...

# (runtime version, driver version, GPUs, status, its text)
def cuda_state() -> tuple[int, int, int, int, str]: ...

# (name, compute capability, bytes, status of loading a kernel, its text)
def describe_gpu(device: int, /) -> tuple[str, tuple[int, int], int, int, str]: ...
def current_gpu() -> int: ...
def gpu_memory_in_use(device: int, /) -> int: ...

# The milliseconds between events on the default stream around each call.
def time_on_gpu(call: Callable[[], object], count: int, device: int, /) -> NDArray[np.float32]: ...

# `tensors` follows the argument tables in csrc/textures*.c. `layout` is a textures.layout.Layout's
# `native`, and `curves` has a bit for each HDR channel, then one for each sRGB channel.
def texture_decode(
    tensors: tuple[Any, ...],
    stream: Any,
    layout: tuple[Any, ...],
    region: tuple[int, int, int, int, int],  # level, x, y, width, height
    curves: tuple[int, int],
    operation: str,
    valid_channels: int = ...,
    mask_channel: int = ...,
    /,
) -> None: ...
def texture_sample(
    tensors: tuple[Any, ...],
    stream: Any,
    layout: tuple[Any, ...],
    sampler: tuple[float, int, bool, int],  # lod, filter, wrap, seed
    curves: tuple[int, int],
    /,
) -> None: ...
def texture_backward(tensors: tuple[Any, ...], stream: Any, layout: tuple[Any, ...], /) -> None: ...
def texture_sample_backward(
    tensors: tuple[Any, ...],
    stream: Any,
    layout: tuple[Any, ...],
    sampler: tuple[float, int, bool, int],
    curves: tuple[int, int],
    /,
) -> None: ...
def texture_backward_workspace() -> int: ...
def texture_statistics(tensors: tuple[Any, ...], stream: Any, /) -> None: ...
def texture_prepare(
    tensors: tuple[Any, ...], stream: Any, curves: tuple[int, int], halve: bool, first_texel: int, /
) -> None: ...
def texture_train(
    tensors: tuple[Any, ...],
    stream: Any,
    layout: tuple[Any, ...],
    mask: tuple[int, bool, float],  # channel, ignore_masked, margin
    mip_weights: NDArray[np.float32],
    seed: int,
    first_step: int,
    steps_per_epoch: int,
    schedule: NDArray[np.float32],
    network_betas: tuple[float, float],
    /,
) -> None: ...
def texture_train_workspace(layout: tuple[Any, ...], /) -> int: ...

# `tensors` follows the argument table in csrc/spheres.c; `settings` is a spheres.pipeline.Settings.
def spheres_render(
    tensors: tuple[Any, ...],
    stream: Any,
    settings: Sequence[Any],
    host_cameras: NDArray[np.float32] | None,
    /,
) -> None: ...
def spheres_backward(
    tensors: tuple[Any, ...], stream: Any, settings: Sequence[Any], deterministic: bool, /
) -> None: ...
def spheres_check(tensors: tuple[Any, ...], stream: Any, settings: Sequence[Any], /) -> None: ...
def spheres_fit(
    tensors: tuple[Any, ...],
    stream: Any,
    settings: Sequence[Any],
    samples: int,
    steps: int,
    schedule: NDArray[np.float32],
    deterministic: bool,
    /,
) -> None: ...

# The fields of a spheres.pipeline.Workspaces.
def spheres_workspaces(
    settings: Sequence[Any], count: int, channels: int, /
) -> tuple[int, int, int, int, int]: ...

# These follow the tables in csrc/pulsar.c, and run on the tensors' own stream.
def pulsar_prepare(
    tensors: tuple[Any, ...], settings: Sequence[Any], right_handed: bool, rotate_eye: bool, /
) -> None: ...
def pulsar_pull_back(
    tensors: tuple[Any, ...], settings: Sequence[Any], right_handed: bool, rotate_eye: bool, /
) -> None: ...

# Clears one tensor of up to three axes.
def zero(tensors: tuple[Any], stream: Any, /) -> None: ...

# `tensors` follows the tables in csrc/voxels_*.c. `box`, `march` and `view`
# come from voxels/field.py; `sizes` is (rays, slices, records).
RUN_VOXELS: int
CODEC_COLUMN_BYTES: int
MAX_ROUND: int
IGNORED_PIXEL: int

def voxels_dilate(tensors: tuple[Any, ...], stream: Any, /) -> None: ...
def voxels_codes(tensors: tuple[Any, ...], stream: Any, exact: bool, /) -> None: ...
def voxels_occupancy(tensors: tuple[Any, ...], stream: Any, operation: str, /) -> None: ...
def voxels_number(tensors: tuple[Any, ...], stream: Any, threshold: float = ..., /) -> None: ...
def voxels_list(tensors: tuple[Any, ...], stream: Any, /) -> None: ...
def voxels_check(tensors: tuple[Any, ...], stream: Any, box: Any, /) -> None: ...

# (codes, offsets, packed, used, workspace), on the CPU. `used` exceeds the room if it ran out.
def voxels_code_cells(
    tensors: tuple[Any, ...], strides: Sequence[int], decoding: bool, /
) -> None: ...

# Bytes for skip codes and distance codes, of an occupancy, and for finding one.
def voxels_workspaces(shape: Sequence[int], /) -> tuple[int, int, int, int]: ...
def voxels_sample(
    tensors: tuple[Any, ...], stream: Any, box: Any, lattice: Sequence[int] = ..., /
) -> None: ...
def voxels_dense(tensors: tuple[Any, ...], stream: Any, box: Any, /) -> None: ...
def voxels_sample_backward(
    tensors: tuple[Any, ...], stream: Any, box: Any, deterministic: bool, /
) -> None: ...
def voxels_cubemap(tensors: tuple[Any, ...], stream: Any, equiangular: bool, /) -> None: ...
def voxels_frame(
    tensors: tuple[Any, ...],
    stream: Any,
    box: Any,
    march: Any,
    view: Any,
    index: int,
    views: int,
    /,
) -> None: ...
def voxels_weights(
    tensors: tuple[Any, ...], stream: Any, box: Any, march: Any, view: Any, /
) -> None: ...
def voxels_rays(tensors: tuple[Any, ...], stream: Any, box: Any, march: Any, /) -> None: ...
def voxels_rays_backward(
    tensors: tuple[Any, ...],
    stream: Any,
    box: Any,
    march: Any,
    beta: float,
    sparsity: float,
    deterministic: bool,
    /,
) -> None: ...
def voxels_variation(
    tensors: tuple[Any, ...],
    stream: Any,
    box: Any,
    density_weight: float,
    sh_weight: float,
    deterministic: bool,
    /,
) -> None: ...
def voxels_background_variation(
    tensors: tuple[Any, ...],
    stream: Any,
    color_weight: float,
    density_weight: float,
    deterministic: bool,
    /,
) -> None: ...
def voxels_background_sample(tensors: tuple[Any, ...], stream: Any, operation: str, /) -> None: ...
def voxels_rmsprop(
    tensors: tuple[Any, ...], stream: Any, rate: float, decay: float, epsilon: float, /
) -> None: ...
def voxels_fit(
    tensors: tuple[Any, ...],
    stream: Any,
    box: Any,
    march: Any,
    sizes: tuple[int, int, int],
    method: tuple[Any, ...],
    seed: int,
    first_ray: int,
    first_step: int,
    steps: int,
    schedule: NDArray[np.float32],
    /,
) -> None: ...
def voxels_fit_workspace(
    shape: Sequence[int], rows: int, background: tuple[int, int], sizes: tuple[int, int, int], /
) -> int: ...

# Formats are lk_format codes. A size or a pitch of -1 is unstated.
def pixels_decode(
    tensors: tuple[Any, ...],
    stream: Any,
    format: int,
    plane: int,
    size: tuple[int, int],
    pitch: int,
    /,
) -> None: ...
def pixels_encode(tensors: tuple[Any, ...], stream: Any, format: int, pitch: int, /) -> None: ...
def pixels_count_nonfinite(tensors: tuple[Any, ...], stream: Any, accumulate: bool, /) -> None: ...
def pixels_to_fp8(tensors: tuple[Any, ...], stream: Any, dithered: bool, seed: int, /) -> None: ...
def pixels_from_fp8(tensors: tuple[Any, ...], stream: Any, /) -> None: ...

# `settings` is (render size, output size, ldr, reversed depth), `channels` is (in, out, bytes
# of a packed row), and `scalars` is (jitter, exposure, reset).
def upscaler_frame(
    tensors: tuple[Any, ...],
    stream: Any,
    settings: Any,
    channels: tuple[int, int, int],
    scalars: Any,
    auto_exposure: bool,
    /,
) -> None: ...
def upscaler_workspace_bytes(
    size: tuple[int, int], output_size: tuple[int, int], device: int, /
) -> int: ...

# `reprojection` is an lk_reprojection; `camera` and `encoding` are those of upscaler/motion.py.
def upscaler_motion_from_depth(
    tensors: tuple[Any, ...],
    stream: Any,
    reprojection: NDArray[np.float32],
    camera: tuple[Any, ...],
    jitter: Sequence[float],
    encoding: tuple[Any, ...],
    /,
) -> None: ...
def upscaler_convert_motion(
    tensors: tuple[Any, ...], stream: Any, scale: Sequence[float], offset: Sequence[float], /
) -> None: ...

# `settings` and `scalars` are those of upscaler/frame.py.
def upscaler_embed(
    tensors: tuple[Any, ...], stream: Any, settings: Any, scalars: Any, exact: bool, planar: bool, /
) -> None: ...
def upscaler_backward(
    tensors: tuple[Any, ...], stream: Any, settings: Any, scalars: Any, deterministic: bool, /
) -> None: ...
def upscaler_exposure(tensors: tuple[Any, ...], stream: Any, key: float, /) -> None: ...

# The tables are those of upscaler/scenes/tables.py, as bytes.
def upscaler_trace(
    tensors: tuple[Any, ...], stream: Any, views: int, samples: int, ldr: bool, seed: int, /
) -> None: ...
