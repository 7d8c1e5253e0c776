"""Which tables of a folder are its data, and their splits: by the rules of Hugging Face's Hub."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dsio.errors import DsioError, OptionError, SourceError, did_you_mean
from dsio.features import schema
from dsio.features.types import Columns, Feature, List
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext
from dsio.sources.listing.patterns import matches
from dsio.sources.splits import DEFAULT
from dsio.sources.table.formats import table_format
from dsio.sources.table.partitions import split_of_table
from dsio.sources.whole_files import parse_yaml
from dsio.storage import urls

NEVER_DATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SHARD = re.compile(r"(?:^|/)data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*$")
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---\s*?\n(.*?)\n---", re.DOTALL)
_READER_SETTINGS = {"column_names": "header", "names": "header", "quoting": "quotes", "encoding": "encoding"}
_FOLLOWED_ANYWAY = ("utf-8", "utf8", "0", "1", "none")
_LARGEST_CARD = 2**22


@dataclass
class Repository:
    """The tables that are data, in order, each with its split."""

    splits: dict[SourceFile, str]
    root: str = ""  # the URL of the card's folder
    features: Columns = field(default_factory=dict)
    card: SourceFile | None = None
    notes: list[str] = field(default_factory=list)
    of_other_configs: list[SourceFile] = field(default_factory=list)
    doubts: list[tuple[str, str]] = field(default_factory=list)  # where the card is not followed, each with advice
    has_configs: bool = False  # the card says which tables are data
    is_marked: bool = False  # by a card, or by the names that the Hub gives shards


def _feature(described: Any) -> Feature:
    """From a card's YAML."""
    if isinstance(described, str):
        return schema.from_json(described)
    if isinstance(described, list):
        return {entry["name"]: _feature(entry) for entry in described}
    for key in ("list", "large_list", "sequence"):
        if key in described:
            inner = _feature(described[key])
            if key == "sequence" and isinstance(inner, dict):  # which means a struct of lists
                return {name: List(it) for name, it in inner.items()}
            return List(inner)
    if "struct" in described or "dtype" in described:
        return _feature(described.get("struct") or described["dtype"])
    ((kind, settings),) = described.items()
    settings = dict(settings or {})
    if isinstance(names := settings.get("names"), dict):
        settings["names"] = [names[number] for number in sorted(names, key=int)]
    return schema.from_json(settings | {"_type": kind.title().replace("_", "")})


def _card_features(card: dict[str, Any], config: str) -> Columns:
    """As in Hugging Face, an entry that cannot be read is left to the files."""
    infos = card.get("dataset_info")
    infos = [it for it in (infos if isinstance(infos, list) else [infos]) if isinstance(it, dict)]
    info: dict[str, Any] = next((it for it in infos if it.get("config_name", config) == config), {})
    features = {}
    for entry in info.get("features") or ():
        try:
            features[entry["name"]] = _feature(entry)
        except (DsioError, KeyError, TypeError, ValueError, AttributeError):
            continue
    return features


def _patterns(config: dict[str, Any]) -> list[tuple[str, str]]:
    """Each with its split."""
    given = config.get("data_files") or []
    if isinstance(given, dict):
        given = [{"split": split, "path": path} for split, path in given.items()]
    patterns = []
    for entry in [given] if isinstance(given, str) else given:
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else (DEFAULT, entry)
        patterns += [(str(split), str(path)) for path in ([paths] if isinstance(paths, str) else paths)]
    return patterns


def _chosen(configs: dict[str, dict[str, Any]], wanted: str | None, card: SourceFile) -> str:
    if wanted and wanted not in configs:
        raise OptionError(f"{card.name} has no config {wanted!r}{did_you_mean(wanted, configs)}")
    defaults = [name for name, it in configs.items() if it.get("default") or name == "default" or len(configs) == 1]
    if not (wanted or defaults):
        raise SourceError(f"{card.name} has several configs; choose one with --config: {', '.join(list(configs)[:30])}")
    return wanted or defaults[0]


