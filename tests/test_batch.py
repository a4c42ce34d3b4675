"""`lightkiln textures|voxels|spheres batch`, as a user runs them."""

import json
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

import pytest

import jobs
import lightkiln as lk
from lightkiln import cli
from lightkiln.batch.slots import slots_for
from texture_images import noise, write
from voxel_scene import balls, write_scene

TEXTURES = "-m", "lightkiln", "textures", "batch", "--steps=20", "--json"
ON_CPU = *TEXTURES, "--device=cpu"
MISHAPS = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("mishaps")), *sys.path])}


def materials(folder, *names):
    for seed, name in enumerate(names):
        write(folder / name, {"color.png": noise(3, size=(16, 16), seed=seed)})
    return [folder / name for name in names]


def names(job):
    """Of the items that were done, were skipped and failed."""
    summary = json.loads(job.stdout)
    return tuple([Path(entry["item"]).name for entry in summary[key]] for key in summary)


def outputs(folder):
    """With what tells a file from a later one of its name."""
    files = sorted(folder.glob("[!.]*"))
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


def test_bad_items_stop_nothing_else_and_a_second_run_does_only_those(tmp_path):
    items, out = materials(tmp_path, "broken", "crashes", "-old {brick} wall"), tmp_path / "out"
    (tmp_path / "broken/color.png").write_bytes(b"not an image")
    job = jobs.alone(*ON_CPU, *items, "-o", out, **MISHAPS)
    assert (job.returncode, job.stderr.splitlines()[-1]) == (1, "error: 2 of 3 items failed")
    assert names(job) == (["-old {brick} wall"], [], ["broken", "crashes"])
    (done,), _, (broken, crashed) = json.loads(job.stdout).values()
    assert done["files"] == [done["result"]["file"]] == [str(out / "-old {brick} wall.lkt")]
    assert "color.png" in broken["error"]
    assert crashed["error"] == "its process died: Killed"

    before = outputs(out)
    stray = shutil.copy(done["files"][0], tmp_path / "crashes.lkt")
    job = jobs.alone(*ON_CPU, *items[1:], stray, out, "-o", out)
    assert (job.returncode, names(job)) == (0, (["crashes"], ["-old {brick} wall"], []))
    assert json.loads(job.stdout)["skipped"] == [done]
    assert before.items() < outputs(out).items()


def test_options_reach_each_item_and_other_options_need_overwrite(tmp_path):
    (item,), out = materials(tmp_path, "wall"), tmp_path / "out"
    options = "--mips", "--bits=3", "--loss-weight=color.r=2", "--loss-weight=color.g=3"
    assert jobs.alone(*ON_CPU, item, "-o", out).returncode == 0
    before = outputs(out)
    job = jobs.alone(*ON_CPU, item, "-o", out, *options)
    assert (job.returncode, job.stderr.count("\n"), outputs(out)) == (1, 1, before)
    assert "--bits unset (now 3.0)" in job.stderr
    assert names(jobs.alone(*ON_CPU, item, "-o", out, *options, "--overwrite"))[0] == ["wall"]
    assert names(jobs.alone(*ON_CPU, item, "-o", out, *options, "--overwrite"))[1] == ["wall"]
    single = [word.replace("batch", "compress") for word in ON_CPU]
    assert jobs.alone(*single, item, "-o", tmp_path / "wall.lkt", *options).returncode == 0
    assert (out / "wall.lkt").read_bytes() == (tmp_path / "wall.lkt").read_bytes()


def test_features_may_ask_for_narrow_latents(tmp_path):
    (item,), out = materials(tmp_path, "wall"), tmp_path / "out"
    job = jobs.alone(*ON_CPU, item, "-o", out, "--features=14,12,2")
    assert job.returncode == 0, job.stderr
    assert lk.textures.load(out / "wall.lkt", "cpu").model.layout.features == ((14, 12, 2),)


