import os
import stat

import pytest

from lightkiln.files import check_writable, replacing


def test_replacing_swaps_the_file_in_only_at_the_end(tmp_path):
    path = tmp_path / "out.png"
    path.write_text("old")
    with replacing(str(path)) as temporary:
        assert (temporary.parent, temporary.suffix) == (tmp_path, ".png")
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, failure):
    path = tmp_path / "out.bin"
    path.write_text("old")
    with pytest.raises(failure), replacing(path) as temporary:
        temporary.write_text("half")
        raise failure
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_permissions_follow_the_umask_whatever_the_writer_set(tmp_path):
    previous = os.umask(0o027)
    try:
        with replacing(tmp_path / "out") as temporary:
            temporary.chmod(0o600)
    finally:
        os.umask(previous)
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o640


def test_the_longest_file_name_works(tmp_path):
    path = tmp_path / ("n" * 251 + ".png")
    with replacing(path) as temporary:
        temporary.write_text("new")
    assert path.read_text() == "new"


def test_checking_a_good_path_creates_nothing(tmp_path):
    check_writable(tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [
        ("folder", IsADirectoryError, "is a folder"),
        ("missing/out", FileNotFoundError, "does not exist"),
        ("file/out", NotADirectoryError, "is not a folder"),
        ("pipe", OSError, "not a regular file"),
    ],
)
def test_bad_destinations_are_named(tmp_path, name, error, cause):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(error, match=f"{name}: .*{cause}"):
        check_writable(tmp_path / name)
    with pytest.raises(error, match=f"{name}: .*{cause}"), replacing(tmp_path / name):
        pass


def test_a_read_only_folder_is_refused(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(os, "open", refuse)  # Mode bits do not stop root.
    with pytest.raises(PermissionError, match="not writable"):
        check_writable(tmp_path / "out")