def _by_names(tables: list[SourceFile]) -> dict[SourceFile, str]:
    """Of several formats, the one with the most bytes is the data. Tables without a split word yield to those with."""
    sizes: Counter[str | None] = Counter()
    for table in tables:
        sizes[table_format(table.name)] += table.size
    format = next((name for name in ("parquet", "arrow") if name in sizes), None) or max(sizes, key=sizes.__getitem__)
    tables = [table for table in tables if table_format(table.name) == format]
    sharded = {table: match[1] for table in tables if (match := _SHARD.search(table.url))}
    worded = {table: split for table in tables if (split := split_of_table(table))}
    return sharded or worded or dict.fromkeys(tables, DEFAULT)


def _by_config(config: dict[str, Any], root: str, tables: list[SourceFile]) -> dict[SourceFile, str]:
    folder = urls.join(root, str(config.get("data_dir") or "").strip("./")).removesuffix("/")
    below = {table: table.url[len(folder) + 1 :].split("/") for table in tables if table.url.startswith(folder + "/")}
    splits: dict[SourceFile, str] = {}
    for split, pattern in _patterns(config):
        parts = pattern.removeprefix("./").split("/")
        splits |= {table: split for table in below if table not in splits and matches(below[table], parts)}
    return splits or (_by_names(list(below)) if below and not config.get("data_files") else {})


def read_card(
    files: Sequence[SourceFile], reading: ReadContext
) -> tuple[SourceFile | None, dict[str, Any], dict[str, Any]]:
    """The topmost README.md, its front matter, and the configs in that by name."""
    cards = [file for file in files if urls.base_name(file.name) == "README.md" and 0 < file.size < _LARGEST_CARD]
    card, front = min(cards, key=lambda file: file.name.count("/"), default=None), {}
    if card:
        reading.files.add([card])
        if match := _FRONT_MATTER.match(reading.files.read(card.url)):
            front = parse_yaml(match[1], card)
    listed = front.get("configs")
    entries = [it for it in listed if isinstance(it, dict)] if isinstance(listed, list) else []
    return card, front, {str(it.get("config_name")): it for it in entries}


def find_repository(files: Sequence[SourceFile], reading: ReadContext) -> Repository:
    """Without a card that has `configs`, names decide."""
    tables = [file for file in files if table_format(file.name) and urls.base_name(file.name) not in NEVER_DATA]
    if not tables:
        return Repository({})
    card, front, configs = read_card(files, reading)
    if not (card and configs):
        if reading.options.config:
            raise OptionError("--config chooses among the configs of a README.md, and this source has none")
        splits, features = _by_names(tables), _card_features(front, "default")
        is_marked = any(_SHARD.search(table.url) for table in splits)
        root = urls.parent((card or tables[0]).url)
        return Repository(splits, root, features, card if features else None, is_marked=is_marked)
    name, root = _chosen(configs, reading.options.config, card), urls.parent(card.url)
    try:
        splits = _by_config(configs[name], root, tables)
    except (KeyError, TypeError) as error:
        raise SourceError(f"the config {name!r} of {card.name} cannot be read ({error!r})") from None
    found = Repository(splits, root, _card_features(front, name), card, is_marked=bool(splits), has_configs=True)
    for key, option in _READER_SETTINGS.items():
        if str(configs[name].get(key)).lower() not in _FOLLOWED_ANYWAY and not getattr(reading.options, option):
            found.doubts.append((f"{card.name} sets {key}, which dsio does not follow", f"Say it with --{option}"))
    if absent := [split for split, _ in _patterns(configs[name]) if splits and split not in splits.values()]:
        found.doubts.append((f"{card.name} declares the split {absent[0]!r}, which has no file", "Finish the download"))
    if others := [it for it in configs if it != name]:
        found.notes.append(f"It is the config {name!r}; --config chooses another: {', '.join(others[:10])}.")
        found.of_other_configs = tables
    return found
