"""The viewer's page, in Chromium."""

import json
import re
import subprocess
import sys
from urllib.parse import urlsplit

import numpy as np
import pytest

from browser import Browser, eventually
from lightkiln import spheres, voxels
from lightkiln.viewer import Viewer
from lightkiln.viewer.painter import Painter
from viewed import ball_cloud, ball_grid, first_picture
from voxel_fits import assert_same_grid
from voxel_scene import balls

pytest.importorskip("viser")

SIZE = (640, 320)  # viser folds its panel away in a narrower one
ALIKE = 0.01  # a mean difference above JPEG's, and that of a frame at half size
SCRIPT = """
import sys
from lightkiln.viewer import Viewer

print(Viewer(sys.argv[1], device="cpu").url)
input()
"""


@pytest.fixture(scope="module")
def browser():
    browser = Browser(SIZE)
    yield browser
    browser.driver.quit()


@pytest.fixture
def viewer(browser):
    with Viewer(device="cpu") as viewer:
        yield viewer
        browser.leave()


def difference(browser, picture):
    return abs(browser.picture() - picture).mean()


def comes_to_show(browser, model, mode="color", **options):
    expected = first_picture(model, SIZE, mode, **options)
    assert abs(expected - expected[0, 0]).mean() > 2 * ALIKE  # a blank page would not do
    eventually(lambda: difference(browser, expected) < ALIKE)
    return expected


def test_a_grid_appears_turns_when_dragged_and_comes_back(browser, viewer):
    viewer.show(ball_grid())
    browser.open(viewer.url)
    first = comes_to_show(browser, ball_grid())
    rate = eventually(lambda: re.fullmatch(r"(.+) fps at \d+×\d+", browser.field("Frame rate")))
    assert float(rate[1]) > 0
    browser.drag((100, 250), (160, 0))
    eventually(lambda: difference(browser, first) > 2 * ALIKE)
    assert difference(browser, 1.0) > 2 * ALIKE
    browser.click("Reset view")
    comes_to_show(browser, ball_grid())


def test_the_modes_and_the_upscaler_switch(browser, viewer, monkeypatch):
    upscaled, paint = [], Painter._upscaled
    monkeypatch.setattr(Painter, "_upscaled", lambda *given: upscaled.append(1) or paint(*given))
    monkeypatch.setattr("lightkiln.viewer.pacing.SETTLING_FRAMES", 3)
    viewer.show(ball_cloud())
    browser.open(viewer.url)
    for option, mode in (("Depth", "depth"), ("Alpha", "alpha"), ("Colour", "color")):
        browser.choose("Show", option)
        comes_to_show(browser, ball_cloud(), mode)
    assert not upscaled
    browser.click("Upscaler")
    eventually(lambda: browser.field("Picture") == "at rest, upscaled")
    comes_to_show(browser, ball_cloud())
    assert len(upscaled) >= 3
    browser.click("Upscaler")
    eventually(lambda: browser.field("Picture") == "at rest")


def test_a_name_stays_text_and_the_page_keeps_to_its_server(browser, viewer, tmp_path):
    name = "<img src=x id=stray> **b** {1+1} &amp; é.lks"
    ball_cloud().save(tmp_path / name)
    viewer.show(tmp_path / name)
    browser.driver.get_log("performance")
    browser.open(viewer.url)
    comes_to_show(browser, ball_cloud())
    assert name in browser.find("//body")[0].text
    assert not browser.find("//*[@id='stray']")
    icons = {each.get_attribute("class") for each in browser.find("//button//*[name()='svg']")}
    assert "tabler-icon-adjustments" in str(icons)
    assert "share" not in str(icons)
    events = [json.loads(e["message"])["message"] for e in browser.driver.get_log("performance")]
    sent = [e["params"]["request"] for e in events if e["method"] == "Network.requestWillBeSent"]
    assert {urlsplit(each["url"]).netloc for each in sent} - {""} == {urlsplit(viewer.url).netloc}


def test_a_frame_that_fails_says_why_and_the_next_model_is_drawn(browser, viewer, monkeypatch):
    def exhausted(*_, **__):
        raise MemoryError

    monkeypatch.setattr(voxels.Grid, "render", exhausted)
    viewer.show(ball_grid())
    browser.open(viewer.url)
    eventually(lambda: browser.field("Picture") == "failed: out of memory")
    viewer.show(ball_cloud(), up="-x")
    comes_to_show(browser, ball_cloud(), up="-x")
    eventually(lambda: browser.field("Picture") == "at rest")


@pytest.mark.parametrize("family", [voxels, spheres])
def test_a_fit_shows_as_it_goes_and_ends_as_it_would_have(family, browser, viewer, monkeypatch):
    monkeypatch.setattr("lightkiln.viewer.pacing._TRAINING_BUDGET", 1e6)  # sharp on any machine
    scene, seen = balls(), []

    def fit(progress):
        sizes = {"resolution": 16, "steps": 40} if family is voxels else {"steps": 150}
        return family.fit(scene, device="cpu", progress=progress, **sizes)

    def watch(progress):
        viewer.watch(progress)
        if not seen:
            eventually(lambda: browser.field("Fit").startswith(f"{progress.step} of "))
            eventually(lambda: browser.field("Frame rate"))
            seen.append(first_picture(progress.snapshot(), SIZE, scene=scene))
            eventually(lambda: difference(browser, seen[0]) < ALIKE)

    viewer.show(None, scene=scene)
    browser.open(viewer.url)
    assert browser.field("Picture") == "waiting for a model"
    watched, plain = fit(watch), fit(None)
    assert abs(comes_to_show(browser, plain, scene=scene) - seen[0]).mean() > 2 * ALIKE
    if family is voxels:
        assert_same_grid(watched, plain)
    else:
        np.testing.assert_equal(vars(watched), vars(plain))


def test_a_script_may_end_with_its_page_open(browser, tmp_path):
    ball_cloud().save(tmp_path / "a.lks")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    words = [sys.executable, "-uc", SCRIPT, tmp_path / "a.lks"]
    with subprocess.Popen(words, text=True, **pipes) as run:
        browser.open(run.stdout.readline().strip())
        comes_to_show(browser, ball_cloud())
        assert run.communicate("\n", timeout=60) == ("", "")
        assert run.returncode == 0
    browser.leave()
