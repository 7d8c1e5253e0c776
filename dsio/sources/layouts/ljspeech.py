"""LJSpeech: `wavs/`, and a metadata.csv of `id|text|normalized text` with no header and no quoting."""

from dataclasses import replace

from dsio.sources.batch import Batch
from dsio.sources.files import SourceFile
from dsio.sources.folder.manifest import Manifest
from dsio.sources.folder.survey import plan_manifests
from dsio.sources.given import given_tables
from dsio.sources.interface import Plan, PlanRequest, Source
from dsio.sources.splits import split_of_tar
from dsio.storage import urls

_COLUMNS = ("id", "text", "normalized_text")


class _Transcripts(Manifest):
    def prepare(self, batch: Batch) -> Batch:
        """A row's id is the stem of its file."""
        columns, features = {"audio": batch.columns["id"]}, {"audio": batch.features["id"]}
        return replace(batch, columns=columns | batch.columns, features=features | batch.features)


def _tables(request: PlanRequest) -> list[SourceFile]:
    return [file for file in request.without_media if urls.base_name(file.name) == "metadata.csv"]


class LjSpeech(Source):
    """Also the many sets for speech synthesis that copy its layout."""

    title = "LJSpeech"
    opens_archives = True
    uses = ("encoding", "metadata", "media_root", "header", "quotes")

    def recognises(self, request: PlanRequest) -> bool:
        """Its first cell is the stem of a file, where any other metadata.csv has a header."""
        for table in _tables(request)[:1]:
            request.reading.files.add([table])
            with request.reading.files.open(table.url) as file:
                stem, bar, _ = file.readline(2**12).decode("utf-8-sig", "replace").partition("|")
            start = f"{urls.parent(table.url)}/wavs/{stem}."
            return bool(bar) and any(file.url.startswith(start) for file in request.files)
        return False

    def plan(self, request: PlanRequest) -> Plan:
        manifests = [
            _Transcripts(
                table,
                split=split or split_of_tar(table.name) or "train",
                root=f"{urls.parent(table.url)}/wavs",
                file_columns={"audio": "audio"},
                features=dict.fromkeys(_COLUMNS, "string"),
                needs=("id",),
                delimiter="|",
                header=_COLUMNS,
                quotes="none",
            )
            for split, table in given_tables(request) or [("", table) for table in _tables(request)]
        ]
        return plan_manifests(request, manifests)
