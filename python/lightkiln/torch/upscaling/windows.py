"""The frames of each training step."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightkiln.torch.upscaling.grading import Grade
from lightkiln.torch.upscaling.model import Memory
from lightkiln.upscaler.recipe import Recipe
from lightkiln.upscaler.scenes import render_sequence, texture_atlas
from lightkiln.upscaler.sequence import Sequence

# The ratios of successive generated clips, across and down.
_RATIOS = (
    *((2, 2), (1.5, 1.5), (2, 2), (3, 3), (2, 2), (1, 1), (2, 2), (1.7, 1.7)),
    *((2, 2), (1.25, 1.25), (2, 2), (2.5, 2.5), (2, 2), (3, 3), (2, 2), (2.2, 1.1), (2, 2)),
)
_LDR_EVERY = 5
_RESET_CHANCE, _CUT_CHANCE = 0.05, 0.04  # of a step; a cut is not announced by a reset


def generate(recipe: Recipe, materials: Iterable[Path], device: str) -> Iterator[Sequence]:
    """The recipe's clips, which stay on `device`."""
    atlas, like = texture_atlas(materials), torch.empty(0, device=device)
    for clip in range(recipe.clips):
        width, height = (math.ceil(recipe.size / each) for each in _RATIOS[clip % len(_RATIOS)])
        yield render_sequence(
            recipe.seed * 10**4 + clip,
            (width, height),
            (recipe.size, recipe.size),
            recipe.frames,
            atlas=atlas,
            samples=recipe.samples,
            views=recipe.views,
            ldr=clip % _LDR_EVERY == _LDR_EVERY - 1,
            like=like,
        )


class Window(NamedTuple):
    """Consecutive frames, with fields as in `Sequence`."""

    color: Tensor
    depth: Tensor
    motion: Tensor
    jitter: Tensor
    exposure: Tensor
    reset: Tensor
    truth: Tensor


class Run:
    """A walk through a crop of one sequence, with its axes and its grade drawn anew at
    each cut. Its memory goes from step to step, so training meets histories of every age."""

    def __init__(
        self, sequence: Sequence, recipe: Recipe, random: np.random.Generator, device: str
    ) -> None:
        self.sequence, self.recipe, self.random, self.device = sequence, recipe, random, device
        self._cut()
        render, output = (
            (x.stop - x.start, y.stop - y.start) for x, y in zip(*self.crops, strict=True)
        )
        self.memory = Memory.blank(render, output, device)
        self.square = render[0] == render[1] and output[0] == output[1]

    def _cut(self) -> None:
        sequence, random = self.sequence, self.random
        self.frame = int(random.integers(len(sequence)))
        sides = zip(sequence.render_size, sequence.output_size, strict=True)
        self.crops = [_crop(*pair, self.recipe.size, random) for pair in sides]
        self.signs = random.choice(np.array([-1, 1], np.float32), 2)
        self.transposed = random.random() < 0.5
        self.grade = Grade(random, sequence.ldr)

    def next_window(self) -> Window:
        draw = self.random.random()
        if draw < _RESET_CHANCE + _CUT_CHANCE:
            self._cut()
        sequence = self.sequence
        frames = (self.frame + np.arange(self.recipe.unroll)) % len(sequence)
        self.frame += self.recipe.unroll
        reset = sequence.reset[frames] if sequence.loops else sequence.reset[frames] | (frames == 0)
        reset[0] |= draw < _RESET_CHANCE
        jitter = sequence.jitter[frames] * self.signs
        transposed = self.transposed and self.square

        def plane(whole: Tensor, output: bool = False) -> Tensor:
            x, y = (crop[output] for crop in self.crops)
            part = torch.stack([whole[frame, y, x] for frame in frames]).to(self.device)
            part = part.flip([2 - i for i in range(2) if self.signs[i] < 0])
            return part.transpose(1, 2) if transposed else part

        def send(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(self.device, non_blocking=True)

        exposure = sequence.exposure[frames]
        maps = self.grade.maps(np.ones_like(exposure) if sequence.ldr else exposure)
        matrices, offsets = map(send, maps)

        def graded(image: Tensor) -> Tensor:
            result = offsets[:, None, None]
            for channel in range(3):
                result = result.addcmul(image[..., channel, None], matrices[:, None, None, channel])
            return result

        motion = plane(sequence.motion) * send(self.signs).half()
        return Window(
            graded(plane(sequence.color)),
            plane(sequence.depth) * (-1 if sequence.reversed_depth else 1),
            motion.flip(-1) if transposed else motion,
            send(jitter[:, [1, 0]] if transposed else jitter),
            send(exposure),
            send(reset),
            graded(plane(sequence.truth, output=True)),
        )


def _crop(render: int, output: int, size: int, random: np.random.Generator) -> tuple[slice, slice]:
    """About `size` output pixels of one axis, between borders that both grids of pixels share."""
    cells = math.gcd(render, output)
    count = min(cells, max(1, round(size * cells / output)))
    first = int(random.integers(cells - count + 1))
    return (
        slice(first * render // cells, (first + count) * render // cells),
        slice(first * output // cells, (first + count) * output // cells),
    )
