"""Random expressions of `--set` give the values and the kinds of types that DuckDB gives."""

import math
import random
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

import dsio
from dsio.errors import TypeMismatch
from dsio.filters.assignments import bind, read_assignments
from dsio.ops.edit.assigning.target_types import TargetType
from dsio.schema import columnar
from tests.filters.test_against_duckdb import (
    DECLARED,
    EXAMPLES,
    FEATURES,
    QUOTED,
    ROWS,
    TABLE,
    arrays_of,
    chosen_by,
    duckdb_with_samples,
    random_condition,
)

FAILS = "the row has no value"
# Each kind of value has its operands, and templates in which <kind> stands for another expression.
GRAMMAR = {
    "int": (
        ["i8", "i16", "i64", "u8", "u32", "u64", "json.n", "len(txt)", "len(tags)", "0", "1", "-3", "7", "300"],
        "<int> + <int>|<int> - <int>|<int> * <int>|<int> // <int>|<int> % <int>|-<int>|abs(<int>)|round(<int>, -1)|"
        "<date> - <date>|year(<date>)|day(<stamp>)|hour(<stamp>)|second(<stamp>)|cast(<float> as bigint)|"
        "cast(<bool> as int)|<int>::smallint|price::int|nullif(<int>, 0)|len(<text>)",
    ),
    "float": (
        ["f16", "f32", "f64", "5e-1", "2e0"],
        "<int> / <int>|<float> / <int>|<int> * <float>|<float> + <float>|<float> - 0.1|<float> * price|-<float>|"
        "<float> % <float>|abs(<float>)|round(<float>)|round(<float>, 1)|round(<float>, -1)|floor(<float>)|"
        "ceil(<float>)|trunc(<float>)|sqrt(<float>)|ln(<float>)|log10(<int>)|exp(<float>)|pow(<float>, 2)|u8 ** 2|"
        "<int>::double|<float>::float|epoch(<stamp>)|epoch(span)|coalesce(<float>, <int>)|greatest(<float>, 0.7)",
    ),
    "decimal": (
        ["price", "0.5", "-0.25"],
        "<decimal> + <decimal>|<decimal> * i16|i8 - <decimal>|round(<decimal>, 1)|floor(<decimal>)|abs(<decimal>)",
    ),
    "text": (
        ["txt", "label", "jpg.path", *QUOTED],
        "<text> || <text>|<text> || <int>|<text> || f64|concat(<text>, <bool>, day, f32, price)|upper(<text>)|"
        "lower(<text>)|trim(' ' || <text>)|rtrim(<text>, 'ab')|left(<text>, 1)|left(<text>, -1)|right(<text>, 2)|"
        "right(<text>, -1)|substr(<text>, 2)|substr(<text>, 2, 1)|replace(<text>, 'a', 'é')|replace(<text>, '', 'x')|"
        r"split_part(<text>, 'a', 2)|split_part(<text>, '_', -1)|regexp_extract(<text>, '(\w)(\w)', 2)|"
        r"regexp_extract(<text>, '\B.+')|regexp_replace(<text>, '\B(\w)', '\1\0\\')|"
        "regexp_replace(<text>, '^.', '', 'g')",
    ),
    "date": (["day", "day64", "date '2024-02-29'"], "<date> + json.n|<date> - 30|1 + <date>|cast(<stamp> as date)"),
    "stamp": (
        ["at_s", "at_us", "timestamp '1969-12-31 23:59:59.5'"],
        "<stamp> + span|<stamp> - interval '90 seconds'|<date> + interval 2 days|<date>::timestamp",
    ),
    "duration": (["span"], "at_us - at_s|utc - berlin|<duration> + span"),
    "bool": (
        ["flag", "true"],
        "<int> > <int>|<float> <= <float>|trim(<text>) = lower(<text>)|not <bool>|<bool> and <bool>|"
        "<bool> or <bool>|isnan(<float>)|"
        "<float> is null|contains(<text>, 'b')|starts_with(<text>, 'a')|regexp_matches(<text>, '^.$')|<int>::boolean",
    ),
}
CHOICES = ["case when <bool> then <> else <> end", "case when <bool> then <> end", "if(<bool>, <>, null)"]
CHOICES += [
    "case i8 when 0 then <> when 7 then <> else <> end",
    "coalesce(<>, <>)",
    "least(<>, <>)",
    "greatest(<>, <>)",
]