def test_no_file_is_replaced_or_taken_for_another_items(tmp_path):
    items = materials(tmp_path, "a/twin", "b/twin", "mine", "busy", "a/wall", "b/wall")
    out, tiles = tmp_path / "out", tmp_path / "tiles"
    write(tiles, {f"color.{tile}.png": noise(3, size=(16, 16)) for tile in (1001, 1002)})
    assert jobs.alone(*ON_CPU, items.pop(), "-o", out).returncode == 0
    (out / "mine.lkt").write_text("made otherwise")
    (out / "tiles.1002.lkt").write_text("made otherwise")
    before = outputs(out)
    with slots_for([tmp_path / "busy"], out, ".lkt", {}, False)[0].claimed():
        job = jobs.alone(*ON_CPU, *items, tiles, "-o", out)
    assert (names(job)[:2], outputs(out)) == (([], ["mine"]), before)
    causes = "would share", "would share", "another job", "was made from", "tiles.1002.lkt exists"
    for entry, cause in zip(json.loads(job.stdout)["failed"], causes, strict=True):
        assert cause in entry["error"]


def test_an_item_of_several_files_is_finished_only_with_all(tmp_path):
    out, tiles = tmp_path / "out", tmp_path / "tiles"
    write(tiles, {f"color.{tile}.png": noise(3, size=(16, 16)) for tile in (1001, 1002)})
    assert names(jobs.alone(*ON_CPU, tiles, "-o", out))[0] == ["tiles"]
    assert names(jobs.alone(*ON_CPU, tiles, "-o", out))[1] == ["tiles"]
    (out / "tiles.1002.lkt").unlink()
    assert names(jobs.alone(*ON_CPU, tiles, "-o", out))[0] == ["tiles"]
    assert list(outputs(out)) == ["tiles.1001.lkt", "tiles.1002.lkt"]


def test_bad_commands_end_with_their_cause(tmp_path):
    (item,), out = materials(tmp_path / "library", "wall"), tmp_path / "out"
    for arguments, message in (
        ((item, "-o", item / "color.png"), "it is not a folder"),
        ((item, "-o", out, "--device=gpu"), "device must be"),
        ((out, "-o", out), "there is nothing to do"),
        ((item.parent, "-o", out, "--device=cpu"), f"if that is a library, pass {item.parent}/*"),
    ):
        job = jobs.alone(*TEXTURES, *arguments)
        assert job.returncode == 1
        assert message in job.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("textures --bits=99", "--bits must be from"),
        ("textures --bits=3 --psnr=30", "only one of"),
        ("textures --psnr=good", "--psnr must be a number"),
        ("textures --psnr=900", "--psnr must be from"),
        ("textures --psnr=bc7 --cell=2", "takes no --cell"),
        ("textures --features=3,3", "two even numbers"),
        ("textures --cell=3", "cell must be 2 or 4"),
        ("textures --loss-weight=color=-1", "--loss-weight must be"),
        ("textures --steps=0", "--steps must be"),
        ("spheres --background=red", "--background must be"),
        ("spheres --max-spheres=0", "--max-spheres must be"),
        ("spheres --start=absent.lks", "absent.lks: no such file"),
        ("spheres --test-every=1", "test_every must be"),
        ("voxels --radius=1,2", "--radius must be"),
        ("voxels --seed=-1", "--seed must be"),
        ("voxels --format=npz --precision=0.1", "--precision is for a .lkv"),
        ("voxels --recipe=svox2 --kind=forward", "for bounded scenes"),
    ],
)
def test_a_bad_option_fails_once_before_any_item(tmp_path, monkeypatch, capfd, command, cause):
    family, *options = command.split()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys, "argv", ["lightkiln", family, "batch", "a", "b", "-o", "out", *options]
    )
    with warnings.catch_warnings(), pytest.raises(SystemExit, match="1"):
        cli.main()
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_a_single_voxel_fit_that_is_told_to_end_saves_a_checkpoint(tmp_path):
    """Even as a background job, which ignores Ctrl-C."""
    program = (
        "import signal; from lightkiln import cli, voxels; Run = voxels.training.Run;"
        "signal.signal(signal.SIGINT, signal.SIG_IGN); train = Run.train_round;"
        "Run.train_round = lambda run: signal.raise_signal(signal.SIGTERM) or train(run);"
        "cli.main()"
    )
    write_scene(balls(), tmp_path / "balls")
    options = "-o", tmp_path / "balls.lkv", "--device=cpu", "--resolution=12", "--steps=60"
    job = jobs.alone("-c", program, "voxels", "fit", tmp_path / "balls", *options)
    assert job.returncode == 128 + signal.SIGINT
    assert job.stderr.endswith("repeat the command with --resume\n")
    assert lk.voxels.checkpoint.read(tmp_path / "balls.lkv.checkpoint").position.step > 0


