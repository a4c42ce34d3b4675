"""Finding which signs and unit a renderer's motion and jitter have, from its frames."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln.tensors import Tensor, to_numpy
from lightkiln.upscaler.motion import SPACES, Space, motion_scale

_SAMPLES = 2**16  # pixels, over all frames
_SHOWN = 5
_ROUNDING = 1e-3  # of the brightness, for colours of 8 bits
# A rival loses by this share of the error and this many standard errors. Neighbouring samples are
# correlated, so pure noise reaches five.
_LEAST_LEAD, _LEAST_SIGMAS = 0.01, 6
_FACTORS = 1, 1 / 3, 1 / 2, 2 / 3, 3 / 2, 2, 3  # as between output and render pixels
_MISFIT = 0.8  # other motion must leave less than this share of the best convention's error
_SEARCH_STRIDE = 4  # the search for that motion takes one sample in so many


class Convention(NamedTuple):
    """How a renderer's motion and jitter differ from the upscaler's, which is the default."""

    space: Space = "pixels"  # these three are arguments of `convert_motion`
    y_up: bool = False
    forward: bool = False
    includes_jitter: bool = False  # the motion was taken between jittered cameras
    jitter_x: int = 1  # the signs that make the renderer's jitter ours
    jitter_y: int = 1

    def differences(self, other: "Convention") -> int:
        return sum(a != b for a, b in zip(self, other, strict=True))

    def __str__(self) -> str:
        """The arguments of the upscaler, for a renderer's `motion` and jitter (x, y)."""
        options = [repr(self.space)] * (self.space != "pixels")
        options += [f"{flag}=True" for flag in ("y_up", "forward") if getattr(self, flag)]
        options += ["jitter=..., previous_jitter=..."] * self.includes_jitter
        motion = f"convert_motion(motion, {', '.join(options)})" if options else "motion"
        return f"{motion}, jitter=({'-' * (self.jitter_x < 0)}x, {'-' * (self.jitter_y < 0)}y)"


class Candidate(NamedTuple):
    convention: Convention
    error: float  # the typical difference after reprojection, in brightness from 0 to 1
    plausible: bool  # the frames cannot tell it from the one of least error

    def __str__(self) -> str:
        return f"{self.error:.5f} {'*' if self.plausible else ' '} {self.convention}"


@dataclass(frozen=True, repr=False)
class Ranking:
    """Every convention, best first. Among the plausible ones, the plainest leads."""

    candidates: tuple[Candidate, ...]
    misfit: str | None = None  # why no convention fits, if none does

    @property
    def best(self) -> Convention:
        return self.candidates[0].convention

    @property
    def plausible(self) -> tuple[Convention, ...]:
        return tuple(each.convention for each in self.candidates if each.plausible)

    @property
    def undecided(self) -> tuple[str, ...]:
        """The fields of `best` that these frames do not settle."""
        columns = zip(Convention._fields, zip(*self.plausible, strict=True), strict=True)
        return tuple(name for name, values in columns if len(set(values)) > 1)

    def __repr__(self) -> str:
        if self.misfit:
            return f"No convention fits these frames: {self.misfit}."
        # Where the motion includes the jitter, the jitter's signs would only repeat a line.
        shown = [
            each
            for each in self.candidates
            if not each.convention.includes_jitter or -1 not in each.convention
        ]
        lines = ["error     what to pass (* is plausible)", *map(str, shown[:_SHOWN])]
        if self.undecided:
            lines.append(
                f"These frames cannot tell: {', '.join(self.undecided)}. That takes visible "
                "detail, movement along both axes, and changing jitter that is not in the motion."
            )
        return "\n".join(lines)


class _Samples(NamedTuple):
    """Some points of a frame, and what reprojecting them takes."""

    at: NDArray[Any]  # [2, N]: x, then y, with pixel centres at whole numbers
    motion: NDArray[Any]  # [2, N], as the renderer gave it
    brightness: NDArray[Any]  # [N]
    previous: NDArray[Any]  # [H, W]: the brightness of the frame before
    jitter_step: NDArray[Any]  # [2]: the previous jitter minus this one

    def every(self, stride: int) -> "_Samples":
        at, motion, brightness = (a[..., ::stride] for a in (self.at, self.motion, self.brightness))
        return self._replace(at=at, motion=motion, brightness=brightness)


