"""What the upscaler computes. Limits on quality are loose, as they must outlast retraining."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from clips import PLANES, SIZES, decibels, frames_of, patches, placed, rendered, run
from deviations import failures
from lightkiln.bench import upscaler_frame_accuracy as accuracy
from lightkiln.bench.upscaler_scores import classic_for, lanczos_for, mean_scores
from lightkiln.reference import upscaling as reference
from lightkiln.upscaler import Upscaler, Weights, auto_exposure, dither_table, load_weights
from panning import panning

CLIP_SIZES = (48, 32), (96, 64)
JUNK = [np.nan, np.inf, -np.inf, 3e38, -3e38, 65504, -1, 1e-42]


@pytest.fixture
def play(device, put):
    """Runs frames through a new upscaler."""
    return lambda frames, sizes=CLIP_SIZES, **options: run(
        Upscaler(*sizes, device=device, **options), frames, put
    )


@pytest.fixture(scope="module")
def still():
    """(one period of jitter over a frozen scene, a function that scores images of it)"""
    clip = rendered(3, 32, still=True)
    truth, exposure = clip.truth.mean(0, np.float32), float(clip.exposure[0])
    return frames_of(clip), lambda images: decibels(images, truth, exposure)


def spoiled(frame, planes=PLANES, share=0.3):
    random, result = np.random.default_rng(0), dict(frame)
    for name in planes:
        shape = frame[name].shape
        junk = random.choice(JUNK, shape).astype(np.float32)
        result[name] = np.where(random.random(shape) < share, junk, frame[name])
    return result


@pytest.mark.parametrize("name", accuracy.CASES)
def test_cases_match_reference(device, name):
    assert failures(accuracy.compare(name, device)) == []


def test_every_instruction_set_matches_reference(every_instruction_set):
    assert failures(accuracy.deviations("cpu")) == []


@pytest.mark.parametrize("output_size", [(70, 19), (91, 27), (140, 38), (212, 59)], ids=str)
def test_jitter_at_its_limits_and_on_the_borders_of_pixels(play, output_size):
    """There a sample at the frame's edge owns no pixel, or another's too, and a sample at a tile's
    edge is compared with pixels of the next tile."""
    sizes, weights = ((70, 19), output_size), accuracy.random_weights()
    jitters = [(1, -1), (-1, 1), (0.25, -0.25), (-0.5, 0.5)]
    frames = accuracy.Case(*sizes, ldr=True, channels=4).frames()
    frames = [frame | {"jitter": jitter} for frame, jitter in zip(frames, jitters, strict=False)]
    twin = reference.Upscaler(*sizes, weights.tensors, dither_table(), ldr=True)
    errors = play(frames, sizes, ldr=True, weights=weights) - run(twin, frames, np.asarray)
    assert np.sqrt(np.square(errors).mean()) < accuracy.RMS_TOLERANCE
    assert abs(errors).max() < accuracy.LARGEST_TOLERANCE


def test_shipped_weights_match_reference_beyond_a_period_of_dither(play):
    frames = frames_of(rendered(1, 64))[:12]
    twin = reference.Upscaler(*CLIP_SIZES, load_weights().tensors, dither_table())
    assert decibels(play(frames), run(twin, frames, np.asarray), frames[0]["exposure"]) > 48


@pytest.mark.parametrize("ldr", [False, True], ids=["hdr", "ldr"])
@pytest.mark.parametrize("output_size", [(72, 48), (96, 64)], ids=["1.5x", "2x"])
def test_kernels_follow_the_pytorch_model(play, torch, ldr, output_size):
    from lightkiln.torch import UpscalerModel
    from lightkiln.torch.upscaling.model import Memory

    sizes = CLIP_SIZES[0], output_size
    frames = frames_of(rendered(2, 60, *sizes, ldr=ldr, samples=1))
    model, memory, errors = UpscalerModel.load(), Memory.blank(*sizes), []
    for frame, image in zip(frames, play(frames, sizes, ldr=ldr), strict=True):
        with torch.no_grad():
            memory = model(memory, **placed(frame, torch.tensor), ldr=ldr)
        both = np.array([image, memory.color().numpy()], np.float64)
        toned = both if ldr else both / (1 / frame["exposure"] + both)
        errors.append(np.square(toned[0] - toned[1]).mean())
    assert -10 * np.log10(max(errors)) > 45


def test_a_still_scene_converges_and_needs_the_right_jitter(play, still):
    frames, quality = still
    images = play(2 * frames)
    mirrored = play([frame | {"jitter": np.negative(frame["jitter"])} for frame in 2 * frames])
    assert quality(images[-8:]) > quality(images[0]) + 4
    assert quality(images[-8:]) > quality(mirrored[-8:]) + 3


def test_a_thousand_frames_do_not_drift(play):
    sizes = (24, 16), (48, 32)
    clip = rendered(3, 32, *sizes, still=True)
    truth, exposure = clip.truth.mean(0, np.float32), float(clip.exposure[0])
    periods = play(32 * frames_of(clip), sizes).reshape(32, 32, *truth.shape)
    early, late = periods[4], periods[-1]
    assert decibels(late, truth, exposure) > decibels(early, truth, exposure) - 1
    assert late.mean(dtype=float) == pytest.approx(early.mean(dtype=float), rel=0.02)


@pytest.mark.parametrize("ratio", [1, 2, 3])
def test_history_moves_by_one_render_pixel(play, ratio):
    """These weights give the own sample a weight of 1 and the past all of its own, so the second
    frame is the mean of its samples and of the first frame, one pixel to the right."""
    tensors = {name: np.zeros_like(tensor) for name, tensor in load_weights().tensors.items()}
    tensors["filter.2.bias"][21:] = 30, -30, 30
    first, second = np.zeros((2, 3, 4, 3), np.float16)
    first[1, 1], second[:, 0] = 0.5, 0.75
    rest = {"depth": np.ones((3, 4), np.float32), "motion": np.full((3, 4, 2), (-1, 0), np.float16)}
    frames = [{"color": first} | rest, {"color": second} | rest]
    sizes = (4, 3), (4 * ratio, 3 * ratio)
    expected = np.array([[0.75, 0, 0, 0], [0.75, 0, 0.25, 0], [0.75, 0, 0, 0]])  # column 0 is new
    found = play(frames, sizes, ldr=True, weights=Weights(tensors))[1, ..., 0]
    assert_allclose(found, expected.repeat(ratio, 0).repeat(ratio, 1), atol=1e-3)


def test_dither_has_a_period_of_eight_frames(play):
    frame = patches()[0]
    frame["motion"][:] = 1000  # so that no history is used
    images = play(17 * [frame], SIZES)
    assert_array_equal(images[8:], images[:9])
    assert len({image.tobytes() for image in images}) == 8


def test_true_motion_beats_none_and_its_opposite(play):
    clip = panning(16, velocity=(1, 0))
    right, *wrong = (
        decibels(
            play([f | {"motion": sign * f["motion"]} for f in frames_of(clip)])[8:], clip.truth[8:]
        )
        for sign in (1, 0, -1)
    )
    assert right > max(wrong) + 1


def test_moving_clips_beat_lanczos_and_the_classic(device):
    clips = [rendered(seed, 64) for seed in (1, 4, 5)]
    learned, classic, lanczos = (
        mean_scores(clips, method_for, flip=False)
        for method_for in (lambda _: Upscaler(*CLIP_SIZES, device=device), classic_for, lanczos_for)
    )
    assert learned.psnr > lanczos.psnr + 1.5
    assert learned.psnr > classic.psnr
    assert learned.flicker < lanczos.flicker


@pytest.mark.parametrize("ldr", [False, True], ids=["hdr", "ldr"])
def test_a_reset_forgets_everything(play, ldr):
    frames = patches(4)
    garbage = [spoiled(frame) | {"exposure": 1e30} for frame in frames[:3]]
    found = play([*garbage, frames[0] | {"reset": True}, *frames[1:]], SIZES, ldr=ldr)
    assert np.isfinite(found).all()
    assert_array_equal(found[3:], play(frames, SIZES, ldr=ldr))


@pytest.mark.parametrize(
    ("planes", "exposure"),
    [(["color"], 1), (["depth"], 1), (["motion"], 1), (PLANES, "auto"), ([], 1e30), ([], 1e-30)],
    ids=str,
)
def test_junk_is_outlived_without_a_reset(play, still, planes, exposure):
    frames, quality = still
    junk = [spoiled(frame, planes) | {"exposure": exposure} for frame in frames[:2]]
    images = play([*frames[-8:], *junk, *frames, *frames])
    assert np.isfinite(images).all()
    assert quality(images[-8:]) > quality(play(frames)[-8:]) - 3


def test_junk_counts_as_the_manual_says(play):
    frames, meant = patches(), patches()
    for frame, same in zip(frames, meant, strict=True):
        frame["color"][3, :4, 0], same["color"][3, :4, 0] = (np.nan, np.inf, -np.inf, -2), 0
        frame["color"][5, 5], same["color"][5, 5] = 9, 1
        frame["motion"][9, :3, 0], same["motion"][9, :3, 0] = (np.nan, -np.inf, -6e4), -2e4
        same["exposure"] = None
    assert_array_equal(play(frames, SIZES, ldr=True), play(meant, SIZES, ldr=True))


def test_a_vanished_light_fades(play, still):
    frames, _ = still
    lit = [frame | {"color": frame["color"].copy()} for frame in frames]
    for frame in lit:
        frame["color"][12:20, 20:28] = 50 / frame["exposure"]
    found, expected = (play(before + frames)[:, 24:40, 40:56] for before in (lit, frames))
    assert decibels(found[31], expected[31], frames[0]["exposure"]) < 15
    assert decibels(found[-1], expected[-1], frames[0]["exposure"]) > 28


def test_an_unannounced_cut_fades(play, still):
    frames, quality = still
    images = play(frames_of(rendered(6, 32, still=True)) + frames)
    assert quality(images[-8:]) > max(quality(play(frames[:1])), quality(play(frames)[-8:]) - 4)


def test_exposure_steps_keep_the_history(play, still):
    frames, quality = still
    stepped = [f | {"exposure": f["exposure"] * (4, 0.5)[t % 2]} for t, f in enumerate(frames[:4])]
    assert quality(play(frames + stepped)[-4:]) > quality(play(frames + frames[:4])[-4:]) - 2


def test_only_exposed_colour_matters(play):
    frames = patches()
    scaled = [f | {"color": 64 * f["color"], "exposure": f["exposure"] / 64} for f in frames]
    assert_allclose(play(scaled, SIZES) / 64, play(frames, SIZES), rtol=2e-3, atol=1e-6)


def test_auto_and_absent_exposures(play, put):
    def exposed(choose):
        return play([frame | {"exposure": choose(frame)} for frame in patches(4)], SIZES)

    automatic, plain = exposed(lambda _: "auto"), exposed(lambda _: 1)
    assert_array_equal(automatic, exposed(lambda frame: auto_exposure(put(frame["color"]))))
    assert not np.array_equal(automatic, plain)
    assert_array_equal(exposed(lambda _: None), plain)
    assert_array_equal(exposed(lambda _: 0), plain)


def test_only_the_order_of_depths_matters(play):
    frames = patches()
    inverted, expected = [f | {"depth": 1 / f["depth"]} for f in frames], play(frames, SIZES)
    assert_array_equal(play(inverted, SIZES, reversed_depth=True), expected)
    assert not np.array_equal(play(inverted, SIZES), expected)


def test_alpha_stays_in_range_and_leaves_colour_alone(play):
    frames = patches(4)
    for frame in frames:
        frame["color"][..., 3] = np.arange(SIZES[0][0]) >= 20
    found = play(frames, SIZES)
    assert_array_equal(
        found[..., :3], play([f | {"color": f["color"][..., :3]} for f in frames], SIZES)
    )
    alpha = found[..., 3]
    assert (alpha[..., :36] == 0).all()
    assert (alpha[..., 44:] == 1).all()
    assert ((alpha >= 0) & (alpha <= 1)).all()


@pytest.mark.parametrize("ldr", [False, True], ids=["hdr", "ldr"])
@pytest.mark.parametrize("layers", ["", "filter", "filter.2", "narrow.5"])
def test_extreme_weights_give_finite_frames(play, ldr, layers):
    random, tensors = np.random.default_rng(0), dict(load_weights().tensors)
    for name, tensor in tensors.items():
        if name.startswith(layers):
            largest = [0x7E, 0xFE] if tensor.dtype == np.uint8 else [65504, -65504]
            tensors[name] = random.choice(largest, tensor.shape).astype(tensor.dtype)
    images = play(patches(4), SIZES, ldr=ldr, weights=Weights(tensors))
    assert np.isfinite(images).all()
    assert (images >= 0).all()
