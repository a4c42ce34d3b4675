import numpy as np
import pytest

from lightkiln.metrics import psnr
from lightkiln.reference.upsamplers import ClassicUpsampler, Tuning, lanczos
from lightkiln.upscaler.jitter import jitter_sequence

RENDER, OUTPUT = (24, 16), (48, 32)
DEPTH, STILL = np.ones((16, 24), np.float32), np.zeros((16, 24, 2), np.float32)
PATIENT = Tuning(sample_sigma=0.35, still_history=8, moving_history=3, moving_box=3)


def waves(size, shift=(0, 0), frequency=0.3):
    """[H, W, 3] over the render frame, moved by `shift`. Its units are render pixels."""
    x, y = (
        (np.arange(n) + 0.5) * r / n - moved
        for n, r, moved in zip(size, RENDER, shift, strict=True)
    )
    phase = 2 * np.pi * frequency * np.add.outer(0.8 * y, x)
    return 0.5 + 0.3 * np.sin(phase[..., None] + (0, 0.3, 0.6))


def decibels(result, truth):
    return psnr(np.square(result - truth)[4:-4, 4:-4].mean())


def follow(output, velocity, *, claimed=None, exposures=(1,), frames=32):
    """The last frame's PSNR on waves too fine for one frame to resolve."""
    upsample = ClassicUpsampler(RENDER, output, tuning=PATIENT)
    motion = STILL - (velocity if claimed is None else claimed)
    for t, jitter in enumerate(np.resize(jitter_sequence(RENDER, output), (frames, 2))):
        shift = t * np.array(velocity)
        color, exposure = waves(RENDER, shift + jitter, 0.55), exposures[t % len(exposures)]
        result = upsample(color, DEPTH, motion, jitter=jitter, exposure=exposure)
    truth = waves(output, shift, 0.55)
    return decibels(result, truth), decibels(lanczos(color, output, jitter), truth)


@pytest.mark.parametrize("output", [RENDER, (31, 27), OUTPUT, (72, 48)])
@pytest.mark.parametrize(("level", "ldr"), [(0, False), (0.3, True), (500, False)])
def test_a_flat_color_is_kept(output, level, ldr):
    color = np.broadcast_to(level * np.float16([1, 0.5, 0.25, 1]), (16, 24, 4))
    upsample = ClassicUpsampler(RENDER, output, ldr)
    results = [lanczos(color, output, (0.5, -0.5), 2, ldr)]
    results += [upsample(color, DEPTH, STILL + 0.3, jitter=(j, -j), exposure=2) for j in (0, 0.5)]
    for result in results:
        assert (result.shape, result.dtype) == ((output[1], output[0], 3), np.float32)
        # Undoing the tone curve at 1000 magnifies float32's rounding as many times.
        np.testing.assert_allclose(result, np.broadcast_to(color[0, 0, :3], result.shape), 1e-3)


def test_lanczos_undoes_the_jitter():
    jitter = np.array([0.4, 0.3])
    color, truth = waves(RENDER, jitter, 0.1), waves(OUTPUT, frequency=0.1)
    assert decibels(lanczos(color, OUTPUT, jitter), truth) > 45
    assert decibels(lanczos(color, OUTPUT), truth) < 30


def test_a_highlight_does_not_ring():
    color = np.full((16, 24, 3), 0.2)
    color[8, 12] = 10000
    result = lanczos(color, OUTPUT)
    assert result.min() == pytest.approx(0.2, rel=1e-4)
    assert 1 < result.max() <= 10000


@pytest.mark.parametrize("output", [(36, 24), OUTPUT, (72, 48)])
@pytest.mark.parametrize("step", [(0, 0), (1, -1)])  # whole output pixels resample without blur
def test_history_resolves_what_one_frame_cannot(output, step):
    classic, spatial = follow(output, np.multiply(step, RENDER) / output)
    assert classic > spatial + 3


@pytest.mark.parametrize("error", [(0.15, 0), (-0.15, 0), (0, 0.15), (0, -0.15)])
def test_motion_is_followed_to_a_fraction_of_a_pixel(error):
    velocity = np.array([0.37, -0.21])
    assert follow(OUTPUT, velocity)[0] > follow(OUTPUT, velocity, claimed=velocity + error)[0]


def test_history_survives_a_change_of_exposure():
    steady, changing = (follow(OUTPUT, (0, 0), exposures=e)[0] for e in ((1,), (0.5, 1)))
    assert changing == pytest.approx(steady, abs=1)


@pytest.mark.parametrize("forget", [{"reset": True}, {"motion": STILL + 100}])
def test_a_reset_or_leaving_the_screen_forgets_history(forget):
    used, fresh = ClassicUpsampler(RENDER, OUTPUT), ClassicUpsampler(RENDER, OUTPUT)
    used(waves(RENDER, (1, 0)), DEPTH, STILL)
    frame = {"color": waves(RENDER), "depth": DEPTH, "motion": STILL}
    np.testing.assert_allclose(used(**frame | forget), fresh(**frame), atol=1e-6)


def test_stale_history_leaves_no_ghost():
    upsample = ClassicUpsampler(RENDER, OUTPUT, tuning=Tuning(still_box=2))
    for _ in range(8):
        upsample(waves(RENDER), DEPTH, STILL)
    color = np.full((16, 24, 3), 0.1)
    color[0, 0] = 1  # the result is capped at the frame's brightest, which would hide a ghost
    # The least box allows 16% of the luma in each of Y, Co and Cg. The waves were 0.2 to 0.8.
    np.testing.assert_allclose(upsample(color, DEPTH, STILL)[8:, 8:], 0.1, atol=0.05)


def test_the_nearest_surface_lends_its_motion():
    wire = np.indices(DEPTH.shape)[1] % 2  # every output pixel has both depths beside it

    def second_frame(depth, motion, reversed_depth=False):
        upsample = ClassicUpsampler(RENDER, OUTPUT, reversed_depth=reversed_depth)
        return [upsample(waves(RENDER, (t, 0)), depth, motion) for t in (0, 1)][1][:, 4:-4]

    expected, motion = second_frame(DEPTH, STILL - (1, 0)), wire[..., None] * (-1, 0)
    np.testing.assert_array_equal(second_frame(2 - wire, motion), expected)
    np.testing.assert_array_equal(second_frame(1 + wire, motion, True), expected)
    assert not np.allclose(second_frame(1 + wire, motion), expected, atol=0.01)


def test_planes_of_another_size_are_refused():
    with pytest.raises(ValueError, match=r"must be \[16, 24\]"):
        ClassicUpsampler(RENDER, OUTPUT)(waves(OUTPUT), DEPTH, STILL)
