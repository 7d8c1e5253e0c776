"""Defines `Dataset` and `DatasetDict`, and the functions that open and concatenate them."""

import operator
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, Unpack, overload

import numpy as np
import pyarrow as pa

from dsio.api.datasets import interop, reprs, selection
from dsio.api.datasets.building import split_of_columns
from dsio.api.datasets.iterable import IterableDataset, RowChunks
from dsio.api.datasets.pushing import PushToHubArguments, push_splits
from dsio.api.datasets.saving import save_to_disk
from dsio.api.datasets.windows import Windows, windows_of
from dsio.errors import NoSuchName, OptionError, did_you_mean, no_such_split
from dsio.media.encoded import DISK
from dsio.options.commands import SaveArguments
from dsio.options.read import check_split_name
from dsio.runtime.report import Report
from dsio.schema import annotations, columnar
from dsio.schema.merge import merge_columns, with_segments_of
from dsio.schema.schema import Features
from dsio.sources.episode_numbers import Renumbering, renumberings_of_views
from dsio.sources.file_feed import Location
from dsio.sources.splits import DEFAULT_SPLIT
from dsio.storage import Folder, Storage
from dsio.table import source_metadata
from dsio.table.combined import combined
from dsio.table.opening import DatasetInfo, Split, open_dataset
from dsio.table.referenced_stores import pin_referenced_repositories
from dsio.table.scans.direct import DirectRows
from dsio.table.scans.matching import matching
from dsio.table.scans.rows import Rows, even_share
from dsio.values.decode import MediaAccess, RowDecoder, decoder


