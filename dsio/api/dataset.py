"""`Dataset` and `DatasetDict`: a thin face on the reader."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, Unpack, overload

import numpy as np
import pyarrow as pa

from dsio.api import handover, reprs, views
from dsio.api.building import split_of_columns
from dsio.api.iterable import ChunksOf, IterableDataset
from dsio.api.saving import save_to_disk
from dsio.api.windows import Windows, windows_of
from dsio.errors import NoSuchName, OptionError, did_you_mean, no_such_split
from dsio.features import columnar
from dsio.features.decode import MediaAccess, RowDecoder, decoder
from dsio.features.media.encoded import DISK
from dsio.features.merge import merge_columns, with_segments_of
from dsio.features.schema import Features
from dsio.options.commands import SaveArguments
from dsio.run.report import Report
from dsio.table.combined import combined
from dsio.table.opening import DatasetInfo, Split
from dsio.table.rows import Rows, even_share


class Dataset:
    """Rows that are read only when they are asked for. Get one from `load_from_disk`, `from_dict` or `from_list`."""

    def __init__(self, split: Split, media: MediaAccess) -> None:
        self._split, self._media = split, media

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._split, self._media)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any], features: Any = None) -> "Dataset":
        """`features` gives the types of some or all columns; the others are inferred."""
        return cls(split_of_columns(mapping, Features(features or {})), MediaAccess(DISK))

    @classmethod
    def from_list(cls, mapping: Iterable[Mapping[str, Any]], features: Any = None) -> "Dataset":
        rows = list(mapping)
        if not all(isinstance(row, Mapping) for row in rows):
            raise OptionError("from_list takes rows that are dicts")
        return cls.from_dict(
            {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain.from_iterable(rows))}, features
        )

    def __getattr__(self, name: str) -> Any:
        raise views.no_such_method(self, name)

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

    def __repr__(self) -> str:
        return reprs.as_text(self._split.rows)

    def _repr_html_(self) -> str:
        return reprs.as_html(self._split.rows, self._media, "Dataset")

    @cached_property
    def _decoder(self) -> RowDecoder:
        return RowDecoder(self._split.rows.features, self._media)

    @overload
    def __getitem__(self, key: str) -> list[Any]: ...
    @overload
    def __getitem__(self, key: int | slice | Iterable[int]) -> dict[str, Any]: ...
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | np.integer):
            rows = self._split.rows
            if not -len(rows) <= key < len(rows):
                raise views.no_row(int(key), len(rows))
            return self._decoder.only_row(rows.row(int(key)))
        if isinstance(key, str):
            return self._values_at(key)
        columns: dict[str, list[Any]] = {name: [] for name in self.column_names}
        for chunk in self._rows_at(key).chunks():
            for name, values in self._decoder.columns(chunk).items():
                columns[name] += values
        return columns

    def _values_at(self, path: str) -> list[Any]:
        """Of a column, or of a field in one."""
        name, feature = views.find_column(self._split.rows.features, path)
        rows, decode = self._split.rows.with_columns([name]), decoder(feature, self._media)
        found = (columnar.find_field(chunk, rows.features, path) for chunk in rows.chunks())
        return [value for it in found if it for value in decode(it[0])]

    def __getitems__(self, keys: list[int]) -> list[dict[str, Any]]:
        """By this, torch's `DataLoader` fetches a batch's rows together."""
        return list(self.select(keys))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.to_iterable_dataset())

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[dict[str, list[Any]]]:
        return self.to_iterable_dataset().iter(batch_size, drop_last_batch)

    def _rows_at(self, key: slice | Iterable[int]) -> Rows:
        if isinstance(key, range) and key.step > 0 and 0 <= key.start <= key.stop <= len(self):
            key = slice(key.start, key.stop, key.step)
        if isinstance(key, slice):
            return self._split.rows.select(key)
        return self._split.rows.select(views.row_numbers(key, len(self)))

    def _with_rows(self, rows: Rows) -> "Dataset":
        return Dataset(replace(self._split, rows=rows), self._media)

    def select(self, indices: Iterable[int]) -> "Dataset":
        """By row numbers, or by a boolean for each row."""
        return self._with_rows(self._rows_at(indices))

    def select_columns(self, column_names: str | Iterable[str]) -> "Dataset":
        names = [column_names] if isinstance(column_names, str) else list(dict.fromkeys(column_names))
        if not names:
            raise OptionError("select at least one column")
        for name in names:
            if name not in self._split.rows.names:
                raise NoSuchName(f"there is no column {name!r}{did_you_mean(name, self.column_names)}")
        return self._with_rows(self._split.rows.with_columns(names))

    def filter(self, function: Any, input_columns: str | Iterable[str] | None = None) -> "Dataset":
        """The rows that match a filter such as `json.score > 0.5`, for which only the columns that it names are read.

        A function is given each decoded row, or the values of its `input_columns`.
        """
        if not callable(function):
            return self.select(views.matching(self._split.rows, function))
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
        """Sizes are shares or numbers of rows; by default a quarter is for testing."""
        train, test = views.split_sizes(len(self), test_size, train_size)
        if not shuffle:
            return DatasetDict(train=self.select(range(train)), test=self.select(range(train, train + test)))
        order = np.random.default_rng(seed).permutation(len(self))
        return DatasetDict(train=self.select(order[test : test + train]), test=self.select(order[:test]))

    def cast_column(self, column: str, feature: Any) -> "Dataset":
        """With another type for a column. `Audio(sampling_rate=16000)` resamples as rows are read."""
        wanted = with_segments_of(Features({column: feature})[column], self.select_columns(column).features[column])
        return Dataset(combined([self._split], self._split.rows.features | {column: wanted}), self._media)

    def windows(self, offsets: Mapping[str, Iterable[int]], group: str | None = None) -> Windows:
        """Row i of each named column becomes a stack of the rows at these offsets from i; of a camera, their frames.

        A stack stays in the run of rows that have one `group`: it repeats the end, and `<column>_is_pad` says where.
        """
        return windows_of(self._split, self._media, offsets, group)

    def shuffle(self, seed: int | None = None) -> "Dataset":
        return self.select(np.random.default_rng(seed).permutation(len(self)))

    def shard(self, num_shards: int, index: int, contiguous: bool = True) -> "Dataset":
        if not 0 <= operator.index(index) < num_shards:
            raise OptionError(f"index {index} is not one of {num_shards} shards")
        return self.select(
            even_share(len(self), num_shards, index) if contiguous else range(index, len(self), num_shards)
        )

    def to_iterable_dataset(self) -> IterableDataset:
        return IterableDataset(ChunksOf(self._split.rows), self._media, self._split.rows.features, self._split)

    def to_arrow(self) -> pa.Table:
        """The stored values, with paths of copied media made whole. Local Arrow shards are mapped, not read."""
        return handover.to_arrow(self._split.rows, self._media)

    def to_pandas(self) -> Any:
        """The stored values as a `pandas.DataFrame`."""
        handover.optional("pandas", "hf")
        return self.to_arrow().to_pandas()

    def to_hf(self) -> Any:
        """A Hugging Face `datasets.Dataset`. Unless the shards are local Arrow files, it holds the rows in memory."""
        return handover.to_hf(self._split, self._media)

    def to_ray(self) -> Any:
        """A lazy `ray.data.Dataset` of the stored values."""
        return handover.to_ray(self._split.rows, self._media)

    def save_to_disk(self, path: str | os.PathLike[str], **options: Unpack[SaveArguments]) -> Report:
        return save_to_disk(self, path, **options)


class DatasetDict(dict[str, Dataset]):
    """Datasets by split."""

    def __missing__(self, split: str) -> Dataset:
        raise no_such_split(split, self)

    def __getattr__(self, name: str) -> Any:
        raise views.no_such_method(self, name)

    def filter(self, function: Any, input_columns: str | Iterable[str] | None = None) -> "DatasetDict":
        return DatasetDict({split: dataset.filter(function, input_columns) for split, dataset in self.items()})

    def cast_column(self, column: str, feature: Any) -> "DatasetDict":
        return DatasetDict({split: dataset.cast_column(column, feature) for split, dataset in self.items()})

    @property
    def num_rows(self) -> dict[str, int]:
        return {split: len(dataset) for split, dataset in self.items()}

    @property
    def column_names(self) -> dict[str, list[str]]:
        return {split: dataset.column_names for split, dataset in self.items()}

    def __repr__(self) -> str:
        return (
            "DatasetDict({\n"
            + "".join(f"    {split!r}: {dataset!r}".replace("\n", "\n    ") + ",\n" for split, dataset in self.items())
            + "})"
        )

    def _repr_html_(self) -> str:
        return "".join(reprs.as_html(dataset._split.rows, dataset._media, split) for split, dataset in self.items())

    def to_hf(self) -> Any:
        return handover.optional("datasets", "hf").DatasetDict(
            {split: dataset.to_hf() for split, dataset in self.items()}
        )

    def save_to_disk(self, path: str | os.PathLike[str], **options: Unpack[SaveArguments]) -> Report:
        return save_to_disk(self, path, **options)


def concatenate_datasets(dsets: Iterable[Dataset]) -> Dataset:
    """Their rows in turn, as a view. Types are merged as an append merges them, and labels by their names."""
    datasets = list(dsets)
    if not datasets or not all(isinstance(dataset, Dataset) for dataset in datasets):
        raise OptionError(
            "concatenate_datasets takes dsio datasets; of a DatasetDict give one split, and for windows use mix"
        )
    splits = [dataset._split for dataset in datasets]
    whole = combined(splits, merge_columns(split.rows.features for split in splits))
    media = next(dataset._media for dataset in datasets if dataset._split.folder is whole.folder)
    return Dataset(whole, media)
