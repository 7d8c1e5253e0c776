"""Showing progress: a live bar on a terminal, plain lines in a log, or only warnings."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from dsio.run.progress import Heartbeat, Progress
from dsio.sizes import counted, format_bytes, printable

_LOG_SECONDS = 10


class Logged(Progress):
    def warn(self, message: str) -> None:
        logging.getLogger("dsio").warning("%s", printable(message, keep="\n"))


class Lines(Progress):
    """A line when a phase has lasted a while, and then one at intervals."""

    def __init__(self) -> None:
        self.phase("starting")

    def phase(self, name: str, noun: str = "") -> None:
        self._name, self._noun, self._began = name, noun, time.monotonic()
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
        seconds, done, fraction = max(1e-3, time.monotonic() - self._began), self._done, self.fraction
        rate = f"{self._count / seconds:,.0f}/s" if self._count >= seconds else f"in {seconds:.0f} s"
        parts = [f"{self._count:,} {self._noun}", rate] if self._count else []
        if done:
            parts = [
                f"{fraction or 0:.0%}",
                counted(done.rows, "row"),
                format_bytes(done.bytes),
                f"{format_bytes(done.bytes / seconds)}/s",
            ]
            parts += [f"{timedelta(seconds=round(seconds / fraction - seconds))} left"] if fraction else []
            parts.append(f"{done.rejected:,} rejected")
        return f"{self._name}: {', '.join(parts) or f'{seconds:.0f} s'}"

    @contextmanager
    def running(self) -> Iterator[None]:
        def report() -> None:
            wait = 2
            while not ended.wait(wait):
                print(self.status(), file=sys.stderr, flush=True)
                wait = min(_LOG_SECONDS, 2 * wait)

        ended = threading.Event()
        threading.Thread(target=report, daemon=True).start()
        try:
            yield
        finally:
            ended.set()


class Bar(Lines):
    def __rich__(self) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        line = Table.grid(padding=(0, 1))
        line.add_row(
            ProgressBar(None if self.fraction is None else 1, self.fraction or 0, width=20),
            Text(self.status(), no_wrap=True),
        )
        return line

    @contextmanager
    def running(self) -> Iterator[None]:
        from rich.console import Console
        from rich.live import Live

        with Live(self, console=Console(stderr=True), transient=True, redirect_stdout=False):
            yield


@contextmanager
def progress_for(shown: bool, quiet: Progress | None = None) -> Iterator[Progress]:
    if not shown:
        yield quiet or Logged()
        return
    display = Bar() if sys.stderr.isatty() else Lines()
    with display.running():
        yield display