class Dataset:
    """Gives random access to rows, which are read on demand. `load_from_disk` and `from_dict` return one."""

    def __init__(self, split: Split, media: MediaAccess) -> None:
        self._split, self._media = split, media

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._split, self._media)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any], features: Any = None) -> "Dataset":
        """Build an in-memory dataset from a `mapping` of columns. Types that `features` does not give are inferred."""
        return cls(split_of_columns(mapping, Features(features or {})), MediaAccess(DISK))

    @classmethod
    def from_list(cls, mapping: Iterable[Mapping[str, Any]], features: Any = None) -> "Dataset":
        """Build an in-memory dataset from the row dicts in `mapping`. `features` is as for `from_dict`."""
        rows = list(mapping)
        if not all(isinstance(row, Mapping) for row in rows):
            raise OptionError("from_list takes rows that are dicts")
        names = dict.fromkeys(chain.from_iterable(rows))
        return cls.from_dict({name: [row.get(name) for row in rows] for name in names}, features)

    def __getattr__(self, name: str) -> Any:
        raise interop.no_such_method(self, name)

    def __len__(self) -> int:
        return len(self._split.rows)

    @property
    def num_rows(self) -> int:
        return len(self)

    @property
    def features(self) -> Features:
        return Features(self._split.rows.features)

    @property
    def column_names(self) -> list[str]:
        return list(self._split.rows.names)

    @property
    def info(self) -> DatasetInfo:
        return DatasetInfo(**self._split.info)

    @property
    def source_metadata(self) -> list[dict[str, Any]]:
        """Lists what the sources say about themselves, such as LeRobot's `fps`. Sources that agree share one entry."""
        return source_metadata.of_splits([self._split])

    def __repr__(self) -> str:
        return reprs.as_text(self._split.rows)

    def _repr_html_(self) -> str:
        return reprs.as_html(self._split.rows, self._media, "Dataset")

    @cached_property
    def _decoder(self) -> RowDecoder:
        return RowDecoder(self._split.rows.features, self._media)

    @cached_property
    def _direct(self) -> DirectRows:
        return DirectRows(self._split.rows, self._decoder)

    @overload
    def __getitem__(self, key: str) -> list[Any]: ...
    @overload
    def __getitem__(self, key: int | slice | Iterable[int]) -> dict[str, Any]: ...
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | np.integer):
            rows = self._split.rows
            if not -len(rows) <= key < len(rows):
                raise selection.no_such_row(int(key), len(rows))
            return self._decoder.only_row(rows.row(int(key)))
        if isinstance(key, str):
            return self._values_at(key)
        if not isinstance(key, slice | range):
            key = selection.row_numbers(key, len(self))
            if found := self._direct.decoded(key):
                return {name: [row[name] for row in found] for name in self.column_names}
        columns: dict[str, list[Any]] = {name: [] for name in self.column_names}
        for chunk in self._rows_at(key).chunks():
            for name, values in self._decoder.columns(chunk).items():
                columns[name] += values
        return columns

    def _values_at(self, path: str) -> list[Any]:
        """Return the decoded values of a column, or of a nested field such as `json.score`."""
        name, feature = columnar.find_column(self._split.rows.features, path)
        rows, decode = self._split.rows.with_columns([name]), decoder(feature, self._media)
        fields = (columnar.find_field(chunk, rows.features, path) for chunk in rows.chunks())
        return [value for array, _ in filter(None, fields) for value in decode(array)]

    def __getitems__(self, keys: list[int]) -> list[dict[str, Any]]:
        """Return several rows at once. PyTorch's `DataLoader` calls this to fetch a batch."""
        numbers = selection.row_numbers(keys, len(self))
        return self._direct.decoded(numbers) or list(self.select(numbers))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.to_iterable_dataset())

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[dict[str, list[Any]]]:
        """Yield dicts of columns with `batch_size` rows each. `drop_last_batch` omits a final, smaller batch."""
        return self.to_iterable_dataset().iter(batch_size, drop_last_batch)

    def _rows_at(self, key: slice | Iterable[int]) -> Rows:
        if isinstance(key, range) and key.step > 0 and 0 <= key.start <= key.stop <= len(self):
            key = slice(key.start, key.stop, key.step)
        if isinstance(key, slice):
            return self._split.rows.select(key)
        return self._split.rows.select(selection.row_numbers(key, len(self)))

    def _with_rows(self, rows: Rows) -> "Dataset":
        return Dataset(replace(self._split, rows=rows), self._media)

    def select(self, indices: Iterable[int]) -> "Dataset":
        """Return a view of the rows at `indices`, which are row numbers or a boolean mask."""
        return self._with_rows(self._rows_at(indices))

    def select_columns(self, column_names: str | Iterable[str]) -> "Dataset":
        """Return a view with only the columns in `column_names`, in that order."""
        names = [column_names] if isinstance(column_names, str) else list(dict.fromkeys(column_names))
        if not names:
            raise OptionError("select at least one column")
        for name in names:
            if name not in self._split.rows.names:
                raise NoSuchName(f"there is no column {name!r}{did_you_mean(name, self.column_names)}")
        return self._with_rows(self._split.rows.with_columns(names))

    def filter(self, function: Any, input_columns: str | Iterable[str] | None = None) -> "Dataset":
        """Return a view of the rows that match a filter.

        Args:
            function: A filter such as `json.score > 0.5`, which reads only its columns, or a function of a decoded row.
            input_columns: The columns whose values a function is given as arguments, instead of the row.
        """
        if not callable(function):
            return self.select(matching(self._split.rows, function))
        if input_columns is None:
            return self.select([number for number, row in enumerate(self) if function(row)])
        return self.select([n for n, row in enumerate(self.select_columns(input_columns)) if function(*row.values())])

    def train_test_split(
        self,
        test_size: float | None = None,
        train_size: float | None = None,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> "DatasetDict":
        """Divide the rows into the views `train` and `test`.

        Args:
            test_size: A fraction or a number of rows. The default is what `train_size` leaves, or else a quarter.
            train_size: A fraction or a number of rows. The default is all other rows.
            shuffle: Whether to choose rows at random. Otherwise the training rows come first.
            seed: The seed of the shuffle.
        """
        train, test = selection.split_sizes(len(self), test_size, train_size)
        if not shuffle:
            return DatasetDict(train=self.select(range(train)), test=self.select(range(train, train + test)))
        order = np.random.default_rng(seed).permutation(len(self))
        return DatasetDict(train=self.select(order[test : test + train]), test=self.select(order[:test]))

    def cast_column(self, column: str, feature: Any) -> "Dataset":
        """Return a view in which `column` has the type `feature`. `Audio(sampling_rate=16000)` resamples on reading.

        For a box, a polygon, keypoints or a mask, `column` may be a path such as `objects.bbox`. A shape that has a
        type already is converted to the new convention.
        """
        own = self._split.rows.features
        ((name, wanted),) = annotations.whole_columns(Features({column: feature}), own).items()
        wanted = with_segments_of(wanted, self.select_columns(name).features[name])
        return Dataset(combined([self._split], own | {name: wanted}), self._media)

    def windows(self, offsets: Mapping[str, Iterable[int]], group: str | None = None) -> Windows:
        """Return a view in which some columns stack the values, or the video frames, of neighbouring rows.

        Args:
            offsets: The offsets from each row to stack, by column, as in `{"action": [0, 1, 2]}`.
            group: A column such as `episode_index`. A window stays within the consecutive rows that share its value.
                Beyond them it repeats the first or last row, and `<column>_is_pad` marks those positions.
        """
        return windows_of(self._split, self._media, offsets, group)

    def shuffle(self, seed: int | None = None) -> "Dataset":
        """Return a view of the rows in a random order, which `seed` makes repeatable."""
        return self.select(np.random.default_rng(seed).permutation(len(self)))

    def shard(self, num_shards: int, index: int, contiguous: bool = True) -> "Dataset":
        """Return part `index` of `num_shards` even parts. Without `contiguous`, rows are assigned round-robin."""
        if not 0 <= operator.index(index) < num_shards:
            raise OptionError(f"index {index} is not one of {num_shards} shards")
        indices = even_share(len(self), num_shards, index) if contiguous else range(index, len(self), num_shards)
        return self.select(indices)

    def to_iterable_dataset(self) -> IterableDataset:
        return IterableDataset(RowChunks(self._split.rows), self._media, self._split.rows.features, self._split)

    def to_arrow(self) -> pa.Table:
        """Return the undecoded values as a table, with absolute media paths. Local Arrow shards are memory-mapped."""
        return interop.to_arrow(self._split.rows, self._media)

    def to_pandas(self) -> Any:
        """Return the undecoded values as a `pandas.DataFrame`."""
        interop.import_optional("pandas", "hf")
        return self.to_arrow().to_pandas()

    def to_hf(self) -> Any:
        """Return a Hugging Face `datasets.Dataset`. Rows are loaded into memory unless they are local Arrow shards."""
        return interop.to_hf(self._split, self._media)

    def to_ray(self) -> Any:
        """Return a lazy `ray.data.Dataset` of the undecoded values."""
        return interop.to_ray(self._split.rows, self._media)

    def save_to_disk(self, path: Location, **options: Unpack[SaveArguments]) -> Report:
        """Save the rows as a dataset in `path`, with the `options` of `dsio.save_to_disk`."""
        return save_to_disk(self, path, **options)

    def push_to_hub(self, repo: str, **options: Unpack[PushToHubArguments]) -> Report:
        """Upload the rows as one split of the Hub's repository `repo`, whose other splits stay.

        The `options` are those of `dsio.push`. `split` names the split, by default as it is named in its dataset.
        """
        options["split"] = name = check_split_name(options.get("split") or self._split.name or DEFAULT_SPLIT)
        return push_splits({name: self._split}, self._media.storage, repo, **options)


class DatasetDict(dict[str, Dataset]):
    """Maps split names to datasets."""

    def __missing__(self, split: str) -> Dataset:
        raise no_such_split(split, self)

    def __getattr__(self, name: str) -> Any:
        raise interop.no_such_method(self, name)

    def filter(self, function: Any, input_columns: str | Iterable[str] | None = None) -> "DatasetDict":
        """Apply `Dataset.filter` with this `function` and these `input_columns` to each split."""
        return DatasetDict({split: dataset.filter(function, input_columns) for split, dataset in self.items()})

    def cast_column(self, column: str, feature: Any) -> "DatasetDict":
        """Return views of the splits in which `column` has the type `feature`."""
        return DatasetDict({split: dataset.cast_column(column, feature) for split, dataset in self.items()})

    @property
    def num_rows(self) -> dict[str, int]:
        return {split: len(dataset) for split, dataset in self.items()}

    @property
    def column_names(self) -> dict[str, list[str]]:
        return {split: dataset.column_names for split, dataset in self.items()}

    def __repr__(self) -> str:
        splits = "".join(f"{split!r}: {dataset!r},\n" for split, dataset in self.items())
        return "DatasetDict({\n" + textwrap.indent(splits, "    ") + "})"

    def _repr_html_(self) -> str:
        return "".join(reprs.as_html(dataset._split.rows, dataset._media, split) for split, dataset in self.items())

    def to_hf(self) -> Any:
        datasets = interop.import_optional("datasets", "hf")
        return datasets.DatasetDict({split: dataset.to_hf() for split, dataset in self.items()})

    def save_to_disk(self, path: Location, **options: Unpack[SaveArguments]) -> Report:
        """Save all splits as one dataset in `path`, with the `options` of `dsio.save_to_disk`."""
        return save_to_disk(self, path, **options)

    def push_to_hub(self, repo: str, **options: Unpack[PushToHubArguments]) -> Report:
        """Upload all splits to the Hub's repository `repo`, with the `options` of `dsio.push`."""
        splits = {check_split_name(name): dataset._split for name, dataset in self.items()}
        source = next((dataset._media.storage for dataset in self.values()), DISK)
        return push_splits(splits, source, repo, **options)


def load_from_disk(
    path: Location,
    *,
    version: int | str | None = None,
    decode: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    source_options: Mapping[str, Any] | None = None,
) -> Any:
    """Open the `Dataset` or `DatasetDict` that dsio or Hugging Face saved. Rows are read on demand.

    Args:
        path: The dataset's folder or URL.
        version: A version number or a tag. The default is the newest version.
        decode: Whether rows contain decoded media, instead of `{"bytes": ..., "path": ...}`.
        storage_options: The fsspec options for `path`, such as credentials.
        source_options: The fsspec options for referenced media files, if those are in another store.
    """
    folder = Folder.at(path, storage_options)
    opened = open_dataset(folder, version)
    media = MediaAccess(Storage(source_options) if source_options else folder.storage, folder, decode)
    pin_referenced_repositories(media.storage, opened.snapshot)
    splits = DatasetDict({name: Dataset(split, media) for name, split in opened.splits.items()})
    return splits if opened.is_dict else next(iter(splits.values()))


def concatenate_datasets(dsets: Iterable[Dataset]) -> Dataset:
    """Return a view of the rows of all `dsets`, in order. Types are merged as in an append, and labels by name.

    The episodes, frames and tasks of a LeRobot dataset are numbered after those of the datasets before it.
    """
    datasets = list(dsets)
    if not datasets or not all(isinstance(dataset, Dataset) for dataset in datasets):
        raise OptionError(
            "concatenate_datasets takes dsio datasets; of a DatasetDict give one split, and for windows use mix"
        )
    splits = [dataset._split for dataset in datasets]
    changes = enumerate(renumberings_of_views(splits))
    renumbered = {number: change.of_columns for number, change in changes if change != Renumbering()}
    whole = combined(splits, merge_columns(split.rows.features for split in splits), renumbered)
    media = next(dataset._media for dataset in datasets if dataset._split.folder is whole.folder)
    return Dataset(whole, media)
