"""`Viewer`, `lightkiln view` and `fit --view`, without a browser."""

import http.client
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import threading
import warnings
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from lightkiln import cli, voxels
from lightkiln.progress import Progress
from lightkiln.viewer import Viewer
from viewed import ball_cloud, ball_grid
from voxel_scene import balls, write_scene

FITS = {
    "voxels": ("--resolution", 8, "--steps", 8, "-o", "fit.lkv"),
    "spheres": ("--steps", 8, "-o", "fit.lks"),
}

# The command, which here also complains of any connection that it makes.
COMMAND = """
import signal, sys
from lightkiln.cli import main

sys.addaudithook(lambda event, given: event == "socket.connect" and print(given, file=sys.stderr))
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
main()
"""


@pytest.fixture
def viser():
    return pytest.importorskip("viser")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    write_scene(balls(), tmp_path / "scene")
    ball_grid().save(tmp_path / "balls.lkv")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def command(folder, monkeypatch, capfd):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lightkiln", *map(str, arguments), "--device", "cpu"])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
            cli.main()
        return subprocess.CompletedProcess(arguments, ended.value.code or 0, *capfd.readouterr())

    return run


@contextmanager
def started(*arguments, **streams):
    words = [sys.executable, "-c", COMMAND, *map(str, arguments), "--port", "0", "--device", "cpu"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_refused(result, cause):
    assert (result.returncode != 0, result.stdout) == (True, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert cause in line
    assert not viewer_threads()


def viewer_threads():
    return [thread for thread in threading.enumerate() if thread.name == "lightkiln viewer"]


def serves_a_page(url):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        connection.request("GET", "/")
        return b"<html" in connection.getresponse().read()


def listeners(url):
    """The addresses that listen on its port, as the kernel spells them."""
    tables = (table.read_text() for table in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table.splitlines())
    port = f":{urlsplit(url).port:04X}"
    return [row[1].removesuffix(port) for row in rows if row[1].endswith(port) and row[3] == "0A"]


def test_a_viewer_serves_on_loopback_alone_until_it_is_closed(viser, capfd):
    with Viewer(ball_grid(), device="cpu") as viewer:
        assert listeners(viewer.url) == ["0100007F"]
        assert serves_a_page(viewer.url)
        assert viewer.url in repr(viewer)
        assert f'<iframe src="{viewer.url}"' in viewer._repr_html_()
    viewer.close()
    viewer.wait()
    assert listeners(viewer.url) == viewer_threads() == []
    assert capfd.readouterr() == ("", "")
    with pytest.raises(ValueError, match="closed"):
        viewer.show(ball_cloud())
    with Viewer(port=urlsplit(viewer.url).port, device="cpu") as again:
        assert again.url == viewer.url


def test_no_share_link_can_be_asked_for(viser, monkeypatch):
    monkeypatch.setattr("viser._viser.ViserTunnel", lambda *_: pytest.fail("a tunnel was opened"))
    with Viewer(device="cpu") as viewer:
        assert viewer._server.request_share_url() is None


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"model": 3}, TypeError, "model must be"),
        ({"up": "w"}, ValueError, "up must be"),
        ({"scene": "lego"}, ValueError, "scene must be"),
        ({"port": 65536}, ValueError, "port"),
        ({"host": ""}, ValueError, "host must be"),
    ],
)
def test_bad_arguments_leave_nothing_running(arguments, error, cause, viser):
    with pytest.raises(error, match=cause):
        Viewer(**arguments, device="cpu")
    assert not viewer_threads()


def test_a_snapshot_that_cannot_be_copied_does_not_end_a_fit(viser, monkeypatch):
    def exhausted(*_):
        raise MemoryError("out of memory")

    monkeypatch.setattr(voxels.Grid, "to", exhausted)
    with Viewer(device="cpu") as viewer:
        with pytest.warns(UserWarning, match="the fit goes on"):
            assert voxels.fit(balls(), 8, 8, "cpu", progress=viewer.watch).density.shape[0]
        with pytest.raises(ValueError, match="only fits of voxels and spheres"):
            viewer.watch(Progress(1, 2, 30.0, 0.1, 0))


