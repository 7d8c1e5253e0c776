"""Reads LJSpeech: a `wavs/` folder, and a metadata.csv of `id|text|normalized text` with no header and no quoting."""

from dataclasses import replace

from dsio import plugins
from dsio.plugins import Batch, Manifest, Plan, PlanRequest, Source, SourceFile, urls

_COLUMNS = ("id", "text", "normalized_text")


class _Transcripts(Manifest):
    def prepare(self, batch: Batch) -> Batch:
        """Add the audio column. A row's id is the stem of its audio file."""
        columns, features = {"audio": batch.columns["id"]}, {"audio": batch.features["id"]}
        return replace(batch, columns=columns | batch.columns, features=features | batch.features)


def _tables(request: PlanRequest) -> list[SourceFile]:
    return [file for file in request.without_media if urls.base_name(file.name) == "metadata.csv"]


class LjSpeech(Source):
    """Reads LJSpeech, and the many speech synthesis datasets that copy its layout."""

    title = "LJSpeech"
    opens_archives = True
    uses = ("encoding", "metadata", "media_root", "header", "quotes")
    tar_member_pattern = r"LJSpeech-|wavs/LJ\d"

    def recognises(self, request: PlanRequest) -> bool:
        """Return whether metadata.csv starts with `NAME
        `, where NAME is the stem of a file in `wavs/`.
        """
        for table in _tables(request)[:1]:
            with plugins.open_bytes(request.reading, table) as file:
                stem, bar, _ = file.readline(2**12).decode("utf-8-sig", "replace").partition("|")
            start = f"{urls.parent(table.url)}/wavs/{stem}."
            return bool(bar) and any(file.url.startswith(start) for file in request.files)
        return False

    def plan(self, request: PlanRequest) -> Plan:
        manifests = [
            _Transcripts(
                table,
                split=split or plugins.split_of_path(table.name) or "train",
                root=f"{urls.parent(table.url)}/wavs",
                file_columns={"audio": "audio"},
                features=dict.fromkeys(_COLUMNS, "string"),
                needs=("id",),
                delimiter="|",
                header=_COLUMNS,
                quotes="none",
            )
            for split, table in plugins.given_tables(request) or [("", table) for table in _tables(request)]
        ]
        return plugins.plan_manifests(request, manifests)
