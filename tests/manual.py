"""Reads the manual's pages, and runs a page's examples as a reader would type them.

The `python` blocks of a page share one interpreter, each `sh` block gets a shell, and all share
one folder. A `python` block whose first line is a file's name, as in `# train.py`, is saved as that
file for a later command. A block that cannot run has a comment before it:

    <!-- not run: it installs packages -->
    <!-- not run: it needs a GPU -->

Those with exactly the second reason do run where there is a GPU. A block with no language, such as
a command's synopsis, is no example.
"""

import os
import pickle
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

import lightkiln

NEEDS_A_GPU = "it needs a GPU"
_COMMANDS = {  # what each passes to this Python, whose scripts need not be installed or on PATH
    "python": "",
    "python3": "",
    "lightkiln": "-m lightkiln",
    "pytest": "-m pytest",
    "torchrun": "-m torch.distributed.run",
}
_MARKDOWN = MarkdownIt("commonmark").enable("table")
_SHELL = "bash", "-euo", "pipefail"
_MOST_SECONDS = 900  # of a page; it ends one that waits forever


class Example(NamedTuple):
    language: str
    code: str
    line: int  # of its fence, from 1
    excuse: str | None  # why it is not run

    def runs(self, device):
        return self.excuse is None or (self.excuse == NEEDS_A_GPU and device == "cuda")


def _tokens(page):
    return _MARKDOWN.parse(page.read_text("utf-8"))


def examples(page):
    found, excuse = [], None
    for token in _tokens(page):
        if token.type == "fence":
            language, line = re.match(r"\s*(\w*)", token.info)[1].lower(), token.map[0] + 1
            if language in ("py", "python3", "pycon", "bash", "shell", "console"):
                raise ValueError(f"{page}:{line}: use python or sh, as {language} is not run")
            if language in ("python", "sh"):
                found.append(Example(language, token.content, line, excuse))
        mark = token.type == "html_block" and re.match(r"<!-- not run: (.+) -->", token.content)
        excuse = mark[1] if mark else None
    return found


def links(page):
    """The targets of its links and images, in Markdown or in HTML."""
    html = _MARKDOWN.render(page.read_text("utf-8"))
    return re.findall(r'<(?:a|img)\s[^>]*?\b(?:href|src)="([^"]*)"', html)


def anchors(page):
    """As GitHub makes them from headings."""
    tokens, found = _tokens(page), set()
    for heading in (tokens[at + 1] for at, t in enumerate(tokens) if t.type == "heading_open"):
        text = "".join(part.content for part in heading.children)
        plain = anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{plain}-{repeats}"
        found.add(anchor)
    return found


def run(page, folder, device, variables):
    """Run the examples in `folder`, up to the first that fails. Gives the finished process."""
    commands = folder / ".bin"
    commands.mkdir()
    for name, arguments in _COMMANDS.items():
        (commands / name).write_text(
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n'
        )
        (commands / name).chmod(0o755)
    imports = [Path(__file__).with_name("manual_site"), Path(lightkiln.__file__).parents[1]]
    imports += [Path(each).resolve() for each in os.getenv("PYTHONPATH", "").split(":") if each]
    environment = os.environ | {
        "PATH": f"{commands}:{os.environ['PATH']}",
        "PYTHONPATH": ":".join(map(str, imports)),
        "PYTHONUNBUFFERED": "1",
        "PIP_NO_INDEX": "1",  # an example that lacks its comment downloads nothing
        "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun's --local-addr
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(
        ["timeout", "--verbose", str(_MOST_SECONDS), sys.executable, "-P", __file__, page, device],
        cwd=folder,
        env=environment,
        input=pickle.dumps(variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    done.stdout = done.stdout.decode(errors="replace")
    return done


def _follow(page, device, variables):
    sys.path.insert(0, "")  # as in an interactive Python
    names, blocks = {"__name__": "__main__", **variables}, examples(page)
    for at, (language, code, line, excuse) in enumerate(blocks):
        runs = blocks[at].runs(device)
        print(f"== {page}:{line}", "" if runs else f"is not run: {excuse}")
        if language == "sh":
            syntax_only = () if runs else ("-n",)
            if status := subprocess.call([*_SHELL, *syntax_only, "-c", code]):
                sys.exit(f"{page}:{line}: the block ended with status {status}")
            continue
        # With the page's own line numbers, a traceback quotes the page.
        compiled = compile("\n" * line + code, page, "exec")
        if named := re.match(r"# ([\w-]+\.py)\n", code):
            Path(named[1]).write_text(code, "utf-8")
            commands = (b.code for b in blocks[at:] if b.language == "sh" and b.runs(device))
            runs = runs and not any(named[1] in each for each in commands)
        if runs:
            exec(compiled, names)


if __name__ == "__main__":
    _follow(Path(sys.argv[1]), sys.argv[2], pickle.load(sys.stdin.buffer))
