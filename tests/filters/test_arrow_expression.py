"""These pin the form in which pyarrow pickles an expression, which is no public interface."""

import functools
import operator

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from dsio.filters.arrow_expression import translate
from dsio.filters.tree import Column, Comparison, Literal, Or

X, Y = pc.field("x"), pc.field("y")
ODD_NAMES = ["", "é 猫", "a) FieldRef.Name(b", "two\nfield_ref: 'lines'", "end", "n" * 70_000]


@pytest.mark.parametrize(
    ("expression", "paths"),
    [
        (pc.scalar(True), set()),
        (X, {("x",)}),
        ((X > Y) & (X == "z"), {("x",), ("y",)}),
        ((pc.field("a", "b.c", "d") > 1) | (pc.field("a.b") > X), {("a", "b.c", "d"), ("a.b",), ("x",)}),
        (pc.struct_field(X, "inner") == 1, {("x",)}),
        (pc.if_else(~X.isin(["z"]), pc.utf8_length(Y).cast("int8"), pc.field("w")) > 1, {("x",), ("y",), ("w",)}),
        (pc.coalesce(*map(pc.field, ODD_NAMES)), {(name,) for name in ODD_NAMES}),
    ],
)
def test_the_columns_of_any_expression_are_found(expression, paths):
    assert translate(expression).paths() == paths


def test_a_function_that_the_language_lacks_is_cut_out_whole():
    inner = pc.utf8_slice_codeunits(pc.field("a", "b"), 1, 3)
    comparison = translate((X > 1) & (inner == "z")).meaning.conditions[1]
    assert comparison.left.expression.equals(inner)
    assert (comparison.sign, comparison.right) == ("=", Literal(pa.scalar("z")))


def test_a_long_chain_of_alternatives_becomes_flat():
    chain = functools.reduce(operator.or_, (number == X for number in range(1100)))
    wanted = Or(tuple(Comparison(Column(("x",)), "=", Literal(pa.scalar(number))) for number in range(1100)))
    assert translate(chain).meaning == wanted
