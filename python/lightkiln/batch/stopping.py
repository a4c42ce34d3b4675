"""Giving work the chance to save itself when a job is told to end."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stopping_gently() -> Iterator[None]:
    """The first signal to end acts as Ctrl-C. Later ones do nothing, as a launcher, a scheduler
    and a parent may each send theirs."""

    def interrupt(*_: object) -> None:
        for number in previous:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    def redirect(*_: object) -> None:  # through SIGINT, which fits defer while they step or save
        signal.raise_signal(signal.SIGINT)

    previous = {signal.SIGINT: signal.signal(signal.SIGINT, interrupt)}
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            previous[number] = signal.signal(number, redirect)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
