"""`lightkiln demo`, mostly at a tiny scale."""

import base64
import io
import json
import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import lightkiln as lk
from lightkiln.cli import main
from lightkiln.demo import folder, modelling, scales
from lightkiln.demo.page import duration
from lightkiln.demo.story import tell
from lightkiln.devices import CPU

NAMES = ["index.html", "kiln.lks", "kiln.lkv", "tiles.lkt"]
MODELS = {name: name.encode() for name in NAMES[1:]}
TINY = scales.ON_CPU._replace(
    texels=32,
    texture_steps=150,
    spacing=0.03,
    views=20,
    view_side=48,
    voxel_recipe=scales.hasty_recipe(40, 300),
    frames=24,
    render_size=(48, 27),
    output_size=(96, 54),
)


@pytest.fixture
def demo(monkeypatch, capsys):
    """Runs the command at the tiny scale, and gives its status, stdout and stderr."""
    monkeypatch.setattr(scales, "ON_CPU", TINY)
    monkeypatch.setattr(scales, "ON_GPU", TINY)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lightkiln", "demo", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def refused(demo, tmp_path):
    """Runs a command that must fail before its first step and change nothing; gives its line."""

    def run(*arguments):
        before = contents(tmp_path)
        status, printed, errors = demo(*arguments)
        assert (status, printed) == (1, "")
        assert re.fullmatch("error: .*\n", errors)
        assert contents(tmp_path) == before
        return errors

    return run


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def picture(address):
    jpeg = base64.b64decode(address.removeprefix("data:image/jpeg;base64,"), validate=True)
    return np.asarray(Image.open(io.BytesIO(jpeg))) / 255


def film_of(page):
    return json.loads(re.search("const frames = (.*);\n", page)[1])


def test_a_tiny_story(demo, tmp_path, device):
    output = tmp_path / "new" / "<b> & [red]"
    status, printed, errors = demo("-o", output, "--device", device, "--json")
    assert status == 0, errors
    summary, page = json.loads(printed), (output / "index.html").read_text("utf-8")
    assert sorted(path.name for path in output.iterdir()) == NAMES
    assert summary["device"].startswith(device)

    # A CPU reaches 40.7 and 25.4 dB, and a lead of 1.7.
    assert summary["textures"]["psnr"] > 37
    assert summary["voxels"]["psnr"] > 22
    assert summary["upscaler"]["psnr"] > summary["upscaler"]["bilinear_psnr"] + 0.5
    assert 58 < summary["pixels"]["rgba8"]["psnr"] < 62  # rounding to 8 bits leaves 58.9 dB
    for family in ("textures", "voxels", "upscaler"):
        assert f"{summary[family]['psnr']:.1f} dB" in page

    calls = {each["step"]: each["calls"] for each in summary["timings"]}
    assert calls["render a view"] == TINY.views
    assert calls["upscale it"] == calls["pack it as rgba8"] >= TINY.frames
    assert len({each["family"] for each in summary["timings"]}) == 5
    for each in summary["timings"]:
        assert f"{each['step']}<td>{each['calls']}<td>{duration(each['median_seconds'])}" in page

    assert sorted(re.findall('href="(?!data:)(.*?)"', page)) == NAMES[1:]
    stills = [picture(address) for address in re.findall('src="(.*?)"', page)]
    assert len(stills) > 20
    assert all(still.std(axis=(0, 1)).max() > 0.02 for still in stills)
    film = film_of(page)
    assert len({large for _, large in film}) == TINY.frames
    assert [picture(address).shape for address in film[0]] == [(27, 48, 3), (54, 96, 3)]

    # The three files hold one scene: the grid looks like the cloud from a new place.
    assert lk.textures.load(output / "tiles.lkt", device).levels > 1
    cloud, grid = lk.spheres.load(output / "kiln.lks"), lk.voxels.load(output / "kiln.lkv", device)
    camera = lk.Camera.look_at((3, 1, 1.5), (0, 0, 0.5), size=(48, 48))
    drawn = next(lk.spheres.draw(cloud, [camera], device))
    error = abs(grid.render(camera).color.numpy() - drawn).mean()
    assert error < 0.3 * abs(drawn - cloud.background).mean()


@pytest.mark.cuda
def test_the_whole_story_on_a_gpu(python, tmp_path):
    result = python("-m", "lightkiln", "demo", "-o", tmp_path, "--json")
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert summary["upscaler"]["output_size"] == list(scales.ON_GPU.output_size)
    assert summary["textures"]["psnr"] > 36
    assert summary["voxels"]["psnr"] > 27
    assert summary["upscaler"]["psnr"] > summary["upscaler"]["bilinear_psnr"]


