import gzip
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import lightkiln as lk
from clips import rendered
from lightkiln.bench.upscaler_scores import score
from lightkiln.upscaler import Recipe, Upscaler, load_weights, save_sequence

DATA = Path(__file__).parent / "data"
TINY = Recipe(steps=6, unroll=2, size=48, runs=2, round_steps=2, clips=2, frames=4, samples=1)


@pytest.fixture
def upscaling(torch):
    return lk.torch.upscaling


def same(first, second):
    return all(np.array_equal(first.tensors[name], second.tensors[name]) for name in first.tensors)


def stop_at(step):
    def report(now):
        if now.step == step:
            raise KeyboardInterrupt

    return report


def stored(name, folder):
    (folder / name).write_bytes(gzip.decompress((DATA / f"{name}.gz").read_bytes()))
    return folder / name


def pattern(shape):
    """What the stored files hold in each layer."""
    return (np.arange(np.prod(shape)) % 7 - 3).reshape(shape) / 256


def test_training_improves_what_the_kernels_give(upscaling, device, tmp_path):
    """With a break in it. A GPU compiles for a minute first."""
    clip = rendered(3, 24, (24, 24), (48, 48))
    recipe = replace(TINY, steps=50, unroll=3, round_steps=25, rate=5e-3)
    options = {"recipe": recipe, "device": device, "checkpoint": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt):
        upscaling.train([clip], **options, progress=stop_at(30))
    before, after = (
        score(clip, Upscaler((24, 24), (48, 48), device=device, weights=weights), flip=False).psnr
        for weights in (
            upscaling.train([clip], recipe=replace(recipe, steps=1, rate=1e-9), device="cpu"),
            upscaling.train([clip], **options, resume=True),
        )
    )
    assert after > before + 1


def test_every_layer_gets_a_gradient_and_the_state_carries_it_back(upscaling, torch):
    clip, model = rendered(3, 24, (24, 24), (48, 48)), upscaling.UpscalerModel.load()
    clip = clip.with_planes(torch.from_numpy)
    memories = [upscaling.Memory.blank(clip.render_size, clip.output_size)]
    for t in range(3):
        frame = clip.color[t], clip.depth[t], clip.motion[t], clip.jitter[t]
        memories.append(model(memories[-1], *frame))
    loss = (memories[-1].color() - clip.truth[2]).abs().mean()
    sources = *model.parameters(), memories[1].state, memories[1].history
    for gradient in torch.autograd.grad(loss, sources):
        assert gradient.isfinite().all()
        assert gradient.any()


def test_weights_pass_through_the_model_unchanged(upscaling):
    assert same(upscaling.UpscalerModel.load().export(), load_weights())


def test_a_resumed_run_ends_with_the_same_bits(upscaling, tmp_path):
    options = {"recipe": TINY, "device": "cpu", "checkpoint": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt):
        upscaling.train(**options, progress=stop_at(3))
    with pytest.raises(FileExistsError, match="resume=True"):
        upscaling.train(**options)
    with pytest.raises(ValueError, match="seed=0"):
        upscaling.train(**options | {"recipe": replace(TINY, seed=1)}, resume=True)
    steps = []
    resumed = upscaling.train(**options, resume=True, progress=lambda now: steps.append(now.step))
    assert steps == [3, 4, 5, 6]
    assert same(resumed, upscaling.train(recipe=TINY, device="cpu"))


@pytest.mark.parametrize("mode", [0, 2])
def test_a_cpu_gradient_repeats_on_many_threads(upscaling, torch, request, mode):
    """Exported weights are rounded, and often hide a gradient's last bits."""
    from lightkiln.torch.upscaling.unrolling import Unroller
    from lightkiln.torch.upscaling.windows import Run

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    request.addfinalizer(partial(torch.set_deterministic_debug_mode, 0))
    torch.set_num_threads(5)  # no divisor of the planes, so that threads share pixels
    torch.set_deterministic_debug_mode(mode)
    clip = rendered(3, 24, (24, 24), (48, 48)).with_planes(torch.from_numpy)
    run = Run(clip, replace(TINY, unroll=4), np.random.default_rng(0), "cpu")
    unroll, window = Unroller(upscaling.UpscalerModel.load(), TINY.flicker), run.next_window()
    gradients = set()
    for _ in range(6):
        unroll(run.memory, window, clip.ldr)
        gradients.add(unroll.gradient.numpy().tobytes())
    assert len(gradients) == 1
    assert unroll.gradient.any()
    assert torch.get_deterministic_debug_mode() == mode


def test_resuming_needs_the_same_frames(upscaling, tmp_path):
    clip = rendered(3, 24, (24, 24), (48, 48))
    options = {"recipe": replace(TINY, steps=1), "device": "cpu", "checkpoint": tmp_path / "run"}
    upscaling.train([clip], **options)
    with pytest.raises(ValueError, match="other sequences"):
        upscaling.train([replace(clip, motion=-clip.motion)], **options, resume=True)


def test_the_model_names_what_it_cannot_take(upscaling, torch):
    model, memory = upscaling.UpscalerModel(), upscaling.Memory.blank((5, 3), (10, 6))
    color, rest = torch.ones(3, 5, 3), (torch.ones(3, 5), torch.zeros(3, 5, 2))
    for wrong in (color.byte(), color[None], color[1:]):
        with pytest.raises(ValueError, match=r"color must be floats \[3, 5, 3 or 4\]"):
            model(memory, wrong, *rest)
    for exposure in (None, "auto", 0):
        with pytest.raises((TypeError, ValueError), match="UpscalerModel: exposure"):
            model(memory, color, *rest, exposure=exposure)


