import sys
from dataclasses import fields, replace

import numpy as np
import pytest

from lightkiln.bench import upscaler_mitsuba
from lightkiln.bench.upscaler_archive import load_sequence, save_sequence
from lightkiln.bench.upscaler_scores import classic_for, encode, lanczos_for, mean_scores, score
from lightkiln.bench.upscaler_sets import SETS
from lightkiln.bench.upscaler_tuning import tune
from lightkiln.reference.upsamplers import Tuning
from lightkiln.reference.upscaler import bilinear
from lightkiln.upscaler.jitter import jitter_sequence
from lightkiln.upscaler.sequence import Sequence


def still(frames=20, ldr=True):
    """A picture of 16×12 random pixels, sampled at 8×6."""
    picture = np.random.default_rng(0).integers(64, 192, (12, 16, 3)).astype(np.float16) / 256
    jitter = np.resize(jitter_sequence((8, 6), (16, 12)), (frames, 2))
    x, y = (np.arange(n) + 0.5 - jitter[:, axis, None] for axis, n in enumerate((8, 6)))
    return Sequence(
        color=picture[(2 * y).astype(int)[:, :, None], (2 * x).astype(int)[:, None]],
        depth=np.ones((frames, 6, 8), np.float32),
        motion=np.zeros((frames, 6, 8, 2), np.float16),
        truth=np.tile(picture, (frames, 1, 1, 1)),
        jitter=jitter,
        exposure=np.full(frames, 2, np.float32),
        reset=np.arange(frames) == 5,
        ldr=ldr,
    )


def off_by(sequence, errors):
    frames = iter(sequence.truth + np.reshape(errors, (-1, 1, 1, 1)))
    return lambda *planes, **options: next(frames)


def test_colors_are_exposed_toned_and_encoded():
    color = np.array([-1, 0.0005, 0.5, 7])
    np.testing.assert_allclose(encode(color, 2, False), [0, 0.012907, 0.735357], atol=1e-6)
    np.testing.assert_allclose(encode(color, 2, True), color[:3])


def test_errors_are_pooled_over_frames_16_to_63():
    sequence, errors = still(70), np.ones(70)
    errors[16:64] = np.resize([0.1, 0], 48)
    scores = score(sequence, off_by(sequence, errors), flip=False)
    assert (scores.psnr, scores.flicker) == pytest.approx((23.0103, 0.1), rel=1e-5)


def test_a_steady_error_does_not_flicker_and_sequences_count_alike():
    sequences, errors = [still(20), still(40)], {20: 0.1, 40: 0.01}
    scores = mean_scores(sequences, lambda s: off_by(s, errors[len(s)]), flip=False)
    assert (scores.psnr, scores.flicker) == pytest.approx((30, 0), abs=1e-3)


def test_a_method_receives_each_frames_settings():
    sequence, calls = still(ldr=False), []
    score(sequence, lambda *_, **options: calls.append(options) or sequence.truth[0], flip=False)
    assert [t for t, call in enumerate(calls) if call["reset"]] == [0, 5]
    assert calls[3] == {"jitter": tuple(sequence.jitter[3]), "exposure": 2, "reset": False}


def test_what_cannot_be_scored_is_refused():
    with pytest.raises(ValueError, match="18 frames or more, got 17"):
        score(still(17), lanczos_for(still()))
    with pytest.raises(ValueError, match=r"must return \[12, 16, 3\], got \[6, 8, 3\]"):
        score(still(), lambda color, *_, **options: color)


def test_flip_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "flip_evaluator", None)
    assert mean_scores([still()], lanczos_for).flip is None


def test_flip_grows_with_the_error():
    pytest.importorskip("flip_evaluator")
    none, small, large = (score(still(), off_by(still(), e)).flip for e in (0, 0.02, 0.2))
    assert 0 == none < small < large < 1


def test_tuning_improves_a_poor_start_within_its_evaluations():
    start, reports = Tuning(sample_sigma=2), []
    best = tune([still()], start, evaluations=6, workers=2, report=lambda *r: reports.append(r))
    before, after = (score(still(), classic_for(still(), t), flip=False) for t in (start, best))
    assert after.psnr > before.psnr
    assert reports[-1][0] <= 6
    assert reports[-1][1:] == (after.psnr, best)


def test_an_archive_keeps_every_bit(tmp_path):
    rng = np.random.default_rng(1)
    bits = rng.integers(2**32, size=(20, 6, 8), dtype=np.uint32)
    saved = replace(still(), depth=bits.view(np.float32), name="noise", reversed_depth=True)
    save_sequence(tmp_path / "a.npz", saved)
    loaded = load_sequence(tmp_path / "a.npz")
    for field in fields(saved):
        a, b = (np.asarray(getattr(sequence, field.name)) for sequence in (saved, loaded))
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), field.name


def test_cached_sequences_are_not_rendered_again(tmp_path, monkeypatch):
    monkeypatch.setattr(upscaler_mitsuba, "render_set", lambda name: replace(still(), name=name))
    upscaler_mitsuba.mitsuba_sequences(tmp_path / "cache")
    monkeypatch.delattr(upscaler_mitsuba, "render_set")
    assert [s.name for s in upscaler_mitsuba.mitsuba_sequences(tmp_path / "cache")] == list(SETS)


@pytest.mark.parametrize("name", SETS)
def test_mitsubas_motion_and_jitter_align_with_its_truth(name):
    pytest.importorskip("mitsuba")
    if pytest.importorskip("drjit").detail.llvm_version()[0] < upscaler_mitsuba.OLDEST_LLVM:
        pytest.skip("LLVM is too old for Mitsuba")
    sequence = upscaler_mitsuba.render_set(name, (40, 24), (80, 48), 2)
    before, now = encode(sequence.truth, 1, False)
    centres = np.stack(np.meshgrid(np.arange(40), np.arange(24)), axis=-1) + 0.5
    seen, motion = centres - sequence.jitter[1], sequence.motion[1]

    def best_gain(image, start, step, expected):
        errors = {
            gain: np.abs(bilinear(image, 2 * (start + gain * step)) - expected).mean()
            for gain in (-1, 0, 1, 2)
        }
        return min(errors, key=errors.get)

    assert best_gain(before, seen, motion, bilinear(now, 2 * seen)) == 1
    assert best_gain(now, centres, -sequence.jitter[1], encode(sequence.color[1], 1, False)) == 1
