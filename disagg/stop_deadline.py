"""Ends the process a bounded time after a stop signal, whatever its main thread is stuck in.

Python runs a signal's handler only between the main thread's bytecodes, so a call into Ray that
never returns would put it off for ever. But the signal's number goes to the wake-up descriptor at
once, and another thread can read it there.
"""

import logging
import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_CLEANING_UP_S = 20.0
_LAST_ACT_S = 5.0


class StopDeadline:
    def __init__(self, last_act: Callable[[], None]) -> None:
        """`last_act` is called from another thread, just before a forced exit."""
        self.drain_s = 0.0  # how much longer the first signal allows
        self._last_act = last_act
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        self.listen()
        threading.Thread(target=self._watch, name="stop deadline", daemon=True).start()

    def listen(self) -> None:
        """Call this again from within an event loop, which takes the descriptor for itself."""
        signal.set_wakeup_fd(self._writing)

    def begin(self) -> None:
        """Start the clock as a signal would, for a stop that the server decides on itself."""
        os.write(self._writing, bytes([signal.SIGTERM]))

    def _watch(self) -> None:
        poller = select.poll()
        poller.register(self._reading, select.POLLIN)
        deadline_s = math.inf
        while (left_s := deadline_s - time.monotonic()) > 0:
            is_first = deadline_s == math.inf
            if not poller.poll(None if is_first else 1000 * min(left_s, 60)):
                continue
            if os.read(self._reading, 1)[0] in STOP_SIGNALS:
                allowed_s = _CLEANING_UP_S + (self.drain_s if is_first else 0)
                deadline_s = min(deadline_s, time.monotonic() + allowed_s)
        # The last act may be stuck too, if only on a full standard error.
        last_act = threading.Thread(target=self._say_why_and_act, daemon=True)
        last_act.start()
        last_act.join(_LAST_ACT_S)
        os._exit(1)

    def _say_why_and_act(self) -> None:
        log.error("The server is stuck, probably in a call to Ray, and is ended by force.")
        self._last_act()
