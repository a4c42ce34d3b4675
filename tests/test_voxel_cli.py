"""`lightkiln voxels`. Most tests call `main` in this process, to spare a start of CUDA each."""

import json
import os
import shutil
import signal
import subprocess
import sys
import warnings
from functools import cache

import numpy as np
import pytest
from PIL import Image

from lightkiln import cli, load_scene, voxels
from lightkiln.layouts import save_cameras
from lightkiln.metrics import over_background, psnr, ssim
from lightkiln.scene import Points
from lightkiln.voxels.training import Run
from voxel_fits import (
    TURN,
    assert_same_grid,
    capture,
    degrees_between,
    in_other_units,
    with_blots,
)
from voxel_scene import balls, write_scene

SHORT, BRIEF = ("--resolution", 16, "--steps", 24), ("--resolution", 8, "--steps", 8)

# The command, but its first round waits, so that the signal cannot come too early or too late.
PAUSING = """
import signal, sys
from lightkiln.cli import main
from lightkiln.voxels.training import Run

def pausing(run, train_round=Run.train_round):
    result = train_round(run)
    print("training", file=sys.__stdout__, flush=True)
    sys.stdin.read()
    return result

Run.train_round = pausing
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
main()
"""


def block(center=0.0, radius=1.0, **options):
    """An opaque block in a corner of its box: over-bright red above, and blue below."""
    links = np.full((16, 16, 16), -1, np.int32)
    links[8:14, 8:14, 8:11], links[8:14, 8:14, 11:14] = 0, 1
    density = np.full((2, 1), 50 / radius, np.float32)
    sh = np.array([[-2, -2, 2], [6, -2, -2]], np.float32)
    return voxels.Grid(links, density, sh, center, radius, voxels.Options(**options))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "[red] {balls} é"
    write_scene(balls(), folder)
    block().save(folder / "block.lkv")
    return folder


@pytest.fixture
def command(monkeypatch, capfd):
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lightkiln", "voxels", *map(str, arguments)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
            cli.main()
        return subprocess.CompletedProcess(arguments, ended.value.code or 0, *capfd.readouterr())

    return run


