"""Reads Mozilla's Common Voice: a `clips/` folder, and TSV files in which nothing is quoted."""

import re
from collections import defaultdict

from dsio import plugins
from dsio.plugins import Manifest, Plan, PlanRequest, Source, SourceFile, urls

_SPLITS = {"train.tsv": "train", "dev.tsv": "validation", "test.tsv": "test"}
_ALL_CLIPS = "validated.tsv"
_TEXTS = ("client_id", "sentence_id", "sentence", "sentence_domain", "age", "gender", "accent", "accents", "variant")


def _tables(request: PlanRequest) -> list[tuple[str, SourceFile]]:
    """Return each locale's tables with their splits. validated.tsv repeats the splits, so it is only a fallback."""
    by_locale = defaultdict[str, dict[str, SourceFile]](dict)
    for file in request.without_media:
        if (name := urls.base_name(file.name)) in (*_SPLITS, _ALL_CLIPS):
            by_locale[urls.parent(file.url)][name] = file
    tables = []
    for found in by_locale.values():
        splits = [(split, found[name]) for name, split in _SPLITS.items() if name in found]
        is_split = _ALL_CLIPS not in found or any(plugins.first_row(request.reading, table) for _, table in splits)
        tables += splits if is_split else [("train", found[_ALL_CLIPS])]  # a delta release has empty split files
    return tables


def _is_as_published(request: PlanRequest, table: SourceFile) -> bool:
    """Return whether the table is the original unquoted TSV, and was not saved again with commas or quotes."""
    with plugins.open_text(request.reading, table) as text:
        start = text.read(2**12)
    return "\tpath\t" in start.lower() or not re.search(r'[,;"]path[,;"]', start)


class CommonVoice(Source):
    """Reads Common Voice. Several locales become one dataset."""

    title = "Common Voice"
    opens_archives = True
    uses = ("encoding", "metadata", "media_root", "quotes")
    tar_member_pattern = r"cv-corpus-|clips/common_voice_"

    def recognises(self, request: PlanRequest) -> bool:
        rows = (plugins.first_row(request.reading, table) for _, table in _tables(request)[:3])
        return any({"client_id", "path", "sentence"} <= {name.strip('"').lower() for name in row} for row in rows)

    def plan(self, request: PlanRequest) -> Plan:
        manifests = [
            Manifest(
                table,
                split=split or plugins.split_of_path(urls.base_name(table.name)) or "train",
                root=f"{urls.parent(table.url)}/clips",
                file_columns={"path": "audio"},
                features=dict.fromkeys(_TEXTS, "string"),
                quotes="none" if _is_as_published(request, table) else "csv",
            )
            for split, table in plugins.given_tables(request) or _tables(request)
        ]
        all_tables = [file for file in request.files if file.name.endswith(".tsv")]
        plan = plugins.plan_manifests(request, manifests, known=all_tables)
        plan.why_media_is_ignored = "in no split (--metadata validated.tsv takes all validated clips)"
        return plan
