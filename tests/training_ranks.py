"""The programs that test_upscaler_ranks.py runs on each rank: `training_ranks.py NAME ...`"""

import os
import pickle
import signal
import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import distributed

from lightkiln import cli
from lightkiln.ranks import joined
from lightkiln.torch.upscaling import train
from lightkiln.torch.upscaling.replicas import Replicas
from lightkiln.upscaler import Recipe

TINY = Recipe(steps=6, unroll=2, size=48, runs=2, round_steps=2, clips=1, frames=4, samples=1)
RANK = int(os.environ["RANK"])


def on_each_step(action):
    """Calls `action(replicas, gradient before, gradient after)` for each average."""
    average = Replicas.average

    def watched(replicas, gradient):
        before = gradient.cpu().numpy().copy()
        average(replicas, gradient)
        action(replicas, before, gradient.cpu().numpy().copy())

    Replicas.average = watched


def error_of(**options):
    try:
        train(**options)
    except Exception as error:
        return str(error)


def pair(folder, device):
    """As a program that has its own process group."""
    distributed.init_process_group("gloo")
    seen = {"gradients": [], "reports": []}
    with joined() as ranks:
        spoiled = torch.tensor([1.0, float("inf") if RANK else 2.0], device=device)
        Replicas([], ranks, ranks.group).average(spoiled)
        seen["spoiled"] = spoiled.cpu().numpy()
    on_each_step(lambda _, *gradients: seen["gradients"].append(gradients))
    options = {"recipe": TINY, "device": device, "checkpoint": Path(folder, f"{RANK}.checkpoint")}
    seen["weights"] = train(**options, progress=seen["reports"].append).tensors
    seen["errors"] = [error_of(**options), error_of(recipe=replace(TINY, seed=RANK), device=device)]
    Path(folder, f"{RANK}.pickle").write_bytes(pickle.dumps(seen))
    distributed.destroy_process_group()


def single(folder, device):
    """With no group, and then in a group of one."""
    seen = {"backends": [], "reports": [], "weights": []}
    on_each_step(
        lambda replicas, *_: seen["backends"].append(
            replicas.group and str(distributed.get_backend(replicas.group))
        )
    )
    options = {"recipe": replace(TINY, steps=2), "device": device}
    seen["weights"].append(train(**options, progress=seen["reports"].append).tensors)
    distributed.init_process_group("gloo")
    seen["weights"].append(train(**options, progress=seen["reports"].append).tensors)
    Path(folder, "0.pickle").write_bytes(pickle.dumps(seen))
    distributed.destroy_process_group()


def killed(folder):
    """The command, with the short rounds of TINY. Rank 1 dies in its third step, once."""
    log = Path(folder, f"steps of rank {RANK}")

    def count(*_):
        with log.open("a") as file:
            file.write(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if RANK == 1 and log.read_text() == "000":
            os.kill(os.getpid(), signal.SIGKILL)

    on_each_step(count)
    cli.upscaler_training.Recipe = lambda **given: replace(TINY, **given)
    options = "--steps=6", "--unroll=2", "--size=48", "--clips=1", "--device=cpu", "--json"
    sys.argv[1:] = "upscaler", "train", "-o", f"{folder}/out/mine.lku", *options
    cli.main()


globals()[sys.argv[1]](*sys.argv[2:])
