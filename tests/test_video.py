import sys
from pathlib import Path

import numpy as np
import pytest

from lightkiln.video import write_video

COLORS = [(200, 30, 40), (20, 180, 60), (50, 60, 220), (255, 255, 255)]


@pytest.fixture(params=[".mp4", ".WEBM", ".gif"])
def path(request, tmp_path):
    if request.param != ".gif":
        pytest.importorskip("av")
    return tmp_path / f"orbit{request.param}"


def frames(height=16, width=24):
    for color in COLORS:
        yield np.broadcast_to(np.uint8(color), (height, width, 3))


def untouchable():
    pytest.fail("a frame was asked for")
    yield


@pytest.mark.parametrize("size", [(16, 24), (17, 23), (1, 1)])
@pytest.mark.parametrize("fps", [25, 12.5])
def test_frames_play_back_in_order_and_on_time(path, size, fps):
    av = pytest.importorskip("av")
    write_video(path, frames(*size), fps)
    with av.open(path) as movie:
        decoded = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in movie.decode()]
    shape = size if path.suffix == ".gif" else tuple(side + side % 2 for side in size)
    for index, ((time, pixels), color) in enumerate(zip(decoded, COLORS, strict=True)):
        assert time == pytest.approx(index / fps)
        assert pixels.shape == (*shape, 3)
        assert abs(pixels - np.array(color)).max() <= 5  # the wrong colour matrix gives over 15


def test_a_folder_may_have_a_colon(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    Path("take:1").mkdir()
    write_video(Path("take:1", path.name), frames(), 30)
    assert Path("take:1", path.name).stat().st_size


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([], "no frames"),
        ([np.zeros((4, 4, 3))], "frame 0 .*uint8.*float64"),
        ([np.zeros((4, 4, 4), np.uint8)], r"frame 0 .*\[4, 4, 4\]"),
        ([*frames(), *frames(8, 8)], r"frame 4 must be \[16, 24, 3\]"),
    ],
)
def test_bad_frames_keep_the_old_file(path, bad, cause):
    path.write_text("old")
    with pytest.raises(ValueError, match=cause):
        write_video(path, bad, 30)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_a_full_disk_leaves_nothing(path, python):
    pytest.importorskip("resource")
    script = """if True:
        import resource, sys, numpy as np
        from lightkiln.video import write_video
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
        write_video(sys.argv[1], np.random.default_rng(0).integers(0, 256, (9, 64, 64, 3), "u1"), 9)
    """
    assert "OSError: cannot write" in python("-B", "-c", script, path).stderr
    assert not list(path.parent.iterdir())


def test_an_interrupted_render_leaves_nothing(path):
    def interrupted():
        yield from frames()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_video(path, interrupted(), 30)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("name", "fps", "error", "cause"),
    [
        ("orbit.avi", 30, ValueError, r"\.mp4, \.webm, \.gif"),
        ("orbit.mp4", 0, ValueError, "fps"),
        ("orbit.gif", 60, ValueError, "fps"),
        ("absent/orbit.gif", 30, FileNotFoundError, "absent"),
        ("orbit.mp4", 30, ModuleNotFoundError, r"lightkiln\[video\]"),
    ],
)
def test_mistakes_show_before_any_frame_is_drawn(name, fps, error, cause, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(error, match=cause):
        write_video(tmp_path / name, untouchable(), fps)
    assert not list(tmp_path.iterdir())
