import ast
import base64
import io
import json
from pathlib import Path
from typing import NamedTuple

import pytest

from cards import Card, decode_png

FOLDER = Path(__file__).parents[1] / "notebooks"


class Task(NamedTuple):
    figures: int
    cards: int  # objects that show themselves with pictures
    success: tuple[str, ...]  # expressions in the notebook's variables
    on_gpu: str = "lk.backends().cuda == 'ready'"
    frameworks: tuple[str, ...] = ()
    gpu_frameworks: tuple[str, ...] = ()


# Thresholds leave a decibel or two below a CPU's results, as a GPU's training rounds otherwise.
TASKS = {
    "textures": Task(
        4,
        2,
        (
            "scores['lightkiln'][0] > scores['BC1'][0]",
            "bits['lightkiln'] < bits['BC1'] / 3",
            "result.psnr() > 32",
            "floors['trilinear'][:10].std((0, 1)).sum()"
            " < 0.7 * floors['level 0 alone'][:10].std((0, 1)).sum()",
            "noise[-1] < noise[0] / 3",
        ),
        "texture.device.startswith('cuda')",
    ),
    "spheres": Task(
        5, 3, ("0.2 < seen.mean() < 0.5", "test_psnr > 22", "0.12 < np.median(distances) < 0.185")
    ),
    "voxels": Task(
        3,
        3,
        (
            "test_psnr > 29",
            "matt_psnr < test_psnr - 2",
            "abs(saved_psnr - test_psnr) < 0.2",
            "not find_spec('skimage') or abs(np.ptp(mesh.vertices, axis=0) - 1.65).max() < 0.25",
        ),
        "grid.device.startswith('cuda')",
    ),
    "pixels": Task(
        6,
        0,
        (
            "best == 'rgb9e5'",
            "(nans, infinities) == (24, 27)",
            "fp8_errors['mean of 32 dithers'] < fp8_errors['nearest'] / 3",
        ),
        "same_on_gpu",
        gpu_frameworks=("torch",),
    ),
    "upscaler": Task(
        5,
        1,
        (
            "scores['upscaler'][-1] > scores['bilinear'][-1] + 5",
            "scores['misread'][-1] < scores['upscaler'][-1] - 5",
            "ranking.plausible == (lk.upscaler.Convention('uv', True, jitter_x=-1, jitter_y=-1),)",
            "abs(scores['mended'][-1] - scores['upscaler'][-1]) < 0.1",
        ),
        "upscale.device.startswith('cuda')",
    ),
    "interop": Task(
        3,
        2,
        (
            "codes.numpy()[0] == second[0].item() == 7",
            "overlaps[-1] > 0.98",
            "paint_losses[-1] < paint_losses[0] / 2",
            "all(0.02 < float(blocked[wall == at].mean()) < 0.2 for at in range(3))",
        ),
        "device == 'cuda' and xp.__name__ == 'cupy'",
        frameworks=("torch", "jax"),
        gpu_frameworks=("cupy",),
    ),
}


def code_cells(name):
    cells = json.loads((FOLDER / f"{name}.ipynb").read_bytes())["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def assertions(*expressions):
    return "\n".join(f"assert {each}, {each!r}" for each in expressions)


def assert_pictures(task, figures, cards):
    """`figures` are PNGs in base64, and `cards` are HTML."""
    thumbnails = [pictures for html in cards if (pictures := Card(html).pictures)]
    assert len(figures) == task.figures
    assert len(thumbnails) >= task.cards
    for picture in [*map(decode_png, figures), *(p for row in thumbnails for p in row.values())]:
        assert picture[..., :3].std(axis=(0, 1)).max() > 0.01


def run_as_python(name, monkeypatch, *checks):
    """Like Jupyter, it shows the value of each cell's last expression."""
    plt = pytest.importorskip("matplotlib.pyplot")
    figures, cards, variables = [], [], {}

    def show():
        plt.savefig(file := io.BytesIO())
        plt.close()
        figures.append(base64.b64encode(file.getvalue()))

    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", show)
    for cell in code_cells(name):
        code = ast.parse("".join(cell["source"]))
        last = code.body.pop().value if isinstance(code.body[-1], ast.Expr) else None
        exec(compile(code, cell["id"], "exec"), variables)
        value = last and eval(compile(ast.Expression(last), cell["id"], "eval"), variables)
        if hasattr(value, "_repr_html_"):
            cards.append(value._repr_html_())
    exec(assertions(*TASKS[name].success, *checks), variables)
    assert_pictures(TASKS[name], figures, cards)


def test_every_notebook_is_tested_and_listed():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == TASKS.keys()
    page = (FOLDER.parent / "docs" / "notebooks.md").read_text()
    assert all(f"(../notebooks/{name}.ipynb)" in page for name in TASKS)


@pytest.mark.parametrize("name", TASKS)
def test_a_notebook_is_plain_python_without_outputs(name):
    for cell in code_cells(name):
        assert (cell["outputs"], cell["execution_count"]) == ([], None)
        assert "ipython" not in ast.unparse(ast.parse("".join(cell["source"]))).lower()


@pytest.mark.manual
@pytest.mark.parametrize("name", TASKS)
def test_a_notebook_does_its_task_in_jupyter_on_a_cpu(name, tmp_path, monkeypatch):
    task = TASKS[name]
    for module in ("nbclient", "ipykernel", "matplotlib", *task.frameworks):
        pytest.importorskip(module)
    import nbclient
    import nbformat

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    notebook.cells.append(nbformat.v4.new_code_cell(assertions(*task.success)))
    nbclient.execute(notebook, cwd=tmp_path, timeout=900, startup_timeout=300)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    # An object that fails to show itself does not fail its cell.
    assert not [output for output in outputs if output.output_type == "error"]
    figures, cards = (
        [output.data[kind] for output in outputs if kind in output.get("data", ())]
        for kind in ("image/png", "text/html")
    )
    assert_pictures(task, figures, cards)
    assert not list(tmp_path.iterdir())


def test_progress_shows_in_jupyter_without_widgets(tmp_path):
    nbclient, _ = map(pytest.importorskip, ("nbclient", "ipykernel"))
    from nbformat import v4

    code = """
import lightkiln as lk, numpy as np
texels = np.random.default_rng(0).random((32, 32, 3), np.float32)
_ = lk.textures.compress(texels, steps=100, device="cpu", progress=True)
"""
    notebook = v4.new_notebook(cells=[v4.new_code_cell(code)])
    nbclient.execute(notebook, cwd=tmp_path, timeout=300, startup_timeout=300)
    shown = "".join(output.text for output in notebook.cells[0].outputs)
    assert "100%" in shown
    assert "\r" not in shown


@pytest.mark.manual
def test_a_notebook_runs_without_jupyter(monkeypatch):
    run_as_python("pixels", monkeypatch)


@pytest.mark.manual
@pytest.mark.cuda
@pytest.mark.parametrize("name", TASKS)
def test_a_notebook_does_its_task_on_a_gpu(name, monkeypatch, request):
    task = TASKS[name]
    for framework in (*task.frameworks, *task.gpu_frameworks):
        request.getfixturevalue(framework)
    run_as_python(name, monkeypatch, task.on_gpu)
