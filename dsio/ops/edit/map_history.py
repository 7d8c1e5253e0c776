"""Uses the record of earlier updates to find the rows that a map can skip, and the results it must not read."""

import dis
import functools
import inspect
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any

from msgspec.structs import replace

from dsio import user_code
from dsio.ops.edit.read_guard import EarlierResults
from dsio.storage.checksums import digest
from dsio.table.provenance import mapped_rows
from dsio.table.provenance.recipes import recipe_of
from dsio.table.provenance.row_sets import RowSet
from dsio.table.records import MapHistory, MapRecord, TableMetadata
from dsio.table.snapshot import Snapshot


def _functions_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield the plain functions that a callable consists of: its methods and the functions that it wraps."""
    if id(value) in seen:
        return
    seen.add(id(value))
    inner: list[Any] = []
    if inspect.ismethod(value):
        inner = [value.__func__]
    elif inspect.isfunction(value):
        yield value
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # its variable has no value yet
                inner += [cell.cell_contents] if inspect.isfunction(cell.cell_contents) else []
    else:
        kind = value if inspect.isclass(value) else type(value)
        inner = [method for name in ("__init__", "__call__") if inspect.isfunction(method := getattr(kind, name, None))]
    for function in inner:
        yield from _functions_in(function, seen)


def _instructions(code: CodeType) -> list[Any]:
    """Return the code's bytecode, which omits its name, its docstring and its position in the file."""
    return [
        [step.opname, _instructions(step.argval) if isinstance(step.argval, CodeType) else step.argval]
        for step in dis.get_instructions(code)
    ]


@dataclass(frozen=True)
class MapIdentity:
    """Contains the hashes by which a dataset recognizes a map function across runs. `MapRecord` stores them."""

    function: str
    dependencies: str
    same: list[str]  # a map that shares one of these is this function, after an edit or under another name
    similar: list[str]  # a map that shares one of these may be this function, or one like it with other arguments
    names: list[str]  # the names that a recipe may have recorded for it

    @staticmethod
    def of(function: Any) -> "MapIdentity":
        signature, dependencies = user_code.identify(function).signature, digest(user_code.dependencies(function))
        while isinstance(function, functools.partial):
            function = function.func
        name, _, arguments = signature.partition("(")
        parts = list(_functions_in(function, set()))
        module = getattr(function, "__module__", None) or type(function).__module__
        if module == "__main__":
            module = os.path.basename(getattr(sys.modules[module], "__file__", ""))
        same = [digest(["place", module, signature, [part.__name__ for part in parts if part.__name__ != "__init__"]])]
        similar = [] if name == "<lambda>" else [digest(["name", name])]
        if parts:
            code = user_code.value_identity([_instructions(part.__code__) for part in parts], repr)
            same.append(digest(["code", code, arguments]))
            similar.append(digest(["code", code]))
        qualified = getattr(function, "__qualname__", type(function).__qualname__)
        names = [] if name == "<lambda>" else [qualified, f"{module}:{qualified}"]
        return MapIdentity(digest([signature]), dependencies, same, similar, names)


class MapProgress:
    """Tracks which rows of one version a map has processed. `command` is a digest of the map and its options."""

    def __init__(self, base: Snapshot, command: str, identity: MapIdentity) -> None:
        metadata = base.version.metadata
        self._command, self._identity = command, identity
        self._sets = mapped_rows.read(base.folder, metadata)
        self._is_in_recipe = recipe_of(base).get("map") in identity.names
        self._records = dict(metadata.maps.commands) if metadata.maps else {}
        function = identity.function
        if function in self._sets and all(record.function != function for record in self._records.values()):
            self._records[function] = MapRecord(function, is_complete=False)
        aliases = {*identity.same, *identity.similar}
        self._related = {
            key: record
            for key, record in self._records.items()
            if key in (command, function) or not aliases.isdisjoint(record.aliases)
        }

    def _rows(self, name: str, split: str) -> RowSet:
        return self._sets.get(name, {}).get(split, RowSet())

    @property
    def has_run(self) -> bool:
        return self._command in self._sets

    def done(self, split: str) -> RowSet:
        """Return the rows that this exact command has mapped, and that still contain its results."""
        rows, own = self._rows(self._command, split), self._records.get(self._command)
        if own:
            return rows if own.dependencies == self._identity.dependencies else RowSet()
        for key, record in self._related.items():  # dsio 0.1 ran this command, so any recorded one came later
            if record.wrote and record.function == self._identity.function:
                rows -= self._rows(key, split)
        return rows

    def earlier_results(self, split: str, first: int, chosen: RowSet) -> list[EarlierResults]:
        """Find which `chosen` rows of the fragment that starts at `first` have results of this or a similar map."""
        found = [EarlierResults(chosen.encode(), None, [], is_own=False)] if self._is_in_recipe else []
        for key, record in self._related.items():
            rows = self._rows(record.function, split).window(first, int(chosen.edges[-1])) & chosen
            if rows and (record.wrote or not record.is_complete):
                is_own = key == self._command or not set(self._identity.same).isdisjoint(record.aliases)
                wrote = record.wrote if record.is_complete else None
                found.append(EarlierResults(rows.encode(), wrote, record.added, is_own))
        return found

    def recorded(
        self,
        metadata: TableMetadata,
        tried: Mapping[str, RowSet],
        failed: Mapping[str, RowSet],
        changed: Collection[str],
        added: Collection[str],
    ) -> TableMetadata:
        """Return the metadata with this run added to the map history. `tried` and `failed` are keyed by split."""
        command, identity = self._command, self._identity
        sets = {name: dict(splits) for name, splits in self._sets.items()}
        sets[command] = {split: self.done(split) for split in sets.get(command, {})}
        replaced = [key for key, record in self._related.items() if not set(record.wrote).isdisjoint(changed)]
        for split, rows in tried.items():
            mapped = rows - failed[split]
            for key in replaced:  # rerunning that command must map these rows again
                sets[key][split] = self._rows(key, split) - mapped
            sets[command][split] = (self.done(split) - failed[split]) | mapped
            sets.setdefault(identity.function, {})[split] = self._rows(identity.function, split) | mapped
        before = self._records.get(command, MapRecord(identity.function))
        record = MapRecord(
            identity.function,
            [*identity.same, *identity.similar],
            identity.dependencies,
            wrote=list(dict.fromkeys([*before.wrote, *changed])),
            added=list(dict.fromkeys([*before.added, *added])),
        )
        if (sets, record) == (self._sets, before):  # only failed rows were tried, and they failed again
            return metadata
        return mapped_rows.with_sets(replace(metadata, maps=MapHistory(self._records | {command: record})), sets)
