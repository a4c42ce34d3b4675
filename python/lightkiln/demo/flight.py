"""The second half of the story: small frames of the grid are upscaled and packed."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln import pixels, upscaler, voxels
from lightkiln._native import Array
from lightkiln.camera import Camera
from lightkiln.demo.kiln import FRONT
from lightkiln.demo.pictures import depth_colors, motion_colors
from lightkiln.demo.record import Record
from lightkiln.demo.scales import Scale
from lightkiln.devices import device_name
from lightkiln.images import resize_image
from lightkiln.metrics import psnr
from lightkiln.tensors import BYTE, HALF, empty, upload
from lightkiln.voxels.options import STOP_FOR_MOTION

_RUN_UP = 6  # frames before the first, so that the loop has no seam where history is missing
_SCORED_FRAMES = 4
_FORMATS = ("rgba8", "rgb10a2", "rgb9e5", "r11g11b10f")
_SWING = math.radians(25)


class Frame(NamedTuple):
    small: NDArray[np.float32]  # [h, w, 3], as rendered
    large: NDArray[np.uint8]  # [H, W, 3]


def camera_at(phase: float, size: tuple[int, int]) -> Camera:
    """A loop that swoops down to an arch at a `phase` of 0.5, and is back at 1."""
    closeness = (1 - math.cos(math.tau * phase)) / 2
    azimuth = FRONT + _SWING * math.sin(math.tau * phase)
    distance, elevation = 4.4 * 0.5**closeness, math.radians(22 - 12 * closeness)
    target = np.array([0, 0, 0.5 - 0.12 * closeness])
    toward = np.array([math.cos(azimuth), math.sin(azimuth), math.tan(elevation)])
    return Camera.look_at(target + distance * math.cos(elevation) * toward, target, size=size)


def fly(grid: voxels.Grid, scale: Scale, record: Record) -> list[Frame]:
    small, large, device = scale.render_size, scale.output_size, record.device
    grid = grid.with_options(stop_threshold=min(grid.options.stop_threshold, STOP_FOR_MOTION))
    upscale = upscaler.Upscaler(
        small, large, ldr=True, reversed_depth=True, device=device_name(device)
    )
    jitters = upscaler.jitter_sequence(small, large)
    motion = empty((*small[::-1], 2), HALF, device)
    upscaled = empty((*large[::-1], 4), HALF, device)
    packed = empty((large[1], 4 * large[0]), BYTE, device)
    scored = np.linspace(0, scale.frames, _SCORED_FRAMES, endpoint=False).astype(int)
    image, frames, errors = None, [], []

    for index in range(-_RUN_UP, scale.frames):
        previous, camera = (camera_at(at / scale.frames, small) for at in (index - 1, index))
        jitter = tuple(jitters[index % len(jitters)].tolist())
        with record.timing("voxels", "render a small frame"):
            image = grid.render(camera.jittered(jitter), out=image)
        with record.timing("upscaler", "find its motion"):
            upscaler.motion_from_depth(image, camera, previous, jitter=jitter, out=motion)
        color, depth, alpha = (each.numpy() for each in image[:3])
        nearness = alpha / (depth + np.float32(1e-20))  # so the sky is furthest
        planes = upload(np.dstack([color, alpha]), device), upload(nearness, device), motion
        with record.timing("upscaler", "upscale it"):
            upscale(*planes, jitter, out=upscaled)
        with record.timing("pixels", "pack it as rgba8"):
            pixels.encode(upscaled, "rgba8", out=packed)
        if index < 0:
            continue

        # On a CPU these share the buffers that the next frame overwrites.
        frame = Frame(color.copy(), packed.numpy().copy().reshape(*large[::-1], 4)[..., :3])
        frames.append(frame)
        if index in scored:
            plain = grid.render(camera).color.numpy().clip(0, 1)
            full = grid.render(camera.resized(large))
            stretched, truth = resize_image(plain, large), full.color.numpy().clip(0, 1)
            errors.append([_mse(each, truth) for each in (frame.large / 255, stretched)])
        if index == 0:
            record.pictures |= {
                "small": frame.small,
                "small depth": depth_colors(depth, alpha),
                "motion": motion_colors(motion.numpy(), alpha),
                "stretched": stretched,
                "upscaled": frame.large,
                "full": truth,
            }
            _try_formats(upscaled, record)

    ours, bilinear = np.mean(errors, axis=0)
    record.figures["upscaler"] = {
        "frames": scale.frames,
        "render_size": small,
        "output_size": large,
        "scored_frames": len(errors),
        "psnr": psnr(ours),
        "bilinear_psnr": psnr(bilinear),
    }
    return frames


def _try_formats(frame: Array, record: Record) -> None:
    """What each format keeps of a frame's colour."""
    color, formats = frame.numpy()[..., :3], {}
    for name in _FORMATS:
        packed = pixels.encode(frame, name)
        kept = pixels.decode(packed, name).numpy()[..., :3]
        formats[name] = {"bytes": packed.nbytes, "psnr": psnr(_mse(kept, color))}
        record.pictures[name] = packed.numpy().reshape(*color.shape[:2], -1)
    record.figures["pixels"] = formats


def _mse(image: NDArray[Any], truth: NDArray[Any]) -> float:
    return float(np.square(image.astype(np.float32) - truth).mean())