def test_one_process_needs_no_pytorch(tmp_path):
    program = (
        "from importlib.machinery import PathFinder; find = PathFinder.find_spec;"
        "PathFinder.find_spec = lambda name, *rest: None if name == 'torch' else find(name, *rest);"
        "from lightkiln.cli import main; main()"
    )
    write_scene(balls(), tmp_path / "balls")
    command = "-c", program, "spheres", "batch", tmp_path / "balls", "-o", tmp_path, "--device=cpu"
    job = jobs.alone(*command, "--steps=10", "--format=PLY")
    assert job.stdout.endswith("balls.ply\n1 done, 0 skipped, 0 failed\n"), job.stderr
    assert len(lk.spheres.load(tmp_path / "balls.ply").radii) > 0
    job = jobs.alone(*command, RANK=0, WORLD_SIZE=2)
    assert (job.returncode, job.stderr.count("\n")) == (1, 1)
    assert "lightkiln[torch]" in job.stderr


def test_a_voxel_fit_that_is_told_to_end_goes_on_where_it_was(tmp_path):
    write_scene(balls(), tmp_path / "preempted")
    shutil.copytree(tmp_path / "preempted", tmp_path / "unbroken")
    items, out = (tmp_path / "preempted", tmp_path / "unbroken"), tmp_path / "out"
    command = "-m", "lightkiln", "voxels", "batch", *items, "-o", out, "--device=cpu", "--json"
    command += "--resolution=12", "--steps=60"
    job = jobs.alone(*command, **MISHAPS)
    assert (job.returncode, outputs(out)) == (128 + signal.SIGINT, {})
    assert job.stderr.endswith("interrupted: repeat the command to go on\n")
    assert len(list(out.rglob("*.checkpoint"))) == 1

    job = jobs.alone(*command, "--seed=1")
    assert (job.returncode, job.stderr.count("\n"), outputs(out)) == (1, 1, {})
    assert "--seed unset (now 1)" in job.stderr

    job = jobs.alone(*command)
    assert names(job)[0] == ["preempted", "unbroken"]
    assert [f"{item.name}: fitting 20 views" in job.stderr for item in items] == [False, True]
    assert (out / "preempted.lkv").read_bytes() == (out / "unbroken.lkv").read_bytes()
    assert not list(out.rglob("*.checkpoint"))


def test_two_ranks_share_a_library_under_torchrun(torch, device, tmp_path):
    items, out = materials(tmp_path, "a", "broken", "c", "d"), tmp_path / "out"
    (tmp_path / "broken/color.png").unlink()
    job = jobs.torchrun(*TEXTURES, *items, "-o", out, f"--device={device}")
    assert job.returncode != 0
    assert "error: 1 of 4 items failed" in job.stderr
    assert names(job) == (["a", "c", "d"], [], ["broken"])
    gpus = max(1, len(lk.backends().gpus))
    for entry, rank in zip(json.loads(job.stdout)["done"], (0, 0, 1), strict=True):
        assert entry["result"]["device"] == ("cpu" if device == "cpu" else f"cuda:{rank % gpus}")
        assert job.stderr.count(f"{entry['item']} on ") == 1
        assert f"rank {rank}: {entry['item']} done" in job.stderr
        assert lk.textures.load(entry["files"][0], "cpu").decode().shape == (16, 16, 3)


def test_a_killed_rank_leaves_no_process_or_half_file_and_the_job_resumes(torch, tmp_path):
    items, out = materials(tmp_path, "a", "b", "c", "kills", "e", "f"), tmp_path / "out"
    survivor, victim = jobs.by_hand(2, *ON_CPU, *items, "-o", out, **MISHAPS)
    assert jobs.ends(int((tmp_path / "kills/.pid").read_text()))
    assert (survivor.returncode, victim.returncode) == (1, -signal.SIGKILL)
    assert survivor.stderr.splitlines()[-1].startswith("error: rank 0 lost touch with another")
    before = outputs(out)
    assert list(before) == ["a.lkt", "b.lkt", "c.lkt", "e.lkt"]

    first, second = jobs.by_hand(2, *ON_CPU, *items, "-o", out)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, "")
    assert names(first) == (["kills", "f"], ["a", "b", "c", "e"], [])
    assert f"rank 1: {items[5]} done" in second.stderr  # what was left is dealt anew
    assert before.items() < outputs(out).items()
    assert lk.textures.load(out / "kills.lkt", "cpu").decode().shape == (16, 16, 3)
