"""Reads the tars that `dsio export` wrote, and restores the names and types of their columns."""

import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec

from dsio.batch import Batch, Fault
from dsio.errors import SourceError, TypeMismatch
from dsio.formats.webdataset import RECORD, URL, Export, Fields, Members
from dsio.schema import schema
from dsio.sources.files import SourceFile
from dsio.sources.interface import Plan, PlanRequest, ReadContext, Source, Unit
from dsio.storage import urls


def _members(reading: ReadContext, tar: SourceFile) -> Iterator[tuple[str, str, bytes]]:
    """Yield (sample key, extension, content) for each member of the tar."""
    try:
        with (
            reading.files.open(tar.url, tar.size, sequential=True) as file,
            tarfile.open(fileobj=file, mode="r|") as members,
        ):
            for member in members:
                content = members.extractfile(member) if member.isfile() else None
                key, _, field = member.name.partition(".")
                yield key, field, content.read() if content else b""
                members.members.clear()  # type: ignore[attr-defined]  # else tarfile keeps every header
    except tarfile.TarError as error:
        raise SourceError(f"{tar.name} is cut or damaged: {error}") from None


class ExportedUnit(Unit, frozen=True, gc=False):
    """Reads one exported tar, and checks that it still has all its samples."""

    is_repeatable = True

    tar: SourceFile
    samples: int
    features: str

    def _rows(self, reading: ReadContext) -> Iterator[dict[str, Any] | Fault]:
        features, count = schema.loads(self.features), 0
        fields, place = Fields(features), {URL: self.tar.place} if URL in features else {}
        for key, sample in groupby(_members(reading, self.tar), lambda member: member[0]):
            members: Members = {field: data for _, field, data in sample}
            count += 1
            try:
                row = fields.row(key, members) | place
                yield {name: row.get(name) for name in features}
            except (ValueError, KeyError, EOFError, TypeMismatch) as error:
                yield Fault("changed sample", f"the sample {key} is not as it was exported: {error!r}")
        if count != self.samples:
            raise SourceError(f"{self.tar.name} has {count:,} samples, and was exported with {self.samples:,}")

    def sample_count(self) -> int:
        return self.samples

    def read(self, reading: ReadContext) -> Iterator[Batch]:
        return reading.rows(self._rows(reading), self.tar, schema.loads(self.features), is_whole=True)


class Exported(Source):
    """Reads the output of `dsio export` with its original column types. `--kind tar` reads it as plain WebDataset."""

    title = "an export of dsio's"
    uses = ()

    def recognises(self, request: PlanRequest) -> bool:
        return any(file.name == RECORD for file in request.without_media)

    def plan(self, request: PlanRequest) -> Plan:
        by_name = {file.name: file for file in request.files}
        if RECORD not in by_name:
            raise SourceError(f"an export has {RECORD} at its top, and this source has none")
        try:
            export = msgspec.json.decode(request.reading.files.read(by_name[RECORD].url), type=Export)
        except ValueError as error:
            raise SourceError(f"{RECORD} is damaged ({error}); --kind tar reads the tars without it") from None
        listed = [(split, tar) for split, tars in export.splits.items() for tar in tars]
        for _, tar in listed:
            if tar.name not in by_name or by_name[tar.name].size != tar.size:
                raise SourceError(f"{tar.name} is missing, or not as it was exported; --kind tar reads what is there")
        new = [(split, tar, by_name[tar.name]) for split, tar in listed if request.is_new(by_name[tar.name])]
        units = [ExportedUnit(split, file.size, file, tar.samples, export.features) for split, tar, file in new]
        indices = [file for file in request.files if urls.extension(file.name) in ("idx", "json")]
        plan = request.plan_of(units, [unit.tar for unit in units], known=indices)
        plan.splits = list(export.splits)
        return plan
