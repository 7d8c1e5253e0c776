"""Implements the filter language. Text, tuples and pyarrow expressions all become one tree that selects rows."""

from dsio.filters.row_filter import RowFilter

__all__ = ["RowFilter"]
