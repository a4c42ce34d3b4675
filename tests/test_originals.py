"""`compare --originals` and `bench --originals`, with the real ones where they are installed."""

import json

import pytest

from lightkiln import testing
from lightkiln.bench import originals
from lightkiln.bench.originals import installed

# Our own class under Pulsar's name, with a fault if FAULT is set.
STAND_IN = """
import os
from lightkiln.torch import pulsar

class Renderer(pulsar.Renderer):
    def forward(self, centers, colors, *arguments, **keywords):
        colors = colors * float(os.environ.get("FAULT", 1))
        return super().forward(centers, colors, *arguments, **keywords)
"""


@pytest.fixture
def command(python, device):
    def run(*arguments, **environment):
        options = ("--originals", "--json", "--device", device)
        return python("-m", "lightkiln", *arguments, *options, **environment)

    return run


@pytest.fixture
def stand_in(torch, tmp_path, monkeypatch):
    (folder := tmp_path / "pytorch3d" / "renderer" / "points").mkdir(parents=True)
    (folder / "pulsar.py").write_text(STAND_IN)
    (tmp_path / "pytorch3d" / "__init__.py").touch()
    (tmp_path / "svox2.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")


def test_nothing_to_run_is_an_error(monkeypatch):
    monkeypatch.setitem(originals._MODULES, "voxels", ("absent.grids", "svox2"))
    with pytest.raises(ModuleNotFoundError, match="no original to run: absent cannot be imported"):
        installed("voxels", "cpu")
    with pytest.raises(ValueError, match="only spheres and voxels have an original"):
        installed("pixels", "cpu")


def test_a_missing_one_is_named_and_a_difference_fails(command, stand_in):
    done = command("compare")
    assert done.returncode == 0, done.stderr
    assert "notice: svox2 cannot be imported (undefined symbol)" in done.stderr
    assert len(json.loads(done.stdout)["deviations"]) > 20

    done = command("compare", "spheres", FAULT="0.9")
    failed = {row["kernel"] for row in json.loads(done.stdout)["deviations"] if not row["passed"]}
    assert done.returncode == 1
    assert {"pulsar.Renderer", "pulsar.Renderer, gradient of colors"} <= failed


def test_both_sides_are_timed_and_must_draw_the_same(python, stand_in):
    arguments = ("-m", "lightkiln", "bench", "spheres", "--originals", "--json", "--device", "cpu")
    result = json.loads(python(*arguments).stdout)
    assert list(result["originals"]) == list(result["figures"]) != []
    assert all(result["originals"].values())
    assert "mean image is" in python(*arguments, FAULT="0.9").stderr


@pytest.mark.parametrize("family", ["spheres", "voxels"])
def test_the_real_ones_agree(torch, family):
    """Not by the `device` fixture, so that --require-cuda does not require the originals."""
    pytest.importorskip(originals._MODULES[family][0])
    device = testing.devices()[-1] if torch.cuda.is_available() else "cpu"
    [beside] = installed(family, device)
    rows = list(beside.deviations(device))
    assert len(rows) > 10
    assert [row for row in rows if not row.passed] == []
