"""Collects what a dataset says about itself, and writes that into a card together with its features and sizes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from dsio.formats import shard_format
from dsio.ops.export.hub.card import CONFIGS, INFOS, Card
from dsio.ops.export.hub.cleaning import public_recipe
from dsio.ops.export.hub.lineage import SourceVersion
from dsio.ops.export.hub.record import CARD, DEFAULT_CONFIG, ConfigRecord, Lineage
from dsio.schema import schema, types
from dsio.schema.hf import hf_yaml
from dsio.schema.types import Columns
from dsio.sizes import format_bytes, printable
from dsio.storage import urls
from dsio.storage.checksums import digest
from dsio.table.opening import Split
from dsio.table.provenance.recipes import recipe_of
from dsio.table.snapshot import Snapshot

# The Hub refuses a license that is not among its identifiers. These are the usual ones for data.
_LICENSE = re.compile(
    r"mit|apache-2\.0|bsd(-[23]-clause)?|[al]?gpl-3\.0|gpl-2\.0|mpl-2\.0|unlicense|openrail|odbl|odc-by|pddl"
    r"|cdla-(sharing-1|permissive-[12])\.0|cc0-1\.0|cc-by(-sa|-nc|-nc-sa|-nc-nd)?-[34]\.0|cc-by-(2\.[05]|nd-4\.0)"
)


def _own_card(snapshot: Snapshot | None, info: Mapping[str, Any]) -> Card:
    """Return what the user has written about a dataset: in its README.md, and in the fields of its `info`."""
    card = Card.parse(snapshot.folder.read_if_present(CARD), str(snapshot.folder)) if snapshot else Card()
    text = card.text.replace((shard_format("parquet").dataset_card or "").strip(), "")
    for name in ("description", "homepage", "license", "citation"):
        if (value := urls.without_secrets(str(info.get(name, "")).strip())) not in text:
            body = f"```\n{value}\n```" if name == "citation" else value
            text = f"{text.rstrip()}\n\n## {name.capitalize()}\n\n{body}\n"
    if "license" in info and "license" not in card.front:
        identifier = str(info["license"]).strip().lower().replace(" ", "-")
        card = card.with_value("license", identifier if _LICENSE.fullmatch(identifier) else "other")
    return replace(card, text=text)


def _in_short_form(described: Any) -> Any:
    """Rewrite the YAML of features in the form that `datasets` itself pushes, which the Hub is known to accept."""
    if isinstance(described, list):
        return list(map(_in_short_form, described))
    if not isinstance(described, dict):
        return described
    if described.keys() == {"names"}:
        return {"names": {str(number): name for number, name in enumerate(described["names"])}}
    if list(described.values()) == [{}]:  # a type without settings
        return next(iter(described))
    if described.keys() == {"dtype"}:
        return _in_short_form(described["dtype"])
    return {key: _in_short_form(value) for key, value in described.items()}


def _as_code(lines: Iterable[str]) -> str:
    """Indent lines as a block of code, in which the user's names cannot act as Markdown or HTML."""
    return "\n".join(f"    {printable(line)}" for line in lines)


@dataclass(frozen=True)
class Description:
    """Contains all that a card and a record say about a dataset, except for its files."""

    features: Columns
    recipe: str
    own_card: Card
    lineage: Lineage
    split_names: list[str]

    @classmethod
    def of(cls, features: Columns, sources: list[SourceVersion], splits: Mapping[str, Split]) -> "Description":
        """Describe rows from these versions. Rows from several have no recipe, and no card of their own."""
        info = next(iter(splits.values())).info
        if len(sources) != 1:
            return cls(features, "", _own_card(None, info), Lineage(), list(splits))
        snapshot, lineage = sources[0].snapshot, sources[0].lineage
        return cls(features, public_recipe(recipe_of(snapshot)), _own_card(snapshot, info), lineage, list(splits))

    @property
    def features_digest(self) -> str:
        return digest(schema.to_json(self.features, evidence=False))

    def _section(self, config: str, record: ConfigRecord) -> str:
        sizes = [
            f"| `{split}` | {size['rows']:,} | {size['shards']:,} | {format_bytes(size['bytes'])} |"
            for split, size in record.split_sizes().items()
        ]
        blocks = [
            "## Contents" if config == DEFAULT_CONFIG else f"## Contents of `{config}`",
            "\n".join(["| Split | Rows | Files | Size |", "| --- | --- | --- | --- |", *sizes]),
            "The columns are:",
            _as_code(f"{name}: {types.describe(feature)}" for name, feature in self.features.items()),
        ]
        if self.recipe:
            blocks += ["dsio prepared the rows with these options:", _as_code([self.recipe])]
        return "\n" + "\n\n".join(blocks) + "\n"

    def _info(self, record: ConfigRecord) -> dict[str, Any]:
        files = {split: [record.files[name] for name in names] for split, names in record.splits.items() if names}
        splits = [
            {
                "name": split,
                "num_bytes": sum(file.arrow_bytes for file in own),
                "num_examples": sum(file.rows for file in own),
            }
            for split, own in files.items()
        ]
        return {
            "features": _in_short_form(hf_yaml(self.features)),
            "splits": splits,
            "download_size": sum(file.size for own in files.values() for file in own),
            "dataset_size": sum(file.arrow_bytes for own in files.values() for file in own),
        }

    def published(self, card: Card, config: str, record: ConfigRecord) -> tuple[Card, ConfigRecord, list[str]]:
        """Describe a config in a repository's card. Return the new card, the completed record, and any warnings.

        `record` has the config's new files and splits, and otherwise what the last export or push left.
        """
        is_new = not (record.features and config in card.entries(CONFIGS))  # If not, a section was removed on purpose.
        card, conflicts = card.merged(self.own_card, {} if is_new else record.card)
        card = card.with_files(config, record.splits).with_section(config, self._section(config, record), is_new)
        infos = card.entries(INFOS)
        card = card.with_entries(INFOS, infos | {config: infos.get(config, {}) | self._info(record)})
        warnings = [
            f"the repository's {CARD} and the dataset's differ in {', '.join(conflicts)}. The repository's is kept, "
            "so edit it there"
        ] * bool(conflicts)
        completed = {"features": self.features_digest, "card": self.own_card.digests(), "lineage": self.lineage}
        last_deletes = record.last_deletes | dict.fromkeys(self.split_names, self.lineage.last_delete)
        return card, structs.replace(record, last_deletes=last_deletes, **completed), warnings
