"""On PYTHONPATH, it makes a batch's items of certain names go wrong at a known moment."""

import os
import signal
import sys
import time
from pathlib import Path

ITEM = Path(sys.orig_argv[-1])
BATCH = os.getppid()


def kill_the_rank(_, file):
    Path(file).write_bytes(b"half a file")
    (ITEM / ".pid").write_text(str(os.getpid()))
    os.kill(BATCH, signal.SIGKILL)
    time.sleep(600)


def end_the_job_after(train_round):
    def train_and_signal(run):
        train_round(run)
        os.kill(BATCH, signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)  # as a scheduler signals every process
        return 0.0, 0

    return train_and_signal


if sys.orig_argv[-2:-1] == ["--"]:
    from lightkiln import textures, voxels

    if ITEM.name == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)  # as when memory runs out
    if ITEM.name == "kills":
        textures.Texture.save = kill_the_rank
    if ITEM.name == "preempted":
        voxels.training.Run.train_round = end_the_job_after(voxels.training.Run.train_round)