def random_expression(chance, kind, depth=2):
    operands, templates = GRAMMAR[kind]
    if not depth or chance.random() < 0.1:
        return random_condition(chance) if kind == "bool" and chance.random() < 0.7 else chance.choice(operands)
    templates = templates.replace("||", "\0").split("|") if chance.random() < 0.8 else CHOICES
    text = chance.choice(templates).replace("\0", "||").replace("<>", f"<{kind}>")
    for inner in GRAMMAR:
        before, *rest = text.split(f"<{inner}>")
        text = before + "".join(f"({random_expression(chance, inner, depth - 1)}){after}" for after in rest)
    return text


def comparable(array):
    """Return values that are equal if they mean the same. Floats from `exp` and `ln` may differ in their last digit."""
    if array.type == pa.month_day_nano_interval():
        return [value and (value.days * 86_400 * 10**9 + value.nanoseconds) // 1000 for value in array.to_pylist()]
    if pa.types.is_duration(array.type):
        return array.cast(pa.duration("us")).cast(pa.int64()).to_pylist()
    values = array.to_pylist()
    return [
        ("nan" if math.isnan(value) else float(f"{value:.14g}")) if isinstance(value, float) else value
        for value in values
    ]


def computed(expression, table=TABLE):
    """Return the type of a new column with this expression, and its values."""
    (assignment,) = bind(read_assignments(f"new = {expression}"), FEATURES, lambda target, column: False)
    target_type, columns = TargetType.of(assignment, FEATURES, {}), arrays_of(table)

    def of_rows(start, count):
        try:
            rows = {name: column.slice(start, count) for name, column in columns.items()}
            return comparable(columnar.label_names(*target_type.convert(assignment.evaluate(rows, FEATURES, count))))
        except TypeMismatch:
            return (
                [FAILS] if count == 1 else of_rows(start, count // 2) + of_rows(start + count // 2, count - count // 2)
            )

    return dsio.schema.types.describe(target_type.feature), of_rows(0, len(table))


@pytest.fixture(scope="module")
def database():
    with duckdb_with_samples() as database:
        yield database


def by_duckdb(database, expression):
    """Return DuckDB's type and values. A row that is null may have failed, which `has_failed` tells."""

    def column(text):
        result = database.sql(f"select {text} from samples order by n")
        return str(result.types[0]), comparable(pa.table(result).column(0).combine_chunks())

    try:
        return *column(expression), False
    except duckdb.Error:
        return *column(f"try({expression})"), True


def has_type_of(dtype, sql_type):
    """dsio stores every calculated integer in 64 bits, and a calculation with a constant such as 0.5 as a float."""
    families = {
        "FLOAT": ("float32", "float16"),
        "DOUBLE": ("float64",),
        "DECIMAL": ("decimal128", "float64", "int64"),
        "VARCHAR": ("string", "ClassLabel"),
        "BOOLEAN": ("bool",),
        "DATE": ("date",),
        "TIMESTAMP": ("timestamp",),
        "INTERVAL": ("duration",),
    }
    return dtype.startswith(families.get(sql_type.partition("(")[0].partition("_")[0], ("int", "uint")))


def test_values_and_types_are_the_same(database):
    chance, compared, refused = random.Random(3), 0, 0
    for _ in range(EXAMPLES):
        expression = random_expression(chance, chance.choice([*GRAMMAR, "int", "int", "float", "float", "text"]))
        dtype, values = computed(expression)
        sql_type, wanted, has_failed = by_duckdb(database, expression)
        assert has_type_of(dtype, sql_type), expression
        for value, right in zip(values, wanted, strict=True):
            if has_failed and right is None:
                continue
            if value is FAILS:  # DuckDB has integers of 128 bits.
                refused += 1
                assert not -(2**63) * (dtype != "uint64") <= right < 2**63, expression
            else:
                compared += 1
                assert value == (float(right) if isinstance(right, Decimal) and dtype == "float64" else right), (
                    expression
                )
    assert compared > 0.9 * EXAMPLES * ROWS > 50 * refused


def test_a_filter_has_the_same_functions(database):
    for text in [
        "i16 % 2 = 1 or -i8 > 2",
        "i16%7 = 0 and lower(txt) = 'a'",
        "2*len(txt) > abs(json.n)",
        "txt||'b' = 'ab' or contains(label, 'o')",
        "i8 != 0 and i16 // i8 > 1",
        "case when flag then f64 else 0 end > 0.5",
        "day + 1 > date '1970-01-01' and coalesce(i8, 9) in (9, 7)",
    ]:
        wanted = [row for (row,) in database.execute(f"select n from samples where {text} order by n").fetchall()]
        assert chosen_by(text) == wanted != [], text
    with pytest.raises(dsio.DsioError, match="divided by zero"):
        chosen_by("i16 % i8 = 0")


ONE_ROW = pa.table({"i8": pa.array([127], pa.int8()), "i64": [2**62], "u64": pa.array([2**64 - 1], pa.uint64())})


@pytest.mark.parametrize(
    ("expression", "dtype", "value"),
    [
        ("i8*i8", "int64", 16129),
        ("i8", "int8", 127),
        ("i8*0.5", "float64", 63.5),
        ("round(i8*0.5)", "int64", 64),
        ("(i8+1)/2*3-1e-1*i8", "float64", 179.3),
        ("i64 * 4 // 8", "int64", 2**61),
        ("i64 * 2", "int64", FAILS),
        ("i64 * i64 * i64 * i64 * i64", "int64", FAILS),
        ("u64 % 10", "uint64", 5),
        ("u64 - 1", "uint64", 2**64 - 2),
        ("u64 + 1", "uint64", FAILS),
        ("i8 / 0", "float64", math.inf),
        ("i8 // 0", "int64", FAILS),
        ("i8 % 0", "int64", FAILS),
        ("if(i8 > 0, 1, i8 // 0)", "int64", 1),
        ("coalesce(i8, 1 // 0)", "int64", 127),
        ("cast(i64 * 2e0 as int64)", "int64", FAILS),
        ("cast(i8 + 1 as int8)", "int8", FAILS),
        ("cast(1e300 as float32)", "float32", FAILS),
        ("cast(' +7 ' as int)", "int32", 7),
        ("cast('0xFF' as int8)", "int8", FAILS),
        ("cast('2024-02-30' as date)", "date32", FAILS),
        ("date '2024-01-01' + 9000000", "date32", FAILS),
        ("cast(null as text)", "string", None),
        ('"a, b"', "string", "a, b"),
    ],
)
def test_integers_widen_and_nothing_wraps_around(expression, dtype, value):
    assert computed(expression, ONE_ROW) == (dtype, [value])


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        ("lable", "did you mean 'label'"),
        ("i8/jsno.n", "did you mean 'json.n'"),
        ("english", "single quotes around it: 'english'"),
        ("2024-10-10", "single quotes"),
        ('"txt"', "`txt` for the column"),
        ("txt = lable", "did you mean the column 'label'"),
        ("label = 'cow'", "has no class 'cow'"),
        ("txt + '!'", r"joined with \|\|"),
        ("f64 // 2", r"floor\(a / b\)"),
        ("-i8 ** 2", "cannot read the expression"),
        ("log(i8)", "Write ln"),
        ("max(i8)", "only one row"),
        ("lowr(txt)", "did you mean 'lower'"),
        ("round(f64, 1, 2)", "takes 1 or 2 arguments"),
        ("left(txt, i8)", "cannot be a column"),
        ("substr(txt, 0, 2)", "counts from 1"),
        ("regexp_extract(txt, '(')", "regular expression"),
        ("lower(i8)", "takes text"),
        ("coalesce(txt, 0)", "of one kind"),
        ("coalesce(json, jpg)", "of the same type"),
        ("cast(i8 as number)", "has no type"),
        ("cast(day as int)", "date32 cannot become int32"),
        ("day * 2", "interval"),
        ("at_s - utc", "time zone"),
        ("hour(berlin)", "time zone"),
        ("tags || 'a'", "inside the list"),
        ("jpg", "cannot put media"),
        ("jpg.width", "--probe"),
    ],
)
def test_an_expression_with_no_sure_meaning_is_refused(expression, advice):
    with pytest.raises(dsio.DsioError, match=advice):
        computed(expression, TABLE[:0])


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_an_update_stores_the_values_of_duckdb(database, out, format):
    for start in (0, ROWS // 2):
        dsio.save_to_disk(TABLE.slice(start, ROWS // 2), out, features=DECLARED, mode="append", format=format)
    assignments = {
        "ratio": "i16 / json.n",
        "name": "jpg.path || label",
        "f32": "f64",
        "f64": "f32",
        "i8": "i8 // 2",
        "price": "price * 0.55",
        "at_us": "day",
        "day": "coalesce(day + 1, '2000-01-01')",
        "flag": "not flag",
        "txt": "null",
    }
    before = dsio.load_from_disk(out).features
    dsio.update(out, set=assignments, where="n % 5 != 0")
    database.execute("create or replace table updated as select *, null::double ratio, null::text as name from samples")
    database.execute(f"update updated set {', '.join(map(' = '.join, assignments.items()))} where n % 5 != 0")
    wanted, rows = pa.table(database.sql("from updated order by n")), dsio.load_from_disk(out)
    assert rows.features == before | {"ratio": dsio.Value("float64"), "name": dsio.Value("string")}
    for name in assignments:
        assert comparable(pa.array(list(rows[name]))) == comparable(wanted[name].combine_chunks()), name
