"""Putting off Ctrl-C while it would destroy finished work."""

import signal
import threading
from contextlib import ExitStack
from functools import cache
from typing import Any

from numba.core import serialize

# numba calls this for each array that it returns, and an interrupt in there can crash the process.
# A hit in `cache` runs no Python code, so the interrupt waits. numba looks the name up only once.
serialize._numba_unpickle = cache(serialize._numba_unpickle)


class HeldInterrupts(ExitStack):
    """From `start` to the end of the `with` block, an interrupt only sets `arrived`."""

    arrived = False

    def start(self) -> None:
        # Python interrupts no other thread, and another handler may not mean to stop us.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGINT, self._note)

    def _note(self, *_: Any) -> None:
        self.arrived = True
