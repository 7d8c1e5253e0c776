"""What a step provides. docs/extending.md shows a whole one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dsio import user_code
from dsio.errors import OptionError
from dsio.features.types import Columns
from dsio.sources.batch import Batch, Origin
from dsio.sources.files import SourceFiles
from dsio.storage import Folder


class PendingCall(NamedTuple):
    """Of the user's function, on the row with this id."""

    began: float
    origin: Origin
    id: int


@dataclass
class StepContext:
    """What the steps share while they work on one unit."""

    files: SourceFiles
    check_stop: Callable[[], None]
    output: Columns  # the stored columns' types, so far
    seen: set[str]  # every column met, under any of its names
    labels: Columns = field(default_factory=dict)  # the numbers that label columns start from
    shared_columns: frozenset[str] = frozenset()  # whose files are named by many rows
    folder: Folder | None = None  # the dataset, unless nothing is to be written
    trusted: tuple[str, ...] = ()  # the starts of the URLs that rows may name
    filtered_on: set[str] = field(default_factory=set)  # the names that the filter found a column for
    sizes: dict[str, int] = field(default_factory=dict)  # of the media that rows hold only the path of
    copied_bytes: int = 0
    warn: Callable[[str, str], None] = lambda topic, message: None
    looks_up_paths: bool = False  # rows come from the user's code, so they may name any file
    compared: frozenset[str] | None = None  # the bare words that the filter has taken for columns
    described: dict[Any, Any] = field(default_factory=dict)  # what probing found, by kind and path
    added: int = 0  # rows that the map gave beyond one for a sample
    reached: int = 0  # the samples that the map is done with
    is_traced: bool = False  # each batch must be done with before the next is asked for
    call: PendingCall | None = None  # that has not returned yet

    def may_open(self, path: str | None) -> bool:
        """Only listed files and Python's paths are looked up: one that a data file names could lead anywhere."""
        if path is None:
            return False
        is_trusted = path.startswith(self.trusted) and ".." not in path.split("/")
        return self.looks_up_paths or is_trusted or path in self.files.known or path in self.sizes


class Step:
    """Turns batches into batches. A row that it leaves out counts as filtered, and one that it marks as rejected."""

    cpus: float = 1
    gpus: float = 0

    def setup(self) -> None:
        """Called once in each worker process before it is given rows. Load a model here."""

    def apply(self, batch: Batch) -> Batch:
        """The batch with other columns, fewer rows, or some marked as bad. Threads may call this at once."""
        raise NotImplementedError

    def fingerprint(self) -> Any:
        """A JSON-like value that changes when the step's output would. By default, its module and its attributes."""
        return user_code.identify(self.apply).code

    def run(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        """All batches of one unit. dsio's own steps override this, to keep state; it is not public."""
        for batch in batches:
            result = self.apply(batch)
            if not isinstance(result, Batch):
                raise OptionError(f"{type(self).__name__}.apply must return a dsio.Batch, not {type(result).__name__}")
            yield result
