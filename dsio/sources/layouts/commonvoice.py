"""Mozilla's Common Voice: `clips/`, and TSVs in which nothing is quoted."""

import re
from collections import defaultdict

from dsio.sources.files import SourceFile
from dsio.sources.folder.manifest import Manifest
from dsio.sources.folder.survey import plan_manifests
from dsio.sources.given import given_tables
from dsio.sources.interface import Plan, PlanRequest, Source
from dsio.sources.splits import split_of_tar
from dsio.sources.table.formats import first_row
from dsio.sources.table.text import file_encoding, open_text
from dsio.storage import urls

_SPLITS = {"train.tsv": "train", "dev.tsv": "validation", "test.tsv": "test"}
_ALL_CLIPS = "validated.tsv"
_TEXTS = ("client_id", "sentence_id", "sentence", "sentence_domain", "age", "gender", "accent", "accents", "variant")


def _tables(request: PlanRequest) -> list[tuple[str, SourceFile]]:
    """Each locale's, with their splits. The splits are drawn from validated.tsv, so it is read only without them."""
    by_locale = defaultdict[str, dict[str, SourceFile]](dict)
    for file in request.without_media:
        if (name := urls.base_name(file.name)) in (*_SPLITS, _ALL_CLIPS):
            by_locale[urls.parent(file.url)][name] = file
    tables = []
    for found in by_locale.values():
        splits = [(split, found[name]) for name, split in _SPLITS.items() if name in found]
        is_split = _ALL_CLIPS not in found or any(first_row(request.reading, table) for _, table in splits)
        tables += splits if is_split else [("train", found[_ALL_CLIPS])]  # a delta has only their headers
    return tables


def _is_as_published(request: PlanRequest, table: SourceFile) -> bool:
    """A program that has saved it with commas, or with its header in quotes, has quoted its cells too."""
    with open_text(request.reading, table, file_encoding(request.reading, table)) as text:
        start = text.read(2**12)
    return "\tpath\t" in start.lower() or not re.search(r'[,;"]path[,;"]', start)


class CommonVoice(Source):
    """Several locales make one dataset."""

    title = "Common Voice"
    opens_archives = True
    uses = ("encoding", "metadata", "media_root", "quotes")

    def recognises(self, request: PlanRequest) -> bool:
        tables = _tables(request)[:3]
        return any(
            {"client_id", "path", "sentence"} <= {name.strip('"').lower() for name in first_row(request.reading, it)}
            for _, it in tables
        )

    def plan(self, request: PlanRequest) -> Plan:
        manifests = [
            Manifest(
                table,
                split=split or split_of_tar(urls.base_name(table.name)) or "train",
                root=f"{urls.parent(table.url)}/clips",
                file_columns={"path": "audio"},
                features=dict.fromkeys(_TEXTS, "string"),
                quotes="none" if _is_as_published(request, table) else "csv",
            )
            for split, table in given_tables(request) or _tables(request)
        ]
        plan = plan_manifests(request, manifests, known=[it for it in request.files if it.name.endswith(".tsv")])
        plan.why_media_is_ignored = "in no split (--metadata validated.tsv takes all validated clips)"
        return plan
