"""numpy arrays into nested Arrow lists, and back out as views."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from dsio.errors import TypeMismatch
from dsio.features import columnar
from dsio.features.types import Array, Tensor

Numbers = npt.NDArray[Any]


def cast_numbers(values: Numbers, dtype: str, rounding: bool) -> Numbers:
    """Change the dtype and no value. With `rounding`, a float may become the nearest narrower float."""
    target = np.dtype(dtype)
    if values.dtype == target or values.size == 0:
        return values.astype(target, copy=False)
    if values.dtype.kind not in "biuf" or (values.dtype.kind == "b") != (target.kind == "b"):
        raise TypeMismatch(f"{values.dtype.name} values are not {dtype}")
    with np.errstate(all="ignore"):
        result = values.astype(target)
        if rounding and values.dtype.kind == target.kind == "f":
            kept = np.isfinite(result) == np.isfinite(values)
        else:
            kept = (result == values) & (result.astype(values.dtype) == values)
            if target.kind == "f":
                kept |= values != values
    if not kept.all():
        raise TypeMismatch(f"{values[~kept].flat[0]} does not fit {dtype}")
    return result


def _fitted(value: Any, feature: Array | Tensor, rounding: bool) -> Numbers:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeMismatch(f"it is not an array: {error}") from None
    if isinstance(value, list | tuple) and array.dtype.kind == "f" and (np.abs(array) >= 2**53).any():
        array = _without_rounding(value, array, feature.dtype)
    if isinstance(feature, Array):
        if array.size == 0 and not isinstance(value, np.ndarray):  # an empty list does not show its inner shape
            array = array.reshape(*array.shape, *(size or 0 for size in feature.shape[array.ndim :]))
        if array.ndim != feature.rank or any(
            want not in (None, got) for want, got in zip(feature.shape, array.shape, strict=True)
        ):
            raise TypeMismatch(f"its shape is {array.shape}, not {feature.shape}")
    return cast_numbers(array, feature.dtype, rounding)


def _without_rounding(nested: Any, as_floats: Numbers, dtype: str) -> Numbers:
    """numpy turns a list into floats if it mixes very large integers with other numbers."""
    exact = np.array(nested, object)
    if all(type(item) is int and 0 <= item < 2**64 for item in exact.flat):
        return exact.astype(np.uint64)
    if any(type(item) is int and item != float(item) for item in exact.flat):
        raise TypeMismatch(f"it holds an integer that does not fit {dtype}")
    return as_floats


def encode_arrays(values: Sequence[Any], feature: Array | Tensor, rounding: bool) -> pa.Array:
    arrays = [None if value is None else _fitted(value, feature, rounding) for value in values]
    present = [array for array in arrays if array is not None]
    nulls = pa.array([array is None for array in arrays], pa.bool_()) if len(present) < len(arrays) else None
    items = pa.array(np.concatenate(present, axis=None) if present else np.empty(0, feature.dtype))
    if isinstance(feature, Tensor):
        data = columnar.make_lists([0 if array is None else array.size for array in arrays], items)
        shapes = pa.array([() if array is None else array.shape for array in arrays], pa.list_(pa.int64()))
        return columnar.make_structs({"data": data, "shape": shapes}, nulls)
    lengths = [0 if array is None else len(array) for array in arrays]
    return _nest(items, lengths, feature.shape[1:], nulls)


def _nest(items: pa.Array, lengths: Any, inner_shape: Sequence[Any], nulls: pa.Array | None) -> pa.Array:
    """Flat numbers as arrays with these first dimensions."""
    for level in reversed(range(len(inner_shape))):
        count = int(np.sum(lengths)) * math.prod(inner_shape[:level])
        items = columnar.make_lists(np.full(count, inner_shape[level]), items)
    return columnar.make_lists(lengths, items, nulls)


def _read_only(items: pa.Array) -> Numbers:
    view = columnar.to_numpy(items)  # a copy only for booleans, which Arrow packs into bits
    view.flags.writeable = False
    return view


def decode_arrays(column: pa.Array, feature: Array | Tensor) -> list[Numbers | None]:
    shapes: list[Any]
    if isinstance(feature, Tensor):
        fields = columnar.fields_of(column)
        items, shapes = fields["data"].flatten(), fields["shape"].to_pylist()
    else:
        items = column
        for _ in feature.shape:
            items = items.flatten()
        shapes = [
            None if count is None else (count, *feature.shape[1:]) for count in column.value_lengths().to_pylist()
        ]
    flat = _read_only(items)
    bounds = [0]
    for shape in shapes:
        bounds.append(bounds[-1] + (0 if shape is None else math.prod(shape)))
    return [
        None if shape is None else flat[start:stop].reshape(shape)
        for shape, (start, stop) in zip(shapes, pairwise(bounds), strict=True)
    ]
