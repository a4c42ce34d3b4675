"""The demo's files. It replaces only those that an earlier run wrote and nobody has changed."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from lightkiln.files import check_writable, replacing

PAGE, TEXTURE, CLOUD, GRID = "index.html", "tiles.lkt", "kiln.lks", "kiln.lkv"
_SEAL = b"<!-- lightkiln demo, SHA-256 of the page above and of its files: "


def claim(folder: Path) -> None:
    """Make the folder, or raise an OSError if the files cannot go there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"cannot make the folder {folder}: {error.strerror}") from None
    paths = [folder / name for name in (PAGE, TEXTURE, CLOUD, GRID)]
    for path in paths:
        check_writable(path)
    page, _, seal = (paths[0].read_bytes() if paths[0].exists() else b"").partition(_SEAL)
    digests, _, appended = seal.partition(b" -->\n")
    for path in filter(os.path.lexists, paths):
        if (
            path.is_symlink()
            or _digest(page + appended if path.name == PAGE else path.read_bytes()) not in digests
        ):
            raise FileExistsError(
                f"{path} exists and is not as the demo left it; remove it, or choose another "
                "folder with -o"
            )


def publish(folder: Path, page: str, models: Mapping[str, bytes]) -> None:
    """Write all the files, or none."""
    files = {PAGE: page.encode(), **models}
    files[PAGE] += _SEAL + b" ".join(map(_digest, files.values())) + b" -->\n"
    claim(folder)  # again, as a run is long enough for a file to appear
    with ExitStack() as renames:
        for name, contents in files.items():
            renames.enter_context(replacing(folder / name)).write_bytes(contents)


def _digest(contents: bytes) -> bytes:
    return hashlib.sha256(contents).hexdigest().encode()
