"""The filter language: text, tuples and pyarrow expressions become one tree, which chooses rows."""

from dsio.filters.row_filter import RowFilter

__all__ = ["RowFilter"]
