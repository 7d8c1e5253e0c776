"""Reads the headers of the pictures that annotations belong to, and converts shapes with the help of their sizes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from dsio.errors import MediaError, MissingDecoderError, MissingFileError, SchemaError
from dsio.media.encoded import StoredMedia
from dsio.media.jpeg_segments import is_jpeg_without_orientation
from dsio.schema import annotations, columnar, types
from dsio.schema.columnar import Ints
from dsio.schema.types import Feature, Image, Shape
from dsio.shapes import geometry
from dsio.shapes.fields import Field, Table, in_lists
from dsio.storage import Storage, urls
from dsio.storage.parallel import in_threads

if TYPE_CHECKING:
    from dsio.media.image import Header

Problems = dict[int, str]  # the reason why a row's annotations are bad, by row


@dataclass(frozen=True)
class Pictures:
    """Opens pictures in `storage`. `may_open` says which paths are trusted."""

    storage: Storage
    may_open: Callable[[str | None], bool] = lambda path: True
    may_be_missing: bool = False  # a missing file counts as one that cannot be read, instead of raising an error

    def files(self, images: pa.Array) -> list[StoredMedia | None]:
        """Return each image's file, or None if it is null or its path is not trusted."""
        pairs = zip(*(field.to_pylist() for field in images.flatten()), strict=True)
        return [
            StoredMedia(Image(), data, path, self.storage) if data or (path and self.may_open(path)) else None
            for data, path in pairs
        ]

    def headers(self, images: pa.Array, only_turned: bool = False) -> "list[Header | None]":
        """Return each image's header, or None if it is null or cannot be read.

        With `only_turned`, an image that EXIF does not turn may give None too, which is much faster to find out.
        """
        from dsio.media import image

        def is_surely_upright(picture: StoredMedia) -> bool:
            with picture.open() as file, image.decoding(picture):
                return is_jpeg_without_orientation(file)

        def read(file: StoredMedia | None) -> "Header | None":
            try:
                return None if not file or (only_turned and is_surely_upright(file)) else image.header(file)
            except MissingDecoderError:
                raise
            except MissingFileError:
                if self.may_be_missing:
                    return None
                raise
            except MediaError:
                return None

        files = self.files(images)
        is_remote = any(file and file.data is None and not urls.is_local(file.path or "") for file in files)
        return list(in_threads(read, files) if is_remote else map(read, files))

    def sizes(self, images: pa.Array, rows: Ints) -> geometry.Floats:
        """Return the upright width and height of the images in `rows`, with NaN for the others and for bad files."""
        sizes, rows = np.full((len(images), 2), np.nan), np.unique(rows)
        for row, header in zip(rows.tolist(), self.headers(images.take(rows)), strict=True):
            sizes[row] = header.size if header else np.nan
        return sizes


def picture_at(table: Table, path: str | None) -> pa.Array | None:
    """Return the image column or struct field at `path`, or None unless there is one with an image for each row."""
    found = columnar.find_field(table.columns, table.features, path) if path else None
    return found[0] if found and isinstance(found[1], Image) else None


def converted(table: Table, wanted: Mapping[str, Shape], pictures: Pictures) -> tuple[Table, Problems]:
    """Convert the shapes at some paths to the `wanted` conventions. Each keeps its own `of`."""
    problems: Problems = {}

    def convert(path: str, field: Field) -> tuple[pa.Array, Feature]:
        old, new, sizes = field.feature, wanted[path], None
        assert isinstance(old, Shape)
        if old.normalized != new.normalized:
            images, rows = picture_at(table, old.of), field.rows_with_values()
            if images is None and len(rows):
                raise SchemaError(
                    f"{path!r} cannot go from {types.describe(old)} to {types.describe(new)} without its picture, "
                    f"which the rows do not have. Keep that column, or name it as `of` with --features"
                )
            by_row = np.ones((table.row_count, 2)) if images is None else pictures.sizes(images, rows)
            for row in rows[np.isnan(by_row[rows, 0])].tolist():
                problems[row] = f"converting {path!r} needs the size of {old.of!r}, which is null or cannot be read"
            sizes = by_row[field.rows]
        return geometry.convert(field.values, old, new, sizes), replace(new, of=old.of)

    for path, old in annotations.shapes_in(table.features).items():
        if path in wanted and annotations.is_convertible(old, wanted[path]) and replace(wanted[path], of=old.of) != old:
            table = table.changed(path, in_lists(partial(convert, path)))
    return table, problems
