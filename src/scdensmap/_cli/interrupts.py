"""Conversion of termination signals to an exception, so that temporary files are removed."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager

TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


class SignalInterrupt(BaseException):
    """The command received a termination signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.received_signal = signal.Signals(signal_number)


class InterruptHandler:
    """Raises `SignalInterrupt` on the first signal only, so that cleanup is never interrupted."""

    def __init__(self) -> None:
        self._received_signal: int | None = None
        self._is_committing = False

    def _handle_signal(self, signal_number: int, _: object) -> None:
        if self._received_signal is None and not self._is_committing:
            self._received_signal = signal_number
            raise SignalInterrupt(signal_number)

    def raise_if_interrupted(self) -> None:
        """Raise again if a signal arrived, since libraries suppress exceptions in callbacks."""
        if self._received_signal is not None:
            raise SignalInterrupt(self._received_signal)

    def begin_commit(self) -> None:
        """Ignore all further signals, because the results are about to replace the old files."""
        self._is_committing = True
        self.raise_if_interrupted()

    @contextmanager
    def handle_signals(self) -> Iterator[InterruptHandler]:
        """Install this handler for `TERMINATION_SIGNALS`, and restore the previous ones on exit."""
        previous_handlers = {}
        for signal_number in TERMINATION_SIGNALS:
            is_ignored = signal.getsignal(signal_number) is signal.SIG_IGN
            if signal_number.name == "SIGHUP" and is_ignored:  # as it is under `nohup`
                continue
            previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        try:
            yield self
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
