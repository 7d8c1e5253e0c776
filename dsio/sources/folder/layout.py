"""What a folder's structure says: which files are media, their splits, and their classes."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from dsio.errors import SourceError
from dsio.features.media.kinds import KINDS
from dsio.features.types import File
from dsio.sources.files import SourceFile, SourceFiles
from dsio.sources.folder.media_kinds import MediaKinds, suffix
from dsio.sources.table.readers import METADATA_NAMES
from dsio.sources.splits import DEFAULT, split_of_folder, split_of_tar
from dsio.storage import urls


def top_folder(name: str) -> str:
    return name[: max(0, name.find("/"))]


def split_of(name: str) -> str:
    return split_of_folder(top_folder(name)) or DEFAULT


def class_of(name: str, has_splits: bool) -> str | None:
    folders = [part for part in name.split("/")[:-1] if part not in ("", ".")]  # a store's keys may have those
    return folders[-1] if len(folders) > (1 if has_splits else 0) else None


def _with_zips_unpacked(files: list[SourceFile], storage: SourceFiles) -> tuple[list[SourceFile], list[SourceFile]]:
    """Also returns the members whose names are taken already, or lead out of their zip's folder."""
    zips = [file for file in files if suffix(file) == "zip" and file.size >= 0]
    if not zips:
        return files, []
    found = {file.url: file for file in files if suffix(file) != "zip"}
    passed_over = []
    for member in (member for archive in zips for member in storage.unpacked(archive)):
        if ".." in member.name.split("/"):
            passed_over.append(member)
        elif (other := found.setdefault(member.url, member)) is not member:
            is_same = other.size == member.size and (other.archive is None or other.stamp == member.stamp)
            if not is_same and (suffix(member) in KINDS or urls.base_name(member.name).lower() in METADATA_NAMES):
                raise SourceError(
                    f"{other.input_url} and {member.input_url} give two different files the name {member.name}; "
                    "rename one, or move each zip into a folder of its own"
                )
            passed_over.append(member)
    return sorted(found.values(), key=lambda file: file.url), passed_over


class Layout:
    def __init__(self, listed: list[SourceFile], storage: SourceFiles) -> None:
        self.files, self.passed_over = _with_zips_unpacked(listed, storage)
        by_extension: defaultdict[str, list[SourceFile]] = defaultdict(list)
        for file in self.files:
            by_extension[suffix(file)].append(file)
        self.media_kinds = MediaKinds.probe(by_extension, storage)
        self.media: list[SourceFile] = []
        self.others: list[SourceFile] = []
        counts: Counter[type[File]] = Counter()
        for file in self.files:
            if kind := self.media_kinds.of(file):
                self.media.append(file)
                counts[type(kind)] += 1
            else:
                self.others.append(file)
        self.kinds = [kind() for kind, _ in counts.most_common()]
        self.metadata = [file for file in self.others if urls.base_name(file.name).lower() in METADATA_NAMES]
        self._folders = {file.name.rpartition("/")[0] for file in self.media}
        self._tops = {folder.partition("/")[0] for folder in self._folders} - {""}
        self.has_splits = bool(self._tops) and all(map(split_of_folder, self._tops))
        if self.metadata and all(split_of_folder(top_folder(file.name)) for file in self.metadata):
            self.has_splits = self.has_splits or not any(map(split_of_folder, self._tops)) or len(self.metadata) > 1
        self._check_one_metadata_a_folder()

    def _check_one_metadata_a_folder(self) -> None:
        by_folder: dict[str, SourceFile] = {}
        for file in self.metadata:
            if (other := by_folder.setdefault(urls.parent(file.url), file)) is not file:
                raise SourceError(
                    f"{urls.public(other.url)} and {file.name} describe the same folder; keep one of them"
                )

    def warnings(self) -> Iterable[str]:
        """Where splits that the user may have meant are mixed."""
        if not self.has_splits:
            sample = self.media[:: 1 + len(self.media) // 1000]
            named_by_zips = {split_of_tar(urls.base_name(file.archive.url)) for file in sample if file.archive}
            if len(named_by_zips - {None}) > 1:
                yield "a zip's name sets no split; to keep them apart, put the zips into train/, test/ and so on"
            words = {
                split_of_folder(part): part
                for folder in sorted(self._folders)
                for part in folder.split("/")
                if split_of_folder(part)
            }
            if len(words) > 1:
                names = " and ".join(words.values())
                yield f"the folders {names} are not taken as splits: all top folders would have to be split words"
            return
        if "" in self._folders and not self.metadata:
            yield f"media that lies beside the split folders is put in {DEFAULT!r}"
        for split, count in Counter(map(split_of_folder, self._tops)).items():
            if split and count > 1:
                names = " and ".join(sorted(top for top in self._tops if split_of_folder(top) == split))
                yield f"the folders {names} are all put in {split!r}"
