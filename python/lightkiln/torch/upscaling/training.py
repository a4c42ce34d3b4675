"""The upscaler's training loop."""

import os
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from lightkiln.devices import device_name, device_number
from lightkiln.files import check_writable
from lightkiln.metrics import psnr
from lightkiln.progress import Progress, Reporter, reporting
from lightkiln.ranks import joined, local_device
from lightkiln.tensors import to_numpy
from lightkiln.torch.upscaling import checkpoint as checkpoints
from lightkiln.torch.upscaling.model import UpscalerModel
from lightkiln.torch.upscaling.optimizer import Soap
from lightkiln.torch.upscaling.replicas import replicated
from lightkiln.torch.upscaling.unrolling import Unroller
from lightkiln.torch.upscaling.windows import Run, generate
from lightkiln.upscaler.recipe import Recipe
from lightkiln.upscaler.sequence import PLANES, Sequence
from lightkiln.upscaler.weights import Weights

# Weights on a border between two FP8 values flip at any rate, so the embedding stops early and the
# other layers settle on it.
_EMBEDDING_END = 0.7
_DECAY = 0.05  # of all layers but the embedding; it keeps sums well within float16
_MOST_WEIGHT = 256.0  # beyond any run's reach: docs/upscaler-model.md says why
_REPORTS_PER_ROUND = 4


