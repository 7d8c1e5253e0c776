"""A folder without metadata: each media file is a row, with its class and its sidecars."""

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter, itemgetter

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio import limits
from dsio.errors import OptionError, TypeMismatch
from dsio.features import columnar
from dsio.features.media.kinds import column_name
from dsio.features.types import NULL, ClassLabel
from dsio.sources.batch import BATCH_BYTES, Batch, Fault, Faults, Origin, spans
from dsio.sources.checks.annotations import check_is_the_data, check_no_annotations
from dsio.sources.checks.hints import is_img2dataset_sidecar
from dsio.sources.files import SourceFile, folder_of, suffix
from dsio.sources.folder.labels import Labels, choose_labels, folders_of, last_folder
from dsio.sources.folder.masks import check_no_masks
from dsio.sources.folder.media_kinds import MEDIA_KINDS
from dsio.sources.folder.structure import FolderStructure
from dsio.sources.interface import PATH_BYTES, Plan, PlanRequest, ReadContext, Unit
from dsio.sources.listing.incomplete import fault_of_file
from dsio.sources.parsing.fields import read_field
from dsio.sources.parsing.text_values import as_declared
from dsio.sources.splits import in_usual_order
from dsio.sources.table.formats import table_format
from dsio.sources.table.text import decode_text
from dsio.storage.file_index import FileIndex, Lookup

LABEL = "label"
_SIDECARS = ("txt", "json")
_ROWS_A_BATCH = 2048
_ROWS_A_STREAMED_BATCH = 256

Weighed = tuple[int, Sequence[SourceFile]]  # a row's weight, and its sidecars


def _stem(file: SourceFile) -> str:
    return file.url.rpartition(".")[0]


