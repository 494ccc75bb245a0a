"""How a long job reports, and how it is stopped."""

import logging
import threading

from ..errors import Cancelled

log = logging.getLogger(__name__)


class Progress:
    """Hears from a long job, and can stop it. This one only passes the log on."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()

    def update(self, done: float, phase: str) -> None:
        """`done` goes from 0 to 1 for each piece of work."""

    def begin(self, title: str) -> None:
        log.info("%s", title)

    def write(self, line: str) -> None:
        log.debug("%s", line)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled("Cancelled. Engines that were finished are kept.")
