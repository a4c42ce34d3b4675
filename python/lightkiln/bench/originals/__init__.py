"""Running svox2 and PyTorch3D's Pulsar beside our kernels, where they are installed."""

import warnings
from importlib import import_module

from lightkiln.bench.results import Family

# For each family: the module that is run, and ours that runs it.
_MODULES = {
    "spheres": ("pytorch3d.renderer.points.pulsar", "pulsar"),
    "voxels": ("svox2", "svox2"),
}


def installed(family: str | None, device: str) -> list[Family]:
    """The comparisons with `family`'s original, or with all. One that is missing is a warning,
    unless that leaves nothing to run."""
    if family is not None and family not in _MODULES:
        raise ValueError(f"only {' and '.join(_MODULES)} have an original to run, not {family}")
    families, reasons = [], []
    for theirs, ours in _MODULES.values() if family is None else [_MODULES[family]]:
        try:
            import_module(theirs)
        except ImportError as error:
            reasons.append(f"{theirs.partition('.')[0]} cannot be imported ({error})")
            continue
        runner = import_module(f"{__name__}.{ours}")
        families.append(Family(runner.figures, runner.deviations))
    if not families:
        raise ModuleNotFoundError(f"there is no original to run: {'; '.join(reasons)}")
    if device != "cpu" and not import_module("torch").cuda.is_available():
        raise RuntimeError("the originals need PyTorch, and this one has no CUDA; use --device cpu")
    for reason in reasons:
        warnings.warn(f"{reason}, so it is left out", stacklevel=2)
    return families
