"""The processes of one job, as `torchrun` starts them. A process alone needs no PyTorch."""

import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar

from lightkiln import _native
from lightkiln.devices import device_name, device_number

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Ranks:
    """This process's place among them. All must call the methods in the same order."""

    rank: int = 0
    size: int = 1
    group: "ProcessGroup | None" = None  # over gloo

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's value, on every rank."""
        if self.group is None:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.size
        with self.exchanging():
            distributed.all_gather_object(values, value, self.group)
        return values

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """Around a collective, whose own errors begin with a line of gloo's source."""
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(f"rank {self.rank} lost touch with another: {error}") from error

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all at the block's end. If it raises on any rank, it raises on all."""
        try:
            yield
        except BaseException as error:
            with suppress(RuntimeError):  # this rank's own error says more than a lost peer
                self.gather(f"rank {self.rank} stopped: {str(error) or type(error).__name__}")
            raise
        for message in self.gather(""):
            if message:
                raise RuntimeError(message)


def local_device(device: object) -> str:
    """Resolve `device`. A GPU that has no number is that of LOCAL_RANK, counted round.

    It does not try the GPU, which would leave each rank a context on the first one too.
    """
    gpu = re.fullmatch(r"cuda(?::([0-9]+))?", "cuda" if device is None else str(device).lower())
    if gpu and (count := _native.cuda_state()[2]):
        local_rank = _setting("LOCAL_RANK")
        own = _native.current_gpu() if local_rank is None else local_rank % count
        if (number := int(gpu[1] or own)) < count:
            return device_name(number)
    return device_name(device_number(device))


def local_size() -> int:
    """How many ranks share this machine."""
    return _setting("LOCAL_WORLD_SIZE") or 1


def may_restart() -> bool:
    """Whether torchrun repeats the command after a failure. Its count of restarts cannot tell
    whether it has: each machine counts only its own failures."""
    return bool(_setting("TORCHELASTIC_MAX_RESTARTS"))


@contextmanager
def joined(timeout: timedelta | None = None) -> Iterator[Ranks]:
    """The ranks of PyTorch's default process group if there is one, or else this process alone."""
    if not _has_group():
        yield Ranks()
        return
    from torch import distributed

    group = distributed.new_group(backend="gloo", timeout=timeout)
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), group)
    finally:
        distributed.destroy_process_group(group)


@contextmanager
def launched(timeout: timedelta | None = None) -> Iterator[Ranks]:
    """As `joined`, but under torchrun it makes the default group if there is none."""
    if _has_group() or _setting("RANK") is None or _setting("WORLD_SIZE") is None:
        with joined(timeout) as ranks:
            yield ranks
        return
    if find_spec("torch") is None:
        raise ModuleNotFoundError(
            "RANK and WORLD_SIZE are set, and ranks need PyTorch: pip install 'lightkiln[torch]'"
        )
    from torch import distributed
    from torch.distributed.distributed_c10d import PrefixStore
    from torch.distributed.rendezvous import rendezvous

    store, rank, size = next(rendezvous("env://"))
    store = PrefixStore(_agree_on_prefix(store, rank, size), store)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    with joined(timeout) as ranks:
        yield ranks
    # Not after an error: closing NCCL would wait for ranks that are waiting for this one.
    distributed.destroy_process_group()


def _agree_on_prefix(store: Any, rank: int, size: int) -> str:
    """A new one for the group's keys. torchrun's store outlives a restart, and a rank that read the
    addresses of the last attempt would fail to connect. Only an answer to its own token is new."""
    token = secrets.token_hex(8)
    if rank:
        store.set(f"lightkiln/asks/{rank}", token)
        prefix: str = store.get(f"lightkiln/answers/{token}").decode()
        store.add(f"{prefix}/agreed", 1)
        return prefix
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"{token}/agreed", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all {size} ranks started within {store.timeout}")
        for other in range(1, size):
            store.set(f"lightkiln/answers/{store.get(f'lightkiln/asks/{other}').decode()}", token)
        time.sleep(0.05)
    return token


def _has_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def _setting(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, got {text!r}")
    return int(text) if text else None