def train(
    sequences: Iterable[Sequence] | None = None,
    *,
    recipe: Recipe | None = None,
    materials: Iterable[str | os.PathLike[str]] = (),
    start: Weights | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    device: object = None,
    progress: Reporter | bool | None = None,
) -> Weights:
    """Train weights for `lk.upscaler.Upscaler`.

    sequences: frames with their truth. By default the recipe's clips are rendered, with generated
        textures and the images under `materials`.
    start: weights to refine, such as `load_weights()`. By default they are random.
    checkpoint: a file that is saved after each round. With `resume` the same call goes on from it.

    If torch.distributed has a default process group, all its ranks must make the same call. Each
    draws its own frames, rank 0 alone reports and uses `checkpoint`, and all return the same
    weights.
    """
    recipe, folders = recipe or Recipe(), [Path(each) for each in materials]
    with joined() as ranks, ExitStack() as stack:
        with ranks.together():
            where = local_device(device) if ranks.group else device_name(device_number(device))
            if where != "cpu":  # graphs are captured on the current GPU, and NCCL works there
                stack.enter_context(torch.cuda.device(where))
                device_number(where)  # raises if our kernels cannot run on it
            given = _checked(sequences, folders)
            model = _first_model(recipe, start, where)
            optimizers = {
                name: Soap(parameter, _DECAY if name.endswith(".weight") else 0)
                for name, parameter in model.named_parameters()
            }
            request = asdict(recipe) | {
                "sequences": given and _checksum(part for each in given for part in _parts(each)),
                "materials": [folder.name for folder in folders],
                "start": start and _checksum(start.tensors[name] for name in sorted(start.tensors)),
            }
            first = _first_step(checkpoint, resume, request, optimizers) if ranks.leads else 0
        first = ranks.gather(first)[0]
        _require_one_request(ranks.gather(request))

        started, errors = time.perf_counter(), []
        with ranks.together():
            pool = given or list(generate(recipe, folders, where))
        unroll = Unroller(model, recipe.flicker)
        skipped = torch.zeros((), dtype=torch.int32, device=where)
        replicas = stack.enter_context(replicated(model, ranks))
        report = stack.enter_context(reporting(progress if ranks.leads else None, "training"))
        stack.enter_context(torch.enable_grad())
        for step in range(first, recipe.steps):
            if step % recipe.round_steps == 0:
                runs = _draw_runs(pool, recipe, step, ranks.rank, where)
            run = runs[step % len(runs)]
            run.memory, mse = unroll(run.memory, run.next_window(), run.sequence.ldr)
            replicas.average(unroll.gradient)
            if ranks.leads:
                skipped += _update(optimizers, unroll.gradient, recipe, step)
            replicas.follow_leader()
            errors.append(mse)

            done, last = step + 1, step + 1 == recipe.steps
            if last or done % recipe.round_steps == 0:
                with ranks.together():
                    if checkpoint is not None and ranks.leads:
                        checkpoints.write(Path(checkpoint), request, done, optimizers)
            if last or done % max(1, recipe.round_steps // _REPORTS_PER_ROUND) == 0:
                quality = psnr(fmean(ranks.gather(torch.stack(errors).mean().item())))
                seconds, errors = time.perf_counter() - started, []
                with ranks.together():
                    report(Progress(done, recipe.steps, quality, seconds, int(skipped)))
    return model.export(f"{recipe}")


def _checked(sequences: Iterable[Sequence] | None, materials: list[Path]) -> list[Sequence] | None:
    given = None if sequences is None else [each.with_planes(torch.as_tensor) for each in sequences]
    if given is not None and (not given or materials):
        raise ValueError("train: give at least one sequence, or materials to render with; not both")
    for sequence in given or ():
        sequence.check()
    return given


def _first_model(recipe: Recipe, start: Weights | None, device: str) -> UpscalerModel:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(recipe.seed)
        model = UpscalerModel() if start is None else UpscalerModel.load(start)
    model.to(device).most_weight = _MOST_WEIGHT
    for parameter in model.wide.parameters():
        if parameter.ndim == 4:  # as tokens are laid out
            parameter.data = parameter.contiguous(memory_format=torch.channels_last)
    return model


def _first_step(
    checkpoint: str | os.PathLike[str] | None,
    resume: bool,
    request: dict[str, Any],
    optimizers: dict[str, Soap],
) -> int:
    """With `resume`, it also restores the parameters and their optimizers."""
    if checkpoint is not None:
        check_writable(checkpoint)
        if resume:
            return checkpoints.restore(Path(checkpoint), request, optimizers)
        if Path(checkpoint).exists():
            raise FileExistsError(f"train: {checkpoint} exists; pass resume=True, or remove it")
    elif resume:
        raise ValueError("train: resume needs a checkpoint")
    return 0


def _require_one_request(requests: list[dict[str, Any]]) -> None:
    for rank, request in enumerate(requests):
        if names := [name for name, value in request.items() if value != requests[0][name]]:
            raise ValueError(
                f"train: ranks 0 and {rank} differ in {', '.join(names)}; give all the same"
            )


def _draw_runs(
    pool: list[Sequence], recipe: Recipe, step: int, rank: int, device: str
) -> list[Run]:
    random = np.random.default_rng([recipe.seed, step, rank] if rank else [recipe.seed, step])
    chosen = random.choice(len(pool), recipe.runs, replace=len(pool) < recipe.runs)
    return [Run(pool[i], recipe, random, device) for i in chosen]


def _update(
    optimizers: dict[str, Soap], gradient: torch.Tensor, recipe: Recipe, step: int
) -> torch.Tensor:
    """Each gradient gets a length of 1, so that no window outweighs others. Gives whether it was
    not finite, and so counted as 0."""
    length: torch.Tensor = torch.linalg.vector_norm(gradient)
    gradient.div_(length).nan_to_num_(0, 0, 0)
    for name, optimizer in optimizers.items():
        end = _EMBEDDING_END if name.startswith("embedding") else 1.0
        assert optimizer.parameter.grad is not None
        optimizer.update(optimizer.parameter.grad, step, recipe.rate_at(step, end))
    return ~length.isfinite()


def _parts(sequence: Sequence) -> Iterator[np.ndarray]:
    yield from (sequence.jitter, sequence.exposure, sequence.reset)
    for plane in PLANES:
        yield from map(to_numpy, getattr(sequence, plane))


def _checksum(arrays: Iterable[np.ndarray]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum
