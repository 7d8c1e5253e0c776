"""Cut and mutated input ends in a result or a DsioError. DSIO_TEST_EXAMPLES makes the run longer."""

import gzip
import io
import random
import zipfile

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import settings

import dsio
from tests.support.build import jsonl, link, npy, png, samples, tar, video, wav


def seeds():
    archive, table, npz = io.BytesIO(), io.BytesIO(), io.BytesIO()
    rows = [{"file_name": "a.png", "n": n, "tags": ["é", None], "box": {"x": 0.5}} for n in range(6)]
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        for name, data in (("z/a.png", png(0)), ("z/metadata.jsonl", jsonl(rows))):
            file.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    pq.write_table(pa.Table.from_pylist(rows), table, row_group_size=3)
    np.savez(npz, a=np.arange(4))
    typed = {
        "json": rows[0],
        "npy": npy(np.eye(2)),
        "npz": npz.getvalue(),
        "mp": msgspec.msgpack.encode(rows),
        "txt.gz": gzip.compress(b"hi", mtime=0),
        "wav": wav(0, 50),
        "mp4": video(0, 2),
    }
    members = [
        *samples(range(3)),
        *((f"{'é' * 60}.{name}", data) for name, data in typed.items()),
        link("9.png", "00000.png"),
    ]
    return {
        "0.tar": tar(members).rstrip(b"\0") + bytes(2048),
        "0.tar.gz": gzip.compress(tar(members), mtime=0),
        "all.zip": archive.getvalue(),
        "metadata.csv": b'file_name;n;text\na.png;0,5;"a\nb"\n' + b"a.png;1;c\n" * 4,
        "metadata.jsonl": jsonl(rows).encode(),
        "metadata.parquet": table.getvalue(),
    }


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 3, 10])):
        at = chance.choice([place for place, byte in enumerate(data) if byte] or [0])
        data[at : at + chance.choice([0, 1, 1, 1, 1, 9, len(data)])] = chance.choice(
            [b"", b'"', b"\n", *(chance.randbytes(1),) * 5]
        )
    return bytes(data)


@pytest.mark.parametrize("name", seeds())
def test_damage_never_gives_a_traceback(convert, name):
    data, endings = seeds()[name], set()
    for seed in range(settings().max_examples):
        chance = random.Random(seed)
        try:
            result = convert(
                {"a.png": png(0), name: mutated(data, chance)},
                max_rejected=chance.choice([0, 99]),
                check_media=seed % 3 == 0,
                format=chance.choice(["arrow", "parquet"]),
            )
        except dsio.DsioError:
            endings.add("refused")
        else:
            assert sum(1 for split in result.data.values() for _ in split) == result.report.samples["written"]
            endings.add("converted")
    assert endings == {"refused", "converted"}
