"""The record of which source files went in. Many are kept in lists of their own, so that nothing holds them all."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from operator import attrgetter

import msgspec

from dsio.storage import Folder, urls
from dsio.storage.checksums import digest
from dsio.storage.compressed_json import pack, unpack
from dsio.storage.file_index import FileIndex
from dsio.storage.parallel import batched
from dsio.table import layout
from dsio.table.files import read_checked, write_checked
from dsio.table.records import ANY_NAME, IngestRecord, Input, InputList

_MOST_INLINE = 4096
_A_LIST = 2**15
ERASED = "erased:"

url_of = attrgetter("url")


def urls_of(inputs: FileIndex[Input]) -> FileIndex[str]:
    """In their order."""
    return inputs.map(url_of, str)


def erased_url(url: str) -> str:
    """Return what a record holds in place of the URL of a file whose rows were deleted.

    It has a digest of the URL, and one of the file's own name, by which a copy in another folder is found.
    """
    return url if url.startswith(ERASED) else f"{ERASED}{digest(urls.identity(url))}/{digest(urls.base_name(url))}"


def erased(record: Input) -> Input:
    """Return the record without the file's name. An append still knows the file by it, so its rows stay out."""
    return msgspec.structs.replace(record, url=erased_url(record.url), root=0)


def with_inputs(
    ingest: IngestRecord, inputs: Iterable[Input], count: int, folder: Folder, begin: Callable[[], str]
) -> IngestRecord:
    """Any lists that these need are files of a run. `begin` gives the attempt that names them."""

    def write(numbered: tuple[int, list[Input]]) -> InputList:
        number, some = numbered
        file = write_checked(folder, layout.input_list_name(attempt, number), pack(some))
        return InputList(file, len(some), ANY_NAME)

    if count <= _MOST_INLINE:
        return msgspec.structs.replace(ingest, inputs=list(inputs))
    attempt = begin()
    lists = folder.overlapped(write, enumerate(batched(inputs, _A_LIST)), threads=2)
    return msgspec.structs.replace(ingest, input_lists=list(lists))


def _each_input(folder: Folder, ingest: IngestRecord) -> Iterator[Input]:
    yield from ingest.inputs
    for data in folder.overlapped(lambda it: read_checked(folder, it.file), ingest.input_lists):
        yield from unpack(data, list[Input])


def _with_hashed_query(record: Input) -> Input:
    """dsio 0.1 recorded a URL's query in the clear. Hashing it here lets the record match today's form of the URL."""
    return msgspec.structs.replace(record, url=urls.identity(record.url)) if "?" in record.url else record


def read_inputs(folder: Folder, ingests: Sequence[IngestRecord]) -> list[FileIndex[Input]]:
    """Those of each intake."""
    records = chain.from_iterable(_each_input(folder, ingest) for ingest in ingests)
    every = FileIndex.of(map(_with_hashed_query, records), Input)
    counts = (len(ingest.inputs) + sum(it.count for it in ingest.input_lists) for ingest in ingests)
    return [every[start:stop] for start, stop in pairwise([0, *accumulate(counts)])]
