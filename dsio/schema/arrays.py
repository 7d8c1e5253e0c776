"""Encodes numpy arrays as nested Arrow lists, and decodes them as read-only views."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from dsio.errors import TypeMismatch
from dsio.schema import columnar
from dsio.schema.types import Array, Tensor

Numbers = npt.NDArray[Any]


def cast_numbers(values: Numbers, dtype: str, rounding: bool) -> Numbers:
    """Cast to `dtype`, and raise `TypeMismatch` if a value changes. `rounding` lets a float lose precision."""
    target = np.dtype(dtype)
    if values.dtype == target or values.size == 0:
        return values.astype(target, copy=False)
    if values.dtype.kind not in "biuf" or (values.dtype.kind == "b") != (target.kind == "b"):
        raise TypeMismatch(f"{values.dtype.name} values are not {dtype}")
    with np.errstate(all="ignore"):
        result = values.astype(target)
        if rounding and values.dtype.kind == target.kind == "f":
            is_exact = np.isfinite(result) == np.isfinite(values)
        else:
            is_exact = (result == values) & (result.astype(values.dtype) == values)
            if target.kind == "f":
                is_exact |= values != values
    if not is_exact.all():
        raise TypeMismatch(f"{values[~is_exact].flat[0]} does not fit {dtype}")
    return result


def _checked_array(value: Any, feature: Array | Tensor, rounding: bool) -> Numbers:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeMismatch(f"it is not an array: {error}") from None
    if isinstance(value, list | tuple) and array.dtype.kind == "f" and (np.abs(array) >= 2**53).any():
        array = _without_rounding(value, array, feature.dtype)
    if isinstance(feature, Array):
        if array.size == 0 and not isinstance(value, np.ndarray):  # An empty list does not show its inner shape.
            array = array.reshape(*array.shape, *(size or 0 for size in feature.shape[array.ndim :]))
        if array.ndim != feature.rank or any(
            want not in (None, got) for want, got in zip(feature.shape, array.shape, strict=True)
        ):
            raise TypeMismatch(f"its shape is {array.shape}, not {feature.shape}")
    return cast_numbers(array, feature.dtype, rounding)


def _without_rounding(nested: Any, as_floats: Numbers, dtype: str) -> Numbers:
    """Undo numpy's rounding of large integers to floats by using uint64. Raise if they cannot be kept exact."""
    exact = np.array(nested, object)
    if all(type(item) is int and 0 <= item < 2**64 for item in exact.flat):
        return exact.astype(np.uint64)
    if any(type(item) is int and item != float(item) for item in exact.flat):
        raise TypeMismatch(f"it holds an integer that does not fit {dtype}")
    return as_floats


def encode_arrays(values: Sequence[Any], feature: Array | Tensor, rounding: bool) -> pa.Array:
    arrays = [None if value is None else _checked_array(value, feature, rounding) for value in values]
    present = [array for array in arrays if array is not None]
    nulls = pa.array([array is None for array in arrays], pa.bool_()) if len(present) < len(arrays) else None
    items = pa.array(np.concatenate(present, axis=None) if present else np.empty(0, feature.dtype))
    if isinstance(feature, Tensor):
        data = columnar.make_lists([0 if array is None else array.size for array in arrays], items)
        shapes = pa.array([() if array is None else array.shape for array in arrays], pa.list_(pa.int64()))
        return columnar.make_structs({"data": data, "shape": shapes}, nulls)
    lengths = [0 if array is None else len(array) for array in arrays]
    for axis in reversed(range(1, feature.rank)):
        inner_shape: tuple[Any, ...] = feature.shape[1:axis]
        items = columnar.make_lists(np.full(sum(lengths) * math.prod(inner_shape), feature.shape[axis]), items)
    return columnar.make_lists(lengths, items, nulls)


def decode_arrays(column: pa.Array, feature: Array | Tensor) -> list[Numbers | None]:
    shapes: list[Any]
    if isinstance(feature, Tensor):
        fields = columnar.fields_of(column)
        items, shapes = fields["data"].flatten(), fields["shape"].to_pylist()
    else:
        items = column
        for _ in feature.shape:
            items = items.flatten()
        lengths = column.value_lengths().to_pylist()
        shapes = [None if length is None else (length, *feature.shape[1:]) for length in lengths]
    flat = columnar.to_numpy(items)  # This copies only booleans, which Arrow packs into bits.
    flat.flags.writeable = False
    bounds = accumulate((0 if shape is None else math.prod(shape) for shape in shapes), initial=0)
    return [
        None if shape is None else flat[start:stop].reshape(shape)
        for shape, (start, stop) in zip(shapes, pairwise(bounds), strict=True)
    ]
