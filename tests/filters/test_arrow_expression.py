"""These pin the form in which pyarrow pickles an expression, which is no public interface."""

import pyarrow.compute as pc
import pytest

from dsio.filters.arrow_expression import ArrowExpression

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
    assert ArrowExpression(expression).paths() == paths


@pytest.mark.parametrize(
    ("expression", "paths"),
    [
        ((X > 1) & (Y == "nan != invert") | X.is_valid(), set()),
        ((X > 1) & (Y != 1), {("y",)}),
        (~(X > 1) & (Y > 1), {("x",)}),
        ((X > 1) == pc.scalar(False), {("x",)}),
        (X.is_nan() | Y.is_null(nan_is_null=True), {("x",), ("y",)}),
    ],
)
def test_the_columns_in_which_nan_may_match_are_found(expression, paths):
    assert ArrowExpression(expression).nan_paths() == paths
