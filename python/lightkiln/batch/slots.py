"""One item's place in the output folder.

.batch/NAME/record.json    the item and options that made NAME, its files and its result
.batch/NAME/attempt.json   the item and options of unfinished work
.batch/NAME/lock           held while a process is at work
.batch/NAME/work/          where files are written, so that only whole ones reach the folder
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightkiln.files import replacing

STATE, CHECKPOINT_SUFFIX = ".batch", ".checkpoint"


class OtherOptionsError(ValueError):
    pass


@dataclass(frozen=True)
class Slot:
    item: Path
    output: Path
    options: dict[str, Any]  # as JSON gives them back
    overwrite: bool

    @property
    def draft(self) -> Path:
        """What the work writes in place of `output`."""
        return self._home / "work" / self.output.name

    @property
    def _home(self) -> Path:
        return self.output.parent / STATE / self.output.name

    @property
    def _request(self) -> dict[str, Any]:
        # Relative, so that a library and its outputs can move together.
        item = os.path.relpath(self.item.resolve(), self.output.parent.resolve())
        return {"item": item, "options": self.options}

    def finished(self) -> tuple[list[Path], Any] | None:
        """The files and the result, or None if there is work to do. Raises if that work would
        replace what was made otherwise, unless it may."""
        record = self._read("record.json")
        if not record:
            made_elsewhere = self.output.is_file() and not self.overwrite
            return ([self.output], None) if made_elsewhere else None
        files = self._files(record)
        if not any(file.exists() for file in files) or not self._matches(record, files[0]):
            return None
        return (files, record["result"]) if all(file.exists() for file in files) else None

    def checkpoints(self) -> list[Path]:
        """Those to go on from. Raises if they were made otherwise, unless they may be dropped."""
        found = list(self.draft.parent.glob(f"*{CHECKPOINT_SUFFIX}"))
        last = self._read("attempt.json")
        return [] if found and last and not self._matches(last, found[0]) else found

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other jobs off the item. The lock ends with this process, however that ends."""
        self._home.mkdir(parents=True, exist_ok=True)
        with (self._home / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BlockingIOError(f"another job is making {self.output}") from None
            yield

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Give the block a folder for `draft`, which holds only the last attempt's checkpoints."""
        work = self.draft.parent
        self._clear(keep=self.checkpoints())
        work.mkdir(exist_ok=True)
        self._write("attempt.json", {})
        try:
            yield
        except BaseException:
            self._clear(keep=list(work.glob(f"*{CHECKPOINT_SUFFIX}")))
            raise
        shutil.rmtree(work)
        (self._home / "attempt.json").unlink()

    def publish(self, result: Any) -> list[Path]:
        """Move what the work wrote into the output folder."""
        drafts = [
            draft
            for draft in sorted(self.draft.parent.iterdir())
            if draft == self.draft
            or not (draft.name[0] == "." or draft.suffix == CHECKPOINT_SUFFIX)
        ]
        if not drafts:
            raise FileNotFoundError(f"nothing was written for {self.output}")
        files = [self.output.with_name(draft.name) for draft in drafts]
        earlier = self._files(self._read("record.json"))
        for file in files:
            if file.exists() and file not in earlier and not (self.overwrite and file.is_file()):
                raise FileExistsError(f"{file} exists, and was not made from this item")
        for draft in drafts:
            _flush(draft)
        # In this order, a kill at any point leaves no file under a record that is not its own.
        for file in {*earlier, *files}:
            file.unlink(missing_ok=True)
        self._write("record.json", {"files": [file.name for file in files], "result": result})
        for draft, file in zip(drafts, files, strict=True):
            draft.replace(file)
        return files

    def _matches(self, stored: dict[str, Any], file: Path) -> bool:
        request = self._request
        if (same := stored | request == stored) or self.overwrite:
            return same
        if stored["item"] != request["item"]:
            source = (self.output.parent.resolve() / stored["item"]).resolve()
            raise ValueError(f"{file} was made from {source}; remove it, or choose another folder")
        theirs, ours = stored["options"], self.options
        differences = ", ".join(
            f"{name} {theirs.get(name, 'unset')} (now {ours.get(name, 'unset')})"
            for name in theirs | ours
            if name not in theirs.keys() & ours.keys() or theirs[name] != ours[name]
        )
        raise OtherOptionsError(
            f"{file} was made with {differences}; match that, choose another folder, or pass "
            "--overwrite"
        )

    def _files(self, record: dict[str, Any]) -> list[Path]:
        return [self.output.with_name(name) for name in record.get("files", ())]

    def _clear(self, keep: list[Path]) -> None:
        for path in [*self._home.glob(".*"), *self._home.glob("work/*")]:
            if path not in keep:
                _remove(path)

    def _read(self, name: str) -> dict[str, Any]:
        path = self._home / name
        if not path.exists():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise ValueError(f"{path} is damaged; remove it") from None

    def _write(self, name: str, fields: dict[str, Any]) -> None:
        with replacing(self._home / name) as temporary:
            temporary.write_text(json.dumps(self._request | fields, indent=2))
            _flush(temporary)


def slots_for(
    items: Iterable[Path], folder: Path, suffix: str, options: dict[str, Any], overwrite: bool
) -> list[Slot]:
    """One for each item, however often it is listed. A repeated `library/*` may also match the
    outputs of any batch, or this one's folder, which are left out."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"cannot write to {folder}: it is not a folder")
    options, home = json.loads(json.dumps(options, default=str)), Path(os.path.abspath(folder))
    outputs = {path for path in home.glob(f"*{suffix}") if path.is_file()}
    if all(path in outputs or path.name[0] == "." for path in home.glob("*")):
        outputs.add(home)
    slots = {}
    for item in items:
        whole = Path(os.path.abspath(item))  # a link keeps its own name
        if whole not in outputs and not (whole.suffix == suffix and os.path.isfile(whole)):
            name = whole.name if os.path.isdir(item) else whole.stem
            slots[whole] = Slot(item, folder / f"{name}{suffix}", options, overwrite)
    if not slots:
        raise ValueError(f"there is nothing to do: the items are only {folder} or its outputs")
    return list(slots.values())


def _flush(path: Path) -> None:
    """Or a machine that loses power could leave an empty file that counts as finished."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