class _Trial(NamedTuple):
    """A change to the motion that is no convention, and what to say if it fits."""

    reason: str
    matrix: NDArray[Any]  # [2, 2]
    shift: NDArray[Any]  # [2], in the motion's unit


def rank_conventions(
    colors: Tensor, motions: Tensor, jitters: Tensor, *, resets: Tensor = None
) -> Ranking:
    """Rank the ways to read motion and jitter by how well each maps a frame onto the one before.

    colors [T, H, W, C], motions [T, H, W, 2], jitters [T, 2]: two or more consecutive frames as the
        renderer gave them. Each is an array of any framework, or a list with an entry a frame.
    resets [T]: true where a frame does not follow the one before it.

    It copies the frames to the host, and samples 65,536 of their pixels.
    """
    name = "rank_conventions"
    colors, motions = _frames(colors), _frames(motions)
    jitters = np.array(_frames(jitters), np.float64)
    count = len(colors)
    resets = np.zeros(count, bool) if resets is None else np.array(_frames(resets), bool)
    if count < 2:
        raise ValueError(f"{name}: colors must hold two or more frames, got {count}")
    shape = colors[0].shape
    if len(shape) != 3 or min(shape[:2]) < 2 or not shape[2]:
        raise ValueError(f"{name}: colors must each be [H, W, C], from 2x2 up, got {list(shape)}")
    for argument, frames, wanted in (
        ("colors", colors, shape),
        ("motions", motions, (*shape[:2], 2)),
        ("jitters", jitters, (2,)),
        ("resets", resets, ()),
    ):
        if len(frames) != count:
            raise ValueError(f"{name}: {argument} must hold {count} frames, got {len(frames)}")
        if other := [list(frame.shape) for frame in frames if frame.shape != wanted]:
            raise ValueError(f"{name}: {argument} must each be {list(wanted)}, got {other[0]}")
    if not np.isfinite(jitters).all():
        raise ValueError(f"{name}: jitters must be finite")
    followers = np.flatnonzero(~resets[1:]) + 1
    if not len(followers):
        raise ValueError(f"{name}: every frame is a reset, so none follows another")

    random, area, batches = np.random.default_rng(0), shape[0] * shape[1], []
    for index in followers:
        chosen = random.choice(area, min(area, _SAMPLES // len(followers) + 1), replace=False)
        y, x = np.divmod(chosen, shape[1])
        previous, present = _brightness(colors[index - 1], colors[index])
        motion = np.nan_to_num(motions[index][y, x].T.astype(np.float64), posinf=0, neginf=0)
        step = jitters[index - 1] - jitters[index]
        # Interpolation smooths noise. From pixel centres, that would favour shifts of half a pixel.
        at = np.stack([x, y]) + random.uniform(-0.5, 0.5, (2, len(chosen)))
        batches.append(_Samples(at, motion, _bilinear(present, at), previous, step))

    flags, signs = (False, True), (1, -1)
    conventions = map(Convention._make, product(SPACES, flags, flags, flags, signs, signs))
    errors = {each: _all_errors(each, batches) for each in conventions}
    least = min(errors.values(), key=_typical)
    candidates = [
        Candidate(each, _typical(error), not _is_worse(error, least))
        for each, error in errors.items()
    ]
    candidates.sort(key=_order)
    return Ranking(tuple(candidates), _misfit(candidates[0].convention, least, batches))


def _misfit(best: Convention, least: NDArray[np.float32], batches: list[_Samples]) -> str | None:
    """Tries motion that no convention gives. Where that fits far better, the best convention only
    makes up for one mistake with another."""
    trials = []
    for swapped, factor, *signs in product((False, True), _FACTORS, (1, -1), (1, -1)):
        changes = ["its axes swapped"] * swapped + [f"a factor of {factor:.3g}"] * (factor != 1)
        matrix = factor * np.diag(signs)[:: -1 if swapped else 1]
        if changes:
            reason = f"the motion fits them better with {' and '.join(changes)}"
            trials.append(_Trial(reason, matrix, np.zeros(2)))
    unit = motion_scale(batches[0].previous.shape[::-1], best.space, False, False)
    for shift in product((-1, 0, 1), repeat=2):
        trials.append(
            _Trial("they move in a way that the motion lacks", np.eye(2), np.divide(shift, unit))
        )

    # The best convention's jitter may be part of its making up, so every reading is tried again.
    readings = [best._replace(includes_jitter=True)] + [
        best._replace(includes_jitter=False, jitter_x=x, jitter_y=y)
        for x, y in product((1, -1), repeat=2)
    ]

    def errors(
        trial: _Trial, reading: Convention, stride: int = _SEARCH_STRIDE
    ) -> NDArray[np.float32]:
        some = [each.every(stride) for each in batches]
        moved = [s._replace(motion=trial.matrix @ s.motion + np.c_[trial.shift]) for s in some]
        return _all_errors(reading, moved)

    trial, reading = min(product(trials, readings), key=lambda pair: _typical(errors(*pair)))
    found = errors(trial, reading, stride=1)
    better = _typical(found) < _MISFIT * _typical(least) and _is_worse(least, found)
    return trial.reason if better else None


def _frames(values: Tensor) -> list[NDArray[Any]]:
    return [to_numpy(v) for v in (values if isinstance(values, list | tuple) else to_numpy(values))]


def _brightness(*colors: NDArray[Any]) -> NDArray[np.float32]:
    """[frames, H, W] from 0 to 1, whatever the exposure. A blur of one pixel keeps aliasing and
    noise from hiding shifts that are smaller than that."""
    grey = np.stack([color[..., :3].mean(axis=2, dtype=np.float32) for color in colors])
    grey = np.nan_to_num(grey, posinf=0).clip(min=0)
    grey /= grey + (np.median(grey[grey > 0]) if grey.any() else 1)
    grey = np.pad(grey, [(0, 0), (2, 2), (2, 2)], "edge")
    for _ in range(4):
        grey = (grey[:, 1:] + grey[:, :-1]) / 2
        grey = (grey[:, :, 1:] + grey[:, :, :-1]) / 2
    return np.asarray(grey, np.float32)


def _bilinear(image: NDArray[np.float32], at: NDArray[Any]) -> NDArray[Any]:
    last = np.c_[[image.shape[1] - 1, image.shape[0] - 1]]
    at = at.clip(0, last)
    corner = np.minimum(at.astype(np.intp), last - 1)
    (x, y), (u, v) = corner, at - corner
    upper = image[y, x] * (1 - u) + image[y, x + 1] * u
    lower = image[y + 1, x] * (1 - u) + image[y + 1, x + 1] * u
    return np.asarray(upper * (1 - v) + lower * v)


def _all_errors(convention: Convention, batches: list[_Samples]) -> NDArray[np.float32]:
    return np.concatenate([_errors(convention, samples) for samples in batches])


def _errors(convention: Convention, samples: _Samples) -> NDArray[np.float32]:
    height, width = samples.previous.shape
    scale = motion_scale((width, height), convention.space, convention.y_up, convention.forward)
    at = samples.at + samples.motion * np.c_[[*scale]]
    if not convention.includes_jitter:
        at += np.c_[samples.jitter_step * (convention.jitter_x, convention.jitter_y)]
    # Off screen a point is matched with an unrelated one, so that leaving is never the best fit.
    inside = ((at > -1) & (at < np.c_[[width, height]])).all(axis=0)
    found = np.where(inside, _bilinear(samples.previous, at), samples.brightness[::-1])
    return np.asarray(abs(found - samples.brightness), np.float32)


def _typical(errors: NDArray[np.float32]) -> float:
    """A geometric mean, which the large errors of uncovered surfaces hardly move."""
    return float(np.expm1(np.log1p(errors / _ROUNDING).mean(dtype=np.float64)) * _ROUNDING)


def _is_worse(errors: NDArray[np.float32], least: NDArray[np.float32]) -> bool:
    """Judged where the two differ, so that one small moving object can settle the motion."""
    lead = np.log((errors + _ROUNDING) / (least + _ROUNDING))
    lead = lead[abs(lead) > _LEAST_LEAD]
    chance = _LEAST_SIGMAS * np.sqrt(np.square(lead).sum())
    return bool(lead.sum() > max(_LEAST_LEAD * len(lead), chance))


def _order(candidate: Candidate) -> tuple[bool, int, float]:
    changes = candidate.convention.differences(Convention())
    return not candidate.plausible, changes * candidate.plausible, candidate.error
