"""The layout of NeRF's synthetic scenes: a transforms file for each split."""

from dataclasses import replace
from pathlib import Path

from lightkiln.layouts import transforms
from lightkiln.layouts.capture import Capture
from lightkiln.layouts.finder import Finder

_TRAIN, _VALIDATION, _TEST = (f"transforms_{split}.json" for split in ("train", "val", "test"))
LOOKED_FOR = f"{_TRAIN} (Blender)"


def read(path: Path, finder: Finder) -> Capture | None:
    if not path.is_dir():
        return _split(path, finder) if path.name.lower() in (_TRAIN, _VALIDATION, _TEST) else None
    entries = finder.entries(path)
    if _TRAIN not in entries:
        return None
    train = _split(entries[_TRAIN], finder)
    test = _split(entries[_TEST], finder).shots if _TEST in entries else ()
    return replace(train, shots=[*train.shots, *test])


def _split(file: Path, finder: Finder) -> Capture:
    capture = transforms.read_file(file, finder)
    if capture.test_every is None:
        return capture
    shots = [replace(shot, is_test=file.name.lower() == _TEST) for shot in capture.shots]
    return replace(capture, shots=shots, test_every=None)
