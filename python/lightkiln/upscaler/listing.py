"""Which file of a folder is which plane of which frame."""

import math
import re
from pathlib import Path

from lightkiln.upscaler.sequence import PLANES

_SUFFIXES = (".exr", ".png", ".npy", ".tif", ".tiff")
_NUMBER = re.compile("(?:(?<![^._])-)?[0-9]+")  # shot_-3 is negative, and shot-3 is not


def find_entry(folder: Path, name: str) -> Path | None:
    """The entry of that name, in any letter case."""
    found = sorted(entry for entry in folder.iterdir() if entry.name.lower() == name)
    if len(found) > 1:
        raise ValueError(f"cannot read {folder}: it has both {found[0].name} and {found[1].name}")
    return found[0] if found else None


def list_frames(folder: Path) -> tuple[range, dict[str, list[Path]]]:
    """The frames' numbers, which have no gap, and in that order the files of each plane."""
    if not folder.is_dir():
        raise NotADirectoryError(f"cannot read {folder}: there is no such folder")
    places, planes = {}, {}
    for plane in PLANES:
        if place := find_entry(folder, plane):
            places[plane], planes[plane] = place, _by_number(place)
        if plane != "truth" and not planes.get(plane):
            raise FileNotFoundError(
                f"cannot read {folder}: it needs a folder {plane}/ of numbered "
                f"{', '.join(_SUFFIXES)} files"
            )
    planes = {plane: files for plane, files in planes.items() if files}
    present = sorted(set().union(*planes.values()))
    step = math.gcd(*(number - present[0] for number in present)) or 1
    numbers = range(present[0], present[-1] + 1, step)
    for plane, files in planes.items():
        if (missing := next((n for n in numbers if n not in files), None)) is not None:
            raise FileNotFoundError(
                f"cannot read {places[plane]}: frame {missing} is missing, "
                f"of frames {numbers[0]} to {numbers[-1]}"
            )
    return numbers, {plane: [files[n] for n in numbers] for plane, files in planes.items()}


def _by_number(folder: Path) -> dict[int, Path]:
    runs = {
        file: [int(digits) for digits in reversed(_NUMBER.findall(file.stem))]
        for file in sorted(folder.iterdir())
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")
    }
    # The last number that changes from file to file is the frame's, as in shot2_0007_1080p.
    columns = list(zip(*runs.values(), strict=False))
    place = next((index for index, column in enumerate(columns) if len(set(column)) > 1), 0)
    if nameless := [file for file, numbers in runs.items() if not numbers]:
        raise ValueError(f"cannot read {nameless[0]}: its name has no frame number")
    files: dict[int, Path] = {}
    for file, numbers in runs.items():
        number = numbers[place]
        if (other := files.setdefault(number, file)) != file:
            raise ValueError(
                f"cannot read {folder}: {other.name} and {file.name} are both frame {number}"
            )
    for column in columns[place + 1 :]:
        rival = [number for _, number in sorted(zip(columns[place], column, strict=True))]
        if rival != sorted(rival) == list(range(min(rival), min(rival) + len(rival))):
            raise ValueError(
                f"cannot read {folder}: names such as {next(iter(runs)).name} hold two numbers "
                "that count the frames in different orders"
            )
    return files
