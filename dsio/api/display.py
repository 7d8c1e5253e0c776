"""Shows progress as a live bar on a terminal, as plain lines in a log, or not at all except for warnings."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from dsio.runtime.progress import Heartbeat, Progress
from dsio.sizes import counted, format_bytes, printable

_MAX_SECONDS_BETWEEN_LINES = 10


class LoggedWarnings(Progress):
    def warn(self, message: str) -> None:
        logging.getLogger("dsio").warning("%s", printable(message, keep="\n"))


class ProgressLines(Progress):
    """Prints a status line to stderr after two seconds, and then at growing intervals."""

    def __init__(self) -> None:
        self.phase("starting")

    def phase(self, name: str, noun: str = "") -> None:
        self._name, self._noun, self._started = name, noun, time.monotonic()
        self._count = 0
        self._done: Heartbeat | None = None
        self.fraction: float | None = None

    def tick(self, count: int) -> None:
        self._count += count

    def update(self, done: Heartbeat, fraction: float) -> None:
        self._done, self.fraction = done, fraction

    def warn(self, message: str) -> None:
        print(f"warning: {printable(message, keep=chr(10))}", file=sys.stderr)

    def status(self) -> str:
        seconds, done, fraction = max(1e-3, time.monotonic() - self._started), self._done, self.fraction
        rate = f"{self._count / seconds:,.0f}/s" if self._count >= seconds else f"in {seconds:.0f} s"
        parts = [f"{self._count:,} {self._noun}", rate] if self._count else []
        if done:
            size, speed = format_bytes(done.bytes), f"{format_bytes(done.bytes / seconds)}/s"
            parts = [f"{fraction or 0:.0%}", counted(done.rows, "row"), size, speed]
            parts += [f"{timedelta(seconds=round(seconds / fraction - seconds))} left"] if fraction else []
            parts.append(f"{done.rejected:,} rejected")
        return f"{self._name}: {', '.join(parts) or f'{seconds:.0f} s'}"

    @contextmanager
    def running(self) -> Iterator[None]:
        def report() -> None:
            wait = 2
            while not ended.wait(wait):
                print(self.status(), file=sys.stderr, flush=True)
                wait = min(_MAX_SECONDS_BETWEEN_LINES, 2 * wait)

        ended = threading.Event()
        threading.Thread(target=report, daemon=True).start()
        try:
            yield
        finally:
            ended.set()


class LiveBar(ProgressLines):
    def __rich__(self) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        bar = ProgressBar(None if self.fraction is None else 1, self.fraction or 0, width=20)
        line = Table.grid(padding=(0, 1))
        line.add_row(bar, Text(self.status(), no_wrap=True))
        return line

    @contextmanager
    def running(self) -> Iterator[None]:
        from rich.console import Console
        from rich.live import Live

        with Live(self, console=Console(stderr=True), transient=True, redirect_stdout=False):
            yield


@contextmanager
def progress_for(shown: bool, quiet: Progress | None = None) -> Iterator[Progress]:
    """Yield a progress bar on a terminal, or else status lines. Unless `shown`, yield `quiet` or a warning logger."""
    if not shown:
        yield quiet or LoggedWarnings()
        return
    display = LiveBar() if sys.stderr.isatty() else ProgressLines()
    with display.running():
        yield display