class MediaUnit(Unit, frozen=True, gc=False):
    """A run of media files."""

    is_repeatable = True

    files: FileIndex[SourceFile]
    sidecars: FileIndex[SourceFile]
    has_splits: bool

    def read(self, reading: ReadContext) -> Iterator[Batch]:
        media, sidecars = list(self.files), {(_stem(file), suffix(file)): file for file in self.sidecars}
        reading.files.add(chain(media, sidecars.values()))
        origin = Origin.of_files(media)
        kinds = [kind for kind in _SIDECARS if any(its == kind for _, its in sidecars) and reading.columns.wants(kind)]
        beside = {kind: [sidecars.get((_stem(file), kind)) for file in media] for kind in kinds}
        weights = np.full(len(media), BATCH_BYTES // (_ROWS_A_STREAMED_BATCH if reading.streaming else _ROWS_A_BATCH))
        for column in beside.values():
            weights += [file.size if file else 0 for file in column]
        for start, stop in spans(weights, BATCH_BYTES):
            files = media[start:stop]
            faults = {row: fault for row, file in enumerate(files) if (fault := fault_of_file(file))}
            columns = self._media_columns(reading, files, faults)
            for kind in kinds:
                columns[kind] = _read_sidecars(reading, kind, beside[kind][start:stop], faults)
            yield reading.columns.batch(columns, np.arange(start, stop), origin, faults)

    def sample_count(self) -> int:
        return len(self.files)

    def class_of(self, folder: str) -> str | None:
        return last_folder(folder, self.has_splits)

    def _media_columns(self, reading: ReadContext, files: list[SourceFile], faults: Faults) -> dict[str, pa.Array]:
        builder, labels = reading.columns, reading.shared.get(LABEL)
        kinds = list(map(type, map(reading.shared[MEDIA_KINDS].of, files)))
        columns = {}
        for kind in set(kinds):
            paths = [file.url if its is kind else None for file, its in zip(files, kinds, strict=True)]
            name, values = column_name(kind()), columnar.make_media(None, pa.array(paths, pa.string()))
            columns[name] = builder.from_arrow(name, values, kind(), faults)
        if labels:
            names = pa.array([self.class_of(folder_of(file)) for file in files], pa.string())
            if declared := builder.declared(LABEL):
                columns[LABEL] = as_declared(builder, LABEL, names, declared, faults)
            else:
                numbers = pc.index_in(names, pa.array(labels.names, pa.string())).cast(pa.int64())
                columns[LABEL] = builder.from_arrow(LABEL, numbers, labels, faults)
        return columns


class RelabelledUnit(MediaUnit, frozen=True, gc=False):
    """Its classes are not simply the last folders, so they are part of its identity."""

    classes: dict[str, str | None]

    def class_of(self, folder: str) -> str | None:
        return self.classes[folder]


def _unit(unit: MediaUnit, labels: Labels) -> MediaUnit:
    classes = {folder: labels.by_folder[folder] for folder in sorted(set(map(folder_of, unit.files)))}
    is_usual = all(unit.class_of(folder) == name for folder, name in classes.items())
    return unit if is_usual else RelabelledUnit(**msgspec.structs.asdict(unit), classes=classes)


def _labels(request: PlanRequest, layout: FolderStructure) -> Labels:
    """Judged by all files, also those that the dataset has already."""
    options, folders = request.reading.options, layout.folders
    if options.drop_labels:
        return Labels({folder: last_folder(folder, layout.has_splits) for folder in folders})
    if not options.label_depth and any(map(is_img2dataset_sidecar, layout.others)):  # its folders are shards
        return Labels(dict.fromkeys(folders))
    if layout.split_folders and not (options.label_depth and layout.has_splits):
        return choose_labels(layout.split_folders.class_paths(folders), options.label_depth)
    return choose_labels({folder: folders_of(folder, layout.has_splits) for folder in folders}, options.label_depth)


def _check_is_understood(
    request: PlanRequest, layout: FolderStructure, unread: FileIndex[SourceFile], labels: Labels
) -> None:
    """Refuse annotations that would be left out, masks that would be rows, and classes that are in doubt."""
    options = request.reading.options
    if not request.is_plain:
        if request.skip and request.only_new(layout.media):  # an earlier run may have read a table through --metadata
            tables = layout.others.where(lambda file: table_format(file.name) and not file.archive)
            tables = tables.without(layout.media.map(_stem, str), _stem).among(request.skip, attrgetter("input_url"))
            unread = FileIndex.concat([unread, tables])
        check_no_annotations(request.reading, unread, map(attrgetter("name"), layout.media), "--kind folder")
        check_is_the_data(layout.media, unread, "--kind folder")
    if not options.label_depth:
        check_no_masks(request, layout)
    if labels.doubt:
        request.refuse_unless_plain(
            labels.doubt, "--label-depth N takes the Nth folder below the split, and --drop-labels none"
        )


def _read_sidecars(reading: ReadContext, kind: str, files: list[SourceFile | None], faults: Faults) -> pa.Array:
    readable = [file for file in files if file and 0 <= file.size <= limits.UNPACKED_BYTES]
    contents = dict(zip(readable, reading.files.read_each([(file.url, file.size) for file in readable]), strict=True))
    values: list[bytes | None] = []
    own: Faults = {}
    for row, file in enumerate(files):
        data = (
            None if file is None else contents.get(file, TypeMismatch("it is a broken link, or larger than the limit"))
        )
        if file and isinstance(data, bytes) and kind == "txt":
            try:
                data = decode_text(reading, file, data).encode()
            except TypeMismatch as error:
                data = error
        if isinstance(data, TypeMismatch):
            own[row], data = Fault("unreadable sidecar", str(data)), None
        values.append(data)
    names = [file.name if file else None for file in files]
    column = read_field(reading.columns, kind, pa.array(values, pa.binary()), lambda: pa.array(names, pa.string()), own)
    for row, fault in own.items():
        faults.setdefault(row, fault._replace(key=names[row]))
    return column


def _weighed(request: PlanRequest, media: FileIndex[SourceFile], sidecars: Lookup[SourceFile]) -> Iterator[Weighed]:
    for file, found in sidecars.matches(media, _stem):
        weight = PATH_BYTES + (max(0, file.size) if request.is_read(file) else 0)
        if found:
            found = list({suffix(it): it for it in found}.values())
            weight += sum(it.size for it in found)
        yield weight, found


class _Split:
    """The media of one split, weighed and with its sidecars."""

    def __init__(
        self, request: PlanRequest, name: str, media: FileIndex[SourceFile], sidecars: Lookup[SourceFile]
    ) -> None:
        self.name, self.media = name, media
        self._rows = media.derive(_weighed(request, media, sidecars), Weighed)
        self.weights = self._rows.map(itemgetter(0))
        self.sidecars = media.derive(chain.from_iterable(map(itemgetter(1), self._rows)))

    def units(self, request: PlanRequest, has_splits: bool) -> Iterator[MediaUnit]:
        """Their lists are slices, so the driver holds nothing for each file."""
        taken = 0
        for start, stop, weight in request.splitter.partition_in_windows(
            self.weights, self.media.map(attrgetter("name"))
        ):
            count = sum(len(sidecars) for _, sidecars in self._rows[start:stop]) if self.sidecars else 0
            yield MediaUnit(self.name, weight, self.media[start:stop], self.sidecars[taken : taken + count], has_splits)
            taken += count


def _splits(
    request: PlanRequest, layout: FolderStructure, media: FileIndex[SourceFile], folders: set[str]
) -> list[_Split]:
    given = request.reading.options.split
    by_folder = {folder: given or layout.split_of_folder(folder) for folder in folders}
    names = in_usual_order(by_folder.values())
    sidecars = layout.others.where(lambda file: suffix(file) in _SIDECARS).keyed_by(_stem)

    def media_of(split: str) -> FileIndex[SourceFile]:
        return media.where(lambda file: by_folder[folder_of(file)] == split) if len(names) > 1 else media

    return [_Split(request, name, media_of(name), sidecars) for name in names]


def plan_media(request: PlanRequest, layout: FolderStructure) -> Plan:
    """Types and weighs the files by their names and sizes, without reading any."""
    options = request.reading.options
    if request.reading.columns.pushdown.keep_together:
        raise OptionError("--keep-together works on the rows of a metadata file, and this source has none")
    media, labels = request.only_new(layout.media), _labels(request, layout)
    folders = set(map(folder_of, media)) if request.skip else layout.folders
    splits = _splits(request, layout, media, folders)
    sidecars = FileIndex.concat([split.sidecars for split in splits])
    request.splitter.aim(sum(sum(split.weights) for split in splits))
    units = [unit for split in splits for unit in split.units(request, layout.has_splits)]
    if any(last_folder(folder, layout.has_splits) != labels.by_folder[folder] for folder in folders):
        units = [_unit(unit, labels) for unit in units]
    plan = Plan(units, FileIndex.concat([media, sidecars]).map(attrgetter("input_url"), str))
    plan.splits = [split.name for split in splits]
    plan.ignored = request.only_new(layout.others).without(sidecars.map(attrgetter("url"), str), attrgetter("url"))
    _check_is_understood(request, layout, plan.ignored, labels)
    plan.features = {column_name(kind): kind for kind in sorted(layout.kinds, key=column_name)}
    if len(layout.kinds) > 1:
        plan.warnings.append(
            f"the source mixes {' and '.join(plan.features)} files; each kind has its own column, null in other rows"
        )
    plan.warnings += labels.warnings
    classes = {labels.by_folder[folder] for folder in folders} - {None}
    if classes and not options.drop_labels:
        plan.features[LABEL] = plan.shared[LABEL] = ClassLabel(sorted(map(str, classes)))
    kinds = set(map(suffix, sidecars))
    plan.features |= {kind: NULL for kind in _SIDECARS if kind in kinds}
    return plan
