"""The command line, as a user runs it."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from lightkiln import __version__, textures
from lightkiln.bench import FAMILIES, results, texture_speed
from lightkiln.cli import measure
from lightkiln.textures.synthetic import brick_wall


@pytest.fixture
def lightkiln(python):
    return lambda *arguments: python("-m", "lightkiln", *arguments)


@pytest.fixture
def folder(tmp_path):
    texels, folder = brick_wall(48).texels, tmp_path / "[red] wall"
    folder.mkdir()
    Image.fromarray(texels[..., :3]).save(folder / "Wall_1K_Color.png")
    Image.fromarray(texels[..., 3:6]).save(folder / "Wall_1K_NormalGL.PNG")
    Image.fromarray(texels[::2, ::2, 7]).save(folder / "Wall_1K_Roughness.png")
    return folder


def test_the_version(lightkiln):
    assert lightkiln("--version").stdout == f"lightkiln {__version__}\n"


def test_compress_then_decompress(lightkiln, folder, tmp_path, device):
    file, restored = tmp_path / "wall.lkt", tmp_path / "restored"
    options = (
        "--bits",
        4,
        "--steps",
        300,
        "--loss-weight",
        "normal=2",
        "--device",
        device,
        "--json",
    )
    result = lightkiln("textures", "compress", folder, "-o", file, *options)
    summary = json.loads(result.stdout)
    assert (summary["bytes"], summary["bits_per_texel"]) == (file.stat().st_size, 4)
    assert "Wall_1K_NormalGL.PNG" in result.stderr
    assert "notice: " in result.stderr
    assert " dB" in result.stderr

    result = lightkiln("textures", "decompress", file, "-o", restored, "--device", device)
    assert len(result.stdout.splitlines()) == 3
    with pytest.warns(UserWarning, match="Roughness"):
        source = textures.load_material(folder)
    decoded = textures.load_material(restored)
    assert decoded.channels == source.channels
    psnr = -10 * np.log10(np.mean((decoded.texels / 255 - source.texels / 255) ** 2))
    assert 30 < psnr == pytest.approx(summary["psnr"], abs=1e-3)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("textures compress {folder}/absent -o {out}", "absent: no such file"),
        ("textures compress {color} -o {folder}/absent/out.lkt", "does not exist"),
        ("textures compress {color} -o {color}", "would replace an image"),
        ("textures compress {color} -o {out} --bits 40", "bits_per_texel must be"),
        ("textures compress {color} -o {out} --steps many", "--steps"),
        ("textures compress {color} -o {out} --loss-weight color", "--loss-weight must be"),
        ("textures compress {color} -o {out} --device tpu", "device must be"),
        ("textures compress {color}", "--output"),
        ("textures compress {folder}/cut.png -o {out}", "cut.png: "),
        ("textures decompress {color} -o {out}", "Color.png: it is not a lightkiln texture"),
        ("bench teapots", "the families are textures, spheres"),
        ("bake", "bake"),
    ],
)
def test_bad_input_ends_with_one_line(lightkiln, folder, command, cause):
    places = {"folder": folder, "color": folder / "Wall_1K_Color.png", "out": folder / "out"}
    (folder / "cut.png").write_bytes(places["color"].read_bytes()[:3000])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = lightkiln(*(word.format_map(places) for word in command.split()))
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert cause in line
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_an_interrupted_run_leaves_the_old_output(folder, tmp_path, stop):
    file = tmp_path / "wall.lkt"
    file.write_bytes(b"an earlier result")
    command = [
        "textures",
        "compress",
        folder,
        "-o",
        file,
        "--steps",
        "100000000",
        "--device",
        "cpu",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "lightkiln", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # background jobs ignore it
    ) as process:
        try:
            assert b"color" in process.stdout.readline()  # training starts after this line
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(stop)
            assert b"Traceback" not in process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode != 0
    assert file.read_bytes() == b"an earlier result"
    assert sorted(tmp_path.iterdir()) == sorted([folder, file])


def test_compare_reports_every_kernel(lightkiln, device):
    result = lightkiln("compare", "--device", device, "--json")
    rows = json.loads(result.stdout)["deviations"]
    assert result.returncode == 0
    assert all(row["passed"] for row in rows)
    kernels = {row["kernel"] for row in rows}
    assert sum(kernel.startswith("textures.") for kernel in kernels) == 9
    assert "spheres.render" in kernels


@pytest.mark.parametrize(("family", "command"), [("textures", "decompress"), ("spheres", "render")])
def test_a_family_alone_lists_its_commands(lightkiln, family, command):
    result = lightkiln(family)
    assert result.returncode == 0
    assert command in result.stdout


def test_compare_and_bench_print_what_a_family_reports(monkeypatch, capsys):
    family = results.Family(
        lambda *_: iter([results.Figure("toy.run_ms", 0.5, 2.0, 0.25)]),
        lambda _: iter([results.Deviation("toy.run", "small", np.nan, 1, "largest")]),
    )
    monkeypatch.setitem(FAMILIES, "toy", family)
    measure.bench("toy", "cpu")
    assert capsys.readouterr().out.split()[-5:] == ["toy.run_ms", "0.5", "2", "4.0x", "0.25"]
    measure.bench("toy", "cpu", as_json=True)
    assert json.loads(capsys.readouterr().out) == {"device": "cpu", "figures": {"toy.run_ms": 0.5}}
    with pytest.raises(RuntimeError, match="1 of 1 comparisons failed"):
        measure.compare("toy", "cpu")
    assert "FAILED" in capsys.readouterr().out


def test_the_texture_benchmark_runs_without_data(monkeypatch, tmp_path):
    monkeypatch.setattr(texture_speed, "brick_wall", lambda _: brick_wall(24))
    figures = {figure.id: figure for figure in texture_speed.figures("cpu", tmp_path)}
    assert figures["textures.generated_db"].value > 30
    assert all(figure.original is None for figure in figures.values())
