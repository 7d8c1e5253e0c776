"""How a dataset shows itself in a shell and in a notebook."""

from html import escape

from dsio.errors import DsioError
from dsio.features.decode import UNDECODED, RowDecoder
from dsio.features.summary import summarise_row
from dsio.features.types import describe
from dsio.sizes import counted, printable
from dsio.table.rows import Rows

_CELL_CHARACTERS = 200


def first_rows(rows: Rows, count: int) -> list[dict[str, str]]:
    decoder = RowDecoder(rows.features, UNDECODED)
    return [summarise_row(decoder.only_row(rows.row(index)), rows.features) for index in range(min(count, len(rows)))]


def as_text(rows: Rows) -> str:
    lines = "".join(f"    {printable(f'{name}: {describe(feature)}')},\n" for name, feature in rows.features.items())
    return f"Dataset({counted(len(rows), 'row')}, {{\n{lines}}})"


def as_html(rows: Rows, title: str) -> str:
    head = "".join(
        f"<th>{escape(name)}<br><small>{escape(describe(feature))}</small></th>"
        for name, feature in rows.features.items()
    )
    try:
        cells = [[escape(text[:_CELL_CHARACTERS]) for text in row.values()] for row in first_rows(rows, 5)]
    except DsioError as error:
        cells = [[escape(str(error))]]
    body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in cells)
    return f"<p><b>{escape(title)}</b>: {counted(len(rows), 'row')}</p><table><tr>{head}</tr>{body}</table>"
