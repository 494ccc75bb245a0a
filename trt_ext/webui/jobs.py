"""The one long job of the tab and the API. It outlives the page that started it."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Literal

from ..building.progress import Progress
from ..convert import Row
from ..errors import Cancelled, TrtExtError

log = logging.getLogger(__name__)


class Busy(TrtExtError):
    """Another job is running."""


class Job(Progress):
    """Making one has no effect, so the tab can make it just to see whether it is refused."""

    def __init__(
        self, title: str, work: Callable[["Job"], str], *, stages: int = 1, files: int = 0
    ) -> None:
        """`stages` is about how often `work` calls `begin`, for each file if there are several."""
        super().__init__()
        self.state: Literal["running", "done", "failed", "cancelled"] = "running"
        self.title, self.files, self._work = title, files, work
        self.task = self.phase = self.message = ""
        self.rows: list[Row] = []
        self.lines: deque[str] = deque(maxlen=400)
        self.notice = ""  # of a change that it has made besides, which stands however it ends
        self.by_program = False  # it builds with trtexec
        self.has_caveat = False  # it is done, but the message is no plain success
        self.result: object = None  # what it has made for the tab to show
        self.started, self._ended = time.monotonic(), 0.0
        self._stop: Callable[[], object] | None = None
        self._stages, self._begun = stages, 0
        self._start = self._share = self._reached = 0.0  # of the stage, within its file

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self.started

    @property
    def done(self) -> float:
        """From 0 to 1 over the whole job. It never goes back."""
        if self.state == "done":
            return 1.0
        return min((len(self.rows) + self._reached) / max(self.files, 1), 1.0)

    @property
    def failure(self) -> str:
        """Why it failed, or else why the first of its files did."""
        causes = (row.reason for row in self.rows if row.status == "failed")
        return self.message if self.state == "failed" else next(causes, "")

    def begin(self, title: str) -> None:
        super().begin(title)
        self.task, self.phase = title, ""
        self.lines.append(title)
        self._start = self._reached
        self._share = (1 - self._start) / max(self._stages - self._begun, 1)
        self._begun += 1

    def update(self, done: float, phase: str) -> None:
        self._reached, self.phase = max(self._reached, self._start + self._share * done), phase

    def add_row(self, row: Row) -> None:
        self._begun, self._start, self._share, self._reached = 0, 0.0, 0.0, 0.0
        self.rows.append(row)

    def write(self, line: str) -> None:
        self.lines.append(line[:1000])

    def cancel(self) -> None:
        self.cancelled.set()
        if stop := self._stop:
            stop()

    @contextlib.contextmanager
    def stopped_by(self, stop: Callable[[], object]) -> Iterator[None]:
        """For work that does not call `check`, and has its own way to be stopped."""
        self._stop = stop
        try:
            self.check()
            yield
        finally:
            self._stop = None

    def run(self) -> None:
        state: Literal["done", "failed", "cancelled"]
        try:
            self.message, state = self._work(self), "done"
        except Cancelled as error:
            self.message, state = str(error), "cancelled"
        except TrtExtError as error:
            self.message, state = str(error), "failed"
        except Exception as error:
            log.exception("%s failed", self.title)
            self.message, state = (
                f"{error!r}. Please report this, with the console's log.",
                "failed",
            )
        self._ended, self.state = time.monotonic(), state
        if state != "failed":
            log.info("%s: %s", self.title, self.message)
        if self.failure:
            log.warning("Failed: %s", self.failure)


class Jobs:
    def __init__(self) -> None:
        self.latest: Job | None = None
        self._lock = threading.Lock()

    @property
    def running(self) -> Job | None:
        return job if (job := self.latest) and job.state == "running" else None

    def check_free(self) -> None:
        if job := self.running:
            raise Busy(f'"{job.title}" is still running. Wait for it, or cancel it.')

    def start(self, job: Job) -> None:
        with self._lock:
            self.check_free()
            self.latest = job
        threading.Thread(target=job.run, name="trt-ext-job", daemon=True).start()

    def cancel(self) -> bool:
        if job := self.running:
            job.cancel()
        return bool(job)


JOBS = Jobs()
