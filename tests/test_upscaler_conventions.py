"""Ranking the conventions of motion and jitter."""

import numpy as np
import pytest

from clips import rendered
from lightkiln.upscaler import Convention, rank_conventions
from panning import as_rendered, panning

MOVING = panning()


@pytest.mark.parametrize(
    "convention",
    [
        Convention(),
        Convention(forward=True, jitter_x=-1),
        Convention("uv", y_up=True, jitter_y=-1),
        Convention("clip", y_up=True, forward=True, jitter_x=-1, jitter_y=-1),
    ],
    ids=str,
)
def test_the_true_convention_wins_alone(put, convention):
    motion, jitter = as_rendered(MOVING, convention)
    ranking = rank_conventions(put(MOVING.color), [put(frame) for frame in motion], jitter)
    assert (ranking.best, ranking.plausible, ranking.undecided) == (convention, (convention,), ())
    errors = [each.error for each in ranking.candidates]
    assert errors == sorted(errors)
    assert "cannot tell" not in str(ranking)
    assert ranking.misfit is None


@pytest.mark.parametrize(
    ("motion", "cause"),
    [
        (2 * MOVING.motion, "with a factor of 0.5"),
        (-3 * MOVING.motion, "with a factor of 0.333"),
        (MOVING.motion[..., ::-1], "with its axes swapped"),
        (0 * MOVING.motion, "that the motion lacks"),
        (np.nan * MOVING.motion, "that the motion lacks"),
    ],
    ids=["doubled", "tripled", "swapped", "zero", "NaN"],
)
def test_it_says_when_no_convention_fits(motion, cause):
    text = str(rank_conventions(MOVING.color, motion, MOVING.jitter))
    assert text.startswith("No convention fits")
    assert text.endswith(f"{cause}.")


@pytest.mark.parametrize("seed", range(6))
def test_true_motion_of_traced_scenes_fits(seed):
    clip = rendered(seed, 4)
    ranking = rank_conventions(clip.color, clip.motion, clip.jitter)
    assert ranking.misfit is None


def test_it_prints_how_to_convert():
    ranking = rank_conventions(
        MOVING.color, *as_rendered(MOVING, Convention("uv", True, jitter_y=-1))
    )
    best = str(ranking).splitlines()[1]
    assert best.endswith("* convert_motion(motion, 'uv', y_up=True), jitter=(x, -y)")


def test_jitter_within_the_motion_is_found():
    baked = Convention("uv", includes_jitter=True)
    ranking = rank_conventions(MOVING.color, *as_rendered(MOVING, baked))
    assert (ranking.best, ranking.undecided) == (baked, ("jitter_x", "jitter_y"))


@pytest.mark.parametrize(
    ("velocity", "undecided"), [((0, 0), ("space", "y_up", "forward")), ((2, 0), ("y_up",))]
)
def test_what_does_not_move_is_undecided(velocity, undecided):
    frames = panning(velocity=velocity)
    ranking = rank_conventions(frames.color, frames.motion, frames.jitter)
    assert (ranking.best, ranking.undecided) == (Convention(), undecided)
    assert f"cannot tell: {', '.join(undecided)}." in str(ranking)


@pytest.mark.parametrize(("level", "noise"), [(0, 0), (0.3, 0), (0.3, 0.1)])
def test_flat_images_settle_nothing(level, noise):
    colors = np.random.default_rng(0).normal(level, noise, MOVING.color.shape)
    ranking = rank_conventions(colors, MOVING.motion, MOVING.jitter)
    assert (ranking.best, ranking.undecided) == (Convention(), Convention._fields)


def test_one_small_moving_object_is_enough():
    still = panning(velocity=(0, 0))
    colors, motions, patch = still.color.copy(), still.motion.copy(), np.s_[:, 10:22, 18:30]
    colors[patch], motions[patch] = MOVING.color[patch], -MOVING.motion[patch]
    assert rank_conventions(colors, motions, still.jitter).plausible == (Convention(forward=True),)


def test_noise_fireflies_and_nan_do_not_mislead():
    colors = 1000 * MOVING.color * np.random.default_rng(0).normal(1, 0.1, MOVING.color.shape)
    motions = MOVING.motion.copy()
    colors[1, 5, 5], colors[2, 9, 9], colors[0, 7, 7] = np.nan, np.inf, 1e12
    motions[1, 3, 3] = np.nan, np.inf
    assert rank_conventions(colors, motions, MOVING.jitter).plausible == (Convention(),)


def test_frames_are_not_compared_across_a_reset():
    order = [2, 3, 0, 1]
    frames = MOVING.color[order], MOVING.motion[order], MOVING.jitter[order]
    cut = rank_conventions(*frames, resets=[False, False, True, False])
    assert cut.candidates[0].error < rank_conventions(*frames).candidates[0].error / 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"colors": MOVING.color[:1]}, "two or more frames, got 1"),
        ({"colors": MOVING.color[0]}, r"colors must each be \[H, W, C\]"),
        ({"motions": MOVING.motion[1:]}, "motions must hold 4 frames, got 3"),
        ({"motions": MOVING.color}, r"motions must each be \[32, 48, 2\], got \[32, 48, 3\]"),
        ({"jitters": MOVING.jitter * np.nan}, "jitters must be finite"),
        ({"resets": [True] * 4}, "every frame is a reset"),
    ],
)
def test_bad_frames(changes, message):
    usual = {"colors": MOVING.color, "motions": MOVING.motion, "jitters": MOVING.jitter}
    with pytest.raises(ValueError, match=message):
        rank_conventions(**usual | changes)
