"""`check_media`: decoding each distinct file of a unit once."""

import pyarrow as pa

from dsio.errors import MediaError, Misfit
from dsio.features.columnar import Ints
from dsio.features.media import codecs
from dsio.features.media.encoded import Encoded
from dsio.features.types import File
from dsio.sources.batch import Fault, Faults
from dsio.sources.context import Context
from dsio.store.records import checksum


class MediaCheck:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._verdicts: dict[tuple[str, File], Fault | None] = {}

    def _verdict(self, value: Encoded) -> Fault | None:
        self._context.ledger.check_stop()
        try:
            codecs.check(value)
        except (MediaError, Misfit) as error:
            return Fault("cannot be decoded", str(error))
        return None

    def __call__(self, column: pa.Array, kind: File, rows: Ints, faults: Faults) -> None:
        for row, value in zip(rows.tolist(), column.to_pylist(), strict=True):
            if value and row not in faults:
                key = value["path"] if value["bytes"] is None else checksum(value["bytes"]), kind
                if key not in self._verdicts:
                    self._verdicts[key] = self._verdict(
                        Encoded(kind, value["bytes"], value["path"], self._context.files)
                    )
                if fault := self._verdicts[key]:
                    faults[row] = fault