@pytest.mark.parametrize("seed", range(8))
def test_augmented_windows_keep_motion_jitter_and_truth_consistent(upscaling, torch, seed):
    """A ramp that slides, for which every plane can be told from any other."""
    from lightkiln.torch.upscaling.windows import Run

    def ramp(side, scale, offset, t):
        y, x = (np.indices((side, side)) + 0.5) / scale
        x, y = x + offset[0] - 0.5 * t, y + offset[1] + 0.25 * t
        return np.repeat(1 + x[..., None] / 16 + y[..., None] / 40, 3, axis=2)

    jitter = lk.upscaler.jitter_sequence((40, 40), (60, 60), phases=8)
    clip = lk.upscaler.Sequence(
        np.array([ramp(40, 1, -jitter[t], t) for t in range(8)], np.float32),
        np.ones((8, 40, 40), np.float32),
        np.broadcast_to(np.float16([-0.5, 0.25]), (8, 40, 40, 2)).copy(),
        np.array([ramp(60, 1.5, (0, 0), t) for t in range(8)], np.float32),
        jitter,
        np.ones(8, np.float32),
        np.zeros(8, bool),
    ).with_planes(torch.from_numpy)
    window = Run(clip, replace(TINY, unroll=4), np.random.default_rng(seed), "cpu").next_window()
    assert (window.color.shape[1:3], window.truth.shape[1:3]) == ((32, 32), (48, 48))
    color, truth = window.color[..., 0].double(), window.truth[..., 0].double().mean((1, 2))
    slope = torch.stack([color.diff(dim=axis).mean((1, 2)) for axis in (2, 1)], 1)
    unit = slope.norm(dim=1)
    assert torch.allclose(
        (truth - color.mean((1, 2))) / unit, (slope * window.jitter).sum(1) / unit, atol=0.01
    )
    moved = (truth / unit).diff() - ((slope * window.motion[:, 0, 0]).sum(1) / unit)[1:]
    assert moved[~window.reset[1:]].abs().max() < 0.05


def test_frames_that_are_not_finite_do_not_spoil_the_weights(upscaling):
    clip = rendered(3, 24, (24, 24), (48, 48)).with_planes(np.copy)
    for plane in (clip.color, clip.depth, clip.motion, clip.truth):
        plane[:, 3, 4], plane[:, 9, 2] = np.nan, np.inf
    reports = []
    upscaling.train([clip], recipe=TINY, device="cpu", progress=reports.append)
    assert reports[-1].skipped_steps == 0
    assert reports[-1].psnr > 10


def test_bad_requests_are_refused(upscaling):
    clip = rendered(3, 24, (24, 24), (48, 48))
    for options, message in (
        ({"sequences": []}, "at least one sequence"),
        ({"sequences": [clip], "materials": ["bricks"]}, "not both"),
        ({"resume": True}, "needs a checkpoint"),
    ):
        with pytest.raises(ValueError, match=message):
            upscaling.train(**options, recipe=TINY, device="cpu")
    for change, message in (
        ({"depth": clip.depth[:, 1:]}, "depth must be"),
        ({"jitter": clip.jitter[1:]}, "must be"),
        ({"exposure": 0 * clip.exposure}, "exposure must be positive"),
        ({"truth": clip.truth[:, :20]}, "1 to 3 times"),
    ):
        with pytest.raises(ValueError, match=message):
            upscaling.train([replace(clip, **change)], recipe=TINY, device="cpu")
    with pytest.raises(ValueError, match="unroll must be from 2"):
        Recipe(unroll=1)


def test_the_command_refines_weights_on_a_folder(upscaling, python, tmp_path):
    save_sequence(tmp_path / "my frames", rendered(3, 4, (24, 24), (48, 48)))
    output = tmp_path / "mine.lku"
    command = "-m", "lightkiln", "upscaler", "train", tmp_path / "my frames", "-o", output
    options = "--start=shipped", "--steps=2", "--unroll=2", "--rate=1e-3", "--device=cpu", "--json"
    result = python(*command, *options)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["bytes"] == output.stat().st_size
    assert not output.with_name("mine.lku.checkpoint").exists()
    weights, shipped = load_weights(output), load_weights()
    assert weights.origin.startswith("lightkiln upscaler train 'my frames' --start=shipped")
    assert 0 < np.abs(weights.layer("wide.0")[0] - shipped.layer("wide.0")[0]).max() < 0.02


def test_the_stored_weights_of_version_1_open_whole(tmp_path):
    weights = load_weights(stored("upscaler-v1.lku", tmp_path))
    assert weights.origin == "a pattern"
    for name, tensor in weights.tensors.items():
        values = lk.pixels.from_fp8(tensor) if name == "embedding.weights" else tensor
        assert np.array_equal(values, pattern(tensor.shape))
    frame = np.full((3, 5, 3), 0.5, np.float32), np.ones((3, 5), "f"), np.zeros((3, 5, 2), "f")
    image = Upscaler((5, 3), (10, 6), device="cpu", weights=weights)(*frame)
    assert np.allclose(image, 0.5, rtol=0.005)


def test_the_stored_checkpoint_of_version_1_opens_whole_and_resumes(upscaling, tmp_path):
    """It stands at step 4 of TINY. Rates are small, so the pattern must still show at the end."""
    path, steps = stored("upscaler-training-v1.checkpoint", tmp_path), []
    weights = upscaling.train(
        recipe=TINY,
        checkpoint=path,
        resume=True,
        device="cpu",
        progress=lambda now: steps.append(now.step),
    )
    assert steps == [5, 6]
    matrix = weights.layer("filter.0")[0].T
    assert np.abs(matrix - pattern(matrix.shape)).max() < 1e-3
    assert load_file(path)["filter.0.weight.2"].min() > 0.9  # second moments, stored as 1
