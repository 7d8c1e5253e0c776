"""Makes the Parquet files of a push on the workers, and uploads them."""

import tempfile
from dataclasses import dataclass
from functools import partial

from dsio.ops.export.exporter import ExportWork
from dsio.ops.export.hub.exporter import HubExporter
from dsio.ops.push import publisher
from dsio.ops.push.client import HubClient
from dsio.ops.push.publisher import Publisher, Uploaded
from dsio.runtime.runner import Runner
from dsio.runtime.stage import Attempt, Stage, Task
from dsio.storage.backends.hub.library_settings import without_progress_bars
from dsio.storage.backends.hub.rate_limits import patiently
from dsio.storage.checksums import digest
from dsio.storage.parallel import Background


@dataclass
class Upload(Stage[ExportWork, Uploaded]):
    """Makes one Parquet file in the worker's temporary folder, and sends it to the Hub."""

    phase = "uploading"
    threads_per_core = 2

    exporter: HubExporter
    client: HubClient

    def __call__(self, task: Task[ExportWork], attempt: Attempt) -> Uploaded:
        with tempfile.TemporaryFile() as temporary, without_progress_bars():
            file = self.exporter.write(task.work, attempt, temporary.write)
            addition = patiently(partial(self.client.upload, task.work.name, temporary))
        return Uploaded(task.work.name, file, addition)


def upload_files(runner: Runner, stage: Upload, works: list[ExportWork], commits: Publisher) -> list[Uploaded]:
    """Upload the files, and commit them meanwhile if they are too many for one commit. Return those that are left.

    The commits run on a thread, because the engine must go on watching the workers while one waits out a rate limit.
    """
    tasks, most = [Task(digest(work), work.size, work) for work in works], publisher.FILES_PER_COMMIT
    ready: list[Uploaded] = []
    adding: Background[None] | None = None
    for _, uploaded in runner.execute(stage, tasks, [task.weight for task in tasks]):
        ready.append(uploaded)
        if adding and adding.done():
            adding.result()
            adding = None
        if len(ready) > most and not adding:
            adding, ready = Background(commits.add, ready[:most]), ready[most:]
    runner.progress.phase("committing")
    if adding:
        adding.result()
    return ready
