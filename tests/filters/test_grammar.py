import datetime
import subprocess
import sys

import pytest

from dsio.errors import OptionError
from dsio.filters.grammar import parse
from dsio.filters.tree import And, Column, Comparison, Literal, Membership, Not, NullTest, Or

X = Column(("x",))


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("x>=1", Comparison(X, ">=", Literal(1))),
        ("\t`a b`  <\n'c, d'", Comparison(Column(("a b",)), "<", Literal("c, d"))),
        ("next.is-done/2 = a-b", Comparison(Column(("next.is-done/2",)), "=", Literal("a-b"))),
        ("x IS Null", NullTest(X, negated=False)),
        ("x is not null", NullTest(X, negated=True)),
        ("x = 'it''s'", Comparison(X, "=", Literal("it's"))),
        ("NOT x is null", Not(NullTest(X, negated=False))),
        ("not(x is null)", Not(NullTest(X, negated=False))),
        ("not is null", NullTest(Column(("not",)), negated=False)),
        ("not not in (1)", Membership(Column(("not",)), (1,), negated=True)),
        ("x < date '2024-1-31'", Comparison(X, "<", Literal(datetime.date(2024, 1, 31)))),
        ("x not in[1,2]", Membership(X, (1, 2), negated=True)),
        ("in in (and, or)", Membership(Column(("in",)), ("and", "or"), negated=False)),
    ],
)
def test_conditions(text, tree):
    assert parse(text) == tree


def test_and_binds_tighter_than_or():
    a, b, c = (parse(f"{name} = 1") for name in "abc")
    assert parse("a = 1 or b = 1 AND c = 1") == Or((a, And((b, c))))


@pytest.mark.parametrize(
    ("text", "value"),
    [("-3", -3), ("1.", 1.0), (".5e1", 5.0), ("TRUE", True), ("007", "007"), ("+1", "+1"), ("'1'", "1"), ('""', "")],
)
def test_values(text, value):
    found = parse(f"x = {text}").right.value
    assert found == value
    assert isinstance(found, type(value))


@pytest.mark.parametrize(
    "text",
    ["", "x", "x =", "x = 1 y", "x = 'a", "x in ()", "x in (1]", "x isnull", "x = 1 andy = 2", "x ! 1", "x not = 1"],
)
def test_what_is_no_filter_is_refused(text):
    with pytest.raises(OptionError, match="cannot read the filter"):
        parse(text)


def test_only_text_loads_the_parser():
    code = "import sys, dsio.cli.main, dsio.filters as f; f.RowFilter(('x', '>', 1)); print('lark' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
