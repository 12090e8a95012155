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

from disagg.stop_signals import STOP_SIGNALS

log = logging.getLogger(__name__)

_CLEANING_UP_S = 20.0
_LAST_ACT_S = 5.0
_LONGEST_POLL_S = 60.0  # A long drain's timeout would overflow `poll`.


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
        self._wait_for_the_deadline()
        # The last act may be stuck too, if only on a full standard error.
        last_act = threading.Thread(target=self._say_why_and_act, daemon=True)
        last_act.start()
        last_act.join(_LAST_ACT_S)
        os._exit(1)

    def _wait_for_the_deadline(self) -> None:
        """The first signal allows a drain and the cleaning up. A later one cuts the drain short."""
        poller = select.poll()
        poller.register(self._reading, select.POLLIN)
        deadline_s = math.inf
        while (left_s := deadline_s - time.monotonic()) > 0:
            awaits_first_signal = deadline_s == math.inf
            timeout_ms = None if awaits_first_signal else 1000 * min(left_s, _LONGEST_POLL_S)
            if not poller.poll(timeout_ms):
                continue
            (number,) = os.read(self._reading, 1)
            if number in STOP_SIGNALS:
                drain_s = self.drain_s if awaits_first_signal else 0
                deadline_s = min(deadline_s, time.monotonic() + drain_s + _CLEANING_UP_S)

    def _say_why_and_act(self) -> None:
        log.error("The server is stuck, probably in a call to Ray, and is ended by force.")
        self._last_act()
