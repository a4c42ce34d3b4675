"""Writing files so that a failure never leaves half of one, and checks before using a path."""

import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def check_regular(path: Path) -> None:
    """Reading a pipe or a device might never end."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise an OSError now if saving to `path` would fail after a long computation."""
    path = Path(path)
    folder = path.parent
    if not folder.exists():
        raise FileNotFoundError(f"cannot write {path}: the folder {folder} does not exist")
    if not folder.is_dir():
        raise NotADirectoryError(f"cannot write {path}: {folder} is not a folder")
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if path.exists() and not path.is_file():
        # Renaming over a pipe or a device would remove it rather than write to it.
        raise OSError(f"cannot write {path}: it is not a regular file")
    try:
        tempfile.TemporaryFile(dir=folder).close()  # permissions alone mislead, for root above all
    except OSError as error:
        raise PermissionError(
            f"cannot write {path}: the folder {folder} is not writable ({error.strerror})"
        ) from None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file, which becomes `path` if the block succeeds.

    The file is hidden, lies beside `path` and has its suffix. On any exception it is removed
    and `path` stays as it was.
    """
    path = Path(path)
    check_writable(path)
    temporary = path.with_name(f".partial-{secrets.token_hex(8)}{path.suffix}")
    try:
        temporary.touch(exist_ok=False)
        umask_mode = stat.S_IMODE(temporary.stat().st_mode)
        yield temporary
        # Some writers swap in a private temporary file of their own.
        temporary.chmod(umask_mode)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