def test_a_second_run_replaces_the_first_and_imports_no_extras(python, tmp_path):
    folder.publish(tmp_path, "an earlier page", MODELS)
    (tmp_path / "notes.txt").write_text("mine")
    script = f"""
import sys
from lightkiln.cli import main
from lightkiln.demo import scales
scales.ON_CPU = scales.ON_CPU._replace(
    texels=16, texture_steps=30, spacing=0.06, views=10, view_side=24, frames=4,
    voxel_recipe=scales.hasty_recipe(20, 60), render_size=(32, 18), output_size=(64, 36)
)
sys.argv[1:] = ["demo", "--device", "cpu", "-o", {str(tmp_path)!r}]
try:
    main()
finally:
    assert not sys.modules.keys() & {{"torch", "matplotlib", "av", "PIL", "skimage", "viser"}}
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith(f"Open {tmp_path / 'index.html'}\n")
    assert "<h1>" in (tmp_path / "index.html").read_text("utf-8")
    assert all((tmp_path / name).read_bytes() != old for name, old in MODELS.items())
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("output", ["file", "file/below"])
def test_a_file_is_no_folder(refused, tmp_path, output):
    (tmp_path / "file").write_text("mine")
    assert f"cannot make the folder {tmp_path / output}" in refused("-o", tmp_path / output)


def test_a_folder_in_place_of_a_file_is_refused(refused, tmp_path):
    (tmp_path / "kiln.lkv").mkdir()
    assert "kiln.lkv: it is a folder" in refused("-o", tmp_path)


def test_a_bad_device_makes_no_folder(refused, tmp_path):
    assert "device must be" in refused("-o", tmp_path / "new", "--device", "abacus")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("after_a_run", [False, True])
def test_a_file_that_the_user_made_or_changed_is_kept(refused, tmp_path, name, after_a_run):
    if after_a_run:
        folder.publish(tmp_path, "an earlier page", MODELS)
    with (tmp_path / name).open("a") as file:
        file.write("mine")
    assert f"{tmp_path / name} exists" in refused("-o", tmp_path)


def test_a_link_is_kept(refused, tmp_path):
    (tmp_path / "kiln.lks").symlink_to("elsewhere")
    assert "kiln.lks exists" in refused("-o", tmp_path)


def test_a_file_that_appears_during_the_run_is_kept(tmp_path):
    folder.claim(tmp_path)
    (tmp_path / "kiln.lkv").write_text("mine")
    with pytest.raises(FileExistsError):
        folder.publish(tmp_path, "a page", MODELS)
    assert contents(tmp_path) == {tmp_path / "kiln.lkv": b"mine"}


def test_ctrl_c_leaves_the_earlier_run(tmp_path, monkeypatch, ctrl_c):
    folder.publish(tmp_path, "an earlier page", MODELS)
    before = contents(tmp_path)
    # Two models are saved by then.
    monkeypatch.setattr(modelling, "photograph", lambda *_: ctrl_c())
    with pytest.raises(KeyboardInterrupt):
        tell(tmp_path, CPU, TINY._replace(texture_steps=20), print)
    assert contents(tmp_path) == before


def test_a_browser_shows_the_pictures_and_steps_through_the_film(tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    if not shutil.which("chromedriver"):
        pytest.skip("no chromedriver")
    hurried = TINY._replace(texture_steps=20, voxel_recipe=scales.hasty_recipe(20, 60), frames=4)
    tell(tmp_path, CPU, hurried, print)
    file, options = tmp_path / "index.html", webdriver.ChromeOptions()
    for argument in ("--headless=new", "--no-sandbox", "--disable-background-networking"):
        options.add_argument(argument)
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as browser:
        browser.get(file.as_uri())
        assert browser.find_element("id", "play").text == "Pause"
        browser.find_element("id", "seek").send_keys(webdriver.Keys.HOME, webdriver.Keys.END)
        assert browser.find_element("id", "play").text == "Play"
        shown = [browser.find_element("id", x).get_attribute("src") for x in ("small", "large")]
        assert shown == film_of(file.read_text("utf-8"))[-1]
        browser.execute_script("return Promise.all([...document.images].map(x => x.decode()))")
        assert browser.get_log("browser") == []
