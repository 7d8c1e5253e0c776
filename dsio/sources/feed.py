"""What a run is fed from: files on storage, or data that Python holds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from dsio.sources.files import SourceFile
from dsio.sources.interface import Plan, Request, Tick
from dsio.table.opening import Split
from dsio.table.records import Input


@dataclass
class Recognised:
    """A feed's inputs that a dataset has on record, by their present URLs."""

    same: dict[str, Input] = field(default_factory=dict)  # each with its record
    changed: list[str] = field(default_factory=list)
    moved: list[str] = field(default_factory=list)  # those of `same` that are on record under another root


@dataclass(kw_only=True)
class Feed:
    """It is looked at anew by each `discover`."""

    names: list[str]  # for people
    identity: Any  # with the options, what makes two runs one job
    operation: str  # the name of the command that takes it
    input_noun: str
    is_dict: bool = True
    info: dict[str, Any] = field(default_factory=dict)
    one_pass: bool = False  # it can be read only once, and only in this process
    functions: list[Any] = field(default_factory=list)  # the user's code that makes the rows
    is_pure: bool = True  # the same inputs are sure to give the same rows
    stored: list[Split] = field(default_factory=list)  # the stored rows that it reads
    unchecked: list[Split] = field(default_factory=list)  # those of them whose shards it does not check as it reads
    scattered: dict[str, int] = field(default_factory=dict)  # the rows of each split that it reads in another order
    files: list[SourceFile] = field(default_factory=list)

    def discover(self, output: str | None, tick: Tick) -> dict[str, Input]:
        """Look at the source as it is now. Returns its inputs by URL."""
        raise NotImplementedError

    def recognise(self, inputs: dict[str, Input], recorded: Iterable[Input]) -> Recognised:
        """Find which of these inputs are on record."""
        raise NotImplementedError

    def landmarks(self) -> list[Input]:
        """A few files by which a worker can tell that it sees this source."""
        return []

    def plan(self, request: Request) -> Plan:
        """Cut what `discover` found into units."""
        raise NotImplementedError