@pytest.fixture
def succeeds(command):
    def run(*arguments):
        result = command(*arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout.splitlines()

    return run


@pytest.fixture
def refuses(command, folder):
    """Requires one line that names the cause, and that no file changes."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    def run(words, cause):
        before = contents()
        result = command(*(word.format(f=folder) for word in words.split()))
        assert result.returncode != 0
        [line] = result.stderr.splitlines()
        assert line.startswith("error: ")
        assert cause in line
        assert contents() == before

    return run


@pytest.fixture
def orbit_of(succeeds, tmp_path, device):
    def run(grid, *options):
        grid.save(file := tmp_path / "grid.lkv")
        files = succeeds("render", file, "-o", tmp_path / "orbit", "--device", device, *options)
        return np.array([Image.open(name) for name in files], int)

    return run


@pytest.fixture
def photos(folder):
    """Writes a capture within `folder`, where `refuses` watches it."""

    def write(scene):
        write_scene(scene, folder / "photos")
        return folder / "photos"

    return write


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_alone_it_lists_its_commands(succeeds):
    assert "Fit a grid to photos" in "".join(succeeds())


@pytest.mark.parametrize("name", ["balls.lkv", "balls.npz"])
def test_fit_then_render(command, succeeds, folder, tmp_path, device, name):
    file, common = tmp_path / name, ("--device", device, "--json")
    blue = ("--background", "0,0,1")
    result = command("fit", folder, "-o", file, *SHORT, *blue, *common)
    assert result.returncode == 0, result.stderr
    summary, grid = json.loads(result.stdout), voxels.load(file, device)
    needed = voxels.estimate_memory(balls(), 16, 24, device)
    assert f"{needed / 1e9:.2f} GB" in result.stderr.splitlines()[0]
    assert " dB" in result.stderr
    assert (summary["voxels"], summary["shape"]) == (grid.density.shape[0], list(grid.shape))
    assert (summary["bytes"], summary["test_views"]) == (file.stat().st_size, 4)
    assert sorted(tmp_path.iterdir()) == [folder, file]

    override = blue if file.suffix == ".npz" else ()  # only a .lkv keeps its background
    drawn = succeeds("render", file, "--scene", folder, *override, *common)
    assert drawn["files"] == []
    assert (drawn["psnr"], drawn["ssim"]) == pytest.approx((summary["psnr"], summary["ssim"]))


def test_every_option_of_fit_reaches_the_library(succeeds, folder, tmp_path, device):
    file, box = tmp_path / "exact.lkv", ("--center", "-0.1,0,0.2", "--radius", "1.2,1.2,0.9")
    options = ("--recipe", "svox2", "--seed", 7, "--deterministic", "--background", "1,0.5,0")
    size = ("--resolution", 12, "--steps", 6, "--precision", 0)
    [line] = succeeds("fit", folder, "-o", file, *size, *box, *options, "--device", device)
    assert line.startswith(f"{file}: ")
    assert "dB and SSIM 0." in line
    settings = {"center": (-0.1, 0, 0.2), "radius": (1.2, 1.2, 0.9), "background": (1, 0.5, 0)}
    expected = voxels.fit(load_scene(folder), 12, 6, device, recipe="svox2", seed=7, **settings)
    found = voxels.load(file, device)
    assert (found.box, found.options) == (expected.box, expected.options)
    assert expected.sh.numpy().any()
    np.testing.assert_array_equal(found.sh.numpy(), expected.sh.numpy())


def test_a_scene_with_no_test_views(succeeds, folder, tmp_path, device):
    shutil.rmtree(folder / "test")
    (folder / "transforms_test.json").unlink()
    file, options = tmp_path / "balls.lkv", ("--radius", 1.5, "--precision", 1e-6)
    [line] = succeeds("fit", folder, "-o", file, *SHORT, *options, "--device", device)
    assert "dB" not in line
    lines = succeeds("render", file, "--scene", folder, "--frames", 2, "--device", device)
    assert [line.split()[0] for line in lines] == ["frame", "train/0000", "train/0010", "mean"]


def test_ctrl_c_leaves_a_checkpoint_that_resumes(succeeds, refuses, folder, device):
    file, checkpoint = folder / "out.lkv", folder / "out.lkv.checkpoint"
    file.write_bytes(b"an earlier result")
    options = (*SHORT, "--precision", 0, "--device", device)
    with subprocess.Popen(
        [sys.executable, "-c", PAUSING, "voxels", "fit", folder, "-o", file, *map(str, options)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout.readline() == "training\n", process.stderr.read()
            process.send_signal(signal.SIGINT)
            _, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in stderr
    assert stderr.splitlines()[-1] == (
        f"interrupted: to go on from {checkpoint}, repeat the command with --resume"
    )
    assert file.read_bytes() == b"an earlier result"

    again = "fit {f} -o {f}/out.lkv " + " ".join(map(str, options))
    refuses(again, "pass --resume, or remove it")
    refuses(f"{again} --resume --seed 3", "it was made with seed=0, not 3")
    (folder / "cut").write_bytes(checkpoint.read_bytes()[:-9])
    refuses(again + " --resume --checkpoint {f}/cut", "cut: it is truncated")
    succeeds("render", checkpoint, "--scene", folder, "--device", device)

    succeeds("fit", folder, "-o", file, *options, "--resume")
    assert not checkpoint.exists()
    succeeds("fit", folder, "-o", folder / "unbroken.lkv", *options)
    assert file.read_bytes() == (folder / "unbroken.lkv").read_bytes()


def test_ctrl_c_before_training_promises_no_checkpoint(command, folder, monkeypatch):
    monkeypatch.setattr(Run, "__init__", raising(KeyboardInterrupt))
    result = command("fit", folder, "-o", folder / "out.lkv", *SHORT, "--device", "cpu")
    assert result.returncode == 130
    assert result.stderr.splitlines()[-1] == "interrupted: there is no checkpoint to resume from"


def test_ctrl_c_waits_for_a_finished_fit_to_be_saved(command, folder, monkeypatch, ctrl_c):
    def impatient(*arguments, save=voxels.Grid.save, **keywords):
        ctrl_c()
        save(*arguments, **keywords)

    monkeypatch.setattr(voxels.Grid, "save", impatient)
    result = command("fit", folder, "-o", file := folder / "out.lkv", *SHORT, "--device", "cpu")
    assert result.returncode == 130
    assert f"saved {file}" in result.stderr.splitlines()
    assert max(voxels.load(file, "cpu").shape) == 16


def test_the_checkpoint_outlasts_a_lack_of_memory_and_a_failed_save(
    command, succeeds, folder, monkeypatch
):
    checkpoint = folder / "elsewhere"
    fit = ("fit", folder, "-o", folder / "out.lkv", *SHORT, "--checkpoint", checkpoint)
    for owner, method, error, options, cause in (
        (Run, "train_round", MemoryError, (), f"out of memory; to go on from {checkpoint}, "),
        (voxels.Grid, "save", OSError("the disk is full"), ("--resume",), "the disk is full"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, method, raising(error))
            result = command(*fit, *options, "--device", "cpu")
        assert result.returncode == 1
        assert result.stderr.splitlines()[-1].startswith(f"error: {cause}")
        assert checkpoint.exists()
    succeeds(*fit, "--resume", "--device", "cpu")
    assert not checkpoint.exists()


def test_scores_are_of_clamped_colors_over_the_grids_background(succeeds, folder, device):
    background, file, output = (0.2, 0.9, 0.4), folder / "green.lkv", folder / "a/b"
    block(background=background).save(file, precision=0)
    render = ("render", file, "--scene", folder, "-o", output, "--device", device)
    drawn, test = succeeds(*render, "--json"), balls().test
    assert drawn["files"] == [str(output / f"000{at}.png") for at in range(4)]
    assert drawn["views"] == [f"test/000{at}" for at in range(4)]

    colors = block(background=background).render(test.cameras).color
    assert colors.max() > 1.3
    for at, color in enumerate(colors.clip(0, 1)):
        truth = over_background(test.images[at], background)
        assert drawn["psnr_by_file"][at] == pytest.approx(
            psnr(np.square(color - truth).mean()), abs=0.01
        )
        assert drawn["ssim_by_file"][at] == pytest.approx(ssim(color, truth), abs=1e-3)
        assert abs(np.asarray(Image.open(drawn["files"][at])) - 255 * color).max() < 0.6
    means = [np.mean(drawn[f"{name}_by_file"]) for name in ("psnr", "ssim")]
    assert [drawn["psnr"], drawn["ssim"]] == pytest.approx(means)
    lines = succeeds(*render)
    assert lines[1].startswith(drawn["files"][0])
    assert lines[-1].split() == ["mean", f"{means[0]:.2f}", "dB", f"{means[1]:.4f}"]

    files = succeeds(*render, "--frames", 2, "--size", "24x16")
    assert [np.asarray(Image.open(name)).shape for name in files] == [(16, 24, 3)] * 2


@pytest.mark.parametrize("size", [(72, 48), (48, 72)], ids=["landscape", "portrait"])
def test_an_orbit_frames_the_voxels_in_any_units(orbit_of, size):
    options = ("--frames", 5, "--size", "{}x{}".format(*size))
    frames = orbit_of(block(), *options)
    assert frames.shape == (5, size[1], size[0], 3)
    covered = (frames < 250).any(axis=3)
    assert covered.mean(axis=(1, 2)).min() > 0.2
    assert covered.sum() == covered[:, 1:-1, 1:-1].sum()
    assert abs(frames[0] - frames[1]).mean() > 2
    assert abs(orbit_of(block((700, -300, 2000), 100), *options) - frames).mean() < 1


def test_up_elevation_and_background_change_the_picture(orbit_of):
    def red_and_blue(*options):
        [frame] = orbit_of(block(), "--frames", 1, "--size", "32x32", *options)
        return [
            np.nonzero(abs(frame - color).max(axis=2) < 60)[0] for color in 255 * np.eye(3)[::2]
        ]

    red, blue = red_and_blue("--elevation", 0)
    assert red.max() < 16 <= blue.min()
    red, blue = red_and_blue("--elevation", 0, "--up", "-z")
    assert blue.max() < 16 <= red.min()
    red, blue = red_and_blue("--elevation", -89)
    assert len(red) == 0 < len(blue)
    frames = orbit_of(block(), "--frames", 1, "--size", "32x32", "--background", "0,1,0")
    assert frames[0, 0, 0].tolist() == [0, 255, 0]


def test_an_orbit_of_nothing_shows_the_background(orbit_of):
    full = block(background=0.2)
    empty = voxels.Grid(np.full_like(full.links, -1), full.density, full.sh, options=full.options)
    assert (orbit_of(empty, "--frames", 1, "--size", "8x8") == 51).all()


@pytest.mark.parametrize("name", ["orbit.gif", "orbit.MP4", "orbit.webm"])
def test_a_video_holds_the_frames_of_the_orbit(succeeds, folder, name):
    av = pytest.importorskip("av")
    file, options = folder / name, ("--frames", 4, "--size", "48x32")
    drawn = succeeds("render", folder / "block.lkv", "-o", file, *options, "--fps", 10, "--json")
    assert drawn["files"] == [str(file)]
    with av.open(str(file)) as movie:
        frames = list(movie.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.1, 0.2, 0.3])
    found = np.array([frame.to_ndarray(format="rgb24") for frame in frames])
    files = succeeds("render", folder / "block.lkv", "-o", folder / "frames", *options)
    expected = np.array([Image.open(name) for name in files], int)
    assert abs(found - expected).mean() < 6  # colour has half the resolution


def test_test_views_make_a_video_and_are_scored(succeeds, folder, device):
    file = folder / "views.gif"
    lines = succeeds(
        "render", folder / "block.lkv", "--scene", folder, "-o", file, "--device", device
    )
    assert [line.split()[0] for line in lines[1:]] == [
        *(f"test/000{at}" for at in range(4)),
        "mean",
    ]
    with Image.open(file) as gif:
        assert (gif.n_frames, gif.size) == (4, (32, 32))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fit {f}/absent -o {f}/out.lkv", "absent: no such file"),
        ("fit {f} -o {f}/absent/out.lkv", "does not exist"),
        ("fit {f} -o {f}/train", "it is a folder"),
        ("fit {f} -o {f}/train/0000.png", "must end in .lkv or .npz"),
        ("fit {f} -o {f}/transforms_test.json", "must end in .lkv or .npz"),
        ("fit {f} -o {f}/out.glb", "must end in .lkv or .npz"),
        ("fit {f}/transforms_test.json -o {f}/out.lkv", "no training views"),
        ("fit {f} -o {f}/out.lkv --resolution 5000", "--resolution"),
        ("fit {f} -o {f}/out.lkv --steps 0", "--steps"),
        ("fit {f} -o {f}/out.lkv --recipe best", "--recipe"),
        ("fit {f} -o {f}/out.lkv --seed -1", "--seed must be"),
        ("fit {f} -o {f}/out.lkv --background 255,0,0", "--background must be"),
        ("fit {f} -o {f}/out.lkv --center 1,2", "--center must be"),
        ("fit {f} -o {f}/out.lkv --center 1,nan,2", "--center must be"),
        ("fit {f} -o {f}/out.lkv --radius wide", "--radius must be"),
        ("fit {f} -o {f}/out.lkv --radius 1,0,1", "--radius must be"),
        ("fit {f} -o {f}/out.lkv --precision 1e-7", "--precision must be"),
        ("fit {f} -o {f}/out.lkv --precision nan", "--precision must be"),
        ("fit {f} -o {f}/out.npz --precision 0", "--precision is for a .lkv"),
        ("fit {f} -o {f}/out.lkv --resume", "drop --resume"),
        ("fit {f} -o {f}/out.lkv --checkpoint {f}/train/../out.lkv", "must differ"),
        ("fit {f} -o {f}/out.lkv --checkpoint {f}/absent/run", "does not exist"),
        ("fit {f} -o {f}/out.lkv --checkpoint {f}/block.lkv", "is not a checkpoint"),
        ("fit {f} -o {f}/out.lkv --kind 360", "--kind"),
        ("fit {f} -o {f}/out.lkv --kind forward", "look much the same way"),
        ("fit {f} -o {f}/out.lkv --kind forward --radius 2", "takes no box"),
        ("fit {f} -o {f}/out.lkv --kind unbounded --recipe svox2", "is for bounded scenes"),
        ("fit {f} -o {f}/out.lkv --downscale 0", "--downscale"),
        ("fit {f} -o {f}/out.lkv --test-every -1", "--test-every"),
        ("fit {f} -o {f}/out.lkv --save-cameras {f}/transforms_train.json", "exists; remove it"),
        ("fit {f} -o {f}/out.lkv --save-cameras {f}/cameras.txt", "must name a .json file"),
        ("fit {f} -o {f}/out.lkv --save-cameras {f}/absent/cameras.json", "does not exist"),
        ("fit {f} -o {f}/out.lkv --device tpu", "device must be"),
        ("render {f}/absent.lkv -o {f}/out", "absent.lkv: no such file"),
        ("render {f}/train/0000.png -o {f}/out", "0000.png: it is not"),
        ("render {f}/block.lkv", "pass -o"),
        ("render {f}/block.lkv -o {f}/block.lkv", "not a folder"),
        ("render {f}/block.lkv -o {f}/out.avi", ".mp4, .webm, .gif"),
        ("render {f}/block.lkv -o {f}/absent/out.gif", "does not exist"),
        ("render {f}/block.lkv -o {f}/out.gif --fps 0", "fps must be"),
        ("render {f}/block.lkv -o {f}/out --fps 10", "--fps is for a video"),
        ("render {f}/block.lkv -o {f}/out --size 800", "--size must be"),
        ("render {f}/block.lkv -o {f}/out --frames 0", "--frames"),
        ("render {f}/block.lkv -o {f}/out --elevation 90", "--elevation must be"),
        ("render {f}/block.lkv -o {f}/test --scene {f}", "holds the scene's images"),
        ("render {f}/block.lkv -o {f}/out --arc 40", "--arc is for a fitted unbounded scene"),
        ("render {f}/block.lkv -o {f}/out --arc 0", "--arc"),
        ("render {f}/block.lkv -o {f}/out --downscale 2", "needs --scene"),
        ("render {f}/block.lkv -o {f}/out --test-every 2", "needs --scene"),
        ("render {f}/block.lkv -o {f}/out --show normals", "--show"),
        ("render {f}/block.lkv --scene {f} --show depth", "--show depth needs -o"),
        ("render {f}/block.lkv --scene {f} --arc 40", "--arc"),
        ("render {f}/block.lkv --scene {f} --up y", "--up"),
        ("render {f}/block.lkv --scene {f} --elevation 0", "--elevation"),
        ("render {f}/block.lkv --scene {f} --size 8x8", "cannot be scored"),
    ],
)
def test_bad_input_ends_with_one_line(refuses, words, cause):
    refuses(words, cause)


def test_bad_poses_are_named(refuses, folder):
    file = folder / "transforms_train.json"
    document = json.loads(file.read_text())
    file.write_text(json.dumps(document | {"frames": document["frames"][:1]}))
    refuses("fit {f} -o {f}/out.lkv", "too few images")
    document["frames"][3]["transform_matrix"][0][3] = float("nan")
    file.write_text(json.dumps(document))
    refuses("fit {f} -o {f}/out.lkv", "frame 3 ('train/0003'): camera_to_world must be finite")


def test_a_resolution_too_big_for_the_machine_is_named(refuses, monkeypatch):
    sysconf = os.sysconf
    monkeypatch.setattr(
        os, "sysconf", lambda name: 2**15 if name == "SC_PHYS_PAGES" else sysconf(name)
    )
    refuses("fit {f} -o {f}/out.lkv --resolution 1290 --device cpu", "lower the resolution")


def test_a_missing_pyav_is_named(refuses, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    refuses("render {f}/block.lkv -o {f}/out.mp4", "pip install 'lightkiln[video]'")


def test_views_of_mixed_sizes_are_scored_but_make_no_video(succeeds, refuses, folder):
    Image.new("RGB", (20, 30)).save(folder / "test/0002.png")
    assert len(succeeds("render", folder / "block.lkv", "--scene", folder)) == 6
    refuses("render {f}/block.lkv --scene {f} -o {f}/out.gif", "pass --size")


def test_a_forward_facing_grid_has_no_orbit(refuses, folder):
    block(ndc=(2, 2)).save(folder / "wall.lkv")
    refuses("render {f}/wall.lkv -o {f}/out", "forward-facing")


@pytest.mark.parametrize(
    ("kind", "words"), [("forward", "a forward-facing"), ("unbounded", "an unbounded")]
)
def test_a_capture_is_recognised_and_needs_a_lkv(command, refuses, photos, device, kind, words):
    path = photos(capture(kind))
    refuses("fit {f}/photos -o {f}/out.NPZ", f".npz cannot hold {words} fit; write a .lkv")
    result = command("fit", path, "-o", path / "out.lkv", *BRIEF, "--device", device, "--json")
    assert f"as {words} scene" in result.stderr.splitlines()[0]
    assert json.loads(result.stdout)["kind"] == kind
    grid = voxels.load(path / "out.lkv", device)
    assert bool(grid.background) != bool(grid.options.ndc_frame) == (kind == "forward")


def test_the_options_for_photos_reach_the_library(succeeds, photos, device):
    path, views = photos(capture("forward")), ("--downscale", 2, "--test-every", 4)
    file, common = path / "out.lkv", ("--device", device, "--json")
    options = ("--kind", "unbounded", "--precision", 0)
    summary = succeeds("fit", path, "-o", file, *BRIEF, *views, *options, *common)
    assert (summary["kind"], summary["test_views"]) == ("unbounded", 6)
    scene = load_scene(path, downscale=2, test_every=4)
    assert_same_grid(voxels.load(file, device), voxels.fit(scene, 8, 8, device, kind="unbounded"))

    drawn = succeeds("render", file, "--scene", path, "-o", path / "frames", *views, *common)
    assert drawn["views"] == list(scene.test.names)
    assert drawn["psnr"] == pytest.approx(summary["psnr"])
    assert np.asarray(Image.open(drawn["files"][0])).shape == (15, 20, 3)


@pytest.mark.parametrize("flag", [None, "--refine-poses", "--refine-exposure"])
def test_saved_cameras_read_back_as_the_fit_left_them(succeeds, photos, device, flag):
    path, flags = photos(capture("forward")), [flag] if flag else []
    file, options = (
        path / "out.lkv",
        ("--downscale", 2, "--test-every", 5, "--precision", 0, *flags),
    )
    saving = ("--save-cameras", path / "refined.json")
    succeeds("fit", path, "-o", file, *SHORT, *options, *saving, "--device", device)
    given = load_scene(path, downscale=2, test_every=5)
    refining = {each[2:].replace("-", "_"): True for each in flags}
    grid = voxels.fit(given, 16, 24, device, **refining)
    np.testing.assert_array_equal(voxels.load(file, device).sh.numpy(), grid.sh.numpy())

    saved = load_scene(path / "refined.json", downscale=2)
    assert saved.is_test == given.is_test
    np.testing.assert_array_equal(saved.images, given.images)
    expected = (*(grid.calibration or given.train).cameras, *given.test.cameras)
    for found, camera in zip(saved.train.cameras + saved.test.cameras, expected, strict=True):
        assert found.packed == pytest.approx(camera.packed, abs=1e-9)
    assert (degrees_between(saved.cameras, given.cameras).max() > 1e-3) == (
        flag == "--refine-poses"
    )


def test_saved_cameras_do_not_overwrite_a_file_of_points(refuses, folder):
    scene = load_scene(folder)
    scene.points = Points(np.zeros((1, 3)), np.zeros((1, 3), np.uint8))
    save_cameras(scene, folder / "given.json")
    (folder / "refined_points.ply").write_text("another cloud")
    fit = "fit {f}/given.json -o {f}/out.lkv --resolution 8 --steps 8"
    refuses(fit + " --save-cameras {f}/refined.json", "refined_points.ply")


def test_masked_pixels_are_not_scored(succeeds, photos, device):
    scene = with_blots(capture("forward"))
    path, common = photos(scene), ("--device", device, "--json")
    summary = succeeds("fit", path, "-o", file := path / "out.lkv", *SHORT, *common)
    drawn = succeeds("render", file, "--scene", path, *common)
    colors = voxels.load(file, device).render(scene.test.cameras).color.numpy().clip(0, 1)
    errors = np.square(colors - np.array(scene.test.images)[..., :3] / 255)
    expected = [
        psnr(each[mask].mean()) for each, mask in zip(errors, scene.test.masks, strict=True)
    ]
    assert drawn["psnr_by_file"] == pytest.approx(expected, abs=0.01)
    assert summary["psnr"] == pytest.approx(np.mean(expected), abs=0.01)
    assert summary["psnr"] > psnr(errors.mean()) + 1


@cache
def fitted_askew(kind, device):
    """In a world whose axes say nothing of which way is up."""
    scene = in_other_units(capture(kind), 30, (500, -200, 90), TURN)
    return voxels.fit(scene, 32 if kind == "forward" else 16, 60, device)


def likeness(frame, images):
    """The best correlation of the frame with any of the images."""
    values = np.array([frame, *(image[..., :3] for image in images)], float)
    values -= values.mean(axis=(1, 2), keepdims=True)
    return np.corrcoef(values.reshape(len(values), -1))[0, 1:].max()


@pytest.mark.parametrize(("kind", "size"), [("forward", "40x30"), ("unbounded", "32x24")])
def test_a_capture_is_filmed_upright_without_its_scene(orbit_of, device, kind, size):
    frames = orbit_of(fitted_askew(kind, device), "--frames", 4, "--size", size)
    images = capture(kind).images
    for frame in frames:
        assert likeness(frame, images) > max(0.35, likeness(frame[::-1, ::-1], images))
    assert abs(frames[0] - frames[2]).mean() > 1


def test_an_arc_swings_to_either_side_of_where_an_orbit_starts(orbit_of, device):
    grid, size = fitted_askew("unbounded", device), ("--size", "16x12")
    orbit = orbit_of(grid, "--frames", 8, "--elevation", 0, *size)
    swing = orbit_of(grid, "--frames", 4, "--arc", 90, *size)
    assert abs(swing - orbit[[0, 1, 0, 7]]).max() <= 1
    assert abs(swing[1] - swing[3]).mean() > 3


@pytest.mark.parametrize("option", ["--up z", "--elevation 10", "--arc 30"])
def test_a_forward_facing_fit_takes_no_options_of_orbits(refuses, folder, option):
    fitted_askew("forward", "cpu").save(folder / "wall.lkv")
    refuses("render {f}/wall.lkv -o {f}/out " + option, "this grid faces forward")


def test_depth_is_grey_and_brighter_when_nearer_on_one_scale(succeeds, folder, device):
    render = ("render", folder / "block.lkv", "--scene", folder, "--device", device, "--json")
    drawn = succeeds(*render, "--show", "depth", "-o", folder / "depths")
    assert drawn["psnr"] == succeeds(*render)["psnr"]
    frames = np.array([Image.open(name) for name in drawn["files"]], int)
    assert (frames == frames[..., :1]).all()
    seen = block().render(balls().test.cameras)
    assert not frames[seen.alpha == 0].any()
    products = (frames[..., 0] * seen.depth)[(seen.alpha > 0.999) & (frames[..., 0] < 255)]
    assert len(products) > 100
    assert products == pytest.approx(np.median(products), rel=0.02)
    assert 200 < frames[0].max() < 255
