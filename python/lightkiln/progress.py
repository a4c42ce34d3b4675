"""Reporting the progress of training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Progress:
    step: int
    steps: int
    psnr: float  # in dB with a peak of 1, on the batches since the last report
    seconds: float
    skipped_steps: int  # steps whose gradient was not finite
    snapshot: Callable[[], Any] | None = None  # the cloud so far, or the grid itself


Reporter: TypeAlias = Callable[[Progress], object]


@contextmanager
def reporting(progress: Reporter | bool | None, title: str) -> Iterator[Reporter]:
    """Yield the caller's function, a bar on stderr for True, or else one that does nothing."""
    if callable(progress):
        yield progress
        return
    if not progress:
        yield lambda _: None
        return

    from rich import console
    from rich import progress as bars

    columns = (
        bars.TextColumn(title, markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.description}"),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    stderr = console.Console(stderr=True)
    if stderr.is_jupyter:  # where a moving bar would need ipywidgets
        stderr = console.Console(stderr=True, force_jupyter=False, force_terminal=False)
    with bars.Progress(*columns, console=stderr) as bar:
        task = bar.add_task("", total=None)
        shown = 0

        def report(now: Progress) -> None:
            nonlocal shown
            quality = f"{now.psnr:.2f} dB"
            bar.update(task, completed=now.step, total=now.steps, description=quality)
            tenths = 10 * now.step // now.steps
            if not stderr.is_terminal and shown < tenths < 10:
                shown = tenths  # a log file cannot show a moving bar
                stderr.print(f"{title}: step {now.step} of {now.steps}, {quality}")

        yield report