@pytest.mark.parametrize("as_json", [False, True])
def test_the_command_serves_until_ctrl_c(as_json, viser, folder):
    name = os.fsdecode(b"[red] \xff.lkv")
    (folder / "balls.lkv").rename(name)
    options = ["--json", "--scene", "scene"] if as_json else []
    with started("view", name, *options, stdout=subprocess.PIPE) as process:
        if as_json:
            told = json.loads("".join(iter(process.stdout.readline, "}\n")) + "}")
            assert (told["file"], told["device"]) == (name, "cpu")
            url = told["url"]
        else:
            url = process.stdout.readline().removeprefix("showing it at ").split()[0]
        assert listeners(url) == ["0100007F"]
        assert serves_a_page(url)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == ("", "")
        assert process.returncode == 0


def test_bad_files_end_with_one_line(viser, command, folder):
    whole = (folder / "balls.lkv").read_bytes()
    for contents, cause in (
        (b"", "empty"),
        (b"hello", "neither a grid"),
        (whole[:-20], "truncated"),
        (b"PK\x03\x04 and no more", "cannot load bad"),
        (b"ply\nformat nonsense\n", "cannot load bad"),
    ):
        (folder / "bad").write_bytes(contents)
        assert_refused(command("view", "bad", "--port", 0), cause)
    assert_refused(command("view", "absent.lkv", "--port", 0), "no such file")
    assert_refused(command("view", "scene", "--port", 0), "not a file")


@pytest.mark.parametrize(
    "words", [("view", "balls.lkv"), *((f, "fit", "scene", *FITS[f], "--view") for f in FITS)]
)
class TestBeforeAnyWork:
    def test_a_busy_port_ends_with_one_line(self, words, viser, command, folder):
        with socket.create_server(("127.0.0.1", 0)) as busy:
            port = busy.getsockname()[1]
            assert_refused(command(*words, "--port", port), f"port {port}: Address already in use")
        assert not list(folder.glob("fit*"))

    def test_a_missing_extra_is_named(self, words, command, folder, monkeypatch):
        monkeypatch.setitem(sys.modules, "viser", None)
        monkeypatch.delitem(sys.modules, "lightkiln.viewer.page", raising=False)
        monkeypatch.delattr("lightkiln.viewer.page", raising=False)
        assert_refused(command(*words, "--port", 0), "pip install 'lightkiln[viewer]'")
        assert not list(folder.glob("fit*"))


@pytest.mark.parametrize("family", FITS)
def test_a_viewed_fit_writes_the_same_file_and_clean_json(family, viser, command):
    words, output = (family, "fit", "scene", *FITS[family], "--json"), Path(FITS[family][-1])
    assert_refused(command(*words, "--port", 0), "need --view")
    plain, expected = command(*words), output.read_bytes()
    output.unlink()
    viewed = command(*words, "--view", "--port", 0)
    assert "showing the fit at http://127.0.0.1:" in viewed.stderr
    assert json.loads(viewed.stdout)["psnr"] == json.loads(plain.stdout)["psnr"]
    assert output.read_bytes() == expected


def test_ctrl_c_in_a_viewed_fit_leaves_a_checkpoint(viser, command, folder, monkeypatch, ctrl_c):
    monkeypatch.setattr(Viewer, "watch", lambda *_: ctrl_c())
    result = command("voxels", "fit", "scene", *FITS["voxels"], "--view", "--port", 0)
    assert result.returncode == 130
    assert "--resume" in result.stderr.splitlines()[-1]
    assert (folder / "fit.lkv.checkpoint").exists()
    assert not viewer_threads()


def test_in_a_terminal_a_saved_fit_stays_on_show_until_ctrl_c(viser, folder):
    ours, theirs = pty.openpty()
    words = ("voxels", "fit", "scene", *FITS["voxels"], "--view")
    with started(*words, stdin=theirs, stdout=theirs) as process:
        line = next(line for line in process.stderr if line.startswith("showing the result at "))
        assert voxels.load("fit.lkv", "cpu").density.shape[0]
        assert serves_a_page(line.split()[4])
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == ""
        assert process.wait(60) == 0
    os.close(ours)
    os.close(theirs)
