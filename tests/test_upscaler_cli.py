"""`lightkiln upscaler`, as a user runs it."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import lightkiln as lk
from lightkiln.images import read_image
from lightkiln.upscaler import Convention, save_sequence
from lightkiln.upscaler.weights import SHAPES, Weights
from panning import SIZE, as_rendered, declare, panning, refill

FRAMES = replace(panning(), exposure=np.float32([1, 2, 4, 4]), reset=np.arange(4) == 2)


def random_weights():
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.05, shape).astype("f2") for name, shape in SHAPES.items()}
    return Weights(tensors | {"embedding.weights": lk.pixels.to_fp8(tensors["embedding.weights"])})


@pytest.fixture
def run(python, tmp_path):
    random_weights().save(tmp_path / "random.lku")
    return partial(
        python, "-m", "lightkiln", "upscaler", "run", "--weights", tmp_path / "random.lku"
    )


@pytest.fixture
def check(python):
    return partial(python, "-m", "lightkiln", "upscaler", "check")


@pytest.fixture
def folder(tmp_path):
    save_sequence(tmp_path / "[a] {shot}", FRAMES)
    return tmp_path / "[a] {shot}"


def upscaled(device, size=(96, 64), exposures=FRAMES.exposure, reversed_depth=False):
    upscale = lk.upscaler.Upscaler(
        SIZE, size, False, reversed_depth, device, weights=random_weights()
    )
    planes = FRAMES.color.astype(np.float32), FRAMES.depth, FRAMES.motion
    frames = zip(*planes, FRAMES.jitter.tolist(), exposures, FRAMES.reset.tolist(), strict=True)
    return np.array([upscale(*f[:3], jitter=f[3], exposure=f[4], reset=f[5]) for f in frames])


def displayed(colors, exposures):
    exposed = colors.astype(float).clip(0) * np.reshape(exposures, (-1, 1, 1, 1))
    x = exposed / (1 + exposed)
    return np.where(x <= 0.0031308, 12.92 * x, 1.055 * x ** (1 / 2.4) - 0.055)


def written(folder):
    return np.array([read_image(file) for file in sorted(folder.iterdir())])


def test_run_writes_what_the_upscaler_gives(run, folder, tmp_path, device):
    declare(folder, reversed_depth=True)
    result = run(folder, "-o", tmp_path / "a/b", "--device", device, "--json")
    summary, wanted = json.loads(result.stdout), upscaled(device, reversed_depth=True)
    assert summary["files"] == [str(tmp_path / f"a/b/000{index}.exr") for index in range(4)]
    np.testing.assert_array_equal(written(tmp_path / "a/b"), wanted)
    errors = displayed(wanted, FRAMES.exposure) - displayed(FRAMES.truth, FRAMES.exposure)
    scores = -10 * np.log10(np.square(errors).mean(axis=(1, 2, 3)))
    np.testing.assert_allclose(summary["psnr_by_file"], scores, atol=0.01)
    assert "frame 4 of 4" in result.stderr


@pytest.mark.parametrize("exposure", ["auto", 0.25])
def test_a_png_of_hdr_is_tone_mapped(run, folder, tmp_path, device, exposure):
    options = "--format", "png", "--exposure", exposure, "--size", "72x96", "--device", device
    result = run(folder, "-o", tmp_path / "out", *options)
    assert "4 frames of 72x96" in result.stdout
    assert "dB" not in result.stdout  # the truth has another size
    luminance = (FRAMES.color @ np.array([0.2126, 0.7152, 0.0722])).mean(axis=(1, 2))
    gains = 0.18 / luminance if exposure == "auto" else exposure
    wanted = 255 * displayed(upscaled(device, (72, 96), [exposure] * 4), gains)
    np.testing.assert_allclose(written(tmp_path / "out"), wanted, atol=0.51)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_ldr_frames_keep_their_numbers_depth_and_alpha(run, folder, tmp_path, dtype):
    shutil.rmtree(folder / "truth")
    declare(folder, ldr=None, output_size=None)
    refill(folder / "color", np.full((4, 32, 48, 4), 99, dtype), "{}.png", first=9)
    for plane in ("depth", "motion"):
        refill(folder / plane, getattr(FRAMES, plane), first=9)
    result = run(folder, "-o", tmp_path / "out", "--scale", 1.5)
    assert result.returncode == 0, result.stderr
    last = read_image(tmp_path / "out/0012.png")
    assert (last.dtype, last.shape) == (dtype, (48, 72, 4))


def assert_refused(result, message):
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--scale", 4), "--scale must be from 1 to 3"),
        (("--scale", 2, "--size", "96x64"), "cannot go together"),
        (("--size", "24x16"), "got 48x32 to 24x16"),
        (("--exposure", "-1"), "--exposure must be auto or a positive number"),
        (("--weights", "absent.lku"), "absent.lku"),
    ],
)
def test_bad_options_write_nothing(run, folder, tmp_path, options, message):
    assert_refused(run(folder, "-o", tmp_path / "out", *options), message)
    assert not (tmp_path / "out").exists()


def test_a_damaged_last_frame_is_found_before_the_first_is_written(run, folder, tmp_path):
    refill(folder / "depth", (FRAMES.depth * 30000).astype(np.uint16), "{}.png")
    last = folder / "depth/3.png"
    last.write_bytes(last.read_bytes()[:-500])
    assert_refused(run(folder, "-o", tmp_path / "out"), "depth/3.png")
    assert not (tmp_path / "out").exists()


def test_the_input_is_never_overwritten(run, folder, tmp_path):
    (tmp_path / "link").symlink_to(folder / "color")
    (tmp_path / "store").mkdir()
    (folder / "depth/0001.exr").rename(tmp_path / "store/0001.exr")
    (folder / "depth/0001.exr").symlink_to(tmp_path / "store/0001.exr")
    shutil.rmtree(folder / "truth")
    for output in (tmp_path / "link", tmp_path / "store", folder / "Truth"):
        assert_refused(run(folder, "-o", output), "where the input is read from")
    save_sequence(tmp_path / "other", FRAMES)
    assert_refused(run(folder, "-o", tmp_path / "other/color"), "input of another sequence")


def test_check_says_what_to_write(check, folder):
    motion, jitter = as_rendered(FRAMES, Convention("uv", forward=True, jitter_y=-1))
    refill(folder / "motion", motion)
    declare(folder, jitter=jitter.tolist())
    *_, verdict, advice = check(folder).stdout.splitlines()
    assert verdict.startswith("The frames contradict sequence.json")
    declare(folder, **json.loads(f"{{{advice}}}"))
    summary = json.loads(check(folder, "--json").stdout)
    assert (summary["agrees"], summary["undecided"]) == (True, [])
    np.testing.assert_array_equal(lk.upscaler.load_sequence(folder).motion, FRAMES.motion)


def test_check_advises_no_signs_for_motion_in_output_pixels(check, folder):
    refill(folder / "motion", 2 * FRAMES.motion)
    summary = json.loads(check(folder, "--json").stdout)
    assert (summary["agrees"], summary["write"]) == (False, None)
    assert "a factor of 0.5" in check(folder).stdout
    declare(folder, motion={"scale": 0.5})
    assert json.loads(check(folder, "--json").stdout)["agrees"]
    np.testing.assert_array_equal(lk.upscaler.load_sequence(folder).motion, FRAMES.motion)


def test_check_says_when_it_cannot_tell(check, tmp_path):
    save_sequence(tmp_path, panning(20, velocity=(0, 0)))
    assert "cannot tell: space, y_up, forward." in check(tmp_path).stdout
    declare(tmp_path, reset=[True] * 20)
    assert_refused(check(tmp_path), "two frames with no reset")
