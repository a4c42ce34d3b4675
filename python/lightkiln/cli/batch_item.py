"""A command in a process of its own, so that a crash or a spoiled GPU context ends one item."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from typing import Any

from lightkiln.batch.stopping import stopping_gently
from lightkiln.ranks import local_size

_ERROR = "error: "


def run_apart(words: Sequence[str], device: str, label: str) -> Any:
    """What `lightkiln WORDS` prints as JSON. Its progress goes to stderr behind `label`.

    It sees no GPU but `device`, and calls that cuda:0.
    """
    program = f"from {__name__} import serve; serve()"
    with (
        tempfile.TemporaryFile() as printed,
        subprocess.Popen(
            [sys.executable, "-P", "-c", program, *words],
            stdin=subprocess.PIPE,
            stdout=printed,
            stderr=subprocess.PIPE,
            env=_environment(device),
            text=True,
            errors="replace",
        ) as child,
    ):
        try:
            last = _relay(child, label)
        except KeyboardInterrupt:
            child.terminate()
            _relay(child, label)  # while it writes its checkpoint
            raise
        if child.returncode < 0:
            raise RuntimeError(f"its process died: {signal.strsignal(-child.returncode)}")
        if child.returncode == 128 + signal.SIGINT:
            raise RuntimeError("its process was interrupted")
        if child.returncode:
            message = last.removeprefix(_ERROR).replace(" with --resume", "")  # batches need none
            raise RuntimeError(message or f"exit status {child.returncode}")
        printed.seek(0)
        return json.load(printed)


def _environment(device: str) -> dict[str, str]:
    threads = max(1, len(os.sched_getaffinity(0)) // local_size())
    environment = {"LIGHTKILN_NUM_THREADS": str(threads), **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    if number := device.partition(":")[2]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(number)] if visible else number
    return environment


def _relay(child: "subprocess.Popen[str]", label: str) -> str:
    """Until it ends. Gives its last line."""
    last = ""
    for line in child.stderr or ():
        last = line.rstrip() or last
        # The batch reports errors, and resumes with no advice.
        if not line.startswith((_ERROR, "interrupted: ")):
            print(f"{label}: {line.rstrip()}\n", end="", file=sys.stderr, flush=True)
    child.wait()
    return last


def serve() -> None:
    """The other process's side."""
    from lightkiln.cli import main

    def end_with_parent() -> None:  # or it would write over the work of the job's next run
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    with stopping_gently():
        main()
