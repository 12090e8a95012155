"""The signals that stop a server. Only the main thread may call these functions."""

import contextlib
import signal
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def handle(handler: Callable[..., object] | signal.Handlers) -> None:
    for number in STOP_SIGNALS:
        is_under_nohup = number is signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, handler)


def ignore() -> None:
    handle(signal.SIG_IGN)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """The first signal ends the block. No other may interrupt the cleaning up, or what follows."""

    def interrupt(*_: object) -> None:
        ignore()
        raise KeyboardInterrupt

    handle(interrupt)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        ignore()


def repeat_a_lost_interrupt() -> None:
    """Raise the `KeyboardInterrupt` of `interruptible` again, if something has swallowed it.

    Ray's start can do that, and so can any finalizer. Every later signal would then be ignored.
    """
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        raise KeyboardInterrupt
