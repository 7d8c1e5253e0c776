"""Telling which listed files a dataset has on record: unchanged, copied or moved, grown, or changed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

from dsio.features.media.kinds import KINDS
from dsio.sources.contents import Contents, has_same_stamp
from dsio.sources.feed import Match, Recognised
from dsio.sources.table.formats import table_format
from dsio.sources.tar import is_tar_name
from dsio.storage import urls
from dsio.storage.spilled import Index, Spilled
from dsio.table.inputs import ERASED, erased_url, url_of, urls_of
from dsio.table.records import Input

Pair = tuple[Input, Input]  # a listed file, and a record
Compared = tuple[Input, Input, bool | None]  # with whether they have one content, where that can be told
FirstNewRow = Callable[[Input, Input], int | None]

_SIZES_THAT_PROVE_A_COPY = 3
_base_name, _size = attrgetter("base_name"), attrgetter("size")


def _is_media(file: Input) -> bool:
    return urls.extension(file.url) in KINDS


def _is_archive(file: Input) -> bool:
    return is_tar_name(urls.base_name(file.url)) or urls.extension(file.url) == "zip"


def _holds_samples(file: Input) -> bool:
    """A file of many samples is known under any name. A .json is more often the description of one."""
    return _is_archive(file) or (urls.extension(file.url) != "json" and bool(table_format(urls.base_name(file.url))))


def _partitions(file: Input) -> list[str]:
    """Folders such as `lang=en` give a column, so equal files in two of them hold different rows."""
    return [folder for folder in urls.parent(file.url).split("/") if "=" in folder]


def _matches(pairs: Iterable[tuple[Input, Input] | Compared]) -> Spilled[Match]:
    return Spilled.of(((pair[0].url, pair[1]) for pair in pairs), Match)


def _unmatched(files: Spilled[Input], matches: Spilled[Any]) -> Spilled[Input]:
    return files.without(matches.map(itemgetter(0), str), url_of)


def recognise_files(
    inputs: Spilled[Input], recorded: Spilled[Input], contents: Contents | None, first_new_row: FirstNewRow
) -> Recognised:
    """Compare the listed files with the records. Without `contents`, only URLs and stamps count."""
    if not (inputs and recorded):
        return Recognised()
    erased = recorded.where(lambda record: record.url.startswith(ERASED))
    known = Recognised(_matches(_unchanged(_at_their_urls(inputs, recorded, erased), contents)))
    others = _unmatched(inputs, known.same)
    differing = Spilled.of(((found, records[-1]) for found, records in _at_their_urls(others, recorded, erased)), Pair)
    if contents is None:
        known.changed = _matches(differing)
        return known
    known.changed = _matches(_noting_growth(differing, known, first_new_row))
    if unknown := others.without(differing.map(lambda pair: pair[0].url, str), url_of):
        copies = _under_any_name(unknown, inputs, recorded, erased, contents)
        namesakes = _with_the_same_name(_unmatched(unknown, copies), recorded, erased)
        compared = Spilled.of(((*pair, contents.is_copy(*pair)) for pair in namesakes), Compared)
        _judge_elsewhere(copies, _best_of_each(compared), known, first_new_row)
    return known


def _at_their_urls(
    inputs: Spilled[Input], recorded: Spilled[Input], erased: Spilled[Input]
) -> Iterator[tuple[Input, Sequence[Input]]]:
    """Yield each file whose URL is on record, with those records, oldest first."""
    if not inputs:
        return
    plain = Index(recorded, url_of).matches(inputs, url_of)
    for (found, records), hidden in Index(erased, url_of).matches(plain, lambda pair: erased_url(pair[0].url)):
        if records or hidden:
            yield found, [*hidden, *records]


def _unchanged(on_record: Iterable[tuple[Input, Sequence[Input]]], contents: Contents | None) -> Iterator[Pair]:
    for found, records in on_record:
        same = next((record for record in reversed(records) if has_same_stamp(found, record)), None)
        if same is None and contents:
            same = next((record for record in reversed(records) if contents.is_unchanged(found, record)), None)
        if same:
            yield found, same


def _noting_growth(differing: Iterable[Pair], known: Recognised, first_new_row: FirstNewRow) -> Iterator[Pair]:
    """Add the tables that have only grown to `known`, and yield the other files."""
    for found, record in differing:
        first = first_new_row(found, record) if table_format(urls.base_name(found.url)) else None
        if first is None:
            yield found, record
        else:
            known.grown.append((found.url, record))
            known.first_new_rows[found.url] = first


def _groups(
    files: Spilled[Input], records: Spilled[Input], key: Callable[[Input], Any]
) -> Iterator[tuple[list[Input], Sequence[Input]]]:
    """Yield the files that share a key, with the records that have it too."""
    if not (files and (records := records.among(files.map(key), key))):
        return
    groups = (list(alike) for _, alike in groupby(files.sorted(key), key))
    yield from (pair for pair in Index(records, key).matches(groups, lambda alike: key(alike[0])) if pair[1])


def _under_any_name(
    unknown: Spilled[Input],
    inputs: Spilled[Input],
    recorded: Spilled[Input],
    erased: Spilled[Input],
    contents: Contents,
) -> Spilled[Match]:
    """Find copies of archives and tables, media that was renamed in its folder, and media that was taken down.

    Other media needs its name too: one picture in two class folders is two samples.
    """

    def copies(files: Spilled[Input], records: Spilled[Input], key: Callable[[Input], Any]) -> Iterator[Pair]:
        for alike, candidates in _groups(files, records, key):
            found = zip(alike, map(contents.finder(candidates), alike), strict=True)
            yield from ((file, record) for file, record in found if record)

    of_many, media = unknown.where(_holds_samples), unknown.where(_is_media)
    found = _matches(copies(of_many, recorded, lambda file: (file.size, *_partitions(file))))
    if media:
        gone = recorded.without(urls_of(inputs), url_of)
        renamed = _matches(copies(media, gone, lambda file: (file.size, urls.parent(file.url))))
        found = Spilled.joined([found, renamed, _matches(copies(_unmatched(media, renamed), erased, _size))])
    return found


def _tails(url: str) -> Iterator[str]:
    parts = url.split("/")
    return ("/".join(parts[start:]) for start in range(1, len(parts)))


def _with_the_same_name(unknown: Spilled[Input], recorded: Spilled[Input], erased: Spilled[Input]) -> Iterator[Pair]:
    """Yield the pairs in which the name below the source of either ends the other's path.

    Of a file's namesakes, those of its size are yielded, and the newest.
    """
    for alike, records in _groups(unknown, recorded, _base_name):
        by_name, by_tail = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
        for number, record in enumerate(records):
            by_name[record.url[record.root :]].append(number)
            for tail in _tails(record.url):
                by_tail[tail].append(number)
        for found in alike:
            numbers = {number for tail in _tails(found.url) for number in by_name.get(tail, ())}
            numbers.update(by_tail.get(found.url[found.root :], ()))
            namesakes = [records[n] for n in sorted(numbers) if _partitions(records[n]) == _partitions(found)]
            yield from ((found, it) for it in namesakes if it.size == found.size or it is namesakes[-1])
    for found, records in Index(erased, _base_name).matches(unknown if erased else (), _erased_name):
        yield from ((found, record) for record in records if record.size == found.size)


def _erased_name(file: Input) -> str:
    return erased_url(file.url).rpartition("/")[2]


def _best_of_each(compared: Spilled[Compared]) -> Spilled[Compared]:
    """For each file, keep a namesake with its content; else one that may have it; else the newest."""

    def url(pair: Compared) -> str:
        return pair[0].url

    rank = {False: 0, None: 1, True: 2}
    groups = groupby(compared.sorted(url), url)
    return compared.like(max(reversed(list(group)), key=lambda pair: rank[pair[2]]) for _, group in groups)


def _judge_elsewhere(
    copies: Spilled[Match], compared: Spilled[Compared], known: Recognised, first_new_row: FirstNewRow
) -> None:
    """Add the files that are on record under other URLs to `known`.

    The media tells whether the source is a copy of a recorded folder, or another one with the same names. In a copy,
    a caption or a manifest that differs has changed. In another folder, one that is equal describes new media.
    """
    verdicts = Counter(is_same for found, _, is_same in compared if _is_media(found))
    sizes_in_doubt = {found.size for found, _, is_same in compared if is_same is None and _is_media(found)}
    alike = verdicts[True] + (verdicts[None] if len(sizes_in_doubt) >= _SIZES_THAT_PROVE_A_COPY else 0)
    is_copy, is_other_folder = alike > verdicts[False], verdicts[False] > alike

    def is_known(found: Input, is_same: bool | None) -> bool:
        if _is_media(found) or _is_archive(found):
            return bool(is_same) or (is_same is None and is_copy)
        return not is_other_folder and (bool(is_same) or (is_same is None and is_copy))

    if is_other_folder:
        copies = copies.where(lambda match: _is_media(Input(match[0])) or _is_archive(Input(match[0])))
    known.moved = Spilled.joined([copies, _matches(pair for pair in compared if is_known(pair[0], pair[2]))])
    if is_other_folder:
        return
    in_doubt = _matches(pair for pair in compared if pair[2] is None and not is_copy)
    differing = ((found, record) for found, record, is_same in compared if is_same is False)
    not_grown = _noting_growth(differing, known, first_new_row)
    describing = _matches(pair for pair in not_grown if is_copy and _describes_media(pair[0]))
    known.changed = Spilled.joined([known.changed, in_doubt, describing])


def _describes_media(file: Input) -> bool:
    """Parquet beside media holds rows of its own, as LeRobot's frames do, unless it is named as metadata."""
    holds_rows = urls.extension(file.url) == "parquet" and "metadata" not in file.base_name
    return not (_is_media(file) or _is_archive(file) or holds_rows)
