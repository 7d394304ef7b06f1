"""Deferring Ctrl-C, SIGTERM and SIGHUP until a checkpoint has been written."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that collects signal numbers, and deliver the first on exit. A second Ctrl-C is not deferred."""
    received: list[int] = []

    def record_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: signal.signal(number, record_signal)
        for number in signal.Signals
        if is_main_thread
        and number.name in ("SIGINT", "SIGTERM", "SIGHUP")
        and signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        raise SystemExit(128 + received[0])  # the previous handler returned, but the epoch is incomplete
