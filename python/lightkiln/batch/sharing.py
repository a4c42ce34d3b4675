"""Sharing a library's items out among ranks."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from lightkiln.batch.slots import STATE, OtherOptionsError, Slot
from lightkiln.batch.stopping import stopping_gently
from lightkiln.ranks import Ranks

# Takes an item and the file to write, and gives a result that JSON can hold.
Work: TypeAlias = Callable[[Path, Path], Any]


@dataclass(frozen=True)
class Outcome:
    item: Path
    status: Literal["done", "skipped", "failed"]
    files: list[Path] = field(default_factory=list)
    result: Any = None  # what the work returned, now or in an earlier run
    error: str | None = None


def share(ranks: Ranks, work: Work, slots: list[Slot], device: str) -> list[Outcome]:
    """Deal the unfinished slots out in turn, and give every rank all their outcomes.

    All ranks pass the same slots. An exception fails its own item alone.
    """

    def say(line: str) -> None:
        rank = f"rank {ranks.rank}: " * (ranks.size > 1)
        print(f"{rank}{line}\n", end="", file=sys.stderr, flush=True)  # as one write

    with ranks.together():
        settled = _settle(slots) if ranks.leads else {}
    outcomes = ranks.gather(settled)[0]
    for outcome in settled.values():
        if outcome.error:
            say(f"{outcome.item} failed: {outcome.error}")

    mine = [at for at in range(len(slots)) if at not in outcomes][ranks.rank :: ranks.size]
    own = {}
    for count, at in enumerate(mine, 1):
        say(f"{slots[at].item} on {device} ({count} of {len(mine)})")
        own[at] = outcome = _make(slots[at], work)
        say(f"{outcome.item} {outcome.status}" + (f": {outcome.error}" if outcome.error else ""))
    for each in ranks.gather(own):
        outcomes |= each
    return [outcomes[at] for at in range(len(slots))]


def _settle(slots: list[Slot]) -> dict[int, Outcome]:
    """The outcomes of those that take no work, by their places in the list."""
    rivals = defaultdict(list)
    for slot in slots:
        rivals[slot.output].append(slot.item)
    settled = {}
    for at, slot in enumerate(slots):
        try:
            if others := [item for item in rivals[slot.output] if item != slot.item]:
                raise ValueError(
                    f"it would share {slot.output} with {others[0]}; rename one, or leave it out"
                )
            if finished := slot.finished():
                settled[at] = Outcome(slot.item, "skipped", *finished)
            else:
                slot.checkpoints()  # for its check of their options
        except OtherOptionsError:
            raise  # a slip in the command, and going on would leave a mixed library
        except Exception as error:
            settled[at] = _failure(slot, error)
    if len(settled) < len(slots):  # so that a folder which cannot be written is one error
        (slots[0].output.parent / STATE).mkdir(parents=True, exist_ok=True)
    return settled


def _make(slot: Slot, work: Work) -> Outcome:
    try:
        with stopping_gently(), slot.claimed():
            if finished := slot.finished():  # by another job, since the shares were dealt
                return Outcome(slot.item, "skipped", *finished)
            with slot.attempt():
                result = work(slot.item, slot.draft)
                return Outcome(slot.item, "done", slot.publish(result), result)
    except Exception as error:
        return _failure(slot, error)


def _failure(slot: Slot, error: Exception) -> Outcome:
    explains_itself = isinstance(error, OSError | ValueError | RuntimeError) and str(error)
    message = str(error) if explains_itself else repr(error)
    return Outcome(slot.item, "failed", error=" ".join(message.splitlines()))
