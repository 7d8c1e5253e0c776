"""A stage is one plain function from a task to a result. Every engine runs tasks through `BoundStage.perform`."""

import math
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Self, TypeVar

import msgspec

from dsio import user_code
from dsio.errors import SourceError
from dsio.run.crashes import CrashTrace
from dsio.run.progress import Heartbeat
from dsio.storage import Folder, Storage
from dsio.storage.faults import retrying
from dsio.table.records import Fragment, Input, StoredFile

W = TypeVar("W")
R = TypeVar("R")

DECODED_BYTES_WORTH_PROCESSES = 2**25  # for work that holds the interpreter's lock
_ATTEMPTS = 3


class Stopped(BaseException):
    """The run was told to stop. Not an `Exception`, so that nothing takes it for a bad sample."""


class Task(msgspec.Struct, Generic[W], frozen=True, gc=False):
    """Equal keys stand for equal work, in any run of one job."""

    key: str
    weight: int  # about the bytes that it reads
    work: W
    checkpoint: str = ""  # the file for its result; the run names it


class WriteResult(msgspec.Struct, frozen=True, gc=False):
    """The result of a task that writes rows."""

    fragments: list[Fragment]
    stored_features: list[str]  # of each fragment

    def other_files(self) -> list[StoredFile]:
        return []

    def files(self) -> list[StoredFile]:
        return [file for fragment in self.fragments for file in fragment.files()] + self.other_files()

    def shared(self) -> Self:
        """With one copy of each schema's text among all results, of which there may be millions."""
        return msgspec.structs.replace(self, stored_features=list(map(sys.intern, self.stored_features)))

    def is_final(self) -> bool:
        """False if a later run should do the task again."""
        return True

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(sum(it.rows for it in self.fragments), sum(it.shard.size for it in self.fragments))


@dataclass(frozen=True)
class WorkerEnv:
    """The places that workers must reach, and the user's code that they must have."""

    output: Folder
    marker: str | None  # the output's `marker_id`
    source: Storage
    source_names: list[str]
    landmarks: list[Input]
    functions: list[Any]


@dataclass
class Attempt:
    """One try at a task. The stage may set `heartbeat`, by which the engine asks how far it is."""

    env: WorkerEnv
    check_stop: Callable[[], None]
    is_retry: bool = False  # an earlier try of this run may have left files
    heartbeat: Callable[[], Heartbeat] = Heartbeat
    trace: CrashTrace | None = None  # where an earlier try crashed its worker


class Resources(NamedTuple):
    """What one task needs of Ray."""

    cpus: float = 1
    gpus: float = 0


class Stage(Generic[W, R]):
    """It is sent to each worker once. One whose results are `WriteResult` has checkpoints."""

    phase: str
    checkpoint_type: type[WriteResult] | None = None

    bytes_worth_processes = math.inf  # more to read than this pays for starting them
    resources = Resources()
    keeps_workers = False  # its set-up is costly or bound to a GPU, so on Ray its tasks go to actors
    insists = False  # a cluster that cannot give its resources is an error, and is not waited for
    is_one_pass = False  # its input can be read only once, and only in the caller's thread
    needs_pandas = True
    threads_a_core = 1  # more for tasks that mostly wait for a store

    def setup(self) -> None:
        """Called once in each worker process."""

    def __call__(self, task: Task[W], attempt: Attempt) -> R:
        raise NotImplementedError


class TaskOutcome(NamedTuple):
    """What a worker sends back."""

    result: Any
    was_retried: bool


@dataclass
class BoundStage:
    """A stage, and where it works."""

    stage: Stage[Any, Any]
    env: WorkerEnv
    _is_set_up: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundStage, (self.stage, self.env)

    def perform(self, task: Task[Any], attempt: Attempt) -> TaskOutcome:
        """Passing faults of a store are outlasted here."""
        try:
            return self._perform(task, attempt)
        except SystemExit as error:  # which would end the job as if it had succeeded
            raise SourceError(user_code.about_exit(error)) from None

    def _perform(self, task: Task[Any], attempt: Attempt) -> TaskOutcome:
        with self._lock:
            if not self._is_set_up:
                self.stage.setup()
                self._is_set_up = True

        def once() -> Any:
            try:
                return self.stage(task, attempt)
            except BaseException:
                attempt.is_retry = True
                raise

        result = retrying(once, 1 if self.stage.is_one_pass else _ATTEMPTS, patience=0)  # each request had its own
        return TaskOutcome(self._first_result(task, result) if task.checkpoint else result, attempt.is_retry)

    def _first_result(self, task: Task[Any], result: WriteResult) -> WriteResult:
        """A worker that was given up for lost may thaw. Of the two attempts, the first to store its result wins."""
        output, data = self.env.output, msgspec.json.encode(result)
        first = output.storage.create(output / task.checkpoint, data)
        if first == data:
            return result
        winner = msgspec.json.decode(first, type=type(result))
        output.delete_all(file.name for file in set(result.files()) - set(winner.files()))
        return winner
