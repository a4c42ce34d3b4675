"""The manual's examples run as printed, and its links lead somewhere.

manual.py has the conventions of a page, manual_inputs.py the files that it starts with, and
manual_site/sitecustomize.py what is made shorter.
"""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import manual
from manual_inputs import FILES, VARIABLES, needed_by

pytestmark = pytest.mark.manual

README = Path(__file__).resolve().parents[1] / "README.md"
PAGES = [README, *sorted(README.with_name("docs").glob("*.md"))]
EXTRAS = {  # and the module that each brings
    "torch": "torch",
    "colmap": "pycolmap",
    "video": "av",
    "mesh": "skimage",
    "report": "matplotlib",
    "viewer": "viser",
}
# COLMAP has no use for a GPU, torchrun needs several, and the upscaler compiles for a minute a run.
CPU_ONLY = re.compile("lightkiln poses|torchrun|lightkiln upscaler train")


def pages_and_devices():
    for page in PAGES:
        examples = manual.examples(page)
        code = "".join(each.code for each in examples if each.excuse is None)
        if examples:
            yield pytest.param(page, "cpu", id=f"{page.name}-cpu")
        if any(each.excuse == manual.NEEDS_A_GPU for each in examples) or (
            code and not CPU_ONLY.search(code)
        ):
            yield pytest.param(page, "cuda", id=f"{page.name}-cuda", marks=pytest.mark.cuda)


def broken_links(page):
    for link in manual.links(page):
        address = urlsplit(link)
        file = page.parent / unquote(address.path) if address.path else page
        anchor = unquote(address.fragment)
        if not address.scheme and (
            not file.exists() or (anchor and anchor not in manual.anchors(file))
        ):
            yield link


@pytest.mark.parametrize(("page", "device"), list(pages_and_devices()))
def test_the_examples_run(page, device, tmp_path):
    code = "".join(each.code for each in manual.examples(page) if each.runs(device))
    for name in needed_by(code):
        FILES[name](tmp_path / name)
    done = manual.run(page, tmp_path, device, VARIABLES.get(page.name, dict)())
    print(done.stdout)
    if done.returncode:
        for extra, module in EXTRAS.items():
            if f"lightkiln[{extra}]" in done.stdout or f"named '{module}'" in done.stdout:
                pytest.importorskip(module, reason=f"the rest of {page.name} needs {module}")
        pytest.fail(done.stdout[done.stdout.rfind(f"== {page}") :], pytrace=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    assert list(broken_links(page)) == []


def test_the_readme_links_every_page():
    linked = {README.parent / urlsplit(link).path for link in manual.links(README)}
    assert set(PAGES[1:]) - linked == set()


def test_few_examples_are_excused():
    excuses = [each.excuse for page in PAGES for each in manual.examples(page)]
    given = list(filter(None, excuses))
    assert len(given) <= len(excuses) / 5, given


def test_a_page_gets_the_files_that_it_reads_and_does_not_write():
    code = "fit lego/ -o lego.lkv; load('lego.lkv'); a.save('lego.lks'); info bricks.lkt foxes"
    assert set(needed_by(code)) == {"lego", "bricks.lkt"}


def test_the_shorter_runs_still_apply(python):
    """Python reports an error in sitecustomize, and goes on at full length."""
    done = python(Path(__file__).with_name("manual_site") / "sitecustomize.py", "lightkiln")
    assert (done.returncode, done.stderr) == (0, "")


def page_of(folder, *parts):
    (folder / "page.md").write_text("\n\n".join(parts))
    return folder / "page.md"


def fenced(language, code):
    return f"```{language}\n{code}\n```"


def test_blocks_run_in_order_and_share_their_names_and_files(tmp_path):
    page = page_of(
        tmp_path,
        fenced("python", "word = given + 'b'"),
        f"<!-- not run: {manual.NEEDS_A_GPU} -->\n" + fenced("python", "word += 'gpu'"),
        "<!-- not run: it fails -->\n" + fenced("sh", "false"),
        fenced("python", "open('log', 'w').write(word)"),
        fenced("python", "# test_log.py\ndef test_it():\n    open('log', 'a').write('c')"),
        fenced("sh", "pytest test_log.py"),
    )
    for device, expected in ("cpu", "abc"), ("cuda", "abgpuc"):
        (folder := tmp_path / device).mkdir()
        done = manual.run(page, folder, device, {"given": "a"})
        assert done.returncode == 0, done.stdout
        assert (folder / "log").read_text() == expected


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (fenced("python", "lk.Camera"), 'page.md", line 4'),
        (fenced("python", "# unused.py\n1 / 0"), "ZeroDivisionError"),
        (fenced("sh", "lightkiln info --loud | cat\ntrue"), "page.md:3: the block ended"),
        ("<!-- not run: it waits -->\n" + fenced("sh", "view [FILE] | ("), "syntax error"),
        (fenced("bash", "true"), "use python or sh"),
    ],
    ids=["python", "file", "sh", "excused", "language"],
)
def test_a_bad_block_fails(block, message, tmp_path):
    done = manual.run(page_of(tmp_path, "# Title", block), tmp_path, "cpu", {})
    assert done.returncode != 0
    assert message in done.stdout


def test_broken_links_are_found(tmp_path):
    page = page_of(
        tmp_path,
        "# The `.lkt` file, version 2",
        "## Twice\n## Twice",
        "[a](#the-lkt-file-version-2) [b](page.md#twice-1) [c](https://example.com/#d)",
        "| [e](#twice-2) | ![f](gone.png) |\n| --- | --- |",
        fenced("python", "# fenced\nlinks[0](nowhere)"),
        "[g\nh](page.md#fenced)",
        '<img width="600" src="lost.png">',
    )
    assert list(broken_links(page)) == ["#twice-2", "gone.png", "page.md#fenced", "lost.png"]
