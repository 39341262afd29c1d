"""Let a loop finish its step, and save, before it obeys Ctrl-C or SIGTERM."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class DeferredSignals:
    """Notes the first signal, and delivers it on leaving the block. A second acts at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        # Launchers repeat a signal that the whole process group already got; only Ctrl-C insists.
        if number == signal.SIGINT:
            signal.signal(number, self._previous[number])

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.received is not None and kind is None:
            signal.raise_signal(self.received)
