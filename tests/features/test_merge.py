import functools
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsio import Array2D, ClassLabel, DsioError, Image, Json, List, Tensor, Value
from dsio.schema.merge import merge, widens_exactly
from dsio.values.conform import conform
from dsio.values.decode import UNDECODED, decoder
from dsio.values.encode import encode
from dsio.values.infer import infer
from tests.support.build import plain

DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64"]
arrays = st.builds(
    lambda shape, dtype, large: np.full(shape, np.iinfo(dtype).max if large and "int" in dtype else 1, dtype),
    st.lists(st.integers(0, 2), max_size=3),
    st.sampled_from(DTYPES),
    st.booleans(),
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2) | st.binary(max_size=2)
values = st.recursive(
    scalars | arrays,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=5,
)


def numbers_of(value):
    """Widening changes an array's dtype and no value."""
    if isinstance(value, np.ndarray):
        return value.shape, value.tolist()
    if isinstance(value, dict):
        return {name: numbers_of(item) for name, item in value.items() if item is not None}
    return [numbers_of(item) for item in value] if isinstance(value, list) else plain(value)


@given(st.lists(values, min_size=2, max_size=4) | st.lists(arrays, min_size=2, max_size=4))
def test_the_merge_does_not_depend_on_order_and_loses_nothing(column):
    merged = [functools.reduce(merge, order) for order in itertools.permutations(infer([value]) for value in column)]
    assert all(feature == infer(column) for feature in merged)
    assert numbers_of(decoder(merged[0], UNDECODED)(encode(column, merged[0]))) == numbers_of(column)


@given(values, values)
def test_what_widens_exactly_equals_a_fresh_conversion(first, second):
    narrow, wide = infer([first]), infer([first, second])
    widened = conform(encode([first], narrow), narrow, wide) if widens_exactly(narrow, wide) else encode([first], wide)
    assert plain(decoder(wide, UNDECODED)(widened)) == plain(decoder(wide, UNDECODED)(encode([first], wide)))


@pytest.mark.parametrize(
    ("column", "feature"),
    [
        ([None, 1], Value("int64")),
        ([1, 1.5], Value("float64")),
        ([2**53 + 1, 1.5], Json()),
        ([7, "007"], Json()),
        ([True, 1], Json()),
        ([2**64], Json()),
        ([{}, {}], Json()),
        ([{}, {"a": 1}, {"b": []}], {"a": Value("int64"), "b": List(Value("null"))}),
        ([{f"key{n}": n} for n in range(300)], Json()),
        (["\ud83d"], Json()),
        ([np.zeros((1, 3), "uint8"), np.zeros((2, 3), "float32")], Array2D((None, 3), "float32")),
        ([np.zeros((1, 3), "int8"), np.zeros((1, 4), "uint8")], Tensor("int16")),
    ],
)
def test_types_that_meet(column, feature):
    assert infer(column) == feature


def test_labels_keep_their_numbers():
    assert merge(ClassLabel(["b", "c"]), ClassLabel(["a", "c"])).names == ["b", "c", "a"]


def test_media_never_becomes_json():
    with pytest.raises(DsioError, match=r"'x' is Image .* --features"):
        merge(Image(), Value("int64"), "x")


def test_no_label_is_null_as_text_and_stays_among_labels():
    old = ClassLabel(["a", "b"])
    column = encode([1, -1, None], old)
    assert conform(column, old, Value("string")).to_pylist() == ["b", None, None]
    assert conform(column, old, ClassLabel(["b", "a"])).to_pylist() == [0, -1, None]
