"""Defines the step interface, which built-in steps and plug-ins share. docs/extending.md has an example."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

from dsio import user_code
from dsio.batch import Batch, Origin
from dsio.errors import OptionError
from dsio.schema.types import Columns, File
from dsio.sources.files import SourceFiles
from dsio.steps.journal import Journal
from dsio.steps.media import MediaStore

T = TypeVar("T")


class Phase(IntEnum):
    """Orders the steps of a pipeline. Steps of the same phase run in the order in which they were given."""

    FILTER = 1  # sees the source's own columns
    SELECT = 2  # sees the columns after --columns and --rename
    TRANSFORM = 3  # follows --map, and is the only phase that may replace a column
    TRANSCODE = 4
    FINISH = 5  # sees media as it will be stored


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Declares what a step does and needs, so that dsio can order, schedule and check the step."""

    phase: Phase = Phase.TRANSFORM
    opens_media: bool = False  # remote files are then prefetched, and their sizes count when units are planned
    reads_whole: tuple[type[File], ...] = ()  # the media types whose large remote files are worth downloading first
    changes_media: bool = False  # a dry run then estimates the output's size by running the steps on a few rows
    is_gil_bound: bool = False  # the local engine then prefers processes to threads
    is_stateful: bool = False  # a row's result depends on earlier rows, so an interrupted unit restarts from row 0
    may_drop_rows: bool = True
    may_add_rows: bool = False  # the step must count the extra rows in `context.progress.added`
    needs_actor: bool = False  # set-up is expensive, so Ray runs the tasks on long-lived actors
    needs_ray: bool = False  # `cpus` and `gpus` are requirements, so `--engine auto` runs the job on Ray


class PendingCall(NamedTuple):
    """Describes a call of user code that has not returned yet, on the row with this id."""

    began: float
    origin: Origin
    id: int


@dataclass
class StepProgress:
    """Collects what steps report for the heartbeat and the row counts."""

    done: int = 0  # the number of samples that a slow step has finished
    added: int = 0  # the number of rows beyond one per sample
    call: PendingCall | None = None

    def reach(self, position: int) -> None:
        """Record that a slow step has finished the sample at this position."""
        self.done = max(self.done, position + 1)


@dataclass
class StepContext:
    """Gives the steps access to the files, schema and progress of the unit that they work on."""

    files: SourceFiles
    check_stop: Callable[[], None] = lambda: None  # raises once the job is cancelled; call it during slow work
    warn: Callable[[str, str], None] = lambda topic, message: None  # shows the first message of each topic
    output: Columns = field(default_factory=dict)  # the output schema so far
    labels: Columns = field(default_factory=dict)  # the class labels that the dataset has numbered already
    seen: set[str] = field(default_factory=set)  # every column name so far, both before and after renaming
    media: MediaStore = field(default_factory=MediaStore)
    progress: StepProgress = field(default_factory=StepProgress)
    is_traced: bool = False  # dsio is locating a crash, so a step must finish each batch before it takes the next
    positions_per_sample: int = 1  # with `--clip`, each clip has a position of its own after the first step
    precomputed: range | None = None  # the positions that this pass covers, if it only fills the journal
    _states: dict[type, Any] = field(default_factory=dict, init=False)

    def state(self, state_class: type[T]) -> T:
        """Return this context's one instance of `state_class`, for state that must outlive a call of `Step.run`."""
        if state_class not in self._states:
            self._states[state_class] = state_class()
        state: T = self._states[state_class]
        return state

    def may_open(self, path: str | None) -> bool:
        """Return whether a step may open a path of the batch that it took last. Data could point anywhere."""
        return path is not None and (path in self.files.known or self.media.trusts(path))


def journal_of(context: StepContext) -> Journal:
    """Return the task's journal. It is no attribute of the context, because only built-in steps may use it."""
    return context.state(Journal)


def set_journal(context: StepContext, journal: Journal) -> None:
    context._states[Journal] = journal


class Step:
    """Transforms batches. Override `apply` to handle one batch at a time, or `run` to keep state between batches.

    Rows that a step leaves out count as filtered, and rows that it marks with a `Fault` count as rejected. Threads
    share one step object, so keep a unit's state in local variables of `run`, and not on `self`.
    """

    cpus: float = 1
    gpus: float = 0
    traits = Traits(opens_media=True, is_gil_bound=True)  # the safe assumptions for a step that declares nothing

    def __init_subclass__(cls, **arguments: Any) -> None:
        """Assume that a step is stateful if it overrides `run` without declaring its traits."""
        super().__init_subclass__(**arguments)
        if cls.run is not Step.run and cls.traits is Step.traits:
            cls.traits = replace(Step.traits, is_stateful=True)

    def setup(self) -> None:
        """Prepare the step, for example by loading a model. Each worker process calls this once, before any rows."""

    def apply(self, batch: Batch) -> Batch:
        """Return the batch with changed columns, fewer rows, or rows marked as bad."""
        raise NotImplementedError

    def run(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        """Yield the transformed batches of one unit, keeping the rows in order.

        Args:
            batches: The unit's batches. Derive each result from one of them, so that its rows keep their origin.
            context: The unit's files, schema and progress.
        """
        for batch in batches:
            result = self.apply(batch)
            if not isinstance(result, Batch):
                raise OptionError(f"{type(self).__name__}.apply must return a dsio.Batch, not {type(result).__name__}")
            yield result

    def fingerprint(self) -> Any:
        """Return a JSON-like value that changes whenever the output would. The default hashes code and attributes."""
        return user_code.identify(main_method(self)).code

    def missing_columns(self, context: StepContext) -> set[str]:
        """Return the columns that the step's settings name but that no row so far contains, to report typos."""
        return set()


def main_method(step: Step) -> Callable[..., Any]:
    """Return the step's `run` method if it overrides that, and otherwise its `apply` method."""
    return step.apply if type(step).run is Step.run else step.run
