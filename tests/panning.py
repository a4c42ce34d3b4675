"""A pattern that slides across the frame, whose motion and truth are known exactly, and ways
to store it as other renderers would."""

import json
import shutil

import numpy as np

from lightkiln.images import write_image
from lightkiln.upscaler import Sequence, jitter_sequence

SIZE = WIDTH, HEIGHT = 48, 32


def pattern(x, y):
    waves = np.random.default_rng(0).uniform(-1, 1, (3, 8, 3))
    phases = waves[..., 0] * x[..., None, None] + waves[..., 1] * y[..., None, None]
    return np.exp(np.sin(phases + 3 * waves[..., 2]).sum(axis=-1) / 3 - 1)


def panning(count=4, velocity=(1.5, -0.75)):
    """The pattern moves by `velocity` render pixels a frame."""
    jitter = jitter_sequence(SIZE, SIZE, phases=count)

    def draw(time, shift=(0, 0), scale=1):
        y, x = (np.mgrid[: HEIGHT * scale, : WIDTH * scale] + 0.5) / scale
        return pattern(x - shift[0] - velocity[0] * time, y - shift[1] - velocity[1] * time)

    return Sequence(
        color=np.array([draw(time, jitter[time]) for time in range(count)], np.float16),
        depth=np.random.default_rng(1).uniform(1, 2, (count, HEIGHT, WIDTH)).astype(np.float32),
        motion=np.full((count, HEIGHT, WIDTH, 2), np.negative(velocity), np.float16),
        truth=np.array([draw(time, scale=2) for time in range(count)], np.float16),
        jitter=jitter,
        exposure=np.ones(count, np.float32),
        reset=np.zeros(count, bool),
    )


def as_rendered(sequence, convention):
    """The motion and jitter that a renderer of that convention would give."""
    motion = sequence.motion.astype(np.float32)
    if convention.includes_jitter:
        motion[1:] += (sequence.jitter[:-1] - sequence.jitter[1:])[:, None, None]
    motion /= {"pixels": 1, "uv": SIZE, "clip": np.divide(SIZE, 2)}[convention.space]
    motion[..., 1] *= -1 if convention.y_up else 1
    jitter = sequence.jitter * (convention.jitter_x, convention.jitter_y)
    return -motion if convention.forward else motion, jitter


def declare(folder, **fields):
    """Change a folder's sequence.json. None removes a field."""
    file = folder / "sequence.json"
    merged = json.loads(file.read_text()) | fields
    file.write_text(json.dumps({name: v for name, v in merged.items() if v is not None}))


def refill(folder, frames, name="{:04}.npy", first=0):
    """Replace the files of one plane."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for number, pixels in enumerate(frames, first):
        (np.save if name.endswith(".npy") else write_image)(folder / name.format(number), pixels)
