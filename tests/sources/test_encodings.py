"""Text in a legacy encoding is read rightly, or refused."""

import pytest

import dsio
from tests.support.build import png

TEXTS = {
    "shift_jis": "今日は晴れです",
    "euc_jp": "こんにちは",
    "gbk": "今天天气很好",
    "big5": "今天天氣很好",
    "euc_kr": "안녕하세요",
    "cp1251": "Сегодня солнечно",
    "koi8_r": "Привет мир",
    "cp1253": "Καλημέρα κόσμε",
    "cp1255": "שלום עולם",
    "cp1256": "مرحبا بالعالم",
    "cp874": "สวัสดีครับ",
    "cp1250": "Dobrý večer příteli",
    "cp1257": "Labas rytas ačiū",
}
SOURCES = {
    "table": lambda text: {"t.csv": b"n,txt\n" + b"1,plain words\n" * 200 + b"2," + text + b"\n"},
    "lines": lambda text: {"t.jsonl": b'{"txt": "' + text + b'"}\n'},
    "caption": lambda text: {"a.png": png(0), "a.txt": text},
}


@pytest.mark.parametrize("form", SOURCES)
@pytest.mark.parametrize("encoding", TEXTS)
def test_another_script_needs_its_encoding_named(convert, encoding, form):
    files = SOURCES[form](TEXTS[encoding].encode(encoding))
    with pytest.raises(dsio.DsioError, match="--encoding"):
        convert(files)
    assert convert(files, encoding=encoding).column("txt")[-1] == TEXTS[encoding]
