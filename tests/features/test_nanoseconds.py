"""Times that are finer than a microsecond keep every digit, with pandas and without it."""

import datetime
import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dsio
from dsio.schema import json_text, nanoseconds
from dsio.values.encode import encode
from dsio.values.infer import infer

TICKS = [1_000_000_001, 1_000_000_001, 1_000_000_002, 5_000, None]
KINDS = {
    "at": pa.timestamp("ns"),
    "berlin": pa.timestamp("ns", "Europe/Berlin"),
    "clock": pa.time64("ns"),
    "span": pa.duration("ns"),
}
TABLE = pa.table(
    {name: pa.array(TICKS, kind) for name, kind in KINDS.items()}
    | {"events": pa.array([[{"at": tick}] for tick in TICKS], pa.list_(pa.struct({"at": KINDS["berlin"]})))}
)

WITHOUT_PANDAS = """
from dsio.runtime.pandas_import import skip_pandas_import
skip_pandas_import()
import json, dsio
local = {"engine": "local"}
dsio.convert("rows.parquet", "mapped", map=lambda row: row, **local)
dsio.convert("rows.parquet", "deduped", dedupe="events", keep_together="at", **local)
dsio.convert("many.parquet", "held", holdout="test=50%", **local)
row = dsio.load_from_disk("mapped")["train"][0]
columns = dsio.stats("mapped", **local)["splits"]["train"]["columns"]
print(json.dumps([{name: str(row[name]) for name in ("berlin", "clock", "span")}, columns["at"]["max"]]))
"""


def test_commands_work_without_pandas_and_give_the_same_splits(tmp_path):
    pq.write_table(TABLE, tmp_path / "rows.parquet")
    pq.write_table(pa.table({"at": pa.array(range(0, 20_000, 500), KINDS["berlin"])}), tmp_path / "many.parquet")
    result = subprocess.run([sys.executable, "-c", WITHOUT_PANDAS], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [
        {"berlin": "1970-01-01 01:00:01.000000001+01:00", "clock": "00:00:01.000000001", "span": "0:00:01.000000001"},
        "1970-01-01 00:00:01.000000002",
    ]

    def stored(name, split="train"):
        return dsio.load_from_disk(tmp_path / name)[split].to_arrow()

    assert stored("mapped").equals(TABLE)
    assert stored("deduped").equals(TABLE.slice(1))
    dsio.convert(tmp_path / "many.parquet", tmp_path / "with_pandas", holdout="test=50%", engine="local")
    assert stored("held", "test").equals(stored("with_pandas", "test"))


def test_with_pandas_rows_have_its_values_and_a_map_cuts_nothing(out):
    dsio.save_to_disk(TABLE, out, map=lambda row: row, engine="local")
    data = dsio.load_from_disk(out)
    assert data.to_arrow().equals(TABLE)
    assert (type(data[0]["at"]), data[0]["span"]) == (pd.Timestamp, pd.Timedelta(TICKS[0]))


@pytest.mark.parametrize("name", KINDS)
def test_the_values_compare_pickle_and_come_back_from_json(name):
    column = pa.array([1_001, 1_002, 2_000, *([] if name == "clock" else [-1])], KINDS[name])
    values = nanoseconds.to_python(column, use_pandas=False)
    assert values[0] < values[1] < values[2] and len({*values}) == len(values)
    assert pickle.loads(pickle.dumps(values)) == json_text.load(json_text.dump(values)) == values
    assert encode(values, infer(values)).equals(column)


def test_a_subclass_of_date_or_time_comes_back_from_json():
    day, clock = type("Day", (datetime.date,), {})(2024, 1, 31), type("Clock", (datetime.time,), {})(12, 30)
    assert json_text.load(json_text.dump([day, clock])) == [datetime.date(2024, 1, 31), datetime.time(12, 30)]


def test_the_command_line_imports_no_pandas_and_keeps_every_digit(tmp_path):
    pq.write_table(TABLE, tmp_path / "rows.parquet")
    options = ["--dedupe", "at", "--filter", "at is not null", "--shuffle", "0"]
    command = [sys.executable, "-X", "importtime", "-m", "dsio", "convert", "rows.parquet", "out", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "pandas.core" in result.stderr) == (0, False)
    ticks = dsio.load_from_disk(tmp_path / "out")["train"].to_arrow()["at"].cast(pa.int64()).to_pylist()
    assert sorted(ticks) == [5_000, 1_000_000_001, 1_000_000_002]
    assert subprocess.run([*command, "--dry-run", "--overwrite"], cwd=tmp_path, capture_output=True).returncode == 0


def test_a_column_of_microseconds_refuses_nanoseconds():
    with pytest.raises(dsio.errors.TypeMismatch, match="does not fit"):
        encode([pd.Timestamp(1)], dsio.Value("timestamp[us]"))


def test_numpy_times_among_mixed_values_stay_times():
    value = json_text.load(json_text.dump(np.datetime64(1_001, "ns")))
    assert nanoseconds.split(value) == (datetime.datetime(1970, 1, 1, microsecond=1), 1)
